"""Apply an alternative where it was chosen. Nothing here looks at a clock."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

from onnxopt.alternatives.unit_axes import keep_unit_axis
from onnxopt.ir import Model, Node, Value
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.rules import Replacement, Rule
from onnxopt.rewrite.trace import Trace

_FIELD, _DECLARATION = 8, 160  # in bytes: the most around a name, and of a result's type and shape


def tensor_of(node: Node) -> str:
    """Return the name by which a choice means the node."""
    return node.results()[0].name


def apply_form(model: Model, context: Context, form: Rule, tensors: Collection[str | None]) -> int:
    """Apply an alternative to the nodes that make these tensors, or to all if one is None."""
    for graph in model.graph.scopes():  # choices name the outputs as the result does
        graph.bind_outputs()
    nodes = (node for node in model.graph.all_nodes() if node.op in form.ops)
    roots = {node for node in nodes if None in tensors or tensor_of(node) in tensors}
    stored: set[Any] = set()

    def at_roots(node: Node, graph: Builder) -> Replacement:
        if node not in roots or (found := build(form, node, graph)) is None:
            return None
        size, constants = growth(graph)
        new = {key: constants[key] for key in constants.keys() - stored}
        if not context.budget.spend(size + sum(new.values()), is_one_fold=False):
            return None
        stored.update(new)
        context.tuned.append((form.name, tensor_of(node)))
        return found

    at_roots.__wrapped__ = form.apply  # type: ignore[attr-defined]
    if changes := run_rule(model, context, replace(form, apply=at_roots)):
        run_rule(model, context, keep_unit_axis)
    return changes


def build(form: Rule, node: Node, graph: Builder) -> Replacement:
    """Return what an alternative makes of a node, unless the target rules that out."""
    graph.prefix = "tuned"  # a form has many nodes, and some exporters give names of kilobytes
    found = form(node, graph)
    return found if graph.is_allowed else None


def run_rule(model: Model, context: Context, rule: Rule) -> int:
    return Driver([rule], rule.stage, (), context.target, Trace()).run(model)


def growth(graph: Builder) -> tuple[int, dict[Any, int]]:
    """Return at most how many bytes the built nodes add to the file, and each new constant."""

    def name(value: Value) -> int:
        return len(value.name.encode()) + _FIELD

    size = sum(
        node.proto.ByteSize()
        + sum(map(name, node.operands()))
        + sum(2 * name(value) + _DECLARATION for value in node.results())
        for node in graph.nodes
    )
    tensors = ((value, value.const) for value in graph.constants if value.const is not None)
    return size, {
        (x.dtype, x.shape, x.numpy().tobytes()): x.nbytes + name(value) + 4 * _FIELD
        for value, x in tensors
    }

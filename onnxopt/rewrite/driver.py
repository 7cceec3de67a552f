"""Runs the rewrite rules off a worklist, each node against the rules for its op."""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum

from onnx import TensorProto

from onnxopt.analysis.discontinuities import in_front_of_steps
from onnxopt.ir import Model, Node, Value, traits
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder

# For the root's first result; for each of its results; or for values anywhere after it.
Replacement = Value | list[Value] | dict[Value, Value] | None
Apply = Callable[[Node, Builder], Replacement]

_FIRST_OPSET = 7  # before it, broadcasting and many ops worked differently
_REWRITES_PER_NODE = 20
_CARRIERS = traits.RESHAPING | {"Cast", "DequantizeLinear", "Transpose"}


class Stage(Enum):
    SIMPLIFY = 1  # no-ops and chains, which bring the graph into a normal form
    RECOMPOSE = 2  # groups of nodes into one standard op
    FUSE = 3  # arithmetic into weights, which would otherwise take those groups apart


@dataclass(frozen=True)
class Rule:
    name: str
    topic: str
    ops: tuple[str, ...]
    exact: bool
    stage: Stage
    apply: Apply


class Driver:
    def __init__(self, model: Model, context: Context, rules: Sequence[Rule]) -> None:
        self._model, self._context = model, context
        self._rules: dict[Stage, dict[str, list[Rule]]] = {stage: {} for stage in Stage}
        for rule in rules:
            for op in rule.ops:
                self._rules[rule.stage].setdefault(op, []).append(rule)
        # Every rule makes the graph simpler, so rewriting ends. Should two ever undo each other,
        # it still does: the graph is valid after each step.
        self._fuel: int | None = None
        self._brittle: set[Node] = set()  # where only exact rules apply

    def run(self, stage: Stage) -> int:
        rules = self._rules[stage]
        scopes = [graph for graph in self._model.scopes() if graph.opset >= _FIRST_OPSET]
        nodes = [node for graph in scopes for node in graph.nodes()]
        if self._fuel is None:
            self._fuel = _REWRITES_PER_NODE * (len(nodes) + 10)
        queue = deque(node for node in nodes if node.op in rules)
        queued, changes = set(queue), 0
        self._brittle = in_front_of_steps(nodes) if queue else set()
        with _frozen(self._protected(nodes) if queue else []):
            while queue and changes < self._fuel and not self._context.is_stopped:
                node = queue.popleft()
                queued.remove(node)
                if node.is_removed or node.frozen or not any(v.uses for v in node.outputs if v):
                    continue
                neighbours = self._rewrite(node, rules[node.op])
                if neighbours is not None:
                    changes += 1
                    for neighbour in reversed(neighbours):
                        if neighbour.op in rules and neighbour not in queued:
                            queued.add(neighbour)
                            queue.appendleft(neighbour)
        self._fuel -= changes
        return changes

    def _rewrite(self, node: Node, rules: list[Rule]) -> list[Node] | None:
        """Apply the first rule that matches. Returns the nodes that are worth another look."""
        builder, brittle = Builder(node, self._context), node in self._brittle
        for rule in (rule for rule in rules if rule.exact) if brittle else rules:
            start, tally = time.perf_counter(), self._context.tallies[rule.name]
            found = rule.apply(node, builder)
            neighbours = (
                None if found is None or not builder.is_allowed else _commit(node, found, builder)
            )
            tally.seconds += time.perf_counter() - start
            if neighbours is not None:
                tally.changes += 1
                self._brittle.update(builder.nodes if brittle else ())
                self._context.steps.append(rule.name)
                return neighbours
            if not builder.is_empty:
                builder.discard()
                builder = Builder(node, self._context)
        return None

    def _protected(self, nodes: list[Node]) -> list[Node]:
        """The nodes that no rule may touch or match."""
        protected: dict[Node, None] = {}
        for node in nodes:
            # Runtimes fuse an op with the dequantization of its operands and what follows it.
            if node.op in traits.QUANTIZATION or (node in protected and node.op in _CARRIERS):
                protected[node] = None
                if node.op != "QuantizeLinear":
                    protected.update(dict.fromkeys(node.output.users()))
            if traits.is_barrier(node):
                protected[node] = None
            # onnxruntime computes float16 in float32, and rounds wherever a node makes it do so.
            if self._context.exact and any(
                value.dtype == TensorProto.FLOAT16 for value in (*node.operands(), *node.results())
            ):
                protected[node] = None
        return [node for node in protected if not node.frozen]


def _commit(node: Node, found: Replacement, builder: Builder) -> list[Node]:
    if isinstance(found, Value):
        found = {node.output: found}
    elif isinstance(found, list):
        found = {old: new for old, new in zip(node.outputs, found, strict=True) if old is not None}
    assert found is not None
    readers = [user for old in found for user in old.users()]
    relieved = builder.commit(found)
    # A value that is down to one reader may now be absorbed by it.
    return builder.nodes + readers + [v.users()[0] for v in relieved if 0 < len(v.uses) <= 2]


@contextmanager
def _frozen(nodes: list[Node]) -> Iterator[None]:
    for node in nodes:
        node.frozen = True
    try:
        yield
    finally:
        for node in nodes:
            node.frozen = False

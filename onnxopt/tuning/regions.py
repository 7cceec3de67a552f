"""Cut out the nodes around each place where alternatives match, once for each form.

A region has some neighbours of the place, since a runtime fuses them or keeps a layout among them.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from onnx import ModelProto, NodeProto, TensorProto, helper

from onnxopt.ir import Model, Node, Tensor, Value
from onnxopt.ops import groups
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.driver import as_mapping
from onnxopt.rewrite.rules import Rule
from onnxopt.tuning.applying import build, growth, run_rule

_MOST_HOPS, _MOST_READERS = 3, 2  # more neighbours would drown the gain in their noise
_PASSED = groups.ELEMENTWISE | {"BatchNormalization", "PRelu"}


class _Call(NamedTuple):
    """This is a copy of a node, which outlives the node's removal from its graph."""

    proto: NodeProto
    inputs: list[Value | None]
    outputs: list[Value | None]

    @classmethod
    def of(cls, node: Node) -> "_Call":
        return cls(node.proto, [*node.inputs], [*node.outputs])


@dataclass(eq=False)
class Proposal:
    """A proposal is what one alternative would make of one node."""

    form: str
    root: Node
    replaced: set[Node]
    calls: list[_Call]
    replacements: Mapping[Value, Value]
    node_bytes: int
    constant_bytes: Mapping[Any, int]


def proposals(model: Model, context: Context, forms: Iterable[Rule]) -> dict[Node, list[Proposal]]:
    """Return the proposals for each node. The model keeps its nodes."""
    found = defaultdict[Node, list[Proposal]](list)
    for form in forms:

        def note(node: Node, graph: Builder, form: Rule = form) -> None:
            if (made := build(form, node, graph)) is None:
                return
            replacements, calls = as_mapping(node, made), [*map(_Call.of, graph.nodes)]
            replaced = _unneeded(replacements)
            if not any(each.subgraphs for each in (*graph.nodes, *replaced)):
                proposal = Proposal(form.name, node, replaced, calls, replacements, *growth(graph))
                found[node].append(proposal)

        note.__wrapped__ = form.apply  # type: ignore[attr-defined]
        run_rule(model, context, replace(form, apply=note))
    return found


def _unneeded(replacements: Mapping[Value, Value]) -> set[Node]:
    """Return the nodes that would go with the replaced values."""
    gone = {old.producer for old in replacements if old.producer}
    pending, kept = [value for node in gone for value in node.operands()], {*replacements.values()}
    while pending:
        node = pending.pop().producer
        if node is None or node in gone or not kept.isdisjoint(node.results()):
            continue
        if all(reader in gone for value in node.results() for reader in value.users()):
            gone.add(node)
            pending += node.operands()
    return gone


class Region:
    """A region holds one small model for the nodes as they are, and one for each proposal."""

    def __init__(self, offers: list[Proposal], is_known: Mapping[Value, object]) -> None:
        """A neighbour is taken in only if `is_known` has all that it must be fed."""
        self.offers, self._model = offers, offers[0].root.graph.model
        nodes = {node for offer in offers for node in offer.replaced}
        nodes |= {
            node
            for node in (*_neighbours(nodes, upstream=True), *_neighbours(nodes, upstream=False))
            if all(value.const or value in is_known for value in node.operands())
        }
        ordered = sorted(nodes, key=lambda node: node.place)
        self._calls = [*map(_Call.of, ordered)]
        results = (value for node in ordered for value in node.results())
        self._outputs = [value for value in results if not nodes.issuperset(value.users())]
        self._names: dict[Value, str] = {}
        self.inputs: dict[Value, str] = {}
        self.skeletons = [self._skeleton([], {})]
        self.skeletons += [self._skeleton(offer.calls, offer.replacements) for offer in offers]

    def key(self, shapes: Mapping[Value, Hashable]) -> Hashable:
        """Return what equal regions have in common, which is all but the numbers in the weights."""
        graphs = [skeleton.graph for skeleton in self.skeletons]
        constants = (value.const for value in self._names if value.const is not None)
        return (
            tuple(offer.form for offer in self.offers),
            tuple(part.SerializeToString() for g in graphs for part in (*g.node, *g.input)),
            tuple(shapes[value] for value in self.inputs),
            tuple((x.dtype, x.shape, _arguments(x)) for x in constants),
        )

    def _skeleton(self, added: list[_Call], replacements: Mapping[Value, Value]) -> ModelProto:
        makers = {value: call for call in (*self._calls, *added) for value in call.outputs if value}
        opsets = (helper.make_opsetid(*entry) for entry in self._model.graph.opsets.items())
        skeleton = ModelProto(ir_version=max(self._model.proto.ir_version, 4), opset_import=opsets)
        graph, written, dims = skeleton.graph, set[Value](), dict[Any, str]()
        graph.name = "region"

        def name(value: Value | None) -> str:
            return self._names.setdefault(value, f"v{len(self._names)}") if value else ""

        def write(value: Value | None) -> str:
            """Add what makes a value, and return its name."""
            if value is None or (value := replacements.get(value, value)) in written:
                return name(value)
            written.add(value)
            if (call := makers.get(value)) is not None:
                written.update(filter(None, call.outputs))
                proto = NodeProto(op_type=call.proto.op_type, domain=call.proto.domain)
                proto.attribute.extend(call.proto.attribute)
                proto.input.extend([write(operand) for operand in call.inputs])
                proto.output.extend(map(name, call.outputs))
                graph.node.append(proto)
            elif value.const is not None:
                graph.initializer.append(value.const.to_proto(name(value), self._model.vault))
            else:
                shape = (
                    None
                    if value.shape is None
                    else [
                        dim if isinstance(dim, int) else dims.setdefault(dim, f"d{len(dims)}")
                        for dim in value.shape
                    ]
                )
                graph.input.append(helper.make_tensor_value_info(name(value), value.dtype, shape))
                self.inputs[value] = name(value)
            return name(value)

        for output in dict.fromkeys([write(value) for value in self._outputs if value.uses]):
            graph.output.add(name=output)
        return skeleton


def _arguments(tensor: Tensor) -> bytes:
    """Return the content of a constant that may hold sizes or axes, unlike a weight."""
    return (
        tensor.numpy().tobytes() if tensor.dtype == TensorProto.INT64 and tensor.size < 64 else b""
    )


def _neighbours(core: set[Node], upstream: bool) -> set[Node]:
    """Return the elementwise nodes on one side of the core, and the convolutions that end them."""
    found, front = set[Node](), core
    for _ in range(_MOST_HOPS):
        if upstream:
            near = {v.producer for node in front for v in node.operands() if v.producer}
        else:
            made = (v for node in front for v in node.results() if len(v.uses) <= _MOST_READERS)
            near = {user for value in made for user in value.users()}
        graph = next(iter(core)).graph
        near = {n for n in near - core if n.graph is graph and (n.op in _PASSED or n.op == "Conv")}
        found, front = found | near, {node for node in near if node.op != "Conv"}
    return found

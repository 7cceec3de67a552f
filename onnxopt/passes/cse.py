"""Common subexpression elimination: value numbering in one scoped walk."""

from collections.abc import Hashable
from functools import cache

from onnx import AttributeProto, TensorProto

from onnxopt.ir import Graph, Model, Node, Tensor, Value, traits
from onnxopt.passes.context import Context

# An Identity that is left by now gives an output its name.
_NEVER_MERGED = traits.QUANTIZATION | {"Identity"}


def share_subexpressions(model: Model, context: Context) -> int:
    """Pure nodes with equal operands and attributes are computed once."""
    numbering = _Numbering(model, context)
    for root in model.roots():
        numbering.walk(root)
    return numbering.merged


class _Numbering:
    """A value is its own number: by the time a node is reached, its operands are merged."""

    def __init__(self, model: Model, context: Context) -> None:
        self.merged = 0
        self._vault, self._tensors = model.vault, context.tensors
        self._effects = traits.Effects()
        self._available: dict[Hashable, Node] = {}
        # Attributes are only looked at once a second node has the same op and operands.
        self._told_apart: set[Node] = set()

    def walk(self, graph: Graph) -> None:
        available, added = self._available, []
        for node in graph.nodes():
            for subgraph in node.subgraphs:
                self.walk(subgraph)
            if node.frozen or node.op in _NEVER_MERGED:
                continue
            key: Hashable = (node.op, _operands(node))
            first = available.setdefault(key, node)
            if first is not node and self._effects.is_pure(node):
                if first not in self._told_apart:
                    self._told_apart.add(first)
                    available[key, self._details(first, {})] = first
                key = (key, self._details(node, {}))
                first = available.setdefault(key, node)
                if first is not node and not _would_need_bad_identity(node):
                    self._merge(node, first)
            if first is node:
                added.append(key)
        for key in added:  # what a graph computes is not there for those after it
            node = available.pop(key)
            if node in self._told_apart:
                available.pop((key, self._details(node, {})), None)

    def _merge(self, node: Node, first: Node) -> None:
        for old, new in zip(node.outputs, first.outputs, strict=True):
            if old is not None and new is not None:
                node.graph.replace(old, new)
        node.graph.remove(node)
        self.merged += 1

    def _details(self, node: Node, local: dict[Value | None, Hashable]) -> Hashable:
        """All but op and operands. `local` numbers the values of the subgraphs being compared."""
        results = tuple([value is None for value in node.outputs])
        defaults = _defaults(node.op, node.graph.opsets.get(traits.domain_of(node), 0))
        if not defaults and not node.proto.attribute:
            return node.proto.overload, results
        attributes = dict(defaults)
        attributes.update((name, self._attribute(a)) for name, a in node.attributes.items())
        holders = [name for name, a in node.attributes.items() if a.HasField("g") or a.graphs]
        return (
            node.proto.overload,
            results,
            frozenset(attributes.items()),
            tuple(holders),
            tuple(self._structure(graph, local) for graph in node.subgraphs),
        )

    def _attribute(self, attribute: AttributeProto) -> Hashable:
        if attribute.ref_attr_name:
            return "reference", attribute.ref_attr_name
        if attribute.type == AttributeProto.TENSOR:
            return self._tensor(attribute.t)
        if attribute.type == AttributeProto.TENSORS:
            return tuple(map(self._tensor, attribute.tensors))
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            sparse = attribute.sparse_tensor
            return self._tensor(sparse.values), self._tensor(sparse.indices), tuple(sparse.dims)
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            return len(attribute.graphs)
        return _plain(attribute)

    def _tensor(self, proto: TensorProto) -> Tensor:
        return self._tensors.first_equal(Tensor.from_proto(proto, self._vault))

    def _structure(self, graph: Graph, local: dict[Value | None, Hashable]) -> Hashable:
        """A subgraph up to the names in it."""
        if graph.pinned or any(value.const is None for value in graph.initializers):
            return graph
        for value in graph.initializers:
            assert value.const is not None
            local[value] = self._tensors.first_equal(value.const)
        steps: list[Hashable] = [len(graph.inputs)]
        for value in graph.inputs:
            local[value] = len(local)
        for node in (*graph.nodes(), graph.sink):
            operands = tuple(local.get(value, value) for value in node.inputs)
            steps.append((node.op, operands, self._details(node, local)))
            for value in node.results():
                local[value] = len(local)
        return tuple(steps)


def _would_need_bad_identity(node: Node) -> bool:
    """A second name for an output takes an Identity, which need not accept sequences or maps."""
    outputs = [value for value in node.results() if value.is_output]
    if not outputs or all(value.dtype for value in outputs) or traits.is_jagged(node):
        return False
    schema = traits.schema(node)
    kinds = {kind for formal in schema.outputs for kind in formal.types} if schema else {""}
    return not all(kind.startswith("tensor(") for kind in kinds)


def _operands(node: Node) -> Hashable:
    if traits.commutes(node):
        return frozenset(node.inputs)
    operands = tuple(node.inputs)
    while operands and operands[-1] is None:
        operands = operands[:-1]
    return operands


@cache
def _defaults(op: str, opset: int) -> dict[str, Hashable]:
    schema = traits.find_schema(op, opset)
    declared = {} if schema is None else schema.attributes
    return {name: _plain(a.default_value) for name, a in declared.items() if a.default_value.type}


def _plain(attribute: AttributeProto) -> Hashable:
    """Floats go by their text, which keeps -0.0 from 0.0 and lets NaN equal itself."""
    return (
        attribute.type,
        attribute.i,
        attribute.s,
        tuple(attribute.ints),
        tuple(attribute.strings),
        repr([attribute.f, *attribute.floats]),
        tuple(kind.SerializeToString() for kind in (attribute.tp, *attribute.type_protos)),
        tuple(sparse.SerializeToString() for sparse in attribute.sparse_tensors),
    )

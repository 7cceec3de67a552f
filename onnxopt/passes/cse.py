"""Eliminate common subexpressions, by numbering the values in one scoped walk."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from functools import cache

from onnx import AttributeProto, TensorProto

from onnxopt.analysis.effects import Effects
from onnxopt.ir import Graph, Model, Node, Tensor, Value
from onnxopt.ir.payload import Vault
from onnxopt.ir.schemas import BROADCASTING_OPSET, find_schema, schema_of, version_of
from onnxopt.jagged.schemas import is_jagged
from onnxopt.ops import groups
from onnxopt.ops.table import op_info
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Apply

# An Identity that is left by now gives an output its name.
_NEVER_MERGED = groups.QUANTIZATION | {"Identity"}

_Numbers = dict[Value | None, Hashable]


def share_subexpressions(model: Model, context: Context) -> int:
    """Pure nodes with equal operands and attributes are computed once."""
    numbering = _Numbering(context)
    for root in model.roots():
        numbering.walk(root)
    return numbering.merged


class _Numbering:
    """A value is its own number: by the time a node is reached, its operands are merged."""

    def __init__(self, context: Context) -> None:
        self.merged = 0
        self._tensors = context.tensors
        self._effects = Effects()
        self._available: dict[Hashable, Node] = {}
        self._told_apart: set[tuple[Node, float]] = set()
        self._open: set[Graph] = set()  # what another graph computes is not available here

    def walk(self, graph: Graph) -> None:
        self._open.add(graph)
        for node in graph.nodes():
            for subgraph in node.subgraphs:
                self.walk(subgraph)
            if not node.frozen and node.op not in _NEVER_MERGED:
                first = self._first_equal(node)
                if first is not node and not _would_need_bad_identity(node):
                    self._merge(node, first)
        self._open.remove(graph)

    def _first_equal(self, node: Node) -> Node:
        """Return the available node that equals `node`, which is entered if it is the first."""
        key: Hashable = node.op, _operands(node, node.inputs)
        # Attributes, and then nested subgraphs, are read only once a second node is like this one.
        for depth in (1, math.inf) if node.subgraphs else (1,):
            if (first := self._enter(key, node)) is node or not self._effects.is_pure(node):
                return node
            if _is_bare(first) and _is_bare(node):  # the usual case, which needs no second key
                return first
            if (first, depth) not in self._told_apart:
                self._told_apart.add((first, depth))
                self._available[key, self._details(first, {}, depth)] = first
            key = key, self._details(node, {}, depth)
        return self._enter(key, node)

    def _enter(self, key: Hashable, node: Node) -> Node:
        first = self._available.setdefault(key, node)
        if first.graph not in self._open:
            first = self._available[key] = node
        return first

    def _merge(self, node: Node, first: Node) -> None:
        for old, new in zip(node.outputs, first.outputs, strict=True):
            if old is not None and new is not None:
                node.graph.replace(old, new)
        node.graph.remove(node)
        self.merged += 1

    def _details(self, node: Node, local: _Numbers, depth: float) -> Hashable:
        """Return a key for all but a node's op and operands, down to `depth` levels of subgraphs.

        `local` numbers the values of the subgraphs that are being compared.
        """
        results = tuple([value is None for value in node.outputs])
        defaults = _defaults(node.op, version_of(node))
        if not defaults and not node.attributes:
            return node.proto.overload, results
        attributes, vault = dict(defaults), node.graph.model.vault
        attributes.update((name, self._attribute(a, vault)) for name, a in node.attributes.items())
        holders = [name for name, a in node.attributes.items() if a.HasField("g") or a.graphs]
        return (
            node.proto.overload,
            results,
            frozenset(attributes.items()),
            tuple(holders),
            tuple(self._structure(graph, local, depth - 1) for graph in node.subgraphs if depth),
        )

    def _attribute(self, attribute: AttributeProto, vault: Vault) -> Hashable:
        def tensor(proto: TensorProto) -> Tensor:
            return self._tensors.first_equal(Tensor.from_proto(proto, vault))

        if attribute.ref_attr_name:
            return "reference", attribute.ref_attr_name
        if attribute.type == AttributeProto.TENSOR:
            return tensor(attribute.t)
        if attribute.type == AttributeProto.TENSORS:
            return tuple(map(tensor, attribute.tensors))
        if attribute.type == AttributeProto.SPARSE_TENSOR:
            sparse = attribute.sparse_tensor
            return tensor(sparse.values), tensor(sparse.indices), tuple(sparse.dims)
        if attribute.type in (AttributeProto.GRAPH, AttributeProto.GRAPHS):
            return len(attribute.graphs)
        return _plain(attribute)

    def _structure(self, graph: Graph, local: _Numbers, depth: float) -> Hashable:
        """Return a key for a subgraph, which ignores the names in it."""
        if graph.annotated or any(value.const is None for value in graph.initializers):
            return graph
        for value in graph.initializers:
            assert value.const is not None
            local[value] = self._tensors.first_equal(value.const)
        steps: list[Hashable] = [len(graph.inputs)]
        for value in graph.inputs:
            local[value] = len(local)
        for node in (*graph.nodes(), graph.sink):
            operands = tuple(local.get(value, value) for value in node.inputs)
            steps.append((node.op, operands, self._details(node, local, depth)))
            for value in node.results():
                local[value] = len(local)
        return tuple(steps)


def twin_finder(context: Context) -> Apply:
    """Return the follow-up that does the work of `share_subexpressions` on one node."""
    return _Twins(context).merge


class _Twins(_Numbering):
    """This numbering takes one node at a time, after a rewrite has changed its operands.

    The nodes of an op are entered when the first of them asks. An entry may have gone stale since,
    so it counts only if its node still has that key.
    """

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._unentered: defaultdict[str, list[Node]] | None = None

    def merge(self, node: Node, _: Builder) -> dict[Value, Value] | None:
        if node.op in _NEVER_MERGED or not self._effects.is_pure(node):
            return None
        self._enter_others(node)
        key = self._key(node)
        for graph in node.graph.lineage():
            twin = self._available.get((graph, key))
            if twin is None or twin is node or twin.is_removed or twin.frozen:
                continue
            first, later = (twin, node) if node.can_read(twin.results()[0]) else (node, twin)
            if not later.can_read(first.results()[0]) or _would_need_bad_identity(later):
                continue
            if self._key(twin, math.inf) == self._key(node, math.inf):
                self._available[first.graph, key] = first
                return dict(zip(later.results(), first.results(), strict=True))
        self._available[node.graph, key] = node
        return None

    def _enter_others(self, node: Node) -> None:
        if self._unentered is None:
            self._unentered = defaultdict(list)
            for other in node.graph.model.all_nodes():
                self._unentered[other.op].append(other)
        for other in self._unentered.pop(node.op, ()):
            if other is not node and not (other.is_removed or other.frozen) and other.results():
                self._available.setdefault((other.graph, self._key(other)), other)

    def _key(self, node: Node, depth: float = 1) -> Hashable:
        """Return a node's number. Constants go by their content, since new ones are not pooled."""
        operands = [self._tensors.first_equal(v.const) if v and v.const else v for v in node.inputs]
        return node.op, _operands(node, operands), self._details(node, {}, depth)


def _is_bare(node: Node) -> bool:
    """Return whether a node's op and operands are all there is to it."""
    single = len(node.outputs) == 1 and node.outputs[0] is not None
    return single and not node.attributes and not node.proto.overload


def _would_need_bad_identity(node: Node) -> bool:
    """Return whether merging needs an Identity for an output that may be no tensor."""
    outputs = [value for value in node.results() if value.is_output]
    if not outputs or all(value.dtype for value in outputs) or is_jagged(node):
        return False
    schema = schema_of(node)
    kinds = {kind for formal in schema.outputs for kind in formal.types} if schema else {""}
    return not all(kind.startswith("tensor(") for kind in kinds)


def _operands(node: Node, inputs: Sequence[Hashable]) -> Hashable:
    # In older opsets, only the second operand could be broadcast.
    if len(inputs) == 2 and op_info(node).commutative and node.graph.opset >= BROADCASTING_OPSET:
        return frozenset(inputs)
    operands = tuple(inputs)
    while operands and operands[-1] is None:
        operands = operands[:-1]
    return operands


@cache
def _defaults(op: str, opset: int) -> dict[str, Hashable]:
    schema = find_schema(op, opset)
    declared = {} if schema is None else schema.attributes
    return {name: _plain(a.default_value) for name, a in declared.items() if a.default_value.type}


def _plain(attribute: AttributeProto) -> Hashable:
    """Return a key for an attribute. Floats go by text, so -0.0 is not 0.0, and NaN is NaN."""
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

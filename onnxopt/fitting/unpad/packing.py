"""Run the nodes that work token by token on a list of only the needed tokens.

A packed tensor keeps its rank: [batch, length, ...] becomes [1, tokens, ...].
"""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.analysis.costs import multiply_adds
from onnxopt.analysis.demand import Crossing, Part, complete, leaves_axis
from onnxopt.fitting.unpad.flags import Flags
from onnxopt.fitting.unpad.readers import Readers
from onnxopt.fitting.unpad.tokens import Tokens, is_batch_first
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static
from onnxopt.ops.info import Flow
from onnxopt.ops.microsoft.attention import MULTI_HEAD
from onnxopt.ops.sizes import vector
from onnxopt.quirks.kernels import can_move
from onnxopt.rewrite.builder import Builder

INT64 = TensorProto.INT64
_SWAPPING = groups.ops("Einsum Transpose com.microsoft::FusedMatMul")  # the batch and the sequence


class RowLayout(NamedTuple):
    """The tokens fill the first `axes` axes of a tensor, and each has a row of a fixed shape."""

    part: Part
    axes: int
    row: tuple[int, ...]

    @property
    def sizes(self) -> tuple[Dim, ...]:
        return tuple(site.size for site in self.part)


@lru_cache(maxsize=256)
def layout_of(part: Part | None, shape: Shape) -> RowLayout | None:
    """Return the layout of a tensor that can be packed."""
    if part is None:
        return None
    axes = max(site.axis for site in part) + 1
    row, count = shape[axes:], dims.product(site.size for site in part)
    if not is_static(row) or 0 in row or dims.product(shape[:axes]) != count:
        return None
    return RowLayout(part, axes, tuple(row)) if len(part) == 1 or axes <= 2 else None


def packed_nodes(tokens: Tokens, readers: Readers) -> dict[Node, Crossing]:
    """Return, in order, each group of connected nodes that can be packed and has a product."""
    steps = (step for step in readers.steps if step[0] not in readers.carriers)
    able = {node: found for node, found in steps if _can_pack(tokens, node, found)}
    pending = [node for node in able if multiply_adds(node) != 0]
    chosen = set(pending)
    while pending:
        node = pending.pop()
        sources = (node.operand(position).producer for position in able[node].operands)
        for other in (*sources, *(user for value in node.results() for user in value.users())):
            if other in able and other not in chosen:
                chosen.add(other)
                pending.append(other)
    return {node: able[node] for node in reversed(able) if node in chosen}


def _can_pack(tokens: Tokens, node: Node, crossing: Crossing) -> bool:
    if node.op in ("Attention", MULTI_HEAD, *groups.LENGTH_BOUND):
        return False
    if node.outputs[0] not in tokens.late or Flow.APPENDED in crossing.flows:
        return False
    shape = tokens.sizes.shape
    if (layout := layout_of(complete(crossing.results.get(0)), shape(node.output))) is None:
        return False
    if node.op == "Expand" and not all(leaves_axis(node, site.axis) for site in layout.part):
        return False
    for position, sites in crossing.operands.items():
        value, part = node.operand(position), complete(sites)
        if part is None:  # it is broadcast along the batch or the sequence
            row = shape(value)[len(shape(value)) - len(layout.row) :] if layout.row else ()
            fits = node.op in groups.ELEMENTWISE and layout.axes == 2 and is_static(row)
        else:
            fits = (own := layout_of(part, shape(value))) is not None and own.sizes == layout.sizes
        if not fits or not can_move(value.dtype):
            return False
    results = (node.outputs[index] for index in crossing.results)
    are_rows = all(
        v is None or (can_move(v.dtype) and is_static(shape(v)[layout.axes :])) for v in results
    )
    return are_rows and all(map(tokens.has_size, layout.sizes))


class _Indices:
    """These indices lead between the padded and the packed tensors of one length."""

    def __init__(self, graph: Builder, flags: Flags, part: Part) -> None:
        self._graph, self._flags, self._part = graph, flags, part
        needed = flags.fitted(flags.needed, part)
        self.shape = graph.Shape(needed)
        zero, one = graph.integers(0), graph.integers(1)
        self._batch, self._length = (graph.Gather(self.shape, index) for index in (zero, one))
        # The first token is always kept, so that padding can be filled from its own sequence. A
        # number from another one might be a NaN, which even a weight of 0 would pass on.
        is_first = graph.Equal(graph.Range(zero, self._length, one), zero)
        self._kept = graph.Or(graph.Cast(needed, to=TensorProto.BOOL), is_first)
        self._flat = graph.Reshape(self._kept, shape=[-1])

    @cached_property
    def rows(self) -> Value:
        """Return [1, tokens], the place of each kept token in the flattened batch."""
        return self._graph.NonZero(self._flat)

    @cached_property
    def transposed_rows(self) -> Value:
        graph = self._graph
        steps = graph.Mul(graph.Mod(self.rows, self._length), self._batch)
        return graph.Add(steps, graph.Div(self.rows, self._length))

    @cached_property
    def places(self) -> Value:
        """Return [batch, length], the place of each token, or of the one before, among the kept."""
        graph = self._graph
        counts = graph.CumSum(graph.Cast(self._flat, to=INT64), graph.integers(0))
        return graph.Gather(graph.Sub(counts, graph.integers(1)), self._flags.numbers(self._kept))

    @cached_property
    def real_places(self) -> Value:
        """Return the places with -1 for all padding."""
        graph, flags = self._graph, self._flags
        real = graph.Cast(flags.fitted(flags.real, self._part), to=TensorProto.BOOL)
        return graph.Where(real, self.places, graph.integers(-1))


class Packer:
    """A packer builds the packed twin of each chosen node, and the ways in and out."""

    def __init__(
        self, graph: Builder, tokens: Tokens, flags: Flags, chosen: Collection[Node]
    ) -> None:
        self._graph, self._tokens, self._flags = graph, tokens, flags
        # What is made of packed tensors has all tokens. Others may have one sequence for all.
        self._whole: set[Value] = set()
        for node in tokens.graph.nodes():
            if node in chosen or not self._whole.isdisjoint(node.inputs):
                self._whole.update(tokens.late.intersection(node.results()))
        self._indices: dict[tuple[Dim, ...], _Indices] = {}
        self._twins: dict[tuple[Value, RowLayout], Value] = {}
        self.packed: dict[Value, RowLayout] = {}  # the results of the chosen nodes

    def rebuild(self, node: Node, crossing: Crossing) -> None:
        graph, shape = self._graph, self._tokens.sizes.shape
        layout = layout_of(complete(crossing.results[0]), shape(node.output))
        assert layout is not None
        twins = self._again(node, crossing, layout)
        for index, (old, new) in enumerate(zip(node.outputs, twins, strict=True)):
            if old is None or new is None:
                continue
            if index in crossing.results:
                self.packed[old] = layout._replace(row=shape(old)[layout.axes :])  # type: ignore[arg-type]
                self._twins[old, self.packed[old]] = new
            else:  # the range that a DynamicQuantizeLinear has measured
                graph.graph.replace(old, new)

    def unpacked(self, value: Value, *, zeroed: bool) -> Value:
        """Build a packed result at its old shape. Unless `zeroed`, padding holds anything."""
        graph, layout = self._graph, self.packed[value]
        indices, rows = self._of(layout), self._twins[value, layout]
        rows = graph.Reshape(rows, shape=[-1, *layout.row])
        if zeroed:
            zeros = graph.Expand(graph.constant(0, value.dtype), shape=[1, *layout.row])
            rows = graph.Concat(rows, zeros, axis=0)
        places = indices.real_places if zeroed else indices.places
        lead = self._tokens.sizes.shape(value)[: layout.axes]
        return graph.Gather(rows, self._flags.spread(places, layout.part, lead))

    def _of(self, layout: RowLayout) -> _Indices:
        if layout.sizes not in self._indices:
            self._indices[layout.sizes] = _Indices(self._graph, self._flags, layout.part)
        return self._indices[layout.sizes]

    def _again(self, node: Node, crossing: Crossing, layout: RowLayout) -> Sequence[Value | None]:
        graph, operands = self._graph, list(node.inputs)
        for position, sites in crossing.operands.items():
            value = node.operand(position)
            own = layout_of(complete(sites), self._tokens.sizes.shape(value))
            operands[position] = (
                self._twin(value, own) if own else self._pack_broadcast(value, layout)
            )
        target = [*[1] * (layout.axes - 1), -1, *layout.row]
        if node.op in groups.RESHAPING:
            twin = graph.node("Reshape", operands[0], shape=target)
            twin.inherit_notes(node)
            return [twin.output]
        twins = graph.node(node.op, *operands, results=len(node.outputs), like=node).outputs
        return [graph.Reshape(twins[0], shape=target)] if node.op in _SWAPPING else twins

    def _twin(self, value: Value, layout: RowLayout) -> Value:
        if (value, layout) not in self._twins:
            source, tokens = value.producer, self._tokens
            found = None
            if source is not None and source.op in groups.DEQUANTIZING:  # which runtimes fuse
                found = tokens.cross(source, 0, layout.part, from_result=True)
            if source and found and [*found.operands] == [0] and can_move(source.operand(0).dtype):
                (twin,) = filter(None, self._again(source, found, layout))
            elif value in self._whole or layout.axes != 2 or len(layout.part) != 2:
                twin = self._pack(value, layout)
            else:
                twin = self._pack_broadcast(value, layout)
            self._twins[value, layout] = twin
        return self._twins[value, layout]

    def _pack_broadcast(self, value: Value, layout: RowLayout) -> Value:
        graph, shape = self._graph, self._tokens.sizes.shape(value)
        row = ((1,) * len(layout.row) + shape)[len(shape) :]
        sizes = self._of(layout).shape
        if not is_batch_first(layout.part):
            sizes = graph.Gather(sizes, graph.integers([1, 0]))
        whole = graph.Expand(value, vector(graph, sizes, *[1] * len(row)))
        return self._pack(whole, layout._replace(row=row))  # type: ignore[arg-type]

    def _pack(self, value: Value, layout: RowLayout) -> Value:
        graph, indices = self._graph, self._of(layout)
        rows = indices.rows if is_batch_first(layout.part) else indices.transposed_rows
        if layout.axes != 2:
            rows = graph.Reshape(rows, shape=[*[1] * (layout.axes - 1), -1])
        return graph.Gather(graph.Reshape(value, shape=[-1, *layout.row]), rows)

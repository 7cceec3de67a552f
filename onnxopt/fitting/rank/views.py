"""Reshape, transpose and broadcast tensors whose own shape has too many axes to be built."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from functools import partial, reduce
from itertools import groupby
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.ir import Graph, Value, dims
from onnxopt.ir.dims import Atom, Dim, Shape
from onnxopt.ops.facts import is_static
from onnxopt.ops.forms import NoFormError
from onnxopt.ops.sizes import ALLOWZERO_OPSET, EXPAND_OPSET, evaluated, repeated, vector
from onnxopt.passes.shape_folding import constant_target
from onnxopt.rewrite.builder import Builder

Groups = list[list[int]]
_WHERE_OPSET = 9


class StandIn(NamedTuple):
    """A stand-in `value` has the elements of a tensor of `shape` in order, in some other shape."""

    value: Value
    shape: Shape


def runs(labels: Iterable[Hashable]) -> Groups:
    """Group neighbouring axes that have equal labels. An axis labelled None is left out."""
    kept = [(label, axis) for axis, label in enumerate(labels) if label is not None]
    return [[axis for _, axis in run] for _, run in groupby(kept, key=lambda pair: pair[0])]


def merged(shape: Shape, groups: Groups) -> Shape:
    return tuple(dims.product(shape[axis] for axis in group) for group in groups)


def padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


def broadcast_runs(shapes: Sequence[Shape], result: Shape) -> Groups:
    """Group the axes along which the same operands are repeated. All shapes have one rank."""

    def label(axis: int) -> Hashable:
        sizes = [shape[axis] for shape in shapes]
        if any(size not in (1, result[axis]) for size in sizes):
            return axis  # only a run can tell who is repeated
        return None if result[axis] == 1 else tuple(size == 1 for size in sizes)

    return runs(map(label, range(len(result))))


class SizeSources:
    """This index says where in the graph each symbolic size can be read."""

    def __init__(self) -> None:
        self._found = defaultdict[Dim, dict[Graph, tuple[Value, int, bool]]](dict)

    def add(self, value: Value) -> None:
        is_sizes = value.items is not None and value.dtype == TensorProto.INT64
        items = tuple(value.items.flat) if value.items is not None and is_sizes else ()
        for sizes, is_item in ((value.shape or (), False), (items, True)):
            for index, size in enumerate(sizes):
                if not isinstance(size, int):
                    self._found[size].setdefault(value.graph, (value, index, is_item))

    def size(self, graph: Builder, size: Dim) -> Value:
        """Return a size as a vector of one element."""
        if isinstance(size, int):
            return graph.integers([size])
        for value, index, is_item in self._found[size].values():
            if graph.root.can_read(value):
                sizes = graph.Reshape(value, shape=[-1]) if is_item else graph.Shape(value)
                return graph.Gather(sizes, graph.integers([index]))
        if (atom := dims.atom_of(size)) is not None:
            return self._atom(graph, atom)
        return evaluated(graph, size, partial(self.size, graph))

    def _atom(self, graph: Builder, atom: Atom) -> Value:
        if atom.kind == "broadcast" and graph.opset >= _WHERE_OPSET:
            sizes, one = [self.size(graph, size) for size in atom.arguments], graph.integers([1])
            return reduce(lambda a, b: graph.Where(graph.Equal(a, one), b, a), sizes)
        op = {"floordiv": "Div", "min": "Min", "max": "Max"}.get(atom.kind)
        rounds_down = op != "Div" or all(map(dims.is_nonnegative, atom.arguments))
        if op is None or not rounds_down or not graph.can_emit(op, TensorProto.INT64):
            raise NoFormError("has a size that cannot be read elsewhere; --input-shape may fix it")
        return graph.node(op, *(self.size(graph, size) for size in atom.arguments)).output


class Views:
    """These methods build nodes of at most `limit` axes, or raise NoFormError."""

    def __init__(self, graph: Builder, limit: int, sources: SizeSources) -> None:
        self.graph, self.limit, self._sources = graph, limit, sources

    def sizes(self, shape: Sequence[Dim]) -> Value:
        sizes = (n if isinstance(n, int) else self._sources.size(self.graph, n) for n in shape)
        return vector(self.graph, *sizes)

    def view(self, x: StandIn, groups: Groups) -> Value:
        return self.reshaped(x.value, merged(x.shape, groups))

    def reshaped(self, value: Value, shape: Shape) -> Value:
        graph, before = self.graph, value.shape
        if len(shape) > self.limit:
            raise NoFormError(f"needs {len(shape)} axes")
        if before == shape:
            return value
        if value.const is not None and is_static(shape):
            return graph.store(value.const.reshaped(tuple(shape)), value.name)
        if (target := constant_target(before, shape)) is not None:
            return graph.Reshape(value, shape=target)
        if graph.opset >= ALLOWZERO_OPSET:
            return graph.Reshape(value, self.sizes(shape), allowzero=1)
        # A size of 0 would mean the operand's size at that axis.
        copied = (*(before or ()), *(1,) * len(shape))
        if any(dims.nonzero_or(size, copied[axis]) != size for axis, size in enumerate(shape)):
            raise NoFormError(f"has several dynamic sizes, which needs opset {ALLOWZERO_OPSET}")
        return graph.Reshape(value, self.sizes(shape))

    def transposed(self, x: StandIn, perm: Sequence[int]) -> StandIn:
        """Transpose in one step if the runs of axes that stay together are few enough."""
        result = tuple(x.shape[axis] for axis in perm)
        order = [axis for axis in range(len(perm)) if x.shape[axis] != 1]  # as they stand now
        wanted, value = [axis for axis in perm if axis in order], x.value
        while order != wanted:
            step = (
                wanted if len(_blocks(order, wanted)) <= self.limit else self._toward(order, wanted)
            )
            blocks = _blocks(order, step)
            before = sorted(blocks, key=lambda block: order.index(block[0]))
            value = self.view(StandIn(value, x.shape), before)
            value, order = self.graph.Transpose(value, perm=[*map(before.index, blocks)]), step
        return StandIn(value, result)

    def _toward(self, order: list[int], wanted: list[int]) -> list[int]:
        """Return an order in which the first misplaced run of axes is in its place."""
        place = next(i for i, (a, b) in enumerate(zip(order, wanted, strict=True)) if a != b)
        block = _blocks(order, wanted[place:])[0]
        start, stop = order.index(block[0]), order.index(block[-1]) + 1
        if self.limit < 4:  # rotating the rest takes one axis fewer than swapping two parts of it
            return order[:place] + order[start:] + order[place:start]
        return order[:place] + block + order[place:start] + order[stop:]

    def expanded(self, x: StandIn, result: Shape) -> StandIn:
        """Broadcast to a shape, along as many axes at a time as the limit allows."""
        value, shape = x.value, padded(x.shape, len(result))
        while shape != result:
            step = shape
            for axis in (axis for axis, size in enumerate(result) if shape[axis] != size):
                more = (*result[: axis + 1], *shape[axis + 1 :])
                if step != shape and len(broadcast_runs([shape], more)) > self.limit:
                    break
                step = more
            groups = broadcast_runs([shape], step)
            pairs = list(zip(merged(shape, groups), merged(step, groups), strict=True))
            if self.graph.opset < EXPAND_OPSET and any(old not in (1, new) for old, new in pairs):
                raise NoFormError(f"broadcasts dynamic sizes, which needs opset {EXPAND_OPSET}")
            counts = self.sizes([1 if old == new else new for old, new in pairs])
            value = repeated(self.graph, self.view(StandIn(value, shape), groups), counts)
            shape = step
        return StandIn(value, result)


def _blocks(order: list[int], wanted: list[int]) -> Groups:
    """Split the `wanted` axes into the runs that also stand together in `order`."""
    shifts = [order.index(axis) - place for place, axis in enumerate(wanted)]
    return [[wanted[place] for place in run] for run in runs(shifts)]

"""Describe the indices that a Slice or a Gather takes along one axis."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.analysis.demand import Site, exact_shape
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.facts import is_static, known_items
from onnxopt.ops.indexing import OPEN_ENDS, slice_arguments, slice_bounds
from onnxopt.rewrite.builder import Builder

_END = OPEN_ENDS[-1]


class Entry(NamedTuple):
    """This is one size in the target of a Reshape."""

    target: Value
    axis: int
    size: Dim

    def is_one(self, graph: Builder) -> Value:
        entry = graph.Gather(self.target, graph.integers([self.axis]))
        return graph.Equal(entry, graph.integers([1]))


@dataclass(frozen=True)
class Selection:
    """The indices are a fixed range or a tensor. All are taken where the size `unless` is 1."""

    indices: range | Value
    unless: Entry | None = None

    @property
    def is_an_end(self) -> bool:
        """Return whether it takes from either end, and so also suits an axis that is broadcast."""
        if isinstance(x := self.indices, range):
            return x.step == 1 and (x.start == 0 < x.stop or (x.start < 0 and x.stop in OPEN_ENDS))
        return (items := known_items(x)) is not None and {*items.flat} in ({0}, {-1}, {0, -1})

    def count(self, size: Dim) -> Dim:
        """Return how many indices it takes of an axis of this size."""
        if not isinstance(x := self.indices, range):
            return dims.product(exact_shape(x))
        count = slice_bounds(size, x.start, x.stop, x.step)[1]
        return count if self.unless is None else dims.if_negative(self.unless.size - 2, size, count)

    def count_at_run_time(self, graph: Builder, size: Value) -> Value:
        """Build the count of a selection that is a tensor or an end."""
        if not isinstance(x := self.indices, range):
            return graph.integers([self.count(0)])
        count = graph.Min(size, graph.integers([min(-x.start, _END) or x.stop]))
        return count if self.unless is None else graph.Where(self.unless.is_one(graph), size, count)

    def shape(self, value: Value, site: Site) -> Shape:
        """Return the shape of a value once the selection is made."""
        shape = list(exact_shape(value))
        shape[site.axis] = (dims.quotient(shape[site.axis], site.size) or 0) * self.count(site.size)
        return tuple(shape)

    def take(self, graph: Builder, value: Value, axis: int) -> Value:
        if isinstance(x := self.indices, range):
            starts, ends = self._limit(graph, x.start, 0), self._limit(graph, x.stop, _END)
            steps = None if x.step == 1 else [x.step]
            return graph.Slice(value, starts=starts, ends=ends, axes=[axis], steps=steps)
        if x.const is not None:
            return graph.Gather(value, graph.integers(x.const.numpy().ravel()), axis=axis)
        return graph.Gather(value, x if x.shape else graph.Unsqueeze(x, axes=[0]), axis=axis)

    def _limit(self, graph: Builder, own: int, of_all: int) -> Value | list[int]:
        if self.unless is None or own == of_all:
            return [own]
        return graph.Where(self.unless.is_one(graph), *map(graph.integers, ([of_all], [own])))


def selections(node: Node) -> Iterator[tuple[int, Selection, bool]]:
    """Yield each axis that a Slice or a Gather cuts, with a selection and whether that is exact.

    After the exact selection comes an end that covers it, which more nodes can work on.
    """
    rank, given = len(exact_shape(node.operand(0))), node.input(1)
    taken: list[tuple[int, range | Value, list[int]]] = []  # with the outermost indices
    if node.op == "Slice":
        for axis, start, end, step in slice_arguments(node) or ():
            if isinstance(start, int) and isinstance(end, int) and step > 0 and end != 0:
                last = -1 if end in OPEN_ENDS else end - 1
                taken.append((axis, range(start, end, step), [start, last]))
    elif given is not None and is_static(given.shape) and len(given.shape) <= 1:
        items = known_items(given) if given.const else None
        taken.append((node.get("axis", 0), given, [] if items is None else [*items.flat]))
    for axis, indices, limits in taken:
        yield axis % rank, Selection(indices), True
        if limits and (min(limits) >= 0 or max(limits) < 0) and max(map(abs, limits)) < dims.MOST:
            cover = range(max(limits) + 1) if min(limits) >= 0 else range(min(limits), _END)
            yield axis % rank, Selection(cover), False

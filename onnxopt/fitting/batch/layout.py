"""Build the nodes that measure a batched tensor, repeat one for each sample, or move its batch."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto, helper

from onnxopt.fitting.batch.places import NEW_AXIS, BatchError, Place, shape_of
from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import operand_for, operand_names
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.facts import known_items
from onnxopt.ops.sizes import (
    ALLOWZERO_OPSET,
    product,
    quotient,
    repeated,
    reshaped_with_zeros,
    size_along,
    vector,
)
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target

Size = int | Value  # a value has the shape [1]


class Layout:
    """A layout adds nodes in front of `node`. All shapes and sizes are those of the original."""

    def __init__(self, node: Node, batch: int, source: Value, axis: int) -> None:
        """The new size of the batch is that of `source` along `axis`."""
        self.graph, self._node = Builder(node, Target()), node
        self._batch, self._source, self._axis = batch, source, axis

    def count(self) -> Value:
        """Return the number of samples."""
        return size_along(self.graph, self._source, self._axis)

    def entries(self, sizes: Value) -> list[Size]:
        """Return the entries of a vector of the original, as numbers where those are known."""
        graph, (length,), items = self.graph, shape_of(sizes), known_items(sizes)
        assert isinstance(length, int)
        if sizes.dtype != TensorProto.INT64:
            sizes = graph.Cast(sizes, to=TensorProto.INT64)
        return [
            item if isinstance(item, int) else graph.Gather(sizes, graph.integers([index]))
            for index, item in enumerate([None] * length if items is None else items.tolist())
        ]

    def scaled(self, size: Size) -> Size:
        """Return the new size of an axis that holds the batch."""
        return product(self.graph, self.count(), quotient(self.graph, size, self._batch))

    def sizes(self, x: Value, shape: Shape, place: Place | None) -> list[Size]:
        """Return the sizes that `x` has in the original. It has its batch at `place`, if any."""
        sizes: list[Size] = []
        for axis, dim in enumerate(shape):
            if isinstance(dim, int):
                sizes.append(dim)
                continue
            size: Size = size_along(self.graph, x, axis + (place == NEW_AXIS))
            if place is not None and axis == place.axis:
                size = product(self.graph, quotient(self.graph, size, self.count()), self._batch)
            sizes.append(size)
        return sizes

    def reshaped(
        self,
        x: Value,
        sizes: Sequence[Size],
        place: Place,
        copies: bool = False,
        counts: bool = False,
    ) -> Value:
        """Reshape, with the batch at `place`. One size may be -1, and 0 is 0 unless it `copies`.

        If it `counts` the samples, a sample of the wrong size fails and does not pass for several.
        """
        sizes, axis = [1, *sizes] if place == NEW_AXIS else list(sizes), max(place.axis, 0)
        unsure = _maybe_zero(sizes)
        # A -1 has no meaning beside another one, or beside a size that turns out to be 0.
        is_free = not counts and {*unsure} <= {axis}
        sizes[axis] = -1 if is_free or sizes[axis] == -1 else self.scaled(sizes[axis])
        if copies:
            return self.graph.Reshape(x, vector(self.graph, *sizes))
        return self._reshaped_literally(x, sizes, unsure)

    def _reshaped_literally(self, x: Value, sizes: Sequence[Size], unsure: list[int]) -> Value:
        """Reshape so that a size of 0 stays 0. Only the `unsure` axes may have that size."""
        graph = self.graph
        if graph.opset >= ALLOWZERO_OPSET:
            return graph.Reshape(x, vector(graph, *sizes), allowzero=None if -1 in sizes else 1)
        if len(unsure) > 1:
            return reshaped_with_zeros(graph, x, vector(graph, *sizes))
        sizes = [-1 if axis in unsure else size for axis, size in enumerate(sizes)]
        return graph.Reshape(x, vector(graph, *sizes))

    def _factors(self, shape: Shape, sizes: Sequence[Size], place: Place) -> tuple[Size, Size]:
        """Return the sizes in front of the batch and behind it, within its axis."""
        each, inner = sizes[place.axis], place.inner(shape, self._batch)
        if isinstance(place.outer, int):
            return place.outer, quotient(self.graph, each, place.outer * self._batch)
        if isinstance(inner, int):
            return quotient(self.graph, each, inner * self._batch), inner
        raise BatchError(f"at {self._node}, the batch lies between two dynamic sizes in one axis")

    def _unmerged(
        self, shape: Shape, sizes: Sequence[Size], place: Place
    ) -> tuple[list[Size], int]:
        """Return sizes in which the batch has an axis of its own, and that axis."""
        if place == NEW_AXIS:
            return [1, *sizes], 0
        outer, inner = ([size] * (size != 1) for size in self._factors(shape, sizes, place))
        head = [*sizes[: place.axis], *outer]
        return [*head, self._batch, *inner, *sizes[place.axis + 1 :]], len(head)

    def moved(self, x: Value, shape: Shape, old: Place, new: Place) -> Value:
        """Return a tensor whose batch, of 1 in the original, lies at another place."""
        if old == new:
            return x
        sizes = self.sizes(x, shape, old)
        if old.offset(shape) != new.offset(shape):
            # Both ways go by the front, since one split of the axes may not show both places.
            for place, is_source in ((old, True), (new, False)):
                if place.offset(shape) != 1:
                    split, axis = self._unmerged(shape, sizes, place)
                    order = [axis, *range(axis), *range(axis + 1, len(split))]
                    if not is_source:
                        split, axis = [split[i] for i in order], 0
                        order = [order.index(i) for i in range(len(order))]
                    x = self.reshaped(x, split, Place(axis))
                    x = self.graph.Transpose(x, perm=order)
        return self.reshaped(x, sizes, new)

    def first_sample(self, x: Value, axis: int) -> Value:
        """Return one sample of a tensor whose samples are all equal."""
        return self.graph.Gather(x, self.graph.integers([0]), axis=axis)

    def repeated(self, x: Value, shape: Shape, place: Place) -> Value:
        """Return a tensor without a batch, repeated for each sample."""
        if place != NEW_AXIS and shape[place.axis] in (1, self._batch):
            split, axis, sizes = None, place.axis, []
        else:
            sizes = self.sizes(x, shape, None)
            split, axis = self._unmerged(shape, sizes, place)
            x = self._reshaped_literally(x, split, _maybe_zero(split))
        if self._batch > 1 and shape[place.axis] != 1:
            x = self.first_sample(x, axis)
        x = self._expanded(x, len(split or shape), axis, self.count())
        return x if split is None else self.reshaped(x, sizes, place)

    def widened(
        self, x: Value, shape: Shape, has_batch: bool, dim: Dim, size: Size, new: Place
    ) -> Value:
        """Return a tensor whose axis of size 1 is broadcast to `dim`, which `size` computes."""
        axis = new.axis
        wide = (*shape[:axis], dim, *shape[axis + 1 :])
        if not has_batch:
            return self._expanded(x, len(shape), axis, self.scaled(size))
        sizes = self.sizes(x, shape, Place(axis))
        sizes[axis] = size
        rank = len(shape)
        for spare, copies in zip((axis, axis + 1), self._factors(wide, sizes, new), strict=True):
            if copies != 1:  # in front of the batch, and then behind it
                spare, rank = spare + rank - len(shape), rank + 1
                x = self._expanded(self.graph.Unsqueeze(x, axes=[spare]), rank, spare, copies)
        return self.reshaped(x, sizes, new)

    def _expanded(self, x: Value, rank: int, axis: int, size: Size) -> Value:
        counts = (size if own == axis else 1 for own in range(rank))
        return repeated(self.graph, x, vector(self.graph, *counts))

    def cuts(self) -> dict[str, list[Size]]:
        """Return all arguments of the node, which is a Slice. They must share one dtype."""
        found: dict[str, list[Size]] = {}
        for name in ("starts", "ends", "axes", "steps"):
            operand = operand_for(self._node, name)
            if entries := self.entries(operand) if operand else self._node.get(name):
                found[name] = entries
        return found

    def set_arguments(self, arguments: Mapping[str, Sequence[Size]]) -> None:
        for name, given in arguments.items():
            self.set_argument(name, given)

    def set_argument(self, name: str, given: int | Sequence[Size]) -> None:
        """Give the node another argument, as an attribute or an operand."""
        node, names = self._node, operand_names(self._node.op, self.graph.opset)
        if name in names:
            assert not isinstance(given, int)
            operands = [*node.inputs, *[None] * (names.index(name) + 2 - len(node.inputs))]
            operands[names.index(name) + 1] = vector(self.graph, *given)
            node.graph.set_inputs(node, operands)
        elif isinstance(given, int) or all(isinstance(size, int) for size in given):
            node.set_attribute(helper.make_attribute(name, given))
        else:
            raise BatchError(f"{node} holds the batch in an attribute; raise --opset first")


def _maybe_zero(sizes: Sequence[Size]) -> list[int]:
    """Return the axes whose size is not known to be positive."""
    return [axis for axis, size in enumerate(sizes) if not isinstance(size, int) or size <= 0]

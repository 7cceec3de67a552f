"""Say where the batch lies in a tensor, and where it may lie after a Reshape."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxopt.common.errors import InputError
from onnxopt.ir import Value, dims
from onnxopt.ir.dims import Dim, Shape


class BatchError(InputError):
    """The batch cannot be followed through the model."""


class Place(NamedTuple):
    """The batch is the middle factor of an axis whose size is `outer * batch * inner`."""

    axis: int
    outer: Dim = 1

    def offset(self, shape: Shape) -> Dim:
        """Return the product of all sizes in front of the batch, which a Reshape preserves."""
        return dims.product(shape[: max(self.axis, 0)]) * self.outer

    def inner(self, shape: Shape, batch: int) -> Dim | None:
        """Return the last factor of the axis, or None if the axis cannot hold the batch so."""
        return dims.quotient(shape[self.axis], self.outer * batch)


# A batch of 1 may have no axis at all, as after a Squeeze. The tensor then gets a new first one.
NEW_AXIS = Place(-1)


def shape_of(value: Value) -> Shape:
    """Return the shape that a tensor has in the original, on inputs that are not empty."""
    assert value.shape is not None
    return tuple(map(dims.if_nonempty, value.shape))


def places_at(offset: Dim, shape: Shape, batch: int) -> Iterator[Place]:
    """Yield the places with this offset. Only a batch of 1 can have several."""
    for axis in range(len(shape)):
        outer = dims.quotient(offset, dims.product(shape[:axis]))
        if outer is not None and Place(axis, outer).inner(shape, batch) is not None:
            yield Place(axis, outer)

"""Write the sizes, positions and axes of a form's operands, as constants where they are known."""

from collections.abc import Sequence

from onnx import TensorProto

from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Shape
from onnxopt.ops.forms import Body
from onnxopt.ops.sizes import product, vector

Size = int | str  # a number, or the name of an int64 tensor with one element

_NEGATIVE_AXES_OPSET = 11
_LONGEST_STORED = 512


def size_of(body: Body, name: str, shape: Shape, axis: int) -> Size:
    size = shape[axis]
    return size if isinstance(size, int) else body.size(name, from_front(axis, len(shape)))


def counting(body: Body, size: Size) -> str:
    """Write the vector 0, 1, ..., size - 1."""

    def stored() -> str:
        return body.constant(list(range(int(size))))

    def found() -> str:
        ones = body.Not(body.Cast(body.ConstantOfShape(vector(body, size)), to=TensorProto.BOOL))
        return body.Reshape(body.NonZero(ones), [-1])

    if isinstance(size, str):
        return body.first_of(lambda: body.indices(size), found)
    if size <= _LONGEST_STORED:
        return stored()
    return body.first_of(lambda: body.Range(0, size, 1), stored)


def with_axes(body: Body, name: str, rank: int, axes: Sequence[int]) -> str:
    """Give a tensor of this rank new axes of size 1, counted from the front of the result."""
    if not axes:
        return name

    def reshaped() -> str:
        kept = [axis for axis in range(rank + len(axes)) if axis not in axes]
        # Only the sizes in front can be copied. One other size can be left for Reshape to find.
        target: list[Size] = [1] * (rank + len(axes))
        for old, new in enumerate(kept):
            target[new] = 0 if old == new else -1 if rank == 1 else body.size(name, old)
        return body.Reshape(name, vector(body, *target))

    # With several moved axes, a size of 0 would be taken for a copy.
    is_safe = rank <= 1 or min(axes) >= rank
    return body.first_of(
        lambda: body.Unsqueeze(name, axes=list(axes)), reshaped if is_safe else None
    )


def flat_places(body: Body, name: str, shape: Shape, axes: Sequence[int]) -> tuple[str, Size]:
    """Write the flat index of each element along these axes, and count them. No axes give ""."""
    place = ""
    stride: Size = 1
    for axis in reversed(axes):
        size, behind = size_of(body, name, shape, axis), len(shape) - from_front(axis, len(shape))
        steps = counting(body, size)
        steps = steps if stride == 1 else body.Mul(steps, vector(body, stride))
        place = body.plus(place, with_axes(body, steps, 1, range(1, behind)))
        stride = product(body, stride, size)
    return place, stride


def spelled_axes(body: Body, x: str, axes: Sequence[int]) -> list[int]:
    """Return axes of an operand as the opset takes them."""
    if body.opset >= _NEGATIVE_AXES_OPSET or min(axes, default=0) >= 0:
        return list(axes)
    return [from_front(axis, body.rank(x)) for axis in axes]


def axes_from(body: Body, x: str, axis: int) -> list[int]:
    """Return an axis of an operand and all behind it."""
    return spelled_axes(body, x, range(axis if axis < 0 else axis - body.rank(x), 0))

"""Write Split, Expand and Where, which pass numbers on bit for bit."""

from functools import partial

from onnx import TensorProto

from onnxopt.ir.arguments import argument, from_front
from onnxopt.ir.dims import Shape
from onnxopt.ir.tensor import is_float
from onnxopt.jagged.writing import tensor
from onnxopt.ops.forms import Body, NoFormError, spells
from onnxopt.ops.simpler.choices import gathered
from onnxopt.ops.simpler.sizes import Size, counting, size_of, with_axes
from onnxopt.ops.sizes import product, quotient, total, vector

_FED_SLICE_OPSET = 10
_MULTIPLIED = (TensorProto.INT32, TensorProto.INT64)


def _piece(body: Body, x: str, axis: int, start: Size, size: Size) -> str:
    end = total(body, start, size)

    def sliced() -> str:
        if isinstance(start, int) and isinstance(end, int):
            return body.Slice(x, starts=[start], ends=[end], axes=[axis])
        body.needs(_FED_SLICE_OPSET)
        return body.Slice(x, starts=vector(body, start), ends=vector(body, end), axes=[axis])

    def picked() -> str:
        return body.Gather(x, body.Add(counting(body, size), vector(body, start)), axis=axis)

    return body.first_of(sliced, picked)


def _even_sizes(body: Body, x: str, axis: int, count: int) -> list[Size]:
    """Return the sizes of an even Split. Each is rounded up, and the last takes what is left."""
    shape = body.operands[x].shape
    whole = body.size(x, axis) if shape is None else size_of(body, x, shape, axis)
    rounded = total(body, whole, count - 1)
    part = quotient(body, rounded, count)
    return [*[part] * (count - 1), total(body, whole, product(body, part, 1 - count))]


@spells("Split")
def split(
    body: Body, x: str, fed: str = "", *, axis: int = 0, split: object = (), num_outputs: int = 0
) -> list[str]:
    count, sizes = len(body.node.outputs), argument(body.node, "split")
    if axis < 0 and (body.opset < 11 or body.operands[x].shape is not None):
        axis = from_front(axis, body.rank(x))
    if sizes is None:
        sizes = [body.Gather(fed, [position]) for position in range(count)]
    start: Size = 0
    pieces = []
    for size in sizes or _even_sizes(body, x, axis, count):
        pieces.append(_piece(body, x, axis, start, size))
        start = total(body, start, size)
    return pieces


def repeats(body: Body, own: Size, wanted: Size) -> Size:
    """Return how often an axis is repeated as it is broadcast with one of the wanted size."""
    if isinstance(own, int):
        return wanted if own == 1 else 1
    if wanted == 1:
        return 1
    is_one = body.Cast(body.Equal(own, [1]), to=TensorProto.INT64)
    return total(body, product(body, is_one, total(body, wanted, -1)), 1)


def _wanted_sizes(body: Body, shape: str) -> list[Size]:
    if (known := argument(body.node, "shape")) is not None:
        return list(known)
    return [body.Gather(shape, [axis]) for axis in range(body.fixed(shape, 0))]


def _tiled(body: Body, x: str, shape: str) -> str:
    own, wanted = body.shape(x), _wanted_sizes(body, shape)
    added = max(len(wanted) - len(own), 0)
    wanted = [*[1] * (len(own) - len(wanted)), *wanted]
    counts = wanted[:added]
    for axis, size in enumerate(wanted[added:]):
        counts.append(repeats(body, size_of(body, x, own, axis), size))
    x = with_axes(body, x, len(own), range(added))
    return x if set(counts) <= {1} else body.Tile(x, vector(body, *counts))


def _times_ones(body: Body, x: str, shape: str) -> str:
    dtype = body.dtype(x)
    if not (is_float(dtype) or dtype in (*_MULTIPLIED, TensorProto.BOOL)):
        raise NoFormError("needs Tile and known ranks for its dtype")
    times = body.And if dtype == TensorProto.BOOL else body.Mul

    def axis_by_axis() -> str:
        if (sizes := argument(body.node, "shape")) is None:
            raise NoFormError("needs Tile or ConstantOfShape for a shape that is not constant")
        y = x
        for behind, size in enumerate(reversed(sizes)):
            ones = body.constant([1] * size, dtype)
            y = times(y, with_axes(body, ones, 1, range(1, behind + 1)))
        return y

    return body.first_of(
        lambda: times(x, body.ConstantOfShape(shape, value=tensor([1], dtype))), axis_by_axis
    )


@spells("Expand")
def expand(body: Body, x: str, shape: str) -> str:
    return body.first_of(*(partial(way, body, x, shape) for way in (_tiled, _times_ones)))


@spells("Where")
def where(body: Body, condition: str, x: str, y: str) -> str:
    """Floats are gathered, since a product with a mask would turn an infinity into NaN."""
    dtype = body.dtype(x)

    def logic() -> str:
        return body.Or(body.And(condition, x), body.And(body.Not(condition), y))

    def arithmetic() -> str:
        masks = (body.Cast(each, to=dtype) for each in (condition, body.Not(condition)))
        return body.Add(*map(body.Mul, masks, (x, y)))

    def shaped(operand: str) -> tuple[str, Shape]:
        return operand, body.shape(operand)

    return body.first_of(
        logic if dtype == TensorProto.BOOL else arithmetic if dtype in _MULTIPLIED else None,
        lambda: gathered(body, condition, shaped(x), shaped(y)),
    )

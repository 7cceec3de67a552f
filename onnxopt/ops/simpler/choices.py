"""Write a choice between numbers, with whichever ops the target has. All ways are exact."""

import math

from onnx import TensorProto

from onnxopt.ir.dims import Shape
from onnxopt.ops.forms import Body
from onnxopt.ops.simpler.sizes import Size, flat_places

Branch = str | float

BROADCASTING_MAX_OPSET = 8  # from which Max and Min broadcast


def mask(body: Body, condition: str) -> str:
    return body.Cast(condition, to=body.working)


def equals(body: Body, x: str, number: float) -> str:
    """Compare floats with a finite number, which Equal does only from opset 11 on."""

    def directly() -> str:
        body.needs(11)
        return body.Equal(x, number)

    def by_distance() -> str:
        distance = body.Abs(body.Sub(x, number))
        return body.And(less(body, distance, 1.0), body.Not(less(body, 0.0, distance)))

    return body.first_of(directly, by_distance)


def less(body: Body, a: Branch, b: Branch) -> str:
    body.needs(7 if body.is_float else 9)
    return body.first_of(lambda: body.Less(a, b), lambda: body.Greater(b, a))


def ones_like(body: Body, x: str) -> str:
    return mask(body, body.Not(less(body, x, x)))  # even for NaN


def gathered(body: Body, condition: str, *branches: tuple[str, Shape]) -> str:
    """Write Where as a Gather from both branches, so that nothing is computed with their values."""
    start: Size = 0
    places, flat = [], []
    for name, shape in branches:
        place, stride = flat_places(body, name, shape, range(len(shape)))
        offset = body.Reshape(start, body.constant([])) if isinstance(start, str) else start
        places.append(body.plus(place, "" if place and start == 0 else _named(body, offset)))
        flat.append(body.Reshape(name, [-1]))
        start = stride
    chosen, other = places
    step = body.Mul(body.Cast(condition, to=TensorProto.INT64), body.Sub(chosen, other))
    return body.Gather(body.Concat(*flat, axis=0), body.Add(other, step))


def _named(body: Body, size: Size) -> str:
    return size if isinstance(size, str) else body.constant(size)


def select(body: Body, condition: str, chosen: Branch, other: Branch, like: str = "i0") -> str:
    """Write Where. A branch is a number, a scalar operand, or has the shape of operand `like`."""

    def shaped(branch: Branch) -> tuple[str, Shape]:
        if isinstance(branch, float):
            return body.literal(branch), ()
        return branch, body.shape(branch if branch in body.operands else like)

    return body.first_of(
        lambda: body.Where(condition, chosen, other),
        lambda: gathered(body, condition, shaped(chosen), shaped(other)),
    )


def _extreme(body: Body, op: str, x: str, bound: float) -> str:
    body.needs(7 if body.is_float else 12)
    broadcasts = body.opset >= BROADCASTING_MAX_OPSET
    return str(getattr(body, op)(x, bound if broadcasts else body.Mul(ones_like(body, x), bound)))


def at_least(body: Body, x: str, bound: float) -> str:
    """Write the larger of x and a number. NaN stays, and x has the shape of the first operand."""
    # onnxruntime's Max and Min take an int64 between 2^31 and 2^32 for negative.
    is_safe = body.working != TensorProto.INT64
    return body.first_of(
        (lambda: body.Relu(x)) if bound == 0 and body.is_float else None,
        (lambda: _extreme(body, "Max", x, bound)) if is_safe else None,
        (lambda: body.Clip(x, min=bound, max=math.inf)) if body.is_float else None,
        lambda: select(body, less(body, x, bound), bound, x),
    )


def at_most(body: Body, x: str, bound: float) -> str:
    """Write the smaller of x and a number, as `at_least` writes the larger."""
    is_safe = body.working != TensorProto.INT64
    return body.first_of(
        (lambda: _extreme(body, "Min", x, bound)) if is_safe else None,
        (lambda: body.Clip(x, min=-math.inf, max=bound)) if body.is_float else None,
        (lambda: body.Neg(body.Relu(body.Neg(x)))) if bound == 0 and body.is_float else None,
        lambda: select(body, less(body, bound, x), bound, x),
    )


def clipped(body: Body, x: str, low: float, high: float) -> str:
    return body.first_of(
        lambda: body.Clip(x, min=low, max=high), lambda: at_most(body, at_least(body, x, low), high)
    )

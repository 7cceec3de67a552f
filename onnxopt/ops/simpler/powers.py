"""Write Pow, with C's results for zeros, infinities and negative bases."""

import math

import numpy as np
from onnx import TensorProto

from onnxopt.ir.tensor import is_float
from onnxopt.ops.facts import broadcast_shapes
from onnxopt.ops.forms import Body, NoFormError, spells
from onnxopt.ops.simpler.choices import equals, gathered, less, mask, ones_like

_MOST_MULTIPLIED = 64  # the error of repeated squaring grows with the exponent


def whole_power(body: Body, x: str, exponent: int) -> str:
    """Write a positive power as exporters do, or else by repeated squaring."""
    return body.first_of(
        lambda: body.Pow(x, float(exponent)), lambda: _multiplied(body, x, exponent)
    )


def _multiplied(body: Body, x: str, exponent: int) -> str:
    if exponent == 1:
        return x
    half = _multiplied(body, x, exponent // 2)
    square = body.Mul(half, half)
    return body.Mul(square, x) if exponent % 2 else square


def _sign(body: Body, is_negative: str) -> str:
    return body.Sub(1.0, body.Mul(mask(body, is_negative), 2.0))


def _fractional(body: Body, x: str, exponent: float) -> str:
    """Write a power that is NaN for a negative base, where -inf and -0.0 count as positive."""
    is_lowest = less(body, x, -body.largest)
    base = body.first_of(
        lambda: body.Where(is_lowest, math.inf, x), lambda: body.Mul(x, _sign(body, is_lowest))
    )

    def by_root() -> str:
        root = body.Abs(body.Sqrt(base))
        return _integral(body, root, int(2 * exponent))

    is_half = (2 * exponent).is_integer() and abs(2 * exponent) <= _MOST_MULTIPLIED
    return body.first_of(
        by_root if is_half else None, lambda: body.Exp(body.Mul(body.Log(base), exponent))
    )


def _integral(body: Body, x: str, exponent: int) -> str:
    if exponent == 0:
        return ones_like(body, x)
    return _multiplied(body, x if exponent > 0 else body.Div(1.0, x), abs(exponent))


def _general(body: Body, x: str, y: str, base: str, exponent: str) -> str:
    """Write exp(y log|x|), and mend the cases in which that is not the power."""
    size = body.Abs(x)
    is_fraction = less(body, body.Floor(y), y)
    if is_float(body.dtype(exponent)):
        half = body.Mul(y, 0.5)
        is_odd = body.And(body.Not(is_fraction), less(body, body.Floor(half), half))
    else:  # a float may have lost the last bit
        whole = body.cast(exponent, body.dtype(exponent), TensorProto.INT64)
        is_odd = body.Cast(body.Sub(whole, body.Mul(body.Div(whole, 2), 2)), to=TensorProto.BOOL)
    is_unit = body.And(equals(body, size, 1.0), less(body, 0.0, body.Abs(y)))
    is_one = body.Or(body.Or(equals(body, y, 0.0), equals(body, x, 1.0)), is_unit)
    power = body.Exp(body.Mul(y, body.Log(size)))

    def without_where() -> str:
        shape = broadcast_shapes(body.shape(base), body.shape(exponent))
        return gathered(body, is_one, (body.literal(1.0), ()), (power, tuple(shape or ())))

    magnitude = body.first_of(lambda: body.Where(is_one, 1.0, power), without_where)
    is_below = less(body, x, 0.0)
    has_sign = body.Or(is_below, less(body, body.Div(1.0, x), 0.0))
    is_complex = body.And(body.And(is_below, less(body, size, math.inf)), is_fraction)
    signed = body.Mul(magnitude, _sign(body, body.And(has_sign, is_odd)))
    return body.Mul(signed, body.Sqrt(_sign(body, is_complex)))


def fixed_power(body: Body, x: str, exponent: float) -> str:
    """Write a power with a finite exponent, which must be small if it is whole."""
    if exponent.is_integer():
        return _integral(body, x, int(exponent))
    return _fractional(body, x, exponent)


@spells("Pow")
def power(body: Body, base: str, exponent: str) -> str:
    bases, exponents = body.known(base), body.known(exponent)
    number = math.nan
    if exponents is not None and exponents.size and (exponents == exponents.flat[0]).all():
        number = float(exponents.flat[0])
    is_small = abs(number) <= _MOST_MULTIPLIED
    if is_float(body.dtype(base)):
        body.working = max(body.wide_dtype(base), body.wide_dtype(exponent))
    elif number >= 0 and number.is_integer() and is_small:
        body.working = body.dtype(base)
    else:
        raise NoFormError("has no form for integers, but with a small constant exponent from 0 up")
    if number == 2:  # one product rounds once
        body.working = body.dtype(base)
    x = body.worked(base)
    if exponents is not None and is_small:
        y = fixed_power(body, x, number)
        if exponents.ndim:  # it may add axes, or stretch them
            y = body.Mul(y, _ones(body, exponents.shape))
    elif bases is not None and ((bases > 0) & (bases != 1) & np.isfinite(bases)).all():
        y = body.Exp(body.Mul(body.worked(exponent), body.Log(x)))
    else:
        y = _general(body, x, body.worked(exponent), base, exponent)
    return body.narrowed(y, base)


def _ones(body: Body, shape: tuple[int, ...]) -> str:
    return body.Reshape(body.constant([1] * math.prod(shape), body.working), list(shape))

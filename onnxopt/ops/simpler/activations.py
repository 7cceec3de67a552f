"""Write the activations. Those with a curve are computed in float32 at least, as kernels do."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Array
from onnxopt.ir.arguments import argument
from onnxopt.ops.forms import Body, NoFormError, spells
from onnxopt.ops.simpler.choices import at_least, at_most, clipped, less, mask, select
from onnxopt.ops.simpler.powers import whole_power

# With these, tanh(x P(x^2)) is erf(x) to a relative error of 1e-7. They are a minimax fit on
# [0, 4.2], and the polynomial keeps growing beyond that.
_ERF = (
    1.12837927,
    0.102769055,
    -0.000191827197,
    -0.000619789337,
    8.763978e-05,
    -5.66901367e-06,
    1.41892905e-07,
)
_TANH = (1.0, -1 / 3, 2 / 15)  # Taylor's series


def _odd_polynomial(body: Body, x: str, coefficients: Sequence[float]) -> str:
    square = body.Mul(x, x)
    value: str | float = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        value = body.Add(body.Mul(square, value), coefficient)
    return body.Mul(x, value)


def _scaled(body: Body, x: str, factor: float) -> str:
    return x if factor == 1 else body.Mul(x, factor)


def _logistic(body: Body, x: str) -> str:
    return body.first_of(
        lambda: body.Sigmoid(x), lambda: body.Div(1.0, body.Add(body.Exp(body.Mul(x, -1.0)), 1.0))
    )


def _sigmoid(body: Body, x: str) -> str:
    return body.first_of(
        lambda: _logistic(body, x),
        lambda: body.Add(body.Mul(body.Tanh(body.Mul(x, 0.5)), 0.5), 0.5),
    )


def _tanh(body: Body, x: str) -> str:
    def from_sigmoid() -> str:
        """2 sigmoid(2x) - 1 cancels near 0, so a series takes over there. Both stay finite."""
        limit = 2.0 ** (-9 if body.working == TensorProto.DOUBLE else -4)
        near = mask(body, less(body, body.Abs(x), limit))
        series = _odd_polynomial(body, clipped(body, x, -limit, limit), _TANH)
        negated = body.Sub(1.0, body.Mul(_logistic(body, body.Mul(x, 2.0)), 2.0))
        return body.Sub(body.Mul(series, near), body.Mul(negated, body.Sub(1.0, near)))

    return body.first_of(lambda: body.Tanh(x), from_sigmoid)


def _erf(body: Body, x: str) -> str:
    def fitted() -> str:
        if body.working == TensorProto.DOUBLE:
            raise NoFormError("has no form without Erf that is as precise as float64")
        return _tanh(body, _odd_polynomial(body, x, _ERF))

    return body.first_of(lambda: body.Erf(x), fitted)


def _softplus(body: Body, x: str) -> str:
    def stable() -> str:
        tail = body.Log(body.Add(body.Exp(body.Mul(body.Abs(x), -1.0)), 1.0))
        return body.Add(at_least(body, x, 0.0), tail)

    has_kernel = body.working != TensorProto.DOUBLE
    return body.first_of((lambda: body.Softplus(x)) if has_kernel else None, stable)


def _hard_sigmoid(body: Body, x: str, alpha: float, beta: float) -> str:
    has_kernel = body.working != TensorProto.DOUBLE
    return body.first_of(
        (lambda: body.HardSigmoid(x, alpha=alpha, beta=beta)) if has_kernel else None,
        lambda: clipped(body, body.Add(body.Mul(x, alpha), beta), 0.0, 1.0),
    )


def _elu(body: Body, x: str, alpha: float, stretch: float = 1.0) -> str:
    below = body.Sub(body.Exp(_scaled(body, at_most(body, x, 0.0), stretch)), 1.0)
    return body.Add(at_least(body, x, 0.0), _scaled(body, below, alpha))


@spells("Sigmoid")
def sigmoid(body: Body, x: str) -> str:
    return body.narrowed(_sigmoid(body, body.widened(x)), x)


@spells("Tanh")
def tanh(body: Body, x: str) -> str:
    return body.narrowed(_tanh(body, body.widened(x)), x)


@spells("Erf")
def erf(body: Body, x: str) -> str:
    return body.narrowed(_erf(body, body.widened(x)), x)


@spells("Gelu")
def gelu(body: Body, x: str, *, approximate: str = "none") -> str:
    wide = body.widened(x)
    if approximate == "tanh":
        cubic = body.Add(wide, body.Mul(whole_power(body, wide, 3), 0.044715))
        curve = _tanh(body, body.Mul(cubic, math.sqrt(2 / math.pi)))
    elif approximate == "none":
        curve = _erf(body, body.Div(wide, math.sqrt(2)))
    else:
        raise NoFormError(f"has no form with 'approximate' set to {approximate!r}")
    return body.narrowed(body.Mul(body.Mul(wide, 0.5), body.Add(curve, 1.0)), x)


@spells("Swish")
def swish(body: Body, x: str, *, alpha: float = 1.0) -> str:
    wide = body.widened(x)
    return body.narrowed(body.Mul(wide, _sigmoid(body, _scaled(body, wide, alpha))), x)


@spells("Softplus")
def softplus(body: Body, x: str) -> str:
    return body.narrowed(_softplus(body, body.widened(x)), x)


@spells("Mish")
def mish(body: Body, x: str) -> str:
    wide = body.widened(x)

    def rational() -> str:
        """tanh(softplus(x)) = n / (n + 2), where n = e^x (e^x + 2). It is 1 from 20 on."""
        grown = body.Exp(at_most(body, wide, 20.0))
        n = body.Mul(grown, body.Add(grown, 2.0))
        return body.Div(n, body.Add(n, 2.0))

    gate = body.first_of(
        lambda: body.Tanh(body.Softplus(wide)),
        rational,
        lambda: _tanh(body, _softplus(body, wide)),
    )
    return body.narrowed(body.Mul(wide, gate), x)


@spells("Softsign")
def softsign(body: Body, x: str) -> str:
    wide = body.widened(x)
    return body.narrowed(body.Div(wide, body.Add(body.Abs(wide), 1.0)), x)


@spells("HardSigmoid")
def hard_sigmoid(body: Body, x: str, *, alpha: float = 0.2, beta: float = 0.5) -> str:
    return body.narrowed(_hard_sigmoid(body, body.widened(x), alpha, beta), x)


@spells("HardSwish")
def hard_swish(body: Body, x: str) -> str:
    body.working = body.dtype(x)
    return body.Mul(x, _hard_sigmoid(body, x, 1 / 6, 0.5))


@spells("Elu")
def elu(body: Body, x: str, *, alpha: float = 1.0) -> str:
    return body.narrowed(_elu(body, body.widened(x), alpha), x)


@spells("Selu")
def selu(body: Body, x: str, *, alpha: float = 1.67326319217, gamma: float = 1.05070102215) -> str:
    wide = body.widened(x)
    y = body.first_of(lambda: body.Elu(wide, alpha=alpha), lambda: _elu(body, wide, alpha))
    return body.narrowed(body.Mul(y, gamma), x)


@spells("Celu")
def celu(body: Body, x: str, *, alpha: float = 1.0) -> str:
    return body.narrowed(_elu(body, body.widened(x), alpha, 1 / alpha), x)


@spells("Relu")
def relu(body: Body, x: str) -> str:
    body.working = body.dtype(x)
    return at_least(body, x, 0.0)


@spells("Clip")
def clip(
    body: Body, x: str, low: str = "", high: str = "", *, min: float = 0, max: float = 0
) -> str:
    """A bound that is left out is the largest finite number, in float32 at least."""
    body.working, y = body.dtype(x), x
    is_wide = body.working == body.wide_dtype(x)
    for name, operand, sign in (("min", low, -1), ("max", high, 1)):
        bound = argument(body.node, name, sign * body.largest if is_wide else None)
        if bound is not None and float(bound) == bound:
            y = (at_least if sign < 0 else at_most)(body, y, float(bound))
        elif operand:
            beyond = less(body, y, operand) if sign < 0 else less(body, operand, y)
            y = select(body, beyond, operand, y)
    return y


@spells("ThresholdedRelu")
def thresholded_relu(body: Body, x: str, *, alpha: float = 1.0) -> str:
    wide = body.widened(x)
    return body.narrowed(select(body, less(body, alpha, wide), wide, 0.0), x)


@spells("Shrink")
def shrink(body: Body, x: str, *, bias: float = 0.0, lambd: float = 0.5) -> str:
    wide = body.widened(x)
    above = select(body, less(body, lambd, wide), body.Sub(wide, bias), 0.0)
    return body.narrowed(select(body, less(body, wide, -lambd), body.Add(wide, bias), above), x)


def _leaky(body: Body, x: str, slope: str | float, slopes: Array | None) -> str:
    """Write x * slope where x is negative, and else x. `slopes` are known values, or None."""
    is_gentle = body.is_float and slopes is not None and bool(((slopes > 0) & (slopes <= 1)).all())

    def by_factor() -> str:
        below = mask(body, less(body, x, 0.0))
        return body.Mul(x, body.Add(body.Mul(below, slope), body.Sub(1.0, below)))

    def by_choice() -> str:
        return select(body, less(body, x, 0.0), body.Mul(x, slope), x)

    is_finite = not body.is_float or (slopes is not None and bool(np.isfinite(slopes).all()))
    return body.first_of(
        (lambda: body.Max(x, body.Mul(x, slope))) if is_gentle else None,
        by_factor if is_finite else None,
        by_choice,
    )


@spells("LeakyRelu")
def leaky_relu(body: Body, x: str, *, alpha: float = 0.01) -> str:
    return body.narrowed(_leaky(body, body.widened(x), alpha, np.array(alpha)), x)


@spells("PRelu")
def prelu(body: Body, x: str, slope: str) -> str:
    body.working = body.dtype(x)
    return _leaky(body, x, slope, body.known(slope))

"""Define the ops whose definitions in ONNX overflow, or lose digits beside a large mean."""

import math
from collections.abc import Sequence

from onnx import TensorProto

from onnxopt.ir.arguments import argument
from onnxopt.ir.schemas import schema_of
from onnxopt.ir.tensor import dtype_name
from onnxopt.ops.forms import Body, NoFormError, expands

_FIRST_OPSET = 9  # of Where
_MVN_EPSILON = 1e-9


def _working_dtype(body: Body, x: str) -> int:
    """Return the dtype to sum in: float32 for narrow floats, and else float64."""
    dtype = body.dtype(x)
    if dtype == TensorProto.FLOAT and schema_of(body.node) is None:
        return dtype  # onnxruntime has fused this node, and it was written out in float32 before
    is_narrow = dtype != TensorProto.DOUBLE and "float" in dtype_name(dtype).lower()
    return TensorProto.FLOAT if is_narrow else TensorProto.DOUBLE


@expands("Softplus", since=_FIRST_OPSET)
def softplus(body: Body, x: str) -> str:
    """Write max(x, 0) + log(exp(-|x|) + 1)."""
    zero, one = (body.constant(number, body.dtype(x)) for number in (0.0, 1.0))
    return body.Add(body.Max(x, zero), body.Log(body.Add(body.Exp(body.Neg(body.Abs(x))), one)))


def _moments(body: Body, x: str, axes: list[int]) -> tuple[str, str, str]:
    """Write the mean, what is left of x without it, and the variance."""
    wide = body.Cast(x, to=_working_dtype(body, x))
    mean = body.ReduceMean(wide, axes=axes)
    centred = body.Sub(wide, mean)
    return mean, centred, body.ReduceMean(body.Mul(centred, centred), axes=axes)


@expands("LayerNormalization", since=_FIRST_OPSET)
def layer_normalization(
    body: Body,
    x: str,
    scale: str,
    bias: str = "",
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> list[str]:
    axes = list(range(axis if axis < 0 else axis - body.rank(x), 0))
    mean, centred, variance = _moments(body, x, axes)
    deviation = body.Sqrt(body.Add(variance, body.constant(epsilon, _working_dtype(body, x))))
    y = body.Mul(body.Cast(body.Div(centred, deviation), to=body.dtype(scale)), scale)
    statistics = (mean, body.Reciprocal(deviation)) if any(body.node.outputs[1:]) else ()
    return [body.plus(y, bias), *(body.Cast(value, to=stash_type) for value in statistics)]


@expands("MeanVarianceNormalization", since=_FIRST_OPSET)
def mean_variance_normalization(body: Body, x: str, *, axes: Sequence[int] = (0, 2, 3)) -> str:
    if not axes:
        raise NoFormError("has no form without axes")
    _, centred, variance = _moments(body, x, list(axes))
    deviation = body.Add(body.Sqrt(variance), body.constant(_MVN_EPSILON, _working_dtype(body, x)))
    return body.Cast(body.Div(centred, deviation), to=body.dtype(x))


@expands("ReduceLogSumExp", since=_FIRST_OPSET)
def log_sum_exp(
    body: Body,
    x: str,
    fed_axes: str = "",
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> str:
    """Write m + log(sum(exp(x - m))), where m is the maximum, or 0 if that is not finite."""
    axes = argument(body.node, "axes")
    if noop_with_empty_axes and axes is None:
        raise NoFormError("has no form for axes that may turn out to be empty")
    if noop_with_empty_axes and not axes:
        return body.Identity(x)
    along = {"axes": axes or fed_axes} if axes or axes is None else {}
    dtype = _working_dtype(body, x)
    wide = body.Cast(x, to=dtype)
    most = body.ReduceMax(wide, **along)
    finite = body.Less(body.Abs(most), body.constant(math.inf, dtype))
    shift = body.Where(finite, most, body.constant(0.0, dtype))
    y = body.Add(shift, body.Log(body.ReduceSum(body.Exp(body.Sub(wide, shift)), **along)))
    if not keepdims:  # unlike Squeeze, this takes empty axes as the op does
        y = body.ReduceSum(y, keepdims=0, **along)
    return body.Cast(y, to=body.dtype(x))

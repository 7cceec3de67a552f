"""Write the ops that normalize by a statistic, without overflow and beside a large mean.

All compute in float32, or in float64 for operands of that dtype.
"""

import math
from collections.abc import Sequence

from onnx import TensorProto

from onnxopt.ir import dims
from onnxopt.ir.arguments import argument
from onnxopt.jagged.writing import END
from onnxopt.ops.axes import ONE_AXIS_SOFTMAX_OPSET
from onnxopt.ops.forms import Body, NoFormError, spells
from onnxopt.ops.simpler.choices import gathered, less, mask
from onnxopt.ops.simpler.powers import fixed_power, whole_power
from onnxopt.ops.simpler.sizes import axes_from, flat_places, size_of, spelled_axes, with_axes
from onnxopt.ops.sizes import product, vector

_CHANNEL_SCALES_OPSET = 21  # before it, GroupNormalization has a scale for each group
_TRAINING_MODE_OPSET = 14  # before it, a BatchNormalization trains if it has several results


def _mean(body: Body, x: str, axes: list[int]) -> str:
    def by_sum() -> str:
        shape = body.Cast(body.Gather(body.Shape(x), axes), to=body.working)
        return body.Div(body.ReduceSum(x, axes=axes), body.ReduceProd(shape, keepdims=0))

    return body.first_of(lambda: body.ReduceMean(x, axes=axes), by_sum) if axes else x


def _moments(body: Body, x: str, axes: list[int]) -> tuple[str, str, str]:
    """Write the mean, what is left of x without it, and the variance."""
    mean = _mean(body, x, axes)
    centred = body.Sub(x, mean)
    return mean, centred, _mean(body, whole_power(body, centred, 2), axes)


def _deviation(body: Body, variance: str, epsilon: float) -> str:
    floored = body.Add(variance, epsilon)
    return body.first_of(lambda: body.Sqrt(floored), lambda: body.Pow(floored, 0.5))


def _by_channel(body: Body, operand: str, behind: int) -> str:
    """Shape a vector so that it broadcasts along an axis with this many behind it."""
    return with_axes(body, body.worked(operand), 1, range(1, behind + 1))


@spells("LayerNormalization")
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
    mean, centred, variance = _moments(body, body.widened(x), axes_from(body, x, axis))
    deviation = _deviation(body, variance, epsilon)
    y = body.Mul(body.narrowed(body.Div(centred, deviation), scale), scale)
    statistics = (mean, body.Div(1.0, deviation)) if any(body.node.outputs[1:]) else ()
    return [body.plus(y, bias), *(body.cast(v, body.working, stash_type) for v in statistics)]


@spells("RMSNormalization")
def rms_normalization(
    body: Body, x: str, scale: str, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> str:
    wide = body.widened(x)
    square = _mean(body, whole_power(body, wide, 2), axes_from(body, x, axis))
    return body.Mul(body.narrowed(body.Div(wide, _deviation(body, square, epsilon)), scale), scale)


@spells("InstanceNormalization")
def instance_normalization(
    body: Body, x: str, scale: str, bias: str, *, epsilon: float = 1e-5
) -> str:
    behind = body.rank(x) - 2
    _, centred, variance = _moments(body, body.widened(x), list(range(2, 2 + behind)))
    factor = body.Div(_by_channel(body, scale, behind), _deviation(body, variance, epsilon))
    return body.narrowed(body.Add(body.Mul(centred, factor), _by_channel(body, bias, behind)), x)


@spells("GroupNormalization")
def group_normalization(
    body: Body,
    x: str,
    scale: str,
    bias: str,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = TensorProto.FLOAT,
) -> str:
    shape = body.shape(x)
    sizes = [size_of(body, x, shape, axis) for axis in range(1, len(shape))]
    count = product(body, *sizes)
    members = count // num_groups if isinstance(count, int) else body.Div(count, [num_groups])
    grouped = body.Reshape(body.widened(x), vector(body, 0, num_groups, members))
    _, centred, variance = _moments(body, grouped, [2])
    y = body.Div(centred, _deviation(body, variance, epsilon))

    def scaled(y: str, behind: int) -> str:
        return body.Add(
            body.Mul(y, _by_channel(body, scale, behind)), _by_channel(body, bias, behind)
        )

    if body.node.graph.opset < _CHANNEL_SCALES_OPSET:
        return body.narrowed(body.Reshape(scaled(y, 1), vector(body, 0, *sizes)), x)
    return body.narrowed(scaled(body.Reshape(y, vector(body, 0, *sizes)), len(shape) - 2), x)


@spells("BatchNormalization")
def batch_normalization(
    body: Body,
    x: str,
    scale: str,
    bias: str,
    mean: str,
    variance: str,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: int = 1,
    training_mode: int = 0,
) -> list[str]:
    if body.node.graph.opset < _TRAINING_MODE_OPSET and any(body.node.outputs[1:]):
        raise NoFormError(f"has no form in training before opset {_TRAINING_MODE_OPSET}")
    wide, behind = body.widened(x), max(body.rank(x) - 2, 0) if spatial else 0
    stored = mean, variance
    used, running = [body.worked(operand) for operand in stored], []
    if training_mode:
        middle, _, spread = _moments(body, wide, [0, *range(2, body.rank(x))])
        old, used = used, [body.Reshape(statistic, [-1]) for statistic in (middle, spread)]
        for before, now, like in zip(old, used, stored, strict=True):
            moved = body.Add(body.Mul(before, momentum), body.Mul(now, 1 - momentum))
            running.append(body.narrowed(moved, like))
    factor = body.Div(body.worked(scale), _deviation(body, used[1], epsilon))
    shift = body.Sub(body.worked(bias), body.Mul(used[0], factor))
    factor, shift = (with_axes(body, v, 1, range(1, behind + 1)) for v in (factor, shift))
    return [body.narrowed(body.Add(body.Mul(wide, factor), shift), x), *running]


@spells("MeanVarianceNormalization")
def mean_variance_normalization(
    body: Body, x: str, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9
) -> str:
    if not axes:
        raise NoFormError("has no form without axes")
    along, wide = spelled_axes(body, x, axes), body.widened(x)
    # So small an epsilon would not hide the rounding of the first mean.
    _, centred, variance = _moments(body, body.Sub(wide, _mean(body, wide, along)), along)
    return body.narrowed(body.Div(centred, body.Add(body.Sqrt(variance), epsilon)), x)


@spells("LpNormalization")
def lp_normalization(body: Body, x: str, *, axis: int = -1, p: int = 2) -> str:
    """A norm of 0 gives zeros."""
    if p not in (1, 2):
        raise NoFormError(f"has no form with 'p' set to {p}")
    wide, axes = body.widened(x), spelled_axes(body, x, [axis])
    summed = body.ReduceSum(body.Abs(wide) if p == 1 else body.Mul(wide, wide), axes=axes)
    norm = summed if p == 1 else body.Sqrt(summed)
    divisor = body.Add(norm, body.Sub(1.0, mask(body, less(body, 0.0, norm))))
    return body.narrowed(body.Div(wide, divisor), x)


@spells("LRN")
def local_response_normalization(
    body: Body, x: str, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> str:
    wide, rest = body.widened(x), [0] * (body.rank(x) - 2)
    pads = [0, (size - 1) // 2, *rest, 0, size // 2, *rest]
    padded = body.Pad(body.Mul(wide, wide), pads=pads)
    ends = [*range(1 - size, 0), END]
    terms = [body.Slice(padded, starts=[k], ends=[end], axes=[1]) for k, end in enumerate(ends)]
    base = body.Add(body.Mul(body.plus(*terms), alpha / size), bias)
    factor = body.first_of(lambda: body.Pow(base, -beta), lambda: fixed_power(body, base, -beta))
    return body.narrowed(body.Mul(wide, factor), x)


def _softmax_axes(body: Body, x: str, axis: int | None) -> list[int]:
    if body.node.graph.opset < ONE_AXIS_SOFTMAX_OPSET:
        return axes_from(body, x, 1 if axis is None else axis)
    return spelled_axes(body, x, [-1 if axis is None else axis])


def _below_maximum(body: Body, x: str, axes: list[int]) -> str:
    wide = body.widened(x)
    return body.Sub(wide, body.ReduceMax(wide, axes=axes))


@spells("Softmax")
def softmax(body: Body, x: str, *, axis: int | None = None) -> str:
    axes = _softmax_axes(body, x, axis)
    grown = body.Exp(_below_maximum(body, x, axes))
    return body.narrowed(body.Div(grown, body.ReduceSum(grown, axes=axes)), x)


@spells("LogSoftmax")
def log_softmax(body: Body, x: str, *, axis: int | None = None) -> str:
    axes = _softmax_axes(body, x, axis)
    shifted = _below_maximum(body, x, axes)
    summed = body.ReduceSum(body.Exp(shifted), axes=axes)
    return body.narrowed(body.Sub(shifted, body.Log(summed)), x)


@spells("Hardmax")
def hardmax(body: Body, x: str, *, axis: int | None = None) -> str:
    """Find the first place of the maximum without ArgMax, which refuses an empty axis."""
    axes = _softmax_axes(body, x, axis)
    places, count = flat_places(body, x, body.shape(x), axes)
    wide = body.widened(x)
    is_lower = body.Cast(less(body, wide, body.ReduceMax(wide, axes=axes)), to=TensorProto.INT64)
    first = body.ReduceMin(body.Add(places, body.Mul(is_lower, vector(body, count))), axes=axes)
    return body.Cast(body.Equal(places, first), to=body.dtype(x))


@spells("ReduceLogSumExp")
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
        return x
    along = {"axes": axes or fed_axes} if axes or axes is None else {}
    wide = body.widened(x)
    most = body.ReduceMax(wide, **along)
    finite = less(body, body.Abs(most), math.inf)

    def without_where() -> str:
        shape = tuple(dims.symbol() for _ in body.shape(x))
        return gathered(body, finite, (most, shape), (body.literal(0.0), ()))

    shift = body.first_of(lambda: body.Where(finite, most, 0.0), without_where)
    y = body.Add(shift, body.Log(body.ReduceSum(body.Exp(body.Sub(wide, shift)), **along)))
    if not keepdims:  # unlike Squeeze, this takes empty axes as the op does
        y = body.ReduceSum(y, keepdims=0, **along)
    return body.narrowed(y, x)

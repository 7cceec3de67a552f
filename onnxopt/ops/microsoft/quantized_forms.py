"""Write onnxruntime's integer products as MatMulInteger, and its QLinear ops in the QDQ format."""

from collections.abc import Callable
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.ops.axes import ONE_AXIS_SOFTMAX_OPSET
from onnxopt.ops.forms import Body, NoFormError, expands

_PER_AXIS_OPSET, _FLOAT16_OPSET, _ANY_WIDTH_OPSET = 13, 19, 21
WINDOW = ("auto_pad", "kernel_shape", "pads", "strides")


def dequantized(body: Body, x: str, scale: str, zero: str = "") -> str:
    return body.DequantizeLinear(*filter(None, (x, scale, zero)))


def _quantized(body: Body, y: str, scale: str, zero: str, like: str) -> str:
    return body.QuantizeLinear(y, scale, zero or body.constant(0, body.dtype(like)))


def integer_product(
    body: Body, a: str, b: str, a_zero: str, b_zero: str, scale: str, bias: str = ""
) -> str:
    """Return (a - a_zero) (b - b_zero) scale + bias in float32."""
    product = body.floats(body.MatMulInteger(a, b, a_zero, b_zero))
    return body.plus(body.Mul(product, scale), body.floats(bias))


@expands("com.microsoft::DynamicQuantizeMatMul")
def dynamic_matmul(
    body: Body, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = ""
) -> str:
    codes, a_scale, a_zero = body.several("DynamicQuantizeLinear", 3, a)
    return integer_product(body, codes, b, a_zero, b_zero, body.Mul(a_scale, b_scale), bias)


@expands("com.microsoft::MatMulIntegerToFloat")
def matmul_to_float(
    body: Body,
    a: str,
    b: str,
    a_scale: str,
    b_scale: str,
    a_zero: str = "",
    b_zero: str = "",
    bias: str = "",
) -> str:
    scale = body.Mul(body.floats(a_scale), body.floats(b_scale))
    return body.Cast(
        integer_product(body, a, b, a_zero, b_zero, scale, bias), to=body.dtype(a_scale)
    )


@expands("com.microsoft::QGemm")
def quantized_gemm(
    body: Body,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    c: str = "",
    y_scale: str = "",
    y_zero: str = "",
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> str:
    left, right = (
        body.Transpose(x, perm=[1, 0]) if t else x for x, t in ((a, transA), (b, transB))
    )
    sums = body.floats(body.plus(body.MatMulInteger(left, right, a_zero, b_zero), c))
    y = body.Mul(sums, body.Mul(body.Mul(body.number(alpha), a_scale), b_scale))
    return _quantized(body, y, y_scale, y_zero, a) if y_scale else y


def _axis_of(body: Body, scale: str, axis: int) -> int | None:
    """Return the axis that a scale runs along, or None if it is one number."""
    return None if body.operands[scale].single or body.shape(scale) in ((), (1,)) else axis


def _has_standard_twin(body: Body, scale: str, axis: int | None, dtype: int) -> bool:
    """Return whether the opset's own QuantizeLinear and DequantizeLinear take these operands."""
    if bits(dtype) < 8:  # no lower opset has the dtype
        body.needs(_ANY_WIDTH_OPSET)
    return body.opset >= max(
        _PER_AXIS_OPSET * (axis is not None),
        _FLOAT16_OPSET * (body.dtype(scale) != TensorProto.FLOAT),
        _ANY_WIDTH_OPSET * (bits(dtype) == 16),
    )


def _aligned(body: Body, parameter: str, x: str, axis: int | None) -> str:
    """Return a scale or a zero point as floats that broadcast to x."""
    shape = [] if axis is None else [-1] + [1] * (len(range(body.rank(x))[axis:]) - 1)
    return body.Reshape(body.floats(parameter), shape) if parameter else body.number(0)


@expands("com.microsoft::DequantizeLinear")
def dequantize(body: Body, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    if _has_standard_twin(body, scale, along := _axis_of(body, scale, axis), body.dtype(x)):
        return body.DequantizeLinear(*filter(None, (x, scale, zero)), axis=along)
    step, offset = (_aligned(body, each, x, along) for each in (scale, zero))
    return body.Cast(body.Mul(body.Sub(body.floats(x), offset), step), to=body.dtype(scale))


@expands("com.microsoft::QuantizeLinear")
def quantize(body: Body, x: str, scale: str, zero: str = "", *, axis: int = 1) -> str:
    dtype = body.dtype(zero) if zero else TensorProto.UINT8
    if _has_standard_twin(body, scale, along := _axis_of(body, scale, axis), dtype):
        return body.QuantizeLinear(*filter(None, (x, scale, zero)), axis=along)
    step, offset = (_aligned(body, each, x, along) for each in (scale, zero))
    codes = body.Add(body.Round(body.Div(body.floats(x), step)), offset)
    limits = np.iinfo(numpy_dtype(dtype))
    low, high = body.number(limits.min), body.number(limits.max)
    clipped = body.Where(body.Greater(codes, low), body.Min(codes, high), low)  # NaN becomes low
    return body.Cast(clipped, to=dtype)


def _requantized(
    body: Body, op: Callable[..., str], triples: tuple[str, ...], scale: str, zero: str
) -> str:
    """Apply an op to dequantized operands, each of which comes with its scale and zero point."""
    floats = (dequantized(body, *triples[start : start + 3]) for start in range(0, len(triples), 3))
    return _quantized(body, op(*floats), scale, zero, triples[0])


@expands("com.microsoft::QLinearAdd", "com.microsoft::QLinearMul")
def binary(
    body: Body,
    a: str,
    a_scale: str,
    a_zero: str,
    b: str,
    b_scale: str,
    b_zero: str,
    scale: str,
    zero: str = "",
) -> str:
    op = getattr(body, body.node.proto.op_type.removeprefix("QLinear"))
    return _requantized(body, op, (a, a_scale, a_zero, b, b_scale, b_zero), scale, zero)


@expands("com.microsoft::QLinearConcat")
def concat(body: Body, scale: str, zero: str, *triples: str, axis: int) -> str:
    return _requantized(body, lambda *parts: body.Concat(*parts, axis=axis), triples, scale, zero)


@expands("com.microsoft::QLinearWhere")
def where(body: Body, condition: str, *operands: str) -> str:
    return _requantized(body, lambda x, y: body.Where(condition, x, y), operands[:6], *operands[6:])


@expands("com.microsoft::QLinearSigmoid")
def sigmoid(body: Body, x: str, x_scale: str, x_zero: str, scale: str, zero: str = "") -> str:
    return _quantized(body, body.Sigmoid(dequantized(body, x, x_scale, x_zero)), scale, zero, x)


@expands("com.microsoft::QLinearLeakyRelu")
def leaky_relu(
    body: Body,
    x: str,
    x_scale: str,
    x_zero: str,
    scale: str,
    zero: str = "",
    *,
    alpha: float = 0.01,
) -> str:
    y = body.LeakyRelu(dequantized(body, x, x_scale, x_zero), alpha=alpha)
    return _quantized(body, y, scale, zero, x)


@expands("com.microsoft::QLinearSoftmax")
def softmax(
    body: Body,
    x: str,
    x_scale: str,
    x_zero: str,
    scale: str,
    zero: str,
    *,
    opset: int,
    axis: int = -1,
) -> str:
    """`opset` says which Softmax this is: an old one works on all axes from `axis` on."""
    y = dequantized(body, x, x_scale, x_zero)
    if axis == -1 or axis == body.rank(x) - 1:
        y = body.Softmax(y, axis=-1)
    elif opset < ONE_AXIS_SOFTMAX_OPSET:
        y = body.Reshape(body.Softmax(body.Flatten(y, axis=axis), axis=-1), body.Shape(x))
    else:
        body.needs(ONE_AXIS_SOFTMAX_OPSET)
        y = body.Softmax(y, axis=axis)
    # The kernel multiplies by a whole number of steps.
    return _quantized(body, y, body.Reciprocal(body.Floor(body.Reciprocal(scale))), zero, x)


def _with_channels_first(body: Body, op: Callable[[str], str], x: str, channels_last: int) -> str:
    if not channels_last:
        return op(x)
    last = body.rank(x) - 1
    y = op(body.Transpose(x, perm=[0, last, *range(1, last)]))
    return body.Transpose(y, perm=[0, *range(2, last + 1), 1])


@expands("com.microsoft::QLinearGlobalAveragePool")
def global_pool(
    body: Body, x: str, x_scale: str, x_zero: str, scale: str, zero: str, *, channels_last: int = 0
) -> str:
    def pool(image: str) -> str:
        y = body.GlobalAveragePool(dequantized(body, image, x_scale, x_zero))
        return _quantized(body, y, scale, zero, x)

    return _with_channels_first(body, pool, x, channels_last)


@expands("com.microsoft::QLinearAveragePool", passes=(*WINDOW, "ceil_mode", "count_include_pad"))
def average_pool(
    body: Body,
    x: str,
    x_scale: str,
    x_zero: str,
    scale: str,
    zero: str = "",
    *,
    channels_last: int = 0,
    **window: Any,
) -> str:
    if window.get("ceil_mode") and window.get("count_include_pad"):  # it counts the overhang too
        raise NoFormError("has no form with both ceil_mode and count_include_pad")

    def pool(image: str) -> str:
        y = body.AveragePool(dequantized(body, image, x_scale, x_zero), **window)
        return _quantized(body, y, scale, zero, x)

    return _with_channels_first(body, pool, x, channels_last)


@expands("com.microsoft::QLinearConv", passes=(*WINDOW, "dilations", "group"))
def conv(body: Body, x: str, *others: str, channels_last: int = 0, **window: Any) -> str:
    return _with_channels_first(
        body, lambda image: body.QLinearConv(image, *others, **window), x, channels_last
    )

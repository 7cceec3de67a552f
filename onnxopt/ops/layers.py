"""Infer products, convolutions, pools and the other layers whose sizes follow a formula."""

from collections.abc import Sequence

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.equations import equation_of
from onnxopt.ops.facts import (
    CannotRunError,
    Deduction,
    Fact,
    broadcast_shapes,
    broadcast_sizes,
    is_static,
    items_of,
    single_item,
)
from onnxopt.ops.info import infers

BATCHED_GEMM_OPSET = 29  # from which Gemm takes a first operand of any rank


@infers("MatMul", "MatMulInteger")
def matmul(node: Node, deduction: Deduction) -> Fact:
    a, b = node.operand(0), node.operand(1)
    dtype = TensorProto.INT32 if node.op == "MatMulInteger" else a.dtype or b.dtype
    if not a.shape or not b.shape:
        return Fact(dtype)
    inner = a.shape[-1], b.shape[-2:][0]
    if inner[0] != inner[1] and all(isinstance(size, int) for size in inner):
        raise CannotRunError
    deduction.require_equal(*inner)
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    return Fact(dtype, batch + a.shape[-2:-1] + (b.shape[-1:] if len(b.shape) > 1 else ()))


@infers("Einsum")
def einsum(node: Node, _: Deduction) -> Fact:
    """Broadcast the sizes of each label, where ONNX's own inference takes the first operand's."""
    dtype, equation = node.operand(0).dtype, equation_of(node)
    if equation is None or equation.is_ambiguous:
        return Fact(dtype)
    sizes: dict[str, Dim] = {}
    for term, operand in zip(equation.terms, node.operands(), strict=True):
        for label, size in zip(term, operand.shape or (), strict=True):
            sizes[label] = broadcast_sizes(sizes.get(label, 1), size)
    return Fact(dtype, [sizes[label] for label in equation.result])


@infers("Gemm")
def gemm(node: Node, _: Deduction) -> Fact:
    a, b = node.operand(0), node.operand(1)
    columns = b.shape[not node.get("transB", 0)] if b.shape and len(b.shape) == 2 else None
    if node.graph.opset >= BATCHED_GEMM_OPSET and (a.shape is None or len(a.shape) != 2):
        if not a.shape:
            return Fact(a.dtype or b.dtype)
        flips = node.get("transA", 0) and len(a.shape) > 1
        lead = a.shape[:-2] + a.shape[-1:] if flips else a.shape[:-1]
        return Fact(a.dtype or b.dtype, [*lead, columns])
    rows = a.shape[bool(node.get("transA", 0))] if a.shape and len(a.shape) == 2 else None
    return Fact(a.dtype or b.dtype, [rows, columns])


@infers("STFT")
def stft(node: Node, _: Deduction) -> Fact:
    """Infer an STFT also for a signal of rank 2, which PyTorch writes and ONNX refuses."""
    signal, window = node.operand(0), node.input(2)
    step, length = (_positive_scalar(node.input(position)) for position in (1, 3))
    if node.input(3) is None and window is not None and window.shape:
        length = window.shape[0]
    batch, samples = signal.shape[:2] if signal.shape and signal.shape[1:] else (None, None)
    frames = bins = None
    if length is not None:
        bins = dims.floordiv(length, 2) + 1 if node.get("onesided", 1) else length
        if samples is not None and step is not None and dims.at_most(length, samples):
            frames = dims.floordiv(samples - length, step) + 1
    return Fact(signal.dtype, [batch, frames, bins, 2])


def _positive_scalar(value: Value | None) -> Dim | None:
    size = single_item(value)
    return size if size is not None and dims.is_positive(size) else None


def _geometry(node: Node, kernel: Shape) -> list[tuple[Dim, int, int]]:
    """Return each spatial axis's dilated kernel size, stride and total padding."""
    count = len(kernel)
    strides, dilations = (node.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = _explicit_pads(node) or [0] * 2 * count
    if min(strides, default=1) < 1:
        raise ValueError("a stride must be positive")
    return [
        ((kernel[i] - 1) * dilations[i] + 1, strides[i], pads[i] + pads[count + i])
        for i in range(count)
    ]


def _explicit_pads(node: Node) -> list[int]:
    return list(node.get("pads", ())) if node.get("auto_pad", "") in ("NOTSET", "") else []


def _is_same_padded(node: Node) -> bool:
    return bool(node.get("auto_pad", "").startswith("SAME"))


@infers("Conv", "ConvInteger")
def conv(node: Node, deduction: Deduction) -> Fact:
    x, weight = node.operand(0), node.operand(1)
    dtype = TensorProto.INT32 if node.op == "ConvInteger" else x.dtype or weight.dtype
    if weight.shape is None:
        return Fact(dtype)
    if x.shape is None:
        return Fact(dtype, [None, weight.shape[0], *[None] * (len(weight.shape) - 2)])
    if len(x.shape) != len(weight.shape):
        raise CannotRunError
    sizes = []
    for size, (extent, stride, pad) in zip(
        x.shape[2:], _geometry(node, weight.shape[2:]), strict=True
    ):
        span = size - 1 if _is_same_padded(node) else size + pad - extent
        sizes.append(dims.floordiv(span, stride) + 1)
        deduction.require(sizes[-1], 0)
    return Fact(dtype, [x.shape[0], weight.shape[0], *sizes])


@infers("ConvTranspose")
def conv_transpose(node: Node, _: Deduction) -> Fact:
    x, weight = node.operand(0), node.operand(1)
    if x.shape is None or weight.shape is None:
        return Fact(x.dtype)
    geometry = _geometry(node, weight.shape[2:])
    extras = node.get("output_padding") or [0] * len(geometry)
    sizes = []
    for size, (extent, stride, pad), extra in zip(x.shape[2:], geometry, extras, strict=True):
        unpadded = stride * (size - 1) + extra + extent
        same = _is_same_padded(node)  # which crops, but never adds anything
        sizes.append(dims.minimum(unpadded, stride * size) if same else unpadded - pad)
    sizes = node.get("output_shape", sizes)[-len(sizes) :]
    return Fact(x.dtype, [x.shape[0], weight.shape[1] * node.get("group", 1), *sizes])


@infers("AveragePool", "LpPool", "MaxPool")
def pool(node: Node, _: Deduction) -> list[Fact]:
    x, kernel = node.operand(0), tuple(node.get("kernel_shape", ()))
    shape: list[Dim | None] = [None] * (2 + len(kernel))
    if x.shape is not None:
        heads = _explicit_pads(node) or [0] * len(kernel)
        axes = zip(x.shape[2:], kernel, heads, _geometry(node, kernel), strict=False)
        shape = [
            *x.shape[:2],
            *(_pooled(node, size, k, head, *rest) for size, k, head, rest in axes),
        ]
    return [Fact(x.dtype, shape), Fact(TensorProto.INT64, shape)]


def _pooled(
    node: Node, size: Dim, kernel: int, head: int, extent: Dim, stride: int, pad: Dim
) -> Dim | None:
    """Return a pool's size along one axis, as onnxruntime has it where opsets disagree."""
    if _is_same_padded(node):
        if not dims.is_positive(size):
            return None
        pad = (dims.ceildiv(size, stride) - 1) * stride + kernel - size  # as if not dilated
        if kernel == extent:
            return dims.ceildiv(size, stride)
    span = size + pad - extent
    if node.get("ceil_mode", 0):
        count = dims.ceildiv(span, stride) + 1
        # A last window that would start behind the input does not count.
        return dims.if_negative((count - 1) * stride - size - head, count, count - 1)
    # For an input smaller than the window, the quotient is rounded toward zero.
    return dims.if_negative(span, -dims.floordiv(-span, stride), dims.floordiv(span, stride)) + 1


@infers("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def global_pool(node: Node, _: Deduction) -> Fact:
    x = node.operand(0)
    return Fact(x.dtype, x.shape and x.shape[:2] + (1,) * (len(x.shape) - 2))


@infers("Resize", "Upsample")
def resize(node: Node, _: Deduction) -> Fact | None:
    x, old = node.operand(0), node.op == "Upsample" or node.graph.opset < 11
    if x.shape is None:
        return Fact(x.dtype)
    scales, sizes = node.input(1 if old else 2), node.input(3)
    axes = node.get("axes") or range(len(x.shape))
    before = [x.shape[axis] for axis in axes]
    targets: Sequence[Dim | None] = [None] * len(axes)
    if sizes is not None and sizes.shape != (0,):
        if (items := items_of(sizes)) is not None:
            targets = _fitted(before, items.tolist(), node.get("keep_aspect_ratio_policy"))
    else:
        factors = scales.const.numpy().tolist() if scales and scales.const else node.get("scales")
        if factors is not None:
            targets = [_scaled(*pair) for pair in zip(before, factors, strict=True)]
    shape: list[Dim | None] = list(x.shape)
    for axis, target in zip(axes, targets, strict=True):
        shape[axis] = target
    return Fact(x.dtype, shape)


def _scaled(size: Dim, factor: float) -> Dim | None:
    """Return a resized size. onnxruntime multiplies in float32, so the product must be exact."""
    if isinstance(size, int):
        return int(np.float32(size) * np.float32(factor))
    numerator, denominator = float(factor).as_integer_ratio()
    return dims.floordiv(size * numerator, denominator) if numerator < 256 else None


def _fitted(before: list[Dim], wanted: list[Dim], policy: str | None) -> Sequence[Dim | None]:
    if policy in (None, "stretch"):
        return wanted
    if not is_static(before) or not is_static(wanted) or 0 in before:
        return [None] * len(before)
    sizes = np.array(before, np.float32)
    ratios = np.array(wanted, np.float32) / sizes
    scaled = sizes * (ratios.min() if policy == "not_larger" else ratios.max())
    return [int(size + 0.5) for size in scaled.tolist()]


@infers("GRU", "LSTM", "RNN")
def recurrent(node: Node, _: Deduction) -> None:
    shape = node.operand(0).shape
    if shape is not None and len(shape) != 3:
        raise CannotRunError


@infers("Attention")
def attention(node: Node, _: Deduction) -> list[Fact] | None:
    q, k, v = (node.operand(position) for position in range(3))
    if q.shape is None or k.shape is None or v.shape is None:
        return None
    keys, values = k.shape, v.shape
    shape = (*q.shape[:3], values[-1])
    if len(q.shape) == 3:
        heads = node.get("kv_num_heads", 0)
        if heads < 1:
            return None
        keys, values = ((s[0], heads, s[1], dims.floordiv(s[2], heads)) for s in (keys, values))
        shape = (*q.shape[:2], values[3] * node.get("q_num_heads", 0))
    past = node.input(4)
    total = keys[2] if past is None else None if past.shape is None else past.shape[2] + keys[2]
    caches = [Fact(x.dtype, [*s[:2], total, s[3]]) for x, s in ((k, keys), (v, values))]
    return [Fact(q.dtype, shape), *caches, Fact(q.dtype)]

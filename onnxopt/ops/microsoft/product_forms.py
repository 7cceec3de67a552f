"""Write onnxruntime's fused products, and those whose weights are quantized in blocks."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxopt.ir import Tensor
from onnxopt.ir.tensor import dtype_name, numpy_dtype
from onnxopt.ops.forms import Body, NoFormError, expands
from onnxopt.ops.microsoft.quantized_forms import WINDOW

_UINT4_OPSET = 21
# The activations that are fused into a product, with the names of their parameters.
_ACTIVATIONS = {
    **dict.fromkeys(("HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _activated(body: Body, x: str, activation: str, parameters: dict[str, Any]) -> str:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise NoFormError(f"has no form with the activation {activation!r}")
    if activation == "HardSwish":  # which is an op only from opset 14
        return body.Mul(x, body.HardSigmoid(x, alpha=1 / 6, beta=0.5))
    return str(getattr(body, activation)(x, **{n: parameters[n] for n in _ACTIVATIONS[activation]}))


@expands("com.microsoft::FusedConv", passes=(*WINDOW, "dilations", "group"))
def fused_conv(
    body: Body,
    x: str,
    weight: str,
    bias: str = "",
    addend: str = "",
    *,
    activation: str = "",
    activation_params: list[float] | None = None,
    **window: Any,
) -> str:
    y = body.Conv(*filter(None, (x, weight, bias)), **window)
    y, numbers = body.plus(y, addend), activation_params or []
    if activation == "Clip":
        low, high = (body.constant(number, body.dtype(x)) for number in numbers)
        return body.Clip(y, low, high)
    return _activated(body, y, activation, dict(zip(("alpha", "beta"), numbers, strict=False)))


@expands("com.microsoft::FusedGemm", passes=("alpha", "beta", "transA", "transB"))
def fused_gemm(
    body: Body,
    a: str,
    b: str,
    c: str = "",
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    **options: Any,
) -> str:
    y = body.Gemm(*filter(None, (a, b, c)), **options)
    parameters = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return _activated(body, y, activation, parameters)


@expands("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_matmul(
    body: Body,
    a: str,
    b: str,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> str:
    def arranged(x: str, is_transposed: int, has_rows_first: int) -> str:
        if not (is_transposed or has_rows_first) or body.rank(x) < 2:
            return x
        *others, columns = range(body.rank(x))
        rows = others.pop(0 if has_rows_first else -1)
        return body.Transpose(
            x, perm=others + ([columns, rows] if is_transposed else [rows, columns])
        )

    if transA and body.rank(a) > 1 and body.rank(b) == 1:  # the kernel mixes up the rows
        raise NoFormError("has no form for a transposed matrix times a vector")
    a_rows, b_rows = arranged(a, transA, transBatchA), arranged(b, transB, transBatchB)
    if alpha == 1:
        return body.MatMul(a_rows, b_rows)
    # The product may be beyond the range of float16 until it is scaled.
    wide = body.wide_dtype(a)
    y = body.MatMul(body.Cast(a_rows, to=wide), body.Cast(b_rows, to=wide))
    return body.Cast(body.Mul(y, body.constant(alpha, wide)), to=body.dtype(a))


def _unpacked(body: Body, packed: str, bits: int, dtype: int, zero: int = 0) -> str:
    """Return the codes in each byte less `zero`, along a new last axis, lowest bits first."""
    if bits not in (2, 4, 8):
        raise NoFormError(f"has no form with {bits} bits")
    table = (np.arange(256)[:, None] >> np.arange(0, 8, bits)) % 2**bits - zero
    rows = body.Constant(value=numpy_helper.from_array(table.astype(numpy_dtype(dtype))))
    return body.Gather(rows, body.Cast(packed, to=TensorProto.INT32))


def _as_typed_codes(body: Body, packed: str, bits: int, shape: list[int]) -> str:
    """Return the same bytes with one code in each element, or "" if no dtype allows that.

    Runtimes keep a weight compressed where they see such a tensor behind a Cast.
    """
    if bits == 8:
        return body.Reshape(packed, shape)
    weight = body.operands[packed]
    is_shared = any(user.op != body.node.op for user in weight.users())  # it would be stored twice
    if bits != 4 or body.opset < _UINT4_OPSET or weight.const is None or is_shared:
        return ""
    view = Tensor(TensorProto.UINT4, tuple(shape), weight.const.payload)
    return body.Constant(value=view.to_proto("", weight.graph.model.vault))


@expands("com.microsoft::MatMulNBits", weight_prepacked=0)
def matmul_n_bits(
    body: Body,
    a: str,
    b: str,
    scales: str,
    zeros: str = "",
    groups: str = "",
    bias: str = "",
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # which allows a coarser product, and does not demand it
) -> str:
    """Dequantize as the model runs. Folding leaves that alone, since the file would grow."""
    if groups:
        raise NoFormError("has no form with the operand g_idx")
    dtype, blocks, middle = body.dtype(a), math.ceil(K / block_size), 2 ** (bits - 1)
    stored = [body.fixed(b, axis) for axis in range(body.rank(b))]
    if math.prod(stored) != N * blocks * (blob := block_size * bits // 8):
        raise NoFormError(f"has no form with a weight of shape {stored}")
    if typed := _as_typed_codes(body, b, bits, [N, blocks, block_size]):
        codes, per_block = body.Cast(typed, to=dtype), [N, blocks, 1]
        codes = codes if zeros else body.Sub(codes, body.constant(middle, dtype))
    else:  # in few steps, since a runtime that folds them holds the results of all at once
        codes = _unpacked(
            body, body.Reshape(b, [N, blocks, blob]), bits, dtype, 0 if zeros else middle
        )
        per_block = [N, blocks, 1, 1]
    if zeros and body.dtype(zeros) == TensorProto.UINT8:
        zeros = body.part(body.Reshape(_unpacked(body, zeros, bits, dtype), [N, -1]), 1, 0, blocks)
    codes = body.Sub(codes, body.Reshape(zeros, per_block)) if zeros else codes
    rows = body.Mul(codes, body.Reshape(scales, per_block))
    rows = body.part(body.Reshape(rows, [N, blocks * block_size]), 1, 0, K)
    return body.plus(body.MatMul(a, body.Transpose(rows, perm=[1, 0])), bias)


@expands("com.microsoft::GatherBlockQuantized")
def gather_block_quantized(
    body: Body,
    data: str,
    indices: str,
    scales: str,
    zeros: str = "",
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> str:
    """Gather, and dequantize only what was gathered. An index out of range gives zeros."""
    dtype, kind, axes = body.dtype(scales), body.dtype(data), range(body.rank(data))
    gathered, quantized = axes[gather_axis], axes[quantize_axis]
    is_packed = kind == TensorProto.UINT8
    if not is_packed and kind not in (TensorProto.INT4, TensorProto.UINT4):
        raise NoFormError(f"has no form for {dtype_name(kind)}")
    if quantized != axes[-1] or gathered == quantized:
        raise NoFormError(
            "has a form only where the blocks lie along the last axis, and it gathers along another"
        )
    wanted, count = body.Cast(indices, to=TensorProto.INT64), body.fixed(data, gathered)
    is_valid = body.And(body.Greater(wanted, -count - 1), body.Less(wanted, count))
    wanted = body.Where(is_valid, wanted, 0)
    per_item = 8 // bits if is_packed else 1

    def rows(table: str) -> str:
        if not is_packed:  # Gather takes no 4-bit dtype
            return body.Cast(
                body.Gather(body.Cast(table, to=TensorProto.INT8), wanted, axis=gathered), to=dtype
            )
        found = _unpacked(body, body.Gather(table, wanted, axis=gathered), bits, dtype)
        lead = body.part(body.Shape(found), 0, 0, -2)
        return body.Reshape(found, body.joined(lead, [body.fixed(table, -1) * per_item]))

    def spread(per_block: str) -> str:
        columns = body.Range(0, body.fixed(data, -1) * per_item, 1)
        return body.Gather(per_block, body.Div(columns, block_size), axis=-1)

    zeros = spread(rows(zeros)) if zeros else body.constant(2.0 ** (bits - 1) * is_packed, dtype)
    y = body.Mul(body.Sub(rows(data), zeros), spread(body.Gather(scales, wanted, axis=gathered)))
    behind = list(range(gathered + 1 - len(axes), 0))
    return body.Where(body.Unsqueeze(is_valid, axes=behind), y, body.constant(0.0, dtype))

"""The forms of products, normalizations and quantized ops, against their kernels."""

from itertools import product

import ml_dtypes
import numpy as np
import pytest

from tests.ops.microsoft.cases import i32
from tests.ops.microsoft.forms import (
    F16,
    F32,
    I8,
    SIZES,
    U8,
    Fed,
    assert_form,
    codes,
    floats,
    opsets,
    real,
    rows,
    tokens,
    weight,
)
from tests.support import f32, i64, rand

pytestmark = pytest.mark.sampled(3)


@opsets
@floats
@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(("zeros", "k"), [(None, 32), ("packed", 40), ("float", 48)])
def test_matmul_n_bits(opset, dtype, bits, zeros, k):
    blocks = -(-k // 16)
    if (zeros, bits) == ("float", 8):  # which the kernel lacks
        zeros = None
    points = {
        None: None,
        "packed": codes(U8, 5, -(-blocks * bits // 8)),
        "float": real(dtype, 5, blocks, seed=1),
    }
    flat = np.ravel if opset == 11 else np.asarray  # as older quantizers store them
    operands = [
        rows(dtype, k),
        codes(U8, 5, blocks, 2 * bits),
        flat(real(dtype, 5, blocks) / 9),
        zeros and flat(points[zeros]),
    ]
    bias = real(dtype, 5) if zeros else None
    assert_form("MatMulNBits", [*operands, None, bias], opset, K=k, N=5, bits=bits, block_size=16)


@floats
@pytest.mark.parametrize("has_zeros", [False, True])
@pytest.mark.parametrize(
    ("kind", "bits", "opset"),
    [(U8, 2, 11), (U8, 4, 11), (U8, 8, 18), (ml_dtypes.int4, 4, 21), (ml_dtypes.uint4, 4, 21)],
)
def test_gather_block_quantized(dtype, has_zeros, kind, bits, opset):
    per_item = 8 // bits if kind is U8 else 1
    zeros = codes(kind, 7, -(-3 // per_item), seed=1) if has_zeros else None
    indices = Fed(i64([[0, 6, -1], [-7, 7, -8]]), i64([[3]]), i64([[], []]))
    operands = [codes(kind, 7, 40 // per_item), indices, real(dtype, 7, 3), zeros]
    assert_form("GatherBlockQuantized", operands, opset, bits=bits, block_size=16)


def test_gather_block_quantized_of_one_index_and_along_a_middle_axis():
    assert_form(
        "GatherBlockQuantized", [codes(U8, 7, 16), Fed(i64(3)), rand(7, 2)], 14, block_size=16
    )
    operands = [codes(ml_dtypes.int4, 2, 5, 32), Fed(i32([4, 0, 9])), rand(2, 5, 2)]
    assert_form(
        "GatherBlockQuantized", operands, 21, block_size=16, gather_axis=-2, quantize_axis=2
    )


@opsets
@floats
@pytest.mark.parametrize(
    ("op", "count"),
    [("SkipLayerNormalization", n) for n in (1, 2, 3)]
    + [("SkipSimplifiedLayerNormalization", n) for n in (1, 2)],
)
def test_skip_normalizations(opset, dtype, op, count):
    weights = [real(dtype, 8, seed=seed) for seed in range(count)]
    skip = (
        rows(dtype, 8, seed=1)
        if count > 1
        else Fed(*(real(dtype, length, 8) for _, length in SIZES))
    )
    assert_form(op, [rows(dtype, 8), skip, *weights], opset, "y _ _ sum", epsilon=0.01)


@pytest.mark.parametrize("op", ["SkipLayerNormalization", "SkipSimplifiedLayerNormalization"])
def test_squares_beyond_the_range_of_float16(op):
    x = Fed(real(F16, 2, 3, 8) * F16(900))
    assert_form(op, [x, x, real(F16, 8)], 14)


@pytest.mark.parametrize("dtype", [F32, F16, np.float64])
@pytest.mark.parametrize(
    ("op", "opset", "results"),
    [
        ("SimplifiedLayerNormalization", 11, "y"),
        ("SimplifiedLayerNormalization", 23, "y"),
        ("LayerNormalization", 14, "y"),
    ],
)
@pytest.mark.parametrize("axis", [-1, 1])
def test_normalizations_in_the_standard_domain(dtype, op, opset, results, axis):
    x, scale = rows(dtype, 8, [(2, 3), (1, 3), (0, 3)]), real(dtype, *(2, 3, 8)[axis:])
    assert_form(op, [x, scale], opset, results, domain="", axis=axis, epsilon=0.1)


@pytest.mark.parametrize(
    ("op", "results"), [("SimplifiedLayerNormalization", "y r"), ("LayerNormalization", "y m r")]
)
def test_their_statistics(op, results):
    assert_form(op, [rows(F32, 8, SIZES[:2]), rand(8)], 13, results, domain="")


@opsets
@floats
@pytest.mark.parametrize("is_full", [False, True])
def test_embed_layer_normalization(opset, dtype, is_full):
    segments, mask, positions = (
        (tokens(2, 1), tokens(2, 2), tokens(5, 3)) if is_full else [None] * 3
    )
    tables = real(dtype, 9, 8), real(dtype, 5, 8), real(dtype, 2, 8) if is_full else None
    operands = [
        tokens(9, 0),
        segments,
        *tables,
        real(dtype, 8),
        real(dtype, 8, seed=1),
        mask,
        positions,
    ]
    assert_form("EmbedLayerNormalization", operands, opset, "y lengths sum", mask_index_type=1)


@pytest.mark.parametrize("kind", [U8, I8])
def test_quantized_embed_layer_normalization(kind):
    tables = [
        codes(kind, *shape, seed=seed)
        for seed, shape in enumerate([(9, 8), (5, 8), (2, 8), (8,), (8,)])
    ]
    parameters = [*(f32(0.01 * n) for n in range(1, 6)), *(kind(n) for n in range(5))]
    assert_form(
        "QEmbedLayerNormalization",
        [tokens(9, 0), tokens(2, 1), *tables, tokens(2, 2), *parameters],
        12,
        "y lengths",
    )


@opsets
@floats
@pytest.mark.parametrize(
    ("op", "count", "attributes"),
    [
        ("Gelu", 0, {}),
        ("BiasGelu", 1, {}),
        ("FastGelu", 0, {}),
        ("FastGelu", 1, {}),
        ("QuickGelu", 0, {}),
        ("QuickGelu", 0, {"alpha": 1.0}),
    ],
)
def test_gelus(opset, dtype, op, count, attributes):
    x = Fed(*rows(dtype, 4).values, np.array([[[6e4, -6e4, 50, -50]]], dtype))
    assert_form(op, [x, *[real(dtype, 4)] * count], opset, **attributes)


@pytest.mark.parametrize("flags", list(product([0, 1], repeat=4)))
def test_fused_matmul(flags):
    attributes = dict(zip(["transA", "transB", "transBatchA", "transBatchB"], flags, strict=True))
    assert_form(
        "FusedMatMul",
        [Fed(rand(3, 3, 3, 3, seed=seed)) for seed in (0, 1)],
        11,
        alpha=0.5,
        **attributes,
    )


@floats
@pytest.mark.parametrize(
    ("a", "b"), [((4,), (3, 4)), ((4,), (4,)), ((4, 0), (3, 4)), ((0, 2), (3, 0))]
)
@pytest.mark.parametrize("op", ["FusedMatMul", "TransposeMatMul"])
def test_fused_matmul_of_vectors_and_empty_matrices(op, dtype, a, b):
    assert_form(op, [Fed(real(dtype, *a)), Fed(real(dtype, *b))], 17, transA=1, transB=1)


@opsets
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", {}),
        ("Tanh", {}),
        ("Sigmoid", {}),
        ("Softplus", {}),
        ("Softsign", {}),
        ("Elu", {"alpha": 0.4}),
        ("LeakyRelu", {"alpha": 0.3}),
        ("ThresholdedRelu", {"alpha": 0.3}),
        ("HardSigmoid", {"alpha": 0.3, "beta": 0.4}),
        ("Selu", {"alpha": 1.2, "gamma": 0.7}),
    ],
)
def test_fused_gemm(opset, activation, parameters):
    attributes = {f"activation_{name}": value for name, value in parameters.items()}
    operands = [
        Fed(rand(3, 4), rand(1, 4), rand(0, 4)),
        rand(5, 4),
        rand(5) if parameters else None,
    ]
    assert_form(
        "FusedGemm",
        operands,
        opset,
        activation=activation,
        alpha=0.5,
        beta=2.0,
        transB=1,
        **attributes,
    )


@opsets
@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        (None, None),
        ("Relu", None),
        ("Tanh", None),
        ("Sigmoid", None),
        ("HardSwish", None),
        ("LeakyRelu", [0.3]),
        ("Clip", [-0.5, 1.0]),
        ("HardSigmoid", [0.3, 0.4]),
    ],
)
def test_fused_conv(opset, activation, parameters):
    x, addend = Fed(rand(2, 4, 5, 5), rand(1, 4, 1, 1)), Fed(rand(2, 6, 3, 3), rand(1, 6, 1, 1))
    operands = [
        x,
        rand(6, 2, 3, 3),
        rand(6) if opset > 11 else None,
        addend if parameters else None,
    ]
    assert_form(
        "FusedConv",
        operands,
        opset,
        activation=activation,
        activation_params=parameters,
        group=2,
        pads=[1] * 4,
        strides=[2, 2],
    )


@opsets
@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("per_column", [False, True])
def test_integer_products(opset, kind, per_column):
    b, scale, zero = weight(kind, 8, 5, per_column)
    extras = [zero, rand(5)] if per_column else []
    assert_form("DynamicQuantizeMatMul", [rows(F32, 8), b, scale, *extras], opset)
    assert_form(
        "MatMulIntegerToFloat",
        [rows(kind, 8), b, f32(0.1), scale, *([kind(7), *extras] if extras else [])],
        opset,
    )


@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("flag", [False, True])
@pytest.mark.parametrize("is_quantized", [False, True])
def test_quantized_gemm(kind, flag, is_quantized):
    b, scale, zero = weight(kind, 8, 8, flag)
    a = Fed(*(codes(kind, *((8, m) if flag else (m, 8))) for m in (9, 1, 0)))
    operands = [
        a,
        f32(0.1),
        kind(3),
        b,
        scale,
        zero,
        codes(np.int32, 8, most=999) if flag else None,
    ]
    operands += [f32(0.3), kind(9)] * is_quantized
    assert_form("QGemm", operands, 13, steps=1, alpha=0.7, transA=int(flag), transB=int(flag))


@pytest.mark.parametrize("opset", [11, 13, 21])
@pytest.mark.parametrize("kind", [U8, I8, np.uint16, np.int16])
@pytest.mark.parametrize("axis", [None, 1, -1])
def test_quantize_and_dequantize(opset, kind, axis):
    sizes, shape = [(2, 3), (1, 3), (0, 3)], (3,) * (axis is not None)
    scale, zero = np.abs(rand(*shape)) / f32(np.iinfo(kind).max), codes(kind, *shape, most=50)
    assert_form("QuantizeLinear", [rows(F32, 3, sizes), scale, zero], opset, axis=axis)
    assert_form("DequantizeLinear", [rows(kind, 3, sizes), scale, zero], opset, axis=axis)


def test_quantize_and_dequantize_in_their_corners():
    assert_form("QuantizeLinear", [rows(F32, 3), f32(0.01)], 11)
    extremes = Fed(f32([np.inf, -np.inf, np.nan, 0.5, 1.5]))
    assert_form("QuantizeLinear", [extremes, Fed(f32(1)), np.int16(3)], 11)
    assert_form("QuantizeLinear", [rows(F16, 3), F16(0.01), U8(3)], 14)
    assert_form("DequantizeLinear", [rows(U8, 3), F16(0.1), U8(3)], 14)
    assert_form("DequantizeLinear", [rows(np.int32, 3), f32(0.01)], 11)
    assert_form("DequantizeLinear", [codes(ml_dtypes.int4, 5, 3), Fed(rand(5))], 21, axis=0)


@opsets
@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_elementwise_qlinear_ops(opset, kind, has_zeros):
    def scaled(scale, zero):
        return f32(scale), kind(zero) if has_zeros else None

    a = rows(kind, 16), *scaled(0.021, 40)
    both = *a[:2], kind(40), codes(kind, 16), f32(0.013), kind(7)
    for op, operands in [("Add", both), ("Mul", both), ("Sigmoid", a), ("LeakyRelu", a)]:
        alpha = 0.2 if op == "LeakyRelu" else None
        result = (f32(0.037), kind(20)) if operands is both else scaled(0.037, 20)
        assert_form(f"QLinear{op}", [*operands, *result], opset, steps=1, alpha=alpha)


@pytest.mark.parametrize("kind", [U8, I8])
def test_qlinear_concat_and_where(kind):
    a, b = (rows(kind, 16), f32(0.021), kind(40)), (rows(kind, 16, seed=1), f32(0.013), kind(7))
    assert_form("QLinearConcat", [*a[1:], *a, *b], 11, steps=1, axis=-1)
    assert_form("QLinearWhere", [rand(16) > 0, *a, *b, f32(0.037), kind(20)], 11, steps=1)


@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize(
    ("opset", "meant", "axis"), [(11, 11, 1), (13, 11, 1), (13, 13, 1), (11, 13, -1)]
)
@pytest.mark.parametrize("scale", [1 / 256, 0.0123])
def test_qlinear_softmax(kind, opset, meant, axis, scale):
    operands = [
        rows(kind, 8, [(9, 3), (1, 3), (0, 3)]),
        f32(0.03),
        kind(5),
        f32(scale),
        kind(np.iinfo(kind).min),
    ]
    assert_form("QLinearSoftmax", operands, opset, steps=1, axis=axis, opset=meant)


@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("channels_last", [0, 1])
@pytest.mark.parametrize(
    ("op", "window"),
    [
        ("GlobalAveragePool", {}),
        ("AveragePool", {"auto_pad": "SAME_UPPER"}),
        ("AveragePool", {"pads": [1] * 4, "count_include_pad": 1}),
        ("AveragePool", {"strides": [2, 2], "ceil_mode": 1}),
    ],
)
def test_qlinear_pools(kind, channels_last, op, window):
    operands = [
        Fed(codes(kind, 2, 6, 6, 4), codes(kind, 1, 3, 3, 3)),
        f32(0.021),
        kind(40),
        f32(0.0173),
        kind(20),
    ]
    window = window and {"kernel_shape": [3, 3], **window}
    assert_form(f"QLinear{op}", operands, 13, steps=1, channels_last=channels_last, **window)


def test_qlinear_conv_with_channels_last():
    operands = [
        Fed(codes(U8, 2, 5, 5, 4)),
        f32(0.02),
        U8(9),
        codes(U8, 6, 4, 3, 3),
        f32(0.01),
        U8(120),
        f32(0.3),
        U8(99),
    ]
    assert_form("QLinearConv", operands, 13, channels_last=1, pads=[1] * 4)

"""What is folded into Conv, ConvTranspose, Gemm and MatMul, and what must not be."""

import numpy as np
import pytest

import onnxopt
from tests.rules.harness import Case, each, parse, typed
from tests.support import INF, assert_holds, f32, model, ops, rand

IMAGE = "float[N,4,5,5] x"
ROWS = "float[N,4] x"
TOKENS = "float[N,M,4] x"
NORM = "W4a, W4b, W4c, P4"
HIDDEN, FEATURES = "m = MatMul(x, W4x4)  h = Tanh(m)", "c = Conv(x, W4x4x1x1)  h = Relu(c)"
BEHIND, AHEAD = "fold_into_previous_layer", "fold_into_next_layer"

CASES = [
    Case("remove_zero_bias", IMAGE, "b = Expand(0.0, [2000])  y = Conv(x, W2000x4x1x1, b)", "y = Conv(x, W)"),
    Case("remove_zero_bias", ROWS, "y = Gemm(x, W4x2, [0.0,0.0])", opset=9),
    Case(BEHIND, IMAGE, f"c = Conv<group=2>(x, W4x2x3x3)  y = BatchNormalization<epsilon=0.1>(c, {NORM})", "y = Conv<group=2>(x, W, W)"),
    Case(BEHIND, IMAGE, f"c = ConvTranspose<group=2>(x, W4x2x3x3, W4)  y = BatchNormalization(c, {NORM})", "y = ConvTranspose<group=2>(x, W, W)", 7),
    Case(BEHIND, IMAGE, "c = Conv(x, W3x4x1x1)  m = Mul(W3x1x1, c)  s = Sub(W1x3x1x1, m)  y = Div(s, 3.0)", "y = Conv(x, W, W)"),
    Case(BEHIND, ROWS, f"g = Gemm<alpha=2.0, beta=0.5, transB=1>(x, W4x4, W1x4)  y = BatchNormalization(g, {NORM})", "y = Gemm<alpha=2.0, transB=1>(x, W, W)"),
    Case(BEHIND, ROWS, f"m = MatMul(x, W4x4)  y = BatchNormalization(m, {NORM})", "y = Gemm(x, W, W)"),
    Case(BEHIND, TOKENS, "m = MatMul(x, W4x3)  a = Add(W3, m)  y = Mul(a, W3a)", "m = MatMul(x, W)  y = Add(m, W)"),
    Case(BEHIND, "float[N,4,4] x", f"m = MatMul(x, W4x4)  y = BatchNormalization(m, {NORM})"),
    Case(BEHIND, IMAGE, "c = Conv(x, W5x4x1x1)  y = Mul(c, W5)"),
    Case(BEHIND, IMAGE, "c = Conv(x, W3x4x1x1)  y = Mul(c, W1x1x3x1x1)"),
    Case(BEHIND, IMAGE, "c = Conv(x, W3x4x1x1)  y = Div(2.0, c)"),
    Case(BEHIND, IMAGE, "c = Conv(x, W3x4x1x1)  y = Mul(c, top)", constants={"top": f32(INF)}, fusions_hold=False),
    Case(BEHIND, IMAGE, "c = Conv(x, W3x4x1x1)  y = Div(c, 0.0)"),
    Case(BEHIND, IMAGE, "c = Conv(x, W64x4x3x3)  y = Mul(c, 2.0)  n = Neg(x)  y2 = Conv(n, W64x4x3x3)"),
    Case(BEHIND, IMAGE, f"c = Conv(x, W4x4x1x1)  y, mean, var = BatchNormalization<training_mode=1>(c, {NORM})"),
    Case(BEHIND, "int64[N,2] x", "m = MatMul(x, w)  y = Div(m, 2)", constants={"w": np.array([[1, 2], [3, 5]])}),
    Case(AHEAD, IMAGE, "m = Mul(x, W4x1x1)  y = Conv<group=2, pads=[1,1,1,1]>(m, W6x2x3x3)", "y = Conv<group=2, pads=[1,1,1,1]>(x, W)"),
    Case(AHEAD, IMAGE, f"{FEATURES}  n = BatchNormalization(h, {NORM})  y = Conv<group=2>(n, W6x2x1x1)", "c = Conv(x, W)  h = Relu(c)  y = Conv<group=2>(h, W, W)"),
    Case(AHEAD, IMAGE, "m = Div(x, P4x1x1)  y = ConvTranspose<group=2>(m, W4x3x2x2)", "y = ConvTranspose<group=2>(x, W)"),
    Case(AHEAD, ROWS, f"{HIDDEN}  s = Sub(h, W4)  y = Gemm<alpha=3.0>(s, W4x2, W2)", "m = MatMul(x, W)  h = Tanh(m)  y = Gemm<alpha=3.0>(h, W, W)"),
    Case(AHEAD, ROWS, "s = Sub(x, 1.0)  y = Gemm(s, W4x2)"),
    Case(AHEAD, ROWS, f"{HIDDEN}  s = Sub(h, 1.0)  y = Gemm<alpha=1000.0>(s, W4x2)"),
    Case(BEHIND, ROWS, "g = Gemm(x, W4x2, [15.9,15.9])  y = Div(g, 0.001)"),
    Case(BEHIND, ROWS, "g = Gemm(x, W4x2, W2)  a = Add(g, 12582912.0)  y = Sub(a, 12582912.0)"),
    Case(BEHIND, ROWS, "g = Gemm(x, W4x2)  d = Div(g, 3.0)  y = Floor(d)"),
    Case(AHEAD, TOKENS, "m = Mul(x, W4)  y = MatMul(m, W4x3)", "y = MatMul(x, W)"),
    Case(AHEAD, IMAGE, f"{FEATURES}  a = Add(h, 0.5)  y = Conv<pads=[1,1,1,1]>(a, W3x4x3x3)"),
    Case(AHEAD, IMAGE, f'{FEATURES}  a = Add(h, 0.5)  y = Conv<auto_pad="SAME_UPPER">(a, W3x4x3x3)'),
    Case(AHEAD, IMAGE, f"{FEATURES}  a = Add(h, 0.5)  y = ConvTranspose(a, W4x3x2x2)"),
    Case(AHEAD, ROWS, f"{HIDDEN}  s = Sub(h, 1.0e6)  y = Gemm(s, W4x2)"),
    Case(AHEAD, "float[N,1] x", "m = Mul(x, W4)  y = MatMul(m, W4x3)"),
    Case(AHEAD, "float[4,4] x", "m = Mul(x, W4)  y = Gemm<transA=1>(m, W4x3)"),
    Case(AHEAD, TOKENS, "d = Div(x, 1.4142135)  e = Erf(d)  a = Add(e, 1.0)  m = Mul(x, a)  h = Mul(m, 0.5)  y = MatMul(h, W4x3)"),
    Case("add_into_gemm", ROWS, "m = MatMul(x, W4x3)  y = Add(W3, m)", "y = Gemm(x, W, W)", 7),
    Case("add_into_gemm", "float[N,4] x, float[N,3] z", "m = MatMul(x, W4x3)  y = Add(m, z)", "y = Gemm(x, W, z)"),
    Case("add_into_gemm", "float[2,4] x, float[N,3] z", "m = MatMul(x, W4x3)  y = Add(m, z)"),
    Case("add_into_gemm", "int64[N,N] x", "m = MatMul(x, x)  y = Add(m, x)"),
    Case("add_into_gemm", "float16[N,N] x", "m = MatMul(x, x)  y = Add(m, x)"),
    Case("transpose_into_gemm", "float[N,M] x, float[K,N] z", "a = Transpose(x)  b = Transpose(z)  y = MatMul(a, b)", "y = Gemm<transA=1, transB=1>(x, z)"),
    Case("transpose_into_gemm", "float[N,M] x", "a = Transpose(x)  y = MatMul(a, x)", opset=9),
    Case("transpose_into_gemm", "int64[N,M] x", "a = Transpose(x)  y = MatMul(a, x)"),
    Case(
        "gemm_without_reshapes",
        "float[N,3,4] x",
        "f = Reshape(x, [-1,4])  g = Gemm<transB=1>(f, W300x4, W300)  y = Reshape(g, [-1,3,300])",
        "m = MatMul(x, W)  y = Add(m, W)",
    ),
    Case("gemm_without_reshapes", "float[N,3,4] x", "f = Reshape(x, [-1,4])  g = Gemm(f, W4x5, W5)  y = Reshape(g, [3,-1,5])"),
    Case("gemm_without_reshapes", "float[N,3,4] x", "f = Reshape(x, [-1,4])  g = Gemm<alpha=2.0>(f, W4x5)  y = Reshape(g, [-1,3,5])"),
    Case(
        "tied_weight_into_gemm",
        "float[2,3,32] x, float[N,8192] z",
        "w = Transpose(W8192x32)  y = MatMul(x, w)  y2 = MatMul(z, W8192x32)",
        "f = Flatten<axis=2>(x)  g = Gemm<transB=1>(f, W)  y = Reshape(g, [2,3,8192])  y2 = MatMul(z, W)",
    ),
    Case("tied_weight_into_gemm", "float[2,3,32] x, float[N,256] z", "w = Transpose(W256x32)  y = MatMul(x, w)  y2 = MatMul(z, W256x32)"),
    Case(
        "slice_before_tied_gemm",
        "float[8,32] x, float[N,256] z",
        "g = Gemm<transB=1>(x, W256x32)  r = Reshape(g, [2,4,256])  y = Gather<axis=1>(r, 0)  y2 = MatMul(z, W256x32)",
        "r = Reshape(x, [2,4,32])  s = Gather<axis=1>(r, 0)  y = Gemm<transB=1>(s, W)  y2 = MatMul(z, W)",
    ),
    Case("slice_before_tied_gemm", "float[8,32] x, float[N,256] z", "g = Gemm<transB=1>(x, W256x32)  r = Reshape(g, [2,4,256])  y = Gather<axis=2>(r, 0)  y2 = MatMul(z, W256x32)"),
]  # fmt: skip


@each(CASES)
def test_rule(case):
    case.check()


@pytest.mark.parametrize(("scale", "folded"), [(2, True), (6e4, False), (1e-6, False)])
def test_float16_weights_are_scaled_only_within_their_range(scale, folded):
    weight, scale = rand(4, 3).astype(np.float16) * np.float16(3), np.array(scale, np.float16)
    original = typed(parse("float16[N,4] x", "m = Mul(x, s)  y = MatMul(m, w)", w=weight, s=scale))
    feed = {"x": np.full((2, 4), 0.01, np.float16)}
    assert ("Mul" not in ops(assert_holds(original, [feed]))) == folded


def test_quantize_dequantize_patterns_stay_whole():
    body = """q = QuantizeLinear(x, 0.1)  d = DequantizeLinear(q, 0.1)  w = DequantizeLinear(stored, 0.1)
        t = Transpose(w)  m = MatMul(d, t)  a = Add(m, W3)  r = QuantizeLinear(a, 0.1)  e = DequantizeLinear(r, 0.1)
        same = Reshape(e, [0,3])  y = QuantizeLinear(same, 0.1)"""
    original = typed(parse(ROWS, body, stored=np.arange(12, dtype=np.int8).reshape(3, 4)))
    assert ops(assert_holds(original, exact=True)) == ops(original)


@pytest.mark.parametrize(("other", "products"), [(0.125, 0), (0.25, 2)])
def test_two_branches_keep_one_copy_of_their_weight(other, products):
    source = model(
        """(bool c, float[N,M,64] x, float[N,M,64] z) => (float[N,M,64] y) { y = If(c) <
        then_branch = t () => (float[N,M,64] p) { a = MatMul(x, w)  d = Add(b, a)  p = Mul(d, s) },
        else_branch = e () => (float[N,M,64] q) { f = MatMul(z, w)  g = Add(b, f)  q = Mul(g, r) }> }""",
        w=rand(64, 64), b=rand(64), s=f32(0.125), r=f32(other),
    )  # fmt: skip
    result = onnxopt.optimize(source)
    assert result.report["verification"]["verdict"] == "agree" and not result.report["warnings"]
    assert result.report["output"]["ops"].get("Mul", 0) == products
    assert result.report["output"]["bytes"] < 1.2 * 64 * 64 * 4

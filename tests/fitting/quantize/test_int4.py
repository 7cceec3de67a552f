"""--quantize int4 with NaNs, which onnxruntime's kernel would hide, and with a target's limits."""

import numpy as np
import pytest

from tests.fitting.quantize.cases import IDS, quantized, tied
from tests.support import f32, i64, model, ops, optimized, plain_session, rand, weights

RMS = "p = Pow(x, two)  m = ReduceMean(p, last)  r = Sqrt(m)  n = Div(x, r)  h = Mul(n, s)"


@pytest.mark.parametrize("opset", [18, 21])
@pytest.mark.parametrize(
    ("front", "spreads"),
    [
        ("h = Identity(x)", 1),
        ("h = Add(x, s)", 1),
        ("a = Abs(x)  h = Log(a)", 1),
        ("h = LayerNormalization(x, s)", 0),
        (RMS, 0),
        ("a = MatMul(x, v)  g = Sigmoid(a)  h = Mul(a, g)", 1),
        ("n = Softmax(x)  a = MatMul(n, v)  h = Add(a, x)", 1),
        ("n = Softmax<axis=1>(x)  h = Mul(n, s)", 1),
    ],
)
def test_with_int4_a_lone_nan_shows_as_in_the_original(front, spreads, opset):
    text = f"(float[B,S,64] x) => (float[B,S,96] y) {{ {front}  y = MatMul(h, w) }}"
    constants = {"s": 1 + rand(64) / 9, "v": rand(64, 64), "two": f32(2), "last": i64([-1])}
    original = model(text, opset, w=rand(64, 96), **constants)
    result = optimized(original, quantize="int4", opset=opset)
    assert ops(result)["Clip"] == spreads
    assert any(name.startswith("w") and name.endswith("/int4") for name in weights(result))
    x = rand(64, 2, 64)
    x[range(64), 0, range(64)] = np.nan  # in every place, since vector code treats some otherwise
    (expected,) = plain_session(original).run(None, {"x": x})
    for each in (result, optimized(result)):
        (actual,) = plain_session(each).run(None, {"x": x})
        np.testing.assert_array_equal(np.isnan(actual), np.isnan(expected))


@pytest.mark.parametrize("avoided", ["ReduceMean", "ReduceSum"])
def test_a_row_whose_sum_overflows_gets_no_nan(avoided):
    original = model(
        "(float[N,64] x) => (float[N,96] y) { y = MatMul(x, w) }", w=rand(64, 96) / 1e3
    )
    quantized(original, "int4", [{"x": np.full((2, 64), -1e37, np.float32)}], avoid_ops=avoided)


def test_a_lookup_of_tokens_needs_only_four_axes():
    quantized(tied(), "int4", IDS, max_rank=4)

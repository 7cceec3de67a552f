"""The weights that --quantize must leave alone."""

import numpy as np
import pytest
from onnx import TensorProto

import onnxopt
from tests.fitting.quantize.cases import (
    every_kind,
    large,
    product,
    quantized,
    two_layers,
)
from tests.support import f32, i64, model, optimized, rand, weights


@every_kind
@pytest.mark.parametrize("number", [np.nan, np.inf, 1e30])
def test_a_weight_that_cannot_be_rounded_stays(kind, number):
    original, w = product(), rand(96, 128)
    w[3, 5] = number
    original.graph.initializer[0].raw_data = w.tobytes()
    result = onnxopt.optimize(original, quantize=kind, verify=False)
    assert large(result.model) == [TensorProto.FLOAT]
    assert "found no weight" in " ".join(result.report["notes"])


@every_kind
@pytest.mark.parametrize("rest", ["y = Floor(e)", "y = Cast<to=7>(e)"])
def test_a_table_of_exact_numbers_stays(kind, rest):
    table = np.arange(200 * 32, dtype=np.float32).reshape(200, 32)
    original = model(f"(int64[N] i) => (y) {{ e = Gather(t, i)  {rest} }}", t=table)
    assert large(optimized(original, quantize=kind)) == [TensorProto.FLOAT]


def test_a_first_layer_for_features_in_unlike_units_stays():
    w = rand(64, 80) * f32(np.logspace(0, -5, 64))[:, None]
    original = model("(float[N,64] x) => (float[N,80] y) { y = MatMul(x, w) }", w=w)
    assert large(optimized(original, quantize="int8")) == [TensorProto.FLOAT]


def test_a_weight_that_can_be_fed_stays():
    original = model(
        "(float[N,64] x, float[64,80] w) => (float[N,80] y) { y = MatMul(x, w) }", w=rand(64, 80)
    )
    assert large(optimized(original, quantize="int8")) == [TensorProto.FLOAT]


@every_kind
def test_quantizing_again_changes_no_weight(kind):
    once = optimized(two_layers(), quantize=kind)
    assert large(optimized(once, quantize=kind)) == large(optimized(once)) == large(once)


UNITS = f32(np.logspace(0, -10, 1024))


@every_kind
@pytest.mark.parametrize(
    ("node", "w"),
    [
        ("MatMul(x, w)", rand(1024, 1024) * UNITS[:, None]),
        ("Mul(x, w)", UNITS),
        ("BatchNormalization<epsilon=1e-30>(x, one, one, one, w)", UNITS),
    ],
    ids=["first layer", "scale", "variance"],
)
def test_tiny_numbers_that_scale_large_features_stay(kind, node, w):
    text = f"(float[N,1024] x) => (float[N,1024] y) {{ y = {node} }}"
    original = model(text, w=w, one=np.ones(1024, np.float32))
    quantized(original, kind, [{"x": rand(3, 1024) / UNITS}])


@every_kind
@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_table_with_a_mask_in_it(kind, mask):
    original = model(
        "(int64[N] i) => (float[N,64] y) { e = Gather(t, i)  y = Softmax(e) }",
        t=rand(64, 64) + f32(np.triu(np.full((64, 64), mask), 1)),
    )
    quantized(original, kind, [{"i": i64([3, 20])}])


@every_kind
@pytest.mark.parametrize("first", ["int8", "int4"])
def test_the_scales_of_a_quantized_table_stay(first, kind):
    text = "(int64[N] i) => (float[N,1024] y) { y = Gather(t, i) }"
    once = optimized(model(text, t=rand(1024, 1024)), quantize=first)
    np.testing.assert_equal(weights(optimized(once, quantize=kind)), weights(optimized(once)))

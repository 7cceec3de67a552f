"""--quantize int8: products of integers, with one scale for each row of the input."""

import numpy as np
import onnxruntime
import pytest
from onnx import TensorProto

from tests.fitting.quantize.cases import (
    ERRORS,
    error,
    large,
    loaded_ops,
    quantized,
)
from tests.support import f32, model, ops, optimized, plain_session, rand, weights


@pytest.mark.parametrize("shape", ["B,S", "2,5"])
def test_int8_products_share_their_input_and_reach_the_fused_kernel(shape):
    text = f"(float[{shape},96] x) => (y, z) {{ y = MatMul(x, v)  z = MatMul(x, w) }}"
    result = optimized(model(text, v=rand(96, 128), w=rand(96, 20)), quantize="int8")
    assert [entry.domain for entry in result.opset_import] == [""]
    assert (ops(result)["QuantizeLinear"], ops(result)["MatMulInteger"]) == (1, 2)
    for each in (result, optimized(result)):
        loaded = loaded_ops(each)
        assert "MatMulIntegerToFloat" in loaded and "MatMulInteger" not in loaded


def test_no_pair_of_int8_codes_can_saturate():
    """Without VNNI, 255 * (a + b) must fit 16 bits. Equal weights and inputs are the worst case."""
    original = model(
        "(float[N,64] x) => (float[N,80] y) { y = MatMul(x, w) }",
        w=np.tile(rand(80), (64, 1)) + rand(64, 80) / 50,
    )
    result = quantized(original, "int8", [{"x": np.ones((9, 64), np.float32)}])
    (codes,) = (w.astype(int) for w in weights(result).values() if w.dtype == np.int8)
    assert np.abs(codes[::2] + codes[1::2]).max() <= 128


def biased(k, n, opset=18):
    text = f"(float[B,S,{k}] x) => (float[B,S,{n}] y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    return model(text, opset, w=rand(k, n), b=rand(n))


def int8_sessions(original):
    """The result without and with onnxruntime's fusions, and after it is optimized again."""
    result = optimized(original, quantize="int8")
    assert TensorProto.FLOAT not in large(result)
    yield plain_session(result)
    for each in (result, optimized(result)):
        yield onnxruntime.InferenceSession(
            each.SerializeToString(), providers=["CPUExecutionProvider"]
        )


every_shape = pytest.mark.parametrize(("k", "n"), [(67, 256), (96, 96), (512, 64)])


@every_shape
@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_int8_rows_of_any_size_are_right_and_the_same_as_alone(k, n, opset):
    original = biased(k, n, opset)
    x = rand(6, 1, k) * f32([1e30, 1000, 1, 1e-3, 1e-38, 0])[:, None, None]
    (expected,) = plain_session(original).run(None, {"x": x})
    for session in int8_sessions(original):
        (actual,) = session.run(None, {"x": x})
        assert max(map(error, expected, actual)) < ERRORS["int8"]
        np.testing.assert_array_equal(actual[-1], expected[-1])
        for row, result in zip(x, actual, strict=True):
            np.testing.assert_array_equal(session.run(None, {"x": row[None]})[0][0], result)
        for empty in ((0, 3), (2, 0)):
            assert session.run(None, {"x": rand(*empty, k)})[0].shape == (*empty, n)


@every_shape
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_with_int8_a_nan_or_an_infinity_shows_in_its_own_row_only(k, n, number):
    clean = rand(k, 2, k)
    x = clean.copy()
    x[range(k), 0, range(k)] = number  # in every place, since vector code treats some otherwise
    for session in int8_sessions(biased(k, n)):
        expected, actual = (session.run(None, {"x": each})[0] for each in (clean, x))
        np.testing.assert_array_equal(actual[:, 1], expected[:, 1])
        assert (np.isnan(actual[:, 0]) if np.isnan(number) else ~np.isfinite(actual[:, 0])).all()


@pytest.mark.parametrize("options", [{"float16": True}, {"avoid_ops": "DequantizeLinear"}])
def test_int8_rows_with_other_flags(options):
    feeds = [{"x": rand(2, 3, 96) * np.float32(size)} for size in (0, 1e-3, 1, 100)]
    result = quantized(biased(96, 128), "int8", feeds, **options)
    assert options.get("avoid_ops") not in ops(result)

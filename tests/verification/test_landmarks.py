"""Differences that show only at the offsets, scales and special values that a graph holds."""

import tracemalloc

import numpy as np
import pytest

import onnxopt
from tests.support import f32, i64, model, rand
from tests.verification.test_inputs import fed

NUMBERS = {
    "w": rand(16, 16) / 4, "kernel": 3 * rand(8, 3, 1, 1), "table": rand(30_000, 8),
    "zero": f32(0), "six": f32(6), "minus": f32(-1), "hundred": f32(100), "white": f32(255), "year": f32(2020),
    "ones": f32([1] * 16), "zeros": f32([0] * 16), "means": f32(500 * np.arange(16)), "third": f32(1 / 3),
    "token": i64(103), "padding": i64(-100), "rows": i64(30_000), "last": i64([2]), "first": i64(0), "full": f32(32768),
}  # fmt: skip
X, IDS = "float[N,16] x", "int64[B,S] x"
SQUASHED = "m = MatMul(s, w)  y = Sigmoid(m)"


def build(inputs, body):
    used = {name: x for name, x in NUMBERS.items() if f" {name}" in body.replace("(", " ")}
    return model(f"({inputs}) => (y) {{ {body} }}", domains={"ai.onnx.ml": 3}, **used)


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("inputs", "body", "right", "wrong"),
    [
        ("float[N,3,H,W] x", "s = Div(x, white)  m = Conv(s, kernel)  y = Clip(m, zero, six)", "Clip(m, zero, six)", "Relu(m)"),
        ("float[N,H,W,3] x", "t = Transpose<perm=[0,3,1,2]>(x)  s = Div(t, white)  m = Conv(s, kernel)  y = Min(m, six)", "Min(m, six)", "Identity(m)"),
        (X, f"s = Sub(x, year)  {SQUASHED}", "Sigmoid", "HardSigmoid"),
        (X, f"s = Sub(year, x)  {SQUASHED}", "Sigmoid", "HardSigmoid"),
        (X, f"t = Mul(x, third)  s = Add(t, year)  {SQUASHED}", "Sigmoid", "HardSigmoid"),
        (X, f"s = BatchNormalization(x, ones, zeros, means, ones)  {SQUASHED}", "Sigmoid", "HardSigmoid"),
        (X, f"s = ai.onnx.ml.Scaler<offset=[2020.0], scale=[0.5]>(x)  {SQUASHED}", "Sigmoid", "HardSigmoid"),
        ("int16[N,16] x", "f = Cast<to=1>(x)  s = Div(f, full)  y = Tanh(s)", "Tanh", "Sin"),
        (X, "s = Sub(x, hundred)  r = Relu(s)  y = Add(r, x)", "Add(r, x)", "Identity(x)"),
        (IDS, "e = Gather(table, x)  q = Equal(x, token)  u = Unsqueeze(q, last)  y = Where(u, zero, e)", "Where(u, zero, e)", "Identity(e)"),
        (IDS, "q = Equal(x, padding)  i = Where(q, first, x)  y = Gather(table, i)", "Where(q, first, x)", "Identity(x)"),
        (IDS, "i = Mod(x, rows)  y = Gather(table, i)", "Mod(x, rows)", "Identity(x)"),
        (X, "q = IsNaN(x)  y = Where(q, zero, x)", "Where(q, zero, x)", "Identity(x)"),
        (X, "q = IsInf(x)  y = Where(q, zero, x)", "Where(q, zero, x)", "Identity(x)"),
        (X, "q = Equal(x, minus)  y = Where(q, zero, x)", "Where(q, zero, x)", "Identity(x)"),
        ("float x", "q = Equal(x, minus)  y = Where(q, zero, x)", "Where(q, zero, x)", "Identity(x)"),
        (X, f"q = Equal(x, minus)  t = Where(q, year, x)  s = Sub(t, year)  {SQUASHED}", "Where(q, year, x)", "Identity(x)"),
        (X, "y = ai.onnx.ml.Imputer<imputed_value_floats=[1.0], replaced_value_float=-9.0>(x)", "-9.0", "-8.0"),
        ("float x", "y = Clip(x, minus, white)", "x, minus, white", "x, minus"),
        (X, "y = Min(x, white)", "Min(x, white)", "Identity(x)"),
        ("float[N] x", "y = Greater(x, zero)", "Greater", "GreaterOrEqual"),
    ],
)  # fmt: skip
def test_a_difference_at_a_landmark_of_either_model_is_found(inputs, body, right, wrong):
    a, b = build(inputs, body), build(inputs, body.replace(right, wrong))
    assert onnxopt.verify(a, b).verdict == "differ"
    assert onnxopt.verify(b, a).verdict == "differ" or "Mod" in body  # b refuses such ids
    report = onnxopt.optimize(a).report["verification"]
    assert (report["verdict"], report["faults"]) == ("agree", [])


def test_each_channel_follows_its_own_offset_inside_a_function():
    source = model(
        """(float[N,16] x) => (y) { y = my.Centered(x, means) }
        <domain: "my", opset_import: ["": 18]> Centered (a, m) => (b) { s = Sub(a, m)  b = Tanh(s) }""",
        domains={"my": 1}, means=NUMBERS["means"],
    )  # fmt: skip
    assert any(abs(feed["x"] - NUMBERS["means"]).max() < 5 for feed in fed(source))


@pytest.mark.parametrize(
    ("body", "count"),
    [("s = Add(x, ones)  y = Tanh(s)", 4), ("s = Mul(x, zero)  y = Add(s, x)", 4), (f"s = Sub(x, year)  {SQUASHED}", 5)],
)  # fmt: skip
def test_only_a_graph_with_landmarks_gets_more_inputs(body, count):
    assert len(fed(build(X, body))) == count


@pytest.mark.parametrize("body", [f"s = Sub(x, year)  {SQUASHED}", f"q = IsNaN(x)  s = Where(q, zero, x)  {SQUASHED}"])  # fmt: skip
def test_float16_is_measured_at_landmarks_without_an_alarm(body):
    result = onnxopt.optimize(build(X, body), float16=True, require_verified=True)
    assert "5 generated inputs" in result.report["verification"]["detail"]
    assert {t.data_type for t in result.model.graph.initializer if t.dims == [16, 16]} == {10}


@pytest.mark.slow
def test_a_large_input_is_moved_to_its_range_in_place():
    source = build("float[1,3,1024,2048] x", "s = Div(x, white)  y = Min(s, six)")
    tracemalloc.start()
    try:
        assert onnxopt.verify(source, source)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * (3 * 1024 * 2048 * 4)

"""What agreement is worth: outputs that hardly move, the reported error, and the check's costs."""

import tracemalloc

import numpy as np
import pytest

import onnxopt
from onnxopt.verification.edits import BRANCHES, trace_branches
from tests.support import f32, i64, model, rand, session

NUMBERS = {"low": f32(-40), "tiny": f32(1e-9), "huge": f32(1e6), "zero": f32(0), "first": f32([99, 0, 0, 0, 0, 0, 0, 0])}  # fmt: skip
INSENSITIVE = [
    "s = Add(t, low)  y = Sigmoid(s)",
    "s = Add(t, low)  y = Relu(s)",
    "s = Add(t, first)  y = ArgMax<axis=1>(s)",
    "s = Add(t, first)  y = Softmax(s)",
    "y = Greater(t, low)",
    "y = Mul(t, tiny)",
    "y = Add(t, huge)",
]


def layer(tail, seed=0, inner="t"):
    body = f"h = MatMul(x, w)  t = Tanh(h)  {tail}  z = Neg(x)".replace("(t,", f"({inner},")
    text = f"(float[N,8] x) => (y, z) {{ {body.replace(' t = ', f' {inner} = ')} }}"
    return model(text, w=rand(8, 8, seed=seed), **NUMBERS)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("tail", INSENSITIVE)
def test_an_output_that_hardly_moves_hides_no_difference(tail):
    assert onnxopt.verify(layer(tail), layer(tail, seed=1)).verdict == "differ"
    assert onnxopt.verify(layer(tail), layer(tail, seed=1, inner="u")).verdict != "agree"
    assert onnxopt.verify(layer(tail), layer(tail, inner="u"))
    assert onnxopt.optimize(layer(tail)).report["verification"]["verdict"] == "agree"


def test_a_tiny_output_is_held_to_its_own_variation():
    a, b = layer("y = Mul(t, tiny)"), layer("s = Mul(t, tiny)  y = Add(s, s)")
    assert "varies by only" in onnxopt.verify(a, b).detail
    assert onnxopt.verify(a, b, atol=1e-6)


@pytest.mark.parametrize(
    ("tail", "other"),
    [
        ("y = Mul(t, zero)", "s = Shape(x)  y = ConstantOfShape(s)"),
        ("y = Sub(t, t)", "s = Shape(x)  y = ConstantOfShape(s)"),
        ("y = Shape(t)", "y = Shape(x)"),
        ("p = Softmax(t)  y = ReduceSum(p)", "p = Softmax(t)  q = Transpose(p)  y = ReduceSum(q)"),
        ("m = ReduceMean(t)  d = Sub(t, m)  y = ReduceSum(d)", "m = ReduceMean(t)  d = Sub(t, m)  q = Transpose(d)  y = ReduceMean(q)"),
    ],
)  # fmt: skip
def test_an_output_that_is_constant_up_to_rounding_is_checked(tail, other):
    assert onnxopt.verify(layer(tail), layer(other), feed={"x": rand(3, 8)})


@pytest.mark.parametrize(
    ("tail", "offset"),
    [("y = Add(x, c)", -20000), ("t = Add(x, c)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(t)", 20000)],
)  # fmt: skip
def test_the_error_is_the_largest_of_all_elements(tail, offset):
    a, b = (
        model(f"(float[N,2] x) => (y) {{ {tail} }}", domains={"ai.onnx.ml": 3}, c=f32([0, number]))
        for number in (offset, offset + 0.5)
    )
    found = onnxopt.verify(a, b, rtol=1e-4)
    assert found.error == pytest.approx(0.5, abs=0.01)
    assert found.relative_error == pytest.approx(0.5 / 20000, rel=0.05)


@pytest.mark.slow
def test_only_the_tensors_in_use_are_in_memory():
    a, b = (model(f"(float[1,3,1024,2048] x) => (y) {{ y = {op}(x, k) }}", k=f32(k)) for op, k in (("Mul", 1 / 3), ("Div", 3)))  # fmt: skip
    tracemalloc.start()
    try:
        assert onnxopt.verify(a, b)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 3.5 * (3 * 1024 * 2048 * 4)


def test_tracing_adds_as_much_for_each_if():
    def traced(count):
        links = "  ".join(
            f"""t{i + 1} = If<then_branch = a () => (float[1] p{i}) {{ p{i} = Sin(t{i}) }},
                else_branch = b () => (float[1] q{i}) {{ q{i} = Cos(t{i}) }}>(c)"""
            for i in range(count)
        )
        source = model(f"(float[1] t0, bool c) => (float[1] t{count}) {{ {links} }}", k=i64(0))
        assert len(trace_branches(source)) == 2 * count
        return source

    (counts,) = session(traced(3)).run([BRANCHES], {"t0": rand(1), "c": np.array(False)})
    assert counts.tolist() == [0, 1] * 3
    assert traced(400).ByteSize() < 4.3 * traced(100).ByteSize()

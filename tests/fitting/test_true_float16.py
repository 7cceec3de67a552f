"""Converted models, run with every float16 tensor really rounded."""

import numpy as np
import pytest

import onnxopt
from benchmarks.true_float16 import TrueFloat16
from tests.rules.harness import parse, typed
from tests.support import model, rand, session

BODY = "s = Mul(x, x)  t = Div(s, x)  u = Add(t, x)  y = Sub(u, x)"
BRANCHES = f"""r = If(c) <then_branch = a () => (float16[N] y) {{ {BODY} }},
    else_branch = b () => (float16[N] z) {{ z = Neg(x) }}>"""


@pytest.mark.parametrize(("body", "output"), [(BODY, "y"), (BRANCHES, "r")])
def test_each_tensor_is_rounded_as_numpy_rounds_it(body, output):
    half = model(f"(float16[N] x, bool c) => (float16[N] {output}) {{ {body} }}")
    x = np.float16([*rand(200), 300])
    with np.errstate(over="ignore"):
        expected = x * x / x + x - x
    assert np.isinf(expected[-1]) and (expected != x)[:-1].any()
    found = TrueFloat16(half).run({"x": x, "c": np.array(True)})
    np.testing.assert_array_equal(found[output], expected)


@pytest.mark.parametrize("io", [False, True])
def test_the_squares_of_large_states_do_not_overflow(io):
    body = """m = MatMul(x, W8x8)  h = Mul(m, 300.0)  s = Pow(h, 2.0)  v = ReduceMean(s, [1])
        r = Sqrt(v)  n = Div(h, r)  y = MatMul(n, W8x16)"""
    original, x = typed(parse("float[N,8] x", body, 18)), rand(5, 8)
    half = TrueFloat16(onnxopt.optimize(original, float16=True, float16_io=io).model)
    found = half.run({"x": x.astype(half.dtypes["x"])})["y"]
    np.testing.assert_allclose(found, session(original).run(None, {"x": x})[0], atol=0.03)

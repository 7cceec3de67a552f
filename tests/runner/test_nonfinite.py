import json

import numpy as np
import pytest

import onnxopt
from onnxopt.runner.nonfinite import run_watched
from tests.support import INF, NAN, f32, i64, model, rand, session

LOWEST = np.finfo(np.float32).min
X = f32([[1, -2, 3, 0], [4, 5, -6, 7]])
KEEP = np.array([[1, 1, 0, 0], [1, 0, 0, 0]], bool)
NONE_IN_ROW = np.array([[1, 1, 0, 0], [0, 0, 0, 0]], bool)
CONSTANTS = {
    "ninf": f32(-INF),
    "pinf": f32(INF),
    "low": f32(LOWEST),
    "zero": f32(0),
    "big": f32(1e38),
}


def watch(body, x=X, keep=KEEP, **weights):
    """The results must also be those of onnxruntime."""
    source = model(f"(float[N,4] x, bool[N,4] keep) => (y) {{ {body} }}", **CONSTANTS, **weights)
    feed = {"x": x, "keep": keep}
    (found,), data = run_watched(onnxopt.Runner(source), ["y"], feed)
    np.testing.assert_allclose(found, session(source).run(None, feed)[0], 2e-3)
    json.dumps(data, allow_nan=False)
    return data


def first(*arguments, **options):
    found = watch(*arguments, **options)["first"]
    return found and found["tensor"]


def test_a_nan_is_traced_to_the_node_that_makes_it():
    data = watch("h = Neg(x) [root] r = Sqrt(h) s = Tanh(r) y = Add(s, x)")
    found = data["first"]
    assert (found["node"], found["nan"], found["reaches"]) == ("Sqrt node 'root'", 5, ["y"])
    assert [(x["tensor"], x["min"], x["max"]) for x in found["operands"]] == [("h", -7, 6)]
    assert data["others"] == []


def test_the_infinity_before_a_nan_is_named():
    assert first("h = Mul(x, big) y = Softmax(h)") == "h"


def test_a_clean_run():
    assert watch("h = Min(x, pinf) y = Softmax(h)") == {"first": None, "others": [], "masks": 0}


@pytest.mark.parametrize(
    "body",
    [
        "s = Where(keep, x, ninf) y = Softmax(s)",
        "m = Where(keep, zero, ninf) s = Add(x, m) t = Transpose(s) y = ReduceMax(t)",
        "m = Where(keep, zero, low) both = Add(m, m) s = Add(x, both) y = Softmax(s)",
        "k = Cast<to=1>(keep) m = Log(k) s = Add(x, m) y = Softmax(s)",
        "s = Where(keep, x, low) h = Cast<to=10>(s) y = Softmax(h)",
        "s = Where(keep, x, pinf) y = ReduceMin(s)",
        "n = Shape(x) f = ConstantOfShape<value = float[1] {-inf}>(n) m = Trilu(f, one) s = Add(x, m) y = Softmax(s)",
    ],
)
def test_a_mask_is_not_named(body):
    assert watch(body, one=i64(1)) == {"first": None, "others": [], "masks": 1}


@pytest.mark.parametrize(
    ("body", "tensor"),
    [
        ("a = Abs(x) n = Neg(a) h = Mul(n, big) y = Softmax(h)", "h"),  # scores that overflow
        ("a = Abs(x) s = Log(a) y = Softmax(s)", "s"),
        ("m = Where(keep, x, ninf) h = Div(m, zero) y = ReduceMin(h)", "h"),
        ("y = Where(keep, x, ninf)", "ninf"),  # which nothing absorbs
        ("s = Add(x, ninf) y = Sigmoid(s)", "ninf"),
        ("k = Cast<to=1>(keep) m = Mul(k, ninf) y = Softmax(m)", "m"),
        ("h = Mul(x, big) y = Atan(h)", "h"),
        ("r = Sqrt(x) y = ArgMax(r)", "r"),
    ],
)
def test_what_only_looks_like_a_mask_or_vanishes_is_named(body, tensor):
    assert first(body) == tensor


def test_a_wholly_masked_row_is_named_unless_a_guard_removes_it():
    attend = "s = Where(keep, x, ninf) p = Softmax(s)"
    found = watch(f"{attend} y = Neg(p)", keep=NONE_IN_ROW)["first"]
    assert (found["tensor"], found["cause"], found["nan"]) == ("p", "mask", 4)
    data = watch(f"{attend} bad = IsNaN(p) y = Where(bad, zero, p)", keep=NONE_IN_ROW)
    assert data["first"] is None and [x["tensor"] for x in data["others"]] == ["p"]


def test_what_a_where_discards_is_not_blamed_for_what_it_passes():
    body = "r = Sqrt(x) q = Reciprocal(x) positive = Greater(x, zero) y = Where(positive, r, q)"
    assert first(body) == "q"
    assert first(body, x=X + f32(0.5)) is None


def test_one_that_reaches_a_result_comes_before_one_that_vanishes():
    data = watch("h = Mul(x, big) g = Sigmoid(h) r = Sqrt(x) y = Add(g, r)")
    assert data["first"]["tensor"] == "r"
    assert [(x["tensor"], x["absorbed_by"]) for x in data["others"]] == [("h", "Sigmoid node 'g'")]


def test_feeds_and_weights():
    found = watch("y = Neg(x)", x=np.where(KEEP, X, f32(NAN)))["first"]
    assert (found["tensor"], found["cause"], found["nan"]) == ("x", "feed", 5)
    assert first("y = Softmax(x)", x=np.where(KEEP, X, f32(-INF))) is None
    w = rand(4, 1 << 17)
    w[1, -1] = INF
    found = watch("[dense] h = MatMul(x, w) y = Relu(h)", x=-np.abs(X), w=w)["first"]
    assert (found["tensor"], found["cause"], found["node"]) == (
        "w",
        "weight",
        "MatMul node 'dense'",
    )


def test_a_node_in_a_branch_is_named_and_one_in_a_loop_by_its_loop():
    branches = "then_branch = t () => (float[N,4] u) { r = Sqrt(x) u = Neg(r) }, else_branch = e () => (float[N,4] v) { v = Abs(x) }"
    found = watch(f"y = If(c) <{branches}>", c=np.array(True))["first"]
    assert (found["node"], found["inside"], found["reaches"]) == (
        "Sqrt node 'r'",
        "If node 'y'",
        ["y"],
    )
    assert first(f"y = If(c) <{branches}>", c=np.array(False)) is None
    body = "body = b (int64 i, bool go, float[N,4] s) => (bool on, float[N,4] z) { on = Identity(go) z = Sqrt(s) }"
    found = watch(f"y = Loop(n, , x) <{body}>", n=i64(2))["first"]
    assert (found["node"], found["in_body"]) == ("Loop node 'y'", True)


def test_a_later_failure_still_names_the_tensor():
    source = model(
        "(float[N,4] x) => (y) { r = Sqrt(x) i = Cast<to=7>(r) j = Add(i, far) y = Gather(x, j) }",
        far=i64(9),
    )
    with pytest.raises(onnxopt.RunError, match=r"Gather node 'y' failed.*'r' was not finite"):
        run_watched(onnxopt.Runner(source), ["y"], {"x": X})


def test_the_budget_holds():
    source, feed = model("(float[N] x) => (y) { h = Neg(x) y = Sqrt(h) }"), {"x": rand(1 << 22)}
    with pytest.raises(onnxopt.BudgetError) as error:
        run_watched(onnxopt.Runner(source, memory_budget="40MiB"), ["y"], feed)
    runner = onnxopt.Runner(source, memory_budget=error.value.least)
    assert run_watched(runner, ["y"], feed)[1]["first"]["tensor"] == "y"

"""Work grows in step with the graph. These tests count function calls, and the bench times it."""

import cProfile

import numpy as np
import pytest
from onnx import helper

import onnxopt
from models.stress import FAMILIES
from onnxopt.ir import Graph
from tests.support import assert_holds, assert_same, model, ops, optimized, run_plain

SIZE = 40  # which is past every bound on what counts as wide or long

SIMPLIFIED = {
    "sharing and a rule": {"Abs": 1, "Cos": SIZE, "Identity": 1},
    "sharing and fusing": {"Abs": 1, "Gemm": SIZE, "Identity": 1},
    "sharing and recomposing": {"LayerNormalization": SIZE},
    "sharing within a pattern": {"LayerNormalization": SIZE},
    "pooling and folding": {"Add": 1},
    "folds that decide sizes": {"Add": 1},
    "folds and branches": {"Sin": SIZE // 2, "Cos": SIZE // 2},
    "folds with onnxruntime": {"Sin": SIZE},
    "sizes and branches": {"Sin": SIZE},
    "sizes and sequences": {"Sin": SIZE},
    "sizes and loops": {"Loop": SIZE, "Sin": SIZE},
    "sizes into loops": {"Loop": SIZE, "Identity": SIZE, "Squeeze": SIZE},
    "a Split joined backwards": {"Gather": 1},
    "a Split joined in pairs": {"Gather": SIZE},
    "a Concat that grows": {"Concat": 1},
    "a Concat that grows by reshapes": {"Concat": 1},
    "a sequence read at its end": {"Cos": SIZE, "Concat": 1},
    "a sequence read by its length": {"Cos": SIZE, "Concat": 1},
    "a queue": {"Cos": SIZE, "Sin": SIZE + 1, "Concat": 1},
}
# These can run only while they are small.
SMALL = {"squared dims": 2, "doubled ranks": 2} | {n: 5 for n in FAMILIES if "nested" in n}


def calls(family, size):
    original = family.build(size)
    with cProfile.Profile() as profile:
        onnxopt.optimize(original, verify=False, **family.options)
    return sum(entry.callcount for entry in profile.getstats())


def feed_for(original):
    """Every open dim is SIZE, and every integer is valid as an index and as a part's size."""
    random, feed = np.random.default_rng(0), {}
    for port in original.graph.input:
        kind = port.type.tensor_type
        shape = [dim.dim_value or SIZE for dim in kind.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
        content = random.random(shape) if dtype.kind == "f" else np.full(shape, len(shape) == 1)
        feed[port.name] = content.astype(dtype)
    return feed


@pytest.mark.sampled(3)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_result_is_right_and_simplified(name):
    family = FAMILIES[name]
    original = family.build(SMALL.get(name, SIZE))
    result, feed = optimized(original, **family.options), feed_for(original)
    assert_same(*(run_plain(each.SerializeToString(), feed) for each in (original, result)))
    if name in SIMPLIFIED:
        assert ops(result) == SIMPLIFIED[name]


@pytest.mark.sampled(17)
@pytest.mark.parametrize("name", FAMILIES)
def test_three_times_the_size_takes_less_than_four_times_the_calls(name, monkeypatch):
    monkeypatch.setattr(Graph, "check", lambda _: None)  # only tests call it after each rewrite
    family = FAMILIES[name]
    # Calls are inferred one by one until an allowance is spent, which takes a larger graph.
    size = family.size if name == "many kinds of call" else min(family.size, SIZE)
    calls(family, 2)  # which imports and fills caches
    assert calls(family, 3 * size) < 4 * calls(family, size)


def test_equal_calls_share_no_size_that_depends_on_the_data():
    original = model(
        """(float[4] a, float[4] b) => (int64[2] y) { p = my.f(a)  q = my.f(b)
            s = Shape(p)  t = Shape(q)  y = Sub(s, t) }
        <domain: "my", opset_import: ["": 18]> f (x) => (r) { r = NonZero(x) }""",
        domains={"my": 1},
    )
    assert_holds(original, [{"a": np.ones(4, np.float32), "b": np.zeros(4, np.float32)}])


def test_a_size_that_changes_only_in_an_inner_loop_is_not_taken_as_fixed():
    original = model(
        """(int64 n, float[1] x) => (int64[1] y) { r = Loop(n, , x) <body = outer
            (int64 i, bool c, float[] v) => (bool c, float[] w) { w = Loop(n, , v) <body = inner
                (int64 j, bool d, float[] p) => (bool d, float[] q) { q = Concat<axis=0>(p, x) }>
            }>  y = Shape(r) }"""
    )
    assert_holds(original, [{"n": np.array(n), "x": np.ones(1, np.float32)} for n in (0, 1, 3)])

"""What an input declares, and onnxruntime does not hold it to."""

import numpy as np
import onnx
import pytest

from tests.support import assert_holds, i64, model, ops, optimized, rand, session

POSITIONS = model(
    """(int64[batch,tokens] ids, int64[batch,tokens] mask) => (int64[?] y) {
    a = Shape(ids)  b = Shape(mask)  new = Gather(a, one)  all = Gather(b, one)
    first = Sub(all, new)  y = Range(first, all, one) }""",
    one=i64(1),
)


def test_dims_of_one_name_may_differ():
    feed = {"ids": i64([[5, 6]]), "mask": np.ones((1, 8), np.int64)}
    assert session(assert_holds(POSITIONS, [feed])).run(None, feed)[0].tolist() == [6, 7]


def test_the_user_can_promise_that_they_do_not():
    assert "Sub" not in ops(optimized(POSITIONS, trust_dim_names=True))


def test_a_shared_name_is_not_passed_on():
    original = model(
        """(float[N,K] x, float[N] z) => (float[?,?] y, float[?] w) {
        a = Sin(x)  b = Sin(z)  y = Concat<axis=0>(a, a)  w = Neg(b) }"""
    )
    graph = optimized(original).graph
    names = {
        info.name: [dim.dim_param for dim in info.type.tensor_type.shape.dim]
        for info in (*graph.value_info, *graph.output)
    }
    assert names == {"a": ["N_1", "K"], "b": ["N_2"], "y": ["", "K"], "w": [""]}


def test_an_empty_cache_may_have_another_batch():
    original = model(
        """(float[B,P] past, float[B,S] x) => (int64[1] y) {
        all = Concat<axis=1>(past, x)  y = Shape<end=1>(all) }"""
    )
    feeds = [{"past": rand(1, 0), "x": rand(3, 2)}, {"past": rand(3, 2), "x": rand(1, 0)}]
    result = session(assert_holds(original, feeds))
    assert [result.run(None, feed)[0].item() for feed in feeds] == [3, 3]


def test_a_later_node_can_show_that_nothing_was_broadcast():
    original = model(
        """(float[B,4] x, float[B,4] z) => (float[?,2] y, int64[1] more) {
        sum = Add(x, z)  rows = Shape<end=1>(x)  size = Concat<axis=0>(rows, rest)
        r = Reshape(sum, size)  y = MatMul(r, w)  all = Shape<end=1>(sum)  more = Sub(all, rows) }""",
        rest=i64([-1]),
        w=rand(4, 2),
    )
    feeds = [{"x": rand(3, 4), "z": rand(rows, 4)} for rows in (1, 3)]
    assert not {"Sub", "Shape"} & set(ops(assert_holds(original, feeds)))


@pytest.mark.parametrize(
    "body",
    [
        "k = Reshape(n, none)  y = Gather(x, k)",
        "m = Add(n, one)  k = Squeeze(m)  y = Gather(x, k)",
        "k = ReduceMax<keepdims=0>(n)  y = Gather(x, k)",
        "g = Gather(x, n)  y = Reshape(g, four)",
        "a = Reshape(n, none)  k = Unsqueeze(a, zero)  g = Gather(x, k)  y = Squeeze(g, zero)",
    ],
)
def test_a_scalar_may_be_fed_as_one_element(body):
    original = model(
        f"(int64 n, float[3,4] x) => (float[4] y) {{ {body} }}",
        none=i64([]),
        one=i64(1),
        four=i64([4]),
        zero=i64([0]),
    )
    before, after = session(original), session(optimized(original))
    for n in (i64(1), i64([1])):
        feed = {"n": n, "x": rand(3, 4)}
        np.testing.assert_array_equal(after.run(None, feed), before.run(None, feed), strict=True)


def test_shapes_are_still_known_behind_a_scalar_factor():
    original = model(
        "(float t, float[N,4] x) => (float[N,4] y) { e = Exp(t)  m = Mul(x, e)  y = Flatten(m) }"
    )
    assert ops(optimized(original)) == {"Exp": 1, "Mul": 1}


def test_a_wrong_rank_or_a_minus_one_on_an_output_is_mended():
    original = model(
        """(float[N,3] x) => (float y, float[N,3] z) { z = Neg(x)
        y = If<then_branch = t () => (float[N,3,1] a) { a = Unsqueeze(x, last) }, else_branch = e () => (float[N,3] b) { b = Sin(x) }>(c) }""",
        c=np.array(True),
        last=i64([2]),
    )
    for info in (original.graph.input[0], original.graph.output[1]):
        info.type.tensor_type.shape.dim[0].dim_value = -1
    result = optimized(original, input_shape="x:2,3")
    onnx.checker.check_model(result, full_check=True)
    shapes = [[dim.dim_value for dim in o.type.tensor_type.shape.dim] for o in result.graph.output]
    assert shapes == [[2, 3, 1], [2, 3]]


def test_a_fixed_dim_reaches_what_is_declared_behind_an_unknown_op():
    original = model(
        "(float[N,8] x) => (float[?,8] y) <float[N,8] h> { h = acme.Thing(x)  y = Relu(h) }",
        domains={"acme": 1},
    )
    (info,) = optimized(original, dim={"N": 5}, require_static=True).graph.value_info
    assert [dim.dim_value for dim in info.type.tensor_type.shape.dim] == [5, 8]

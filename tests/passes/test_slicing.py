"""Slices move toward the inputs while that pays, and stop at whatever mixes their axis."""

import numpy as np
import pytest

import onnxopt
from onnxopt.testing import assert_same, untied_feeds
from tests.rules.harness import accepted, parse, typed, valid_feeds
from tests.support import model, ops, optimized, rand, session

X = "float[B,S,64] x"
ATTENTION = """
    q = MatMul(x, W64x64a)  k = MatMul(x, W64x64b)  v = MatMul(x, W64x64c)
    kt = Transpose<perm=[0,2,1]>(k)  s = MatMul(q, kt)  small = Mul(s, 0.01)  p = Softmax(small)
    a = MatMul(p, v)  h = Add(a, x)
"""


def moved(inputs, body, opset=18, **options):
    """The result, which agrees with the original wherever that runs, and is final."""
    original = typed(parse(inputs, body, opset))
    result = optimized(original, **options)
    before, after = session(original), session(result)
    for feed in (*valid_feeds(original), *accepted(original, untied_feeds(original))):
        for expected, actual in zip(before.run(None, feed), after.run(None, feed), strict=True):
            np.testing.assert_allclose(actual, expected, 1e-3, 1e-3, strict=True)
    assert ops(optimized(result, **options)) == ops(result)
    return result


def arithmetic(result, **dims):
    report = onnxopt.optimize(result, verify=False, only=[], dim=dims).report
    return report["arithmetic"]["after"]["multiply_adds"]


@pytest.mark.parametrize(
    ("taking", "rows"),
    [
        ("Gather<axis=1>(h, 0)", 1),
        ("Gather<axis=1>(h, -1)", 1),
        ("Gather<axis=-2>(h, [0, 2])", 2),
        ("Slice(h, [-1], [END], [1])", 1),
        ("Slice(h, [0], [3], [1])", 3),
        ("Slice(h, [2], [4], [1])", 4),  # which may be empty, so the first four are computed
    ],
)
def test_a_layer_is_computed_for_the_rows_that_are_taken(taking, rows):
    body = f"p = MatMul(x, W64x64)  g = Tanh(p)  h = LayerNormalization(g, W64)  y = {taking}"
    assert arithmetic(moved(X, body), B=1, S=50) <= rows * 64 * 64


def test_only_the_queries_of_an_attention_shrink():
    result = moved(X, f"{ATTENTION} y = Gather<axis=1>(h, 0)")
    assert arithmetic(result, B=1, S=50) == (2 * 50 + 1) * 64 * 64 + 2 * 50 * 64


@pytest.mark.parametrize(("causal", "queries"), [(0, 1), (1, 50)])
def test_the_attention_op_takes_fewer_queries_unless_their_position_counts(causal, queries):
    body = f"""h = Attention<q_num_heads=2, kv_num_heads=2, is_causal={causal}>(x, x, x)
        y = Slice(h, [-1], [END], [1])"""
    assert arithmetic(moved(X, body, 23), B=1, S=50) == 2 * queries * 50 * 64


def test_a_slice_of_the_columns_takes_fewer_weights():
    result = moved(X, "p = MatMul(x, W64x512)  h = Add(p, W512)  y = Gather<axis=2>(h, [7, 300])")
    assert ops(result) == {"MatMul": 1, "Add": 1}


def test_it_crosses_a_reshape_that_merges_the_batch_and_the_rows():
    body = """heads = Reshape(x, [0, 0, 2, 32])  g = Softmax(heads)  flat = Reshape(g, [-1, 64])
        p = Gemm(flat, W64x64, W64)  sizes = Shape(x)  h = Reshape<allowzero=1>(p, sizes)
        y = Slice(h, [-2], [END], [1])"""
    assert arithmetic(moved(X, body), B=1, S=50) == 2 * 64 * 64


def test_it_crosses_a_reshape_that_restates_a_size_which_was_broadcast():
    body = """a = Add(x, z)  p = MatMul(a, W64x64)  steps = Shape<start=1, end=2>(x)
        sizes = Concat<axis=0>([-1], steps, [64])  h = Reshape(p, sizes)
        y = Slice(h, [-1], [END], [1])"""
    assert arithmetic(moved(f"{X}, float[B,S,64] z", body), B=1, S=50) == 64 * 64


@pytest.mark.parametrize(
    "body",
    [
        "r = Reshape(p, [0, 0, 2, 32])  t = Transpose<perm=[0,2,1,3]>(r)  n = Tanh(t)  "
        "h = Reshape(n, [0, -1, 64])  y = Slice(h, [-1], [END], [2])",
        "h = Reshape(p, [0, -1, 128])  y = Slice(h, [0], [1], [2])",
    ],
)
def test_a_reshape_that_makes_an_axis_longer_restates_nothing(body):
    moved("float[B,8,64] x", f"p = MatMul(x, W64x64)  {body}")


def test_slices_that_meet_go_on_within_one_pass():
    layers = (
        f"p{i} = MatMul(h{i}, W64x64)  h{i + 1} = Tanh(p{i})  y{i} = Slice(h{i + 1}, [0], [1], [1])"
        for i in range(6)
    )
    body = "  ".join(layers).replace("h0", "x")
    assert arithmetic(moved(X, body, only=["move_slices"]), B=1, S=50) == 6 * 64 * 64


def test_an_inner_row_of_operands_that_may_be_broadcast_keeps_its_value():
    body = "a = Add(x, z)  h = Tanh(a)  y = Gather<axis=1>(h, 2)"
    assert ops(moved(f"{X}, float[B,S,64] z", body))["Slice"] == 2


@pytest.mark.parametrize(
    "mixing",
    [
        "h = Softmax<axis=1>(p)",
        "h = CumSum(p, 1)",
        "h = Slice(p, [-1], [-9999], [1], [-1])",
        "h = Pad(p, [0, 1, 0, 0, 0, 0])",
        "h = Concat<axis=1>(x, p)",
        "m = ReduceMean(p, [1])  h = Sub(p, m)",
        "t = Transpose<perm=[0,2,1]>(p)  c = Conv<pads=[1,1]>(t, W64x64x3) "
        "h = Transpose<perm=[0,2,1]>(c)",
        "q, scale, zero = DynamicQuantizeLinear(p)  h = DequantizeLinear(q, scale, zero)",
        "h = Tanh(p)  y2 = Neg(p)",
    ],
)
def test_it_stops_at_what_reads_other_rows(mixing):
    body = f"p = MatMul(x, W64x64)  {mixing}  y = Gather<axis=1>(h, 0)"
    original = typed(parse(X, body))
    assert arithmetic(moved(X, body), B=1, S=50) == arithmetic(original, B=1, S=50) >= 50 * 64 * 64


def test_a_cut_that_leaves_most_rows_stays():
    result = moved(X, "p = MatMul(x, W64x64)  y = Slice(p, [1], [END], [1])")
    assert [node.op_type for node in result.graph.node] == ["MatMul", "Slice"]


def test_exact_leaves_the_slice_where_it_is():
    result = moved(X, "p = MatMul(x, W64x64)  y = Gather<axis=1>(p, 0)", exact=True)
    assert [node.op_type for node in result.graph.node] == ["MatMul", "Gather"]


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, -1:],
        np.s_[:, 0],
        np.s_[..., :10],
        np.s_[1, ::2],
        np.s_[:, ::-1, 3],
        np.s_[:, -9:0:-2],
        np.s_[:, -1, [5, 2]],
        np.s_[:, 7:],
    ],
    ids=str,
)
def test_an_output_is_cut_as_numpy_would(index):
    original = typed(parse(X, f"{ATTENTION} y = MatMul(h, W64x64d)  y2 = Neg(k)"))
    result = onnxopt.optimize(original, slice_output={"y": index})
    assert result.report["verification"]["verdict"] == "agree"
    for shape in ((2, 5, 64), (3, 12, 64)):
        feed = {"x": np.random.default_rng(0).standard_normal(shape, np.float32)}
        (whole, cache), found = (session(m).run(None, feed) for m in (original, result.model))
        np.testing.assert_allclose(found[0], whole[index], 1e-3, 1e-3, strict=True)
        assert_same(cache, found[1])


def test_a_sliced_output_keeps_its_name_and_saves_the_work():
    original = typed(parse(X, "y = MatMul(x, W64x512)"))
    result = onnxopt.optimize(original, slice_output="y[:, -1:]", dim={"B": 1, "S": 50})
    (output,) = result.model.graph.output
    assert [output.name, *(d.dim_value for d in output.type.tensor_type.shape.dim)] == [
        "y",
        1,
        1,
        512,
    ]
    counts = [result.report["arithmetic"][side]["multiply_adds"] for side in ("before", "after")]
    assert counts == [50 * 64 * 512, 64 * 512]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("y", "cannot read"),
        ("y[:, -1", "cannot read"),
        ("y[::0]", "cannot read"),
        ("y[None]", "cannot read"),
        ("y[{[0]}]", "cannot read"),
        ("y[0.5]", "cannot read"),
        ("y[n]", "cannot read"),
        ("y[[0], [1]]", "cannot read"),
        ("y[0, :, [1]]", "would move the axis"),
        ("z[0]", "no output 'z'"),
        ("y[0, 0, 0, 0]", "on 4 axes, since it has 3"),
        ("y[..., 64]", "axis 2 has 64 entries"),
        (["y[0]", "y[1]"], "two slices"),
    ],
)
def test_a_bad_slice_is_named(text, message):
    with pytest.raises(onnxopt.InputError, match=message):
        onnxopt.optimize(parse(X, "y = Tanh(x)"), slice_output=text)


@pytest.mark.parametrize("taking", ["Gather<axis=1>(h, -1)", "Slice(h, [-1], [END], [1])"])
def test_it_enters_both_branches_of_an_if(taking):
    inner = """If(d)<then_branch = u () => (float[B,S,512] p) { p = MatMul(x, W64x512a) },
        else_branch = v () => (float[B,S,512] q) { q = Tile(x, [1, 1, 8]) }>"""
    body = f"""h = If(c)<then_branch = a () => (float[B,S,512] t) {{ t = {inner} }},
        else_branch = b () => (float[B,S,512] e) {{ e = MatMul(x, W64x512b) }}>  y = {taking}"""
    result = moved(f"{X}, bool c, bool d", body)
    report = onnxopt.optimize(result, verify=False, dim={"B": 1, "S": 50}).report
    assert report["arithmetic"]["after"]["at_most"] == 64 * 512


def test_it_stays_behind_an_if_whose_branches_gain_nothing():
    body = """h = If(c)<then_branch = a () => (float[B,S,64] t) { t = Softmax<axis=1>(x) },
        else_branch = b () => (float[B,S,64] e) { e = CumSum(x, 1) }>  y = Gather<axis=1>(h, 0)"""
    assert moved(f"{X}, bool c", body).graph.node[-1].op_type == "Gather"


def test_the_branches_of_an_if_need_not_declare_a_type():
    original = model(
        """(bool c, float[S,64] x) => (float[?,64] y) {
            h = If(c)<then_branch = a () => (p) { p = MatMul(x, w) },
                      else_branch = b () => (n) { n = Neg(x) }>
            y = Gather(h, first) }""",
        w=rand(64, 64),
        first=np.array([0]),
    )
    result, feed = (
        optimized(original, only=["move_slices"]),
        {"c": np.array(True), "x": rand(5, 64)},
    )
    assert ops(result)["Gather"] == 2
    assert_same(session(original).run(None, feed), session(result).run(None, feed))


def test_a_slice_that_has_entered_an_if_does_not_move_again():
    original = model(
        """(bool c, float[S,64] x, float[T,64] z) => (float[?,64] y) {
            h = If(c)<then_branch = a () => (p) { p = MatMul(x, w) },
                      else_branch = b () => (n) { n = Neg(z) }>
            g = MatMul(h, w)  y = Slice(g, start, end) }""",
        w=rand(64, 64),
        start=np.array([2]),
        end=np.array([4]),
    )
    result = optimized(original)
    assert ops(result)["Slice"] == 3  # one in each branch, and the rest of the first
    assert optimized(result) == result


def test_two_slices_of_a_table_do_not_swap_places_for_ever():
    body = """steps = Shape<start=1, end=2>(x)  rows = Slice(W12x64, [0], steps, [0])
        a = Add(x, rows)  h = Tanh(a)  y = Slice(h, [-1], [END], [2])"""
    assert ops(moved("float[3,8,64] x", body, only=["move_slices"]))["Slice"] == 3


def test_a_size_that_is_a_difference_of_two_inputs_does_not_pass_for_empty():
    body = """past = Shape<start=1, end=2>(cache)  new = Slice(all, past, [END], [1])
        a = Add(new, x)  h = MatMul(a, W64x64)  y = Slice(h, [-1], [END], [1])"""
    result = optimized(parse(f"{X}, float[B,T,64] all, float[B,P] cache", body))
    assert result.graph.node[-1].op_type == "MatMul"

"""--max-rank leaves no tensor with more axes, and changes no result."""

from itertools import permutations

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import assert_same, f32, graphs, i64, model, ops, optimized, rand, session

SHAPE = (2, 3, 2, 5, 4, 3)  # after the batch's
SIZE = int(np.prod(SHAPE))


def highest_rank(result):
    inferred = onnx.shape_inference.infer_shapes(result, data_prop=True)
    infos = [info for graph in graphs(inferred.graph) for info in graph.value_info]
    stored = [len(tensor.dims) for graph in graphs(result.graph) for tensor in graph.initializer]
    return max(*stored, *(len(info.type.tensor_type.shape.dim) for info in infos), 0, 0)


def assert_fits(source, feeds, limit=4, **options):
    result = optimized(source, max_rank=limit, **options)
    onnx.checker.check_model(result, full_check=True)
    assert highest_rank(result) <= limit < highest_rank(source)
    for feed in feeds:
        assert_same(session(source).run(None, feed), session(result).run(None, feed))
    return result


def around(body, opset=18, **constants):
    """`body` makes h from the seven axes of x."""
    text = f"(float[N,{SIZE}] flat) => (float[N,M] y) {{ x = Reshape(flat, shape)  {body}  y = Flatten(h) }}"
    return model(text, opset, shape=i64([0, *SHAPE]), **constants)


FEEDS = [{"flat": rand(batch, SIZE)} for batch in (1, 3)]
EMPTY = {"flat": rand(0, SIZE)}
BODIES = {
    "alternating broadcast": ("h = Add(x, w)", {"w": rand(2, 1, 2, 1, 4, 1)}),
    "where": ("c = Greater(x, w)  h = Where(c, x, v)", {"w": rand(3, 1, 5, 1, 1), "v": rand(4, 1)}),
    "prelu and clip": ("p = PRelu(x, w)  h = Clip(p, , top)", {"w": rand(3, 1, 1, 4, 1), "top": f32(0.5)}),
    "expand": ("m = ReduceMax(x, axes)  h = Expand(m, to)", {"axes": i64([1, 3, 5]), "to": i64([2, 1, 7, 1, 3, 1])}),
    "tile": ("h = Tile(x, r)", {"r": i64([1, 2, 1, 3, 1, 1, 2])}),
    "slice": ("h = Slice(x, a, b, axes, steps)", {"a": i64([-1, 1, 0]), "b": i64([-9, 2, 4]), "axes": i64([2, -1, 4]), "steps": i64([-1, 1, 2])}),
    "pad": ("h = Pad<mode=\"reflect\">(x, p)", {"p": i64([0, 1, 0, 0, 2, 0, 1, 0, 0, 0, 1, 0, 0, 2])}),
    "pad of axes": ("h = Pad(x, p, v, axes)", {"p": i64([1, 0, -1, 2]), "v": f32(7), "axes": i64([-2, 2])}),
    "split and concat": ("a, b = Split<axis=4>(x, s)  n = Neg(b)  h = Concat<axis=-3>(n, a)", {"s": i64([2, 3])}),
    "gather": ("h = Gather<axis=4>(x, i)", {"i": i64([[[4, 0], [-1, 2]], [[1, 1], [3, 0]]])}),
    "coordinates": ("t = Transpose<perm=[1,0,2,3,4,5,6]>(x)  g = GatherND(t, i)  n = Neg(g)  s = ScatterND(t, i, n)  h = Transpose<perm=[1,0,2,3,4,5,6]>(s)", {"i": i64([[[[-1]]]])}),
    "coordinates of six axes": ("t = Transpose<perm=[1,2,3,4,5,0,6]>(x)  g = GatherND(t, i)  n = Neg(g)  s = ScatterND(t, i, n)  h = Transpose<perm=[5,0,1,2,3,4,6]>(s)", {"i": i64([[1, -1, 0, 3, -2, -1], [0, 2, -2, 4, 1, 0]])}),
    "elements": ("c = Greater(x, zero)  i = Cast<to=7>(c)  h = GatherElements<axis=-3>(x, i)", {"zero": f32(0)}),
    "scattered elements": ("i = ArgMax<axis=4>(x)  u = ReduceMin(x, a)  h = ScatterElements<axis=4>(x, i, u)", {"a": i64([4])}),
    "tile by a size": ("n = Shape<end=1>(x)  r = Concat<axis=0>(r0, n)  h = Tile(x, r)", {"r0": i64([1, 2, 1, 1, 1, 1])}),
    "top k": ("v, i = TopK<axis=4>(x, k)  c = Cast<to=1>(i)  h = Add(v, c)", {"k": i64([2])}),
    "argmax": ("i = ArgMax<axis=2, keepdims=0>(x)  h = Cast<to=1>(i)", {}),
    "reduction": ("h = ReduceL2<keepdims=0>(x, axes)", {"axes": i64([1, 3, -2])}),
    "softmax": ("h = Softmax<axis=3>(x)", {}),
    "cumsum": ("h = CumSum<reverse=1>(x, a)", {"a": i64(-3)}),
    "layer norm": ("h = LayerNormalization<axis=-2>(x, g, b)", {"g": rand(4, 3), "b": rand(4, 3, seed=1)}),
    "instance norm": ("h = InstanceNormalization(x, g, g)", {"g": rand(2)}),
    "mean and variance": ("h = MeanVarianceNormalization<axes=[2,4,5]>(x)", {}),
    "matrix": ("h = MatMul(x, w)", {"w": rand(3, 6)}),
    "vectors": ("a = MatMul(x, w)  h = MatMul(v, a)", {"w": rand(3), "v": rand(5)}),
    "stacked product": ("h = MatMul(x, w)", {"w": rand(2, 1, 2, 1, 3, 2)}),
    "triangle": ("h = Trilu(x)", {}),
    "fill": ("s = Shape(x)  z = ConstantOfShape<value=float[1]{2}>(s)  h = Pow(z, x)", {}),
    "quantized": ("q = QuantizeLinear<axis=2>(x, s)  h = DequantizeLinear<axis=2>(q, s)", {"s": f32([0.1, 0.2, 0.3])}),
    "in a branch": ("""s = ReduceSum<keepdims=0>(flat)  c = Greater(s, zero)  h = If(c) <
        then_branch = a () => (float[N,M] p) { t = Transpose<perm=[0,6,5,4,3,2,1]>(x)  p = Flatten(t) },
        else_branch = b () => (float[N,M] q) { u = Softmax(x)  q = Flatten(u) }>""", {"zero": f32(0)}),
}  # fmt: skip


@pytest.mark.parametrize("limit", [3, 4, 5])
@pytest.mark.parametrize("name", BODIES)
def test_each_kind_of_op(name, limit):
    body, constants = BODIES[name]
    source, feeds = around(body, **constants), FEEDS
    try:
        session(source).run(None, EMPTY)
        feeds = [*FEEDS, EMPTY]
    except Exception:  # onnxruntime has no result to keep
        pass
    assert_fits(source, feeds, limit)


@pytest.mark.parametrize("limit", [3, 4])
def test_transposes(limit):
    for perm in list(permutations(range(1, 7)))[1::37]:
        assert_fits(around(f"h = Transpose<perm={[0, *perm]}>(x)", 11), [*FEEDS, EMPTY], limit)


def test_windows_take_one_transpose():
    source = model(
        "(float[N,14,14,8] x) => (y) { w = Reshape(x, a)  t = Transpose<perm=[0,1,3,2,4,5]>(w)  y = Reshape(t, b) }",
        13,
        a=i64([-1, 2, 7, 2, 7, 8]),
        b=i64([-1, 49, 8]),
    )
    result = assert_fits(source, [{"x": rand(n, 14, 14, 8)} for n in (0, 1, 3)])
    assert ops(result) == {"Reshape": 2, "Transpose": 1}


def test_older_forms():
    body = """s = Slice<starts=[1,0,1], ends=[2,-1,3], axes=[1,4,6]>(x)  p = Pad<pads=[0,0,1,0,0,0,0,0,0,0,0,0,2,0], value=3.0>(s)
        m = Softmax<axis=3>(p)  h = ReduceMean<axes=[2,4]>(m)"""
    assert_fits(around(body, 9), FEEDS)


def test_group_normalization():
    assert_fits(around("h = GroupNormalization<num_groups=2>(x, g, g)", 21, g=rand(2)), FEEDS)


def test_opset_7_has_no_expand():
    assert_fits(around("h = Add(x, w)", 7, w=rand(2, 1, 2, 1, 4, 1)), FEEDS)


def test_elements_of_a_part_of_the_data():
    picks = i64(np.arange(2 * 3 * 2 * 5 * 4 * 2).reshape(1, 2, 3, 2, 5, 4, 2) % 2)
    assert_fits(around("h = GatherElements<axis=6>(x, i)", i=picks), FEEDS)


REPEATED = """(float[B,2,4,S] k) => (y) { u = Unsqueeze(k, two)  e = Expand(u, three)
    t = Transpose<perm=[0,3,2,1,4]>(e)  y = Flatten<axis=2>(t) }"""


def test_several_dynamic_sizes_need_opset_14():
    constants = {"two": i64([2]), "three": i64([3, 1, 1])}
    feeds = [{"k": rand(b, 2, 4, s)} for b, s in ((2, 5), (0, 5), (2, 0), (1, 1))]
    assert_fits(model(REPEATED, 14, **constants), feeds)
    with pytest.raises(onnxopt.TargetError, match="needs opset 14"):
        optimized(model(REPEATED, 13, **constants), max_rank=4)


@pytest.mark.parametrize(
    ("source", "offender"),
    [
        (model("(float[1,1,2,2,2] x) => (y) { y = Flatten(x) }"), "input 'x' of 5 axes"),
        (model("(float[2,2,2,2] x) => (y) { y = Unsqueeze(x, a) }", a=i64([0])), "output 'y' of 5 axes"),
        (around("h = Neg(x)", 6), "needs --opset 7"),
        (around("q = QuantizeLinear(x, s)  h = Cast<to=1>(q)", 11, s=f32([1, 2])), "needs opset 13"),
        (around("[pool] h = MaxPool<kernel_shape=[2,2,2,2,2]>(x)"), "MaxPool node 'pool'"),
        (model("(float[8] x, int64[K] s) => (y) { [lost] r = Reshape(x, s)  y = Softmax(r) }"), "'lost', which makes 'r' of unknown rank"),
    ],
)  # fmt: skip
def test_what_cannot_fit_is_named(source, offender, tmp_path):
    with pytest.raises(onnxopt.TargetError, match="--max-rank") as refusal:
        onnxopt.optimize(source, tmp_path / "out.onnx", max_rank=4, verify=False)
    assert {offender in text for text in refusal.value.offenders} == {True}
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rank", [0, 2.5, "4"])
def test_a_bad_rank(rank):
    with pytest.raises(onnxopt.InputError, match="--max-rank"):
        optimized(around("h = Neg(x)"), max_rank=rank)

"""Each case checks every fact against onnxruntime, and that the result's shape is really known."""

import pytest

from onnxopt.testing import SIZES
from tests.analysis.oracle import check_facts
from tests.rules.harness import parse
from tests.support import both_ways, feeds_for, i64, model, rand

X = "float[N,M,4] x"
IMAGE = "float[N,2,H,W] x"
DIMS = "n = Shape<end=1>(x)  m = Shape<start=1, end=2>(x)"


def text(shape):
    """Fresh symbols show as `?`."""
    return (
        shape
        if shape is None
        else ", ".join("?" if str(dim)[0] == "?" else str(dim) for dim in shape)
    )


@pytest.mark.parametrize(
    ("inputs", "body", "expected"),
    [
        ("float[N,1] x, float[M] z", "y = Add(x, z)", "N, M"),
        ("float[N] x, float[M] z", "t = Add(x, z)  y = Mul(t, x)", "broadcast(N, M)"),
        (X, "y = Reshape(x, [-1,2])", "2*N*M, 2"),
        (X, f"{DIMS}  s = Concat<axis=0>(n, m, [-1,2])  y = Reshape(x, s)", "N, M, 2, 2"),
        (X, f"{DIMS}  s = Concat<axis=0>(n, m, [-1,2])  y = Reshape<allowzero=1>(x, s)", "N, M, 2, 2"),
        (X, "s = Shape(x)  f = Flatten<axis=2>(x)  y = Reshape(f, s)", "N, nonzero_or(M, 4), 4"),
        (X, "s = Shape(x)  f = Flatten<axis=2>(x)  r = Reshape(f, s)  y = Add(r, x)", "N, M, 4"),
        (X, "y = Slice(x, [1,-2], [END,END], [0,1])", "max(N - min(1, N), 0), min(M, 2), 4"),
        (X, "y = Slice(x, [-1], [-END], [1], [-1])", "N, M, 4"),
        (X, f"{DIMS}  p = Slice(W1x9x4, [0], m, [1])  y = Add(x, p)", "N, M, 4"),
        (X, f"{DIMS}  p = Concat<axis=0>([0], n, [0,0,1,2])  y = Pad(x, p)", "N, M + N + 1, 6"),
        (X, "y = Concat<axis=1>(x, x, x)", "N, 3*M, 4"),
        (X, "c = Concat<axis=1>(x, x)  a, y = Split<axis=1, num_outputs=2>(c)", "N, M, 4"),
        (X, f"{DIMS}  r = Concat<axis=0>([2], n, [1])  y = Tile(x, r)", "2*N, N*M, 4"),
        (X, "s = Size(x)  y = Range(0, s, 2)", "2*N*M"),
        (X, "s = Shape(x)  p = ReduceProd(s)  y = ConstantOfShape(p)", "4*N*M"),
        (
            X,
            f"""{DIMS}  s = Concat<axis=0>(n, [-1], m)  k = Shape(s)  ones = ConstantOfShape<value=int64[1]{{1}}>(k)
            minus = Mul(ones, -1)  e = Equal(s, minus)  t = Where(e, ones, s)  y = Expand(W3x1, t)""",
            "N, 3, M",
        ),
        (X, "t = Transpose<perm=[0,2,1]>(x)  y = MatMul(x, t)", "N, M, M"),
        (X, "y = MatMul(x, W4)", "N, M"),
        ("float[N,3] x, float[M,3] z", 'y = Einsum<equation="...j,...j->...">(x, z)', "broadcast(N, M)"),
        ("float[1,3] x, float[M,3] z", 'y = Einsum<equation="ij, ij -> ji">(x, z)', "3, M"),
        (X, 'y = Einsum<equation="...kj,ja">(x, W4x5)', "N, 5, M"),
        ("float[4,3] x, int64 n", "p = SplitToSequence<keepdims=0>(x, 1)  y = SequenceAt(p, n)", None),
        (X, "y = NonZero(x)", "3, ?"),
        (X, "y, i = TopK(x, [2])", "N, M, 2"),
        (X, "y = ArgMax<axis=-1, keepdims=0>(x)", "N, M"),
        (X, "y = Squeeze(x)", None),
        (X, "g = com.microsoft.Trilu(x)  y = Relu(g)", None),
        ("int64[N,M] k", "y = OneHot(k, 3, [0.0,1.0])", "N, M, 3"),
        (IMAGE, "y = Conv<pads=[1,0,1,0]>(x, W3x2x3x1)", "N, 3, H, W"),
        (IMAGE, 'c = Conv<strides=[2,1], auto_pad="SAME_UPPER">(x, W2x2x3x3)  y = Conv<strides=[2,1]>(c, W3x2x1x1)', "N, 3, floordiv(H + 3, 4), W"),
        (IMAGE, "y = ConvTranspose<strides=[2,2], output_padding=[1,0]>(x, W2x3x2x2)", "N, 3, 2*H + 1, 2*W"),
        (IMAGE, "y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", "N, 2, H, W"),
        (IMAGE, "y = Resize(x, , [1.0,1.0,2.0,0.5])", "N, 2, 2*H, floordiv(W, 2)"),
        (IMAGE, "y = Resize(x, , [1.0,1.0,1.0,1.7])", "N, 2, H, ?"),
    ],
)  # fmt: skip
def test_shapes(inputs, body, expected):
    original = parse(inputs, body)
    values, runs = check_facts(original, feeds_for(original, (*SIZES, (3, 8, 7, 2))))
    assert runs >= 2
    assert text(values["y"].shape if "y" in values else None) == expected


def test_data_that_is_cast_to_int32_may_wrap():
    original = parse(
        "int64[1] x", "s = Shape(x)  a = Add(x, s)  m = Max(a, [0])  y = Cast<to=6>(m)"
    )
    values, _ = check_facts(original, [{"x": i64([2**32 + 1])}])
    assert values["y"].items.tolist() != values["m"].items.tolist()


def test_declared_shapes_inside_the_graph_are_not_trusted():
    original = model("(float[N,3] x) => (float[1,3] y) <float[1,3] t> { t = Relu(x)  y = Neg(t) }")
    assert text(check_facts(original, [])[0]["y"].shape) == "N, 3"


def test_branches_loops_and_functions():
    original = model(
        """(bool c, int64 n, float[N,3] x) => (y) {
        a = If(c) <then_branch = t () => (r) { r = Neg(x) }, else_branch = e () => (r) { r = Concat<axis = 1>(x, x) }>
        same, grown = Loop(n, , x, x) <body = b (int64 i, bool ci, float[?,?] p, float[?,?] q) => (bool co, s, g) {
            co = Identity(ci)  s = Sin(p)  g = Concat<axis = 1>(q, p) }>
        wide = local.Twice<along = 1>(x)  y = local.Twice<along = 0>(x) }
        <domain: "local", opset_import: ["": 18]> Twice <along> (t) => (r) { r = Concat<axis: int = @along>(t, t) }""",
        domains={"local": 1},
    )
    feeds = [f for n in (0, 1, 3) for f in both_ways(n=i64(n), x=rand(n, 3))]
    values, runs = check_facts(original, feeds)
    assert runs == 6
    found = {name: text(values[name].shape) for name in ("a", "same", "grown", "wide", "y")}
    assert found == {"a": "N, ?", "same": "N, 3", "grown": "N, ?", "wide": "N, 6", "y": "2*N, 3"}

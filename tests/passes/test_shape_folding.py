import numpy as np
import onnx
import pytest

from tests.rules.harness import Case, each, parse, typed, valid_feeds
from tests.support import assert_holds, fused, model, ops, shapes, xs

X = "float[N,M,4] x"
DIMS = """s = Shape(x)  n0 = Gather(s, 0)  m0 = Gather(s, 1)  k0 = Gather(s, -1)
    n = Unsqueeze(n0, [0])  m = Unsqueeze(m0, [0])  k = Unsqueeze(k0, [0])"""
FOLD = "fold_shapes"

CASES = [
    Case(FOLD, X, f"{DIMS}  y = Mul(k0, 2)", "y = Identity(8)"),
    Case(FOLD, X, f"{DIMS}  t = Concat<axis=0>(n, m, [-1,2])  y = Reshape(x, t)", "y = Reshape(x, [0,0,2,2])"),
    Case(FOLD, X, f"{DIMS}  t = Concat<axis=0>(n, m, [-1,2])  y = Reshape<allowzero=1>(x, t)", "y = Reshape(x, [0,0,2,2])"),
    Case(FOLD, X, f"{DIMS}  p = Mul(n, m)  t = Concat<axis=0>(p, k)  y = Reshape(x, t)", "y = Reshape(x, [-1,4])"),
    Case(FOLD, X, f"{DIMS}  t = Concat<axis=0>(n, [-1])  y = Reshape(x, t)", "y = Reshape(x, [0,-1])"),
    # [0, -1] would fail on an empty batch, which the original takes.
    Case(
        FOLD,
        X,
        f"{DIMS}  p = Mul(m, k)  t = Concat<axis=0>(n, p)  y = Reshape(x, t)",
        "n = Shape<start=0, end=1>(x)  m = Shape<start=1, end=2>(x)  p = Mul(m, [4])  t = Concat<axis=0>(n, p)  y = Reshape(x, t)",
    ),
    Case(FOLD, "float[N,1,4] x", f"{DIMS}  t = Concat<axis=0>(n, [3], k)  y = Expand(x, t)", "y = Expand(x, [1,3,1])"),
    Case(
        FOLD,
        X,
        "a = Exp(x)  s = Shape(a)  t = Transpose(a)  u = Shape(t)  m = Gather(s, 1)  again = Gather(u, 1)  y = Mul(m, again)",
        "s = Shape(x)  m = Gather(s, 1)  y = Mul(m, m)",
    ),
    Case(FOLD, "float[N] x, float[M] z", "a = Add(x, z)  y = Shape(a)"),
]  # fmt: skip


@each(CASES)
def test_shape_arithmetic(case):
    case.check()


def test_a_computed_zero_that_copies_a_dim_is_not_mistaken_for_the_size():
    original = typed(
        parse(X, "s = Shape(x)  f = Flatten<axis=2>(x)  r = Reshape(f, s)  y = Shape(r)")
    )
    assert_holds(original, xs((2, 3, 4), (0, 0, 4), (0, 3, 4)))


def test_sizes_are_shared_across_the_whole_model():
    layers = " ".join(
        f"s{i} = Shape(t{i})  f{i} = Flatten<axis=2>(t{i})  g{i} = Softmax<axis=0>(f{i})  t{i + 1} = Reshape<allowzero=1>(g{i}, s{i})"
        for i in range(5)
    )
    original = typed(parse("float[N,M,4] t0", f"{layers}  y = Neg(t5)"))
    assert ops(assert_holds(original, valid_feeds(original)))["Shape"] == 1


def test_the_result_carries_the_inferred_shapes():
    original = typed(parse(X, "f = Flatten<axis=2>(x)  i = NonZero(f)  n = Neg(i)  y = Abs(n)"))
    found = shapes(assert_holds(original).graph.value_info)
    assert found == {"f": ["N*M", 4], "i": [2, "dim_1"], "n": [2, "dim_1"]}


SQUEEZE_IF_ONE = """(float[N,2,T] x) => (float[?,?,?,?] y) {{ t = Shape<start = 2>(x)  single = Equal(t, one)
    s = If(single) <then_branch = a () => (r) {{ r = Squeeze(x, last) }}, else_branch = b () => (r) {{ r = Identity(x) }}>
    u = Unsqueeze(s, one)  {} }}"""


@pytest.mark.parametrize(
    ("rest", "ifs"), [("y = RNN<hidden_size = 2>(u, w, w)", 0), ("y = Reshape(u, flat)", 1)]
)
def test_a_branch_goes_only_if_nothing_could_follow_it(rest, ifs):
    constants = {"one": np.array([1]), "last": np.array([-1]), "flat": np.array([1, 1, 1, -1])}
    original = model(SQUEEZE_IF_ONE.format(rest), w=np.ones((1, 2, 2), np.float32), **constants)
    assert ops(assert_holds(original, xs((3, 2, 1), *[(3, 2, 5)] * ifs)))["If"] == ifs


@pytest.mark.parametrize("declared", ["", "ra"])
def test_the_shapes_do_not_lead_onnxruntime_into_its_slow_skip_layer_norm(declared):
    body = """s = Shape(x)  f = Flatten<axis=2>(x)  g = Softmax<axis=0>(f)  r = Reshape<allowzero=1>(g, s)
        a = Neg(x)  t = Add(r, a)  y = LayerNormalization(t, W4, W4a)"""
    original = typed(parse(X, body))
    for name in declared:  # with a dtype only, as quantizers leave them
        original.graph.value_info.append(onnx.helper.make_tensor_value_info(name, 1, None))
    assert "SkipLayerNormalization" not in ops(fused(assert_holds(original)))

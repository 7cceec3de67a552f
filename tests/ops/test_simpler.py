"""The forms of standard ops against onnxruntime's kernels, on corner values and corner shapes."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxopt import TargetError
from tests.support import INF, NAN, assert_same, f32, i64, model, ops, optimized, rand, session

CORNERS = [NAN, INF, -INF, 0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, 3, -3, 1e-3, -1e-5, 0.06, 0.07]
CORNERS += [2.5, -2.5, 4.5, -4.5, 11, -11, 30, -30, 95, -95, 6e4, -6e4, 1e30, -1e30]
CHOICES = "Relu,Clip,Max,Min,Where"
CURVES = "Erf,Tanh,Sigmoid,Softplus,HardSigmoid,Elu,Pow"

# call: the first opset that has it
ACTIVATIONS = {
    "Relu(x)": 7,
    "LeakyRelu(x)": 7,
    "LeakyRelu<alpha=-2.0>(x)": 7,
    "LeakyRelu<alpha=0.0>(x)": 7,
    "Elu<alpha=0.7>(x)": 7,
    "Selu(x)": 7,
    "Celu<alpha=2.0>(x)": 12,
    "Sigmoid(x)": 7,
    "Tanh(x)": 7,
    "Softplus(x)": 7,
    "Softsign(x)": 7,
    "HardSigmoid<alpha=0.3>(x)": 7,
    "HardSwish(x)": 14,
    "Erf(x)": 9,
    "Gelu(x)": 20,
    'Gelu<approximate="tanh">(x)': 20,
    "Mish(x)": 18,
    "Swish<alpha=1.5>(x)": 24,
    "ThresholdedRelu(x)": 10,
    "Shrink<bias=0.2>(x)": 9,
    "Clip<min=-1.0>(x)": 7,
    "Clip<min=0.0, max=6.0>(x)": 7,
}


def written(inputs, body, opset, also="", outputs="y", **weights):
    """Return a model, and its result without the op of the last node and those in `also`."""
    original = model(f"({inputs}) => ({outputs}) {{ {body} }}", opset, **weights)
    avoided = {original.graph.node[-1].op_type, *filter(None, also.split(","))}
    result = optimized(original, avoid_ops=sorted(avoided))
    assert not avoided & set(ops(result))
    onnx.shape_inference.infer_shapes(result, check_type=True, strict_mode=True)
    return original, result


def assert_agree(pair, feeds, rtol=2e-5, atol=1e-6, signs=False):
    before, after = map(session, pair)
    for feed in feeds:
        for wanted, found in zip(before.run(None, feed), after.run(None, feed), strict=True):
            if wanted.dtype.kind != "f":
                np.testing.assert_array_equal(found, wanted, strict=True)
                continue
            slack = 2e-3 * (wanted.itemsize == 2 and rtol > 0)
            np.testing.assert_allclose(found, wanted, rtol + slack, atol + slack, strict=True)
            zero = (wanted == 0) & signs
            np.testing.assert_array_equal(np.signbit(found[zero]), np.signbit(wanted[zero]))


def dtype_of(kind):
    return helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))


def corners(kind="float"):
    with np.errstate(over="ignore"):
        return np.array(CORNERS).astype(dtype_of(kind))


def filled(kind, *shape, seed=0):
    """Random values, among which floats have all the corners."""
    numbers = np.random.default_rng(seed).integers(-9, 9, shape)
    if kind in ("bool", "string"):
        return np.asarray(numbers > 0 if kind == "bool" else numbers.astype(str), dtype_of(kind))
    return np.asarray(corners(kind)[numbers % 7] if "float" in kind else numbers, dtype_of(kind))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("call", ACTIVATIONS)
@pytest.mark.parametrize(
    ("kind", "also"),
    [("float", ""), ("float", f"{CHOICES},{CURVES}"), ("float16", "Where,Clip,Relu,Sigmoid")],
)
def test_activations(call, kind, also):
    kind = "float" if call.startswith("Celu") else kind
    opset = ACTIVATIONS[call] if "Min" not in also else max(ACTIVATIONS[call], 9)
    pair = written(f"{kind}[N] x", f"y = {call}", opset, also)
    ramp = np.linspace(-7, 7, 999).astype(dtype_of(kind))
    assert_agree(pair, [{"x": x} for x in (corners(kind), ramp, ramp[:0])], atol=2e-6)


@pytest.mark.parametrize("also", ["", "Where", "Where,Max"])
@pytest.mark.parametrize("opset", [7, 16])
@pytest.mark.parametrize("slopes", [[0.1, 1], [-2, 0], [INF, NAN], None])
def test_prelu_is_exact(slopes, opset, also):
    size, weights = len(CORNERS), {} if slopes is None else {"s": f32(slopes)}
    inputs = f"float[{size},2] x" + ", float[2] s" * (slopes is None)
    feed = {"x": np.stack([corners()] * 2, 1)} | ({} if slopes else {"s": f32([-INF, 0.5])})
    assert_agree(written(inputs, "y = PRelu(x, s)", opset, also, **weights), [feed], 0, 0, True)


@pytest.mark.parametrize("kind", ["float", "double", "int32", "int64"])
@pytest.mark.parametrize("bounds", ["a, b", '"", b', "two", "two, b"])
def test_clip(kind, bounds):
    two = np.array(2, dtype_of(kind))
    pair = written(f"{kind}[N] x, {kind} a, {kind} b", f"y = Clip(x, {bounds})", 13, two=two)
    x = filled(kind, 30) if "int" in kind else corners(kind)
    feeds = [{"x": x, "a": np.array(a, x.dtype), "b": np.array(1, x.dtype)} for a in (-3, 4)]
    assert_agree(pair, feeds, 0, 0)


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -2, 0.5, -0.5, 1.5, 0.3, -2.7, 65, INF])
@pytest.mark.parametrize(("kind", "opset"), [("float", 7), ("float16", 15), ("double", 12)])
def test_a_constant_exponent(exponent, kind, opset):
    e, x = np.array([[exponent]], dtype_of(kind)), corners(kind)
    pair = written(f"{kind}[{x.size}] x", "y = Pow(x, e)", opset, e=e)
    assert_agree(pair, [{"x": x}], atol=1e-37, signs=True)


@pytest.mark.parametrize(("opset", "also"), [(9, ""), (15, ""), (15, "Where")])
def test_any_power(opset, also):
    pair = written("float[N,1] x, float[M] e", "y = Pow(x, e)", opset, also)
    feeds = [{"x": corners()[:, None], "e": e} for e in (corners(), f32([]))]
    assert_agree(pair, feeds, atol=1e-37, signs=True)


def test_powers_of_other_kinds():
    assert_agree(
        written("float[N] x", "y = Pow(b, x)", 7, b=f32(10)), [{"x": corners()}], atol=1e-37
    )
    feed = {"x": corners()[:, None], "e": i64([0, 1, -3, 4, 2**24 + 1])}
    assert_agree(written("float[N,1] x, int64[M] e", "y = Pow(x, e)", 15), [feed], atol=1e-37)
    assert_agree(written("int64[N] x", "y = Pow(x, e)", 15, e=f32(5)), [{"x": filled("int64", 9)}])


@pytest.mark.parametrize("kind", ["float", "float16", "int64", "uint8", "string"])
@pytest.mark.parametrize("opset", [9, 16])
def test_where_is_exact(kind, opset):
    pair = written(f"bool[A,1,C] c, {kind}[B,C] a, {kind}[D,1,1] b", "y = Where(c, a, b)", opset)
    sizes = [(4, 5, 6, 4), (1, 5, 6, 3), (3, 0, 2, 1), (2, 3, 0, 2), (0, 1, 1, 0), (1, 1, 1, 1)]
    feeds = [
        {"c": filled("bool", a, 1, c), "a": filled(kind, b, c, seed=1), "b": filled(kind, d, 1, 1)}
        for a, b, c, d in sizes
    ]
    for feed in feeds:  # onnxruntime's kernel drops the sign of a zero
        assert_same([np.where(*feed.values())], session(pair[1]).run(None, feed), exact=True)


@pytest.mark.parametrize("branches", ["x, low", "low, x", "low, zero"])
def test_where_with_scalars(branches):
    weights = {"low": f32(-INF), "zero": f32(-0.0)}
    pair = written("bool[N] c, float[N] x", f"y = Where(c, {branches})", 13, **weights)
    assert_agree(pair, [{"c": filled("bool", len(CORNERS)), "x": corners()}], 0, 0, signs=True)


@pytest.mark.parametrize(
    ("kind", "also"),
    [("float", ""), ("string", ""), ("float", "Tile"), ("bool", "Tile"), ("int64", "Tile")],
)
def test_expand(kind, also):
    pair = written(f"{kind}[A,B] x, int64[3] s", "y = Expand(x, s)", 9, also)
    cases = [((3, 1), [2, 1, 4]), ((1, 1), [1, 0, 2]), ((0, 3), [2, 1, 1]), ((2, 3), [1, 2, 3])]
    assert_agree(pair, [{"x": filled(kind, *x), "s": i64(s)} for x, s in cases], 0, 0, signs=True)
    for shape, target in (("[N,1]", [4]), ("", [2, 3]), ("[3,1]", [1, 1, 1])):
        pair = written(f"{kind}{shape} x", "y = Expand(x, s)", 8, also, s=i64(target))
        assert_agree(pair, [{"x": filled(kind, *[3, 1] * bool(shape))}], 0, 0, signs=True)


@pytest.mark.parametrize("also", ["", "Slice"])
@pytest.mark.parametrize(
    ("call", "opset", "size", "sizes"),
    [
        ("<axis=-1, split=[1,0,5]>(x)", 7, 6, [6]),
        ("<axis=1>(x)", 7, 6, [6]),
        ("<axis=1>(x)", 9, "M", [0, 3, 9]),
        ("<axis=-1>(x)", 13, "M", [0, 3, 9]),
        ("<axis=1, num_outputs=3>(x)", 18, "M", [3, 5, 8]),
        ("<axis=1>(x, s)", 13, "M", [6]),
    ],
)
def test_split(call, opset, size, sizes, also):
    pair = written(
        f"float[N,{size}] x, int64[3] s", f"a, b, c = Split{call}", opset, also, "a, b, c"
    )
    feeds = [{"x": filled("float", n, m), "s": i64([4, 0, 2])} for n in (0, 2) for m in sizes]
    assert_agree(pair, feeds, 0, 0, signs=True)


@pytest.mark.parametrize(("kind", "opset"), [("float", 7), ("float16", 13), ("double", 11)])
@pytest.mark.parametrize("factors", ["alpha=1.0", "alpha=0.5, beta=-2.0", "beta=0.0"])
@pytest.mark.parametrize("flips", [0, 1])
def test_gemm(kind, opset, factors, flips):
    inputs = f"{kind}[A,B] a, {kind}[C,D] b, {kind}[E] c"
    pair = written(inputs, f"y = Gemm<{factors}, transA={flips}, transB={flips}>(a, b, c)", opset)
    feeds = []
    for m, k, n in ((2, 3, 5), (0, 3, 1), (1, 1, 1), (2, 3, 0)):
        a, b = (x.T if flips else x for x in (rand(m, k), rand(k, n)))
        feeds.append({"a": a.astype(dtype_of(kind)), "b": b.astype(dtype_of(kind))})
        feeds[-1]["c"] = corners(kind)[:n]
    assert_agree(pair, feeds)


@pytest.mark.parametrize(
    "equation",
    [
        "ij,jk",
        "bhqd,bhkd->bhqk",
        "bsd,dhk->bshk",
        "bshk,hkd->bsd",
        "i,i",
        "i,j->ji",
        "ij,j->i",
        "ij->ji",
        "ij->",
        "ij->ij",
        "ii->i",
        "iji->j",
        "...ij,...jk->...ik",
        "...i,ij",
        "ab,bc,cd->da",
        "ij,ij->ij",
        "abc,cd->a",
        "bij,bij->b",
    ],
)
@pytest.mark.parametrize("kind", ["float", "int64"])
def test_einsum(equation, kind):
    terms = equation.partition("->")[0].replace("...", "xy", 1).replace("...", "y").split(",")
    inputs = ", ".join(f"{kind}[{','.join(term)}] x{k}" for k, term in enumerate(terms))
    names = ", ".join(f"x{k}" for k in range(len(terms)))
    result = session(written(inputs, f'y = Einsum<equation="{equation}">({names})', 12)[1])
    labels = sorted(set("".join(terms)))
    plain = {label: 2 + k for k, label in enumerate(labels)}
    feeds = [
        {
            f"x{k}": (3 * rand(*map(sizes.get, term), seed=k)).astype(dtype_of(kind))
            for k, term in enumerate(terms)
        }
        for sizes in (plain, *(plain | {label: n} for label in labels for n in (0, 1)))
    ]
    for feed in feeds:  # onnxruntime's kernel crashes on some empty operands
        (found,) = result.run(None, feed)
        wanted = np.einsum(equation, *feed.values())
        np.testing.assert_allclose(found, wanted, 1e-5, 1e-3, strict=True)


def test_einsum_broadcasts_what_it_sums_over():
    pair = written("float[A,B] a, float[C,D] b", 'y = Einsum<equation="ij,jk->ik">(a, b)', 12)
    sizes = itertools.product((1, 3), repeat=2)
    assert_agree(pair, [{"a": rand(2, j), "b": rand(k, 4)} for j, k in sizes])


@pytest.mark.parametrize(("kind", "also"), [("float", ""), ("float16", "Pow,ReduceMean,Unsqueeze")])
@pytest.mark.parametrize(
    ("call", "opset"),
    [
        ("BatchNormalization(x, s, b, b, v)", 7),
        ("BatchNormalization<epsilon=0.1>(x, s, b, b, v)", 15),
        ("InstanceNormalization(x, s, b)", 7),
        ("LayerNormalization(x, s, b)", 17),
        ("LayerNormalization<axis=1>(x, s)", 18),
        ("RMSNormalization<axis=-2>(x, s)", 23),
        ("GroupNormalization<num_groups=2>(x, s, b)", 21),
        ("LpNormalization(x)", 7),
        ("LpNormalization<p=1, axis=1>(x)", 22),
        ("MeanVarianceNormalization(x)", 9),
        ("LRN<size=3, alpha=0.1>(x)", 7),
        ("LRN<size=5, beta=0.5>(x)", 13),
        ("Softmax(x)", 7),
        ("Softmax<axis=-2>(x)", 11),
        ("Softmax<axis=1>(x)", 13),
        ("LogSoftmax<axis=2>(x)", 7),
        ("LogSoftmax(x)", 13),
        ("Hardmax(x)", 9),
        ("Hardmax<axis=1>(x)", 13),
    ],
)
def test_normalizations(call, opset, kind, also):
    kind = "float" if call.startswith("Mean") else kind
    dtype = dtype_of(kind)
    weights = {"s": rand(4), "b": rand(4, seed=1), "v": rand(4, seed=2) ** 2}
    weights = {name: value.astype(dtype) for name, value in weights.items()}
    pair = written(f"{kind}[N,4,H,4] x", f"y = {call}", opset, also, **weights)
    xs = [rand(2, 4, 3, 4), 300 * rand(1, 4, 2, 4)]
    xs += [rand(0, 4, 2, 4)] * (not call.startswith("Group"))  # which onnxruntime refuses
    xs += [0 * rand(1, 4, 1, 4)] * (not call.startswith("Mean"))  # whose kernel has no epsilon
    if not call.startswith(("LRN", "Hardmax")):  # whose kernels let these spread, or skip them
        xs += [rand(3, 4, 2, 4) for _ in range(3)]
        for x, corner in zip(xs[-3:], (NAN, INF, -INF), strict=True):
            x[1, 2, 1, 1] = corner
    assert_agree(pair, [{"x": x.astype(dtype)} for x in xs], atol=2e-5)
    assert not any(t.data_type == onnx.TensorProto.DOUBLE for t in pair[1].graph.initializer)


@pytest.mark.parametrize(
    ("inputs", "call", "opset", "also", "reason"),
    [
        ("float[2,3] x", "Softmax(x)", 13, "Exp", "needs Exp, which the target lacks too"),
        ("float[2,3] x", "Sigmoid(x)", 13, "Exp,Tanh", "needs Exp or Tanh"),
        ("double[2] x", "Gelu(x)", 20, "Erf", "as precise as float64"),
        ("int32[2] x", "Pow(x, x)", 15, "", "has no form for integers"),
        ("float[] x, bool[2] c", "Where(c, x, x)", 16, "Identity", "needs the rank of 'x'"),
        ("float[N] x", "Split(x)", 7, "", "needs --opset 9"),
    ],
)
def test_a_refusal_names_the_node_and_the_reason(inputs, call, opset, also, reason):
    results = "y, z" if call.startswith("Split") else "y"
    with pytest.raises(TargetError, match=f"node 'y' .*{reason}"):
        written(inputs, f"{results} = {call}", opset, also, results)


BLOCK = """n = LayerNormalization(x, w)  g = Gelu(n)  p = Gemm<transB=1>(g, m, w)  h = HardSwish(p)
    a, b = Split<axis=1, num_outputs=2>(h)  c = Less(a, b)  k = Where(c, a, low)  q = Pow(b, two)
    e = Einsum<equation="ij,kj->ik">(q, a)  t = Tanh(e)  f = Mish(k)  u = MatMul(t, f)  y = Softmax(u)"""
USUAL = "LayerNormalization,Gelu,Gemm,HardSwish,Split,Where,Pow,Einsum,Mish,Tanh"


@pytest.mark.sampled(6)
@pytest.mark.parametrize("also", ["", "Erf,HardSigmoid,Sigmoid,Clip,Relu,Min,Expand,ReduceMean"])
@pytest.mark.parametrize("opset", [None, 7, 11])
def test_many_ops_at_once_and_at_a_lower_opset(opset, also):
    weights = {"w": rand(4), "m": rand(4, 4), "low": f32(-9), "two": f32(2)}
    original = model(f"(float[3,4] x) => (float[3,2] y) {{ {BLOCK} }}", 20, **weights)
    avoided = f"Softmax,{USUAL},{also}".rstrip(",")
    result = optimized(original, avoid_ops=avoided, opset=opset)
    assert not set(avoided.split(",")) & set(ops(result))
    assert result.opset_import[0].version == (opset or 20)
    onnx.checker.check_model(result, full_check=True)
    assert_agree((original, result), [{"x": rand(3, 4)}])


@pytest.mark.parametrize(("op", "also"), [("Tanh", ""), ("Erf", ""), ("Erf", "Tanh,Sigmoid")])
def test_odd_curves_keep_small_numbers_and_the_sign_of_zero(op, also):
    x = f32([0.0, -0.0, *np.geomspace(1e-30, 10, 500), *-np.geomspace(1e-3, 10, 500)])
    assert_agree(written("float[N] x", f"y = {op}(x)", 13, also), [{"x": x}], 1e-5, 0, signs=True)


@pytest.mark.parametrize("op", ["Softmax", "LogSoftmax", "Hardmax", "LpNormalization"])
@pytest.mark.parametrize("opset", [11, 13])
def test_rows_that_are_empty_masked_or_tied(op, opset):
    rows = [rand(2, 0), rand(2, 1), f32([[-INF] * 3, [3e38, -3e38, 1], [1, 2, 2]])]
    assert_agree(written("float[N,M] x", f"y = {op}(x)", opset), [{"x": x} for x in rows])


def test_a_batch_normalization_for_each_position():
    weights = {"s": rand(2, 3), "v": rand(2, 3, seed=1) ** 2}
    pair = written(
        "float[N,2,3] x", "y = BatchNormalization<spatial=0>(x, s, v, s, v)", 7, **weights
    )
    assert_agree(pair, [{"x": rand(4, 2, 3)}], atol=1e-5)


def test_a_group_normalization_with_a_scale_for_each_group():
    call = "y = GroupNormalization<num_groups=2>(x, s, b)"
    pair = written("float[N,6,W] x", call, 18, s=f32([2, -3]), b=f32([1, 5]))
    x = rand(2, 2, 15)
    normal = (x - x.mean(2, keepdims=True)) / np.sqrt(x.var(2, keepdims=True) + f32(1e-5))
    wanted = (normal * f32([[2], [-3]]) + f32([[1], [5]])).reshape(2, 6, 5)
    assert_same([wanted], session(pair[1]).run(None, {"x": x.reshape(2, 6, 5)}))

"""--avoid-ops and --require-static."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import InputError, TargetError
from tests.jagged import bag_cases, cases
from tests.rules.harness import parse, typed
from tests.support import (
    INF,
    assert_holds,
    assert_same,
    cli,
    f32,
    feeds_for,
    i64,
    model,
    ops,
    optimized,
    rand,
    session,
)

X = "float[N,4] x"


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("m = MatMul(x, W4x3)  y = Add(m, W3)", "Gemm"),
        ("s = HardSigmoid<alpha=0.16666667, beta=0.5>(x)  y = Mul(x, s)", "HardSwish"),
        ("a = Slice(x, [0], [1], [1])  b = Slice(x, [1], [4], [1])  y = Mul(a, b)", "Split"),
    ],
)
def test_no_rule_brings_in_an_avoided_op(body, op):
    original = typed(parse(X, body))
    assert op in ops(optimized(original))
    assert op not in ops(assert_holds(original, options={"avoid_ops": op}))


@pytest.mark.parametrize(
    ("body", "avoided", "opset"),
    [
        ("y = HardSwish(x)", "HardSwish", 14),
        ("y = HardSwish(x)", "HardSwish,HardSigmoid", 14),
        ("y = HardSigmoid<alpha=0.3>(x)", "HardSigmoid", 11),
        ("y = LeakyRelu(x)", "LeakyRelu", 13),
        ("y = LayerNormalization<epsilon=0.01>(x, W4, W4a)", "LayerNormalization", 17),
        ("y = LayerNormalization(x, W4)", "LayerNormalization", 18),
        ('y = Gelu<approximate="tanh">(x)', "Gelu", 20),
        ("y = Softmax(x)", "Softmax", 13),
        ("y = Shrink(x)", "Shrink", 9),
        ("y = Mish(x)", "Mish", 22),
        ("y = RMSNormalization(x, W4)", "RMSNormalization", 23),
    ],
)
def test_an_op_becomes_its_definition(body, avoided, opset):
    result = assert_holds(typed(parse(X, body, opset)), options={"avoid_ops": avoided})
    assert not set(avoided.split(",")) & set(ops(result))


def test_in_subgraphs_and_functions_too():
    original = model(
        """g (float[N] x, bool c) => (float[N] y) { f = local.F<slope=0.3>(x)
            y = If(c) <then_branch = t () => (float[N] a) { a = LeakyRelu(f) }, else_branch = e () => (float[N] b) { b = Neg(f) }> }
        <domain: "local", opset_import: ["": 18]> F <slope> (i) => (o) { o = LeakyRelu<alpha: float = @slope>(i) }""",
        domains={"local": 1},
    )
    result = assert_holds(original, options={"avoid_ops": ["LeakyRelu"]})
    assert ("LeakyRelu" in ops(result), list(result.functions)) == (False, [])


def test_an_avoided_op_may_still_be_optimized_away():
    original = typed(parse(X, "t = Transpose(x)  u = Transpose(t)  y = Neg(u)"))
    assert ops(optimized(original, avoid_ops="Transpose")) == {"Neg": 1}


def test_what_cannot_be_met_is_listed_and_nothing_is_written(tmp_path):
    onnx.save(
        typed(parse(X, "[a] t = Atan(x)  [b] u = Atan(t)  y = NonZero(u)")), tmp_path / "in.onnx"
    )
    flags = ["--avoid-ops", "Atan", "--require-static", "--dim", "N=2"]
    done = cli(tmp_path, "optimize", "in.onnx", "out.onnx", *flags)
    assert (done.returncode, [path.name for path in tmp_path.iterdir()]) == (1, ["in.onnx"])
    assert "Atan node 'a', Atan node 'b'" in done.stderr
    assert "NonZero node 'y', which makes 'y' [2, ?]" in done.stderr


def test_a_mistyped_op():
    with pytest.raises(InputError, match="did you mean 'HardSwish'"):
        optimized(typed(parse(X, "y = Neg(x)")), avoid_ops="hardswish")


def test_only_the_places_where_a_shape_stops_being_fixed_are_listed():
    original = typed(
        parse("float[N,4] x, float[3] z", "a = Neg(x)  y = Abs(a)  n = NonZero(z)  y2 = Neg(n)")
    )
    with pytest.raises(TargetError, match="--input-shape or --dim") as raised:
        optimized(original, require_static=True)
    assert raised.value.offenders == [
        "input 'x' [N, 4]",
        "NonZero node 'n', which makes 'n' [1, ?]",
    ]


LOOP = """(float[2] x, int64 n) => (float[?,2] y) { three = Constant<value_int = 3>()
    y = Loop(TRIPS, "") <body = b (int64 i, bool c) => (bool d, float[2] row) { d = Identity(c)  f = Cast<to=1>(i)  row = Mul(x, f) }> }"""


def test_a_loop_is_static_if_its_trips_are():
    result = assert_holds(model(LOOP.replace("TRIPS", "three")), options={"require_static": True})
    assert [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim] == [3, 2]
    early = LOOP.replace("TRIPS", "three").replace("Identity(c)", "Less(i, n)")
    for text in (LOOP.replace("TRIPS", "n"), early):
        with pytest.raises(TargetError, match="Loop node 'y'"):
            optimized(model(text), require_static=True)


@pytest.mark.parametrize(
    ("body", "offset"),
    [("y = Softplus(x)", 100), ("y = LayerNormalization<axis=0>(x, W4)", 300)],
)
def test_a_definition_holds_for_large_numbers(body, offset):
    original, x = typed(parse(X, body)), rand(3, 4) + offset
    result = optimized(original, avoid_ops=f"ai.onnx::{original.graph.node[0].op_type}")
    assert original.graph.node[0].op_type not in ops(result)
    np.testing.assert_allclose(
        *(session(m).run(None, {"x": x})[0] for m in (result, original)), atol=1e-3
    )


def log_sum_exp(x, axis=None, keepdims=True):
    if axis is None:
        return np.logaddexp.reduce(x.ravel()).reshape([1] * x.ndim * keepdims)
    return np.logaddexp.reduce(x, axis, keepdims=keepdims)


@pytest.mark.parametrize("kind", ["float16", "float", "double"])
@pytest.mark.parametrize(
    ("call", "opset", "expected"),
    [
        ("(x)", 18, log_sum_exp),
        ("<keepdims=0>(x)", 18, lambda x: log_sum_exp(x, None, False)),
        ("<axes=[1]>(x)", 11, lambda x: log_sum_exp(x, 1)),
        ("<axes=[1], keepdims=0>(x)", 13, lambda x: log_sum_exp(x, 1, False)),
        ("<keepdims=0>(x, last)", 21, lambda x: log_sum_exp(x, 1, False)),
        ("<keepdims=0>(x, fed)", 21, lambda x: log_sum_exp(x, 0, False)),
        ("<noop_with_empty_axes=1>(x)", 21, lambda x: x),
    ],
)
def test_log_sum_exp_neither_overflows_nor_vanishes(kind, call, opset, expected):
    text = f"({kind}[N,2] x, int64[1] fed) => (y) {{ y = ReduceLogSumExp{call} }}"
    result = optimized(model(text, opset, last=i64([-1])), avoid_ops="ReduceLogSumExp")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(getattr(onnx.TensorProto, kind.upper()))
    for rows in ([[800, 801]], [[-1e4, -1e4], [-INF, -INF]], [[INF, 900], [-INF, 2]]):
        x = np.array(rows, dtype)
        (y,) = session(result).run(None, {"x": x, "fed": i64([0])})
        assert_same(np.asarray(expected(x.astype(float)), dtype), y)


@pytest.mark.parametrize(("kind", "dtype"), [("float16", "f2"), ("float", "f4")])
def test_mean_variance_normalization_beside_a_large_mean(kind, dtype):
    text = f"({kind}[N,4] x) => (y) {{ y = MeanVarianceNormalization<axes=[1]>(x) }}"
    result = optimized(model(text, 17), avoid_ops="MeanVarianceNormalization")
    (y,) = session(result).run(None, {"x": np.array([[3998, 4002, 3998, 4002], [7] * 4], dtype)})
    assert_same(np.array([[-1, 1, -1, 1], [0] * 4], dtype), y)


@pytest.mark.parametrize("results", ["y, mean, scale", 'y, "", scale'])
def test_the_statistics_of_a_layer_normalization_beside_a_large_mean(results):
    names = results.replace('"", ', "")
    text = f"(float[N,2] x) => ({names}) {{ {results} = LayerNormalization<epsilon=0.0>(x, w) }}"
    result = optimized(model(text, w=f32([1, 3])), avoid_ops="LayerNormalization")
    wanted = {"y": [[-1, 3]], "mean": [[10_000]], "scale": [[2]]}
    found = session(result).run(None, {"x": f32([[9999.5, 10_000.5]])})
    assert_same([f32(wanted[name]) for name in names.split(", ")], found)


@pytest.mark.sampled(5)
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("form", [*cases.FORMS, "sum", "max"])
def test_one_of_our_ops_becomes_its_body(form, opset):
    if form in cases.FORMS:
        original = cases.build(feed := cases.small_case(form), opset)
    else:
        feed = {"table": rand(5, 3), "indices": i64([4, 0, 2]), "offsets": i64([0, 2, 2, 3])}
        original = bag_cases.build(feed, opset, mode=form)
    avoided = original.graph.node[0].op_type
    result = onnxopt.optimize(original, avoid_ops=avoided, feed=feed, require_verified=True).model
    assert ([entry.domain for entry in result.opset_import], list(result.functions)) == ([""], [])
    onnx.checker.check_model(result, full_check=True)
    assert_same(*(session(m).run(None, feed) for m in (original, result)))


def test_inference_goes_on_from_what_the_file_says_of_a_foreign_op():
    original = typed(parse("float[2,4] x", "g = com.microsoft.Trilu(x)  n = Neg(g)  y = Tanh(n)"))
    with pytest.raises(TargetError, match="Trilu node"):
        optimized(original, require_static=True)
    original.graph.value_info.append(onnx.helper.make_tensor_value_info("g", 1, [2, 4]))
    assert ops(optimized(original, require_static=True))["Trilu"] == 1


@pytest.mark.parametrize("signal", ["2,40", "2,40,1"])
@pytest.mark.parametrize(
    ("call", "bins"),
    [("(x, step, w)", 5), ("<onesided=0>(x, step, w)", 8), ('<onesided=1>(x, step, "", n)', 4)],
)
def test_a_fourier_transform_of_a_fixed_signal_is_static(signal, call, bins):
    text = f"(float[{signal}] x) => (float[?,?,?,?] y) {{ s = STFT{call}  y = Neg(s) }}"
    original = model(text, step=i64(5), n=i64(6), w=rand(8))
    result = optimized(original, require_static=True)
    (y,) = session(original).run(None, next(feeds_for(original)))
    sizes = [dim.dim_value for dim in result.graph.output[0].type.tensor_type.shape.dim]
    assert sizes == list(y.shape) == [2, 7, bins, 2]
    # The checker refuses a signal of rank 2, and the oldest has the wrong default for `onesided`.
    if signal.endswith(",1") and "onesided" in call:
        onnx.checker.check_model(result, full_check=True)

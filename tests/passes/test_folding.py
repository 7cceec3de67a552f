import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper

from onnxopt.passes import folding
from tests.support import (
    I64_MIN,
    NAN,
    both_ways,
    f32,
    i64,
    model,
    only,
    ops,
    optimized,
    rand,
    weights,
)

FOLD = "fold_constants"
OPERANDS = {
    "ints": i64([[-7, 7, 2**60 + 7], [0, -1, 5]]),
    "divisors": i64([2, -2, -1]),
    "floats": f32([[NAN, -0.0, 4], [np.inf, 1e-42, -3]]),
    "flags": np.array([True, False, True]),
    "words": np.array(["é", "b"], object),
    "zero": i64([0]),
    "last": i64([-1]),
    "wide": i64([2, 2, 3]),
    "copying": i64([0, -1, 1]),
}


@pytest.mark.parametrize(
    ("kind", "call"),
    [
        *(("int64[2,3]", f"{op}(ints, divisors)") for op in ("Add", "Sub", "Mul", "Div", "Mod")),
        *(("float[2,3]", f"{op}(floats, floats)") for op in ("Add", "Sub", "Mul", "Div", "Pow")),
        *(("float[2,3]", f"{op}(floats)") for op in ("Neg", "Abs", "Sqrt", "Exp")),
        *(("bool[2,3]", f"{op}(floats, floats)") for op in ("Equal", "Less", "GreaterOrEqual")),
        ("int64[2,3]", "Mod<fmod = 1>(ints, wide)"),
        ("float[2,3]", "Cast<to = 1>(ints)"),
        ("int32[2,3]", "Cast<to = 6>(ints)"),
        ("bool[2,3]", "Cast<to = 9>(floats)"),
        ("float[2,3]", "Where(flags, floats, floats)"),
        ("int64[2,3]", "Where(flags, ints, divisors)"),
        ("int64[2,1]", "Gather<axis = 1>(ints, last)"),
        ("int64[2,6]", "Concat<axis = -1>(ints, ints)"),
        ("string[4]", "Concat<axis = 0>(words, words)"),
        ("int64[2,2,3]", "Expand(ints, wide)"),
        ("float[2,2,3]", "ConstantOfShape(wide)"),
        ("float[0]", "ConstantOfShape(zero)"),
        ("int64[3,2]", "Transpose(ints)"),
        ("int64[2,3,1]", "Reshape(ints, copying)"),
        ("int64[2,3,1]", "Unsqueeze(ints, last)"),
        ("int64", "Squeeze(last)"),
        ("int64[2,3]", "Flatten<axis = -1>(ints)"),
        ("int64[1]", "Shape<start = -1>(ints)"),
        ("int64", "Size(ints)"),
        ("int64[2,5]", "NonZero(ints)"),
    ],
)
def test_a_fold_gives_what_onnxruntime_computes(kind, call):
    assert not ops(only(model(f"() => ({kind} y) {{ y = {call} }}", **OPERANDS), FOLD))


def test_dtypes_that_numpy_lacks_fold():
    original = model("() => (bfloat16[600] y) { y = Cast<to = 16>(w) }", w=rand(600))
    assert (
        weights(optimized(original))["y"].tobytes()
        == rand(600).astype(ml_dtypes.bfloat16).tobytes()
    )


def test_a_weight_that_is_sliced_and_joined_folds_as_a_whole():
    original = model(
        """(float[N,64] x) => (float[N,64] y) {
        a, b = Split<num_outputs = 2>(w)  c = Neg(a)  v = Concat<axis = 0>(b, c)  y = MatMul(x, v) }""",
        w=rand(64, 64),
    )
    result = only(original, FOLD, max_growth=0)
    assert (ops(result), list(weights(result))) == ({"MatMul": 1}, ["v"])


def test_a_generator_folds_when_only_its_summary_is_kept():
    original = model(
        "() => (float y) { ones = ConstantOfShape<value = float[1] {1}>(size)  y = ReduceSum<keepdims = 0>(ones) }",
        size=i64([300, 300]),
    )
    assert weights(only(original, FOLD)) == {"y": 90000}


def generators(count, size):
    body = " ".join(
        f"k{i} = ConstantOfShape<value = float[1] {{{i}}}>(size)  t{i + 1} = Max(t{i}, k{i})"
        for i in range(count)
    )
    return model(f"(float[1] t0) => (float[{size}] t{count}) {{ {body} }}", size=i64([size]))


@pytest.mark.parametrize(("budget", "left"), [(None, 5), (0, 5), ("100kB", 3), ("1MiB", 0)])
def test_the_growth_budget_is_for_the_whole_model(budget, left):
    result = optimized(generators(5, 10_000), only=FOLD, max_growth=budget)
    assert ops(result)["ConstantOfShape"] == left


def test_many_small_folds_do_not_add_up_to_a_large_file():
    original = generators(200, 900)
    assert optimized(original, only=FOLD).ByteSize() < original.ByteSize() + 40_000


def test_a_result_too_large_for_memory_is_never_computed():
    original = model(
        "() => (float y) { ones = ConstantOfShape(size)  y = ReduceSum<keepdims = 0>(ones) }",
        size=i64([10**6, 10**6]),
    )
    assert ops(optimized(original, only=FOLD)) == {"ConstantOfShape": 1, "ReduceSum": 1}


def test_views_of_a_weight_fold_whatever_its_size(monkeypatch):
    monkeypatch.setattr(folding, "_MEMORY_PER_NODE", 0)
    original = model(
        "(float[N,50] x) => (float[N,40] y) { t = Transpose(w)  r = Reshape(t, to)  y = MatMul(x, r) }",
        w=rand(100, 20),
        to=i64([50, 40]),
    )
    assert ops(only(original, FOLD)) == {"MatMul": 1}


def test_results_pass_from_batch_to_batch(monkeypatch):
    monkeypatch.setattr(folding, "_NODES_PER_BATCH", 3)
    chain = " ".join(f"w{i + 1} = Sin(w{i})" for i in range(10))
    assert not ops(only(model(f"() => (float[600] w10) {{ {chain} }}", w0=rand(600)), FOLD))


@pytest.mark.parametrize("size", [1, 200])
@pytest.mark.parametrize(
    "call", ["Div(lowest, zeros)", "Mod(lowest, zeros)", "Gather(lowest, far)"]
)
def test_a_node_that_fails_in_a_branch_never_taken_stays(call, size):
    original = model(
        f"""(bool c) => (int64[{size}] y) {{ y = If(c) <
        then_branch = t () => (int64[{size}] r) {{ r = Max(zeros, lowest) }},
        else_branch = e () => (int64[{size}] r) {{ r = {call} }}> }}""",
        lowest=np.full(size, I64_MIN),
        zeros=np.zeros(size, np.int64),
        far=np.full(size, 9999),
    )
    assert ops(optimized(original, only=FOLD)) == {"If": 1, call.partition("(")[0]: 1}


def test_constants_fold_inside_branches_and_functions():
    original = model(
        """(bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = t () => (float[2] r) { r = Exp(w) }, else_branch = e () => (float[2] r) { r = local.F(x) }> }
        <domain: "local", opset_import: ["": 18]> F (a) => (b) {
            k = Constant<value_float = 2.0>()  e = Exp(k)  b = Mul(a, e) }""",
        domains={"local": 1},
        w=rand(2),
    )
    result = only(original, FOLD, feeds=both_ways(x=rand(2)))
    assert "Exp" not in ops(result)
    assert [node.op_type for node in result.functions[0].node] == ["Constant", "Mul"]


def test_quantization_of_weights_stays_even_with_a_budget():
    original = model(
        "(float[4] x) => (float[4] y) { q = QuantizeLinear(w, s)  d = DequantizeLinear(q, s)  y = Add(x, d) }",
        w=rand(4),
        s=f32(0.1),
    )
    assert len(only(original, FOLD, max_growth="1GB").graph.node) == 3


def test_a_chain_in_front_of_a_generator_folds_in_one_session(monkeypatch):
    sessions, evaluate = [], folding.evaluate
    monkeypatch.setattr(folding, "evaluate", lambda *args: sessions.append(1) or evaluate(*args))
    chain = " ".join(f"w{i + 1} = Cos(w{i})" for i in range(50))
    original = model(
        f"() => (float[9000] y) {{ {chain}  y = Expand(w50, size) }}", w0=f32([1]), size=i64([9000])
    )
    assert ops(optimized(original, only=FOLD)) == {"Expand": 1}
    assert len(sessions) == 1


def test_growth_is_measured_as_the_file_stores_it():
    table = helper.make_tensor("", TensorProto.INT64, [9000], np.arange(9000) % 100)
    original = model(
        "() => (int64[1,9000] y, string[100] s) { y = Unsqueeze(t, zero)  s = Expand(long, many) }",
        t=table,
        zero=i64([0]),
        long=np.array(["x" * 500], object),
        many=i64([100]),
    )
    assert ops(optimized(original, only=FOLD)) == {"Unsqueeze": 1, "Expand": 1}


def test_a_result_whose_shape_onnx_disputes_is_not_written(monkeypatch):
    evaluate = folding.evaluate
    monkeypatch.setattr(
        folding, "evaluate", lambda *args: [t.reshaped((1, 2)) for t in evaluate(*args)]
    )
    assert ops(optimized(model("() => (float[2] y) { y = Exp(w) }", w=rand(2)))) == {"Exp": 1}

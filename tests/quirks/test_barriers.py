"""Results that onnxruntime's own rewrites at load would get wrong, refuse, or no longer fuse."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.rules.harness import parse, typed
from tests.support import (
    I64_MAX,
    assert_same,
    f32,
    feeds_for,
    fused,
    i64,
    model,
    ops,
    optimized,
    plain_session,
    rand,
    session,
)

IDLE = "n = Neg(t)  u = Neg(n)"  # which hides from onnxruntime what t and u's reader would fuse to
DEEP = {"one": np.ones((1, 1, 1), "f"), "root": np.full((1, 1, 1), 2**0.5, "f")}


def assert_right_in_plain_session(original, feeds=None, **options):
    result = optimized(original, **options)
    onnx.checker.check_model(result, full_check=True)
    before, after = session(original), plain_session(result)
    for feed in feeds or feeds_for(result, [(4, 4)]):
        assert_same(before.run(None, feed), after.run(None, feed))
    assert optimized(result) == result
    return result


def norm(mean="<axes=[-1]>", exponent=2.0, epsilon="0.1", scale="W4a"):
    return f"""p = Pow(x, {exponent})  m = ReduceMean{mean}(p)  e = Add(m, {epsilon})  t = Sqrt(e)
        {IDLE}  d = Div(x, u)  y = Mul(d, {scale})"""


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[N,4] x", norm(mean="<axes=[-1], keepdims=0>")),
        ("float[N,4] x", norm(mean="<axes=[0]>")),
        ("float[N,4] x", norm(exponent=4.0)),
        ("float[N,4] x", norm(epsilon="P4")),
        ("float[N,4] x", norm(scale="W2x1x4")),
        ("float[N,1] x", norm()),
        ("float[N,4] x", f"t = Div(one, x)  {IDLE}  y = Mul(u, x)"),
        ("int64[N] x", f"a = Add(x, 2)  t = Div(1, a)  {IDLE}  y = Mul(u, a)"),
        ("float[N,4] x", f"t = MatMul(x, x)  {IDLE}  y = Mul(u, root)"),
        ("float[N,4] x", f"t = Div(x, root)  {IDLE}  y = MatMul(u, x)"),
        ("float[N,4] x", f"t = Transpose<perm=[1,0]>(x)  {IDLE}  y = MatMul(u, W4)"),
        ("float[N,4] x", f"t = Mul(x, root)  {IDLE}  s = Sigmoid(u)  y = Mul(x, s)"),
        ("double[N] x, double[1] c", f"t = Relu(x)  {IDLE}  l = Cast<to=11>(0.5)  y = Clip(u, l, c)"),
        ("float[N,12] x", f"t = Sin(x)  {IDLE}  a, y = Split<axis=1>(t)  b, y2, c = Split<axis=1>(u)  n2 = Concat<axis=0>(t)  d, y3, e, f = Split<axis=1>(n2)"),
        ("float[1,1,N,4] x", f"t = Pad(x, [0,0,1,1,0,0,1,1])  {IDLE}  y = MaxPool<kernel_shape=[2,2]>(u)"),
        ("float[1,1,N,4] x", f"t = Pad(x, [0,0,1,1,0,0,1,1])  {IDLE}  y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(u)"),
    ],
)  # fmt: skip
def test_a_wrong_fusion_is_not_uncovered(inputs, body):
    assert_right_in_plain_session(typed(parse(inputs, body, 14, **DEEP)))


@pytest.mark.parametrize(
    "body",
    [
        norm(scale="[2.0]"),
        f"t = Pad(x, [0,0,1,0,0,1])  {IDLE}  y = AveragePool<kernel_shape=[2]>(u)",
    ],
)
def test_a_fusion_that_refuses_an_empty_axis_is_not_uncovered(body):
    original = typed(parse("float[1,2,N] x", body, 14))
    assert_right_in_plain_session(original, [{"x": rand(1, 2, 0)}])


@pytest.mark.parametrize(
    ("size", "node"),
    [
        (640, 'Resize<mode="nearest">(x, , [1.0,1.0,0.7])'),
        (4, f"Slice(x, [-1], [{I64_MAX}], [2], [-1])"),
        (5, "MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)"),
        (4, 'ConvTranspose<strides=[3], auto_pad="SAME_UPPER">(x, W1x1x2)'),
        (4, 'ConvTranspose<strides=[2], output_padding=[1], auto_pad="SAME_UPPER">(x, W1x1x3)'),
        (7, 'MaxPool<kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER">(x)'),
    ],
)
def test_a_size_on_which_inference_and_the_kernel_differ(size, node):
    body = f"y = {node}  y2 = Shape(y)  s = Sin(y)  y3 = Flatten(s)"
    original, feed = typed(parse("float[N,1,L] x", body)), {"x": rand(2, 1, size)}
    assert_right_in_plain_session(original, [feed], dim={"L": size})
    assert_right_in_plain_session(
        original, [feed], input_shape=f"x:2,1,{size}", require_static=True
    )


def test_a_computed_target_with_a_size_of_zero():
    body = """e = Slice(x, [0], [0], [1], [-1])  f = Flatten<axis=2>(e)  a = Shape<end=1>(f)
        b = Shape<end=1>(x)  t = Concat<axis=0>(a, b)  y = Reshape(f, t)"""
    original = typed(parse("float[N,4,M] x", body))
    assert_right_in_plain_session(original, [{"x": rand(2, 4, 3)}])


def test_a_computed_target_that_copies_an_empty_dim():
    body = "n = Shape<start=1>(z)  m = Neg(n)  k = Neg(m)  t = Concat<axis=0>([0], k)  y = Reshape(x, t)"
    original = typed(parse("float[N,M] x, float[K,M] z", body))
    assert_right_in_plain_session(original, [{"x": rand(0, 3), "z": rand(2, 3)}])


def test_a_disputed_size_behind_a_scalar_is_not_declared():
    body = "u = Unsqueeze(x, [-1])  s = Slice(u, [-1], [END], [0], [-2])  y = Sin(s)"
    onnx.checker.check_model(optimized(typed(parse("float x", body))), full_check=True)


def test_a_barrier_on_sizes_is_not_folded_away_again():
    original = typed(parse("float[N] x", "s = Shape(x)  t = Div(1, s)  y = Mul(t, s)"))
    assert_right_in_plain_session(original)


def test_a_barrier_on_a_constant_stays_in_a_second_run():
    body = "s = Slice(W2x3, [0], [END], [1], [-1])  y = Add(x, s)"
    assert_right_in_plain_session(typed(parse("float[N,2,1] x", body)))


def test_a_round_trip_of_casts_that_a_loop_reads_twice():
    original = model(
        f"""(float[2] x) => (float[2] y) {{ w = Cast<to=11>(x)  t = Cast<to=1>(w)  {IDLE}
        y = Loop(once, , u) <body = b (int64 i, bool c, float[2] z) => (bool d, float[2] r) {{ d = Identity(c)  r = Add(z, t) }}> }}""",
        once=i64(1),
    )
    result = optimized(original, only="remove_double_negation")
    feed = {"x": rand(2)}
    assert_same([2 * feed["x"]], plain_session(result).run(None, feed))
    assert_same([2 * feed["x"]], session(result).run(None, feed))


def test_a_long_mean_is_not_summed_along_another_axis():
    body = "t = Transpose(a)  u = Transpose(b)  s = Add(t, u)  y = ReduceMean<keepdims=0>(s, [1])"
    original, even = (
        typed(parse("float[A,3] a, float[A,3] b", body)),
        np.full((1_000_000, 3), f32(0.35)),
    )
    feed = {"a": even, "b": even}
    for options in ({}, {"exact": True}):
        assert_right_in_plain_session(original, [feed], **options)


def test_a_rank_that_we_declare_uncovers_no_false_norm():
    original = model(
        """(float[N,4,1] x) => (float[?,?,?] y) { y = Loop(once, , x) <body = b (int64 i, bool c, float[] z) => (bool d, float[] r) {
        d = Identity(c)  p = Pow(z, two)  m = ReduceMean<axes=[2]>(p)  e = Add(m, two)  s = Sqrt(e)
        q = Div(z, s)  k = Mul(g, q)  r = ReduceMax<axes=[2]>(k) }> }""",
        13, once=i64(1), two=f32(2), g=rand(6),
    )  # fmt: skip
    assert_right_in_plain_session(original, [{"x": rand(2, 4, 1)}])


@pytest.mark.parametrize("other", ["b = Reshape(x, size)", "b = Concat<axis=1>(x, x)"])
def test_branches_of_different_shapes_before_opset_11(other):
    original = model(
        f"""(float[2,M] x, bool c) => (int64[?] y) {{ r = If<then_branch = t () => (float[] a) {{ a = Sin(x) }},
        else_branch = e () => (float[] b) {{ s = Shape(x)  size = Concat<axis=0>(one, s)  {other} }}>(c)  y = Shape(r) }}""",
        9,
        4,
        one=i64([1]),
    )
    feeds = [{"x": rand(2, 3), "c": np.array(c)} for c in (True, False)]
    result = optimized(original, dim={"M": 3})
    found = [plain_session(result).run(None, feed)[0].tolist() for feed in feeds]
    assert found == [[2, 3], [1, 2, 3] if "Reshape" in other else [2, 6]]
    assert optimized(result) == result


@pytest.mark.parametrize("reader", ["Neg", "Softmax"])
@pytest.mark.parametrize(
    "centring", ["d = Identity(x)", "c = ReduceMean<axes=[-1]>(x)  d = Sub(x, c)"]
)
def test_a_norm_with_neutral_weights_is_still_fused(centring, reader):
    body = f"""{centring}  p = Pow(d, 2.0)  m = ReduceMean<axes=[-1]>(p)  e = Add(m, 0.001)  r = Sqrt(e)
        q = Div(d, r)  k = Mul(q, ones)  n = Add(k, zeros)  y = {reader}(n)"""
    original = typed(parse("float[N,M,8] x", body, 14, ones=f32([1] * 8), zeros=f32([0] * 8)))
    assert not {"Sqrt", "Sub"} & set(ops(fused(optimized(original))))


@pytest.mark.parametrize(
    "head", ["logits = MatMul(e, head)", "m = MatMul(e, head)  logits = Identity(m)"]
)
def test_a_foreign_op_finds_the_ports_of_its_subgraph_by_name(head):
    original = model(
        f"""(int32[B,S] input_ids, int32[1] most) => (int32[B,?] y) {{ prompt = Identity(input_ids)
        y = com.microsoft.GreedySearch<eos_token_id=99, pad_token_id=0, model_type=0, decoder=step
          (int32[B,N] input_ids, int32[B,N] position_ids, int32[B,A] attention_mask, float[2,B,1,P,4] past_0)
            => (float[B,N,10] logits, float[2,B,1,A,4] present_0) {{
              first = ReduceMin(prompt)  ids = Max(input_ids, first)  e = Gather(table, ids)  {head}
              u = Unsqueeze(e, axes)  kv = Concat<axis=0>(u, u)  present_0 = Concat<axis=3>(past_0, kv) }}>(input_ids, most) }}""",
        17, 8, {"com.microsoft": 1}, table=rand(10, 4), head=rand(4, 10), axes=i64([0, 2]),
    )  # fmt: skip
    feed = {"input_ids": np.int32([[5, 6, 7]]), "most": np.int32([7])}
    expected = session(original).run(None, feed)
    assert_same(expected, plain_session(optimized(original)).run(None, feed))
    assert_same(expected, onnxopt.Runner(original).run(None, feed))


@pytest.mark.parametrize(
    ("opset", "target", "inputs", "body"),
    [
        (18, 23, "int64[4] x", "y = Relu(x)"),
        (8, 13, "float[1,2,2,2] x", "y = ImageScaler<scale=0.5, bias=[1.0,2.0]>(x)"),
        (13, 21, "float[2,4] x", "q = QuantizeLinear(x, 0.1, z)  d = DequantizeLinear(q, 0.1, z)  y = Flatten(d)"),
        (13, 23, "float[2,4] x", "q = QuantizeLinear(x, 0.1, z)  d = DequantizeLinear(q, 0.1, z)  y = Transpose(d)"),
        (13, 21, "float[2,4] x", "t = Reshape(x, [8])  q = QuantizeLinear(t, 0.1, z)  y = DequantizeLinear(q, 0.1, z)"),
    ],
)  # fmt: skip
def test_a_raised_opset_loads_or_the_refusal_names_one_that_does(opset, target, inputs, body):
    original = typed(parse(inputs, body, opset, z=np.array(0, np.int8)))
    try:
        result = optimized(original, opset=target)
    except onnxopt.InputError as error:
        result = optimized(original, opset=int(str(error).rpartition("works is ")[2]))
    (feed,) = feeds_for(original, [(1,)])
    assert_same(session(original).run(None, feed), plain_session(result).run(None, feed))

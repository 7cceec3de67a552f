"""Each test shows a quirk in onnxruntime itself. One that fails shows that a release has mended it."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument

from onnxopt.quirks import kernels
from onnxopt.runtime.session import loads
from onnxopt.testing import parse
from onnxopt.verification.isolation import CrashError, worker
from tests.support import (
    I64_MAX,
    assert_same,
    f32,
    feeds_for,
    fused,
    ops,
    optimized,
    plain_session,
    rand,
    run_plain,
    session,
)

NODES = {
    "Attention": "Attention(x, x, x)",
    "Gelu": "Gelu(x)",
    "Gemm": "Gemm(m, m)",
    "HardSigmoid": "HardSigmoid(x)",
    "HardSwish": "HardSwish(x)",
    "RotaryEmbedding": "RotaryEmbedding(x, t, t)",
}


@pytest.mark.parametrize("op", kernels.KERNEL_DTYPES)
@pytest.mark.parametrize("name", ["float", "float16", "double", "int32"])
def test_the_dtypes_that_have_a_kernel(op, name):
    inputs = f"{name}[1,2,3,4] x, {name}[1,3,2] t, {name}[2,2] m"
    model = parse(f"({inputs}) => (y) {{ y = {NODES[op]} }}", 23)
    if TensorProto.DataType.Value(name.upper()) in kernels.KERNEL_DTYPES[op]:
        assert ops(fused(model))
    else:  # the model fails to load, or the op is replaced by its definition
        assert not loads(model) or op not in ops(fused(model))


def norm(mean="<axes=[-1]>", exponent=2.0):
    return f"""a = ReduceMean{mean}(x)  z = Sub(x, a)  p = Pow(z, {exponent})  m = ReduceMean{mean}(p)
        e = Add(m, 0.1)  t = Sqrt(e)  d = Div(z, t)  k = Mul(d, W4)  y = Add(k, W4a)"""


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        ("float[4,4] x", norm(mean="<axes=[-1], keepdims=0>")),
        ("float[4,4] x", norm(exponent=4.0)),
        ("float[4,1] x", norm()),
        ("float x", "t = Div([1.0], x)  y = Mul(t, x)"),
        ("int64[4] x", "a = Add(x, 2)  t = Div(1, a)  y = Mul(t, a)"),
        ("float x", "t = Mul(x, [1.5])  s = Sigmoid(t)  y = Mul(x, s)"),
        ("float[4,4] x", "t = Transpose<perm=[1,0]>(x)  y = MatMul(t, W4)"),
        ("double[4] x, double[1] c", "t = Relu(x)  l = Cast<to=11>(0.5)  y = Clip(t, l, c)"),
        ("float[4,12] x", "t = Sin(x)  a, b = Split<axis=1>(t)  c, d, e = Split<axis=1>(t)  y = Concat<axis=1>(b, d)"),
        ("float[1,1,N,4] x", "t = Pad(x, [0,0,1,1,0,0,1,1])  y = AveragePool<kernel_shape=[2,2]>(t)"),
        ("float[0,M] x, float[N] z", "n = Shape(z)  t = Concat<axis=0>([0], n)  y = Reshape(x, t)"),
        ("float[1,1,640] x", 'r = Resize<mode="nearest">(x, , [1.0,1.0,0.7])  y = Shape(r)'),
        ("float[1,1,5] x", "r = MaxPool<kernel_shape=[2], strides=[2], pads=[1,1], ceil_mode=1>(x)  y = Shape(r)"),
        ("float[1,1,4] x", f"r = Slice(x, [-1], [{I64_MAX}], [2], [-1])  y = Shape(r)"),
        ("float[1000000,3] x", "z = Mul(x, 0.0)  e = Add(z, 0.7)  t = Transpose<perm=[1,0]>(e)  y = ReduceMean<axes=[1], keepdims=0>(t)"),
    ],
)  # fmt: skip
def test_a_form_that_needs_a_barrier_is_rewritten_wrongly(inputs, body):
    model = parse(f"({inputs}) => (y) {{ {body} }}", 14)
    (feed,) = feeds_for(model, [(0,)])
    expected = session(model).run(None, feed)
    with pytest.raises((AssertionError, Fail, InvalidArgument)):
        assert_same(expected, plain_session(model).run(None, feed))


def attend(batch, mask):
    model = parse("(float[B,1,2,4] x, float[?,1,?,2] m) => (y) { y = Attention(x, x, x, m) }", 23)
    return session(model).run(None, {"x": rand(batch, 1, 2, 4), "m": f32(mask)})[0]


def test_attention_refuses_an_empty_batch():
    assert kernels.OPT_IN_OPS == ("Attention",)
    with pytest.raises(Exception, match="batch"):
        attend(0, np.zeros((1, 1, 2, 2)))


def test_attention_does_not_broadcast_a_mask_over_the_queries():
    with pytest.raises(Exception, match="attn_mask"):
        attend(1, np.zeros((1, 1, 1, 2)))


def test_attention_gives_zeros_for_a_row_of_the_lowest_float():
    assert not attend(1, np.full((1, 1, 2, 2), np.finfo("f").min)).any()


def test_the_norm_of_integers_is_not_that_of_its_definition():
    feed = {"x": np.int32([30_000] * 3)}
    (found,) = session(parse("(int32[3] x) => (y) { y = ReduceL2(x) }")).run(None, feed)
    text = "s = Mul(x, x)  t = ReduceSum(s)  f = Cast<to=1>(t)  r = Sqrt(f)  y = Cast<to=6>(r)"
    assert found != session(parse(f"(int32[3] x) => (y) {{ {text} }}")).run(None, feed)[0]


def test_a_scatter_with_a_reduction_refuses_float16():
    model = parse('(float16[2] x) => (y) { y = ScatterElements<reduction="add">(x, [0, 0], x) }')
    loaded = session(model)
    with pytest.raises(Exception, match="MLFloat16"):
        loaded.run(None, {"x": np.ones(2, "f2")})


def test_a_float16_transpose_of_the_batch_crashes_the_fusion_of_a_product():
    text = "(float16[T,N,2] x) => (y) { t = Transpose<perm=[1,0,2]>(x)  y = MatMul(t, w) }"
    model = parse(text, 18, {"w": np.ones((2, 5), "f2")})
    with worker(keep=False) as remote, pytest.raises(CrashError):
        remote.call(60, run_plain, model.SerializeToString(), {"x": np.ones((3, 2, 2), "f2")})


def test_signed_quantizations_do_not_load_from_opset_21():
    text = "(float[2,4] x) => (y) { q = QuantizeLinear(x, 0.1, z)  d = DequantizeLinear(q, 0.1, z)  y = Transpose(d) }"
    plain_session(parse(text, 20, {"z": np.array(0, np.int8)}))
    with pytest.raises(Exception, match=r"int8|INT8|output_dtype"):
        plain_session(parse(text, 21, {"z": np.array(0, np.int8)}))


def test_equal_declarations_bring_a_skip_layer_normalization():
    text = "(float[B,S,8] x) => (y) { a = MatMul(x, W8x8)  s = Add(a, x)  n = LayerNormalization(s, W8, W8a)  y = Sin(n) }"
    result = optimized(parse(text))
    assert "SkipLayerNormalization" not in ops(fused(result))
    (branch,) = (info for info in result.graph.value_info if info.name == "a")
    branch.type.CopyFrom(helper.make_tensor_type_proto(TensorProto.FLOAT, ["B", "S", 8]))
    assert "SkipLayerNormalization" in ops(fused(result))


def test_the_shape_of_a_scalar_that_is_fed_as_a_vector_shares_no_buffer():
    original = parse(
        """(float s, float[2,3] x) => (y) { d = Shape(x)  e = Slice(d, [1], [2])  n = Squeeze(e, [0])
        a = Cast<to=11>(s)  b = Cast<to=1>(a)  k = Shape(b)  z = ConstantOfShape(k)
        r = Range(3, n, 1)  f = Cast<to=1>(r)  y = Add(b, f) }"""
    )
    feed, result = {"s": f32([1]), "x": rand(2, 3)}, optimized(original, only="annotate_shapes")
    assert_same(session(original).run(None, feed), session(result).run(None, feed))
    trusting = optimized(original, only="annotate_shapes", trust_dim_names=True)
    with pytest.raises(Exception, match="re-use buffer"):
        session(trusting).run(None, feed)


def test_a_round_trip_of_casts_is_dropped_under_a_loop():
    loop = parse(
        """(float[2] x) => (float[2] y) { w = Cast<to=11>(x)  t = Cast<to=1>(w)
        y = Loop(once, , t) <body = b (int64 i, bool c, float[2] z) => (bool d, float[2] r) { d = Identity(c)  r = Add(z, t) }> }""",
        18,
        {"once": np.array(1)},
    )
    with pytest.raises(Fail):
        session(loop).run(None, {"x": rand(2)})

"""Traps for pooling and folding."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from tests.support import (
    INF,
    assert_holds,
    f32,
    i64,
    model,
    rand,
    xs,
)


def test_signed_zero_initializers():
    """0.0 and -0.0 are different constants, in raw_data and in float_data."""
    assert_holds(
        model(
            """(float[2] x) => (float[2] a, float[2] b, float[2] c, float[2] d) {
        a = Div(x, p)  b = Div(x, n)  c = Div(x, tp)  d = Div(x, tn) }""",
            p=f32([0.0]),
            n=f32([-0.0]),
            tp=helper.make_tensor("", TensorProto.FLOAT, [2], [0.0, 0.0]),
            tn=helper.make_tensor("", TensorProto.FLOAT, [2], [-0.0, -0.0]),
        ),
        xs((2,)),
    )


def test_same_bytes_other_dtype():
    """A float and an int32 tensor with identical bytes stay apart."""
    w = f32([1, 2])
    assert_holds(
        model(
            """(float[2] x, int32[2] k) => (float[2] a, int32[2] b) {
        a = Add(x, w)  b = Add(k, wi) }""",
            w=w,
            wi=w.view(np.int32),
        ),
        [{"x": rand(2), "k": np.array([1, 2], np.int32)}],
    )


def test_same_bytes_other_shape():
    """Identical bytes shaped [2,3] / [3,2] and [] / [1] stay apart."""
    w = rand(6)
    assert_holds(
        model(
            """(float[1] x) => (float[2,3] a, float[3,2] b, float[3] c, float[1,3] d) {
        a = Add(x, p)  b = Add(x, q)  c = Gather(a, scalar)  d = Gather(a, vector) }""",
            p=w.reshape(2, 3),
            q=w.reshape(3, 2),
            scalar=i64(1),
            vector=i64([1]),
        ),
        xs((1,)),
    )


def test_nearly_equal_weights():
    """Weights one ulp apart in one middle element stay apart (no sampling, no tolerance)."""
    p = rand(4096)
    q = p.copy()
    q[2001] = np.nextafter(q[2001], f32(INF))
    assert_holds(
        model(
            "(float[1] x) => (float[4096] a, float[4096] b) { a = Mul(x, p)  b = Mul(x, q) }",
            p=p,
            q=q,
        ),
        [{"x": f32([2])}],
        exact=True,
    )


def test_string_constants():
    """String tensors that join to the same text stay apart, and non-ASCII text survives."""
    assert_holds(
        model(
            "(string[1] x) => (string[5] y) { y = Concat<axis = 0>(p, x, q) }",
            p=np.array(["ab", "é"], object),
            q=np.array(["a", "bé"], object),
        ),
        [{"x": np.array(["z"], object)}],
    )


def test_int4_vs_uint4():
    """Packed int4 and uint4 weights of odd length with equal bytes stay apart."""
    p, q = (
        TensorProto(data_type=t, dims=[5], raw_data=b"\xf9\x3a\x0c")
        for t in (TensorProto.INT4, TensorProto.UINT4)
    )
    assert_holds(
        model(
            """(float x) => (float[5] a, float[5] b) {
        a = DequantizeLinear(p, x)  b = DequantizeLinear(q, x) }""",
            opset=21,
            p=p,
            q=q,
        ),
        [{"x": f32(0.5)}],
    )


def test_sparse_initializer():
    """A sparse initializer survives (or is made dense correctly)."""
    # A contrib op reads it because full_check refuses a sparse input to a standard op.
    m = model(
        "g (float[4] x) => (float[4] y) { y = com.microsoft.BiasGelu(x, w) }",
        domains={"com.microsoft": 1},
    )
    m.graph.sparse_initializer.append(
        helper.make_sparse_tensor(
            numpy_helper.from_array(f32([5, 7]), "w"),
            numpy_helper.from_array(i64([1, 3]), "w_at"),
            [4],
        )
    )
    assert_holds(m, xs((4,)))


def test_generators_bloat():
    """ConstantOfShape, Expand and Tile results (1 MB each) are not written out as weights."""
    assert_holds(
        model(
            """(float[1] x) => (float[512,512] a, float[512,512] b, float[512,512] c) {
        p = ConstantOfShape<value = float[1] {3}>(size)  q = Expand(row, size)  r = Tile(row, reps)
        a = Add(x, p)  b = Mul(x, q)  c = Sub(x, r) }""",
            size=i64([512, 512]),
            row=rand(1, 512),
            reps=i64([512, 1]),
        ),
        xs((1,)),
    )


def test_dequantize_weights():
    """int8 weights stay int8 behind their DequantizeLinear."""
    assert_holds(
        model(
            """(float[N,256] x) => (float[N,256] y) { w = DequantizeLinear(q, scale, zp)  y = MatMul(x, w) }""",
            q=(rand(256, 256) * 20).astype(np.int8),
            scale=f32(0.01),
            zp=np.array(0, np.int8),
        ),
        xs((1, 256), (2, 256)),
        keeps=["DequantizeLinear"],
        fusions_hold=False,  # onnxruntime's fused product quantizes x as well
    )


def test_tied_weight_views():
    """A shared weight is not copied once per Transpose or Reshape of it."""
    assert_holds(
        model(
            """(int64[N] ids) => (float[N,128] y) {
        e = Gather(w, ids)  t = Transpose(w)  h = MatMul(e, t)  r = Reshape(w, wide)  k = MatMul(h, w)
        l = MatMul(k, r)  y = MatMul(l, w) }""",
            w=rand(512, 128) * f32(0.05),
            wide=i64([128, 512]),
        ),
        [{"ids": i64([1])}, {"ids": i64([0, 511, 7])}],
    )

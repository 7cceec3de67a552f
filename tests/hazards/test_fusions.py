"""Near misses for the rules that fold into weights."""

import numpy as np

from tests.support import (
    assert_holds,
    batch_norm_weights,
    f32,
    i64,
    model,
    rand,
    xs,
)


def pad_then(consumer, pads, value=None, **initializers):
    extra = {} if value is None else {"fill": f32(value)}
    m = model(
        f"""(float[1,1,5,5] x) => (float[1,1,?,?] y) {{
        t = Pad(x, pads{", fill" if extra else ""})  y = {consumer} }}""",
        pads=i64([0, 0, pads, pads] * 2),
        **extra,
        **initializers,
    )
    return m, [{"x": -np.abs(rand(1, 1, 5, 5)) - f32(1)}]


def test_conv_bn_second_consumer():
    """A Conv result that is also used elsewhere keeps its un-normalized values."""
    assert_holds(
        model(
            """(float[N,2,4,4] x) => (float[N,3,2,2] y, float[N,3,2,2] side) {
        c = Conv(x, w)  y = BatchNormalization(c, s, b, m, v)  side = Relu(c) }""",
            w=rand(3, 2, 3, 3),
            **batch_norm_weights(3),
        ),
        xs((1, 2, 4, 4), (2, 2, 4, 4)),
    )


def test_grouped_convtranspose_batch_norm_weights():
    """Grouped ConvTranspose weights are [in, out/groups, ...]; BatchNorm scales the right slices."""
    assert_holds(
        model(
            """(float[1,4,3,3] x) => (float[1,4,4,4] y) {
        c = ConvTranspose<group = 2>(x, w)  y = BatchNormalization(c, s, b, m, v) }""",
            w=rand(4, 2, 2, 2),
            **batch_norm_weights(4),
        ),
        xs((1, 4, 3, 3)),
    )


def test_conv_add_along_width():
    """A [C]-shaped addend after Conv runs along the width, so it is no bias."""
    assert_holds(
        model(
            "(float[1,2,3,3] x) => (float[1,3,3,3] y) { c = Conv(x, w)  y = Add(c, k) }",
            w=rand(3, 2, 1, 1),
            k=rand(3),
        ),
        xs((1, 2, 3, 3)),
    )


def test_pad_nonzero_conv():
    """Padding with a non-zero value cannot become Conv pads."""
    assert_holds(*pad_then("Conv(t, w)", 1, 2.5, w=rand(1, 1, 3, 3)))


def test_pad_negative_conv():
    """A negative Pad crops and cannot become Conv pads."""
    assert_holds(*pad_then("Conv(t, w)", -1, w=rand(1, 1, 2, 2)))


def test_pad_zero_maxpool():
    """MaxPool's own pads act as -inf, so a zero Pad over negative data must stay."""
    assert_holds(*pad_then("MaxPool<kernel_shape = [2, 2]>(t)", 1))


def test_matmul_add_not_gemm():
    """MatMul+Add is no plain Gemm at rank 3, or when the addend enlarges the result."""
    assert_holds(
        model(
            """(float[N,2,3] x, float[1,3] z) => (float[N,2,4] a, float[5,4] b) {
        t = MatMul(x, w)  a = Add(t, k)  u = MatMul(z, w)  b = Add(u, big) }""",
            w=rand(3, 4),
            k=rand(4),
            big=rand(5, 4),
        ),
        [{"x": rand(n, 2, 3), "z": rand(1, 3)} for n in (1, 3)],
    )

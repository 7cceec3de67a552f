"""Traps for CSE: randomness, attributes and operand order."""

import numpy as np

from tests.support import (
    assert_holds,
    f32,
    i64,
    model,
    xs,
)


def differ(a, b, out):
    """Graph text: `out` is true when tensors a and b are not all equal."""
    return f"""{out}_d = Sub({a}, {b})  {out}_n = ReduceL1<keepdims = 0>({out}_d)
               {out} = Cast<to = 9>({out}_n)"""


def test_random_twins():
    """Two identical Random* nodes are two draws."""
    assert_holds(
        model(f"""(float[256] x) => (bool u, bool n) {{
        a = RandomUniform<shape = [256]>()  b = RandomUniform<shape = [256]>()  {differ("a", "b", "u")}
        c = RandomNormalLike(x)  d = RandomNormalLike(x)  {differ("c", "d", "n")} }}"""),
        xs((256,)),
    )


def test_random_not_folded():
    """A draw from constant inputs stays a draw: two loop trips give different values."""
    assert_holds(
        model(
            f"""(int64 n) => (bool y) {{
        draws = Loop(n, go) <body = b (int64 i, bool ci) => (bool co, float[256] r) {{
            co = Identity(ci)  r = Bernoulli(half) }}>
        p = Gather(draws, zero)  q = Gather(draws, one)  {differ("p", "q", "y")} }}""",
            go=np.array(True),
            half=np.full(256, 0.5, np.float32),
            zero=i64(0),
            one=i64(1),
        ),
        [{"n": i64(2)}],
    )


def test_cse_attributes_and_order():
    """Nodes differing only in an attribute, a tensor attribute or operand order stay apart."""
    assert_holds(
        model("""(float[N,2] x) => (float[N,12] y) {
        a = LeakyRelu<alpha = 0.5>(x)  b = LeakyRelu(x)  c = Sub(a, b)  d = Sub(b, a)  s = Shape(x)
        e = ConstantOfShape<value = float[1] {1}>(s)  f = ConstantOfShape<value = float[1] {2}>(s)
        y = Concat<axis = 1>(a, b, c, d, e, f) }"""),
        xs((3, 2), (5, 2)),
    )


def test_cse_output_count():
    """Split into two and Split into three differ only in their output count."""
    assert_holds(
        model(
            """(float[6] x) => (float[6] p, float[6] q) {
        a, b = Split(x)  c, d, e = Split(x)
        p = Concat<axis = 0>(b, a)  q = Concat<axis = 0>(e, d, c) }""",
            opset=13,
        ),
        xs((6,)),
    )


def test_cse_skipped_input():
    """Clip(x, k) and Clip(x, "", k) are different nodes."""
    assert_holds(
        model(
            """(float[8] x) => (float[8] y) {
        a = Clip(x, k)  b = Clip(x, , k)  y = Sub(a, b) }""",
            k=f32(0.1),
        ),
        xs((8,)),
    )

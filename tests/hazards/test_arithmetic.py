"""Identities that hold for real numbers, but not for floats or integers."""

from tests.support import INF, NAN, assert_holds, f32, i64, model, xs


def test_lossy_cast_round_trips():
    """float->int->float, float->bool->float and int64->float->int64 all change values."""
    assert_holds(
        model("""(float[3] x, int64[2] k) => (float[3] a, float[3] b, int64[2] c) {
        p = Cast<to = 6>(x)  a = Cast<to = 1>(p)  q = Cast<to = 9>(x)  b = Cast<to = 1>(q)
        r = Cast<to = 1>(k)  c = Cast<to = 7>(r) }"""),
        [{"x": f32([1.7, -2.5, 0]), "k": i64([2**24 + 1, 3])}],
        exact=True,
    )


def test_nan_and_inf_identities():
    """x*0, x-x and x/x are not constants, and Not(Less) is not GreaterOrEqual, given NaN or inf."""
    assert_holds(
        model(
            """(float[4] x) => (float[4] a, float[4] b, float[4] c, bool[4] d) {
        a = Mul(x, zero)  b = Sub(x, x)  c = Div(x, x)  l = Less(x, zero)  d = Not(l) }""",
            zero=f32(0),
        ),
        [{"x": f32([NAN, INF, 0, -2])}],
    )


def test_neutral_operand_broadcasts():
    """x+0 and x*1 are not no-ops when the constant enlarges the shape or rank."""
    assert_holds(
        model(
            """(float[N] x) => (float[2,N] a, float[1,1,N] b) {
        t = Add(x, zeros)  a = Neg(t)  u = Mul(x, one)  b = Neg(u) }""",
            zeros=f32([[0], [0]]),
            one=f32([[[1]]]),
        ),
        xs((1,), (3,)),
    )


def test_tiny_epsilon_is_not_zero():
    """Log(x + 1e-10) keeps its epsilon: without it Log(0) is -inf."""
    assert_holds(
        model("(float[2] x) => (float[2] y) { t = Add(x, eps)  y = Log(t) }", eps=f32(1e-10)),
        [{"x": f32([0, 1])}],
    )


def test_integer_folding():
    """Folded integer Div truncates, Mod follows fmod, and int64 never passes through float."""
    assert_holds(
        model(
            """(int64[4] x) => (int64[4] a, int64[4] b, int64[4] c) {
        d = Div(p, q)  m = Mod(p, q)  f = Mod<fmod = 1>(small, q)  a = Add(x, d)  b = Add(x, m)  c = Add(x, f) }""",
            p=i64([-7, 7, -7, 2**60 + 7]),
            small=i64([-7, 7, -7, 7]),
            q=i64([2, -2, -2, 2]),
        ),
        [{"x": i64([0, 0, 0, 0])}],
    )

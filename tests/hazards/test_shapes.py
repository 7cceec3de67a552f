"""Traps for shape inference and for the rules that reshape."""

import onnx

from tests.support import I64_MAX, I64_MIN, assert_holds, i64, model, rand, xs


def relabel_dims(m, **field):
    """Rewrite every symbolic input/output dim, e.g. dim_param="?" or dim_value=-1."""
    for info in (*m.graph.input, *m.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            if dim.dim_param:
                dim.CopyFrom(onnx.TensorShapeProto.Dimension(**field))
    return m


def swap_dims(**field):
    m = model("""(float[A,B] x, float[C,D] z) => (float[E,F] y, int64[2] sx, int64[2] sz) {
        sx = Shape(x)  sz = Shape(z)  t = Reshape(x, sz)  y = Neg(t) }""")
    return relabel_dims(m, **field), [
        {"x": rand(2, 6), "z": rand(3, 4)},
        {"x": rand(1, 4), "z": rand(4, 1)},
    ]


def test_reshape_chain_with_zero():
    """A 0 in the second Reshape copies a dim of the first result, not of the input."""
    assert_holds(
        model(
            """(float[N,3,4] x) => (float[?,?,?] y) { t = Reshape(x, p)  y = Reshape(t, q) }""",
            p=i64([-1, 6]),
            q=i64([0, 2, -1]),
        ),
        xs((2, 3, 4), (5, 3, 4)),
    )


def test_reshape_allowzero():
    """With allowzero=1 a 0 is a real size, also when Reshapes are merged."""
    assert_holds(
        model(
            """(float[0,4] x) => (float[5,0] y) {
        t = Reshape<allowzero = 1>(x, p)  y = Reshape<allowzero = 1>(t, q) }""",
            p=i64([2, 0, 7]),
            q=i64([5, 0]),
        ),
        xs((0, 4)),
    )


def test_reshape_computed_target_empty_batch():
    """A computed target [N,M,2,2] stays right when N or M is 0 (-1 cannot stand in there)."""
    assert_holds(
        model(
            """(float[N,M,4] x) => (float[N,M,2,2] y) {
        s = Shape(x)  n = Gather(s, i0)  m = Gather(s, i1)  t = Concat<axis = 0>(n, m, tail)  y = Reshape(x, t) }""",
            i0=i64([0]),
            i1=i64([1]),
            tail=i64([2, 2]),
        ),
        xs((2, 3, 4), (0, 5, 4), (3, 0, 4)),
    )


def test_slice_reversal():
    """A step -1 Slice keeps the shape but is no no-op; an INT64_MAX end with step 2 is none either."""
    assert_holds(
        model(
            """(float[5] x) => (float[5] a, float[3] b) {
        r = Slice(x, hi, lo, zero, back)  a = Neg(r)  e = Slice(x, zero, hi, zero, two)  b = Neg(e) }""",
            hi=i64([I64_MAX]),
            lo=i64([I64_MIN]),
            zero=i64([0]),
            back=i64([-1]),
            two=i64([2]),
        ),
        xs((5,)),
    )


def test_shape_windows():
    """Shape with start/end, then a negative Gather or a reversing Slice, picks the right dims."""
    assert_holds(
        model(
            """(float[N,3,4,5] x) => (int64 a, int64[3] b, float[N,3,4,5] y) {
        y = Neg(x)  s = Shape<start = 1, end = -1>(x)  a = Gather(s, last)
        t = Shape<start = 1>(x)  b = Slice(t, back, lo, zero, back) }""",
            last=i64(-1),
            back=i64([-1]),
            lo=i64([I64_MIN]),
            zero=i64([0]),
        ),
        xs((1, 3, 4, 5), (2, 3, 4, 5)),
    )


def test_dims_named_question_mark():
    """Dims all named "?" are not equal to each other (exporter habit; the spec says they are)."""
    assert_holds(*swap_dims(dim_param="?"))


def test_dims_minus_one():
    """dim_value -1 means unknown (exporter habit) and is never folded as a number."""
    assert_holds(*swap_dims(dim_value=-1))


def test_dynamic_dim_broadcasts():
    """A dynamic dim may be 1 at run time, so Add and Expand need not keep it."""
    assert_holds(
        model("""(float[N] x, float[M] z) => (int64[1] s, float[?] y) {
        t = Add(x, z)  s = Shape(t)  sz = Shape(z)  e = Expand(x, sz)  y = Neg(e) }"""),
        [{"x": rand(n), "z": rand(m, seed=1)} for n, m in ((1, 4), (3, 1), (2, 2))],
    )


def test_unsqueeze_negative_axes():
    """Merged Unsqueezes count negative axes against each step's own rank."""
    assert_holds(
        model(
            """(float[N,3] x) => (float[N,3,1,1] a, float[1,N,1,3] b) {
        t = Unsqueeze(x, m1)  a = Unsqueeze(t, m1)  u = Unsqueeze(x, m2)  b = Unsqueeze(u, m4) }""",
            m1=i64([-1]),
            m2=i64([-2]),
            m4=i64([-4]),
        ),
        xs((2, 3), (4, 3)),
    )


def test_transpose_without_perm():
    """Transpose without perm reverses the axes, alone or in a chain."""
    assert_holds(
        model("""(float[2,2,2] x) => (float[2,2,2] a, float[2,2,2] b) {
        t = Transpose(x)  a = Transpose<perm = [1, 0, 2]>(t)  n = Neg(x)  u = Transpose(n)  b = Exp(u) }"""),
        xs((2, 2, 2)),
    )


def test_a_reduction_keeps_its_axis_when_its_operand_is_known_by_another_symbol():
    """The Concat has A + B rows, and x, which replaces it, has N."""
    assert_holds(
        model(
            """(float[A] a, float[B] b, float[N,1] x) => (float[?,1] y) {
                sa = Shape(a)  sb = Shape(b)  sizes = Concat<axis=0>(sa, sb)  p, q = Split(x, sizes)
                joined = Concat<axis=0>(p, q)  y = ReduceMax(joined, axes) }""",
            axes=i64([1]),
        ),
        [{"a": rand(2), "b": rand(1), "x": rand(3, 1)}],
    )

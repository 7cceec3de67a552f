"""Casts, reshapes, transposes, slices, joins, broadcasts and pads."""

from tests.rules.harness import Case, each
from tests.support import INF, f32

X = "float[N,3,4] x"
XZ = "float[N,3,4] x, float[N,3,4] z"
IMAGE = "float[N,2,5,5] x"
SAME = "y = Identity(x)"
RING = "[0,0,1,1,0,0,1,1]"

CASES = [
    Case("resolve_cast_like", "float[N] x, int32[1] k", "y = CastLike(k, x)", "y = Cast<to=1>(k)"),
    Case("resolve_cast_like", "float[N] x, int32[1] k", "g = com.microsoft.Gelu(x)  y = CastLike(k, g)"),
    Case("remove_same_cast", X, "y = Cast<to=1>(x)", SAME),
    Case("remove_same_cast", X, "y = Cast<to=11>(x)"),
    Case("merge_casts", X, "t = Cast<to=11>(x)  y = Cast<to=1>(t)", SAME),
    Case("merge_casts", "bool[N] x", "t = Cast<to=7>(x)  y = Cast<to=1>(t)", "y = Cast<to=1>(x)"),
    Case("merge_casts", "int64[N] x", "t = Cast<to=11>(x)  y = Cast<to=7>(t)"),
    Case("merge_casts", "int32[N] x", "t = Cast<to=11>(x)  y = Cast<to=3>(t)"),
    Case("merge_casts", "int8[N] x", "t = Cast<to=4>(x)  y = Cast<to=7>(t)"),
    Case("remove_same_reshape", X, "y = Reshape(x, [0,3,4])", SAME),
    Case("remove_same_reshape", X, "y = Expand(x, [3,1])", SAME),
    Case("remove_same_reshape", "float[N,3,3] x", "y = Transpose<perm=[0,2,1]>(x)"),
    Case("merge_reshapes", X, "t = Flatten(x)  y = Reshape(t, [0,2,6])", "y = Reshape(x, [0,2,6])"),
    Case("merge_reshapes", X, "t = Unsqueeze(x, [0])  y = Unsqueeze(t, [-1])", "y = Unsqueeze(x, [0,4])"),
    Case("merge_reshapes", X, "t = Unsqueeze<axes=[0,2]>(x)  y = Squeeze<axes=[0]>(t)", "y = Unsqueeze<axes=[1]>(x)", 7),
    Case("merge_reshapes", "float[N,1,4] x", "t = Transpose<perm=[1,0,2]>(x)  y = Squeeze(t, [0])", "y = Squeeze(x, [1])"),
    Case("merge_reshapes", "float[N,M,4] x", "t = Flatten<axis=2>(x)  y = Unsqueeze(t, [0])", "y = Reshape(x, [1,-1,4])"),
    Case("merge_reshapes", "float[N,M,K] x", "t = Flatten<axis=2>(x)  y = Unsqueeze(t, [1])"),
    Case("merge_transposes", X, "t = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(t)", "y = Transpose<perm=[1,2,0]>(x)"),
    Case("merge_reshapes", "float[N,M,4] x", "f = Flatten<axis=2>(x)  s = Shape(x)  t = Concat<axis=0>(s, [1])  r = Reshape(f, t)  y = Squeeze(r, [3])", "f = Flatten<axis=2>(x)  s = Shape(x)  y = Reshape(f, s)"),
    Case("remove_reshapes_around", X, "f = Flatten<axis=2>(x)  s = Softmax(f)  y = Reshape(s, [-1,3,4])", "y = Softmax<axis=2>(x)"),
    Case("remove_reshapes_around", X, "f = Flatten(x)  s = Exp(f)  y = Reshape(s, [0,3,4])", "y = Exp(x)"),
    Case("remove_reshapes_around", X, "f = Flatten(x)  s = Softmax(f)  y = Reshape(s, [0,3,4])"),
    Case("merge_transposes", X, "t = Transpose(x)  y = Transpose(t)", SAME),
    Case("merge_transposes", X, "t = Transpose(x)  s = Softmax(t)  y = Transpose(s)"),
    Case(
        "transpose_without_reshapes",
        "float[N,2,3,4] x",
        "r = Reshape(x, [-1,3,4])  t = Transpose<perm=[0,2,1]>(r)  y = Reshape(t, [-1,2,4,3])",
        "y = Transpose<perm=[0,1,3,2]>(x)",
    ),
    Case("transpose_without_reshapes", "float[N,2,3,4] x", "r = Reshape(x, [-1,4,3])  t = Transpose<perm=[0,2,1]>(r)  y = Reshape(t, [-1,2,4,3])"),
    Case(
        "cancel_transposes",
        X,
        "t = Transpose<perm=[0,2,1]>(x)  a = Add(t, [1.0,2.0,3.0])  r = Relu(a)  m = Mul(r, t)  y = Transpose<perm=[0,2,1]>(m)",
        "a = Add(x, W)  r = Relu(a)  y = Mul(r, x)",
    ),
    Case("transpose_without_ones", X, "u = Unsqueeze(x, [0])  t = Transpose<perm=[3,1,0,2]>(u)  y = Squeeze(t, [2])", "y = Transpose<perm=[2,0,1]>(x)"),
    Case("transpose_without_ones", X, "u = Unsqueeze(x, [0])  t = Transpose<perm=[1,3,0,2]>(u)  y = Reshape(t, [0,3,4])"),
    Case(
        "transpose_without_reshapes",
        "float[N,2,M,4] x",
        """n = Shape<end=1>(x)  m = Shape<start=2, end=3>(x)  flat = Concat<axis=0>([-1], m, [4])  back = Concat<axis=0>(n, [2,4], m)
        r = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(r)  y = Reshape(t, back)""",
        "y = Transpose<perm=[0,1,3,2]>(x)",
    ),
    Case(
        "transpose_without_reshapes",
        "float[N,2,M,4] old, float[N,2,K,4] new",
        """x = Concat<axis=2>(old, new)  n = Shape<end=1>(x)  m = Shape<start=2, end=3>(x)
        flat = Concat<axis=0>([-1], m, [4])  back = Concat<axis=0>(n, [2,4], m)
        r = Reshape(x, flat)  t = Transpose<perm=[0,2,1]>(r)  y = Reshape(t, back)""",
        "x = Concat<axis=2>(old, new)  y = Transpose<perm=[0,1,3,2]>(x)",
    ),
    Case("cancel_transposes", X, "t = Transpose(x)  y2 = Relu(t)  y = Transpose(y2)"),
    Case("cancel_transposes", "float[N,3] x, float[N] z", "t = Transpose(x)  a = Add(t, z)  y = Transpose(a)"),
    Case("cancel_transposes_around_functions", X, "t = Transpose(x)  s = Sigmoid(t)  c = Clip(s, 0.3, 0.6)  y = Transpose(c)", "s = Sigmoid(x)  y = Clip(s, 0.3, 0.6)"),
    Case("cancel_transposes_around_functions", X, "y2 = Transpose(x)  s = Exp(y2)  y = Transpose(s)"),
    Case("share_transpose", XZ, "a = Transpose(x)  b = Transpose(z)  y = Sub(a, b)", "s = Sub(x, z)  y = Transpose<perm=[2,1,0]>(s)"),
    Case("share_transpose", XZ, "a = Transpose(x)  b = Transpose(z)  y = Concat<axis=0>(a, b)", "c = Concat<axis=2>(x, z)  y = Transpose<perm=[2,1,0]>(c)"),
    Case("share_transpose", "float[3,3,3] x, float[3,3,3] z", "a = Transpose(x)  b = Transpose<perm=[1,0,2]>(z)  y = Add(a, b)"),
    Case("remove_whole_slice", X, "y = Slice(x, [0,-4], [END,9], [0,2])", SAME),
    Case("remove_whole_slice", X, "n = Shape<end=1>(x)  y = Slice(x, [0], n)", SAME),
    Case("remove_whole_slice", X, "y = Slice(x, [0], [3], [0])"),
    Case("merge_slices", X, "t = Slice(x, [1], [END], [0])  y = Slice(t, [-3], [-1], [-1])", "y = Slice(x, [1,-3], [END,-1], [0,2])"),
    Case("merge_slices", X, "t = Slice<starts=[1], ends=[3], axes=[0]>(x)  y = Slice<starts=[1], ends=[9], axes=[0]>(t)", "y = Slice<starts=[2], ends=[3], axes=[0]>(x)", 9),
    Case("merge_slices", X, "t = Slice(x, [1], [END], [0])  y = Slice(t, [-2], [END], [0])"),
    Case("slices_to_split", X, "y2 = Slice(x, [1], [END], [2])  y = Slice(x, [0], [1], [-1])", "y, y2 = Split<axis=2>(x, [1,3])"),
    Case("slices_to_split", X, "y = Slice(x, [0], [2], [2])  y2 = Slice(x, [1], [4], [2])"),
    Case("slices_to_split", X, "y = Slice(x, [0], [1], [0])  y2 = Slice(x, [1], [END], [0])"),
    Case("remove_whole_gather", X, "y = Gather<axis=1>(x, [0,1,2])", SAME),
    Case("remove_whole_gather", X, "y = Gather<axis=1>(x, [0,2,1])"),
    Case("gather_keeping_axis", X, "g = Gather<axis=1>(x, -1)  y = Unsqueeze(g, [1])", "y = Gather<axis=1>(x, [-1])"),
    Case("gather_keeping_axis", X, "g = Gather<axis=1>(x, -1)  y = Unsqueeze(g, [2])"),
    Case("remove_single_operand", X, "c = Concat<axis=0>(x)  y = Mean(c)", SAME),
    Case("remove_single_operand", X, "y = Sum(x, x)"),
    Case("remove_single_split", X, "y = Split<num_outputs=1>(x)", SAME),
    Case("remove_single_split", X, "y, unread = Split<axis=2, num_outputs=2>(x)"),
    Case("drop_empty_parts", "float[N,3] x, float[N,0] z", "y = Concat<axis=1>(z, x, z)", SAME),
    Case("drop_empty_parts", "float[0,3] x, float[0,2] z", "y = Concat<axis=1>(x, z)"),
    Case("merge_concats", XZ, "a = Concat<axis=-1>(x, z)  b = Concat<axis=2>(z, a)  y = Concat<axis=2>(b, x)", "y = Concat<axis=2>(z, x, z, x)"),
    Case("merge_concats", XZ, "a = Concat<axis=1>(x, z)  b = Concat<axis=1>(z, x)  y = Concat<axis=2>(a, b)"),
    Case("cancel_split_concat", X, "a, b = Split<axis=2>(x, [1,3])  y = Concat<axis=-1>(a, b)", SAME),
    Case("cancel_split_concat", X, "a, b = Split<axis=2>(x, [1,3])  y = Concat<axis=2>(b, a)"),
    Case("cancel_concat_split", XZ, "c = Concat<axis=1>(x, z)  a, b = Split<axis=1>(c, [3,3])  y = Sub(b, a)", "y = Sub(z, x)"),
    Case("cancel_concat_split", XZ, "c = Concat<axis=1>(x, z)  y, y2 = Split<axis=1>(c, [2,4])"),
    Case("remove_single_tile", X, "y = Tile(x, [1,1,1])", SAME),
    Case("remove_single_tile", X, "y = Tile(x, [2,1,1])"),
    Case("merge_expands", "float[1] x", "e = Expand(x, [3])  y = Expand(e, [2,3])", "y = Expand(x, [2,3])"),
    Case("merge_expands", "float[1] x", "e = Expand(x, [3])  y = Expand(e, [2,1])"),
    Case("broadcast_instead_of_expand", "float[N,3] x, float[3] z", "s = Shape(x)  e = Expand(z, s)  y = Div(e, x)", "y = Div(z, x)"),
    Case("broadcast_instead_of_expand", X, "s = Shape(x)  k = ConstantOfShape<value=float[1]{2}>(s)  y = Sub(k, x)", "y = Sub(2.0, x)"),
    Case("broadcast_instead_of_expand", "float[N,3] x, float[3] z", "s = Shape(x)  e = Expand(z, s)  y = Add(e, z)"),
    Case("broadcast_instead_of_expand", "float[N,3] x, bool[1] c, float[1] z", "s = Shape(x)  e = Expand(c, s)  y = Where(e, x, z)"),
    Case("fold_pad", "float[N,2,L] x", "p = Pad(x, [0,0,1,0,0,1])  y = AveragePool<kernel_shape=[2]>(p)"),
    Case("remove_same_resize", IMAGE, "y = Resize(x, , [1.0,1.0,1.0,1.0])", SAME),
    Case("remove_same_resize", IMAGE, "y = Resize(x, , [1.0,1.0,1.1,1.1])"),
    Case("remove_zero_pad", X, 'y = Pad<mode="edge">(x, [0,0,0,0,0,0])', SAME),
    Case("remove_zero_pad", X, "y = Pad(x, [0,1,0,0,-1,0])"),
    # onnxruntime's own folding makes the original unloadable.
    Case("widen_pad_axes", X, "a = Cast<to=6>([-1])  y = Pad(x, [1,2], 5.0, a)", "y = Pad(x, [1,2], 5.0, [-1])", fusions_hold=False),
    Case("widen_pad_axes", X, "y = Pad(x, [1,2], 5.0, [-1])"),
    Case("merge_pads", X, "p = Pad(x, [1,2], 5.0, [-1])  y = Pad(p, [0,1,1,0,0,0], 5.0)", "y = Pad(x, [0,1,2,0,0,2], 5.0)"),
    Case("merge_pads", X, "p = Pad<pads=[0,0,1,0,0,0]>(x)  y = Pad<pads=[0,1,1,0,0,0]>(p)", "y = Pad<pads=[0,1,2,0,0,0]>(x)", 9),
    Case("merge_pads", X, "p = Pad(x, [0,0,1,0,0,0], -0.0)  y = Pad(p, [0,0,1,0,0,0])"),
    Case("merge_pads", X, "p = Pad(x, [0,0,-1,0,0,0])  y = Pad(p, [0,0,1,0,0,0])"),
    Case("fold_pad", IMAGE, "p = Pad(x, [0,0,1,0,0,0,2,3])  y = Conv<pads=[1,1,1,1]>(p, W3x2x3x3)", "y = Conv<pads=[2,1,3,4]>(x, W)"),
    Case("fold_pad", IMAGE, f"p = Pad(x, {RING})  y = AveragePool<kernel_shape=[3,3]>(p)", "y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>(x)"),
    Case("fold_pad", IMAGE, f"p = Pad(x, {RING}, low)  y = MaxPool<kernel_shape=[2,2]>(p)", "y = MaxPool<kernel_shape=[2,2], pads=[1,1,1,1]>(x)", constants={"low": f32(-INF)}),
    Case("fold_pad", IMAGE, f"p = Pad(x, {RING})  y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(p)"),
    Case("fold_pad", IMAGE, f"p = Pad(x, {RING})  y = AveragePool<kernel_shape=[1,1]>(p)"),
    Case("fold_pad", IMAGE, f'p = Pad<mode="reflect">(x, {RING})  y = Conv(p, W3x2x3x3)'),
    Case("fold_pad", IMAGE, f'p = Pad(x, {RING})  y = Conv<auto_pad="SAME_UPPER">(p, W3x2x3x3)'),
    Case("fold_pad", IMAGE, "p = Pad(x, [0,1,0,0,0,0,0,0])  y = Conv(p, W3x3x3x3)"),
]  # fmt: skip


@each(CASES)
def test_rule(case):
    case.check()

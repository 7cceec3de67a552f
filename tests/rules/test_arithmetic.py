"""Neutral operands, choices, clips, reductions and sequences."""

import numpy as np

from tests.rules.harness import Case, each
from tests.support import INF, f32

X = "float[N,3] x"
XZ = "float[N,3] x, float[N,3] z"
INTS = "bool[N] c, int32[N] x, int32[N] z"
SAME = "y = Identity(x)"
YES = {"yes": np.array(True)}

CASES = [
    Case("remove_neutral_operand", X, "a = Mul([1.0,1.0,1.0], x)  b = Div(a, 1.0)  c = Sub(b, 0.0)  d = Pow(c, 1.0)  y = Add(-0.0, d)", SAME),
    Case("remove_neutral_operand", "int64[N] x", "y = Add(0, x)", SAME),
    Case("remove_neutral_operand", "bool[N] x", "y = And(yes, x)", SAME, constants=YES),
    Case("remove_neutral_operand", X, "y = Add(x, 0.0)  y2 = Sub(x, -0.0)  y3 = Sub(0.0, x)  y4 = Div(1.0, x)"),
    Case("remove_neutral_operand", "float[N] x", "y = Mul(x, [1.0,1.0])"),
    Case("remove_unseen_zero", X, "a = Add(x, 0.0)  y = Softmax(a)", "y = Softmax(x)"),
    Case("remove_unseen_zero", X, "a = Add(x, 0.0)  y = Reciprocal(a)"),
    Case("remove_double_negation", X, "n = Neg(x)  y = Neg(n)", SAME),
    Case("remove_double_negation", X, "n = Abs(x)  y = Neg(n)"),
    Case("remove_repetition", X, "r = Relu(x)  y = Relu(r)", "y = Relu(x)"),
    Case("remove_repetition", X, "r = Floor(x)  y = Abs(r)"),
    Case("merge_integer_constants", "int64[N] x", "a = Add(x, END)  y = Add(3, a)", "y = Add(x, -9223372036854775806)"),
    Case("merge_integer_constants", X, "a = Add(x, 1.0e8)  y = Add(a, -1.0e8)"),
    Case("merge_scales", X, "a = Mul(x, 3.0)  y = Mul(0.5, a)", "y = Mul(x, 1.5)"),
    Case("merge_scales", X, "a = Mul(x, 1.0e30)  y = Mul(a, 1.0e-30)"),
    Case("divide_by_root", XZ, "s = Sqrt(z)  r = Div(1.0, s)  y = Mul(r, x)", "s = Sqrt(z)  y = Div(x, s)"),
    Case("divide_by_root", XZ, "r = Reciprocal(z)  y = Mul(x, r)"),
    Case("remove_dropout", X, "y, mask = Dropout<ratio=0.4>(x)", SAME, 7),
    Case("remove_dropout", X, "y, y2 = Dropout(x)"),
    Case("remove_dropout", X, "y = Dropout(x, 0.0, yes)", constants=YES),
    Case("simplify_where", INTS, "n = Not(c)  y = Where(n, x, z)", "y = Where(c, z, x)"),
    Case("simplify_where", INTS, "w = Where(yes, x, z)  y = Where(c, w, x)", SAME, constants=YES),
    Case("simplify_where", "int32[1] x, int32[N] z", "y = Where(yes, x, z)", constants=YES),
    Case("simplify_float_where", XZ, "y = Where(yes, x, z)", SAME, constants=YES),
    Case("simplify_float_where", "bool[N,1,1] c, float[3] x", "y = Where(c, x, x)"),
    Case("merge_clips", X, "a = Clip(x, -1.0, 2.0)  y = Clip(a, -3.0, 0.5)", "y = Clip(x, -1.0, 0.5)"),
    Case("merge_clips", X, "a = Relu(x)  y = Clip(a, , 6.0)", "y = Clip(x, 0.0, 6.0)"),
    Case("merge_clips", X, "a = Clip<max=6.0>(x)  y = Relu(a)", "y = Clip<min=0.0, max=6.0>(x)", 9),
    Case("merge_clips", X, "a = Clip(x, -2.0, -1.0)  y = Relu(a)"),
    Case("merge_clips", X, "a = Clip(x, -1.0)  y = Clip(a, -2.0, top)", constants={"top": f32(INF)}),
    Case("min_max_to_clip", X, "a = Min(x, 0.5)  y = Max(-0.5, a)", "y = Clip(x, -0.5, 0.5)"),
    Case("min_max_to_clip", X, "a = Min(x, -0.5)  y = Max(a, 0.5)"),
    Case("remove_single_extreme", "float[N,1] x", "y = ReduceMax<keepdims=0>(x, [1])", "y = Squeeze(x, [1])"),
    Case("remove_single_extreme", "float[N,1] x", "y = ReduceMax(x)"),
    Case("remove_single_sum", "float[N,1] x", "y = ReduceMean<axes=[-1]>(x)", SAME, 13),
    Case("remove_single_sum", X, "y = ReduceSum<noop_with_empty_axes=1>(x)", SAME),
    Case("remove_single_sum", "float[N,1] x", "y = ReduceSumSquare(x, [1])"),
    Case("reduce_to_final_shape", X, "r = ReduceL2<keepdims=0>(x, [1])  y = Unsqueeze(r, [1])", "y = ReduceL2<keepdims=1>(x, [1])"),
    Case("reduce_to_final_shape", "float[N,3,4,5] x", "r = ReduceMean(x, [2,3])  y = Flatten(r)", "y = ReduceMean<keepdims=0>(x, [2,3])"),
    Case("reduce_to_final_shape", X, "r = ReduceSum<keepdims=0>(x, [1])  y = Unsqueeze(r, [0])"),
    Case("merge_reductions", "float[N,3,4] x", "r = ReduceMean<keepdims=0>(x, [1])  y = ReduceMean<keepdims=0>(r, [1])", "y = ReduceMean<keepdims=0>(x, [1,2])"),
    Case("merge_reductions", "float[N,M,4] x", "r = ReduceSum(x, [1])  y = ReduceSum(r, [2])"),
    Case("merge_reductions", "float[N,30,40] x", "r = ReduceMean(x, [1])  y = ReduceMean(r, [2])"),
    Case("merge_scales", X, "a = Mul(x, 0.1)  b = Mul(a, 30.0)  y = Cast<to=7>(b)"),
    Case("merge_reductions", "float[N,3,4] x", "r = ReduceSum(x, [1])  y = ReduceMean(r, [2])"),
    Case("pick_from_sequence", XZ, "s = SequenceConstruct(x, z, x)  y = SequenceAt(s, -2)", "y = Identity(z)"),
    Case("pick_from_sequence", XZ + ", int64 i", "s = SequenceConstruct(x, z, x)  y = SequenceAt(s, i)"),
    Case("count_sequence", XZ, "s = SequenceConstruct(x, z)  y = SequenceLength(s)", "y = Identity(2)"),
    Case("count_sequence", X, "s = SplitToSequence(x)  y = SequenceLength(s)"),
    Case(
        "edit_sequence",
        XZ,
        "e = SequenceEmpty()  a = SequenceInsert(e, x)  b = SequenceInsert(a, z, -1)  c = SequenceInsert(b, z)  d = SequenceErase(c, 0)  y = ConcatFromSequence<axis=0>(d)",
        "y = Concat<axis=0>(x, z)",
    ),
    Case("edit_sequence", XZ + ", int64 i", "s = SequenceConstruct(x, x)  t = SequenceInsert(s, z, i)  y = SequenceAt(t, 0)"),
    Case("concat_sequence", X, "s = SequenceConstruct(x)  y = ConcatFromSequence<axis=-1, new_axis=1>(s)", "y = Unsqueeze(x, [-1])"),
    Case("concat_sequence", XZ, "s = SequenceConstruct(x, z)  y = ConcatFromSequence<axis=0, new_axis=1>(s)"),
    Case("split_to_tensors", X, "s = SplitToSequence<axis=1>(x, 2)  y = SequenceAt(s, 0)  y2 = SequenceAt(s, 1)", "y, y2 = Split<axis=1>(x, [2,1])"),
    Case("split_to_tensors", X, "s = SplitToSequence<axis=-1, keepdims=0>(x)  y = SequenceAt(s, 2)", "a, b, c = Split<axis=1, split=[1,1,1]>(x)  y = Squeeze<axes=[1]>(c)", 11),
    Case("split_to_tensors", X, "s = SplitToSequence(x, 2)  y = SequenceAt(s, 0)"),
]  # fmt: skip


@each(CASES)
def test_rule(case):
    case.check()

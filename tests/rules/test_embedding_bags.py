"""Loops over bags, as PyTorch's two exporters write them and as others might."""

import sys

import numpy as np
import pytest
from onnx.helper import make_tensor_value_info

import onnxopt
from benchmarks.run_memory import run_mebibytes
from onnxopt.runtime.library import find_library
from tests.jagged.bag_cases import LENGTHS
from tests.rules.harness import parse
from tests.support import INF, NAN, assert_holds, assert_same, f32, ops, optimized, rand, session

pytestmark = pytest.mark.sampled(5)

CPU = ["CPUExecutionProvider"]
INPUTS = "int64[N] indices, int64[M] offsets, float[N] weights"
TABLE = rand(9, 4)
TABLE[1, :2] = INF, -INF

# TorchScript: a counted Loop that stacks its rows.
COUNTED = """all_ends = Slice(offsets, [1], [END])  size = Shape(all_ends)  bags = Gather(size, 0)
    y = Loop(bags, "") <body = b (int64 i, bool going) => (bool again, float[4] row) {
        again = Identity(going)
        s = Gather(offsets, i)  start = Unsqueeze(s, [0])  e = Gather(all_ends, i)  end = Unsqueeze(e, [0])
        ids = Slice(indices, start, end, [0])  rows = Gather(table, ids)
        row = ReduceSum<keepdims=0>(rows, [0]) }>"""
WEIGHTED = COUNTED.replace(
    "row = ReduceSum<keepdims=0>(rows,",
    "w = Slice(weights, start, end)  column = Unsqueeze(w, [1])  scaled = Mul(rows, column)  row = ReduceSum<keepdims=0>(scaled,",
)
# Dynamo: a while Loop that fills a sequence, from rows that were all gathered before.
WHILE = """n = Shape(indices)  ones = Expand([1.0], n)  column = Unsqueeze(ones, [1])
    gathered = Gather(table, indices)  matrix = Mul(gathered, column)
    size = Size(offsets)  bags = Sub(size, 1)  any = Less(0, bags)  empty = SequenceEmpty()
    filled, counted = Loop(, any, empty, 0) <body = b (int64 unused, bool going, seq(float[1,4]) before, int64 i) => (bool again, seq(float[1,4]) after, int64 next) {
        at = Reshape(i, [-1])  at1 = Add(at, 1)  at2 = Add(at, 2)
        start = Slice(offsets, at, at1)  end = Slice(offsets, at1, at2)  none = Equal(start, end)
        row = If(none) <then_branch = t () => (float[1,4] zeros) { zeros = Expand([0.0], [1, 4]) },
            else_branch = e () => (float[1,4] pooled) { POOL }>
        after = SequenceInsert(before, row)  next = Add(i, 1)  again = Less(next, bags) }>
    y = ConcatFromSequence<axis=0>(filled)"""
SUM = "rows = Slice(matrix, start, end)  pooled = ReduceSum(rows, [0])"
IS_LAST = "final = Sub(bags, 1)  last = Equal(i, final)"
# Its last bag is divided by, or reaches to, the number of indices, whatever the last offset says.
MEAN = f"""rows = Slice(matrix, start, end)  {IS_LAST}
    pooled = If(last) <else_branch = e2 () => (float[1,4] mean) {{ mean = ReduceMean(rows, [0]) }},
        then_branch = t2 () => (float[1,4] ended) {{ sum = ReduceSum(rows, [0])  rest = Sub(n, start)  some = Greater(rest, 0)
            ended = If(some) <else_branch = e3 () => (float[1,4] same) {{ same = Identity(sum) }},
                then_branch = t3 () => (float[1,4] share) {{ by = Cast<to=1>(rest)  share = Div(sum, by) }}> }}>"""
MAX = f"""{IS_LAST}  rows = If(last) <then_branch = t2 () => (float[?,4] tail) {{ tail = Slice(matrix, start, n) }},
    else_branch = e2 () => (float[?,4] part) {{ part = Slice(matrix, start, end) }}>  pooled = ReduceMax(rows, [0])"""
WHILE_SUM = WHILE.replace("POOL", SUM)

LOOPS = {
    "counted": COUNTED,
    "counted weighted": WEIGHTED,
    "counted mean": COUNTED.replace("ReduceSum", "ReduceMean"),
    "counted max": COUNTED.replace("ReduceSum", "ReduceMax"),
    "counted, by i + 1": COUNTED.replace("e = Gather(all_ends, i)", "j = Add(1, i)  e = Gather(offsets, j)"),
    "counted, fewer bags than offsets": COUNTED.replace("bags = Gather(size, 0)", "most = Gather(size, 0)  bags = Div(most, 2)"),
    "counted, from the second offset": COUNTED.replace("offsets", "later").replace("all_ends =", "later = Slice(offsets, [1], [END])  all_ends ="),
    "while": WHILE_SUM,
    "while weighted": WHILE_SUM.replace("Unsqueeze(ones,", "Unsqueeze(weights,"),
    "while mean": WHILE.replace("POOL", MEAN),
    "while max": WHILE.replace("POOL", MAX),
    "while, with another row for an empty bag": WHILE_SUM.replace("Expand([0.0]", "Expand([7.0]"),
    "while, with one weight for all": WHILE_SUM.replace("Unsqueeze(ones, [1])", "ReduceSum(weights_column)").replace("ones =", "weights_column = Unsqueeze(weights, [1])  ones ="),
}  # fmt: skip
MISSES = {
    "every other row": COUNTED.replace("start, end, [0])", "start, end, [0], [2])"),
    "overlapping bags": COUNTED.replace("Slice(offsets, [1]", "Slice(offsets, [2]"),
    "other ends": COUNTED.replace("all_ends = Slice(offsets,", "twice = Add(offsets, offsets)  all_ends = Slice(twice,"),
    "another reduction": COUNTED.replace("ReduceSum", "ReduceL1"),
    "rows that are changed": COUNTED.replace("rows = Gather(table, ids)", "raw = Gather(table, ids)  rows = Relu(raw)"),
    "a weighted mean": WEIGHTED.replace("ReduceSum", "ReduceMean"),
    "a weighted sum that is divided": WEIGHTED.replace("row = ReduceSum<keepdims=0>(scaled, [0])", "sum = ReduceSum<keepdims=0>(scaled, [0])  row = Div(sum, 3.0)"),
    "weights of another bag": WEIGHTED.replace("w = Slice(weights, start, end)", "count = Sub(end, start)  w = Slice(weights, [0], count)"),
    "an early end": COUNTED.replace("again = Identity(going)", "again = Less(i, 2)"),
    "a step of two": WHILE_SUM.replace("next = Add(i, 1)", "next = Add(i, 2)"),
    "a start at one": WHILE_SUM.replace("empty, 0)", "empty, 1)"),
    "rows put in front": WHILE_SUM.replace("(before, row)", "(before, row, 0)"),
    "rows joined sideways": WHILE_SUM.replace("ConcatFromSequence<axis=0>", "ConcatFromSequence<axis=1>"),
    "another condition": WHILE_SUM.replace("Equal(start, end)", "Equal(start, at)"),
    "another last bag": WHILE.replace("POOL", MAX.replace("Sub(bags, 1)", "Sub(bags, 2)")),
    "a counter that is read": WHILE_SUM + "  y2 = Neg(counted)",
    "weights by column": WHILE_SUM.replace("Unsqueeze(ones, [1])", "Identity(W1x4)"),
}  # fmt: skip


def loop(text, inputs=INPUTS, opset=18, table=TABLE):
    subject = parse(inputs, text, opset, table=table)
    for info in subject.graph.output:
        matrix = info.name == "y"
        info.type.tensor_type.elem_type = subject.graph.initializer[0].data_type if matrix else 7
        info.type.tensor_type.shape.SetInParent()
        for _ in range(2 * matrix):
            info.type.tensor_type.shape.dim.add()
    return subject


def feeds(original):
    """Also offsets and indices that PyTorch refuses, as long as the Loop takes them."""
    random, loaded, found = np.random.default_rng(0), session(original), []
    loose = [9, 3, -4, 99, -99, 7, 7]
    for offsets in ([0, 3, 3, 4, 50, 60], [0, 0, 0, 60], [2, 5, 9, 12], loose, loose * 3):
        feed = {
            "indices": random.integers(-9, 9, 60),
            "offsets": np.array(offsets),
            "weights": rand(60),
        }
        found.append(feed)
    found.append({"indices": np.zeros(0, int), "offsets": np.zeros(4, int), "weights": f32([])})
    for feed in found:
        try:
            loaded.run(None, feed)
        except Exception:  # not a valid input
            continue
        yield feed


@pytest.mark.parametrize("custom_ops", [False, True])
@pytest.mark.parametrize("name", LOOPS)
def test_a_loop_over_bags_goes(name, custom_ops):
    original = loop(LOOPS[name])
    valid = list(feeds(original))
    assert len(valid) == 6
    result = assert_holds(original, valid, options={"custom_ops": custom_ops})
    assert (ops(result)["Loop"], ops(result)["EmbeddingBag"]) == (0, custom_ops)
    assert [entry.domain for entry in result.opset_import] == ["", *["ai.onnxopt"] * custom_ops]
    for feed in valid:
        assert_same(
            session(original).run(None, feed),
            onnxopt.session(result, providers=CPU).run(None, feed),
        )


@pytest.mark.parametrize("name", MISSES)
def test_a_near_miss_stays(name):
    original = loop(MISSES[name])
    assert list(feeds(original))
    for custom_ops in (False, True):
        assert ops(optimized(original, custom_ops=custom_ops))["Loop"] == 1


@pytest.mark.parametrize("custom_ops", [False, True])
@pytest.mark.parametrize("offsets", [[], [0]])
def test_no_bag_gives_no_row(offsets, custom_ops):
    feed = {"indices": np.arange(3), "offsets": np.array(offsets, int), "weights": rand(3)}
    result = optimized(loop(COUNTED), custom_ops=custom_ops)
    assert (
        session(result).run(None, feed)[0].shape
        == session(loop(COUNTED)).run(None, feed)[0].shape
        == (0, 4)
    )


def test_constant_offsets_and_a_few_bags():
    def result(bags, **options):
        original = loop(
            f"offsets = Identity({[*range(0, 2 * bags + 1, 2)]})  {COUNTED}", "int64[N] indices"
        )
        return ops(assert_holds(original, [{"indices": np.arange(40) % 9}], options=options))

    assert (result(3)["Loop"], result(8)["Loop"]) == (1, 0)
    assert result(3, custom_ops=True) == {"EmbeddingBag": 1}


@pytest.mark.parametrize(("dtype", "name", "ours"), [("e", "float16", 1), ("d", "double", 0)])
def test_other_dtypes(dtype, name, ours):
    original = loop(COUNTED.replace("float[4]", f"{name}[4]"), table=TABLE.astype(dtype))
    for custom_ops in (False, True):
        found = ops(assert_holds(original, feeds(original), options={"custom_ops": custom_ops}))
        assert (found["Loop"], found["EmbeddingBag"]) == (0, ours * custom_ops)


def test_a_sum_that_stays_wider_than_its_table_is_not_rounded():
    text = WHILE_SUM.replace("Mul(gathered, column)", "Cast<to=1>(gathered)")
    wide, narrow = (
        loop(t, table=TABLE.astype("e"))
        for t in (text, text.replace(" y =", " joined =") + "  y = Cast<to=10>(joined)")
    )
    wide.graph.output[0].type.tensor_type.elem_type = 1
    assert ops(optimized(wide, custom_ops=True))["Loop"] == 1
    assert ops(assert_holds(narrow, feeds(narrow), options={"custom_ops": True})) == {
        "EmbeddingBag": 1
    }


def test_weights_that_are_known_to_be_too_many_stay():
    original = loop(WEIGHTED, "int64[12] indices, int64[M] offsets, float[15] weights")
    assert ops(optimized(original, custom_ops=True))["Loop"] == 1


def test_the_check_has_empty_bags():
    original, changed = (loop(WHILE_SUM.replace("[0.0]", fill)) for fill in ("[0.0]", "[7.0]"))
    assert onnxopt.verify(original, changed).verdict == "differ"


def test_the_report_says_when_the_flag_would_help():
    notes = [
        onnxopt.optimize(loop(WHILE_SUM), custom_ops=flag).report["notes"] for flag in (False, True)
    ]
    assert notes[0][0].startswith("--custom-ops would turn 1 EmbeddingBag loop of")
    assert notes[1] == onnxopt.optimize(loop(MISSES["another reduction"])).report["notes"] == []


@pytest.mark.parametrize("text", [WEIGHTED, WHILE_SUM], ids=["counted", "while"])
def test_the_check_reaches_every_row_of_the_table(text):
    table = rand(40, 4)
    changed = table.copy()
    changed[37] += 1
    original = loop(text, "int64[N] indices, int64[M] offsets, float[K] weights", table=table)
    result = optimized(loop(text, table=changed), custom_ops=True)
    assert onnxopt.verify(original, optimized(original, custom_ops=True)).verdict == "agree"
    assert onnxopt.verify(original, result).verdict == "differ"


@pytest.mark.skipif(find_library() is None, reason="the op library was not built")
def test_the_check_runs_the_kernels_too():
    """This node lies about its mode, which only its kernel reads."""
    original = loop(WHILE_SUM, table=rand(9, 4))
    result = optimized(original, custom_ops=True)
    (mode,) = (a for a in result.graph.node[0].attribute if a.name == "mode")
    mode.s = b"max"
    assert onnxopt.verify(original, result).verdict == "differ"


def lists(lengths, rows=9):
    offsets = np.cumsum([0, *lengths])
    indices = np.random.default_rng(0).integers(0, rows, offsets[-1])
    return {"indices": indices, "offsets": offsets, "weights": np.ones(len(indices), "f")}


def assert_same_with_either_flag(original, feed, exact=False):
    """With onnxruntime's own optimizations, and on the kernels too. Returns the results' ops."""
    expected, found = session(original).run(None, feed), []
    for custom_ops in (False, True):
        result = optimized(original, custom_ops=custom_ops)
        for loaded in (session(result), onnxopt.session(result, providers=CPU)):
            assert_same(expected, loaded.run(None, feed), exact)
        found.append(ops(result))
    return found


@pytest.mark.sampled(11)
@pytest.mark.parametrize("lengths", LENGTHS.values(), ids=LENGTHS)
@pytest.mark.parametrize(
    ("name", "opset"),
    [("counted weighted", 13), ("counted max", 18), ("while mean", 18), ("while max", 21)],
)
def test_every_distribution_of_lengths(name, opset, lengths):
    table = np.round(8 * rand(9, 4))  # whose sums are exact in any order
    table[1, :2] = INF, -INF
    assert_same_with_either_flag(loop(LOOPS[name], opset=opset, table=table), lists(lengths))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize("lengths", [[1000] * 500, [500_000] + [1] * 2000], ids=["long", "skewed"])
def test_the_standard_ops_hold_few_rows_at_a_time(lengths):
    result = optimized(loop(COUNTED.replace("float[4]", "float[64]"), table=rand(9, 64)))
    assert not ops(result)["Loop"]
    assert run_mebibytes(result, lists(lengths)) < 16  # of 122 for all the rows


@pytest.mark.parametrize("lengths", [[200] * 50, [300_000, 1000]], ids=["short", "long"])
def test_rounding_stays_at_the_level_of_the_loop(lengths):
    table, feed = 1000 + rand(9, 4), lists(lengths)
    original = loop(COUNTED, table=table)
    exact = np.add.reduceat(table[feed["indices"]].astype("d"), feed["offsets"][:-1])
    before, after = (
        np.abs(session(subject).run(None, feed)[0] - exact).max()
        for subject in (original, optimized(original))
    )
    assert after <= 2 * before


@pytest.mark.parametrize("name", ["counted max", "while max"])
@pytest.mark.parametrize("is_fed", [False, True])
def test_a_maximum_that_may_meet_a_nan_stays(name, is_fed):
    table = rand(100_000, 4)
    table[77_777] = NAN
    feed = lists([3, 1, 0] * 4) | {"indices": np.tile([1, 77_777, 2, 77_777], 4)}
    original = loop(LOOPS[name], table=rand(100_000, 4) if is_fed else table)
    if is_fed:
        original.graph.input.append(make_tensor_value_info("table", 1, table.shape))
        feed["table"] = table
    assert [found["Loop"] for found in assert_same_with_either_flag(original, feed)] == [1, 1]


def test_an_empty_bag_keeps_its_negative_zero():
    original = loop(WHILE_SUM.replace("Expand([0.0]", "Expand([-0.0]"))
    assert_same_with_either_flag(original, lists([1, 0, 1]), exact=True)


def test_a_long_float16_bag_is_not_counted_in_float16():
    text = COUNTED.replace("float[4]", "float16[4]").replace(
        "row = ReduceSum<keepdims=0>(rows, [0])",
        "sum = ReduceSum<keepdims=0>(rows, [0])  by = Cast<to=10>(4.0)  row = Div(sum, by)",
    )
    assert_same_with_either_flag(loop(text, table=np.full((9, 4), 0.25, "e")), lists([70_000, 2]))


def test_float_weights_on_a_float16_table_stay():
    text = WHILE.replace("Mul(gathered, column)", "Cast<to=1>(gathered)").replace(
        "POOL",
        """rows = Slice(matrix, start, end)  w = Slice(weights, start, end)  by = Unsqueeze(w, [1])
        scaled = Mul(rows, by)  pooled = ReduceSum(scaled, [0])""",
    )
    text = text.replace(" y =", " joined =") + "  y = Cast<to=10>(joined)"
    assert_same_with_either_flag(loop(text, table=TABLE.astype("e")), lists([3, 0, 2]))


@pytest.mark.parametrize("count", [24, 27, 40])
def test_weights_need_only_reach_to_the_last_bag(count):
    feed = lists([3, 0] * 8) | {"indices": np.arange(30) % 9, "weights": rand(count)}
    original = loop(WEIGHTED)  # where one name stands for both sizes
    assert [found["Loop"] for found in assert_same_with_either_flag(original, feed)] == [0, 0]


@pytest.mark.parametrize("opset", [13, 18])
def test_offsets_just_past_int32(opset):
    """onnxruntime's Min, Max and ReduceMax take such an int64 for negative."""
    feed = lists([60]) | {"offsets": np.array([0, 3 * 10**9, 5, 2**31, -3 * 10**9, 9] * 3)}
    original = loop(WEIGHTED, opset=opset)
    assert_same_with_either_flag(original, feed)


@pytest.mark.parametrize(("avoided", "loops"), [("Loop", 0), ("Scan", 1), ("Compress", 1)])
def test_the_loop_stays_where_an_op_in_its_place_is_avoided(avoided, loops):
    result = assert_holds(loop(COUNTED), [lists([2, 0, 1])], options={"avoid_ops": avoided})
    assert ops(result)["Loop"] == loops

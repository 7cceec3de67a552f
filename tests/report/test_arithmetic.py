"""Multiply-adds are counted exactly where the shapes tell them, and bounded elsewhere."""

import numpy as np
import pytest

import onnxopt
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.report import summary, wording
from onnxopt.report.arithmetic import count_arithmetic
from onnxopt.report.workload import describe_total
from onnxopt.storage.reader import read_model
from tests.support import f32, i64, model, rand

W, V = rand(8, 8), rand(8, 2)
ROW = 8 * 8  # the multiply-adds of one row with W
SELECTING = """(float[N,8] x, bool[N] keep) => (y) {
    where = NonZero(keep)  rows = Squeeze(where, zero)  kept = Gather(x, rows)  y = MatMul(kept, w) }"""
BRANCHING = """(float[N,8] x, bool c) => (y) {
    y = If(c) <then_branch = a() => (p) { p = MatMul(x, w) },
               else_branch = b() => (q) { q = MatMul(x, v) }> }"""


def counted(text, observed=None, **options):
    """Return the least and the most, for 5 rows."""
    ir, _ = read_model(model(text, w=W, v=V, zero=i64([0]), **options))
    observe = observed and (lambda names: {name: observed[name] for name in names})
    found = describe_total(count_arithmetic(ir, {"x": (5, 8), "keep": (5,)}, observe))
    is_exact = found["at_least"] == found["at_most"]
    assert found["multiply_adds"] == (found["at_least"] if is_exact else None)
    return found["at_least"], found["at_most"]


def test_selected_rows_are_bounded_until_a_run_shows_them():
    assert counted(SELECTING) == (0, 5 * ROW)
    assert counted(SELECTING, {"where": np.zeros((1, 3), int)}) == (3 * ROW, 3 * ROW)


@pytest.mark.parametrize(
    ("keys", "tables", "least", "most"),
    [
        ([0, 1], [0, 0], 8, 8),
        ([0, 1], [0, 1], 2, 8),
        ([0, 0, 1, 1], [0, 1, 1, 0], 10, 10),
        ([1, 1], [0, 1], 0, 10),
    ],
    ids=["one width", "two widths", "equal sums", "a key without features"],
)
def test_a_batch_of_bags_is_exact_only_if_its_keys_are_equally_wide(keys, tables, least, most):
    text = f"""(int64[5] ids, int64[3] offsets) => (y) {{
        y = ai.onnxopt.BatchedEmbeddingBag<key_count=2, keys={keys}, tables={tables},
            modes={[0] * len(keys)}, bits=[32, 32]>(ids, offsets, , w, v) }}"""
    assert counted(text, domains={"ai.onnxopt": 1}) == (5 * least, 5 * most)


def test_an_if_counts_its_heavier_branch_until_a_run_shows_the_condition():
    assert counted(BRANCHING) == (0, 5 * ROW)
    assert counted(BRANCHING, {"c": np.array(False)}) == (5 * 16, 5 * 16)


@pytest.mark.parametrize(
    ("trips", "again", "observed", "least", "most"),
    [
        ("three", "Identity(go)", None, 3, 3),
        ("n", "Identity(go)", None, 0, None),
        ("n", "Identity(go)", {"n": i64(7)}, 7, 7),
        ("three", "Identity(c)", None, 1, 3),
        ('""', "Identity(c)", None, 1, None),
    ],
)
def test_a_loop_counts_each_trip(trips, again, observed, least, most):
    text = f"""(float[N,8] x, int64 n, bool c) => (y) {{
        y = Loop({trips}, yes, x) <body = b(int64 i, bool go, float[N,8] h) => (more, out) {{
            more = {again}  out = MatMul(h, w) }}> }}"""
    found = counted(text, observed, three=i64(3), yes=np.array(True))
    assert found == (least * 5 * ROW, most and most * 5 * ROW)


def test_a_scan_counts_each_slice():
    text = """(float[N,8] x) => (y) {
        y = Scan(x) <num_scan_inputs = 1, body = b(float[8] row) => (out) { out = MatMul(row, w) }> }"""
    assert counted(text) == (5 * ROW, 5 * ROW)


def test_each_call_counts_with_its_own_shapes_and_attributes():
    text = """(float[N,8] x) => (y, z) { y = f.Layer<flip=0>(x, v)  z = f.Layer<flip=1>(x, x) }
        <domain: "f", opset_import: ["": 18]>
        Layer<flip>(a, b) => (c) { c = Gemm<transB: int = @flip>(a, b) }"""
    assert counted(text, domains={"f": 1}) == (5 * 8 * 2 + 5 * 8 * 5,) * 2


def test_calls_that_double_at_each_level_are_counted_without_expanding_them():
    head = '<domain: "f", opset_import: ["": 18, "f": 1]>'
    levels = [f"{head} F0(a, b) => (c) {{ c = MatMul(a, b) }}"]
    levels += (
        f"{head} F{n + 1}(a, b) => (c) {{ t = f.F{n}(a, b)  c = f.F{n}(t, b) }}" for n in range(20)
    )
    text = f"(float[N,8] x) => (y) {{ y = f.F20(x, w) }} {' '.join(levels)}"
    assert counted(text, domains={"f": 1}) == (2**20 * 5 * ROW,) * 2


def test_a_foreign_op_leaves_the_count_open():
    text = "(float[N,8] x) => (y) { t = MatMul(x, w)  y = other.Thing(t) }"
    assert counted(text, domains={"other": 1}) == (5 * ROW, None)


def test_constant_nodes_give_shapes_and_the_model_stays_as_it_was():
    text = """(float[1,1,4,4] x) => (y) { s = Constant<value = float[4] {1, 1, 2, 2}>()
        big = Resize(x, "", s)  y = Conv(big, k) }"""
    ir, _ = read_model(model(text, k=rand(3, 1, 1, 1)))

    def state():
        return [(v.name, v.const, v.dtype, v.shape) for v in ir.graph.values()]

    before = state()
    assert describe_total(count_arithmetic(ir, {}))["multiply_adds"] == 8 * 8 * 3
    assert state() == before


TWO_HEADS = model("(float[N,8] x) => (y, z) { y = MatMul(x, w)  z = MatMul(x, v) }", w=W, v=V)


@pytest.mark.parametrize(
    ("options", "source"),
    [
        ({"feed": [{"x": rand(2, 8)}, {"x": rand(9, 8)}]}, "feed"),
        ({"check_shape": "x:9,8"}, "check_shape"),
        ({"dim": "N=9"}, "generated"),
        ({"dim": "N=9", "verify": False}, "fixed"),
    ],
)
def test_before_is_the_whole_original_at_the_users_sizes(options, source):
    report = onnxopt.optimize(TWO_HEADS, outputs="z", **options).report
    assert (report["workload"]["shapes"], report["workload"]["source"]) == ({"x": [9, 8]}, source)
    counts = [report["arithmetic"][side]["multiply_adds"] for side in ("before", "after")]
    assert counts == [9 * (ROW + 16), 9 * 16]
    assert ("Multiply-adds", "720", "144", "down 80.0%") in wording.figures(report)


@pytest.mark.parametrize("verify", [False, True])
def test_the_count_is_for_the_shapes_that_the_report_names(verify):
    report = onnxopt.optimize(TWO_HEADS, verify=verify).report
    rows = report["workload"]["shapes"]["x"][0]
    assert rows > 100 and report["arithmetic"]["after"]["multiply_adds"] == rows * (ROW + 16)
    assert f"x[{rows},8]" in wording.conditions(report)[0]


def test_only_the_kept_part_counts_if_the_rest_cannot_take_the_sizes():
    text = "(float[N,8] x) => (y) { t = MatMul(x, w)  y = Add(t, w) }"
    report = onnxopt.optimize(model(text, w=W), outputs="t", dim="N=5", verify=False).report
    assert report["arithmetic"]["before"]["multiply_adds"] == 5 * ROW


def test_the_check_shows_sizes_that_depend_on_the_data(tmp_path):
    path, original = tmp_path / "m.onnx", model(SELECTING, w=W, zero=i64([0]))
    path.write_bytes(original.SerializeToString())
    feed = {"x": rand(5, 8), "keep": f32([1, 0, 0, 1, 0]).astype(bool)}
    found = onnxopt.optimize(path, path, feed=feed).report["arithmetic"]
    assert found["before"]["multiply_adds"] == found["after"]["multiply_adds"] == 2 * ROW
    assert found["depends_on_values"]
    unchecked = onnxopt.optimize(original, dim="N=5", verify=False).report
    assert wording.figures(unchecked)[0] == ("Multiply-adds", "at most 320", "at most 320", "")


def test_assumed_sizes_are_ones_that_the_model_takes():
    text = "(float[N,S,8] x) => (y) { t = Add(x, positions)  y = MatMul(t, w) }"
    ir, origin = read_model(model(text, w=W, positions=rand(128, 8)))
    found = summary.inspect(ir, origin, InterfaceOptions())
    assert found["workload"] == {"shapes": {"x": [1, 128, 8]}, "source": "assumed"}
    assert found["arithmetic"]["multiply_adds"] == 128 * ROW


def test_inspect_groups_like_nodes():
    text = """(float[N,8] x) => (y) {
        ["one"] a = MatMul(x, w)  b = MatMul(a, w)  c = Gemm(b, w)  y = MatMul(c, v) }"""
    ir, origin = read_model(model(text, w=W, v=V))
    found = summary.inspect(ir, origin, InterfaceOptions(dims={"N": 1}))["arithmetic"]
    assert [(p["op"], p["nodes"], p["multiply_adds"], p["share"]) for p in found["ops"]] == [
        ("MatMul", 3, 144, 144 / 208),
        ("Gemm", 1, 64, 64 / 208),
    ]
    assert [(p["op"], p["shapes"], p["nodes"], p["first"]) for p in found["heaviest"]] == [
        ("MatMul", "[1,8] x [8,8]", 2, "one"),
        ("Gemm", "[1,8] x [8,8]", 1, "c"),
        ("MatMul", "[1,8] x [8,2]", 1, "y"),
    ]


@pytest.mark.parametrize(
    ("least", "most", "text"),
    [
        (0, 0, "0"),
        (999_600, 999_600, "1 M"),
        (1_471_000_000, 1_471_000_000, "1.47 G"),
        (0, 12_000, "at most 12 k"),
        (5, None, "at least 5"),
        (0, None, "unknown"),
    ],
)
def test_a_count_in_words(least, most, text):
    count = {"multiply_adds": least if least == most else None, "at_least": least, "at_most": most}
    assert wording.count_text(count) == text

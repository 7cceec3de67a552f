"""No test here depends on how long anything takes."""

import itertools

import pytest

import onnxopt
from onnxopt.common.errors import RunError
from onnxopt.common.units import MIB
from onnxopt.optimizer import gains
from onnxopt.report import wording
from onnxopt.verification import model_spec
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.timing import Sample, measure, take_turn
from tests.support import model, rand

LAYER = model("(float[N,8] x) => (y) { t = MatMul(x, w)  y = Relu(t) }", w=rand(8, 8))
STEADY, HALF = [1.0, 1.01, 1.02], [0.5, 0.51, 0.52]


def turns(*seconds, size=100 * MIB):
    """Return a model whose turns take these times, and which has no further turn."""
    left = list(seconds)
    return lambda _: [Sample(each, size) for each in left.pop(0)]


@pytest.mark.parametrize(
    ("original", "result", "change", "medians"),
    [
        ([STEADY, STEADY], [HALF], "down", (1.01, 0.51)),
        ([HALF], [STEADY, STEADY], "up", (0.51, 1.01)),
        ([STEADY], [[0.6, 0.7, 1.3]], "none", (1.01, 0.7)),  # within the noise
        ([STEADY], [[0.97, 0.98, 0.99]], "none", (1.01, 0.98)),  # steady, but slight
        ([STEADY, HALF], [HALF], "none", (0.51, 0.51)),  # the machine was busy in one turn
        ([HALF], [STEADY, HALF], "none", (0.51, 0.51)),
        ([[2.0, 2.0, 2.0], HALF], [STEADY], "none", (0.51, 1.01)),  # or in two
        ([[2e-5] * 3], [[1e-5] * 3], "none", (2e-5, 1e-5)),
    ],
)
def test_a_difference_must_exceed_the_noise_and_last(original, result, change, medians):
    latency = measure(turns(*original), turns(*result))["latency"]
    assert (latency["before"]["median"], latency["after"]["median"]) == medians
    assert (latency["change"], latency["runs"]) == (change, 3)


def test_the_noise_is_the_middle_half():
    seven, three = [9, 1, 2, 3, 4, 5, 6], [1, 2, 4]
    found = [measure(turns(x), turns(x))["latency"]["before"] for x in (seven, three)]
    assert found == [{"median": 4, "low": 2, "high": 6}, {"median": 2, "low": 1, "high": 4}]


@pytest.mark.parametrize(("size", "change"), [(60, "down"), (97, "none"), (130, "up")])
def test_memory(size, change):
    memory = measure(turns(STEADY), turns(STEADY, size=size * MIB))["memory"]
    assert (memory["after"]["median"], memory["change"]) == (size * MIB, change)
    assert measure(turns(STEADY, size=None), turns(STEADY, size=None))["memory"] is None


def test_the_first_run_does_not_count_and_decides_the_number_of_runs():
    spec, feed = ModelSpec(LAYER.SerializeToString(), timed=True), {"x": rand(2, 8), "spare": 1}

    def seconds(first, runs):
        clock = itertools.chain([0, first], itertools.cycle([0, 1])).__next__
        return [sample.seconds for sample in take_turn(spec, feed, runs, 8, clock)]

    assert seconds(2, None) == [1] * 4
    assert seconds(60, 3) == [1] * 3
    with pytest.raises(RunError, match="more than 5 s"):
        seconds(60, None)


def test_the_report_has_the_figures_of_a_chosen_input():
    report = onnxopt.optimize(LAYER, check_shape="x:4,8").report
    assert report["workload"] == {
        "shapes": {"x": [4, 8]},
        "source": "check_shape",
        "not_timed": None,
    }
    for side in (report["latency"]["before"], report["latency"]["after"]):
        assert 0 < side["low"] <= side["median"] <= side["high"]
    assert [row[0] for row in wording.figures(report)][:3] == ["Latency", "Memory", "Multiply-adds"]


def test_the_report_names_the_fed_inputs_before_the_generated_ones():
    original = model("(float[N,8] a, float[2,8] b) => (y) { y = Concat<axis=0>(a, b) }")
    report = onnxopt.optimize(original, feed={"b": rand(2, 8)}).report
    assert wording.shapes_text(report["workload"]).startswith("For --feed b[2,8]")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "too little work to say much. To measure at your own sizes, give --feed"),
        ({"verify": False}, "the check was turned off"),
        ({"inputs": "t", "check_shape": "x:4,8"}, "--inputs gives the result other inputs"),
    ],
)
def test_the_report_says_why_nothing_was_timed(options, words):
    report = onnxopt.optimize(LAYER, **options).report
    assert report["latency"] is None and report["memory"] is None
    assert words in " ".join(wording.conditions(report))


def test_a_model_that_takes_the_runner_is_counted_but_not_timed(monkeypatch):
    monkeypatch.setattr(model_spec, "_MOST_PLAIN", 0)
    report = onnxopt.optimize(LAYER, check_shape="x:4,8").report
    assert report["latency"] is None and "in pieces" in report["workload"]["not_timed"]
    assert report["arithmetic"]["after"]["multiply_adds"] == 4 * 64


def test_a_heavy_model_is_timed_if_asked_or_if_its_arithmetic_has_changed(monkeypatch):
    monkeypatch.setattr(gains, "_FEWEST_BYTES", 0)
    monkeypatch.setattr(gains, "_MOST_BYTES", 0)
    text = "(float[N,8] x) => (y, z) { y = MatMul(x, w)  z = MatMul(y, w) }"
    cases = ({}, {"check_shape": "x:4,8"}, {"outputs": "y"})
    reports = [onnxopt.optimize(model(text, w=rand(8, 8)), **case).report for case in cases]
    assert [report["latency"] is not None for report in reports] == [False, True, True]

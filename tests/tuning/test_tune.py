import json
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.common.errors import InputError, RuleError, RunError
from onnxopt.report.tuning import choice_rows, summary
from onnxopt.rewrite import Stage, rule
from onnxopt.testing import assert_same, parse
from onnxopt.tuning import contest
from onnxopt.tuning.contest import Outcome
from onnxopt.verification.isolation import Worker
from tests.support import cli, ops, rand, session

STACK = """(float[N,4,L] x) => (float[N,4,L] y) {
    a = Conv<pads=[1,1]>(x, W4x4x3a)  p = Softmax(a)
    b = Conv<pads=[1,1]>(p, W4x4x3b)  q = Softmax(b)
    c = Conv<pads=[1,1]>(q, W4x4x3c)  r = Softmax(c)
    d = Conv<pads=[2,2]>(r, W4x4x5)  y = Softmax(d) }"""
FEED = {"x": rand(1, 4, 64)}
FLAT = "conv_1d_as_2d"


@pytest.fixture
def clock(monkeypatch):
    """Stand in for the times, which no test may depend on. The contestants still have to run."""

    class Clock:
        region, smaller, whole = 0.5, 0.5, 0.5  # the share of the time that any other form takes
        step, contests = 0.001, 0

    def call(worker, seconds, function, *arguments):
        if function is not contest.compete:
            return real(worker, seconds, function, *arguments)
        runtime, models, feeds, _ = arguments
        for model in models:
            run = runtime.load(model)
            assert all(run(feed) >= 0 for feed in feeds)
        is_region = isinstance(models[0], bytes)
        Clock.contests += is_region
        shares = [Clock.region, Clock.smaller] if is_region else [Clock.whole] * len(feeds)
        return [
            {n: Outcome(1.0, share + n * Clock.step, share < 1) for n in range(1, len(models))}
            for share in shares[: len(feeds)]
        ]

    real = Worker.call
    monkeypatch.setattr(Worker, "call", call)
    return Clock


def tuned(text=STACK, output=None, **options):
    return onnxopt.optimize(parse(text), output, **{"tune": True, "feed": FEED, **options})


def places(result):
    return sorted((x["form"], x["tensor"]) for x in result.report["tuning"]["choices"])


def test_equal_regions_are_timed_once_and_sizes_stay_dynamic(clock):
    result = tuned()
    assert places(result) == [(FLAT, name) for name in "abcd"]
    assert clock.contests == result.report["tuning"]["timed"] <= 3
    assert result.report["verification"]["verdict"] == "agree"
    assert result.model.graph.output == parse(STACK).graph.output
    assert sorted(row[:3] for row in choice_rows(result.report["tuning"])) == [
        ("Conv 4x4x3", FLAT, "3"),
        ("Conv 4x4x5", FLAT, "1"),
    ]
    feed = {"x": rand(3, 4, 5)}
    assert_same(*(session(each).run(None, feed) for each in (parse(STACK), result.model)))


@pytest.mark.parametrize("change", [{"region": 0.99}, {"smaller": 1.2}, {"whole": 1.0}])
def test_noise_a_loss_at_another_size_or_a_slower_whole_keep_the_untuned_result(clock, change):
    for name, share in change.items():
        setattr(clock, name, share)
    assert tuned().model == onnxopt.optimize(parse(STACK), verify=False).model


def test_saved_decisions_give_the_same_bytes_without_a_run(clock, tmp_path, monkeypatch):
    tuned(output=tmp_path / "a.onnx", save_decisions=tmp_path / "choices.json")
    monkeypatch.setattr(Worker, "call", None)
    options = {"decisions": tmp_path / "choices.json", "verify": False}
    result = onnxopt.optimize(parse(STACK), tmp_path / "b.onnx", **options)
    assert len(places(result)) == 4
    assert (tmp_path / "a.onnx").read_bytes() == (tmp_path / "b.onnx").read_bytes()


def test_the_file_stays_within_the_growth_budget(clock):
    untuned = onnxopt.optimize(parse(STACK), verify=False).model.ByteSize()
    result = tuned(max_growth=2500)
    assert 0 < len(places(result)) < 4
    assert result.model.ByteSize() <= untuned + 2500
    assert any("--max-growth" in note for note in result.report["notes"])
    decisions = {"choices": [{"form": FLAT}]}
    result = onnxopt.optimize(parse(STACK), verify=False, decisions=decisions, max_growth=0)
    assert not places(result)


def test_a_place_gets_its_next_form_if_the_fastest_is_too_large(clock):
    clock.step = -0.001  # so the last form is the fastest
    text, feed = "(float[N,32,L] x) => (float[N,32,M] y) { y = Conv(x, W32x32x7) }", rand(1, 32, 64)
    for growth, form in ((100_000, "conv_in_tiles_of_48"), (2000, FLAT)):
        assert places(tuned(text, feed={"x": feed}, max_growth=growth)) == [(form, "y")]


def test_no_choices_give_the_same_bytes_too(tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["": 18, "own": 1]>
        g (float[N] x) => (float[N] y) { a = own.f(x)  y = own.f(a) }
        <domain: "own", opset_import: ["": 18]> f (p) => (q) { t = Tanh(p)  q = Add(t, p) }""")
    result = onnxopt.optimize(model, verify=False, tune=True, save_decisions=tmp_path / "d.json")
    assert "no other form fits" in summary(result.report["tuning"])
    assert (
        onnxopt.optimize(model, verify=False, decisions=tmp_path / "d.json").model == result.model
    )


def test_a_node_in_a_branch_is_tuned(clock):
    text = """(float[N,4,L] x, bool c) => (float[N,4,M] y) { y = If(c) <
        then_branch = t () => (float[N,4,M] a) { a = Conv(x, W4x4x3) },
        else_branch = e () => (float[N,4,M] b) { b = Conv(x, W4x4x5) }> }"""
    assert places(tuned(text, feed={**FEED, "c": np.array(False)})) == [(FLAT, "b")]


@rule("Softmax", exact=False, stage=Stage.TUNE)
def wrong_softmax(node, graph):
    """Softmax(x) = Sigmoid(x)"""
    return graph.Sigmoid(node.operand(0))


def test_the_search_for_a_fault_finds_a_wrong_alternative_and_keeps_the_others(clock):
    result = tuned(rules=wrong_softmax)
    assert [fault["rule"] for fault in result.report["verification"]["faults"]] == ["wrong_softmax"]
    assert places(result) == [(FLAT, name) for name in "abcd"]


def test_an_alternative_gets_a_barrier_where_onnxruntime_would_fuse_it_wrongly():
    @rule("Sign", exact=True, stage=Stage.TUNE)
    def as_clip(node, graph):
        return graph.Clip(node.operand(0), min=-1, max=1)

    model = parse("(int32[N] x) => (int32[N] y) { r = Relu(x)  y = Sign(r) }")
    decisions = {"choices": [{"form": "as_clip"}]}
    result = onnxopt.optimize(model, verify=False, rules=as_clip, decisions=decisions).model
    assert ops(result) == {"Relu": 1, "Reshape": 1, "Clip": 1}
    assert session(result).run(None, {"x": np.int32([-3, 5])})[0].tolist() == [0, 1]


def test_an_alternative_that_raises_is_named(clock):
    @rule("Softmax", exact=True, stage=Stage.TUNE)
    def broken(node, graph):
        return 1 / 0

    with pytest.raises(RuleError, match=r"broken fails.*test_tune\.py"):
        tuned(rules=broken)


def test_exact_applies_no_saved_form_and_says_so():
    decisions = {"choices": [{"form": "conv_in_2_columns", "tensor": "a"}]}
    result = onnxopt.optimize(parse(STACK), verify=False, decisions=decisions, exact=True)
    assert not places(result)
    assert "conv_in_2_columns at 'a'" in result.report["warnings"][0]
    result = onnxopt.optimize(parse(STACK), verify=False, decisions=decisions)
    assert any("NaN" in note for note in result.report["notes"])


def test_too_little_time_leaves_the_model_untuned():
    result = tuned(tune_seconds=1e-3)
    assert "--tune-seconds" in result.report["warnings"][0]
    assert (places(result), result.report["verification"]["verdict"]) == ([], "agree")
    stopped = result.report["tuning"] | {"cpu": "any", "regions": 2}
    assert summary(stopped) == "Nothing was tuned."


def test_guessed_sizes_get_a_warning(clock):
    assert "guessed the sizes" in tuned(feed=None, verify=False).report["warnings"][0]
    assert not tuned(feed=None, check_shape={"x": [1, 4, 50]}, verify=False).report["warnings"]


@pytest.mark.slow
def test_each_model_of_a_folder_has_its_own_choices(clock, tmp_path):
    (source := tmp_path / "in").mkdir()
    onnx.save(parse(STACK), source / "one.onnx")
    onnx.save(parse("(float[N,4,L] x) => (float[N,4,L] a) { a = Relu(x) }"), source / "two.onnx")
    saved = tmp_path / "choices.json"
    onnxopt.optimize(source, tmp_path / "a", tune=True, feed=FEED, save_decisions=saved)
    assert {choice["model"] for choice in json.loads(saved.read_text())["choices"]} == {"one.onnx"}
    assert not onnxopt.optimize(source, tmp_path / "b", decisions=saved).report["warnings"]
    assert (tmp_path / "a/one.onnx").read_bytes() == (tmp_path / "b/one.onnx").read_bytes()
    decisions = {"choices": [{"form": FLAT, "model": "three.onnx"}]}
    report = onnxopt.optimize(source, tmp_path / "c", decisions=decisions, verify=False).report
    assert "three.onnx" in report["warnings"][0]


def test_what_stays_in_float32_is_tuned_after_a_lossy_step(clock):
    result = tuned(float16=True, keep_float32="Conv")
    assert len(places(result)) == 4
    assert "Squeeze" in ops(result.model)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["onnxruntime", "openvino"])
def test_the_command_times_for_real_and_names_the_machine(tmp_path, runtime):
    if find_spec(runtime) is None:
        pytest.skip(f"{runtime} is not installed")
    onnx.save(parse(STACK), tmp_path / "in.onnx")
    flags = ["--tune", "--threads", "1", "--check-shape", "x:1,4,500", "--runtime", runtime]
    reports = ["--save-decisions", "d.json", "--json", "r.json", "--report", "r.html"]
    run = cli(tmp_path, "optimize", "in.onnx", "out.onnx", *flags, *reports)
    assert run.returncode == 0, run.stderr
    tuning = json.loads((tmp_path / "r.json").read_text())["tuning"]
    assert tuning["timed"] == tuning["regions"] > 0
    assert tuning["runtime"].startswith(f"{runtime} ")
    assert tuning["cpu"] in (tmp_path / "r.html").read_text()
    assert json.loads((tmp_path / "d.json").read_text())["choices"] == tuning["choices"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 2}, "--threads needs --tune"),
        ({"save_decisions": "d.json"}, "--save-decisions needs --tune"),
        ({"tune": True, "exact": True}, "--exact rules them all out"),
        ({"tune": True, "threads": 0}, "--threads must be"),
        ({"tune": True, "tune_seconds": float("nan")}, "--tune-seconds must be"),
        ({"tune": True, "decisions": {"choices": []}}, "nothing to do"),
        ({"decisions": "missing.json"}, "cannot read missing.json"),
        ({"decisions": __file__}, "is not the JSON"),
        ({"decisions": {"choices": [], "format": 2}}, "newer onnxopt"),
        ({"decisions": {"choices": [{"form": "conv_1d_as_3d"}]}}, FLAT),
        ({"decisions": {"choices": [{"form": "merge_transposes"}]}}, "no alternative"),
        ({"decisions": {"choices": [{"form": FLAT, "tensors": "a"}]}}, "unknown key"),
        ({"decisions": {"choices": [{"form": "no_recompose_gelu", "tensor": "a"}]}}, "whole model"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(InputError, match=message):
        onnxopt.optimize(parse(STACK), **options)


def test_the_saved_decisions_overwrite_no_other_file_of_the_run(tmp_path):
    onnx.save(parse(STACK), source := tmp_path / "in.onnx")
    for taken in (source, tmp_path / "out.onnx"):
        with pytest.raises(InputError, match="would overwrite"):
            onnxopt.optimize(source, tmp_path / "out.onnx", tune=True, save_decisions=taken)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_decisions_that_an_editor_has_saved_again_still_apply(tmp_path, encoding):
    text = json.dumps({"choices": [{"form": FLAT, "tensor": "a"}]}, indent=1)
    (path := tmp_path / "d.json").write_text(text, encoding, newline="\r\n")
    assert places(onnxopt.optimize(parse(STACK), verify=False, decisions=path)) == [(FLAT, "a")]


class Scripted:
    """This runtime's models are lists of the times that they will take, where None is a failure."""

    def load(self, times):
        upcoming = iter(times)

        def run(_feed):
            if (seconds := next(upcoming)) is None:
                raise RunError("it fails")
            return seconds

        return run


def test_a_contest_tells_a_gain_from_noise_and_from_a_slow_spell():
    spell = [1, 1, 1, 3, 3, 1]
    models = [spell, [0.9 * x for x in spell], [1, 0.5, 0.8, 3.3, 3.3, 0.9], [None], [9] * 4]
    (outcomes,) = contest.compete(Scripted(), models, [{}], 0)
    assert {n: outcome.gains(0.03) for n, outcome in outcomes.items()} == {1: True, 2: False}


def test_nothing_changes_the_rounding_in_front_of_a_phase(clock):
    text = """(float[N,4,L] x) => (float[N,4,L] y) {
        a = Conv(x, W4x4x1a)  pitch = Mul(a, 0.3)  sum = CumSum(pitch, 2)  phase = Mul(sum, 1885.0)
        s = Sin(phase)  y = Conv(s, W4x4x1b) }"""
    result = tuned(text)
    assert places(result) == [(FLAT, "y")]
    assert ops(result.model)["Mul"] == 2


def test_the_factors_of_a_phase_stay_apart():
    text = """(float[N,L] x) => (float[N,L] y) {
        sum = CumSum(x, 1)  turns = Mul(sum, 300.0)  phase = Mul(turns, 6.2831855)  y = Sin(phase) }"""
    models = parse(text), onnxopt.optimize(parse(text), verify=False).model
    assert_same(*(session(each).run(None, {"x": abs(rand(1, 2000))}) for each in models))


NORM = """(float[N,4,64] x) => (float[N,4,64] y) { m = ReduceMean(x, [-1])  d = Sub(x, m)
    q = Mul(d, d)  v = ReduceMean(q, [-1])  e = Add(v, 1.0e-5)  s = Sqrt(e)  n = Div(d, s)
    y = Mul(n, W64) }"""


def test_a_recomposition_stays_if_the_target_needs_it(clock):
    assert ops(tuned(NORM, avoid_ops="ReduceMean").model)["LayerNormalization"] == 1


@pytest.mark.parametrize(("share", "fused"), [(0.9, 0), (0.99, 1)])
def test_a_recomposition_is_left_out_where_that_is_faster(clock, tmp_path, share, fused):
    clock.whole = share
    result = tuned(NORM, save_decisions=tmp_path / "d.json")
    assert ops(result.model)["LayerNormalization"] == fused
    assert (("no_recompose_normalization", None) in places(result)) != fused
    again = onnxopt.optimize(parse(NORM), verify=False, decisions=tmp_path / "d.json")
    assert (again.model, again.report["warnings"]) == (result.model, [])

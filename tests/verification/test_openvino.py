"""The check in OpenVINO, which is installed with the extra `dev`."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import InputError, VerificationError
from onnxopt.runtime.openvino import OpenVinoSession, import_openvino
from tests.fitting.test_unpad import layer
from tests.optimizer.test_faults import planted
from tests.rules.harness import parse
from tests.support import f32, i64, model, ops, optimized, rand

IN_OPENVINO = {"runtime": "openvino"}
PLAIN = parse("float[N,4] x", "a = MatMul(x, W4x4)  i = Identity(a)  y = Tanh(i)")
# OpenVINO has no Det, and computes int64 in 32 bits. Neither changes anything in onnxruntime.
WITH_DET = "u = Unsqueeze(x, [2, 3])  y = Det(u)"
OVERFLOWING = "a = Mul(x, 1073741824)  b = Abs(a)  y = Div(b, 1073741824)"
INTEGERS = {"x": i64([1, 2, 3, 9])}


def verified(a, b, inputs="float[N,4] x", **options):
    return onnxopt.verify(parse(inputs, a), parse(inputs, b), **IN_OPENVINO, **options)


def test_a_result_is_checked_and_timed_there():
    report = onnxopt.optimize(PLAIN, **IN_OPENVINO, check_shape="x:8,4").report
    assert report["verification"]["verdict"] == "agree"
    assert "also in OpenVINO, on " in report["verification"]["detail"]
    assert report["latency"]["runtime"] == "openvino"


@pytest.mark.parametrize("floor", [None, 0.99])
def test_a_result_that_only_onnxruntime_loads_differs(floor):
    pair = parse("float[N,4] x", "a = Neg(x)  y = Neg(a)"), parse("float[N,4] x", WITH_DET)
    assert onnxopt.verify(*pair, min_cosine=floor)
    verdict = onnxopt.verify(*pair, **IN_OPENVINO, min_cosine=floor)
    assert verdict.verdict == "differ"
    assert verdict.detail.startswith("in OpenVINO, the original runs, but the result does not load")


@pytest.mark.parametrize("floor", [None, 0.99])
def test_a_result_with_other_numbers_there_differs(floor):
    verdict = verified("y = Abs(x)", OVERFLOWING, "int64[4] x", feed=INTEGERS, min_cosine=floor)
    assert (verdict.verdict, verdict.detail[:12]) == ("differ", "in OpenVINO,")
    assert "output 'y'" in verdict.detail


def test_a_rule_that_openvino_cannot_follow_is_left_out():
    def through_det(node, graph):
        inner = node.operand(0)
        if inner.producer.op != "Det":
            return graph.Tanh(graph.Det(graph.Unsqueeze(inner, axes=[2, 3])))
        return None

    rules = planted(("through_det", "Tanh", through_det))
    assert "Det" in ops(onnxopt.optimize(PLAIN, rules=rules).model)
    result = onnxopt.optimize(PLAIN, rules=rules, **IN_OPENVINO)
    assert [fault["rule"] for fault in result.report["verification"]["faults"]] == ["through_det"]
    assert set(ops(result.model)) == {"MatMul", "Tanh"}


def test_an_original_that_openvino_refuses_too_is_written_with_a_warning(tmp_path):
    original = parse("float[N,4] x", WITH_DET)
    with pytest.raises(VerificationError, match="like the original, the result does not load"):
        onnxopt.optimize(original, tmp_path / "out.onnx", **IN_OPENVINO, require_verified=True)
    assert not list(tmp_path.iterdir())
    report = onnxopt.optimize(original, tmp_path / "out.onnx", **IN_OPENVINO).report
    assert report["verification"]["verdict"] == "not_checked"
    assert "in onnxruntime they agree" in report["warnings"][0]
    assert (tmp_path / "out.onnx").exists()


def test_a_result_may_run_where_the_original_does_not():
    assert verified(WITH_DET, "a = Neg(x)  y = Neg(a)")


def test_a_fault_that_both_models_meet_is_not_held_against_the_result():
    options = {"inputs": "int64[4] x", "feed": INTEGERS}
    assert verified(OVERFLOWING, OVERFLOWING, **options)
    otherwise = OVERFLOWING.replace("1073741824", "536870912")
    verdict = verified(OVERFLOWING, otherwise, **options)
    assert verdict.verdict == "not_checked"
    assert "gets the original wrong too" in verdict.detail


def test_an_original_that_only_openvino_runs_is_checked_there():
    def swish(beta):
        text = "(float[N,4] x) => (float[N,4] y) { y = org.openvinotoolkit.Swish(x, beta) }"
        return model(text, domains={"org.openvinotoolkit": 1}, beta=f32(beta))

    assert onnxopt.verify(swish(1), swish(1)).verdict == "not_checked"
    verdict = onnxopt.optimize(swish(1), **IN_OPENVINO).report["verification"]
    assert (verdict["verdict"], verdict["detail"][:16]) == ("agree", "only in OpenVINO")
    assert onnxopt.verify(swish(1), swish(2), **IN_OPENVINO).verdict == "differ"


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "options",
    [{"unpad": "mask"}, {"float16_io": True}, {"outputs": "merged", "external_data": True}],
    ids=lambda options: next(iter(options)),
)
def test_other_flags_are_checked_there_too(options):
    verdict = onnxopt.optimize(layer(), **IN_OPENVINO, **options).report["verification"]
    assert verdict["verdict"] == "agree"
    assert "also in OpenVINO" in verdict["detail"]


def test_an_edited_original_finds_its_external_data(tmp_path):
    body = (
        "c = Cast<to=7>(x)  t = Gather(table, c)  a = Mul(t, 1073741824)  y = Abs(a)  y2 = Neg(x)"
    )
    original = parse("int64[4] x", body, table=np.arange(500))
    onnx.save(original, tmp_path / "in.onnx", save_as_external_data=True)
    report = onnxopt.optimize(
        tmp_path / "in.onnx", outputs="y", feed=INTEGERS, **IN_OPENVINO
    ).report
    assert report["verification"]["verdict"] == "agree"


def test_a_hard_swish_is_fused_into_its_convolution():
    def layers(subject):
        core = import_openvino().Core()
        config = {"INFERENCE_PRECISION_HINT": "f32"}
        compiled = core.compile_model(core.read_model(subject.SerializeToString()), "CPU", config)
        kinds = (op.get_rt_info()["layerType"] for op in compiled.get_runtime_model().get_ops())
        return {kind.astype(str) for kind in kinds} - {"Const", "Input", "Output", "Reorder"}

    body = "c = Conv(x, w)  a = Add(c, 3.0)  r = Clip(a, 0.0, 6.0)  m = Mul(c, r)  y = Div(m, 6.0)"
    for opset, fused in ((12, "Clip"), (14, "HardSwish")):
        original = parse("float[1,8,6,6] x", body, opset, w=rand(8, 8, 3, 3))
        for runtime in ("openvino", "portable"):
            result = onnxopt.optimize(original, runtime=runtime, verify=False).model
            assert fused in ops(result)
            assert layers(result) == {"Convolution"}


@pytest.mark.parametrize("reader", ["Identity(e)", "Mul(e, x)"])
@pytest.mark.parametrize("nested", [False, True])
def test_an_empty_tensor_stays_empty_once_it_is_folded(reader, nested):
    body = f"e = Slice(w, z, z)  y = {reader}"
    if nested:
        body = f"""y = If(c) <then_branch = t () => (float[?] a) {{ {body.replace("y =", "a =")} }},
            else_branch = f () => (float[?] b) {{ b = Sin(x) }}>"""
    original = model(f"(float[1] x, bool c) => (float[?] y) {{ {body} }}", w=rand(3), z=i64([0]))
    result = optimized(original, **IN_OPENVINO)
    onnx.checker.check_model(result, full_check=True)
    assert "Slice" not in ops(result)
    loaded, feed = OpenVinoSession(result.SerializeToString()), {"x": rand(1), "c": np.array(True)}
    (found,) = loaded.run(["y"], {name: feed[name] for name in feed if name in loaded.inputs})
    assert found.shape == (0,)


def test_int8_weights_get_no_integer_product():
    original = parse("float[N,128] x", "y = MatMul(x, w)", w=rand(128, 128))
    result = onnxopt.optimize(original, **IN_OPENVINO, quantize="int8")
    assert ops(result.model) == {"Cast": 1, "Mul": 1, "MatMul": 1}
    assert result.model.ByteSize() < original.ByteSize() / 3
    assert result.report["verification"]["detail"].count("also in OpenVINO") == 2


def test_a_missing_package_is_named_before_any_work(monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    for call in (onnxopt.optimize, onnxopt.verify):
        with pytest.raises(InputError, match="the extra `openvino`"):
            call("absent.onnx", "other.onnx", **IN_OPENVINO)
    assert ops(onnxopt.optimize(PLAIN, **IN_OPENVINO, verify=False).model)["Tanh"] == 1


def test_openvino_runs_without_its_telemetry(tmp_path):
    onnx.save(PLAIN, tmp_path / "in.onnx")
    code = """
import pathlib, sys, numpy
from onnxopt.runtime.openvino import OpenVinoSession

def refuse(event, _):
    if event.startswith(("socket.", "subprocess.", "os.fork")):
        print(event)
        raise OSError(event)

sys.addaudithook(refuse)
session = OpenVinoSession(pathlib.Path(sys.argv[1]))
print(session.run(["y"], {"x": numpy.ones((2, 4), "f")})[0].shape)
print([name for name in sys.modules if "telemetry" in name or ".ovc" in name])
"""
    command = [sys.executable, "-c", code, tmp_path / "in.onnx"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("(2, 4)\n[]\n", "")

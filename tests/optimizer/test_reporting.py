"""The Python API writes pages, makes folders, and reports what it was given as plain data."""

import json

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import model, rand

SMALL = model(
    "(float[N,4] x, float k) => (float[N,4] y) { t = Mul(x, k)  y = Add(t, w) }", w=rand(4)
)


def test_report_writes_the_page(tmp_path):
    onnxopt.optimize(SMALL, verify=False, report=tmp_path / "a" / "r.html")
    assert "Optimized a model" in (tmp_path / "a" / "r.html").read_text()
    assert onnxopt.diff(SMALL, SMALL, report=str(tmp_path / "d.html"))["verdict"] == "agree"
    assert "The models agree" in (tmp_path / "d.html").read_text()


@pytest.mark.parametrize("name", ["in.onnx", "k.npy"])
def test_the_page_takes_the_place_of_no_input(tmp_path, name):
    onnx.save(SMALL, source := tmp_path / "in.onnx")
    np.save(value := tmp_path / "k.npy", np.float32(2))
    with pytest.raises(onnxopt.InputError, match="would overwrite"):
        onnxopt.optimize(source, set_input={"k": value}, report=tmp_path / name)
    with pytest.raises(onnxopt.InputError, match="would overwrite"):
        onnxopt.diff(source, SMALL, feed=f"k={value}", report=tmp_path / name)


@pytest.mark.parametrize(
    "keywords", [{"report": True}, {"output": 5}, {"tune": True, "save_decisions": 5}]
)
def test_a_destination_that_is_no_path_is_an_input_error(keywords):
    with pytest.raises(onnxopt.InputError, match="must be a path"):
        onnxopt.optimize(SMALL, **{"report": "r.html", **keywords})


def test_options_that_only_python_can_pass_are_plain_data():
    report = onnxopt.optimize(
        SMALL,
        verify=False,
        opset=np.int64(20),
        input_shape={"x": np.array([2, 4])},
        set_input={"k": np.float32("inf")},
        skip={"inline_ifs", "fold_shapes"},
        progress=print,
    ).report
    assert json.loads(json.dumps(report, allow_nan=False))["options"] == {
        "model": "<ModelProto>",
        "verify": False,
        "opset": 20,
        "input_shape": {"x": "<int64[2]>"},
        "set_input": {"k": "inf"},
        "skip": ["fold_shapes", "inline_ifs"],
    }


def test_a_failure_beside_a_run_does_not_take_its_new_folder(tmp_path):
    def fail_beside(step):
        if step == "checking":
            with pytest.raises(onnxopt.TargetError):
                onnxopt.optimize(SMALL, tmp_path / "new/b.onnx", require_static=True)

    onnxopt.optimize(SMALL, tmp_path / "new/a.onnx", progress=fail_beside)
    assert [path.name for path in tmp_path.rglob("*")] == ["new", "a.onnx"]


def test_large_constants_spill_though_the_folder_is_missing(tmp_path):
    ones = model(
        """(float[1] x) => (y) { s = Constant<value_ints=[5000000]>()
        a = ConstantOfShape<value=float[1] {1}>(s)  b = Neg(a)  y = Add(x, b) }"""
    )
    result = onnxopt.optimize(ones, tmp_path / "a/b/o.onnx", verify=False, max_growth="1GB")
    assert result.report["output"]["bytes"] > 20_000_000
    assert [path.name for path in tmp_path.rglob("*")] == ["a", "b", "o.onnx"]

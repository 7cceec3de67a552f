import shlex
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command

from onnxopt.cli import app
from onnxopt.report.notes import command_line
from tests.support import model

FILES = {"model": "in.onnx", "output": Path("out.onnx")}


def test_the_command_line_reads_back_as_the_same_call():
    keywords = {
        "dim": ["batch=1", "it's=2"],
        "outputs": ["logits[:, -1:]; $(ls)"],
        "verify": False,
        "external_data": False,
        "float16": True,
        "exact": False,
        "rtol": 0.0,
        "opset": 17,
    }
    line = command_line({"model": "-a b.onnx", "output": "$o.onnx", **keywords}, opset=23)
    context = get_command(app).commands["optimize"].make_context("", shlex.split(line)[2:])
    assert [Path(context.params[name]).name for name in FILES] == ["-a b.onnx", "$o.onnx"]
    assert {name: context.params[name] for name in keywords} == keywords | {"opset": 23}


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"verify": True, "exact": False, "feed": None, "skip": (), "progress": print}, ""),
        ({"dim": {"batch": 1}}, "--dim batch=1"),
        ({"check_shape": {"x": [1, None, "n"]}}, "--check-shape 'x:1,?,n'"),
        (
            {"set_input": {"sr": 8000, "h": np.ones(2)}},
            "--set-input sr=8000 --set-input h=FILE.npy",
        ),
        ({"feed": {"x": np.ones(2)}}, "--feed FILE"),
        ({"feed": ["a.npz", Path("b.npz")]}, "--feed a.npz --feed b.npz"),
    ],
)
def test_keywords_become_flags(keywords, expected):
    assert command_line(FILES | keywords) == f"onnxopt optimize in.onnx out.onnx {expected}".strip()


def test_a_model_in_memory_gets_placeholders():
    line = command_line({"model": model("(float x) => (x) {}"), "output": None}, opset=23)
    assert line == "onnxopt optimize IN.onnx OUT.onnx --opset 23"


def test_a_model_that_was_replaced_is_not_pinned_again():
    arguments = {"model": "m.onnx", "output": "./m.onnx", "set_input": "sr=1", "exact": True}
    assert command_line(arguments) == "onnxopt optimize m.onnx ./m.onnx --exact"

"""The notes of a report advise flags, in commands that can be pasted."""

import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.main import get_command

import onnxopt
from onnxopt.cli import app
from onnxopt.report.notes import command_line
from tests.support import f32, model, ops, rand

FILES = {"model": "in.onnx", "output": Path("out.onnx")}


def test_the_command_line_reads_back_as_the_same_call():
    keywords = {
        "dim": ["batch=1", "it's=2"],
        "outputs": ["logits[:, -1:]; $(ls)"],
        "verify": False,
        "external_data": False,
        "float16": True,
        "rtol": 0.0,
        "opset": 17,
    }
    line = command_line({"model": "-a b.onnx", "output": "$o.onnx", **keywords}, opset=23)
    context = get_command(app).commands["optimize"].make_context("", shlex.split(line)[2:])
    assert [Path(context.params[name]).name for name in FILES] == ["-a b.onnx", "$o.onnx"]
    # Older versions of typer give a repeated flag as a tuple.
    found = {n: list(x) if isinstance(x, tuple) else x for n, x in context.params.items()}
    assert {name: found[name] for name in keywords} == keywords | {"opset": 23}


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [
        ({"feed": None, "skip": ()}, ""),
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


def decoder(keys="Concat<axis=1>(past, h)", normalized="Div(x, root)", more=""):
    return model(
        f"""(float[1,1,8] x, float[1,P,8] past) => (y, keys) {{
        squares = Mul(x, x)  mean = ReduceMean<axes=[-1]>(squares)  sum = Add(mean, epsilon)
        root = Sqrt(sum)  n = {normalized}  h = MatMul(n, w)  keys = {keys}
        k = Transpose<perm=[0,2,1]>(keys)  scores = MatMul(h, k)  p = Softmax(scores)
        {more or "y = MatMul(p, keys)"} }}""",
        opset=17,
        epsilon=f32(1e-5),
        w=rand(8, 8),
    )


def test_the_command_for_opset_23_works(tmp_path):
    onnx.save(decoder(), path := tmp_path / "my model.onnx")
    (note,) = onnxopt.optimize(path, tmp_path / "out.onnx", verify=False).report["notes"]
    app(shlex.split(note.partition(": ")[2])[1:], standalone_mode=False)
    assert {"Attention", "RMSNormalization"} <= set(ops(onnx.load(tmp_path / "out.onnx")))


@pytest.mark.parametrize(
    ("original", "options"),
    [
        (decoder(keys="Neg(h)"), {}),
        (decoder(normalized="Relu(x)"), {}),
        (decoder(more="y = RandomNormalLike(p)"), {}),  # which has no kernel there
        (decoder(), {"opset": 23}),
        (decoder(), {"exact": True}),
        (decoder(), {"avoid_ops": "RMSNormalization"}),
    ],
)
def test_opset_23_is_not_advised_where_it_would_not_help(original, options):
    assert onnxopt.optimize(original, verify=False, **options).report["notes"] == []

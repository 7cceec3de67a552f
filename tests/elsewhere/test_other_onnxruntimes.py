"""Results load and agree in onnxruntime-web under node, and in onnxruntime 1.18.

`make test-elsewhere` installs both under build/.
"""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from models import demo
from tests.fitting.test_unpad import feed_for, layer
from tests.quirks.test_barriers import norm
from tests.rules.harness import parse
from tests.rules.test_embedding_bags import COUNTED
from tests.support import i64, rand, session

pytestmark = pytest.mark.elsewhere

HERE = Path(__file__).parent
BUILD = HERE.parents[1] / "build"
# Each command under the start of the version that it must report.
COMMANDS = {
    "web": ["node", HERE / "run_in_web.cjs"],
    "1.18": [BUILD / "onnxruntime-1.18/bin/python", "-I", HERE / "run_in_python.py"],
}

CONVOLUTION = """c = Conv<pads=[1,1,1,1]>(x, W4x3x3x3)  n = BatchNormalization(c, W4a, W4b, W4c, P4)
    a = Add(n, 3.0)  r = Clip(a, 0.0, 6.0)  m = Mul(n, r)  h = Div(m, 6.0)
    p = GlobalAveragePool(h)  f = Flatten(p)  g = MatMul(f, W4x5)  y = Add(g, W5)"""
LAYERS = "a = MatMul(x, w)  b = Tanh(a)  y = MatMul(b, v)"
IMAGE, TOKENS = {"x": rand(2, 3, 8, 8)}, feed_for([[1, 1, 1, 0], [1, 1, 0, 0]])
IDS, ROWS = {"ids": i64([[5, 17, 998]])}, {"x": rand(3, 128)}


def network(opset):
    return parse("float[N,3,H,W] x", CONVOLUTION, opset)


def wide():
    return parse("float[N,128] x", LAYERS, w=rand(128, 128) / 16, v=rand(128, 64))


def tied():
    body = "e = Gather(table, ids)  h = Tanh(e)  y = MatMul(h, head)"
    return parse("int64[N,S] ids", body, table=rand(4200, 64), head=rand(4200, 64).T.copy())


def bags():
    return parse("int64[N] indices, int64[M] offsets", COUNTED, table=rand(9, 4))


BAGS = {"indices": i64([3, 1, 8, 2]), "offsets": i64([0, 1, 1, 4])}
# The original, its input, the options, and the error allowed relative to the output's scale.
CASES = {
    "demo": (demo.build, IDS, {}, 1e-4),
    "hard sigmoid": (lambda: network(12), IMAGE, {}, 1e-4),
    "hard swish": (lambda: network(12), IMAGE, {"opset": 14}, 1e-4),
    "portable convolution": (lambda: network(12), IMAGE, {"runtime": "portable"}, 1e-4),
    "barrier": (
        lambda: parse("float[N,4] x", norm("<axes=[-1], keepdims=0>"), 14),
        {"x": rand(4, 4)},
        {},
        1e-4,
    ),
    "transformer": (layer, TOKENS, {}, 1e-4),
    "portable transformer": (layer, TOKENS, {"runtime": "portable"}, 1e-4),
    "unpadded": (layer, feed_for([[1, 1, 1]]), {"unpad": "mask"}, 1e-4),
    "tied weight": (tied, IDS, {}, 1e-4),
    "external data": (wide, ROWS, {"external_data": True}, 1e-4),
    "vectorized bags": (bags, BAGS, {}, 1e-4),
    "our ops without their library": (bags, BAGS, {"custom_ops": True}, 1e-4),
    "float16": (wide, ROWS, {"float16": True}, 1e-2),
    "int8": (wide, ROWS, {"quantize": "int8"}, 0.05),
    "portable int8": (wide, ROWS, {"quantize": "int8", "runtime": "portable"}, 0.05),
    "int4": (wide, ROWS, {"quantize": "int4", "opset": 18}, 0.25),
    "portable int4": (wide, ROWS, {"quantize": "int4", "opset": 18, "runtime": "portable"}, 0.25),
}


@pytest.fixture(scope="module")
def cases_file(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("results"), {}
    for number, (name, (build, feed, options, _)) in enumerate(CASES.items()):
        original, path = build(), folder / f"{number}.onnx"
        original.ir_version = onnx.helper.find_min_ir_version_for(original.opset_import)
        written = onnxopt.optimize(original, path, verify=False, **options).report["output"]
        arrays = {
            port: {"dtype": x.dtype.name, "shape": x.shape, "items": x.ravel().tolist()}
            for port, x in feed.items()
        }
        cases[name] = {"model": str(path), "data": written["data_path"], "feed": arrays}
    (folder / "cases.json").write_text(json.dumps(cases))
    return folder / "cases.json"


@pytest.fixture(scope="module", params=COMMANDS)
def outputs(request, cases_file):
    environment = {**os.environ, "NODE_PATH": str(BUILD / "onnxruntime-web/node_modules")}
    command = [*COMMANDS[request.param], cases_file]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    answer = json.loads(done.stdout)
    assert answer["version"].startswith(request.param)
    return answer["outputs"]


@pytest.mark.parametrize("name", CASES)
def test_a_result_agrees_with_its_original(outputs, name):
    build, feed, _, tolerance = CASES[name]
    assert not isinstance(outputs[name], str), outputs[name]
    for expected, found in zip(session(build()).run(None, feed), outputs[name], strict=True):
        actual = np.array(found["items"], found["dtype"]).reshape(found["shape"])
        bound = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, 0, bound, strict=True)

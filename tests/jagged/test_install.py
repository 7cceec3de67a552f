"""`pip install` of the real project, on a machine that lacks a compiler or nvcc."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import onnx
import pytest

from tests.jagged.cases import build, small_case

pytestmark = pytest.mark.install

USE = """
import numpy as np, onnxopt
feed = {"permute": np.int64([1, 0]), "lengths": np.int64([1, 2]), "values": np.int64([7, 8, 9])}
print(onnxopt.session("model.onnx").run(None, feed)[1].tolist())
try:
    print(onnxopt.library_path())
except onnxopt.OnnxoptError as error:
    print(error)
"""


def install(folder, **variables):
    """Returns what `doctor` says, and the lines that USE prints."""
    command = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-deps",
        "--target",
        folder / "site",
    ]
    subprocess.run([*command, Path(__file__).parents[2]], env=os.environ | variables, check=True)
    onnx.save(build(small_case("1d", weights=None)), folder / "model.onnx")
    # -S leaves out the hook of the editable install, which would win over the path.
    paths = {"PYTHONPATH": os.pathsep.join([str(folder / "site"), sysconfig.get_path("purelib")])}

    def python(*arguments):
        return subprocess.check_output(
            [sys.executable, "-S", *arguments], cwd=folder, env=os.environ | paths, text=True
        )

    return json.loads(python("-m", "onnxopt", "doctor", "--json", "-")), python(
        "-c", USE
    ).splitlines()


def test_without_a_compiler_models_run_on_their_bodies(tmp_path):
    data, lines = install(
        tmp_path,
        PATH=str(tmp_path),
        CXX="",
        CC="",
        ONNXOPT_CUDA="AUTO",
        CMAKE_ARGS="-DCMAKE_FIND_USE_CMAKE_SYSTEM_PATH=OFF",
    )
    assert data["library"] is None
    assert data["jagged_ops"] == {"bodies": "ok", "cpu": "not built", "cuda": "not built"}
    assert "install a C++17 compiler" in data["notes"][-1]
    assert lines[0] == "[8, 9, 7]"
    assert "no op library" in lines[1]


def test_with_an_nvcc_that_does_not_work_the_cpu_kernels_are_built(tmp_path):
    data, lines = install(tmp_path, CUDACXX="/bin/false", ONNXOPT_CUDA="AUTO")
    assert data["jagged_ops"] == {"bodies": "ok", "cpu": "ok", "cuda": "not built"}
    assert lines == ["[8, 9, 7]", str(tmp_path / "site/onnxopt/runtime/libonnxopt_ops.so")]

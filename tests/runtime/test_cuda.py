"""What happens around onnxruntime's CUDA provider, with every GPU hidden from it."""

import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import onnxruntime
import pytest

import onnxopt
from onnxopt.runtime import cuda
from onnxopt.runtime.session import CPU
from tests.support import model, runner

pytestmark = pytest.mark.skipif(
    cuda.CUDA not in onnxruntime.get_available_providers(), reason="there is no CUDA provider"
)
NEG = model("(float[2] x) => (float[2] y) { y = Neg(x) }")


def without_gpu(*arguments):
    return subprocess.run(
        [sys.executable, *arguments],
        capture_output=True,
        text=True,
        cwd=Path(__file__).parents[2],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": "-1"},
    )


@pytest.mark.parametrize(
    ("load", "wanted"),
    [
        (lambda: onnxopt.session(NEG), False),
        (lambda: onnxopt.session(NEG, providers=[CPU]), False),
        (lambda: onnxopt.session(NEG, None, [cuda.CUDA]), True),
        (lambda: onnxopt.session(NEG, providers=[(cuda.CUDA, {"device_id": 0}), CPU]), True),
        (lambda: runner(NEG), False),
        (lambda: runner(NEG, providers=cuda.CUDA), True),
    ],
)
def test_cuda_is_preloaded_only_for_a_provider_that_needs_it(load, wanted):
    with mock.patch.object(cuda, "_preload") as preload:
        load()
    assert preload.called == wanted


def test_doctor_says_why_the_provider_did_not_start():
    done = without_gpu("-m", "onnxopt", "doctor", "--json", "-")
    assert (done.returncode, done.stderr) == (0, "")
    data = json.loads(done.stdout)
    assert data["cuda_provider"].startswith(("did not start: lib", "did not start: CUDA failure"))
    assert any("NVIDIA driver" in note for note in data["notes"])
    assert data["jagged_ops"]["cuda"] != "ok"


def test_an_error_of_the_device_is_cut_down_to_its_cause():
    cause = "CUDA failure 100: no CUDA-capable device is detected"
    error = RuntimeError(f"/src/cuda_call.cc:129 void CudaCall() {cause} ; GPU=-1 ; hostname=a")
    with (
        mock.patch.object(onnxruntime, "InferenceSession", side_effect=error),
        mock.patch.object(onnxruntime, "set_default_logger_severity"),
    ):
        assert cuda.start_failure(b"") == cause


@pytest.mark.parametrize(
    ("version", "status", "words"),
    [(11080, 0, "is for CUDA 11; update"), (99000, 100, "no GPU"), (99000, 0, "extra `cuda`")],
)
def test_the_advice_follows_the_driver(version, status, words):
    driver = SimpleNamespace(
        cuDriverGetVersion=lambda out: setattr(out._obj, "value", version), cuInit=lambda _: status
    )
    with mock.patch("ctypes.CDLL", return_value=driver):
        assert words in cuda.advice()


def test_the_cpu_cannot_answer_for_the_gpu():
    done = without_gpu(
        "-c", f"from onnxopt.report import doctor; print(doctor._try_permute('{cuda.CUDA}', False))"
    )
    assert done.stdout.startswith("failed")


@pytest.mark.slow
def test_the_gpu_check_does_not_pass_without_a_gpu():
    tests = "tests/jagged/test_bad_data.py"
    done = without_gpu("-m", "pytest", "-q", "--require-gpu", "-m", "gpu", tests)
    assert done.returncode == 1
    assert "the GPU tests did not run: the CUDA provider did not start: " in done.stdout

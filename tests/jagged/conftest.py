"""The four things that can run a jagged op."""

import shutil
import subprocess
import sys
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import onnxruntime
import pytest

from onnxopt.runtime.library import find_library
from onnxopt.runtime.session import forbid_fallback
from tests.jagged.cases import build

ROOT = Path(__file__).parents[2]


@dataclass
class Engine:
    name: str
    library: Path | None = None
    provider: str = "CPUExecutionProvider"

    def session(self, model, threads=3):
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads = threads
        if self.library:
            options.register_custom_ops_library(str(self.library))
        forbid_fallback(options, self.provider)
        loaded = onnxruntime.InferenceSession(
            model.SerializeToString(), options, [self.provider], enable_fallback=False
        )
        assert self.provider in loaded.get_providers()
        return loaded

    def run(self, case, **options):
        """A kernel gets a model without bodies, so that nothing else can answer."""
        return self.session(build(case, bodies=not self.library, **options)).run(None, case)

    def marks_faults(self, case):
        """Whether bad data only marks the outputs here, since an error would take a wait for the GPU."""
        sized = "total" in case and ("batch_sizes" not in case or "total_samples" in case)
        return sized and self.name in ("emulated", "cuda")


def _build_emulated():
    import fcntl  # which Windows lacks

    # Without the lock, one worker could load the library while another's make is writing it.
    with open(ROOT / "customops/Makefile") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run(["make", "--silent", "-C", ROOT / "customops", "emulated"], check=True)


@cache
def _engine(name):
    if name == "body":
        return Engine(name)
    if name == "emulated":
        if sys.platform != "linux" or not (shutil.which("make") and shutil.which("g++")):
            pytest.skip("the emulated build needs Linux, make and g++")
        _build_emulated()
        return Engine(name, ROOT / "build/customops/libonnxopt_emulated.so")
    if find_library() is None:
        pytest.skip("the op library was not built")
    if name == "kernel":
        return Engine(name, find_library())
    return Engine(name, find_library(), "CUDAExecutionProvider")


_KERNELS = [
    "kernel",
    pytest.param("emulated", marks=pytest.mark.slow),  # which must be compiled first
    pytest.param("cuda", marks=pytest.mark.gpu),
]


@pytest.fixture(params=[*_KERNELS, "body"])
def engine(request):
    return _engine(request.param)


@pytest.fixture(params=_KERNELS)
def kernel(request):
    return _engine(request.param)


@pytest.fixture
def cpu_kernel():
    return _engine("kernel")

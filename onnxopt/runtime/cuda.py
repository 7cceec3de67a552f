"""Load the libraries of onnxruntime's CUDA provider, and say why the provider does not start."""

import ctypes
import io
import os
import re
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import cache
from typing import IO, Any

CUDA = "CUDAExecutionProvider"
# The providers that run on a GPU, and onnxruntime's name for their device.
DEVICES = {CUDA: "cuda", "TensorrtExecutionProvider": "cuda"}


def preload_for(providers: Iterable[Any] | None) -> None:
    """Load CUDA and cuDNN if a provider needs them. pip puts them where no loader looks."""
    names = (entry[0] if isinstance(entry, tuple) else entry for entry in providers or ())
    if any(isinstance(name, str) and name in DEVICES for name in names):
        _preload()


@cache
def _preload() -> None:
    import onnxruntime

    with redirect_stdout(io.StringIO()):  # the provider itself names a library that it lacks
        onnxruntime.preload_dlls()


def start_failure(model: bytes) -> str | None:
    """Return why the CUDA provider does not start on `model`, or None if it does.

    It takes over the standard error and the log level, so call it only in a process of ours.
    """
    import onnxruntime

    _preload()
    onnxruntime.set_default_logger_severity(2)
    with tempfile.TemporaryFile() as log:
        # A library that is missing is only logged, and a device that is missing is raised.
        try:
            with _stderr_into(log):
                session = onnxruntime.InferenceSession(model, None, [CUDA], enable_fallback=False)
        except Exception as error:  # onnxruntime's errors share no narrower base
            return _gist(str(error))
        if CUDA in session.get_providers():
            return None
        log.seek(0)
        return _gist(log.read().replace(b"\0", b"").decode(errors="replace"))  # UTF-16 on Windows


def advice() -> str:
    """Say what to do about a provider that does not start, after asking NVIDIA's driver."""
    from onnxruntime import cuda_version

    needed = int(cuda_version.split(".")[0])
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return "this machine has no NVIDIA driver, which only running on a GPU needs"
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    if (offered := version.value // 1000) < needed:
        return f"the NVIDIA driver is for CUDA {offered}; update it for onnxruntime's CUDA {needed}"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no GPU that it can use (CUDA error {status})"
    return f"onnxruntime needs CUDA {needed} and cuDNN 9, which onnxopt's extra `cuda` installs"


@contextmanager
def _stderr_into(file: IO[bytes]) -> Iterator[None]:
    kept = os.dup(2)
    os.dup2(file.fileno(), 2)
    try:
        yield
    finally:
        os.dup2(kept, 2)
        os.close(kept)


def _gist(text: str) -> str:
    """Return the cause from onnxruntime's message, without its colours and places in its source."""
    text = re.sub(r"\x1b\[[\d;]*m", "", text)
    if cause := re.search(r"(?:with error: |(?=CU[A-Z]+ failure \d))(.+?)(?: ; |$)", text, re.M):
        text = cause[1]
    return " ".join(text.split()) or "onnxruntime gives no reason"

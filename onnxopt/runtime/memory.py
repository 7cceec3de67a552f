"""Manage the allocator that a runner's sessions share, and measure the process's memory."""

import ctypes
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxopt.runtime import library

_SAME_AS_REQUESTED = 1
_M_PERTURB = -6
_lock = threading.Lock()
_pooled: bool | None = None  # whether it is our library's page pool; None until one is registered


def share_allocator(options: Any) -> None:
    """Make a session use the shared allocator. Sessions that do not ask for it are unaffected."""
    global _pooled
    with _lock:
        if _pooled is None:
            _pooled = _register_pool()
            if not _pooled:
                _register_arena()
    options.add_session_config_entry("session.use_env_allocators", "1")


def _register_pool() -> bool:
    import onnxruntime

    if sys.platform != "linux" or library.find_library() is None:
        return False
    library.register_library(onnxruntime.SessionOptions())  # which shows it onnxruntime's API
    share = library.entry_points().OnnxoptShareAllocator
    share.restype = ctypes.c_bool
    return bool(share())


def _register_arena() -> None:
    import onnxruntime as ort

    cpu = ort.OrtMemoryInfo(
        "Cpu", ort.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, ort.OrtMemType.DEFAULT
    )
    with suppress(RuntimeError):  # the program has registered its own, which serves as well
        ort.create_and_register_allocator(
            cpu, ort.OrtArenaCfg({"arena_extend_strategy": _SAME_AS_REQUESTED})
        )


def trim_pool(size: int = 0) -> None:
    """Give back the pool's free pages, until it holds no more than `size` bytes in all."""
    if _pooled:
        library.entry_points().OnnxoptTrimAllocator(ctypes.c_size_t(max(size, 0)))


def trim_heap() -> None:
    """Give back what onnxruntime freed after loading a model, which glibc would otherwise keep."""
    _call_glibc("malloc_trim", 0)


def scramble_heap(on: bool) -> None:
    """Make glibc fill new memory with floats of about 1e7. Call it only in a process of ours."""
    _call_glibc("mallopt", _M_PERTURB, 0xB4 * on)


def _call_glibc(function: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with suppress(AttributeError):  # another C library
            getattr(ctypes.CDLL(None), function)(*arguments)


def resident_bytes() -> tuple[int, int] | None:
    """Return the process's present and peak memory, or None if the system does not tell."""
    with suppress(OSError, KeyError):
        lines = Path("/proc/self/status").read_text(errors="replace").splitlines()
        status = {name: rest for name, _, rest in (line.partition(":") for line in lines)}
        now, most = (int(status[name].split()[0]) * 1024 for name in ("VmRSS", "VmHWM"))
        return now, most
    return None

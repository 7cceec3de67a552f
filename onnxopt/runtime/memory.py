"""Manage the allocator that a runner's sessions share, and measure the process's memory."""

import ctypes
import math
import mmap
import os
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Array
from onnxopt.runtime import library

_SAME_AS_REQUESTED = 1  # an arena then grows by what is asked for, not by a power of two
_M_PERTURB = -6  # of glibc's mallopt
_THREAD_HEAP = 64 * MIB  # the size of each heap that glibc makes for a thread
_lock = threading.Lock()
_pooled: bool | None = None  # whether it is our library's page pool; None until one is registered


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def share_allocator() -> bool:
    """Register the allocator for sessions that ask for it, and return whether it is our pool."""
    global _pooled
    with _lock:
        if _pooled is None:
            _pooled = _register_pool()
            if not _pooled:
                _register_arena()
    return _pooled


@cache
def native() -> ctypes.PyDLL:
    """Return the op library's functions for memory, which only a build for Linux has."""
    functions, size, address = library.entry_points(), ctypes.c_size_t, ctypes.c_void_p
    signatures: tuple[tuple[Any, ...], ...] = (
        (functions.OnnxoptShareAllocator, ctypes.c_bool),
        (functions.OnnxoptTrimAllocator, None, size),
        (functions.OnnxoptOpenAccount, None, size),
        (functions.OnnxoptCloseAccount, size),
        (functions.OnnxoptDetach, address, ctypes.POINTER(size)),
        (functions.OnnxoptStartWorkers, None, ctypes.c_bool),
        (functions.OnnxoptFree, None, address),
        (functions.OnnxoptGuard, ctypes.c_int, address, size),
        (functions.OnnxoptUnguard, None, ctypes.c_int),
    )
    for function, result, *parameters in signatures:
        function.restype, function.argtypes = result, parameters
    return functions


def _register_pool() -> bool:
    import onnxruntime

    if sys.platform != "linux" or library.find_library() is None:
        return False
    library.register_library(onnxruntime.SessionOptions())  # which shows it onnxruntime's API
    return bool(native().OnnxoptShareAllocator())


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
    """Give back the pool's free pages, but for `size` bytes of them."""
    if _pooled:
        native().OnnxoptTrimAllocator(max(size, 0))


def open_account(allowance: int = sys.maxsize) -> None:
    """Have the pool refuse this thread more than `allowance` bytes beyond what it frees."""
    if _pooled:
        native().OnnxoptOpenAccount(max(allowance, 0))


def close_account() -> int:
    """Lift the limit. Return the allowance that a refused allocation needed, or else 0."""
    return int(native().OnnxoptCloseAccount()) if _pooled else 0


@contextmanager
def starting_workers() -> Iterator[None]:
    """Mark the threads that a session starts, since the pool waits for them before it refuses."""
    if not _pooled:
        yield
        return
    try:
        native().OnnxoptStartWorkers(True)
        yield
    finally:
        native().OnnxoptStartWorkers(False)


def empty(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    """Return a new array. A large one avoids the heap, of which glibc keeps one for each thread."""
    if sys.platform != "linux" or (size := math.prod(shape) * dtype.itemsize) < MIB:
        return np.empty(shape, dtype)
    pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):  # only a hint, which makes fresh pages far cheaper
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def guard(mapping: memoryview) -> bool:
    """Return whether a mapping is now safe to read even if its file is cut short.

    It would then read as zeros, so the caller must check the file when it is done.
    """
    if not _pooled:
        return sys.platform == "win32"  # which does not let a mapped file be cut
    slot = native().OnnxoptGuard(np.frombuffer(mapping, np.uint8).ctypes.data, len(mapping))
    if slot >= 0:
        weakref.finalize(mapping.obj, native().OnnxoptUnguard, slot)
    return bool(slot >= 0)


def trim_heap() -> None:
    """Give back what onnxruntime freed after loading a model, which glibc would otherwise keep."""
    # It leaves the free end of another thread's heap alone, unless a block is put behind it.
    count = 0 if threading.current_thread() is threading.main_thread() else _THREAD_HEAP // MIB
    blocks = [np.empty(MIB, np.uint8) for _ in range(count)]
    del blocks[:-1]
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

"""Move a session's weights into a file, so that they take memory only while the session runs.

Kernels pack their weights on loading, into memory from our pool. That memory is written to a file,
and the file is mapped at the same addresses. The session notices nothing, but the pages can now be
dropped, and come back from the file when they are read. This needs Linux and the pool.
"""

import ctypes
import mmap
import os
import tempfile
import weakref
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from onnxopt.runtime.memory import native

_MAP_FIXED = 0x10
_HUGE_PAGE = 2 << 20
_READ_AHEAD = 128 << 10  # one call may read no more


class _Span(NamedTuple):
    address: int
    size: int


class PagedWeights:
    """These are the pages of the session that was loaded in this thread's last account.

    They are what it took from the pool, and what it has mapped of the files in `folder`. The
    `session` is held, since it unmaps the latter when it ends.
    """

    def __init__(self, session: object, folder: Path) -> None:
        self._session, self._spans = session, list(_mappings_in(folder))
        size = ctypes.c_size_t()
        while address := native().OnnxoptDetach(size):
            weakref.finalize(self, native().OnnxoptFree, address).atexit = False
            self._spans.append(_Span(address, size.value))
        self.size = sum(span.size for span in self._spans)
        with tempfile.TemporaryFile(dir=folder) as file:
            for span in self._spans:
                # At the same place in a huge page, one entry of the page table can map all of that.
                offset = file.seek(file.tell() + (span.address - file.tell()) % _HUGE_PAGE)
                file.write((ctypes.c_char * span.size).from_address(span.address))
                file.flush()
                # Being shared, the mapping keeps whatever a kernel may still write there.
                access, flags = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
                if _libc().mmap(*span, access, flags, file.fileno(), offset) != span.address:
                    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def read_ahead(self) -> None:
        """Have the system start to read what it no longer caches. That takes none of our memory."""
        cached = ctypes.c_ubyte()
        for address, size in self._spans:
            _libc().mincore(address + size - mmap.PAGESIZE, mmap.PAGESIZE, cached)
            for offset in () if cached.value & 1 else range(0, size, _READ_AHEAD):
                length = min(_READ_AHEAD, size - offset)
                _libc().madvise(address + offset, length, mmap.MADV_WILLNEED)

    def drop(self) -> None:
        for span in self._spans:
            _libc().madvise(*span, mmap.MADV_DONTNEED)


def _mappings_in(folder: Path) -> Iterator[_Span]:
    inside = os.fsencode(f"/{folder.name}/")  # a random name
    with open("/proc/self/maps", "rb") as lines:
        for line in (line for line in lines if inside in line):
            start, end = (int(number, 16) for number in line.split()[0].split(b"-"))
            yield _Span(start, end - start)


@cache
def _libc() -> ctypes.CDLL:
    libc, span = ctypes.CDLL(None, use_errno=True), (ctypes.c_void_p, ctypes.c_size_t)
    libc.madvise.argtypes = (*span, ctypes.c_int)
    libc.mincore.argtypes = (*span, ctypes.POINTER(ctypes.c_ubyte))
    libc.mmap.argtypes = (*span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64)
    libc.mmap.restype = ctypes.c_void_p
    return libc

"""Payloads are read from these files: the user's own, and our scratch file."""

import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO

from onnxopt.common.errors import InputError, OutputError
from onnxopt.common.units import GIB, KIB, MIB
from onnxopt.ir.payload import Bytes, Memory, Payload, Region, Vault

_SPILL_FROM = 64 * KIB
_HELD_IN_MEMORY = 16 * MIB


class InputFile:
    """A file is opened for each read, since a model may have more than a process has handles."""

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path = path.resolve()
        self.size, self._stamp = status.st_size, stamp(status)
        self._name, self._status_time = path.absolute(), status.st_ctime_ns
        self._held: IO[bytes] | None = None

    def hold(self) -> None:
        """Keep the file open, so that it can still be read once it is removed or renamed."""
        self._held = self.open()
        weakref.finalize(self, self._held.close)

    def check_unchanged(self) -> None:
        """Raise InputError unless the file's name still leads to the content that was first seen.

        This is stricter than a read, which goes on after a link is redirected or a mode is changed.
        The status time shows even a copy that has kept the size and the modification time.
        """
        with suppress(OSError):
            status = self._name.stat()
            if (stamp(status), status.st_ctime_ns) == (self._stamp, self._status_time):
                return
        raise InputError(f"{self._name} has changed while it was in use; try again")

    def open(self) -> IO[bytes]:
        try:
            file = self.path.open("rb")
        except OSError as error:
            raise InputError(f"cannot read {self.path}: {error.strerror}") from None
        try:
            return self._unchanged(file)
        except InputError:
            file.close()
            raise

    def _unchanged(self, file: IO[bytes]) -> IO[bytes]:
        if stamp(os.fstat(file.fileno())) != self._stamp:
            raise InputError(f"{self.path} has changed since it was opened; load it again")
        return file

    def read(self, offset: int, length: int) -> Bytes:
        if self._held is not None:  # its position would be shared between threads
            if hasattr(os, "pread") and length < GIB:
                return os.pread(self._unchanged(self._held).fileno(), length, offset)
            return bytes(self.map(offset, length)) if length else b""
        with self.open() as file:
            file.seek(offset)
            data = file.read(length)
            self._unchanged(file)  # it may have been written to during the read
            return data

    def map(self, offset: int, length: int) -> Bytes:
        if self._held is not None:
            return map_file(self._unchanged(self._held), offset, length)
        with self.open() as file:
            return map_file(file, offset, length)


def check_unchanged(files: Iterable[InputFile]) -> None:
    for file in files:
        file.check_unchanged()


@contextmanager
def suspecting_changes(files: Iterable[InputFile]) -> Iterator[None]:
    """If the block fails and one of the files has changed, report that change as the cause."""
    try:
        yield
    except Exception:
        check_unchanged(files)
        raise


class SpillingVault(Vault):
    """This vault moves computed tensors to an unnamed temporary file once they add up."""

    def __init__(self, folder: Path | None = None) -> None:
        super().__init__()
        self._folder = folder
        self._file: IO[bytes] | None = None
        self._held = 0
        self._position = threading.Lock()  # a runner reads from several threads

    def keep(self, data: Bytes) -> Payload:
        if len(data) < _SPILL_FROM or self._held + len(data) <= _HELD_IN_MEMORY:
            self._held += len(data)
            return Memory(data)
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(0, os.SEEK_END)
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            folder = self._folder or tempfile.gettempdir()
            raise OutputError(f"cannot write to {folder}: {error.strerror}") from None
        return Region(self, offset, len(data))

    def read(self, offset: int, length: int) -> Bytes:
        assert self._file is not None
        with self._position:
            self._file.seek(offset)
            return self._file.read(length)

    def map(self, offset: int, length: int) -> Bytes:
        assert self._file is not None
        return map_file(self._file, offset, length)


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Identify one version of a file, under whichever name it has."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def map_file(file: IO[bytes], offset: int, length: int) -> memoryview:
    """Map a part of a file. Its pages stop counting as resident when the view is dropped."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
    return memoryview(window)[lead:]

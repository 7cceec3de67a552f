"""Payloads are read from these files: the user's own, and our scratch file."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import IO

from onnxopt.common.errors import InputError, OutputError
from onnxopt.common.units import GIB, KIB, MIB
from onnxopt.ir.payload import Bytes, Memory, Payload, Region, Vault

_SPILL_FROM = 64 * KIB
_HELD_IN_MEMORY = 16 * MIB
_ALIGNMENT = 64


class InputFile:
    """An input file notices when it is changed, and then raises InputError.

    Unless it is held, it is opened for each read: a model may have more files than a process has
    handles.
    """

    def __init__(self, path: Path) -> None:
        status = path.stat()
        self.path = path.resolve()
        self.size, self._stamp = status.st_size, stamp(status)
        self._name, self._status_time = path.absolute(), status.st_ctime_ns
        self._held: IO[bytes] | None = None
        self._copy: Payload | None = None

    def hold(self) -> None:
        """Keep the file open, so that it can still be read once it is removed or renamed."""
        self._held = self.open()
        weakref.finalize(self, self._held.close)

    def copy_to(self, vault: "SpillingVault") -> None:
        """Read from a copy from now on, which outlives the file and takes no handle of its own."""
        self._copy = vault.spill(Region(self, 0, self.size).chunks())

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

    def open(self, buffering: int = -1) -> IO[bytes]:
        try:
            file = self.path.open("rb", buffering)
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
        if self._copy is not None:
            return self._copy.read(offset, length)
        with nullcontext(self._held) if self._held else self.open(buffering=0) as file:
            parts = range(offset, offset + length, GIB)  # one call reads less than 2 GiB
            data = b"".join([_read_at(file, at, min(GIB, parts.stop - at)) for at in parts])
            self._unchanged(file)  # it may have been written to during the read
            return data

    def map(self, offset: int, length: int) -> Bytes:
        if self._copy is not None:
            return self._copy.window(offset, length)
        if self._held is not None:
            return map_file(self._unchanged(self._held), offset, length)
        with self.open() as file:
            return map_file(file, offset, length)


def hold_all(files: Iterable[InputFile], vault: "SpillingVault") -> None:
    """Make files outlive their names. Past a quarter of the handles, the smallest are copied."""
    handles = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else 2048
    for count, file in enumerate(sorted(files, key=lambda file: -file.size)):
        if count < handles // 4:
            file.hold()
        else:
            file.copy_to(vault)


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
        self.held_bytes = self.spilled_bytes = 0

    def keep(self, data: Bytes) -> Payload:
        if len(data) < _SPILL_FROM or self.held_bytes + len(data) <= _HELD_IN_MEMORY:
            self.held_bytes += len(data)
            return Memory(data)
        return self.spill([data])

    def spill(self, chunks: Iterable[Bytes]) -> Payload:
        """Write the chunks to the file, and return them as one payload."""
        folder = existing_ancestor(self._folder) if self._folder else tempfile.gettempdir()
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            offset = self._file.seek(self.spilled_bytes + -self.spilled_bytes % _ALIGNMENT)
            self._file.writelines(chunks)
            self._file.flush()
        except OSError as error:
            raise OutputError(f"cannot write to {folder}: {error.strerror}") from None
        self.spilled_bytes = self._file.tell()
        return Region(self, offset, self.spilled_bytes - offset)

    def read(self, offset: int, length: int) -> Bytes:
        assert self._file is not None
        return _read_at(self._file, offset, length) if length < GIB else self.map(offset, length)

    def map(self, offset: int, length: int) -> Bytes:
        assert self._file is not None
        return map_file(self._file, offset, length)


def _read_at(file: IO[bytes], offset: int, length: int) -> bytes:
    """Read without the file's position, which threads and forked processes share."""
    if hasattr(os, "pread"):
        return os.pread(file.fileno(), length, offset)
    return bytes(map_file(file, offset, length)) if length else b""


def existing_ancestor(path: Path) -> Path:
    """Return the path, or else the nearest one above it that exists."""
    return next((place for place in (path, *path.parents) if os.path.lexists(place)), path)


def stamp(status: os.stat_result) -> tuple[int, int, int]:
    """Identify one version of a file, under whichever name it has."""
    return status.st_ino, status.st_size, status.st_mtime_ns


def map_file(file: IO[bytes], offset: int, length: int) -> memoryview:
    """Map a part of a file. Its pages stop counting as resident when the view is dropped."""
    lead = offset % mmap.ALLOCATIONGRANULARITY
    window = mmap.mmap(file.fileno(), lead + length, access=mmap.ACCESS_READ, offset=offset - lead)
    return memoryview(window)[lead:]

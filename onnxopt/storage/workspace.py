"""Replace files atomically, from a hidden folder and under locks that keep two runs apart."""

import os
import shutil
import sys
import zlib
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from onnxopt.common.errors import OutputError

if sys.platform != "win32":
    import fcntl


class Workspace:
    """A workspace is the folder where one run writes the files that are to replace `output`.

    Its journal lists the files outside the folder that the run may have to remove. The run holds a
    lock on the journal, so one that can be locked is a killed run's, for the next to take over.
    Folders that are missing above the output are made, and removed again if no output comes.
    """

    def __init__(self, output: Path) -> None:
        self._output = output
        # A digest, since the output's own name may be as long as a name can be.
        self._prefix = f".onnxopt-{zlib.crc32(os.fsencode(output.name.lower())):08x}"
        self.folder = output.with_name(f"{self._prefix}-{os.urandom(8).hex()}")
        self._made = [folder for folder in output.parents if not os.path.lexists(folder)]
        try:
            self._journal = self._open_journal()
        except BaseException:
            self._remove_made_folders()
            raise

    def _open_journal(self, retries: int = 3) -> "_LockFile":
        try:
            self._output.parent.mkdir(parents=True, exist_ok=True)
            return _LockFile(self.folder.with_suffix(".journal"))
        except FileNotFoundError:  # a run beside ours has failed, and removed the empty folder
            if not retries:
                raise
            return self._open_journal(retries - 1)

    def _remove_made_folders(self) -> None:
        for folder in self._made:
            with suppress(OSError):
                folder.rmdir()

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._journal.close(remove=not self.entries())
        if not os.path.lexists(self._output):
            self._remove_made_folders()

    def entries(self) -> list[str]:
        return self._journal.read().splitlines()

    def record(self, entries: list[str]) -> None:
        self._journal.file.write("".join(f"{entry}\n" for entry in entries).encode())

    def forget(self) -> None:
        self._journal.file.truncate(0)

    def take_over_killed_runs(self) -> None:
        """Remove the folders of killed runs that wrote this output, and adopt their journals."""
        if not self._journal.is_held:  # without locks, a killed run looks like any other
            return
        for path in self._output.parent.glob(f"{self._prefix}-*.journal"):
            if path == self._journal.path:
                continue
            with suppress(OSError), closing(_LockFile(path, wait=False)) as journal:
                if journal.is_held:
                    self.record(journal.read().splitlines())
                    shutil.rmtree(path.with_suffix(""), ignore_errors=True)
                    path.unlink()

    @contextmanager
    def output_lock(self) -> Iterator[bool]:
        """Hold the lock on the output, and yield False if the file system has no locks."""
        lock = _LockFile(self._output.with_name(f"{self._prefix}.lock"))
        try:
            yield lock.is_held
        finally:
            lock.close(remove=True)

    def install(self, staged: Path, target: Path) -> None:
        """Rename a file of the folder into place, with the permissions of the earlier output."""
        if self._output.exists():
            sync(staged)  # a new output has no earlier content to lose, and is spared the wait
            inherit_mode(staged, self._output)
        staged.replace(target)


def sync(path: Path) -> None:
    """Wait until a file is on the disk, or a power cut could leave its name on unwritten blocks."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def set_mode(path: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have one mode for all files
        path.chmod(mode & 0o777)


def inherit_mode(staged: Path, earlier: Path) -> None:
    """Give a file the permissions of the one that it replaces, unless that is a link."""
    if not earlier.is_symlink():
        set_mode(staged, earlier.stat().st_mode)


@contextmanager
def workspace(output: Path, shown: Path | None = None) -> Iterator[Workspace]:
    """Open a workspace for a block. An OSError inside the block becomes an OutputError.

    Its message names `shown`, or else the output.
    """
    try:
        with closing(Workspace(output)) as space:
            space.take_over_killed_runs()
            space.folder.mkdir(0o700)
            yield space
    except OSError as error:
        raise OutputError(f"cannot write {shown or output}: {error.strerror}") from None


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. After the block, that file replaces `path` or a link's target."""
    target = Path(os.path.realpath(path)) if os.path.islink(path) else path
    with workspace(target) as space:
        yield (staged := space.folder / target.name)
        space.install(staged, target)


class _LockFile:
    """The system releases this lock when its process dies. Only the holder removes the file."""

    def __init__(self, path: Path, wait: bool = True) -> None:
        self.path = path
        while True:
            try:
                self.file = path.open("a+b", buffering=0)
            except PermissionError:
                if not path.exists():
                    raise
                self.file = path.open("rb", buffering=0)  # another user's
            self.is_held = self._lock(wait)
            with suppress(FileNotFoundError):  # the holder before us may have removed it
                if not self.is_held or os.path.samestat(os.fstat(self.file.fileno()), path.stat()):
                    return
            self.file.close()

    def _lock(self, wait: bool) -> bool:
        if sys.platform != "win32":
            with suppress(OSError):
                fcntl.flock(self.file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
                return True
        return False

    def read(self) -> str:
        self.file.seek(0)
        return self.file.readall().decode(errors="replace")

    def close(self, remove: bool = False) -> None:
        if not self.is_held:
            self.file.close()  # Windows removes no open file
        if remove:
            with suppress(OSError):
                self.path.unlink()
        if sys.platform != "win32" and self.is_held:
            fcntl.flock(self.file, fcntl.LOCK_UN)  # or a forked child would keep the lock
        self.file.close()

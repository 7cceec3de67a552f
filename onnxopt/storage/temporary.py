"""Find the folder for temporary files that are as large as a model, and what it is made of."""

import os
import tempfile
from pathlib import Path
from typing import NamedTuple

_MOUNTS = Path("/proc/self/mountinfo")
_FOR_LARGE_FILES = Path("/var/tmp")  # where /tmp is a tmpfs, this one is meant to be a disk


class TemporaryFolder(NamedTuple):
    path: Path
    on_disk: bool  # on a tmpfs, a file is memory


def temporary_folder() -> TemporaryFolder:
    """Return the folder that TMPDIR names. Without that variable, prefer one that is a disk."""
    usual = Path(tempfile.gettempdir())
    folders = [usual] if "TMPDIR" in os.environ else [usual, _FOR_LARGE_FILES]
    disk = next((path for path in folders if os.access(path, os.W_OK) and _is_disk(path)), None)
    return TemporaryFolder(disk or usual, disk is not None)


def _is_disk(folder: Path) -> bool:
    if not _MOUNTS.exists():
        return True
    number = folder.stat().st_dev
    device = f"{os.major(number)}:{os.minor(number)}".encode()
    mounts = map(bytes.split, _MOUNTS.read_bytes().splitlines())
    kinds = {fields[fields.index(b"-") + 1] for fields in mounts if fields[2] == device}
    return kinds.isdisjoint((b"tmpfs", b"ramfs"))

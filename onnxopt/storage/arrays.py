"""Read and write named arrays in numpy's files. Nothing is ever pickled or unpickled."""

import json
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.common.errors import InputError, OutputError
from onnxopt.common.text import one_line
from onnxopt.ir import Array
from onnxopt.storage.workspace import replacing

# What an archiver adds when the arrays are zipped again: folders, and macOS's notes on files.
_ARCHIVER_ENTRY = r"(?s)__MACOSX/.*|(.*/)?\.DS_Store|.*/"


def split_source(source: str) -> tuple[str | None, Path]:
    """Split `file.npz` or `name=file.npy` into name and path, though both may contain `=`."""
    cuts = [i for i, character in enumerate(source) if character == "="]
    if not cuts or os.path.exists(source):
        return None, Path(source)
    cut = next((i for i in cuts if os.path.exists(source[i + 1 :])), cuts[0])
    return source[:cut], Path(source[cut + 1 :])


def source_files(sources: Iterable[object]) -> list[Path]:
    """Return the files behind these feeds or pinned values. Anything but a path is skipped."""
    texts = (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike))
    paths = [path for _, path in map(split_source, texts) if os.path.exists(path)]
    return [*paths, *(file for path in paths if os.path.isdir(path) for file in path.glob("*.pb"))]


def read_arrays(sources: Iterable[str]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for label, path in map(split_source, sources):
        content = _read(path)
        if isinstance(content, np.ndarray) and not label:
            raise InputError(f"{path} holds one array without a name; write NAME={path}")
        if isinstance(content, list) and label:
            raise InputError(f"{path} names its arrays itself; give it without {label}=")
        for name, array in content if isinstance(content, list) else [(label or "", content)]:
            if name in arrays:
                raise InputError(f"{name!r} is fed twice")
            arrays[name] = array
    return arrays


def read_array(path: str | os.PathLike[str]) -> Array:
    """Read the one array of a .npy file."""
    content = _read(Path(path))
    if isinstance(content, list):
        raise InputError(f"{path}: a .npz archive; save the one array with numpy.save")
    return content


def _read(path: Path) -> Array | list[tuple[str, Array]]:
    """Read the array of a .npy file, or the named arrays of a .npz file."""
    try:
        with path.open("rb") as file:
            # numpy takes any other file for a pickle, and advises to load it as one.
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path}: neither a .npz nor a .npy file")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            if isinstance(content, np.ndarray):
                return _native(content)
            members = [(name, content[name]) for name in content]
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # those of numpy, zipfile and each compression share no base
        hint = "; save strings with dtype=str" if "allow_pickle" in str(error) else ""
        raise InputError(f"{path}: cannot read it: {one_line(error)}{hint}") from None
    for name, member in members:
        if not isinstance(member, np.ndarray) and not re.fullmatch(_ARCHIVER_ENTRY, name):
            raise InputError(
                f"{path}: a zip archive whose entry {name!r} is no array; "
                "save the arrays with numpy.savez"
            )
    return [(name, _native(member)) for name, member in members if isinstance(member, np.ndarray)]


def _native(array: Array) -> Array:
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def write_arrays(path: Path, results: Mapping[str, Any]) -> None:
    """Write a .npz file, which takes the place of an earlier one only when it is whole."""
    written = set()
    # np.savez would take a name such as `file` for one of its own arguments.
    with replacing(path) as staged, zipfile.ZipFile(staged, "x") as archive:
        for name, result in results.items():
            for key, array in _flattened(name, result):
                if key in written:
                    raise OutputError(f"cannot write {path}: two results would be named {key!r}")
                written.add(key)
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, array, allow_pickle=False)


def _flattened(name: str, result: Any) -> Iterator[tuple[str, Array]]:
    """Yield a result as arrays: a sequence as `name[0]` and so on, and a map as its JSON text."""
    if isinstance(result, list):
        for index, item in enumerate(result):
            yield from _flattened(f"{name}[{index}]", item)
    elif isinstance(result, dict):
        yield name, np.array(json.dumps(result))
    elif result is not None:
        # The format has no name for a dtype that numpy lacks, and float32 holds each exactly.
        dtype = np.float32 if result.dtype.isbuiltin == 2 else result.dtype
        yield name, result.astype(str if result.dtype.kind == "O" else dtype, copy=False)

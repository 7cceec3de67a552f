"""Named arrays in numpy's files. Nothing is ever pickled or unpickled."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt.errors import InputError, OutputError, one_line
from onnxopt.ir import Array


def split_source(source: str) -> tuple[str | None, Path]:
    """`file.npz`, or `name=file.npy`. Both a name and a path may contain `=`."""
    cuts = [i for i, character in enumerate(source) if character == "="]
    if not cuts or os.path.exists(source):
        return None, Path(source)
    cut = next((i for i in cuts if os.path.exists(source[i + 1 :])), cuts[0])
    return source[:cut], Path(source[cut + 1 :])


def source_files(sources: Iterable[object]) -> list[Path]:
    """Those that feeds or pinned values are read from. Anything but a path is passed over."""
    texts = (os.fspath(source) for source in sources if isinstance(source, str | os.PathLike))
    paths = [path for _, path in map(split_source, texts) if os.path.exists(path)]
    return [*paths, *(file for path in paths if os.path.isdir(path) for file in path.glob("*.pb"))]


def read_arrays(sources: Iterable[str]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for source in sources:
        for name, array in _read(*split_source(source)).items():
            if name in arrays:
                raise InputError(f"{name!r} is fed twice")
            arrays[name] = array.astype(array.dtype.newbyteorder("="), copy=False)
    return arrays


def read_array(path: str | os.PathLike[str]) -> Array:
    """Of a .npy file."""
    (array,) = _read("array", Path(path)).values()
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _read(name: str | None, path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise InputError(f"{path}: neither a .npz nor a .npy file")
            file.seek(0)
            content = np.load(file, allow_pickle=False)
            arrays = {name or "": content} if isinstance(content, np.ndarray) else dict(content)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        hint = "; save strings with dtype=str" if "allow_pickle" in str(error) else ""
        raise InputError(f"{path}: cannot read it: {one_line(error)}{hint}") from None
    if isinstance(content, np.ndarray) and not name:
        raise InputError(f"{path} holds one array without a name; write NAME={path}")
    if not isinstance(content, np.ndarray) and name:
        raise InputError(f"{path} names its arrays itself; give it without {name}=")
    return arrays


def write_arrays(path: Path, results: Mapping[str, Any]) -> None:
    """As a .npz file, which takes the place of an earlier one only when it is whole."""
    target = Path(os.path.realpath(path))
    aside = target.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with zipfile.ZipFile(aside, "x") as archive:  # np.savez would take a name such as `file`
            for name, result in results.items():
                for key, array in _flattened(name, result):
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                        np.save(member, array, allow_pickle=False)
        aside.replace(target)
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        aside.unlink(missing_ok=True)


def _flattened(name: str, result: Any) -> Iterator[tuple[str, Array]]:
    """Items of a sequence become `name[0]` and so on, and a map becomes its JSON text."""
    if isinstance(result, list):
        for index, item in enumerate(result):
            yield from _flattened(f"{name}[{index}]", item)
    elif isinstance(result, dict):
        yield name, np.array(json.dumps(result))
    elif result is not None:
        # The format has no name for a dtype that numpy lacks, and float32 holds each exactly.
        foreign = result.dtype.isbuiltin == 2
        yield (
            name,
            result.astype(
                str if result.dtype.kind == "O" else np.float32 if foreign else result.dtype,
                copy=False,
            ),
        )

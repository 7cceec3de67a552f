"""Say what a report was made with and from: the versions, the options and the files."""

import os
import platform
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from importlib import metadata
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import numpy as np

from onnxopt import __version__
from onnxopt.common import options
from onnxopt.report import Data
from onnxopt.storage.arrays import source_files
from onnxopt.storage.external_data import data_files
from onnxopt.storage.folders import list_folder

Arguments = Mapping[str, Any]  # the arguments of a call that are not at their defaults, by name

WHEELS = ("onnxruntime", "onnxruntime-gpu")
# These arguments name files that a command reads.
_MODELS, _ARRAYS = ("model", "a", "b"), ("feed", "set_input")
_OTHER_FILES = ("op_library", "rules", "decisions")
# These only say how a run is reported, and change no result.
_REPORTING = ("json_path", "report", "quiet", "progress", "digests")


def explicit_arguments(arguments: Arguments, defaults: Arguments) -> Data:
    """Return the arguments that may change the result, and are not at their defaults."""
    return {
        name: value
        for name, value in arguments.items()
        if name not in _REPORTING and value is not defaults.get(name)
    }


def provenance(arguments: Arguments, read: list[Data], written: list[Data]) -> Data:
    """Return the keys that every report has. The lists are those of `describe_files`."""
    return {
        "versions": versions(arguments.get("runtime") == options.OPENVINO),
        "options": _plain(arguments),
        "files": {"read": read, "written": written},
    }


def versions(with_openvino: bool = False) -> dict[str, str]:
    """Return the versions of the packages that decide a result, without importing any."""
    found = {"onnxopt": __version__, "python": platform.python_version()}
    for name in ("numpy", "onnx", *WHEELS, *[options.OPENVINO] * with_openvino):
        with suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def files_named(arguments: Arguments) -> list[Path]:
    """Return the files that the options name as inputs, with all those in a folder of models."""
    files = [file for model in _paths(arguments, _MODELS) for file in _files_at(model, arguments)]
    return [*files, *source_files(_items(arguments, _ARRAYS)), *_paths(arguments, _OTHER_FILES)]


def files_read(arguments: Arguments) -> list[Path]:
    """Return the files that the options name as inputs, and the external data of the models."""
    models = _paths(arguments, _MODELS)
    data = [
        (model.parent / name, path) for model in models for name, path in data_files(model).items()
    ]
    return [
        *files_named(arguments),
        *(beside if beside.is_file() else path for beside, path in data),
    ]


def describe_files(paths: Iterable[Path], digests: bool = True) -> list[Data]:
    """Return the path, size and SHA-256 of each regular file, which is read in small pieces."""
    return [_describe(path, digests) for path in dict.fromkeys(paths) if os.path.isfile(path)]


def _describe(path: Path, with_digest: bool) -> Data:
    entry = {"path": str(path), "bytes": path.stat().st_size, "sha256": None}
    if with_digest:
        import hashlib  # which loads OpenSSL

        # Whoever needs a file that cannot be read has the better message for it.
        with suppress(OSError), path.open("rb") as file:
            entry["sha256"] = hashlib.file_digest(file, "sha256").hexdigest()
    return entry


def _files_at(model: Path, arguments: Arguments) -> list[Path]:
    if not (os.path.isdir(model) and (output := arguments.get("output"))):
        return [model]
    listing = list_folder(model, Path(output))
    return [model / name for name in (*listing.models, *listing.others)]


def _paths(arguments: Arguments, names: Iterable[str]) -> list[Path]:
    return [Path(item) for item in _items(arguments, names) if isinstance(item, str | os.PathLike)]


def _items(arguments: Arguments, names: Iterable[str]) -> list[object]:
    values = (arguments.get(name) for name in names)
    return [x for value in values for x in (value if isinstance(value, list | tuple) else [value])]


def _plain(value: object) -> Any:
    """Return an option as JSON's types. What only Python can pass becomes its type's name."""
    if value is None or isinstance(value, str | bool):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Real):
        number = int(value) if isinstance(value, Integral) else float(value)
        return number if isinstance(number, int) or np.isfinite(number) else str(number)
    if isinstance(value, np.ndarray):
        return f"<{value.dtype}{list(value.shape)}>"
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, Collection) and not isinstance(value, bytes):
        items = [*map(_plain, value)]
        return sorted(items, key=str) if isinstance(value, set | frozenset) else items
    return f"<{type(value).__name__}>"

"""Write a report to a file that is none of the inputs and outputs of its run."""

import os
from collections.abc import Sequence
from pathlib import Path

from onnxopt.common.errors import InputError
from onnxopt.report.provenance import Arguments, files_named
from onnxopt.storage.destinations import check_destination
from onnxopt.storage.external_data import data_files, is_data_of
from onnxopt.storage.files import existing_ancestor
from onnxopt.storage.workspace import replacing

_OUTPUTS = ("output", "out", "save_decisions")  # these arguments name what a command writes


def protected_files(arguments: Arguments) -> list[Path]:
    """Return the files that a run with these options reads or writes, apart from its reports."""
    read = files_named(arguments)
    outputs = [Path(arguments[name]) for name in _OUTPUTS if arguments.get(name)]
    model, output = arguments.get("model"), arguments.get("output")
    if output and isinstance(model, str | os.PathLike) and os.path.isdir(model):
        members = (path.relative_to(model) for path in read if path.is_relative_to(model))
        outputs += [Path(output, name) for name in members]
    return [*read, *outputs]


def check_writable(name: str | os.PathLike[str], what: str, protected: Sequence[Path]) -> Path:
    """Return the path, unless it cannot be written, or is a protected file or its weights."""
    path = check_destination(name)
    target = Path(os.path.realpath(path))
    for other in protected:
        real = Path(os.path.realpath(other))
        if real.is_relative_to(target) or (target.is_relative_to(real) and real.suffix == ".onnx"):
            raise InputError(f"{path}: {what} would overwrite {other}")
        weights = map(os.path.realpath, data_files(other).values() if path.exists() else ())
        if str(target) in weights or any(is_data_of(other, p.name) for p in (path, target)):
            raise InputError(f"{path}: {what} would overwrite the weights of {other}")
    if not os.access(folder := existing_ancestor(target.parent), os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot write in the folder {folder}")
    return path


def write_report(path: Path, text: str) -> None:
    """Write a report, which takes the place of an earlier one only when it is whole."""
    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")

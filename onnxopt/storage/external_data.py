"""Find which data files a model reads, and which ones no model reads any more."""

import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from onnxopt.common.errors import InputError
from onnxopt.ir.payload import Vault
from onnxopt.storage.reader import read_skeleton


def is_data_of(output: Path, name: str) -> bool:
    """Return whether `name` is one of the names that we give to the data of `output`."""
    return re.fullmatch(re.escape(output.name) + r"(\.\d+)?\.data", name) is not None


def data_files(model: Path) -> dict[str, Path]:
    """Return a model's data files by location, or none if the model cannot be read."""
    try:
        files = read_skeleton(model, Vault())[1].data_files
    except InputError:
        return {}
    return {location: file.path for location, file in files.items()}


def possible_readers(data: Collection[Path]) -> Iterator[Path]:
    """Yield the files that may be models with their weights in one of these data files.

    A model reads data from its own folder or below. Beside the data, it may have any name.
    """
    beside = {path.parent.resolve() for path in data}
    for folder in beside.union(*(own.parents for own in beside)):
        for path in folder.glob("*"):
            is_named = ".onnx" in path.name.lower() and not path.name.startswith(".onnxopt-")
            if is_named and path.suffix != ".data":
                yield path
            elif folder in beside and os.path.isfile(path) and os.access(path, os.R_OK):
                with path.open("rb") as file:
                    if file.read(1) == b"\x08":  # the tag of ir_version, which comes first
                        yield path


def unused_data(
    data: Iterable[Path], models: Iterable[Path], used: Iterable[Path] = ()
) -> list[Path]:
    """Return the data files that none of the models reads. One that we may not read keeps all."""
    taken = set(used)
    for model in filter(os.path.isfile, models):
        if not os.access(model, os.R_OK):
            return []
        taken.update(data_files(model).values())
    return [path for path in data if path.resolve() not in taken]

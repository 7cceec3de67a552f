"""Refuse, before any work is done, an output that cannot or must not be written."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

from onnxopt.common.errors import InputError
from onnxopt.storage import text
from onnxopt.storage.files import existing_ancestor
from onnxopt.storage.folders import Listing, entry_of

# A rename would replace the link to a stream, or the file that the shell has opened for it.
_STREAM = r"/dev/(std(in|out|err)|fd/\d+)|/proc/[^/]+/fd/\d+"


def check_model_destination(
    name: str | os.PathLike[str], external_data: bool | None, read: Iterable[Path]
) -> Path:
    """Refuse an output that cannot hold the model, or is one of the files in `read`."""
    output = check_destination(name)
    if external_data and (text_format := text.format_of(output)):
        raise InputError(f"{output}: the {text_format} format is written without external data")
    if output.suffix.lower() == ".ort":
        raise InputError(f"{output}: onnxruntime would take it for its own format; name it .onnx")
    for other in read:
        if os.path.realpath(output) == os.path.realpath(other):
            raise InputError(f"{output}: the model would overwrite {other}")
    return output


def check_destination(name: str | os.PathLike[str]) -> Path:
    """Refuse an output path that could never be written as a file."""
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"the output must be a path, not a {type(name).__name__}")
    output = Path(name)
    try:
        if os.fspath(name) == "-" or re.fullmatch(_STREAM, os.path.abspath(output)):
            raise InputError(f"{name}: this cannot be written to a stream; give a file name")
        if os.fspath(name).endswith(("/", os.sep)):
            raise InputError(f"{name}: a folder; give the output's file name")
        if not output.name.isprintable():
            raise InputError(f"{output}: the file name must be valid, printable text")
        if not (above := existing_ancestor(output.parent)).is_dir():
            raise InputError(f"{output}: {above} is not a folder")
        if output.exists() and not output.is_file():
            raise InputError(f"{output}: not a regular file; give the output's file name")
    except OSError as error:
        raise InputError(f"{output}: {error.strerror}") from None
    return output


def check_folders(source: Path, output: Path, listing: Listing) -> None:
    """Refuse an output that could never be written, or that would overwrite other inputs."""
    if os.fspath(output) == "-":
        raise InputError("-: a folder cannot be written to a stream")
    if output.suffix.lower() == ".onnx" and not output.is_dir():
        raise InputError(f"{source} is a folder, so its output is one too, unlike {output}")
    is_in_place = output.resolve() == source.resolve()
    files = [*listing.models, *listing.others]
    inputs = {} if is_in_place else {entry_of(source / name): name for name in files}
    for name in files:
        target = output / name
        if not (blocker := existing_ancestor(target.parent)).is_dir():
            raise InputError(f"{blocker}: not a folder, though {source / name} must go there")
        if target.is_dir():
            raise InputError(f"{target}: a folder, though {source / name} must go there")
        if (other := inputs.get(entry_of(target), name)) != name:
            raise InputError(f"{target}: the output would overwrite the input {source / other}")

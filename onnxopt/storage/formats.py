"""Tell a binary model from other files, and name those that people mistake for a model."""

import re
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import ModelProto

from onnxopt.common.errors import InputError
from onnxopt.storage import wire

LFS_POINTER = "a Git LFS pointer, not the file itself; run `git lfs pull`"

_HEAD = 4096  # bytes that are looked at to tell what a file is
_EXPORT = "export it to ONNX first"
_LFS = rb"version https://git-lfs"
_PAGE = rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|!--|html|head|\?xml)"
_OTHERS = {
    _LFS: LFS_POINTER,
    _PAGE: "an HTML or XML page, not a model; download the raw file",
    rb"\x1f\x8b": "compressed with gzip; unpack it first",
    rb"(?s)PK\x03\x04.*data\.pkl|\x80[\x02-\x05]\x8a\x0a": f"a PyTorch checkpoint; {_EXPORT}",
    rb"PK\x03\x04": f"a zip archive; unpack it or, if it is a checkpoint, {_EXPORT}",
    rb"\x80[\x02-\x05]": f"a Python pickle, such as a PyTorch checkpoint; {_EXPORT}",
    rb"(?s).{4}ORTM": "in onnxruntime's .ort format; use the .onnx file that it was made from",
    rb"(?s).{4}TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb'(?s).{4}\x00{4}\{"': f"a safetensors file, which holds only weights; {_EXPORT}",
    rb"GGUF": f"a GGUF model; {_EXPORT}",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model; {_EXPORT}",
}


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def refuse_other_kinds(path: Path) -> None:
    """Raise an InputError that says what a file is, if it is of a kind that we recognize."""
    head = _head(path)
    for pattern, description in _OTHERS.items():
        if re.match(pattern, head):
            raise InputError(description)


def is_lfs_pointer(path: Path) -> bool:
    return _head(path).startswith(_LFS)


def is_text_model(path: Path) -> bool:
    """Return whether a file lacks the outermost fields of a binary model, whatever its name."""
    with path.open("rb") as file:
        data = wire.FileBuffer(file)
        try:
            found = {field[:2] for field in wire.fields(data, 0, len(data))}
        except DecodeError:
            return True
    return not found >= {
        (ModelProto.IR_VERSION_FIELD_NUMBER, 0),
        (ModelProto.GRAPH_FIELD_NUMBER, wire.LENGTH_DELIMITED),
    }

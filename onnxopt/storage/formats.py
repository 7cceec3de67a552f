"""Files that are not binary ONNX: its text formats, and what people mistake for a model."""

import codecs
import re
import warnings
from itertools import accumulate
from pathlib import Path

from onnx import ModelProto, serialization

from onnxopt.errors import InputError, one_line
from onnxopt.ir.importer import MOST_NESTING, TOO_DEEP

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
_TEXTS = {
    r"\{": "json",
    r"<\s*\w+\s*:": "onnxtxt",
    r"(ir_version|producer_name|opset_import|graph)\s*[:{]": "textproto",
}


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def refuse_other_kinds(path: Path) -> None:
    """For a file that did not parse: say what it is, if that is known."""
    head = _head(path)
    for pattern, description in _OTHERS.items():
        if re.match(pattern, head):
            raise InputError(description)


def is_lfs_pointer(path: Path) -> bool:
    return _head(path).startswith(_LFS)


def _decode(data: bytes) -> str:
    """Windows adds a byte order mark, and its shell redirects as UTF-16."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return data.decode("utf-16" if wide else "utf-8-sig", "replace")


def _text_format(path: Path) -> str | None:
    """By content, since a binary model starts with none of these."""
    start = re.sub(r"\A(\s|#[^\n]*\n)*", "", _decode(_head(path)))
    return next((name for pattern, name in _TEXTS.items() if re.match(pattern, start)), None)


def is_text_model(path: Path) -> bool:
    return _text_format(path) is not None


def read_text_model(path: Path) -> ModelProto:
    name, text = _text_format(path), _decode(path.read_bytes())
    assert name is not None
    marks = re.findall(r"[{}()]", re.sub(r'"(?:[^"\\]|\\.)*+"', "", text))
    # The parsers recurse, and ONNX's own would overflow the stack.
    if max(accumulate(1 if mark in "{(" else -1 for mark in marks), default=0) > 4 * MOST_NESTING:
        raise InputError(TOO_DEEP)
    try:
        with warnings.catch_warnings(action="ignore"):  # that the format is experimental
            return serialization.registry.get(name).deserialize_proto(text, ModelProto())
    except Exception as error:  # the three parsers' errors share no narrower base
        raise InputError(
            f"not an ONNX model in the {name} format: {one_line(error, 200)}"
        ) from None


def output_format(path: Path) -> str | None:
    """The text format that `onnx.load` would expect under this name."""
    name = serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def as_text(model: ModelProto, name: str) -> bytes:
    with warnings.catch_warnings(action="ignore"):
        return bytes(serialization.registry.get(name).serialize_proto(model))

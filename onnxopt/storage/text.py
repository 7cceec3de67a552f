"""Read and write ONNX's text formats, with the serializers behind `onnx.load`."""

import json
import os
import re
import warnings
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from typing import Any

from onnx import GraphProto, ModelProto, serialization

from onnxopt.common.errors import InputError, OutputError
from onnxopt.common.text import one_line
from onnxopt.ir.importer import MOST_NESTING, TOO_DEEP
from onnxopt.ir.tensor import dtype_name
from onnxopt.storage.losses import first_loss

_FORMATS = ("json", "textproto", "onnxtxt")
_HEAD = 4096
_STRING_OR_COMMENT = r'(?s)"(?:[^"\\]|\\.)*+"?|#[^\n]*'


def format_of(path: Path) -> str | None:
    """Name the text format that `onnx.load` expects of this path, or None if it expects binary."""
    name = serialization.registry.get_format_from_file_extension(os.path.splitext(path)[1])
    return None if name == "protobuf" else name


def read_text_model(path: Path) -> ModelProto | None:
    """Parse a file in each format, the extension's first. Return None if the file is no text."""
    expected, errors = format_of(path), []
    if (text := _read_text(path, expected)) is None:
        return None
    for name in dict.fromkeys(filter(None, (expected, *_FORMATS))):
        try:
            return _parse(text, name)
        except InputError:
            raise
        except Exception as error:  # the three parsers' errors share no narrower base
            errors.append(error)
    if expected:
        raise InputError(f"not an ONNX model in the {expected} format: {one_line(errors[0], 200)}")
    raise InputError(
        "text, but not an ONNX model in the json format, nor in textproto or onnxtxt; "
        "with one of these as its extension, the error names the place"
    )


def _read_text(path: Path, expected: str | None) -> str | None:
    with path.open("rb") as raw:
        encoding = json.detect_encoding(raw.read(4))
    try:
        with path.open(encoding=encoding, newline="") as file:
            head = file.read(_HEAD)  # a damaged binary model of gigabytes ends here
            if not expected and re.search(r"[\x00-\x08]", head):
                return None
            text = head + file.read()
    except UnicodeError:
        if expected:
            raise InputError(f"not valid {encoding.upper()}; save it as UTF-8") from None
        return None
    # A string in onnxtxt holds its line ends as they are. A CRLF in it is data, unless every line
    # of the file ends so.
    return text.replace("\r\n", "\n") if text.count("\r\n") == text.count("\n") else text


def _parse(text: str, name: str) -> ModelProto:
    if name == "onnxtxt":  # its parser is native code, and would overflow the stack
        marks = re.findall(r"[{}()]", re.sub(_STRING_OR_COMMENT, "", text))
        depths = accumulate(1 if mark in "{(" else -1 for mark in marks)
        if max(depths, default=0) > 4 * MOST_NESTING:
            raise InputError(TOO_DEEP)
    with warnings.catch_warnings(action="ignore"):  # that the format is experimental
        return serialization.registry.get(name).deserialize_proto(text, ModelProto())


def as_text(model: ModelProto, output: Path, name: str) -> bytes:
    """Print a model, and raise OutputError unless reading the text back gives the same model."""
    text, copy = _round_trip(model, name)
    if copy is not None:
        loss = first_loss(model, copy)
    else:
        unreadable = (what for what, part in _parts(model) if _round_trip(part, name)[1] is None)
        loss = f"{next(unreadable, 'this model')}, which onnx would not read back"
    if loss:
        raise OutputError(f"{output}: the {name} format cannot hold {loss}; write a .onnx file")
    return text


def _round_trip(model: ModelProto, name: str) -> tuple[bytes, ModelProto | None]:
    """Print a model and parse the text. The copy is None if either step fails."""
    try:
        text = bytes(serialization.registry.get(name).serialize_proto(model))
        return text, _parse(text.decode(), name)
    except MemoryError:
        raise
    except Exception:  # the printers' errors share no narrower base either
        return b"", None


def _parts(model: ModelProto) -> Iterator[tuple[str, ModelProto]]:
    """Yield a description and a model of its own for each initializer and node of the graph."""

    def alone(**part: Any) -> ModelProto:
        return ModelProto(ir_version=model.ir_version, graph=GraphProto(name="g", **part))

    for tensor in model.graph.initializer:
        what = f"the {dtype_name(tensor.data_type)} tensor {tensor.name!r}"
        yield what, alone(initializer=[tensor])
    for node in model.graph.node:
        yield f"the {node.op_type} node that makes {', '.join(node.output)!r}", alone(node=[node])

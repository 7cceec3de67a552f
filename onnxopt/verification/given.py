"""The user's own inputs for a check."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, numpy_helper

from onnxopt.errors import InputError, one_line, suggestion
from onnxopt.ir import Value
from onnxopt.options import Feeds, feed_sources
from onnxopt.runner.feeds import accept
from onnxopt.shapes.facts import record
from onnxopt.shapes.standard import fact_from_type
from onnxopt.storage.arrays import read_arrays
from onnxopt.verification.inputs import Feed
from onnxopt.verification.signature import Signature


def read_feeds(feeds: Feeds | None, signature: Signature) -> list[Feed]:
    """Sources add to one case, until an input comes again and starts the next."""
    infos = {info.name: info for info in (*signature.inputs, *signature.optional)}
    cases: list[Feed] = []
    for source in feed_sources(feeds):
        if isinstance(source, Mapping):
            if not (found := dict(source)):
                continue
        elif not isinstance(source, str | os.PathLike):
            raise InputError(f"a feed is a path or a dict of arrays, not a {type(source).__name__}")
        elif os.path.isdir(source):
            found = _read_data_set(Path(source), signature)
        elif not (found := read_arrays([os.fspath(source)])) and infos:
            raise InputError(f"{os.fspath(source)}: the feed holds no array")
        # Real data holds the pinned inputs too.
        found = {name: data for name, data in found.items() if name not in signature.pinned}
        for name in found.keys() - infos.keys():
            hint = suggestion(str(name), infos) or f"; its inputs are {', '.join(infos)}"
            raise InputError(f"cannot feed {name!r}: the model has no such input{hint}")
        if not cases or not cases[-1].keys().isdisjoint(found):
            cases.append({})
        cases[-1].update((name, checked(infos[name], data)) for name, data in found.items())
    return cases


def checked(info: ValueInfoProto, content: Any) -> Any:
    value = Value(info.name, None)  # type: ignore[arg-type]
    record(value, fact_from_type(info.type, lambda _: None))
    return accept(info.name, value, content)


def _read_data_set(folder: Path, signature: Signature) -> Feed:
    """ONNX's test data: input_0.pb and so on, which belong to the input of their name or place."""
    matches = (
        re.fullmatch(r"input_(\d+)\.pb", path.name, re.IGNORECASE) for path in folder.iterdir()
    )
    files = {int(match[1]): folder / match[0] for match in matches if match}
    if not files:
        raise InputError(f"{folder} has no input_0.pb; give a folder such as test_data_set_0")
    known = {info.name: info for info in signature.inputs}
    required = [known.get(name, ValueInfoProto(name=name)) for name in signature.order or known]
    infos, feed = [*required, *signature.optional], {}
    for position, path in sorted(files.items()):
        if position >= len(infos):
            raise InputError(f"{path}: the model has only {len(infos)} inputs")
        try:
            name, content = _read_value(path, infos[position].type.WhichOneof("value"))
        except (DecodeError, OSError, TypeError, ValueError, KeyError) as error:
            raise InputError(f"{path}: cannot read it: {one_line(error)}") from None
        feed[name if any(info.name == name for info in infos) else infos[position].name] = content
    return feed


def _read_value(path: Path, kind: str | None) -> tuple[str, Any]:
    kinds: dict[str | None, tuple[Any, Any]] = {
        "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
        "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
        "map_type": (onnx.MapProto, numpy_helper.to_dict),
    }
    message, convert = kinds.get(kind, (onnx.TensorProto, numpy_helper.to_array))
    proto = message.FromString(path.read_bytes())
    if getattr(proto, "data_location", 0) == onnx.TensorProto.EXTERNAL:
        raise ValueError("its data is in another file")
    return proto.name, convert(proto)

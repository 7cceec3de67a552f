"""Read the user's own inputs and shapes for a check."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ValueInfoProto, numpy_helper

from onnxopt.common.errors import InputError
from onnxopt.common.options import Feeds, Shapes, feed_sources, parse_shapes
from onnxopt.common.text import one_line, suggestion
from onnxopt.ir import Value
from onnxopt.ops.facts import record
from onnxopt.ops.standard import fact_from_type, fixed_sizes
from onnxopt.runner.feeds import accept
from onnxopt.storage.arrays import read_arrays
from onnxopt.verification.inputs.generate import Feed
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import PartialShapes


def read_feeds(feeds: Feeds | None, signature: Signature) -> Iterator[Feed]:
    """Yield the feeds. Sources add to one feed, until an input comes again and starts the next."""
    infos = {info.name: info for info in (*signature.inputs, *signature.optional)}
    case: Feed | None = None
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
            raise InputError(f"cannot feed {name!r}: {_no_such_input(name, infos)}")
        if case is not None and not case.keys().isdisjoint(found):
            yield case
            case = None
        case = (case or {}) | {name: checked(infos[name], data) for name, data in found.items()}
    if case is not None:
        yield case


def read_shapes(shapes: Shapes | None, signature: Signature) -> PartialShapes:
    """Return the shapes of --check-shape, with None for a dim name or a `?`."""
    infos, requested = {info.name: info for info in signature.inputs}, {}
    for name, shape in parse_shapes(shapes, "--check-shape").items():
        lead = f"cannot check {name!r} at {shape}"
        if name in signature.pinned or any(info.name == name for info in signature.optional):
            raise InputError(f"{lead}: it has a value of its own")
        if name not in infos:
            raise InputError(f"{lead}: {_no_such_input(name, infos)}")
        if not infos[name].type.HasField("tensor_type"):
            raise InputError(f"{lead}: it is not a tensor")
        requested[name] = [size if isinstance(size, int) else None for size in shape]
        if (fixed := fixed_sizes(infos[name])) is not None and len(fixed) != len(shape):
            raise InputError(f"{lead}: it has {len(fixed)} dims, not {len(shape)}")
        for axis, (own, size) in enumerate(zip(fixed or (), requested[name], strict=False)):
            if isinstance(own, int) and size not in (None, own):
                raise InputError(f"{lead}: its axis {axis} is fixed at {own}")
    return requested


def _no_such_input(name: object, infos: Mapping[str, ValueInfoProto]) -> str:
    hint = suggestion(str(name), infos) or f"; its inputs are {', '.join(infos)}"
    return f"the model has no such input{hint}"


def checked(info: ValueInfoProto, content: Any) -> Any:
    """Return the content as the input takes it. Raise InputError if it does not fit."""
    value = Value(info.name, None)  # type: ignore[arg-type]
    record(value, fact_from_type(info.type, lambda _: None))
    accepted = accept(info.name, value, content)
    # A scalar that is fed as [1] reaches the nodes with that shape.
    both = isinstance(accepted, np.ndarray) and isinstance(content, np.ndarray | list | tuple)
    return accepted.reshape(np.shape(content)) if both and value.shape == () else accepted


def _read_data_set(folder: Path, signature: Signature) -> Feed:
    """Read input_0.pb and so on, each of which belongs to the input of its name or place."""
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

"""Find what a model has lost on its way through a text format."""

from collections.abc import Iterator
from itertools import zip_longest
from typing import Any

import numpy as np
from google.protobuf.message import Message
from google.protobuf.unknown_fields import UnknownFieldSet
from onnx import ModelProto, TensorProto

from onnxopt.common.errors import InputError
from onnxopt.ir.tensor import canonical_bytes, dtype_name
from onnxopt.storage.wire import DATA_FIELDS


def first_loss(model: ModelProto, copy: ModelProto) -> str | None:
    """Describe the first field in which `copy` differs, as in `graph.node['a'].doc_string`.

    A field that is unset equals its default, and a tensor's data may have moved to another field.
    """
    return next(_losses(model, copy, "model"), None)


def _losses(ours: Message, theirs: Message, place: str) -> Iterator[str]:
    if ours.SerializeToString() == theirs.SerializeToString():
        return
    if len(UnknownFieldSet(ours)):
        yield f"the fields of {place} that the installed onnx does not know"
    members = {member.number: member for m in (ours, theirs) for member, _ in m.ListFields()}
    for number, member in sorted(members.items()):
        if isinstance(ours, TensorProto) and number in DATA_FIELDS:
            continue
        mine, other = getattr(ours, member.name), getattr(theirs, member.name)
        inner = f"{place}.{member.name}"
        # An empty shape is a scalar's and a dim of 0 is a size, so here presence has a meaning.
        is_optional = isinstance(mine, Message) or member.containing_oneof
        if is_optional and ours.HasField(member.name) != theirs.HasField(member.name):
            yield inner
        elif isinstance(mine, Message):
            yield from _losses(mine, other, inner)
        elif member.message_type:
            for index, (item, twin) in enumerate(zip_longest(mine, other)):
                key = getattr(item, "name", "") or getattr(item, "key", "") or index
                if item is None or twin is None:
                    yield f"{inner}[{key!r}]"
                else:
                    yield from _losses(item, twin, f"{inner}[{key!r}]")
        elif member.type == member.TYPE_FLOAT:
            if _float_bits(mine) != _float_bits(other):
                yield f"the exact value of {inner}"
        elif mine != other:
            yield inner
    if isinstance(ours, TensorProto) and _content(ours) != _content(theirs):
        yield f"the exact {dtype_name(ours.data_type)} data of {place}"


def _float_bits(numbers: Any) -> bytes:
    """Return bytes to compare, since `==` would confuse the two zeros and reject every NaN."""
    return np.array(numbers, np.float64).tobytes()


def _content(tensor: Any) -> bytes | None:
    try:
        return tensor.raw_data or canonical_bytes(tensor)
    except InputError:
        return None

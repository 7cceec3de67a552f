"""Swap the tensors in a serialized model without parsing, or even touching, their data."""

import os
from collections.abc import Callable, Iterator
from functools import cache
from typing import IO, Any, overload

from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, TensorProto

from onnxopt.common.units import KIB
from onnxopt.ir.payload import Payload

Piece = bytes | Payload
Descriptor = Any  # of a message; each protobuf backend has its own class

LENGTH_DELIMITED, _GROUP_START, _GROUP_END = 2, 3, 4
# The numbers of the fields in which a tensor can hold its elements.
DATA_FIELDS = {
    member.number
    for member in TensorProto.DESCRIPTOR.fields
    if member.name.endswith("_data") and member.name != "external_data"
}
# Protobuf's own limit on nesting; a subgraph takes three levels.
_MAX_DEPTH = 100
_TENSOR: Descriptor = TensorProto.DESCRIPTOR
_INITIALIZER = (GraphProto.DESCRIPTOR, GraphProto.INITIALIZER_FIELD_NUMBER)
_BLOCK = 16 * KIB


class FileBuffer:
    """This indexes an open file like bytes. A mapping would crash if the file were cut short."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._size = file, file.seek(0, os.SEEK_END)
        self._block, self._start, self._end = b"", 0, 0

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, index: int) -> int: ...

    @overload
    def __getitem__(self, index: slice) -> bytes: ...

    def __getitem__(self, index: int | slice) -> int | bytes:
        if isinstance(index, int):
            if not self._start <= index < self._end:
                self._block = self[index : index + _BLOCK]
                self._start, self._end = index, index + len(self._block)
            return self._block[index - self._start]
        start, end, _ = index.indices(self._size)
        if self._start <= start and end <= self._end:
            return self._block[start - self._start : end - self._start]
        self._file.seek(start)
        return self._file.read(end - start)


Buffer = bytes | FileBuffer


def fields(buffer: Buffer, start: int, end: int) -> Iterator[tuple[int, int, int, int, int]]:
    """Yield the number, wire type, start, start of content and end of each field of a message."""
    position, groups = start, 0
    try:
        while position < end:
            head = position
            key, position = _read_varint(buffer, position)
            content, wire_type = position, key & 7
            if wire_type == LENGTH_DELIMITED:
                length, content = _read_varint(buffer, position)
                position = content + length
            elif wire_type == 0:
                position = _read_varint(buffer, position)[1]
            elif wire_type in (1, 5):
                position += 8 if wire_type == 1 else 4
            elif wire_type == _GROUP_START or (wire_type == _GROUP_END and groups):
                groups += 1 if wire_type == _GROUP_START else -1
                continue  # ONNX has no groups, so this is an unknown field, as is all inside it
            else:
                raise DecodeError("unknown wire type")
            if position > end:
                raise DecodeError("a field runs past the end")
            if not groups:
                yield key >> 3, wire_type, head, content, position
    except IndexError:
        raise DecodeError("a field runs past the end") from None


def _read_varint(buffer: Buffer, position: int) -> tuple[int, int]:
    value = buffer[position]
    if value < 0x80:
        return value, position + 1
    value &= 0x7F
    for shift in range(7, 70, 7):
        position += 1
        value |= (buffer[position] & 0x7F) << shift
        if buffer[position] < 0x80:
            return value, position + 1
    raise DecodeError("a number is too long")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes((*encoded, value))


def size_of(pieces: list[Piece]) -> int:
    return sum(len(piece) if isinstance(piece, bytes) else piece.size for piece in pieces)


def field(number: int, content: list[Piece]) -> list[Piece]:
    """Return the pieces of a length-delimited field with this content."""
    return [_varint(number << 3 | LENGTH_DELIMITED) + _varint(size_of(content)), *content]


@cache
def _ways_to_tensors(message: Descriptor) -> dict[int, Descriptor]:
    """Return the fields of a message below which there can be a tensor."""
    return {
        member.number: member.message_type
        for member in message.fields
        if member.message_type is not None and _holds_tensors(member.message_type)
    }


def _holds_tensors(message: Descriptor) -> bool:
    seen, queue = {message}, [message]
    for current in queue:
        inner = {member.message_type for member in current.fields if member.message_type}
        queue += inner - seen
        seen |= inner
    return _TENSOR in seen


def swap_tensors(
    buffer: Buffer,
    worth_entering: Callable[[int, int], bool],
    swap: Callable[[int, int, bool], list[Piece] | None],
    root: Descriptor = ModelProto.DESCRIPTOR,
) -> list[Piece]:
    """Return the message in `buffer`, with some of its tensors replaced.

    Only messages for which `worth_entering(start, end)` holds are looked into.
    `swap(start, end, is_initializer)` gives a tensor's new content, or None to keep it.
    """

    def rewrite(message: Descriptor, start: int, end: int, depth: int) -> list[Piece] | None:
        if depth > _MAX_DEPTH:
            raise DecodeError("messages are nested too deeply")
        ways, copied = _ways_to_tensors(message), start
        pieces: list[Piece] = []
        for number, wire_type, head, content, stop in fields(buffer, start, end):
            if number in ways and wire_type == LENGTH_DELIMITED and worth_entering(content, stop):
                if ways[number] is _TENSOR:
                    inner = swap(content, stop, (message, number) == _INITIALIZER)
                else:
                    inner = rewrite(ways[number], content, stop, depth + 1)
                if inner is not None:
                    pieces += [buffer[copied:head], *field(number, inner)]
                    copied = stop
        return [*pieces, buffer[copied:end]] if pieces else None

    return rewrite(root, 0, len(buffer), 0) or [buffer[:]]

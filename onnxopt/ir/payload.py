"""A payload knows where a tensor's bytes are. It is read in pieces, to keep memory constant."""

import os
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from onnxopt.common.units import MIB

Bytes = bytes | memoryview
BlockMap = Callable[[NDArray[np.uint8]], NDArray[Any]]

CHUNK = MIB
# A transposed copy takes one sweep over the source per band, so bands are as wide as is lean.
_BAND = 32 * MIB
_TILE_ROWS = 128


class Payload(ABC):
    """A payload is an immutable run of bytes."""

    __slots__ = ("size",)
    size: int

    @abstractmethod
    def read(self, offset: int, length: int) -> Bytes: ...

    def window(self, offset: int, length: int) -> Bytes:
        """Return the same as `read`, for a caller that looks at only some of the bytes."""
        return self.read(offset, length)

    def chunks(self) -> Iterator[Bytes]:
        """Go through all the bytes in order. Every chunk but the last is CHUNK long."""
        for offset in range(0, self.size, CHUNK):
            yield self.read(offset, min(CHUNK, self.size - offset))

    def equals(self, other: "Payload") -> bool:
        return self.size == other.size and all(
            bytes(ours) == bytes(theirs)
            for ours, theirs in zip(self.chunks(), other.chunks(), strict=True)
        )


class Memory(Payload):
    __slots__ = ("_data",)

    def __init__(self, data: Bytes) -> None:
        self._data = data
        self.size = len(data)

    def read(self, offset: int, length: int) -> Bytes:
        return self._data[offset : offset + length]


class Source(Protocol):
    """A source is a file that holds payloads."""

    def read(self, offset: int, length: int) -> Bytes: ...

    def map(self, offset: int, length: int) -> Bytes: ...


class Region(Payload):
    __slots__ = ("_offset", "_source")

    def __init__(self, source: Source, offset: int, size: int) -> None:
        self._source, self._offset, self.size = source, offset, size

    def read(self, offset: int, length: int) -> Bytes:
        return self._source.read(self._offset + offset, length)

    def window(self, offset: int, length: int) -> Bytes:
        return self._source.map(self._offset + offset, length)


class Transposed(Payload):
    """This payload is the transpose of a row-major matrix, computed while it is read."""

    __slots__ = ("_columns", "_item", "_rows", "source")

    def __init__(self, source: Payload, rows: int, columns: int) -> None:
        self.source, self._rows, self._columns, self.size = source, rows, columns, source.size
        self._item = source.size // (rows * columns)

    @property
    def shape(self) -> tuple[int, int]:
        return self._columns, self._rows

    def read(self, offset: int, length: int) -> Bytes:
        if length == self._item and offset % length == 0:
            column, row = divmod(offset // length, self._rows)
            return self.source.read((row * self._columns + column) * length, length)
        line = self._rows * self._item
        first, end = offset // line, -(-(offset + length) // line)
        start = offset - first * line
        return self._band(first, end)[start : start + length]

    def chunks(self) -> Iterator[Bytes]:
        for offset in range(0, self.size, _BAND):
            band = self.read(offset, min(_BAND, self.size - offset))
            for start in range(0, len(band), CHUNK):
                yield bytes(band[start : start + CHUNK])
            del band

    def _band(self, first: int, end: int) -> memoryview:
        """Return the source's columns from `first` up to `end`, each as a row."""
        item, line = np.dtype(f"u{self._item}"), self._columns * self._item
        band = np.empty((end - first, self._rows), item)
        step = max(1, 8 * MIB // line)
        for top in range(0, self._rows, step):
            count = min(step, self._rows - top)
            block = np.frombuffer(self.source.window(top * line, count * line), item)
            part, target = block.reshape(count, -1)[:, first:end], band[:, top : top + count]
            for row in range(0, count, _TILE_ROWS):  # in tiles that fit the processor's cache
                target[:, row : row + _TILE_ROWS] = part[row : row + _TILE_ROWS].T
        return band.reshape(-1).view(np.uint8).data


class Mapped(Payload):
    """This payload is a function of another, computed while it is read.

    The function takes an array of bytes, and turns each `unit` of them into `mapped_unit` bytes.
    """

    __slots__ = ("_function", "_mapped_unit", "_source", "_unit")

    def __init__(self, source: Payload, unit: int, mapped_unit: int, function: BlockMap) -> None:
        self._source, self._unit, self._mapped_unit = source, unit, mapped_unit
        self._function, self.size = function, -(-source.size // unit) * mapped_unit

    def read(self, offset: int, length: int) -> Bytes:
        first, lead = divmod(offset, self._mapped_unit)
        start, end = first * self._unit, -(-(offset + length) // self._mapped_unit) * self._unit
        data = self._source.read(start, min(end, self._source.size) - start)
        return self._mapped(data)[lead : lead + length]

    def chunks(self) -> Iterator[Bytes]:
        """Map the source's own chunks, which for a transpose are far cheaper than reads."""
        blocks = regrouped(self._source.chunks(), max(1, CHUNK // self._unit) * self._unit)
        return regrouped(map(self._mapped, blocks), CHUNK)

    def _mapped(self, data: Bytes) -> bytes:
        return self._function(np.frombuffer(data, np.uint8)).tobytes()


class Joined(Payload):
    """This payload is several others, one behind the other."""

    __slots__ = ("_parts", "_starts")

    def __init__(self, parts: Sequence[Payload]) -> None:
        self._parts = parts
        *self._starts, self.size = accumulate((part.size for part in parts), initial=0)

    def read(self, offset: int, length: int) -> Bytes:
        pieces, end = [], offset + length
        for index in range(bisect_right(self._starts, offset) - 1, bisect_left(self._starts, end)):
            part, start = self._parts[index], self._starts[index]
            lead = max(offset - start, 0)
            pieces.append(part.read(lead, min(end - start, part.size) - lead))
        return b"".join(pieces)


class Strided(Payload):
    """This payload is `count` runs of `length` bytes from another, which start `step` apart."""

    __slots__ = ("_length", "_source", "_start", "_step")

    def __init__(self, source: Payload, start: int, count: int, length: int, step: int) -> None:
        self._source, self._start, self._length, self._step = source, start, length, step
        self.size = count * length

    def read(self, offset: int, length: int) -> Bytes:
        pieces, end = [], offset + length
        while offset < end:
            run, lead = divmod(offset, self._length)
            size = min(self._length - lead, end - offset)
            pieces.append(self._source.read(self._start + run * self._step + lead, size))
            offset += size
        return b"".join(pieces)


def regrouped(chunks: Iterable[Bytes], size: int) -> Iterator[bytes]:
    """Go through the same bytes in pieces of `size`, of which only the last may be shorter."""
    pending = bytearray()
    for chunk in chunks:
        pending += chunk
        while len(pending) >= size:
            yield bytes(memoryview(pending)[:size])
            del pending[:size]
    if pending:
        yield bytes(pending)


class Vault:
    """A vault holds the payloads that a model's protos leave out.

    In a skeleton, a large tensor's `raw_data` holds a short ticket in place of the data.
    """

    # Random, so that no real data is ever taken for a ticket. It never reaches a file.
    MARK = os.urandom(16)

    def __init__(self) -> None:
        self._payloads: list[Payload] = []

    def deposit(self, payload: Payload) -> bytes:
        self._payloads.append(payload)
        return self.MARK + (len(self._payloads) - 1).to_bytes(4, "little")

    def redeem(self, raw_data: bytes) -> Payload:
        """Return the payload behind a `raw_data` field, which holds a ticket or the data itself."""
        if raw_data.startswith(self.MARK):
            return self._payloads[int.from_bytes(raw_data[len(self.MARK) :], "little")]
        return Memory(raw_data)

    def keep(self, data: Bytes) -> Payload:
        """Take in computed bytes. A vault that has a disk behind it moves large ones there."""
        return Memory(data)

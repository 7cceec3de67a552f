"""Serialize a model, streaming each payload from where it is to where it goes."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from onnx import ModelProto, TensorProto

from onnxopt.common.errors import OutputError
from onnxopt.common.units import GIB, KIB, MIB
from onnxopt.ir.payload import Bytes, Memory, Payload, Vault
from onnxopt.ir.tensor import LARGE, Tensor, canonical_bytes, clear_data
from onnxopt.storage import wire
from onnxopt.storage.files import InputFile

PROTOBUF_LIMIT = 2 * GIB - 1

# (from size, alignment): mappable everywhere, mappable by 4 KiB pages, aligned for vector loads.
_ALIGNMENTS = ((MIB, 64 * KIB), (16 * KIB, 4 * KIB), (0, 64))


class Serialized:
    """This holds a skeleton and its vault, and lays them out in one file or in two."""

    def __init__(self, skeleton: ModelProto, vault: Vault) -> None:
        self._buffer, self._vault = skeleton.SerializeToString(), vault
        # Once the model is committed, the files behind the vault may be gone; this one holds it.
        self.committed: InputFile | None = None

    def embedded(self) -> list[wire.Piece]:
        """Return the pieces of one file that holds the model with all its weights."""
        return wire.swap_tensors(self._buffer, self._has_ticket, self._embed)

    def external(self, location: str) -> tuple[list[wire.Piece], list[wire.Piece]]:
        """Return the pieces of the model file and of the data file named `location`."""
        data: list[wire.Piece] = []
        size = 0

        def place(tensor: Tensor) -> int:
            nonlocal size
            offset = aligned(size, tensor.nbytes)
            data.extend((bytes(offset - size), tensor.payload))
            size = offset + tensor.nbytes
            return offset

        return self.referring(location, place), data

    def referring(self, location: str, place: Callable[[Tensor], int]) -> list[wire.Piece]:
        """Return the pieces of a model whose tensors lie in `location`, where `place` says."""
        # Not every consumer reads external data for attributes, so those move only if they must.
        for attributes_too in (False, True):
            at_far_offsets = self._external(location, attributes_too, lambda _: 2**62)
            if wire.size_of(at_far_offsets) <= PROTOBUF_LIMIT:
                return self._external(location, attributes_too, place)
        raise OutputError("the model is over protobuf's 2 GB limit even without its weights")

    def to_bytes(self) -> bytes:
        return _join(self.embedded())

    def to_proto(self) -> ModelProto:
        """Return the model with all its weights, even past the 2 GB that protobuf can parse."""
        model = ModelProto.FromString(self._buffer)
        initializers = list(model.graph.initializer)
        model.graph.ClearField("initializer")
        model = ModelProto.FromString(Serialized(model, self._vault).to_bytes())
        for initializer in initializers:
            model.graph.initializer.append(initializer)
            if ticket := initializer.raw_data:
                model.graph.initializer[-1].raw_data = _join([self._vault.redeem(ticket)])
        return model

    def _has_ticket(self, start: int, end: int) -> bool:
        return self._buffer.find(Vault.MARK, start, end) >= 0

    def _open(self, start: int, end: int) -> tuple[TensorProto, Payload]:
        header = TensorProto.FromString(self._buffer[start:end])
        raw = header.raw_data
        payload = self._vault.redeem(raw) if raw else Memory(canonical_bytes(header))
        clear_data(header)
        return header, payload

    def _embed(self, start: int, end: int, _is_initializer: bool) -> list[wire.Piece]:
        header, payload = self._open(start, end)
        data = wire.field(TensorProto.RAW_DATA_FIELD_NUMBER, [payload])
        return [header.SerializeToString(), *data]

    def _external(
        self, location: str, attributes_too: bool, place: Callable[[Tensor], int]
    ) -> list[wire.Piece]:
        def worth_entering(start: int, end: int) -> bool:
            return end - start >= LARGE or self._has_ticket(start, end)

        def swap(start: int, end: int, is_initializer: bool) -> list[wire.Piece] | None:
            header, payload = self._open(start, end)
            movable = header.data_type != TensorProto.STRING and payload.size >= LARGE
            if not (movable and (is_initializer or attributes_too)):
                return self._embed(start, end, False) if self._has_ticket(start, end) else None
            offset = place(Tensor(header.data_type, tuple(header.dims), payload))
            header.data_location = TensorProto.EXTERNAL
            entries = {"location": location, "offset": offset, "length": payload.size}
            for key, value in entries.items():
                header.external_data.add(key=key, value=str(value))
            return [header.SerializeToString()]

        return wire.swap_tensors(self._buffer, worth_entering, swap)


def aligned(offset: int, size: int) -> int:
    """Return the first offset from `offset` on at which a tensor of this size may start."""
    return offset + -offset % next(step for start, step in _ALIGNMENTS if size >= start)


def write_pieces(path: Path, pieces: Iterable[wire.Piece]) -> None:
    with path.open("wb") as file:
        file.writelines(_chunks(pieces))


def _chunks(pieces: Iterable[wire.Piece]) -> Iterator[Bytes]:
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from piece.chunks()


def _join(pieces: Iterable[wire.Piece]) -> bytes:
    return b"".join(_chunks(pieces))

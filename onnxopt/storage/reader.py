"""Open a model. Only the skeleton is parsed; large tensors stay where they are."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from google.protobuf.message import DecodeError, EncodeError
from onnx import GraphProto, ModelProto, TensorProto

from onnxopt.common.errors import InputError
from onnxopt.ir import Model
from onnxopt.ir.importer import TOO_DEEP, import_model
from onnxopt.ir.payload import Memory, Payload, Region, Vault
from onnxopt.ir.tensor import LARGE, bits, byte_size, canonical_bytes, clear_data
from onnxopt.storage import formats, text, wire
from onnxopt.storage.files import InputFile, SpillingVault, check_unchanged, suspecting_changes

ModelSource = str | os.PathLike[str] | ModelProto

_EXTERNAL_KEY = b"\x0a\x08location"  # the key of an external_data entry, as serialized
_RAW = TensorProto.RAW_DATA_FIELD_NUMBER
# Packed, these fields have the very layout of raw_data.
_RAW_ALIKE = (TensorProto.FLOAT_DATA_FIELD_NUMBER, TensorProto.DOUBLE_DATA_FIELD_NUMBER)


@dataclass
class Origin:
    """An origin records the files that a model was read from."""

    path: Path | None = None
    size: int = 0  # of the model and its external data
    data_files: dict[str, InputFile] = field(default_factory=dict)  # by location
    file: InputFile | None = None

    def __iter__(self) -> Iterator[InputFile]:
        """Yield the model's file and then its data files."""
        yield from filter(None, [self.file, *self.data_files.values()])


def read_model(source: ModelSource, scratch: Path | None = None) -> tuple[Model, Origin]:
    """Read a model into the IR. Tensors that are computed later spill into the folder `scratch`."""
    vault = SpillingVault(scratch)
    skeleton, origin = read_skeleton(source, vault)
    with _naming_file(origin.path):
        return import_model(skeleton, vault), origin


def read_skeleton(source: ModelSource, vault: Vault) -> tuple[ModelProto, Origin]:
    """Parse a model, with a ticket of `vault` in place of each large tensor's data."""
    if not isinstance(source, str | os.PathLike | ModelProto):
        raise InputError(f"expected a path or an onnx.ModelProto, not {type(source).__name__}")
    origin = Origin(None if isinstance(source, ModelProto) else Path(source))
    with suspecting_changes(origin), _naming_file(origin.path):
        if isinstance(source, ModelProto):
            skeleton = _strip_proto(source, vault, origin)
        else:
            skeleton = _strip_file(Path(source), vault, origin)
        if not skeleton.ir_version or not skeleton.HasField("graph"):
            raise InputError("not an ONNX model: it has no graph, or no IR version")
        # Exporters write the opset imports last, so a file cut just before them still parses.
        if not skeleton.opset_import and skeleton.ir_version >= 3:
            raise InputError("the model imports no opset; the file may be truncated")
    check_unchanged(origin)  # or the data files could be those of the next model under this name
    origin.size += sum({file.path: file.size for file in origin.data_files.values()}.values())
    return skeleton, origin


@contextmanager
def _naming_file(path: Path | None) -> Iterator[None]:
    """Turn the block's errors into an InputError that begins with the path."""
    prefix = "" if path is None else f"{path}: "
    try:
        yield
    except InputError as error:
        raise InputError(f"{prefix}{error}") from None
    except OSError as error:
        raise InputError(f"{prefix}{error.strerror}") from None
    except DecodeError as error:
        if re.search("deep|depth", str(error), re.IGNORECASE):
            raise InputError(f"{prefix}{TOO_DEEP}") from None
        raise InputError(f"{prefix}not an ONNX model, or a truncated or damaged one") from None


def _strip_file(path: Path, vault: Vault, origin: Origin) -> ModelProto:
    file = origin.file = InputFile(path)
    if not path.is_file():
        raise InputError("a folder, not a model file" if path.is_dir() else "not a regular file")
    if file.size == 0:
        raise InputError("the file is empty")
    skeleton = ModelProto()
    try:
        if formats.is_text_model(path) and (model := text.read_text_model(path)) is not None:
            skeleton = _strip_proto(model, vault, origin)
        else:
            with file.open() as raw:
                data = wire.FileBuffer(raw)
                skeleton.ParseFromString(_Stripper(data, vault, origin).strip(ModelProto))
    finally:
        if not skeleton.HasField("graph"):
            formats.refuse_other_kinds(path)
    origin.size = file.size
    return skeleton


def _strip_proto(model: ModelProto, vault: Vault, origin: Origin) -> ModelProto:
    def strip(message: ModelProto | GraphProto) -> bytes:
        return _Stripper(message.SerializeToString(), vault, origin).strip(type(message))

    try:
        return ModelProto.FromString(strip(model))
    except (EncodeError, ValueError):  # over protobuf's 2 GB, so go one initializer at a time
        rest = ModelProto()
        rest.CopyFrom(model)
        rest.graph.ClearField("initializer")
        skeleton = ModelProto.FromString(strip(rest))
        for tensor in model.graph.initializer:
            skeleton.graph.MergeFromString(strip(GraphProto(initializer=[tensor])))
        return skeleton


class _Stripper:
    """A stripper moves the large and the external tensors of a serialized message into a vault."""

    def __init__(self, buffer: wire.Buffer, vault: Vault, origin: Origin) -> None:
        self.buffer, self.vault, self.origin = buffer, vault, origin

    def strip(self, kind: type[ModelProto] | type[GraphProto]) -> bytes:
        self.origin.size += len(self.buffer)
        pieces = wire.swap_tensors(self.buffer, self._worth_entering, self._swap, kind.DESCRIPTOR)
        return b"".join(piece for piece in pieces if isinstance(piece, bytes))

    def _worth_entering(self, start: int, end: int) -> bool:
        return end - start >= LARGE or _EXTERNAL_KEY in self.buffer[start:end]

    def _swap(self, start: int, end: int, _is_initializer: bool) -> list[wire.Piece] | None:
        """Return a tensor with a ticket or its small data in `raw_data`, or None to keep it."""
        header, payload = self._split(start, end)
        if header.data_location == TensorProto.EXTERNAL:
            payload = self._external(header)
        elif payload is None or payload.size < LARGE:
            return None
        clear_data(header)
        small = payload.size < LARGE
        header.raw_data = (
            bytes(payload.read(0, payload.size)) if small else self.vault.deposit(payload)
        )
        return [header.SerializeToString()]

    def _split(self, start: int, end: int) -> tuple[TensorProto, Payload | None]:
        """Return a tensor's description, and its data unless that is better left in the proto."""
        buffer, data = self.buffer, None
        for number, wire_type, head, content, stop in wire.fields(buffer, start, end):
            if number in wire.DATA_FIELDS and (content < stop or number != _RAW):
                if data or wire_type != wire.LENGTH_DELIMITED or number not in (_RAW, *_RAW_ALIKE):
                    return self._decode(start, end)
                data = head, content, stop
        if data is None:
            return TensorProto.FromString(buffer[start:end]), None
        head, content, stop = data
        header = TensorProto.FromString(buffer[start:head] + buffer[stop:end])
        if isinstance(buffer, bytes):
            return header, Memory(memoryview(buffer)[content:stop])
        assert self.origin.file is not None
        return header, Region(self.origin.file, content, stop - content)

    def _decode(self, start: int, end: int) -> tuple[TensorProto, Payload | None]:
        """Parse a tensor whose data is not one run of raw bytes, and return as `_split` does."""
        proto = TensorProto.FromString(self.buffer[start:end])
        size = byte_size(proto.data_type, tuple(proto.dims))
        if not 0 < size <= end - start:  # strings; or small integers, which varints store better
            return proto, None
        return proto, self.vault.keep(proto.raw_data or canonical_bytes(proto))

    def _external(self, header: TensorProto) -> Payload:
        entries = {entry.key: entry.value for entry in header.external_data}
        file = self._data_file(entries.get("location", ""), header.name)
        try:
            offset, length = int(entries.get("offset") or 0), int(entries.get("length") or 0)
        except ValueError:
            offset = length = -1
        if length == 0 and bits(header.data_type):  # the length is optional
            length = byte_size(header.data_type, tuple(header.dims))
        elif length == 0:
            length = file.size - offset
        if offset < 0 or length < 0:
            raise InputError(f"tensor {header.name!r} has a bad external offset or length")
        if offset + length > file.size:
            subject = f"external data file {entries['location']!r}"
            if formats.is_lfs_pointer(file.path):
                raise InputError(f"{subject} is {formats.LFS_POINTER}")
            raise InputError(
                f"{subject} is truncated: tensor {header.name!r} "
                f"ends at byte {offset + length}, but the file has {file.size}"
            )
        return Region(file, offset, length)

    def _data_file(self, location: str, tensor: str) -> InputFile:
        model, files = self.origin.path, self.origin.data_files
        if model is None:
            raise InputError(
                f"tensor {tensor!r} is in external data that was not loaded; "
                "pass the model's path instead of a ModelProto"
            )
        if location not in files:
            files[location] = InputFile(_locate(location, model))
        return files[location]


def _locate(location: str, model: Path) -> Path:
    """Find a data file, but never let a model read files that are not beside it.

    The Hugging Face cache links both the model and its data into one folder of blobs, so the
    folder of the file that the model's path resolves to counts as well.
    """
    folders = (model.parent.resolve(), model.resolve().parent)
    for folder in folders:
        path = Path(os.path.normpath(folder / location))  # as onnx.load does
        if "\0" not in location and path.is_file():
            if not any(path.resolve().is_relative_to(allowed) for allowed in folders):
                raise InputError(f"external data {location!r} lies outside the model's folder")
            return path
    raise InputError(f"external data file {location!r} is missing; it belongs beside the model")

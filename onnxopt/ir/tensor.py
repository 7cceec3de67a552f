"""A constant tensor has a dtype, a shape and canonical bytes, whichever field held them."""

import math
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto, helper, numpy_helper

from onnxopt.common.errors import InputError
from onnxopt.common.units import KIB
from onnxopt.ir.payload import Memory, Payload, Transposed, Vault

Array = NDArray[Any]

# Payloads of this size and more stay out of the protos, and go to the external data file.
LARGE = KIB

_TYPED_FIELDS = ("float_data", "int32_data", "int64_data", "double_data", "uint64_data")
_PACKED_BITS = {
    **dict.fromkeys(("INT2", "UINT2"), 2),
    **dict.fromkeys(("INT4", "UINT4", "FLOAT4E2M1"), 4),
    **dict.fromkeys(("FLOAT6E2M3", "FLOAT6E3M2"), 6),
}


@cache
def numpy_dtype(dtype: int) -> np.dtype[Any]:
    return np.dtype(helper.tensor_dtype_to_np_dtype(dtype))


@cache
def onnx_dtype(dtype: np.dtype[Any]) -> int:
    return int(helper.np_dtype_to_tensor_dtype(dtype))


@cache
def dtype_name(dtype: int) -> str:
    known = dtype in TensorProto.DataType.values()
    return TensorProto.DataType.Name(dtype).lower() if known else f"dtype{dtype}"


@cache
def bits(dtype: int) -> int:
    """Return the bits per element, or 0 for strings and types that onnx does not know."""
    if dtype == TensorProto.STRING or dtype not in helper.get_all_tensor_dtypes():
        return 0
    return _PACKED_BITS.get(dtype_name(dtype).upper(), 8 * numpy_dtype(dtype).itemsize)


def is_float(dtype: int) -> bool:
    return dtype == TensorProto.DOUBLE or "float" in dtype_name(dtype)


def is_integer(dtype: int) -> bool:
    """Return whether a dtype is one of the integers that numpy has natively."""
    return bool(bits(dtype)) and numpy_dtype(dtype).kind in "iu"


def is_foreign_dtype(dtype: int) -> bool:
    """Return whether numpy has the dtype only through ml_dtypes, as it does bfloat16."""
    return bool(bits(dtype)) and numpy_dtype(dtype).isbuiltin == 2


@lru_cache(maxsize=1024)
def byte_size(dtype: int, shape: tuple[int, ...]) -> int:
    return (math.prod(shape) * bits(dtype) + 7) // 8


class Tensor:
    """A tensor is immutable. `payload` has `raw_data`'s layout, or length-prefixed strings."""

    __slots__ = ("_array", "dtype", "payload", "proto", "shape")

    def __init__(
        self, dtype: int, shape: tuple[int, ...], payload: Payload, proto: TensorProto | None = None
    ) -> None:
        self.dtype, self.shape, self.payload = dtype, shape, payload
        self.proto = proto  # what it was read from, and is written back as
        self._array: Array | None = None

    @classmethod
    def from_proto(cls, proto: TensorProto, vault: Vault) -> "Tensor":
        dtype, shape = proto.data_type, tuple(proto.dims[:])
        if shape and min(shape) < 0:
            raise InputError(f"tensor {proto.name!r} has a negative size in {list(shape)}")
        raw = proto.raw_data
        payload = vault.redeem(raw) if raw else Memory(canonical_bytes(proto))
        if payload.size != byte_size(dtype, shape) and bits(dtype):
            raise _misfit(proto)
        return cls(dtype, shape, payload, proto)

    @classmethod
    def from_array(cls, array: Array, vault: Vault) -> "Tensor":
        if array.dtype.kind in "OU":
            return cls.from_proto(numpy_helper.from_array(array), vault)
        dtype = onnx_dtype(array.dtype)
        data = array.tobytes() if bits(dtype) >= 8 else numpy_helper.from_array(array).raw_data
        return cls(dtype, array.shape, vault.keep(data))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.payload.size

    @property
    def stored_size(self) -> int:
        """Return the size in the file, where small integers may take less than `nbytes`."""
        typed = self.proto is not None and not self.proto.raw_data
        return min(self.nbytes, self.proto.ByteSize()) if typed and self.proto else self.nbytes

    @property
    def is_numeric(self) -> bool:
        """Return whether numpy has this dtype natively."""
        return bool(bits(self.dtype)) and numpy_dtype(self.dtype).isbuiltin == 1

    @property
    def is_real(self) -> bool:
        """Return whether the tensor is numeric and not complex, so that it can be ordered."""
        return self.is_numeric and numpy_dtype(self.dtype).kind != "c"

    def numpy(self) -> Array:
        """Return the whole content, read-only. Look at `nbytes` first."""
        if self._array is not None:
            return self._array
        if self.is_numeric:
            data = self.payload.read(0, self.nbytes)
            array = np.frombuffer(data, numpy_dtype(self.dtype)).reshape(self.shape)
        elif bits(self.dtype) or self.dtype == TensorProto.STRING:
            array = numpy_helper.to_array(self.to_proto(""))
        else:
            name = self.proto.name if self.proto else ""
            raise InputError(f"tensor {name!r} has an unknown type, {dtype_name(self.dtype)}")
        if self.nbytes < LARGE:
            self._array = array
        return array

    def reshaped(self, shape: tuple[int, ...]) -> "Tensor":
        """Return the same numeric elements under another shape, without reading them."""
        return Tensor(self.dtype, shape, self.payload)

    @property
    def is_transposable(self) -> bool:
        return len(self.shape) == 2 and bits(self.dtype) in (8, 16, 32, 64) and self.nbytes > 0

    def transposed(self) -> "Tensor":
        """Return the transpose of a matrix that `is_transposable`, without reading it."""
        rows, columns = self.shape
        if isinstance(self.payload, Transposed) and self.payload.shape == self.shape:
            return Tensor(self.dtype, (columns, rows), self.payload.source)
        return Tensor(self.dtype, (columns, rows), Transposed(self.payload, rows, columns))

    def type_proto(self) -> TypeProto:
        return helper.make_tensor_type_proto(self.dtype, self.shape)

    def to_proto(self, name: str, vault: Vault | None = None) -> TensorProto:
        return self.write(TensorProto(), name, vault)

    def write(self, proto: TensorProto, name: str, vault: Vault | None) -> TensorProto:
        """Fill an empty proto. With a vault, a large payload stays there behind a ticket."""
        if self.proto is None:
            proto.data_type = self.dtype
            proto.dims.extend(self.shape)
        else:
            proto.CopyFrom(self.proto)
        if name:
            proto.name = name
        if self.proto is None or proto.raw_data:
            if vault is not None and self.nbytes >= LARGE:
                proto.raw_data = vault.deposit(self.payload)
            else:
                proto.raw_data = bytes(self.payload.read(0, self.nbytes))
        return proto


def canonical_bytes(proto: TensorProto) -> bytes:
    """Return the content of a tensor that uses a typed field, such as `float_data`."""
    if proto.data_type == TensorProto.STRING:
        if len(proto.string_data) != math.prod(proto.dims):
            raise _misfit(proto)
        return b"".join(len(text).to_bytes(4, "little") + text for text in proto.string_data)
    if not bits(proto.data_type):
        unnamed = TensorProto()
        unnamed.CopyFrom(proto)
        unnamed.ClearField("name")
        return unnamed.SerializeToString()
    try:
        return numpy_helper.from_array(numpy_helper.to_array(proto)).raw_data
    except ValueError:
        raise _misfit(proto) from None


def clear_data(proto: TensorProto) -> None:
    for field in (*_TYPED_FIELDS, "raw_data", "external_data", "data_location"):
        proto.ClearField(field)


def _misfit(proto: TensorProto) -> InputError:
    described = f"{dtype_name(proto.data_type)}{list(proto.dims)}"
    return InputError(f"the data of tensor {proto.name!r} does not fit its type, {described}")

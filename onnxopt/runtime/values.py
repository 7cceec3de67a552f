"""Convert between numpy's arrays and OrtValues, and between ONNX's types and their names."""

import ctypes
from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto, helper, numpy_helper

from onnxopt.ir.payload import Bytes
from onnxopt.ir.tensor import (
    Array,
    bits,
    byte_size,
    dtype_name,
    is_foreign_dtype,
    numpy_dtype,
    onnx_dtype,
)

_USER_DEFINED = 2  # the `isbuiltin` of the dtypes that ml_dtypes adds to numpy


def type_name(kind: TypeProto) -> str:
    """Return onnxruntime's name for a type, such as `seq(map(int64,tensor(float)))`."""
    which = kind.WhichOneof("value")
    if which in ("tensor_type", "sparse_tensor_type"):
        return f"{which.removesuffix('_type')}({dtype_name(getattr(kind, which).elem_type)})"
    if which == "map_type":
        return f"map({dtype_name(kind.map_type.key_type)},{type_name(kind.map_type.value_type)})"
    if which in ("sequence_type", "optional_type"):
        head = "seq" if which == "sequence_type" else "optional"
        return f"{head}({type_name(getattr(kind, which).elem_type)})"
    return ""


def parse_type(name: str) -> TypeProto:
    """Return the type for one of onnxruntime's names, as the inverse of `type_name`."""
    head, _, inner = name.removesuffix(")").partition("(")
    if head == "seq":
        return helper.make_sequence_type_proto(parse_type(inner))
    if head == "optional":
        return helper.make_optional_type_proto(parse_type(inner))
    if head == "map":
        key, _, value = inner.partition(",")
        return helper.make_map_type_proto(_dtype(key), parse_type(value))
    if head == "sparse_tensor":
        return helper.make_sparse_tensor_type_proto(_dtype(inner), None)
    return helper.make_tensor_type_proto(_dtype(inner or head), None)


def _dtype(name: str) -> int:
    known = name.upper() in TensorProto.DataType.keys()  # noqa: SIM118 (not a dict)
    return TensorProto.DataType.Value(name.upper()) if known else 0


def is_numeric(name: str) -> bool:
    """Return whether the named type is a tensor of numbers."""
    return bool(bits(parse_type(name).tensor_type.elem_type))


def is_foreign(name: str) -> bool:
    """Return whether the named type is a tensor of a dtype that numpy lacks, such as bfloat16."""
    return is_foreign_dtype(parse_type(name).tensor_type.elem_type)


def fits_numpy(name: str) -> bool:
    """Return whether the named type is a tensor of numbers in one of numpy's own dtypes."""
    return is_numeric(name) and not is_foreign(name)


def wrap_foreign(value: Any) -> Any:
    """Return an OrtValue for an array of a dtype that numpy lacks, and anything else as it is."""
    if not isinstance(value, np.ndarray) or value.dtype.isbuiltin != _USER_DEFINED:
        return value
    dtype = onnx_dtype(value.dtype)
    if bits(dtype) < 8:
        return wrap_packed(numpy_helper.from_array(value).raw_data, dtype, value.shape)
    return _retyped(np.asarray(value, order="C").view(f"u{value.itemsize}"), dtype)


def wrap_packed(data: Bytes, dtype: int, shape: tuple[int, ...]) -> Any:
    """Return an OrtValue of a dtype below 8 bits. onnxruntime takes its shape from an array."""
    holder = np.empty(shape, np.uint8)
    holder.reshape(-1)[: len(data)] = np.frombuffer(data, np.uint8)
    return _retyped(holder, dtype)


def _retyped(array: Array, dtype: int) -> Any:
    import onnxruntime

    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, dtype)


def as_ort_value(value: Any) -> Any:
    import onnxruntime

    if not isinstance(value, np.ndarray):
        return value
    return onnxruntime.OrtValue.ortvalue_from_numpy(np.asarray(value, order="C"))


def is_ort_value(value: Any) -> bool:
    return hasattr(value, "_get_c_value")


def on_host(value: Any) -> Any:
    """Return an OrtValue's tensor as an array, and anything else as it is."""
    return unwrap(value) if is_ort_value(value) and value.is_tensor() else value


def unwrap(value: Any) -> Array:
    """Copy an OrtValue's tensor into an array. From a device, only numpy's own dtypes work."""
    dtype, shape = value.element_type(), tuple(value.shape())
    if numpy_dtype(dtype).isbuiltin != _USER_DEFINED or value.device_name() != "cpu":
        return np.array(value.numpy())
    size = byte_size(dtype, shape)
    data = ctypes.string_at(value.data_ptr(), size) if size else b""
    return numpy_helper.to_array(TensorProto(data_type=dtype, dims=shape, raw_data=data))

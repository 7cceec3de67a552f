"""Check what the caller feeds against what the model says, before anything runs."""

from typing import Any

import numpy as np
from onnx import TensorProto, TypeProto

from onnxopt.common.errors import InputError
from onnxopt.ir import Array, Value
from onnxopt.ir.dims import Shape
from onnxopt.ir.tensor import bits, dtype_name, numpy_dtype
from onnxopt.runtime.values import is_ort_value, type_name, unwrap


def accept(name: str, value: Value, content: Any) -> Any:
    """Return a feed in the form that the segments take, or raise InputError if it does not fit."""
    if is_ort_value(content):
        if not content.is_tensor():
            return content
        if content.device_name() != "cpu":
            found = numpy_dtype(content.element_type())
            _check(name, value.dtype, value.shape, found, content.shape())
            return content
        content = unwrap(content)
    if value.container is not None:
        return _container(name, value.container, content)
    return _tensor(name, value.dtype, value.shape, content)


def _container(name: str, kind: TypeProto, content: Any) -> Any:
    which = kind.WhichOneof("value")
    if which == "tensor_type":
        return _tensor(name, kind.tensor_type.elem_type, None, content)
    if which == "optional_type":
        return None if content is None else _container(name, kind.optional_type.elem_type, content)
    if which == "sequence_type" and isinstance(content, list | tuple):
        inner = kind.sequence_type.elem_type
        return [_container(f"{name}[{i}]", inner, item) for i, item in enumerate(content)]
    if which == "sequence_type" or (which == "map_type" and not isinstance(content, dict)):
        raise InputError(
            f"feed {name!r} must be a {type_name(kind)}, not a {type(content).__name__}"
        )
    return content


def _tensor(name: str, dtype: int, shape: Shape | None, content: Any) -> Array:
    wanted = numpy_dtype(dtype) if bits(dtype) or dtype == TensorProto.STRING else None
    is_numpy = isinstance(content, np.ndarray | np.generic)  # a np.float64 is also a float
    if not is_numpy and not isinstance(content, list | tuple | int | float | str):
        raise InputError(f"feed {name!r} must be a numpy array, not a {type(content).__name__}")
    try:
        array = np.asarray(content, None if is_numpy else wanted)
    except (TypeError, ValueError, OverflowError) as error:
        raise InputError(f"feed {name!r} cannot be made an array: {error}") from None
    if array.dtype.kind in "SU":
        text = np.char.decode(array, "utf-8", "replace") if array.dtype.kind == "S" else array
        array = np.asarray(text).astype(object)
    if shape == () and array.size == 1:  # onnxruntime lets this pass
        array = array.reshape(())
    _check(name, dtype, shape, array.dtype, array.shape)
    return array


def _check(
    name: str, dtype: int, shape: Shape | None, found: np.dtype[Any], sizes: tuple[int, ...]
) -> None:
    if (bits(dtype) or dtype == TensorProto.STRING) and found != numpy_dtype(dtype):
        wanted = dtype_name(dtype) if dtype == TensorProto.STRING else numpy_dtype(dtype)
        raise InputError(f"feed {name!r} is {found}, but the model takes {wanted}")
    if shape is None:
        return
    pairs = zip(shape, sizes, strict=False)
    if len(shape) != len(sizes) or any(isinstance(dim, int) and dim != size for dim, size in pairs):
        wanted = ", ".join("?" if "?" in repr(dim) else repr(dim) for dim in shape)
        raise InputError(f"feed {name!r} has shape {list(sizes)}, but the model takes [{wanted}]")

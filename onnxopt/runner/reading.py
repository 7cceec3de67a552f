"""Read the tensors that a model stores, either whole or through a mapping of their file."""

import mmap
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxopt.common.errors import InputError
from onnxopt.common.units import KIB
from onnxopt.ir import Tensor, Value
from onnxopt.ir.payload import Bytes, Payload
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.runner.tasks import stored_tensor
from onnxopt.runtime.memory import guard
from onnxopt.runtime.values import on_host, wrap_packed

_MIN_MAPPED = 64 * KIB


def content_of(value: Value, held: Mapping[Value, Any]) -> Any:
    """Return what a run holds for a value, or else what the model stores for it, or else None."""
    if value in held:
        return on_host(held[value])
    if (tensor := stored_tensor(value)) is not None:
        return tensor.numpy()
    if value.stored is not None:
        raise InputError(f"the sparse initializer {value.name!r} cannot be made dense")
    return None


def mapped(tensor: Tensor, rows: range | None = None) -> Any:
    """Map a tensor as an input for onnxruntime. It is resident only while the result is held.

    Whatever is computed from it counts only after `check_source`.
    """
    if bits(tensor.dtype) < 8:
        return wrap_packed(_window(tensor.payload, 0, tensor.nbytes), tensor.dtype, tensor.shape)
    rows = range(tensor.shape[0]) if rows is None else rows
    width = tensor.nbytes // tensor.shape[0]
    data = _window(tensor.payload, rows.start * width, len(rows) * width)
    return np.frombuffer(data, numpy_dtype(tensor.dtype)).reshape(len(rows), *tensor.shape[1:])


def _window(payload: Payload, offset: int, length: int) -> Bytes:
    # A mapping takes a file handle, of which a process has few, and is slower than a short read.
    if length >= _MIN_MAPPED:
        data = payload.window(offset, length)
        if not (isinstance(data, memoryview) and isinstance(data.obj, mmap.mmap)) or guard(data):
            return data
    return payload.read(offset, length)


def check_source(tensor: Tensor) -> None:
    """Raise InputError if the file behind a tensor has been written to since it was mapped."""
    if tensor.nbytes >= _MIN_MAPPED:
        tensor.payload.read(0, 1)

"""Stored tensors as onnxruntime's inputs. Their pages count only while the result is held."""

from typing import Any

import numpy as np

from onnxopt.errors import RunError
from onnxopt.ir import Array, Tensor
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.runtime.values import wrap_packed
from onnxopt.units import MIB

# Touching one byte of a mapping can bring in megabytes around it, so a table is never mapped whole.
LOOKUP_WINDOW = 2 * MIB


def mapped(tensor: Tensor) -> Any:
    data = tensor.payload.window(0, tensor.nbytes)
    if bits(tensor.dtype) < 8:
        return wrap_packed(data, tensor.dtype, tensor.shape)
    return np.frombuffer(data, numpy_dtype(tensor.dtype)).reshape(tensor.shape)


def take_rows(table: Tensor, indices: Array) -> Array:
    """As a Gather along the first axis."""
    count, width = table.shape[0], table.nbytes // table.shape[0]
    wanted = indices.reshape(-1).astype(np.int64)
    if (outside := wanted[(wanted < -count) | (wanted >= count)]).size:
        raise RunError(f"index {outside[0]} is out of range for {count} rows")
    wanted %= count
    rows = np.empty((wanted.size, width), np.uint8)
    order = np.argsort(wanted)
    ascending, step, start = wanted[order], max(1, LOOKUP_WINDOW // width), 0
    while start < len(order):
        first = int(ascending[start])
        # Repeats are limited too, since they are gathered into a temporary array.
        stop = min(int(ascending.searchsorted(first + step)), start + step)
        window = table.payload.window(first * width, (int(ascending[stop - 1]) - first + 1) * width)
        part = np.frombuffer(window, np.uint8).reshape(-1, width)
        rows[order[start:stop]] = part[ascending[start:stop] - first]
        start = stop
    return rows.view(numpy_dtype(table.dtype)).reshape(*indices.shape, *table.shape[1:])

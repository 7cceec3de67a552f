"""Turn an input into a constant that the user gives."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from onnxopt.common.errors import InputError
from onnxopt.common.text import no_such_port
from onnxopt.ir import Array, Model, Tensor
from onnxopt.ir.tensor import bits, dtype_name, numpy_dtype
from onnxopt.ops.standard import declared_dims, fixed_sizes
from onnxopt.storage.arrays import read_array


def pinned_arrays(model: Model, values: Mapping[str, Any]) -> dict[str, Array]:
    """Return each value of --set-input as an array with the dtype and shape of its input.

    A value that is given as text is a literal or the path of a .npy file.
    """
    infos = {value.name: value.info for value in model.graph.inputs if value.info is not None}
    arrays = {}
    for name, content in values.items():
        if name not in infos:
            raise InputError(f"--set-input: {no_such_port('input', name, infos)}")
        if name in model.graph.annotated:
            raise InputError(f"--set-input: {name!r} is named by an annotation or a training graph")
        arrays[name] = _with_shape(infos[name], _with_dtype(infos[name], content))
    return arrays


def pin(model: Model, arrays: Mapping[str, Array]) -> None:
    graph = model.graph
    for value in (value for value in graph.inputs if value.name in arrays):
        graph.make_constant(value, Tensor.from_array(arrays[value.name], model.vault))
    graph.inputs = [value for value in graph.inputs if value.name not in arrays]


def _with_dtype(info: ValueInfoProto, content: Any) -> Array:
    """Return the content in the input's dtype, and refuse any loss but a float's rounding."""
    dtype = info.type.tensor_type.elem_type
    is_text = dtype == TensorProto.STRING
    if not bits(dtype) and not is_text:
        raise InputError(f"--set-input: {info.name!r} is not a tensor")
    if isinstance(content, os.PathLike) or (
        isinstance(content, str) and content.lower().endswith(".npy")
    ):
        content = read_array(content)
    elif isinstance(content, str) and (not is_text or content.lstrip().startswith(("[", '"'))):
        content = _parse_literal(info.name, content, is_text)
    try:
        array = np.asarray(content)
        if is_text and (array.dtype.kind in "SU" or all(isinstance(x, str) for x in array.flat)):
            return np.asarray(array.astype(str)).astype(object)
        if not is_text and array.dtype.kind not in "OSU":
            with np.errstate(all="ignore"):
                typed = array.astype(numpy_dtype(dtype))
            # A float may be rounded, but nothing may be cut off or overflow.
            rounds = "float" in typed.dtype.name
            if np.all(np.isfinite(typed) == np.isfinite(array) if rounds else typed == array):
                return typed
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"--set-input: the value for {info.name!r} does not fit its {dtype_name(dtype)}"
    )


def _parse_literal(name: str, text: str, is_text: bool) -> Any:
    """Parse JSON, or numbers as Python and people write them: True, inf, .5, 1,2,3."""
    try:
        return json.loads(text if is_text else text.lower())
    except ValueError:
        pass
    try:
        numbers = [
            _parse_number(part) for part in text.strip().strip("[]()").removesuffix(",").split(",")
        ]
    except ValueError:
        raise InputError(
            f"--set-input: cannot read {text!r} for {name!r}; give a number, true or false, "
            "a list such as [[1,2],[3,4]], or a .npy file"
        ) from None
    return numbers if len(numbers) > 1 or text.strip()[0] in "[(" else numbers[0]


def _parse_number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def _with_shape(info: ValueInfoProto, array: Array) -> Array:
    """Return the array in the input's shape. A number or a flat list may fill a fixed shape."""
    if (sizes := fixed_sizes(info)) is None:
        return array
    fixed = [size for size in sizes if isinstance(size, int)]
    if len(fixed) == len(sizes) and array.ndim == 0:
        return np.full(fixed, array, array.dtype)
    if len(fixed) == len(sizes) and array.ndim == 1 and array.size == math.prod(fixed):
        return array.reshape(fixed)
    pairs = zip(sizes, array.shape, strict=False)
    if array.ndim != len(sizes) or any(size not in (None, found) for size, found in pairs):
        dims = zip(sizes, declared_dims(info.type), strict=True)
        wanted = ", ".join(dim.dim_param or "?" if n is None else str(n) for n, dim in dims)
        raise InputError(
            f"--set-input: the value for {info.name!r} has shape {list(array.shape)}, but the "
            f"model takes [{wanted}]"
        )
    return array

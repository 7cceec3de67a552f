"""Turn an input into a constant that the user gives."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import TensorProto, ValueInfoProto

from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.ir import Array, Model, Tensor
from onnxopt.ir.tensor import bits, dtype_name, numpy_dtype
from onnxopt.storage.arrays import read_array


def pinned_arrays(model: Model, given: Mapping[str, Any]) -> dict[str, Array]:
    """Each in the dtype and shape of its input. A text is a literal or the path of a .npy file."""
    infos = {value.name: value.info for value in model.graph.inputs if value.info is not None}
    arrays = {}
    for name, content in given.items():
        if name not in infos:
            hint = suggestion(name, infos) or f"; its inputs are {', '.join(infos)}"
            raise InputError(f"--set-input: the model has no input {name!r}{hint}")
        if name in model.graph.annotated:
            raise InputError(f"--set-input: {name!r} is named by an annotation or a training graph")
        arrays[name] = _shaped(infos[name], _typed(infos[name], content))
    return arrays


def pin(model: Model, arrays: Mapping[str, Array]) -> None:
    graph = model.graph
    for value in (value for value in graph.inputs if value.name in arrays):
        graph.make_constant(value, Tensor.from_array(arrays[value.name], model.vault))
    graph.inputs = [value for value in graph.inputs if value.name not in arrays]


def _typed(info: ValueInfoProto, content: Any) -> Array:
    dtype = info.type.tensor_type.elem_type
    is_text = dtype == TensorProto.STRING
    if not bits(dtype) and not is_text:
        raise InputError(f"--set-input: {info.name!r} is not a tensor")
    if isinstance(content, os.PathLike) or (
        isinstance(content, str) and content.lower().endswith(".npy")
    ):
        content = read_array(content)
    elif isinstance(content, str) and (not is_text or content.lstrip().startswith(("[", '"'))):
        content = _literal(info.name, content, is_text)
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


def _literal(name: str, text: str, is_text: bool) -> Any:
    """JSON, or numbers as Python and people write them: True, inf, .5, 1,2,3."""
    try:
        return json.loads(text if is_text else text.lower())
    except ValueError:
        pass
    try:
        numbers = [
            _number(part) for part in text.strip().strip("[]()").removesuffix(",").split(",")
        ]
    except ValueError:
        raise InputError(
            f"--set-input: cannot read {text!r} for {name!r}; give a number, true or false, "
            "a list such as [[1,2],[3,4]], or a .npy file"
        ) from None
    return numbers if len(numbers) > 1 or text.strip()[0] in "[(" else numbers[0]


def _number(text: str) -> float:
    try:
        return int(text)
    except ValueError:
        return float(text)


def _shaped(info: ValueInfoProto, array: Array) -> Array:
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        return array
    sizes = [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None
        for d in tensor.shape.dim
    ]
    fixed = [size for size in sizes if size is not None]
    # One number fills a fixed shape, and a flat list is folded into one.
    if len(fixed) == len(sizes) and array.ndim == 0:
        return np.full(fixed, array, array.dtype)
    if len(fixed) == len(sizes) and array.ndim == 1 and array.size == math.prod(fixed):
        return array.reshape(fixed)
    if array.ndim != len(sizes) or any(
        s not in (None, n) for s, n in zip(sizes, array.shape, strict=True)
    ):
        wanted = ", ".join(
            str(s) if s is not None else d.dim_param or "?"
            for s, d in zip(sizes, tensor.shape.dim, strict=True)
        )
        raise InputError(
            f"--set-input: the value for {info.name!r} has shape {list(array.shape)}, but the "
            f"model takes [{wanted}]"
        )
    return array

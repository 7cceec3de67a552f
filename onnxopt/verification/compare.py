"""Whether two results are the same, up to the rounding that their dtype allows."""

from functools import partial
from typing import Any

import numpy as np

from onnxopt.ir import Array, Model
from onnxopt.ir.tensor import bits, numpy_dtype

# Relative to the largest finite magnitude in the tensor, by bytes per element.
_TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-4, 8: 1e-7}
_QUANTIZED = 5e-2  # the slightest change flips roundings to 8 bits, and those add up
_FLOOR = 1e-2  # tensors smaller than this are mostly rounding noise


def coarsest_rounding(model: Model) -> float:
    """The tolerance that the model's inside calls for, where its outputs are more precise."""
    nodes = [node for graph in model.scopes() for node in graph.nodes()]
    if any("QuantizeLinear" in node.op for node in nodes):
        return _QUANTIZED
    dtypes = {value.dtype for node in nodes for value in node.operands()}
    dtypes |= {node.get("to") for node in nodes if node.op == "Cast"}
    widths = [numpy_dtype(t).itemsize for t in dtypes if bits(t) and _is_float(numpy_dtype(t))]
    return _TOLERANCES[max(2, min(widths))] if widths else 0.0


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # also those of ml_dtypes


def difference(expected: Any, actual: Any, least: float = 0.0) -> str | None:
    """None if they agree, else how they differ. `least` is a floor under the tolerance."""
    if type(expected) is not type(actual):
        return f"is a {type(actual).__name__} instead of a {type(expected).__name__}"
    if isinstance(expected, dict):
        if list(expected) != list(actual):
            return "has other keys"
        expected, actual = (_as_array(list(mapping.values())) for mapping in (expected, actual))
    if isinstance(expected, list):
        if len(expected) != len(actual):
            return f"has {len(actual)} items instead of {len(expected)}"
        return next(filter(None, map(partial(difference, least=least), expected, actual)), None)
    if expected is None:
        return None
    if not isinstance(expected, np.ndarray):  # a sparse tensor
        expected, actual = expected.values(), actual.values()
    return _array_difference(expected, actual, least)


def _as_array(values: list[Any]) -> Array:
    """A map's values; onnxruntime hands out its float32 ones as Python floats."""
    return np.array(values, np.float32 if values and isinstance(values[0], float) else None)


def _array_difference(expected: Array, actual: Array, least: float) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {_describe(actual)} instead of {_describe(expected)}"
    if _is_float(expected.dtype):
        tolerance = max(_TOLERANCES[expected.itemsize], least)
        wide = np.float64 if expected.itemsize == 8 else np.float32
        expected, actual = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
        magnitude = np.abs(expected)
        # A mask's lowest float says nothing about the scale of the other elements.
        scale = max(float(magnitude.max(where=magnitude < 1e30, initial=0)), _FLOOR)
        with np.errstate(all="ignore"):
            same = np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)
    else:
        same = expected == actual
    wrong = np.flatnonzero(~np.asarray(same))
    if not wrong.size:
        return None
    first = wrong[0]
    return (
        f"differs in {wrong.size} of {expected.size} elements, "
        f"such as {actual.flat[first]!s} instead of {expected.flat[first]!s}"
    )


def _describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"

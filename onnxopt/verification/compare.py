"""Whether two results are the same, up to the rounding that their dtype allows."""

from typing import Any

import numpy as np

from onnxopt.ir import Array

# Relative to the largest finite magnitude in the tensor, by bytes per element.
_TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-4, 8: 1e-7}
_FLOOR = 1e-2  # tensors smaller than this are mostly rounding noise


def difference(expected: Any, actual: Any) -> str | None:
    """None if they agree, else how they differ."""
    if type(expected) is not type(actual):
        return f"is a {type(actual).__name__} instead of a {type(expected).__name__}"
    if isinstance(expected, dict):
        if list(expected) != list(actual):
            return "has other keys"
        expected, actual = (_as_array(list(mapping.values())) for mapping in (expected, actual))
    if isinstance(expected, list):
        if len(expected) != len(actual):
            return f"has {len(actual)} items instead of {len(expected)}"
        return next(filter(None, map(difference, expected, actual)), None)
    if expected is None:
        return None
    if not isinstance(expected, np.ndarray):  # a sparse tensor
        expected, actual = expected.values(), actual.values()
    return _array_difference(expected, actual)


def _as_array(values: list[Any]) -> Array:
    """A map's values; onnxruntime hands out its float32 ones as Python floats."""
    return np.array(values, np.float32 if values and isinstance(values[0], float) else None)


def _array_difference(expected: Array, actual: Array) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {_describe(actual)} instead of {_describe(expected)}"
    if "float" in expected.dtype.name:
        tolerance = _TOLERANCES[expected.itemsize]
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

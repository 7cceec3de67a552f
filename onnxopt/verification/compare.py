"""Whether two results are the same, up to the rounding that their dtype allows."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxopt.ir import Array, Node
from onnxopt.ir.tensor import bits, numpy_dtype

# Relative to the largest finite magnitude in the tensor, by bytes per element.
_TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-4, 8: 1e-7}
FLOAT16_ROUNDING = _TOLERANCES[2]
_QUANTIZED = 5e-2  # the slightest change flips roundings to 8 bits, and those add up
_MASKED = -9000
_FLOOR = 1e-2  # tensors smaller than this are mostly rounding noise


# A model rounds at every node, and the noise was measured by rounding only its inputs. Even so, it
# widens the tolerance only so far.
_NOISE_FACTOR, _MOST_WIDENING = 16, 100


@dataclass(frozen=True)
class Tolerance:
    least: float = 0.0  # relative, whatever the dtype
    rtol: float | None = None  # the user's
    atol: float | None = None
    noise: float = 0.0  # how far rounding moves the original's own result

    @property
    def is_chosen(self) -> bool:
        return self.rtol is not None or self.atol is not None

    def bounds(self, itemsize: int, scale: float) -> tuple[float, float]:
        """rtol and atol, for a tensor whose largest magnitude is `scale`."""
        rtol = max(_TOLERANCES[itemsize], self.least) if self.rtol is None else self.rtol
        # The floor lies lower where the tolerance is wide only because the dtype is narrow.
        narrow = self.least < _QUANTIZED and rtol > _TOLERANCES[4]
        scale = max(scale, _FLOOR * (_TOLERANCES[4] / rtol if narrow else 1))
        atol = rtol * scale if self.atol is None else self.atol
        return rtol, max(atol, min(_NOISE_FACTOR * self.noise, _MOST_WIDENING * atol, scale / 20))


def coarsest_rounding(nodes: Iterable[Node], dtypes: Iterable[int]) -> float:
    """The tolerance that a model's inside calls for, where its outputs are more precise."""
    if any("QuantizeLinear" in node.op or "DynamicQuantize" in node.op for node in nodes):
        return _QUANTIZED
    widths = [numpy_dtype(t).itemsize for t in dtypes if bits(t) and _is_float(numpy_dtype(t))]
    return _TOLERANCES[max(2, min(widths))] if widths else 0.0


def _float_arrays(result: Any) -> list[Array]:
    if isinstance(result, list):
        return [array for item in result for array in _float_arrays(item)]
    return [result] if isinstance(result, np.ndarray) and _is_float(result.dtype) else []


def is_telling(results: list[Any]) -> bool:
    """Whether anything is there but empty tensors and NaN."""
    return any(
        not isinstance(x, np.ndarray)
        or (x.size > 0 and not (_is_float(x.dtype) and np.isnan(x).all()))
        for x in results
    )


def nudged(content: Any, random: np.random.Generator) -> Any:
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f":
        return content
    away = random.choice([-np.inf, np.inf], content.shape).astype(content.dtype)
    # Whole numbers may be flags, masks or counts.
    return np.where(content == np.round(content), content, np.nextafter(content, away))


def shaken(content: Any, sign: int, least: float = 0.0) -> Any:
    """Each float moved by about the tolerance; the other `sign` moves each the other way."""
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f":
        return content
    step = sign * max(_TOLERANCES[4], least, 4 * float(np.finfo(content.dtype).eps))
    factors = 1 + step * np.random.default_rng(0).choice([-1, 1], content.shape)
    return np.where(
        content == np.round(content), content, (content * factors).astype(content.dtype)
    )


def differs_only_at_ties(expected: Any, actual: Any, others: list[Any]) -> bool:
    """Whether integers differ only in a few places, where they do in one of the `others` too."""
    arrays = [expected, actual, *others]
    if not others or not all(
        isinstance(a, np.ndarray) and a.shape == expected.shape for a in arrays
    ):
        return False
    wrong, ties = expected != actual, np.any([expected != other for other in others], axis=0)
    few = wrong.sum() <= max(2, wrong.size // 20)
    return bool(expected.dtype == actual.dtype and few and not (wrong & ~ties).any())


def is_integral(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biu"


def kind_of(result: Any) -> str:
    """What even a random result keeps."""
    if isinstance(result, np.ndarray):
        return f"{result.dtype} of rank {result.ndim}"
    return type(result).__name__


def distance(a: Any, b: Any) -> float:
    """The largest finite gap between the floats of two results."""
    gaps = [0.0]
    for x, y in zip(_float_arrays(a), _float_arrays(b), strict=False):
        if x.shape == y.shape:
            with np.errstate(all="ignore"):
                gap = np.abs(x.astype(float) - y.astype(float))
            gaps.append(float(np.max(gap, where=np.isfinite(gap), initial=0)))
    return max(gaps)


def error_and_scale(expected: Any, actual: Any) -> tuple[float, float]:
    """The largest gap between the floats of two results, and their largest magnitude."""
    error = scale = 0.0
    for x, y in zip(_float_arrays(expected), _float_arrays(actual), strict=False):
        if x.shape == y.shape:
            wide = np.float64 if x.itemsize == 8 else np.float32
            x, y = x.astype(wide, copy=False), y.astype(wide, copy=False)
            with np.errstate(all="ignore"):
                gaps, counted = np.abs(x - y), _counts(x)
            error = max(error, float(np.max(gaps, where=counted & np.isfinite(gaps), initial=0)))
            scale = max(scale, float(np.max(np.abs(x), where=counted, initial=0)))
    return error, scale


def _counts(numbers: Array) -> Array:
    """What a mask puts in says nothing about the scale of the other elements."""
    return np.asarray((numbers < 1e30) & (numbers > _MASKED))


def _is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # also those of ml_dtypes


def difference(expected: Any, actual: Any, tolerance: Tolerance = Tolerance()) -> str | None:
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
        found = (difference(*pair, tolerance) for pair in zip(expected, actual, strict=True))
        return next((f"item {i} {how}" for i, how in enumerate(found) if how), None)
    if expected is None:
        return None
    return _array_difference(expected, actual, tolerance)


def _as_array(values: list[Any]) -> Array:
    """A map's values; onnxruntime hands out its float32 ones as Python floats."""
    return np.array(values, np.float32 if values and isinstance(values[0], float) else None)


def _array_difference(expected: Array, actual: Array, tolerance: Tolerance) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {_describe(actual)} instead of {_describe(expected)}"
    if _is_float(expected.dtype):
        itemsize = expected.itemsize
        wide = np.float64 if itemsize == 8 else np.float32
        expected, actual = expected.astype(wide, copy=False), actual.astype(wide, copy=False)
        scale = float(np.abs(expected).max(where=_counts(expected), initial=0))
        with np.errstate(all="ignore"):
            same = np.isclose(actual, expected, *tolerance.bounds(itemsize, scale), equal_nan=True)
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

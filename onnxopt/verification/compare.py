"""Whether two results are the same, up to the rounding that their dtype allows."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxopt.ir import Array, Node
from onnxopt.ir.tensor import bits, numpy_dtype

# Relative to the largest finite magnitude in the tensor, by bytes per element.
_TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-4, 8: 1e-7}
_QUANTIZED = 5e-2  # the slightest change flips roundings to 8 bits, and those add up
_MASKED = -9000
_FLOOR = 1e-2  # tensors smaller than this are mostly rounding noise
_TINY = 1e-4  # the least scale of an output, below which its error says nothing
RESPONSE = 16  # times an error, what the inputs must move an output by for agreement to count
_WIDEST = 0.25
_CHUNK = 1 << 18  # elements that are worked on at once


# A model rounds at every node, and the noise was measured by rounding only its inputs. Even so, it
# widens the tolerance only so far.
_NOISE_FACTOR, _MOST_WIDENING = 16, 100


@dataclass(frozen=True)
class Tolerance:
    least: float = 0.0  # relative, whatever the dtype
    rtol: float | None = None  # the user's
    atol: float | None = None
    noise: float = 0.0  # how far rounding moves the original's own result
    slack: float = 1.0  # widens both bounds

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
        slack = max(1, min(self.slack, _WIDEST / rtol)) if rtol else self.slack
        rtol, atol = slack * rtol, slack * atol
        return rtol, max(atol, min(_NOISE_FACTOR * self.noise, _MOST_WIDENING * atol, scale / 20))


def coarsest_rounding(nodes: Iterable[Node], dtypes: Iterable[int]) -> float:
    """The tolerance that a model's inside calls for, where its outputs are more precise."""
    if any("QuantizeLinear" in node.op or "DynamicQuantize" in node.op for node in nodes):
        return _QUANTIZED
    widths = [numpy_dtype(t).itemsize for t in dtypes if bits(t) and _is_float(numpy_dtype(t))]
    return _TOLERANCES[max(2, min(widths))] if widths else 0.0


def _float_arrays(result: Any) -> list[Array]:
    if isinstance(result, dict):
        result = _as_array(list(result.values()))
    if isinstance(result, list):
        return [array for item in result for array in _float_arrays(item)]
    return [result] if isinstance(result, np.ndarray) and _is_float(result.dtype) else []


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    """Matching parts of arrays of one size. Floats are made wide enough to compute with."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        parts = (array[start : start + _CHUNK] for array in flat)
        yield [x.astype(np.float32) if x.itemsize < 4 and _is_float(x.dtype) else x for x in parts]


def is_telling(result: Any) -> bool:
    """Whether it is more than an empty tensor or NaN."""
    if not isinstance(result, np.ndarray):
        return True
    return any(not (_is_float(x.dtype) and np.isnan(x).all()) for (x,) in _chunks(result))


def nudged(content: Any, random: np.random.Generator) -> Any:
    """Each float moved by one step."""
    return _moved(content, random, lambda x, signs: np.nextafter(x, signs * np.inf))


def shaken(content: Any, sign: int, least: float = 0.0) -> Any:
    """Each float moved by about the tolerance; the other `sign` moves each the other way."""

    def shake(x: Array, signs: Array) -> Array:
        step = sign * max(_TOLERANCES[4], least, 4 * float(np.finfo(x.dtype).eps))
        return np.asarray(x * (1 + step * signs.astype(float)))

    return _moved(content, np.random.default_rng(0), shake)


def _moved(content: Any, random: np.random.Generator, move: Callable[[Array, Array], Array]) -> Any:
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f":
        return content
    moved = content.copy(order="C")
    for start in range(0, moved.size, _CHUNK):
        x = moved.reshape(-1)[start : start + _CHUNK]
        signs = random.choice([-1, 1], x.size).astype(x.dtype)
        # Whole numbers may be flags, masks or counts.
        x[:] = np.where(x == np.round(x), x, move(x, signs))
    return moved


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


def share_beyond(expected: Any, actual: Any, tolerance: Tolerance) -> float:
    """The share of an array's elements that differ; 1 for anything else that does."""
    both = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    if not both or _describe(expected) != _describe(actual):
        return float(difference(expected, actual, tolerance) is not None)
    return _mismatches(expected, actual, tolerance)[0] / max(int(expected.size), 1)


def is_integral(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biu"


def kind_of(result: Any) -> str:
    """What even a random result keeps."""
    if isinstance(result, np.ndarray):
        return f"{result.dtype} of rank {result.ndim}"
    return type(result).__name__


def distance(a: Any, b: Any) -> float:
    """The largest finite gap between the floats of two results."""
    return errors(a, b).largest


class Errors(NamedTuple):
    largest: float = 0.0
    unmasked: float = 0.0  # the largest among the elements that count for the scale
    scale: float = 0.0  # the largest magnitude of those
    peak: float = 0.0  # and of all finite ones

    @property
    def share(self) -> float:
        return max(self.unmasked / max(self.scale, _TINY), self.largest / max(self.peak, _TINY))


def errors(expected: Any, actual: Any) -> Errors:
    """The finite gaps between the floats of two results."""
    found = Errors()
    for whole, other in zip(_float_arrays(expected), _float_arrays(actual), strict=False):
        for x, y in _chunks(whole, other) if whole.shape == other.shape else ():
            with np.errstate(all="ignore"):
                gaps = np.abs(x - y)
            gaps, sizes = (np.where(np.isfinite(z), z, 0) for z in (gaps, np.abs(x)))
            counted = _counts(x)
            own = (float(z.max()) for z in (gaps, gaps * counted, sizes * counted, sizes))
            found = Errors(*map(max, found, own))
    return found


def _scale(numbers: Array) -> float:
    return float(np.where(_counts(numbers), np.abs(numbers), 0).max())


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


def responds(ours: Any, theirs: Any, rounding: float) -> bool:
    """Whether the results of two inputs are so far apart that the tolerance hides little."""
    return difference(ours, theirs, Tolerance(rounding, slack=RESPONSE)) is not None


def _as_array(values: list[Any]) -> Array:
    """A map's values; onnxruntime hands out its float32 ones as Python floats."""
    return np.array(values, np.float32 if values and isinstance(values[0], float) else None)


def _array_difference(expected: Array, actual: Array, tolerance: Tolerance) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {_describe(actual)} instead of {_describe(expected)}"
    count, first = _mismatches(expected, actual, tolerance)
    return f"differs in {count} of {expected.size} elements, such as {first}" if count else None


def _mismatches(expected: Array, actual: Array, tolerance: Tolerance) -> tuple[int, str]:
    """How many elements differ, and the first of them in words."""
    bounds, count, first = None, 0, ""
    for x, y in _chunks(expected, actual):
        if (same := x == y).all():
            continue
        if _is_float(expected.dtype):
            if bounds is None:
                scale = max(_scale(part) for (part,) in _chunks(expected))
                bounds = tolerance.bounds(expected.itemsize, scale)
            with np.errstate(all="ignore"):
                same = np.isclose(y, x, *bounds, equal_nan=True)
        if (wrong := np.flatnonzero(~same)).size:
            count += wrong.size
            first = first or f"{y[wrong[0]]!s} instead of {x[wrong[0]]!s}"
    return count, first


def _describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"

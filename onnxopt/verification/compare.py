"""Compare two results, up to the rounding that their dtype allows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxopt.ir import Array

# Relative to the largest finite magnitude in the tensor, by bytes per element.
TOLERANCES = {1: 0.13, 2: 2e-2, 4: 1e-4, 8: 1e-7}
QUANTIZED = 5e-2  # the slightest change flips roundings to 8 bits, and those add up
NARROW = 1e-3  # a tolerance above this comes from a narrow dtype
_MASKED = -9000
_FLOOR = 1e-2  # tensors smaller than this are mostly rounding noise
TINY = 1e-4  # the smallest scale of an output, below which its error says nothing
RESPONSE = 16  # times an error, what the inputs must move an output by for agreement to count
_WIDEST = 0.25
CHUNK = 1 << 18  # elements that are worked on at once
# A model rounds at every node, and the noise was measured by rounding only its inputs. Even so, it
# widens the tolerance only so far.
NOISE_FACTOR, _MOST_WIDENING = 16, 100


@dataclass(frozen=True)
class Tolerance:
    min_rtol: float = 0.0  # for the dtypes inside the model, whatever that of the output
    rtol: float | None = None  # the user's
    atol: float | None = None
    noise: float = 0.0  # how far rounding moves the original's own result
    slack: float = 1.0  # widens both bounds

    @property
    def is_user_set(self) -> bool:
        return self.rtol is not None or self.atol is not None

    @property
    def is_wide(self) -> bool:
        return self.min_rtol > NARROW

    def bounds(self, itemsize: int, scale: float) -> tuple[float, float]:
        """Return rtol and atol for a tensor whose largest magnitude is `scale`."""
        rtol = max(TOLERANCES[itemsize], self.min_rtol) if self.rtol is None else self.rtol
        # The floor lies lower where the tolerance is wide only because the dtype is narrow.
        narrow = self.min_rtol < QUANTIZED and rtol > TOLERANCES[4]
        scale = max(scale, _FLOOR * (TOLERANCES[4] / rtol if narrow else 1))
        atol = rtol * scale if self.atol is None else self.atol
        slack = max(1, min(self.slack, _WIDEST / rtol)) if rtol else self.slack
        rtol, atol = slack * rtol, slack * atol
        return rtol, max(atol, min(NOISE_FACTOR * self.noise, _MOST_WIDENING * atol, scale / 20))


def float_arrays(result: Any) -> list[Array]:
    if isinstance(result, dict):
        result = _as_array(list(result.values()))
    if isinstance(result, list):
        return [array for item in result for array in float_arrays(item)]
    return [result] if isinstance(result, np.ndarray) and is_float(result.dtype) else []


def _chunks(*arrays: Array) -> Iterator[list[Array]]:
    """Yield matching parts of arrays of one size, with narrow floats widened to float32."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, CHUNK):
        parts = (array[start : start + CHUNK] for array in flat)
        yield [x.astype(np.float32) if x.itemsize < 4 and is_float(x.dtype) else x for x in parts]


def is_informative(result: Any) -> bool:
    """Return whether a result is more than an empty tensor or NaN."""
    if not isinstance(result, np.ndarray):
        return True
    return any(not (is_float(x.dtype) and np.isnan(x).all()) for (x,) in _chunks(result))


def perturbed_by_step(content: Any, random: "np.random.Generator") -> Any:
    """Return a copy with each float moved to the next one above or below."""
    return _perturbed(content, random, lambda x, signs: np.nextafter(x, signs * np.inf))


def perturbed_by_tolerance(content: Any, sign: int, min_step: float = 0.0) -> Any:
    """Return a copy with each float moved by about the tolerance. `sign` flips every move."""

    def move(x: Array, signs: Array) -> Array:
        step = sign * max(TOLERANCES[4], min_step, 4 * float(np.finfo(x.dtype).eps))
        return np.asarray(x * (1 + step * signs.astype(float)))

    return _perturbed(content, np.random.default_rng(0), move)


def _perturbed(
    content: Any, random: "np.random.Generator", move: Callable[[Array, Array], Array]
) -> Any:
    if not isinstance(content, np.ndarray) or content.dtype.kind != "f":
        return content
    moved = content.copy(order="C")
    for start in range(0, moved.size, CHUNK):
        x = moved.reshape(-1)[start : start + CHUNK]
        signs = random.choice([-1, 1], x.size).astype(x.dtype)
        # Whole numbers may be flags, masks or counts.
        x[:] = np.where(x == np.round(x), x, move(x, signs))
    return moved


def differs_only_at_ties(expected: Any, actual: Any, others: list[Any]) -> bool:
    """Return whether integers differ only in a few places, where one of `others` differs too."""
    arrays = [expected, actual, *others]
    if not others or not all(
        isinstance(a, np.ndarray) and a.shape == expected.shape for a in arrays
    ):
        return False
    wrong, ties = expected != actual, np.any([expected != other for other in others], axis=0)
    few = wrong.sum() <= max(2, wrong.size // 20)
    return bool(expected.dtype == actual.dtype and few and not (wrong & ~ties).any())


def share_beyond(expected: Any, actual: Any, tolerance: Tolerance) -> float:
    """Return the share of elements that differ, or 1 if the results differ in another way."""
    both = isinstance(expected, np.ndarray) and isinstance(actual, np.ndarray)
    if not both or describe(expected) != describe(actual):
        return float(difference(expected, actual, tolerance) is not None)
    return _mismatches(expected, actual, tolerance)[0] / max(int(expected.size), 1)


def is_integral(result: Any) -> bool:
    return isinstance(result, np.ndarray) and result.dtype.kind in "biu"


def kind_of(result: Any) -> str:
    """Describe the dtype and rank of a result, which stay the same even if it is random."""
    if isinstance(result, np.ndarray):
        return f"{result.dtype} of rank {result.ndim}"
    return type(result).__name__


def distance(a: Any, b: Any) -> float:
    """Return the largest finite gap between the floats of two results."""
    return errors(a, b).largest


class Errors(NamedTuple):
    """This holds the largest gaps between two results, and the magnitudes to measure them by."""

    largest: float = 0.0
    unmasked: float = 0.0  # the largest among the elements that count for the scale
    scale: float = 0.0  # the largest magnitude of those
    peak: float = 0.0  # and of all finite ones

    @property
    def share(self) -> float:
        return max(self.unmasked / max(self.scale, TINY), self.largest / max(self.peak, TINY))


def errors(expected: Any, actual: Any) -> Errors:
    """Measure the finite gaps between the floats of two results."""
    found = Errors()
    for whole, other in zip(float_arrays(expected), float_arrays(actual), strict=False):
        for x, y in _chunks(whole, other) if whole.shape == other.shape else ():
            with np.errstate(all="ignore"):
                gaps = np.abs(x - y)
            gaps, sizes = (np.where(np.isfinite(z), z, 0) for z in (gaps, np.abs(x)))
            counted = is_unmasked(x)
            own = (float(z.max()) for z in (gaps, gaps * counted, sizes * counted, sizes))
            found = Errors(*map(max, found, own))
    return found


def _scale(numbers: Array) -> float:
    return float(np.where(is_unmasked(numbers), np.abs(numbers), 0).max())


def is_unmasked(numbers: Array) -> Array:
    """Mark the elements that count for the scale: all but the values that a mask puts in."""
    return np.asarray((numbers < 1e30) & (numbers > _MASKED))


def is_float(dtype: np.dtype[Any]) -> bool:
    return "float" in dtype.name  # also those of ml_dtypes


def difference(expected: Any, actual: Any, tolerance: Tolerance = Tolerance()) -> str | None:
    """Return how two results differ, or None if they agree."""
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
    """Return whether the results of two inputs are so far apart that the tolerance hides little."""
    return difference(ours, theirs, Tolerance(rounding, slack=RESPONSE)) is not None


def _as_array(values: list[Any]) -> Array:
    """Return a map's values as an array. onnxruntime hands out float32 ones as Python floats."""
    return np.array(values, np.float32 if values and isinstance(values[0], float) else None)


def _array_difference(expected: Array, actual: Array, tolerance: Tolerance) -> str | None:
    if (expected.dtype, expected.shape) != (actual.dtype, actual.shape):
        return f"is {describe(actual)} instead of {describe(expected)}"
    count, first = _mismatches(expected, actual, tolerance)
    return f"differs in {count} of {expected.size} elements, such as {first}" if count else None


def _mismatches(expected: Array, actual: Array, tolerance: Tolerance) -> tuple[int, str]:
    """Return how many elements differ, and a description of the first."""
    bounds, count, first = None, 0, ""
    for x, y in _chunks(expected, actual):
        if (same := x == y).all():
            continue
        if is_float(expected.dtype):
            if bounds is None:
                scale = max(_scale(part) for (part,) in _chunks(expected))
                bounds = tolerance.bounds(expected.itemsize, scale)
            with np.errstate(all="ignore"):
                same = np.isclose(y, x, *bounds, equal_nan=True)
        if (wrong := np.flatnonzero(~same)).size:
            count += wrong.size
            first = first or f"{y[wrong[0]]!s} instead of {x[wrong[0]]!s}"
    return count, first


def describe(array: Array) -> str:
    return f"{array.dtype}{list(array.shape)}"

"""Measure how close two results are, in the terms in which people judge a quantized model."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxopt.ir import Array
from onnxopt.verification.compare import CHUNK, TINY, describe, float_arrays, is_float, is_unmasked
from onnxopt.verification.verdict import Accuracy

_SHORTEST_CENTERED = 8  # in a shorter row, the mean is a large part of what the row says
_FLAT = 1e-6  # the share of its energy below which a row varies only by rounding
_SAME_MASK = 1e-2
_HUGE = 1e100  # whose squares still add up in float64


@dataclass
class _Energy:
    """These are the sums of squares of two vectors and of their difference."""

    expected: float = 0.0
    actual: float = 0.0
    error: float = 0.0

    def add(self, sums: Array) -> None:
        expected, actual, error = np.maximum(sums, 0).sum(axis=1).tolist()
        self.expected += expected
        self.actual += actual
        self.error += error


class Meter:
    """A meter pools the pairs of results that one tensor has on several inputs."""

    def __init__(self) -> None:
        self._raw, self._centered = _Energy(), _Energy()
        self._floats = self._rows = self._same_tops = self._labels = self._same_labels = 0
        self._error, self._worst_row = 0.0, math.inf
        self._mismatch: str | None = None

    def add(self, expected: Any, actual: Any) -> "Meter":
        """Count a pair of tensors, sequences or maps. Floats may be of different widths."""
        if type(expected) is not type(actual):
            self._fail(f"is a {type(actual).__name__} instead of a {type(expected).__name__}")
        elif isinstance(expected, dict | list) and len(expected) != len(actual):
            self._fail(f"has {len(actual)} items instead of {len(expected)}")
        elif isinstance(expected, dict | list):
            parts = (float_arrays(x) if isinstance(x, dict) else x for x in (expected, actual))
            for pair in zip(*parts, strict=False):
                self.add(*pair)
        elif isinstance(expected, np.ndarray):
            floats = is_float(expected.dtype) and is_float(actual.dtype)
            if expected.shape != actual.shape or not (floats or expected.dtype == actual.dtype):
                self._fail(f"is {describe(actual)} instead of {describe(expected)}")
            elif not floats:
                self._labels += expected.size
                self._same_labels += int(np.count_nonzero(expected == actual))
            elif expected.size:
                self._add_floats(expected, actual)
        return self

    def accuracy(self) -> Accuracy:
        if self._mismatch is not None:
            return Accuracy(strict_cosine=-1.0, mismatch=self._mismatch)
        if not self._floats:  # the share of equal labels is the cosine of their one-hot forms
            share = self._same_labels / self._labels if self._labels else None
            return Accuracy(top1=share, strict_cosine=1.0 if share is None else share)
        raw, centered = self._raw, self._centered
        noise = self._floats * TINY**2
        views = [raw, centered] if centered.expected > _FLAT * raw.expected else [raw]
        return Accuracy(
            largest_error=self._error,
            cosine=float(_cosines(np.array([raw.expected, raw.actual, raw.error]))),
            worst_row=self._worst_row if self._worst_row < math.inf else None,
            top1=self._same_tops / self._rows if self._rows else None,
            strict_cosine=min(1 - x.error / max(x.expected + x.actual, noise) for x in views),
        )

    def _fail(self, how: str) -> None:
        self._mismatch = self._mismatch or how

    def _add_floats(self, expected: Array, actual: Array) -> None:
        """Count the rows along the last axis that is longer than 1."""
        width = next((size for size in expected.shape[::-1] if size > 1), 1)
        is_centered = expected.ndim > 1 and expected.shape[-1] >= _SHORTEST_CENTERED
        expected, actual = expected.reshape(-1, width), actual.reshape(-1, width)
        self._floats += expected.size
        step = max(1, CHUNK // width)
        for top in range(0, len(expected), step):
            x, y = expected[top : top + step], actual[top : top + step]
            columns = (slice(left, left + CHUNK) for left in range(0, width, CHUNK))
            sums, squares = np.sum([self._moments(x[:, c], y[:, c]) for c in columns], axis=0)
            self._raw.add(squares)
            if is_centered:
                self._centered.add(squares - sums**2 / width)
            if width > 1 and (counted := squares[:2].any(axis=0)).any():
                self._worst_row = min(self._worst_row, float(_cosines(squares[:, counted]).min()))
                self._rows += int(counted.sum())
                self._same_tops += int((x.argmax(axis=1) == y.argmax(axis=1))[counted].sum())

    def _moments(self, expected: Array, actual: Array) -> Array:
        """Return the sums and the sums of squares of each row, for both and their difference."""
        x, y = expected.astype(np.float64), actual.astype(np.float64)
        # What a mask has put in would outweigh all else, and float16 may have made it infinite.
        if (masked := ~is_unmasked(x) | ~np.isfinite(y)).any():
            with np.errstate(all="ignore"):
                narrowed = x.astype(actual.dtype).astype(np.float64)
                narrowed = np.where(np.abs(x) >= 1e30, narrowed, x)
                masked &= np.isclose(y, narrowed, _SAME_MASK, equal_nan=True)
            x[masked] = y[masked] = 0
            if (wrong := np.flatnonzero(~(np.isfinite(x) & np.isfinite(y)))).size:
                self._fail(f"has {y.flat[wrong[0]]:g} instead of {x.flat[wrong[0]]:g}")
            x, y = (np.nan_to_num(z).clip(-_HUGE, _HUGE) for z in (x, y))
        vectors = x, y, y - x
        self._error = max(self._error, float(np.abs(vectors[2]).max()))
        squares = [np.einsum("ij,ij->i", z, z) for z in vectors]
        return np.array([[z.sum(axis=1) for z in vectors], squares])


def _cosines(squares: Array) -> Array:
    """Return the cosines of pairs of vectors, from their energies. Two zero vectors give 1."""
    expected, actual, error = squares
    norms = 2 * np.sqrt(expected) * np.sqrt(actual)
    cosines = (expected + actual - error) / np.where(norms > 0, norms, 1)
    return np.where(error == 0, 1.0, np.where(norms > 0, cosines.clip(-1, 1), 0.0))

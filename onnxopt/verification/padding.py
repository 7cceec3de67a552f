"""Let a result of --unpad have zeros at the padded positions of its outputs, and nowhere else."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from onnxopt.analysis.demand import Part
from onnxopt.ir import Array


class Padding(NamedTuple):
    mask: str  # the name of the input
    outputs: Mapping[str, Sequence[Part]]  # where the tokens lie in each output

    def restored(
        self, found: dict[str, Any], expected: Mapping[str, Any], feed: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Put the original's numbers in place of those zeros."""
        for name in (name for name in self.outputs if name in expected):
            if (zeros := self._zeros(name, found[name], expected[name], feed)).any():
                found[name] = np.where(zeros, expected[name], found[name])
        return found

    def zeroed(self, name: str, original: Any, actual: Any, feed: Mapping[str, Any]) -> Any:
        """Return the original's output with those zeros, which then count for no accuracy."""
        zeros = self._zeros(name, actual, original, feed)
        return np.where(zeros, actual, original) if zeros.any() else original

    def _zeros(self, name: str, actual: Any, original: Any, feed: Mapping[str, Any]) -> Array:
        """A padded position may also have kept its number, as the past in a cache does."""
        zeros = np.zeros((), bool)
        for part in self.outputs.get(name, ()) if self.mask in feed else ():
            if actual.shape == original.shape and actual.size:
                zeros = zeros | _padded(feed[self.mask], part, actual.shape) & (actual == 0)
        return zeros


def _padded(mask: Array, part: Part, shape: tuple[int, ...]) -> Array:
    """Return which positions are padding. The sequence ends where the mask ends."""
    indices, (rows, length) = np.indices(shape, sparse=True), mask.shape
    batch, sequence = part[0], part[-1]
    step, steps = indices[sequence.axis], shape[sequence.axis]
    if len(part) == 1:
        row = np.zeros_like(step)
    elif batch.axis != sequence.axis:
        row = indices[batch.axis] // cast(int, batch.inner) % rows
    else:
        steps //= rows
        row, step = divmod(step, steps) if sequence.inner == 1 else divmod(step, rows)[::-1]
    return np.asarray(np.pad(mask == 0, ((0, 0), (steps, 0)))[row, step + length])

"""Hold the ranges that a model's tensors take when it runs, as plain data."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from onnxopt.ir import Model


class Range(NamedTuple):
    low: float
    high: float
    smallest: float  # the smallest magnitude, which is measured only for divisors

    @property
    def largest(self) -> float:
        return max(-self.low, self.high)


# One run's ranges, by the position of a tensor's graph in `Graph.scopes` and the tensor's name.
# A tensor that was empty, or lies in a subgraph that did not run, is left out.
Measurement = Mapping[tuple[int, str], Range]


class Measure(Protocol):
    def __call__(self, model: Model) -> Sequence[Measurement]:
        """Run the model, and leave it as it is."""

    @property
    def caches(self) -> Mapping[str, str]:
        """Return, for each cache of a decoder, the output that the runs feed back to it."""

"""Hold the ranges that a model's tensors take when it runs, as plain data."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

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
Measure = Callable[[Model], Sequence[Measurement]]  # which runs a model and leaves it as it is

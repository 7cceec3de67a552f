"""Look up the measured ranges of a model's tensors, and tell whether they fit into float16."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np
from onnx import TensorProto

from onnxopt.analysis.measurement import Measurement, Range
from onnxopt.ir import Model, Node, Tensor, Value
from onnxopt.ir.payload import Transposed

DOUBLE, FLOAT, FLOAT16 = TensorProto.DOUBLE, TensorProto.FLOAT, TensorProto.FLOAT16

# Other inputs than the measured ones may take a tensor this much further.
_HEADROOM = 8
LARGEST = float(np.finfo(np.float16).max) / _HEADROOM
SMALLEST = float(np.finfo(np.float16).smallest_normal) * _HEADROOM

# By position, the operands of which even one element near zero decides a result.
_STEEP_NEAR_ZERO = {
    "BatchNormalization": 4,
    "Div": 1,
    **dict.fromkeys(("Log", "Pow", "Reciprocal", "ReduceLogSum", "Sqrt"), 0),
}


def divisor_of(node: Node) -> Value | None:
    """Return the operand that the node divides by, or takes a root or a logarithm of."""
    exponent = node.operand(1).const if node.op == "Pow" else None
    if exponent is not None and exponent.size == 1 and exponent.numpy().item() >= 1:
        return None
    return node.input(_STEEP_NEAR_ZERO[node.op]) if node.op in _STEEP_NEAR_ZERO else None


def is_divisor(value: Value) -> bool:
    return any(divisor_of(node) is value for node, _ in value.uses)


def floats(values: Sequence[Value | None]) -> list[Value]:
    return [value for value in values if value is not None and value.dtype == FLOAT]


class Ranges:
    """This table has each tensor's range in each run. A constant's is read from its data."""

    def __init__(self, model: Model, runs: Sequence[Measurement]) -> None:
        self._scopes = {graph: number for number, graph in enumerate(model.graph.scopes())}
        self._runs = runs
        self._constants: dict[Tensor, Range | None] = {}
        self.is_too_small = cache(self._is_too_small)  # it looks at all of a value's readers

    def together(self, *values: Value) -> Iterator[tuple[Range, ...]]:
        """Yield the ranges of the values for each run that measured all of them."""
        for run in self._runs or [{}]:
            found = [seen for value in values if (seen := self._in_run(run, value))]
            if len(found) == len(values):
                yield tuple(found)

    def of(self, value: Value) -> list[Range]:
        return [seen for (seen,) in self.together(value)]

    def largest(self, value: Value) -> float:
        return max((seen.largest for seen in self.of(value)), default=0.0)

    def is_too_large(self, value: Value) -> bool:
        return self.largest(value) > LARGEST

    def _is_too_small(self, value: Value) -> bool:
        """Return whether the whole tensor would lose digits, or one element of a divisor would."""
        if is_divisor(value):
            return any(seen.smallest < SMALLEST for seen in self.of(value))
        # A computed term, such as a mean near 0, counts only as much as the sums that it enters.
        is_term = value.const is None and all(n.op in ("Add", "Sub") for n in value.users())
        judged = [node.output for node in value.users()] if is_term else []
        return any(
            0 < own.largest < SMALLEST and (not sums or any(s.largest < SMALLEST for s in sums))
            for own, *sums in self.together(value, *judged)
        )

    def _in_run(self, run: Measurement, value: Value) -> Range | None:
        if value.const is None or value.dtype != FLOAT:
            return run.get((self._scopes[value.graph], value.name))
        if value.const not in self._constants:
            self._constants[value.const] = _range_of(value.const)
        return self._constants[value.const]


def _range_of(tensor: Tensor) -> Range | None:
    payload = tensor.payload.source if isinstance(tensor.payload, Transposed) else tensor.payload
    low, high, smallest = np.inf, -np.inf, np.inf
    for chunk in payload.chunks():
        numbers = np.frombuffer(chunk, np.float32)
        low, high = np.fmin.reduce(numbers, initial=low), np.fmax.reduce(numbers, initial=high)
        smallest = np.fmin.reduce(np.abs(numbers), initial=smallest)
    return Range(float(low), float(high), float(smallest)) if low <= high else None

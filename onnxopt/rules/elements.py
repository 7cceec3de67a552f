"""Trace the entries of a short vector back through the nodes that take it apart and join it."""

import bisect
import itertools
import math
from typing import Any

from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static
from onnxopt.rewrite.matching import source
from onnxopt.rules.slices import constant_cuts

Element = tuple[Value, int]  # a tensor, and a position in it when flattened

INDICES = (TensorProto.INT32, TensorProto.INT64)
_MOST_ELEMENTS, _MOST_STEPS = 4096, 12


def elements_of(value: Value, *, casts: bool = False) -> list[Element] | None:
    """Return the farthest source of each element. `casts` looks past a widening of integers."""
    if not is_static(value.shape) or math.prod(value.shape) > _MOST_ELEMENTS:
        return None
    return [_origin(value, position, casts) for position in range(math.prod(value.shape))]


def _origin(value: Value, position: int, casts: bool) -> Element:
    for _ in range(_MOST_STEPS):
        earlier = _step_back(value, position, casts)
        if earlier is None or not is_static(earlier[0].shape):
            break
        value, position = earlier
    return value, position


def _step_back(value: Value, position: int, casts: bool) -> Element | None:
    node = source(value, *groups.RESHAPING, "Cast", "Concat", "Gather", "Slice", "Split")
    if node is None:
        return None
    x = node.operand(0)
    if node.op in groups.RESHAPING:
        return x, position
    if node.op == "Cast":
        widens = (x.dtype, value.dtype) == INDICES
        return (x, position) if casts and widens else None
    if (size := _length(x)) is None:
        return None
    if node.op == "Gather":
        indices = node.operand(1).const
        if indices is None or indices.dtype not in INDICES:
            return None
        index = int(indices.numpy().flat[position])
        return (x, index % size) if -size <= index < size else None
    if node.op == "Slice":
        cuts = constant_cuts(node)
        start, _, step = cuts[0] if cuts else (-1, 0, 0)
        return (x, start + position * step) if start >= 0 and step > 0 else None
    if node.op == "Split":
        start = _starts(node).get(value)
        return None if start is None else (x, start + position)
    if not (starts := _starts(node)):
        return None
    index = bisect.bisect_right(starts, position) - 1
    return node.operand(index), position - starts[index]


def _starts(node: Node) -> Any:
    """Return where each part starts: as a list for a Concat, and by result for a Split."""
    if node.memo is None:
        parts = node.inputs if node.op == "Concat" else node.outputs
        lengths = [n for part in parts if part and (n := _length(part)) is not None]
        if len(lengths) < len(parts):
            return {}
        starts = [0, *itertools.accumulate(lengths[:-1])]
        node.memo = starts if node.op == "Concat" else dict(zip(parts, starts, strict=True))
    return node.memo


def _length(value: Value) -> int | None:
    return value.shape[0] if is_static(value.shape) and len(value.shape) == 1 else None

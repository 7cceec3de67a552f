"""Find the numbers that a graph shows to matter for an input, and that noise would miss.

A model that subtracts 2020 from its input expects numbers near 2020, and one that compares its ids
with 103 treats that id in a way of its own. Each such number is a landmark. The check adds inputs
that are drawn from the landmarks.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from onnxopt.ir import Array, Value
from onnxopt.ops import groups
from onnxopt.ops.standard import declared_dims
from onnxopt.verification.inputs.dataflow import GUARDS, Use, constant_array, follow

_MOST_ELEMENTS = 4096  # of a constant
_MOST_CASES = 3  # of each kind
_CHUNK = 1 << 16  # elements that are drawn at once
_ORDINARY = 4  # plain noise covers an offset or a scale up to this
_LARGEST = 1e6  # beyond it, an offset is a mask's, and a bound stands for no bound
_TESTED = {"IsNaN": [np.nan], "IsInf": [np.inf, -np.inf]}


class Landmark(NamedTuple):
    """A landmark gives the input `name` the numbers `center`, plus normal noise times `spread`.

    A range is for all elements of the input. The other kinds are for some elements only.
    """

    name: str
    kind: Literal["range", "equal", "threshold"]
    center: Array
    spread: Array = np.zeros(())


@dataclass(frozen=True, eq=False)
class _Affine:
    """This describes a tensor that equals `(input - center) / spread`."""

    center: Array
    spread: Array

    def input_at(self, number: Array | float) -> Array:
        return np.asarray(self.center + self.spread * number)

    def then(self, offset: Array | float, divisor: Array | float) -> "_Affine":
        """Return the map of `(this tensor - offset) / divisor`."""
        return _Affine(self.input_at(offset), np.asarray(self.spread * divisor))


_IDENTITY = _Affine(np.zeros(()), np.ones(()))


def find_landmarks(value: Value) -> list[Landmark]:
    """Return the landmarks of one input of the main graph."""
    found: list[Landmark] = []
    rank = len(list(declared_dims(value.info.type))) if value.info else 0

    def visit(use: Use, affine: _Affine) -> _Affine | None:
        if use.passes_through or use.node.op == "ai.onnx.ml::ZipMap":
            return affine
        try:
            if step := _affine_step(use, rank):
                after = affine.then(*step)
                return after if after.input_at(0).size <= _MOST_ELEMENTS else None
            found.extend(_landmarks_at(use, affine, value.name))
        except (TypeError, ValueError):  # the constants are for different layouts of the input
            return None
        return affine if use.node.op in (*GUARDS, "Relu", "ai.onnx.ml::Imputer") else None

    with np.errstate(all="ignore"):
        follow(value, _IDENTITY, visit)
    return found


def _affine_step(use: Use, rank: int) -> tuple[Array | float, Array | float] | None:
    """Return the offset and the divisor of a node that computes `(operand - offset) / divisor`."""
    node, op = use.node, use.node.op
    if op == "Neg":
        return 0, -1
    if op == "ai.onnx.ml::Scaler":
        return np.array(node.get("offset", 0)), 1 / np.array(node.get("scale", 1))
    if op == "BatchNormalization" and not use.position:
        mean, variance = _constant(use, 3), _constant(use, 4)
        if mean is None or variance is None:
            return None
        channels = -1, *[1] * (rank - 2)
        return mean.reshape(channels), np.sqrt(variance).reshape(channels)
    if op not in ("Add", "Div", "Mul", "Sub") or (k := _constant(use, 1 - use.position)) is None:
        return None
    if op == "Div":
        return None if use.position else (0, k)
    if op == "Mul":
        return 0, 1 / k
    return (-k, 1) if op == "Add" else (k, -1 if use.position else 1)


def _landmarks_at(use: Use, affine: _Affine, name: str) -> Iterator[Landmark]:
    """Yield what a node that is not affine shows about the input."""
    node, op = use.node, use.node.op
    center, spread = np.broadcast_arrays(affine.center, abs(affine.spread))
    is_sane = (abs(center) < _LARGEST * spread) & (spread > 1 / _LARGEST) & (spread < _LARGEST)
    is_ordinary = (abs(center) < _ORDINARY) & (spread > 1 / _ORDINARY) & (spread < _ORDINARY)
    if (is_sane & ~is_ordinary).any():
        yield Landmark(name, "range", np.where(is_sane, center, 0), np.where(is_sane, spread, 1))
    tested = _TESTED.get(op, [])
    if op == "ai.onnx.ml::Imputer":
        tested = [node.get("replaced_value_float", node.get("replaced_value_int64", 0))]
    yield from (Landmark(name, "equal", affine.input_at(number)) for number in tested)
    if op not in groups.COMPARISONS | GUARDS:
        return
    operands = (_constant(use, i) for i in range(len(node.inputs)) if i != use.position)
    attributes = (np.asarray(node.get(key)) for key in ("min", "max") if key in node.attributes)
    bounds = [bound for bound in (*operands, *attributes) if bound is not None]
    if op == "Equal":
        yield from (Landmark(name, "equal", affine.input_at(bound)) for bound in bounds)
        return
    # Behind arithmetic, the bound itself is left out: rounding decides on which side it falls.
    for side in (1, -1, 0) if affine is _IDENTITY else (1, -1):
        for bound in (x for x in bounds if (abs(x) < _LARGEST).all() or op == "Mod"):
            number = bound + side * (1 + abs(bound) / 8)
            yield Landmark(name, "threshold", affine.input_at(number))


def _constant(use: Use, position: int) -> Array | None:
    array = constant_array(use.operand(position), _MOST_ELEMENTS)
    return None if array is None or not array.size else array.astype(float)


def group_into_cases(
    landmarks: Iterable[Landmark], shapes: Mapping[str, Sequence[int]]
) -> list[list[Landmark]]:
    """Return the landmarks for each further feed of the check, which has these shapes.

    Each kind gets cases of its own, since the model may refuse the numbers of another kind. In one
    case, an input has room for one range, or for one of the other landmarks in each element.
    """
    unique = {(x.name, x.kind, x.center.tobytes(), x.spread.tobytes()): x for x in landmarks}
    cases, counts = defaultdict[tuple[str, int], list[Landmark]](list), Counter[tuple[str, str]]()
    # Those far from 0 come first, since plain noise is least likely to reach them.
    ordered = sorted(unique.values(), key=lambda x: -np.nan_to_num(abs(x.center), nan=np.inf).max())
    for x in (x for x in ordered if x.name in shapes):
        room = 1 if x.kind == "range" else max(1, math.prod(shapes[x.name]))
        if (number := counts[x.name, x.kind] // room) < _MOST_CASES:
            cases[x.kind, number].append(x)
        counts[x.name, x.kind] += 1
    typical = cases.get(("range", 0), [])
    return [case if kind == "range" else typical + case for (kind, _), case in cases.items()]


def place(landmarks: Sequence[Landmark], content: Array, random: "np.random.Generator") -> None:
    """Overwrite an input's `content` with numbers from its landmarks."""
    for landmark in (x for x in landmarks if x.kind == "range"):
        for start in range(0, content.size, _CHUNK):
            _draw(landmark, content, np.arange(start, min(start + _CHUNK, content.size)), random)
    points = [x for x in landmarks if x.kind != "range"]
    # A third of the elements, or as many as it takes, are shared out among the points.
    count = min(max(content.size // 3, len(points)), content.size, _CHUNK)
    chosen = random.choice(content.size, count, replace=False)
    for index, landmark in enumerate(points[:count]):
        _draw(landmark, content, chosen[index :: len(points)], random)


def _draw(landmark: Landmark, content: Array, at: Array, random: "np.random.Generator") -> None:
    """Overwrite the elements at the flat positions `at`."""
    try:
        center, spread = (np.broadcast_to(x, content.shape).flat[at] for x in landmark[2:])
    except ValueError:  # the graph changes the layout before it uses these constants
        center, spread = random.choice(landmark.center.ravel(), at.size), landmark.spread.min()
    numbers = center + spread * random.standard_normal(at.size)
    if content.dtype.kind in "iu":
        limits = np.iinfo(content.dtype)
        numbers = np.nan_to_num(numbers).round().clip(limits.min, np.nextafter(limits.max + 1.0, 0))
    with np.errstate(over="ignore"):
        content.flat[at] = numbers

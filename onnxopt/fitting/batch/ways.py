"""List the ways in which a batch can pass through a node."""

from collections.abc import Collection, Iterator, Mapping
from enum import Enum, auto
from typing import NamedTuple

from onnxopt.fitting.batch.lanes import broadcasts, lanes_of
from onnxopt.fitting.batch.lifting import PICKING, can_lift
from onnxopt.fitting.batch.places import NEW_AXIS, Place, places_at, shape_of
from onnxopt.fitting.batch.uniformity import Uniformity
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import is_static, known_items
from onnxopt.ops.indexing import slice_arguments, slice_bounds
from onnxopt.ops.info import Flow, Lane

Places = Mapping[Value, Collection[Place]]  # where the batch may lie in each tensor that has it

# Any way is right. These costs prefer the one that a dynamic export would have taken.
_OTHER_AXIS, _MERGED, _REPEATED, _ADDED_AXIS, MOVED = 1, 4, 8, 16, 64


class Kind(Enum):
    """The kind of a way says how the batch gets from the node's operands to its results."""

    LANE = auto()  # along an axis that the node leaves alone
    RESHAPED = auto()
    STACKED = auto()  # along the axis that the node joins, cuts or tiles, in whole batches
    LIFTED = auto()  # on a new first axis, in front of all that the node knows


class Way(NamedTuple):
    """A way gives the batch's place in each operand and result, even if that has none yet."""

    kind: Kind
    operands: dict[int, Place]
    results: dict[int, Place]
    cost: int = 0


class Ways:
    """This finder lists the ways through one node after another, as `places` grows."""

    def __init__(self, places: Places, batch: int) -> None:
        self._places, self._batch, self._uniformity = places, batch, Uniformity(batch)
        self.blocker: Value | None = None  # the latest operand that differs between the samples

    def through(self, node: Node) -> list[Way]:
        """Return the ways that fit the places which the node's operands can have."""
        self.blocker = None
        if node.op in ("Flatten", "Reshape"):
            is_plain = _has_plain_target(node) and node.input(1) not in self._places
            is_plain &= 0 not in shape_of(node.output)  # beside which a -1 has no meaning
            return list(self._reshaped(node)) if is_plain else []
        found = [way for lane in lanes_of(node) for way in self._along(node, lane)]
        found += self._stacked(node)
        batched = {p: v for p, v in enumerate(node.inputs) if v and v in self._places}
        has_new_axis = any(NEW_AXIS in self._places[value] for value in batched.values())
        is_wanted = has_new_axis or (node.op in PICKING and not found)
        if is_wanted and self._batch == 1 and can_lift(node, batched.keys()):
            found += _lifted(node, dict.fromkeys(batched, NEW_AXIS))
        return found

    def _along(self, node: Node, lane: Lane) -> Iterator[Way]:
        used = [index for index, value in enumerate(node.outputs) if value and value.uses]
        batched = {p: v for p, v in enumerate(node.inputs) if v and v in self._places}
        if not (batched.keys() <= lane.operands.keys() and set(used) <= lane.results.keys()):
            return
        size = shape_of(node.outputs[used[0]] or node.output)[lane.results[used[0]]]
        sizes = {p: shape_of(node.operand(p))[axis] for p, axis in lane.operands.items()}
        narrow = {p for p in sizes if sizes[p] != size}
        if any(sizes[p] != 1 or lane.flow is not Flow.BROADCAST for p in narrow):
            return
        outers = {
            p: [place.outer for place in self._places[v] if place.axis == lane.operands[p]]
            for p, v in batched.items()
        }
        wide = [outers[p] for p in batched if p not in narrow] or [[1, size]]
        shared = {p for p in sizes if lane.flow is Flow.BROADCAST and broadcasts(node, p)}
        for outer in dict.fromkeys(wide[0]) if all(outers.values()) else ():
            operands = {
                p: Place(axis, 1 if p in narrow else outer)
                for p, axis in lane.operands.items()
                if p in batched or sizes[p] != 1 or p not in shared
            }
            if all(outer in own for own in wide) and self._can_repeat(node, operands):
                repeated = sum(p in narrow or p not in batched for p in operands)
                results = {index: Place(lane.results[index], outer) for index in used}
                yield Way(Kind.LANE, operands, results, _REPEATED * repeated)

    def _can_repeat(self, node: Node, operands: Mapping[int, Place]) -> bool:
        """Return whether each operand without a batch holds the same for all samples."""
        for position, place in operands.items():
            value = node.operand(position)
            if value not in self._places and not self._uniformity.holds(value, place):
                self.blocker = value
                return False
        return True

    def _reshaped(self, node: Node) -> Iterator[Way]:
        before, after = shape_of(node.operand(0)), shape_of(node.output)
        for place in self._places.get(node.operand(0), ()):
            found = list(places_at(place.offset(before), after, self._batch))
            for new in found:
                is_merged = after[new.axis] != self._batch
                cost = _MERGED if is_merged else _OTHER_AXIS * (new.axis != place.axis)
                yield Way(Kind.RESHAPED, {0: place}, {0: new}, cost)
            if self._batch == 1 and all(after[new.axis] != 1 for new in found):
                # The Reshape drops the batch's axis, or it stands for a Transpose of that axis.
                cost = _ADDED_AXIS if place.offset(before) == 1 else MOVED
                yield Way(Kind.LIFTED, {0: place}, {0: NEW_AXIS}, cost)
                for axis in (axis for axis, size in enumerate(after) if size == 1):
                    yield Way(Kind.LIFTED, {0: place}, {0: Place(axis)}, MOVED)

    def _stacked(self, node: Node) -> Iterator[Way]:
        """Yield the ways on which whole batches are put behind each other, or taken apart again."""
        parts = node.operands() if node.op == "Concat" else [node.operand(0)]
        if any((value in parts) != (value in self._places) for value in node.operands()):
            return
        for place in self._places[parts[0]]:
            if place == NEW_AXIS or (start := _start_of_stack(node, place.axis)) is None:
                continue
            stride = (place.inner(shape_of(parts[0]), self._batch) or 0) * self._batch
            sizes = [shape_of(value)[place.axis] for value in (*parts, *node.results())]
            numbers = [stride, start, *sizes]
            if not is_static(numbers) or 0 in (stride, *sizes):
                continue
            if any(number % numbers[0] for number in numbers):
                continue
            found = [Place(place.axis, size // numbers[0]) for size in numbers[2:]]
            operands, results = dict(enumerate(found[: len(parts)])), found[len(parts) :]
            if all(own in self._places[parts[p]] for p, own in operands.items()):
                yield Way(Kind.STACKED, operands, dict(enumerate(results)), _MERGED)


def _start_of_stack(node: Node, axis: int) -> Dim | None:
    """Return the first index that a node reads, if it joins, cuts or tiles along this axis."""
    shape = shape_of(node.operand(0))
    if node.op == "Slice":
        for own, start, end, step in slice_arguments(node) or ():
            if from_front(own, len(shape)) == axis and step == 1:
                return slice_bounds(shape[axis], start, end, step)[0]
    is_cut = node.op in ("Concat", "Split") and from_front(node.get("axis", 0), len(shape)) == axis
    return 0 if is_cut or node.op == "Tile" else None


def _lifted(node: Node, operands: dict[int, Place]) -> Iterator[Way]:
    """Yield ways whose results keep the new axis, or take it into one of their first axes."""
    used = {index: shape_of(value) for index, value in enumerate(node.outputs) if value}
    for place in places_at(1, next(iter(used.values())), 1):
        if all(place.offset(shape) == 1 for shape in used.values()):
            is_merged = any(shape[place.axis] != 1 for shape in used.values())
            yield Way(Kind.LIFTED, operands, dict.fromkeys(used, place), _MERGED * is_merged)
    yield Way(Kind.LIFTED, operands, dict.fromkeys(used, NEW_AXIS), _OTHER_AXIS)


def _has_plain_target(node: Node) -> bool:
    """Return whether it is known which entry of a Reshape's target is -1, if any is."""
    if node.op == "Flatten" or is_static(node.output.shape):
        return True
    items = known_items(node.operand(1))
    return items is not None and all(x == -1 or dims.is_nonnegative(x) for x in items.flat)

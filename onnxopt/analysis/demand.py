"""Find which part of each tensor is read, by following axes backward through the ops' axis maps.

The analysis knows where a part lies, and not which indices it has. A slice has one axis, along
which it takes some indices. The real tokens of a padded batch are pairs of indices on two axes.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

from onnxopt.ir import Graph, Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ir.node import Use
from onnxopt.ops import groups
from onnxopt.ops.facts import known_items
from onnxopt.ops.info import Flow, Lane
from onnxopt.ops.table import op_info


class Site(NamedTuple):
    """A site is an axis, or one of the axes that a Reshape has merged into it.

    Index i of the axis is at index (i // inner) % size of the site.
    """

    axis: int
    size: Dim
    inner: Dim = 1


Part = tuple[Site, ...]
ShapeOf = Callable[[Value], Shape]


class Crossing(NamedTuple):
    """This is a part as it lies in a node's operands and results, by their positions.

    A site is None in a tensor that is the same all along it. `flows` has an entry for each site.
    """

    operands: dict[int, tuple[Site | None, ...]]
    results: dict[int, tuple[Site | None, ...]]
    flows: tuple[Flow, ...]


def complete(sites: tuple[Site | None, ...] | None) -> Part | None:
    """Return the sites as a part, unless one is missing."""
    return None if sites is None or None in sites else tuple(filter(None, sites))


def exact_shape(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape


def is_whole_axis(site: Site, shape: Shape) -> bool:
    return site.inner == 1 and site.size == shape[site.axis]


def leaves_axis(expand: Node, axis: int) -> bool:
    """Return whether an Expand's target says nothing of an axis, and so suits any part of it."""
    target = known_items(expand.operand(1))
    behind = len(exact_shape(expand.output)) - axis
    return target is not None and (target.size < behind or target.flat[-behind] == 1)


def lanes(node: Node) -> list[Lane]:
    """Return the node's axis map, which is empty if a shape is unknown or the node is invalid."""
    axes, values = op_info(node).axes, (*node.operands(), *node.results())
    if axes is None or node.frozen or any(value.shape is None for value in values):
        return []
    try:
        return list(axes(node))
    except (IndexError, ValueError):
        return []


def cross(
    node: Node,
    position: int,
    part: Part,
    shape_of: ShapeOf,
    *,
    from_result: bool,
    lanes_of: Callable[[Node], list[Lane]] = lanes,
) -> Crossing | None:
    """Follow a part of one operand or result to all others, if the node's axis map allows that."""
    start = (node.outputs if from_result else node.inputs)[position]
    if start is None or start.shape is None:
        return None
    if node.op in groups.RESHAPING:
        other = node.operand(0) if from_result else node.output
        if position or other.shape is None or node.frozen:
            return None
        moved = tuple(_reshaped(site, shape_of(start), shape_of(other)) for site in part)
        before, after = (moved, part) if from_result else (part, moved)
        crossing = Crossing({0: before}, {0: after}, (Flow.ROWS,) * len(part))
        return crossing if complete(moved) else None
    by_axis = {(x.results if from_result else x.operands).get(position): x for x in lanes_of(node)}
    if any(site.axis not in by_axis for site in part):
        return None
    found: tuple[dict[int, list[Site | None]], ...] = {}, {}
    for index, site in enumerate(part):
        lane, is_whole = by_axis[site.axis], is_whole_axis(site, shape_of(start))
        if not is_whole and lane.flow in (Flow.APPENDED, Flow.MIXED) and lane.results:
            return None
        for sites, axes, values in zip(found, lane[:2], (node.inputs, node.outputs), strict=True):
            for at, axis in axes.items():
                if (value := values[at]) is None:
                    continue
                size = shape_of(value)[axis]
                if lane.flow is Flow.CROPPED and size != shape_of(start)[site.axis]:
                    return None
                if size != 1 or site.size == 1:
                    there = Site(axis, size) if is_whole else site._replace(axis=axis)
                    sites.setdefault(at, [None] * len(part))[index] = there
    operands, results = ({at: tuple(x) for at, x in sites.items()} for sites in found)
    return Crossing(operands, results, tuple(by_axis[site.axis].flow for site in part))


@lru_cache(maxsize=256)  # the layers of a model repeat their shapes
def _reshaped(site: Site, before: Shape, after: Shape) -> Site | None:
    """Find a site in another shape of the same elements, by the distance between its indices."""
    stride = site.inner * dims.product(before[site.axis + 1 :])
    for axis in reversed(range(len(after)) if stride != 0 and 0 not in after else ()):
        if (inner := dims.quotient(stride, dims.product(after[axis + 1 :]))) is None:
            break
        if dims.quotient(after[axis], inner * site.size) is not None:
            return Site(axis, site.size, inner)
    return None


class Demand:
    """The demand on a tensor is a set of parts. An element outside any one of them is not read."""

    def __init__(self, graph: Graph, shape_of: ShapeOf = exact_shape) -> None:
        self._graph, self._shape_of = graph, shape_of
        self._noted: defaultdict[Value, dict[Use, list[Part] | None]] = defaultdict(dict)
        self._pending: list[tuple[int, Node]] = []  # no two nodes have the same position
        self._seen: set[Node] = set()

    def note(self, use: Use, part: Part | None) -> None:
        """Take in that a use reads nothing outside `part`. None means that it reads no element."""
        value = use[0].operand(use[1])
        parts = self._noted[value].setdefault(use, None if part is None else [])
        if parts is not None and part is not None:
            parts.append(part)
        if (node := value.producer) and node.graph is self._graph and node not in self._seen:
            self._seen.add(node)
            heapq.heappush(self._pending, (-node.position, node))

    def is_noted(self, use: Use) -> bool:
        """Return whether a use reads less than the whole."""
        return use in self._noted.get(use[0].operand(use[1]), ())

    def parts(self, value: Value) -> list[Part]:
        """Return the demand on a value whose readers have had their turn. [] means all of it."""
        noted = self._noted.get(value, {})
        if len(noted) != len(value.uses):
            return []
        if not (reads := [parts for parts in noted.values() if parts is not None]):
            return []
        return [part for part in dict.fromkeys(reads[0]) if all(part in read for read in reads)]

    def walk(self, accepts: Callable[[Node, Crossing], bool]) -> Iterator[tuple[Node, Crossing]]:
        """Yield the nodes that need to compute only a part, from the last to the first."""
        while self._pending:
            node = heapq.heappop(self._pending)[1]
            if node.op in groups.RESHAPING and self._is_only_measured(node.output):
                self.note((node, 0), None)
            for crossing in self._crossings(node):
                if accepts(node, crossing):
                    for position, sites in crossing.operands.items():
                        if part := complete(sites):
                            self.note((node, position), part)
                    yield node, crossing

    def _is_only_measured(self, value: Value) -> bool:
        noted = self._noted[value]
        return len(noted) == len(value.uses) and all(parts is None for parts in noted.values())

    def _crossings(self, node: Node) -> Iterator[Crossing]:
        """Yield each part of the first result that is read, if the others ask for no more."""
        read = {i: self.parts(v) for i, v in enumerate(node.outputs) if v is not None and v.uses}
        for index, parts in list(read.items())[:1]:
            for part in parts:
                found = cross(node, index, part, self._shape_of, from_result=True)
                wanted = {at: complete(x) for at, x in found.results.items()} if found else {}
                if found and all(x in read[at] for at, x in wanted.items() if x and at in read):
                    yield found

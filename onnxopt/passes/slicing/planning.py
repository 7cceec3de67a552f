"""Find how far a selection can move, and how far that pays, by a count at usual sizes."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

from onnxopt.analysis.costs import multiply_adds, usual_size
from onnxopt.analysis.demand import (
    Crossing,
    Demand,
    Site,
    cross,
    exact_shape,
    is_whole_axis,
    leaves_axis,
)
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.node import Use
from onnxopt.ops import groups
from onnxopt.ops.facts import known_items, static
from onnxopt.ops.info import Flow
from onnxopt.passes.shape_folding import constant_target
from onnxopt.passes.slicing.selection import Entry, Selection
from onnxopt.quirks.kernels import can_move

_NODE_COST, _ELEMENT_COST = 4096, 4  # in multiply-adds
_LARGEST_SHARE = 0.75  # of an axis; a smaller cut is not worth its copies
_PATIENCE = 128  # nodes in a row that may bring no gain
_COUNTING_OPSET = 12  # whose Min takes integers


class Move(NamedTuple):
    """A move names the nodes that are to work on a selection, from the last to the first."""

    selection: Selection
    steps: list[tuple[Node, Crossing]]
    gain: int  # in multiply-adds


def plan_move(use: Use, axis: int, selection: Selection, brittle: Collection[Node]) -> Move | None:
    """Return the best move, if any pays, for a use that reads only a selection along an axis.

    The products and sums among the `brittle` nodes must keep their rounding.
    """
    x = use[0].operand(use[1])
    site = Site(axis, exact_shape(x)[axis])
    count = selection.count(site.size)
    share = usual_size(count) / max(usual_size(site.size), 1)
    # An op may refuse a tensor that has become empty.
    if not (selection.is_an_end or dims.is_positive(count)) or not 0 < share <= _LARGEST_SHARE:
        return None

    def accepts(node: Node, crossing: Crossing) -> bool:
        keeps_rounding = node in brittle and node.op in groups.PRODUCTS | groups.REDUCTIONS
        return not keeps_rounding and _can_select(node, crossing, selection)

    def copying(value: Value) -> float:
        return 0 if value.const else _NODE_COST + _ELEMENT_COST * _elements(value) * share

    demand, steps = Demand(use[0].graph), []
    demand.note(use, (site,))
    edge: dict[Value, set[Site]] = {x: {site}}  # where the selection would be made
    saved, gain, best, length, blocked = 0, 0.0, float(_NODE_COST), 0, 0
    for node, crossing in demand.walk(accepts):
        steps.append((node, crossing))
        saved += (arithmetic := _arithmetic(node))
        gain += arithmetic * (1 - share)
        for value in node.results():
            for gone in edge.pop(value, ()):
                gain += copying(value)
                blocked -= value is not x and not _can_take(value, gone)
        for position, (new,) in crossing.operands.items():
            if new and new not in edge.setdefault(value := node.operand(position), set()):
                edge[value].add(new)
                gain -= copying(value)
                blocked += not _can_take(value, new)
        # Every move saves arithmetic, and so two slices cannot swap places for ever.
        if gain > best and saved and not blocked:
            best, length = gain, len(steps)
        elif len(steps) > length + _PATIENCE:
            break
    if length:
        return Move(selection, steps[:length], int(best))
    return None if steps else _past_a_broadcast(x, site, selection, brittle)


def _past_a_broadcast(
    x: Value, site: Site, selection: Selection, brittle: Collection[Node]
) -> Move | None:
    """Cross a Reshape that restates a size, such as the length of the ids, after a broadcast.

    Either the two sizes are equal, or the restated one is 1 and the selection takes everything.
    """
    node = x.producer
    if node is None or node.op != "Reshape" or node.frozen or len(x.uses) != 1:
        return None
    if not (selection.is_an_end and isinstance(selection.indices, range)) or selection.unless:
        return None
    before, row = node.operand(0).shape or (), dims.product(exact_shape(x)[site.axis + 1 :])
    for axis, size in enumerate(before):
        if dims.product(before[axis + 1 :]) == row and dims.is_one_or(site.size, size):
            crossing = Crossing({0: (Site(axis, size),)}, {0: (site,)}, (Flow.ROWS,))
            guarded = replace(selection, unless=Entry(node.operand(1), site.axis, site.size))
            if _can_count(node, crossing, guarded) and (
                move := plan_move((node, 0), axis, guarded, brittle)
            ):
                return move._replace(steps=[(node, crossing), *move.steps])
    return None


def _elements(value: Value) -> int:
    return usual_size(dims.product(exact_shape(value)))


def _arithmetic(node: Node) -> int:
    if node.op in groups.MOVING or node.op in groups.QUANTIZING:  # which runtimes fuse
        return 0
    elements = max(_elements(node.operand(0)), _elements(node.output))
    return usual_size(multiply_adds(node)) + _ELEMENT_COST * elements


def _can_select(node: Node, crossing: Crossing, selection: Selection) -> bool:
    """Return whether the node, given only the selection, computes just that of its results."""
    (flow,), (site,) = crossing.flows, crossing.results.get(0, (None,))
    if flow not in (Flow.ROWS, Flow.BROADCAST, Flow.CROPPED) or site is None:
        return False
    if isinstance(x := selection.indices, Value) and not (x.const or node.can_read(x)):
        return False
    if node.op in groups.LENGTH_BOUND and isinstance(x, Value) and not x.const:
        return False  # the indices may outnumber the rows
    if node.op in groups.RESHAPING:
        has_target = new_target(node, crossing, selection) is not None
        return names_axes(node) or has_target or _can_count(node, crossing, selection)
    if node.op == "Expand" and not leaves_axis(node, site.axis):
        return False
    size = exact_shape(node.output)[site.axis]
    if flow is Flow.BROADCAST and selection.is_an_end and size == site.size:
        return bool(crossing.operands)
    sizes = [exact_shape(node.operand(p))[x.axis] for p, (x,) in crossing.operands.items() if x]
    # A Concat lets an empty operand have any size, also the 1 that passes for a broadcast.
    return {*sizes} == {size} and (node.op != "Concat" or len(sizes) == len(node.inputs))


def names_axes(node: Node) -> bool:
    """Return whether a reshaping node has no sizes among its arguments."""
    is_plain_barrier = node.is_barrier and not any(static(node, "shape") or [1])
    return node.op == "Flatten" or is_plain_barrier or bool(static(node, "axes"))


def _sites(crossing: Crossing) -> tuple[Site, Site]:
    (before,), (after,) = crossing.operands[0], crossing.results[0]
    assert before is not None and after is not None
    return before, after


def new_target(node: Node, crossing: Crossing, selection: Selection) -> list[int] | None:
    """Return a constant target for a Reshape of the selection, if there is one."""
    before, after = _sites(crossing)
    return constant_target(
        selection.shape(node.operand(0), before), selection.shape(node.output, after)
    )


def _can_count(node: Node, crossing: Crossing, selection: Selection) -> bool:
    """Return whether a Reshape's target stays right with the count in place of one entry."""
    if node.op != "Reshape" or node.graph.opset < _COUNTING_OPSET:
        return False
    (before, after), items = _sites(crossing), known_items(node.operand(1))
    if items is None or items[after.axis] != after.size:
        return False
    if not is_whole_axis(after, exact_shape(node.output)):
        return False
    # An entry of 0 would copy the axis that has become shorter.
    others = items[before.axis : before.axis + 1] if before.axis != after.axis else ()
    if not (node.get("allowzero", 0) or all(x == -1 or dims.is_positive(x) for x in others)):
        return False
    return selection.is_an_end or isinstance(selection.indices, Value)


def dequantized(value: Value, site: Site) -> Crossing | None:
    """Follow a site back through the DequantizeLinear that makes the value, if there is one.

    Runtimes fuse that node with its reader, so a selection is made in front of it.
    """
    node = value.producer
    if node is None or node.op not in groups.DEQUANTIZING:
        return None
    return cross(node, 0, (site,), exact_shape, from_result=True)


def _can_take(value: Value, site: Site) -> bool:
    if not is_whole_axis(site, exact_shape(value)):
        return False
    if (node := value.producer) is None or node.op not in groups.QUANTIZATION - groups.QUANTIZING:
        return can_move(value.dtype)
    found = dequantized(value, site)
    return found is not None and all(
        there and there.size == site.size and _can_take(node.operand(position), there)
        for position, (there,) in found.operands.items()
    )

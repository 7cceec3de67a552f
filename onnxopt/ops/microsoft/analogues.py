"""Describe an op by the standard op that has the same shapes, axes and cost."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import copy
from typing import NamedTuple

from onnxopt.ir import Node, Value
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Deduction, Fact
from onnxopt.ops.info import Flow, Lane, OpInfo
from onnxopt.ops.microsoft.signatures import named

RESULT = -1  # stands for the result among the positions of operands


class Analogue(NamedTuple):
    """This says how a node looks as the standard op."""

    op: str
    operands: Sequence[int] = (0,)  # the positions of those that the standard op takes
    dtype: int | None = None  # of the result, if it is not what the standard op gives
    # The node's axes in the order that the standard op has them, for each tensor where it differs.
    orders: Mapping[int, Sequence[int]] = {}
    # Further operands that broadcast to the result, as biases and the scales of columns do.
    aligned: Sequence[int] = ()
    measures: bool = False  # whether it rounds its first operand to the range of all its elements


def like(
    op_types: str, infer: OpInfo, axes: OpInfo, cost: OpInfo
) -> Callable[[Callable[[Node], Analogue]], OpInfo]:
    """Give these ops the three rules of a standard op, applied to the analogue of each node."""

    def record(analogue_of: Callable[[Node], Analogue]) -> OpInfo:
        def facts(node: Node, deduction: Deduction) -> Fact:
            assert infer.infer is not None
            analogue = analogue_of(node)
            found = infer.infer(_stand_in(node, analogue), deduction)
            fact = found[0] if isinstance(found, list) else found or Fact()
            shape, order = fact.shape, analogue.orders.get(RESULT)
            if shape is not None and order is not None:
                shape = [shape[order.index(axis)] for axis in range(len(shape))]
            return Fact(fact.dtype if analogue.dtype is None else analogue.dtype, shape)

        def lanes(node: Node) -> Iterator[Lane]:
            assert axes.axes is not None
            analogue = analogue_of(node)
            others = set(range(len(node.inputs))) - {*analogue.operands, *analogue.aligned}
            if all(is_single(node.input(position)) for position in others):
                for lane in axes.axes(_stand_in(node, analogue)):
                    found = _translated(lane, node, analogue)
                    is_scaled = analogue.measures and 0 in found.operands and found.results
                    yield found._replace(flow=Flow.SCALED) if is_scaled else found

        def count(node: Node) -> Dim | None:
            assert cost.cost is not None
            return cost.cost(_stand_in(node, analogue_of(node)))

        return OpInfo(named(*op_types.split()), infer=facts, axes=lanes, cost=count)

    return record


def straight(axes: Iterable[int], flow: Flow = Flow.ROWS) -> Iterator[Lane]:
    """Yield lanes from the first operand to the same axes of the first result."""
    return (Lane({0: axis}, {0: axis}, flow) for axis in axes)


def rank_of(value: Value | None) -> int:
    """Return the rank of a tensor, or 0 if it is left out or not known."""
    return len(value.shape or ()) if value else 0


def is_single(value: Value | None) -> bool:
    """Return whether an operand is left out, or is one number for all elements."""
    return value is None or value.shape in ((), (1,))


def _stand_in(node: Node, analogue: Analogue) -> Node:
    """Return a node of the standard op, which is in no graph and no value's list of uses."""

    def seen(value: Value | None, position: int) -> Value | None:
        order = analogue.orders.get(position)
        if value is None or order is None:
            return value
        reordered = Value(value.name, value.graph)
        reordered.dtype = value.dtype
        if value.shape is not None and len(value.shape) == len(order):
            reordered.shape = tuple(value.shape[axis] for axis in order)
        return reordered

    stand_in = copy(node)
    stand_in.op, stand_in.outputs = analogue.op, [seen(node.output, RESULT)]
    stand_in.inputs = [seen(node.input(position), position) for position in analogue.operands]
    return stand_in


def _translated(lane: Lane, node: Node, analogue: Analogue) -> Lane:
    def own(position: int, axis: int) -> int:
        return analogue.orders[position][axis] if position in analogue.orders else axis

    positions = analogue.operands
    operands = {positions[i]: own(positions[i], axis) for i, axis in lane.operands.items()}
    results = {0: own(RESULT, lane.results[0])} if lane.results else {}
    for position in analogue.aligned if results else ():
        if (axis := results[0] + rank_of(node.input(position)) - rank_of(node.output)) >= 0:
            operands[position] = axis
    return Lane(operands, results, lane.flow)

"""Follow a tensor through the ops that pass its elements on, forwards or backwards."""

from collections.abc import Callable, Collection, Hashable
from typing import NamedTuple, TypeVar

from onnx import TensorProto

from onnxopt.ir import Array, Node, Value
from onnxopt.ir.constants import constant_of
from onnxopt.jagged.schemas import is_jagged, permuting_op
from onnxopt.ops import groups

State = TypeVar("State", bound=Hashable)

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
# These pass on only some elements of their first operand.
SELECTING = groups.ops(
    "Compress Gather GatherElements GatherND SequenceAt Slice Split SplitToSequence"
)
PASS_THROUGH = groups.MOVING | SELECTING | {"Cast", "CastLike", "Pad"}
# These bring any number into a range.
GUARDS = groups.ops("Clip Max Min Mod")
_COPYING = groups.ops("Cast DequantizeLinear Identity")
_MOST_STEPS = 4096


class Use(NamedTuple):
    """A use is one operand of a node that `follow` has reached."""

    node: Node
    position: int
    outer: str  # the last tensor of the main graph on the way to the node
    calls: tuple[Node, ...]  # the function calls that the node is inside

    @property
    def passes_through(self) -> bool:
        op, is_first = self.node.op, self.position == 0
        return op == "Concat" or (op in PASS_THROUGH if is_first else op == "Where")

    def operand(self, position: int) -> Value | None:
        """Return the tensor that an operand is a copy of, which may lie outside the function."""
        value, calls = self.node.input(position), list(self.calls)
        while value is not None:
            value = source_of(value, _COPYING)
            if not (calls and value.graph.owner is None and value in value.graph.inputs):
                break
            value = calls.pop().input(value.graph.inputs.index(value))
        return value


def follow(start: Value, state: State, visit: Callable[[Use, State], State | None]) -> None:
    """Visit each node that reads the contents of `start`, in subgraphs and functions too.

    `visit` returns the state with which to go on to the node's results, or None to stop there.
    """
    pending = [(start, start.name, tuple[Node, ...](), state)]
    seen = set(pending)
    for value, outer, calls, before in pending:
        for node, position in value.uses:
            graph, after, inside = node.graph, before, calls
            if node is graph.sink:
                caller = graph.owner or (calls[-1] if calls else None)
                results = caller.outputs[position : position + 1] if caller else []
                inside = calls if graph.owner else calls[:-1]
            elif (callee := graph.model.callee(node)) and not is_jagged(node):
                results, inside = [*callee.inputs[position : position + 1]], (*calls, node)
            elif (
                node.op in ("Shape", "Size")
                or (node.op, position) == ("CastLike", 1)
                or (visited := visit(Use(node, position, outer, calls), before)) is None
            ):
                continue
            else:
                # A permuting op has one result for each operand after its indices.
                permutes = permuting_op(node) and position
                results = node.outputs[position - 1 : position] if permutes else node.outputs
                after = visited
            for result in (result for result in results if result is not None):
                step = result, result.name if result.graph is start.graph else outer, inside, after
                if step not in seen and len(seen) < _MOST_STEPS:
                    seen.add(step)
                    pending.append(step)


def source_of(value: Value, through: Collection[str]) -> Value:
    """Return the tensor that reaches `value` as the first operand of a chain of these ops."""
    while (node := value.producer) is not None and node.op in through and node.inputs:
        value = node.operand(0)
    return value


def constant_array(value: Value | None, most_elements: int = 1 << 24) -> Array | None:
    """Return the contents of a constant of real numbers, unless it is too large."""
    tensor = None if value is None else constant_of(value)
    if tensor is None or not tensor.is_real or tensor.size > most_elements:
        return None
    return tensor.numpy()

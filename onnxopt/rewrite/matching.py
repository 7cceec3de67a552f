"""Answer the questions that rules ask about the graph, and never with a frozen node."""

from typing import Any

from onnx import TensorProto

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Tensor, Value

FLOAT, FLOAT16, DOUBLE = TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE
FLOATS = (FLOAT, FLOAT16, DOUBLE)


def source(value: Value, *ops: str) -> Node | None:
    """Return the node that makes `value`, if its op is one of `ops`."""
    node = value.producer
    return node if node is not None and node.op in ops and not node.frozen else None


def sole_user(value: Value, *ops: str) -> Node | None:
    """Return the only node that reads `value`, if it is one of `ops` and in the same graph."""
    if not 0 < len(value.uses) <= 3:
        return None
    node, *others = value.users()
    fits = not others and node.op in ops and not node.frozen and node.graph is value.graph
    return node if fits else None


def single_use_producer(value: Value, *ops: str) -> Node | None:
    """Return the `source` of a value that only one node reads, so that both can go together."""
    node = value.producer
    if node is None or node.op not in ops or node.frozen or not value.uses:
        return None
    return node if sole_user(value, next(iter(value.uses))[0].op) else None


def either_order(node: Node) -> list[tuple[Value, Value]]:
    """Return the two operands of a commutative node, both ways round."""
    first, second = node.inputs[:2]
    assert first is not None and second is not None
    return [(first, second), (second, first)]


def other_operand(node: Node, value: Value) -> Value:
    return node.operand(node.inputs[0] is value)


def scalar(value: Value | None) -> Any:
    """Return the real number in a constant of one element, whatever its rank, or None."""
    if value is None or value.const is None or value.const.size != 1:
        return None
    return value.const.numpy().item() if value.const.is_real else None


def integer(value: Value | None) -> int | None:
    """Return the integer in a constant of one element, such as an index or a size, or None."""
    number = scalar(value)
    return number if type(number) is int else None


def uniform(value: Value) -> Any:
    """Return the number that fills a whole tensor, or None."""
    tensor = value.const
    if tensor is None and (node := source(value, "Expand", "ConstantOfShape")) is not None:
        if node.op == "Expand":
            tensor = node.operand(0).const
        elif (fill := node.get("value")) is None:
            return 0.0
        else:
            tensor = Tensor.from_proto(fill, node.graph.model.vault)
    if tensor is None or not 0 < (size := tensor.payload.size) <= MIB:
        return None
    read, item = tensor.payload.read, size // tensor.size
    first = bytes(read(0, item))  # two elements mostly settle it, however many readers ask
    if first != read(size - item, item) or not tensor.is_real:
        return None
    return tensor.numpy().flat[0].item() if bytes(read(0, size)) == first * tensor.size else None


def same_shape(a: Value, b: Value) -> bool:
    return a.shape is not None and a.shape == b.shape


def rank(value: Value) -> int | None:
    return None if value.shape is None else len(value.shape)


def axis_of(node: Node, value: Value, default: int = 0) -> int | None:
    """Return the node's `axis`, counted from the front of `value`."""
    axis: int = node.get("axis", default)
    if value.shape is None:
        return axis if axis >= 0 else None
    return axis % len(value.shape) if -len(value.shape) <= axis < len(value.shape) else None


def permutation(node: Node) -> list[int] | None:
    """Return a Transpose's `perm`. Without one it reverses the axes, if their number is known."""
    count = rank(node.operand(0))
    perm: list[int] | None = node.get("perm", None if count is None else [*range(count)][::-1])
    valid = perm is not None and sorted(perm) == list(range(len(perm) if count is None else count))
    return perm if valid else None

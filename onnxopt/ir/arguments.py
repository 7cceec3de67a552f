"""Read an op's argument, whether the opset makes it an attribute or an operand."""

from typing import Any

from onnxopt.ir.node import Node, Value
from onnxopt.ir.tensor import LARGE

# op: (the first opset with operands, their names from the second operand on)
_BECAME_OPERANDS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Expand": (8, ("shape",)),
    "Pad": (11, ("pads", "value", "axes")),
    "ReduceSum": (13, ("axes",)),
    "Reshape": (5, ("shape",)),
    "Slice": (10, ("starts", "ends", "axes", "steps")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Tile": (6, ("repeats",)),
    "TopK": (10, ("k",)),
    "Unsqueeze": (13, ("axes",)),
}


def _became_operands(op: str) -> tuple[int, tuple[str, ...]]:
    is_reduction = op.startswith("Reduce") and "::" not in op
    return _BECAME_OPERANDS.get(op, (18, ("axes",)) if is_reduction else (0, ()))


def has_arguments(op: str) -> bool:
    return bool(_became_operands(op)[1])


def operand_names(op: str, opset: int) -> tuple[str, ...]:
    """Return the names of the arguments that are operands at this opset, from the second on."""
    since, names = _became_operands(op)
    return names if opset >= since else ()


def operand_for(node: Node, name: str) -> Value | None:
    names = operand_names(node.op, node.graph.opset)
    return node.input(names.index(name) + 1) if name in names else None


def argument(node: Node, name: str, default: Any = ()) -> Any:
    """Return an argument as a list or a number, or None if it is only known at run time.

    An argument that the node leaves out gives `default`.
    """
    value = operand_for(node, name)
    if value is None:
        return node.get(name, default)
    if value.const is None or value.const.nbytes >= 8 * LARGE or not value.const.is_real:
        return None
    array = value.const.numpy()
    if name not in ("min", "max", "value") and array.dtype.kind not in "iu":
        return None  # not valid, which is onnxruntime's to report
    if name in ("min", "max", "value", "k"):
        return array.item() if array.size == 1 else None
    return array.reshape(-1).tolist()


def from_front(axis: int, rank: int) -> int:
    """Return an axis as counted from the front. Raises IndexError if there is no such axis."""
    return range(rank)[axis]

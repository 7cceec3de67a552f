"""The signatures of our ops. They are permanent, and customops/src/library.cc has the same."""

from collections.abc import Sequence
from dataclasses import dataclass

from onnxopt.errors import InputError
from onnxopt.ir import Node, Value, traits

DOMAIN, VERSION = "ai.onnxopt", 1
# Each op has an output for each of these inputs, which follow its indices.
MOVED = ("lengths", "values", "weights")


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[str, ...]
    axis: int  # of `lengths`, along which the indices choose

    def options(self, inputs: Sequence[object], outputs: Sequence[object], node: str) -> list[str]:
        """The optional inputs that a node has; an absent input or output is falsy.

        Raises InputError unless the node fits the signature.
        """
        given = [name for name, value in zip(self.inputs, inputs, strict=False) if value]
        if len(inputs) > len(self.inputs) or given[:3] != list(self.inputs[:3]):
            wanted = f"{', '.join(self.inputs[:3])} and optionally {', '.join(self.inputs[3:])}"
            raise InputError(f"{node} must have the inputs {wanted}")
        if "total_samples" in given and "batch_sizes" not in given:
            raise InputError(f"{node} has total_samples, which needs batch_sizes")
        moved = [name for name in MOVED if name in given]
        if (
            len(outputs) < len(moved)
            or not all(outputs[: len(moved)])
            or any(outputs[len(moved) :])
        ):
            raise InputError(f"{node} must have one output each for {', '.join(moved)}")
        return given[3:]


PERMUTE = Op("JaggedPermute", ("permute", *MOVED, "batch_sizes", "total", "total_samples"), 0)
INDEX_SELECT = Op("KeyedJaggedIndexSelect", ("indices", *MOVED, "total"), 1)
OPS = {op.name: op for op in (PERMUTE, INDEX_SELECT)}


def is_ours(domain: str, name: str) -> bool:
    return domain == DOMAIN and name in OPS


def op_of(node: Node) -> Op | None:
    return OPS[node.proto.op_type] if traits.is_jagged(node) else None


def operand(node: Node, name: str) -> Value | None:
    """Of one of our nodes; None also where its op has no such input."""
    inputs = OPS[node.proto.op_type].inputs
    return node.input(inputs.index(name)) if name in inputs else None

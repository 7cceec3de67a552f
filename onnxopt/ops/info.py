"""Define the record of what is known about an op."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnx import FunctionProto

from onnxopt.ir import Node
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Deduction, Fact

# A shape rule returns a fact for each result that it knows, or None to leave the node to ONNX's
# own inference. It may raise IndexError or ValueError on a node that makes no sense.
ShapeRule = Callable[[Node, Deduction], Fact | list[Fact] | None]
Definition = Callable[[Node], FunctionProto | None]
Cost = Callable[[Node], Dim | None]


@dataclass(frozen=True)
class OpInfo:
    """A topic module describes `ops` by holding such a record under any name.

    A field that is None says nothing. `table.op_info` fills it in from the other records of the
    op, or else from what holds for its whole domain.
    """

    ops: Collection[str] = ()
    pure: bool | Callable[[Node], bool] | None = None  # equal operands give equal results
    removable: bool | None = None  # the node may go if nothing reads its results
    commutative: bool | None = None  # two operands may swap places, and no bit changes
    infer: ShapeRule | None = None
    expand: Definition | None = None  # writes the node in simpler ops
    cost: Cost | None = None  # counts its multiply-adds, or gives None if a shape is not known


def infers(*ops: str) -> Callable[[ShapeRule], OpInfo]:
    """Make a function the shape rule of these ops."""
    return lambda rule: OpInfo(ops, infer=rule)

"""Define the record of what is known about an op."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from onnx import FunctionProto

from onnxopt.ir import Node
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Deduction, Fact

# A shape rule returns a fact for each result that it knows, or None to leave the node to ONNX's
# own inference. It may raise IndexError or ValueError on a node that makes no sense.
ShapeRule = Callable[[Node, Deduction], Fact | list[Fact] | None]
Avoids = Callable[[str], bool]  # says whether the target lacks an op
Definition = Callable[[Node, Avoids], FunctionProto | None]
Cost = Callable[[Node], Dim | None]


class Flow(Enum):
    """This says how the results depend on the operands along one axis."""

    ROWS = auto()  # index i of the results reads only index i of the operands
    BROADCAST = auto()  # the same, but an operand may have one index for all
    CROPPED = auto()  # row by row, but an operand may have more rows than the results
    SCALED = auto()  # row by row, but rounded to a range that is measured over all rows
    APPENDED = auto()  # the operand's indices are the last ones of the result
    MIXED = auto()  # the axis keeps its meaning, but any index may read any other


class Lane(NamedTuple):
    """A lane is one axis on its way through a node, as the axis of each tensor by position.

    An operand that it leaves out is read whole, and a result that it leaves out lacks the axis.
    """

    operands: dict[int, int]
    results: dict[int, int]
    flow: Flow = Flow.ROWS


AxisMap = Callable[[Node], Iterable[Lane]]


@dataclass(frozen=True)
class OpInfo:
    """A topic module describes `ops` by holding such a record under any name.

    A field that is None says nothing. `table.op_info` fills it in from the other records of the
    op, or else from what holds for its whole domain.
    """

    ops: Collection[str] = ()
    applies: Callable[[Node], bool] | None = None  # a node that fails this counts as unknown
    pure: bool | Callable[[Node], bool] | None = None  # equal operands give equal results
    removable: bool | None = None  # the node may go if nothing reads its results
    commutative: bool | None = None  # two operands may swap places, and no bit changes
    infer: ShapeRule | None = None
    axes: AxisMap | None = None
    expand: Definition | None = None  # writes the node in simpler ops
    cost: Cost | None = None  # counts its multiply-adds, or gives None if a shape is not known


def infers(*ops: str) -> Callable[[ShapeRule], OpInfo]:
    """Make a function the shape rule of these ops."""
    return lambda rule: OpInfo(ops, infer=rule)

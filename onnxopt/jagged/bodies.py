"""Express the jagged ops as local functions of standard ops, for a runtime without our library.

A body cannot ask whether an optional input is there, or branch on an attribute. So each variant
of an op has its own overload.
"""

from collections.abc import Sequence

from onnx import FunctionProto, helper

from onnxopt.jagged.permuting import PermutingBody
from onnxopt.jagged.pooling import PoolingBody
from onnxopt.jagged.schemas import DOMAIN, Op, Permuting

FIRST_OPSET = 11  # of CumSum and Range
IR_VERSION = 10  # the first with overloads


def overload(variant: Sequence[str]) -> str:
    return ",".join(variant)


def function(op: Op, variant: Sequence[str], opset: int, dtype: int | None = None) -> FunctionProto:
    """Return the function for one variant of an op. `PoolingBody` explains `dtype`."""
    body = (
        PermutingBody(op, variant, opset)
        if isinstance(op, Permuting)
        else PoolingBody(variant, opset, dtype)
    )
    outputs = body.write()
    # No more than it reads, so that it cannot take a call that was meant for another overload.
    last = max((i for i, name in enumerate(op.inputs) if name in variant), default=2)
    return FunctionProto(
        domain=DOMAIN,
        name=op.name,
        overload=overload(variant) or None,
        input=op.inputs[: last + 1],
        attribute=op.attributes,
        output=outputs,
        node=body.nodes,
        opset_import=[helper.make_opsetid("", opset)],
    )

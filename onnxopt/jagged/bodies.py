"""Express the jagged ops as local functions of standard ops, for a runtime without our library.

A body cannot ask whether an optional input is there, or branch on an attribute. So each variant
of an op has its own overload.
"""

from collections.abc import Sequence
from hashlib import sha256

from onnx import FunctionProto, helper

from onnxopt.jagged.batching import BatchedBody
from onnxopt.jagged.permuting import PermutingBody
from onnxopt.jagged.pooling import PoolingBody
from onnxopt.jagged.schemas import BATCHED_BAG, DOMAIN, Op, Permuting

FIRST_OPSET = 11  # of CumSum and Range
IR_VERSION = 10  # the first with overloads


def overload(variant: Sequence[str]) -> str:
    """Return the name of a variant. One with a layout is too long to be spelled out."""
    name = ",".join(variant)
    return sha256(name.encode()).hexdigest()[:16] if "[" in name else name


def function(op: Op, variant: Sequence[str], opset: int, dtype: int | None = None) -> FunctionProto:
    """Return the function for one variant of an op. `PoolingBody` explains `dtype`."""
    body: PermutingBody | PoolingBody
    if isinstance(op, Permuting):
        body = PermutingBody(op, variant, opset)
    else:
        body = (
            BatchedBody(variant, opset) if op is BATCHED_BAG else PoolingBody(variant, opset, dtype)
        )
    outputs = body.write()
    return FunctionProto(
        domain=DOMAIN,
        name=op.name,
        overload=overload(variant) or None,
        input=op.parameters(variant),
        attribute=op.attributes,
        output=outputs,
        node=body.nodes,
        opset_import=[helper.make_opsetid("", opset)],
    )

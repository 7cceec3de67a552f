"""Make the inputs that are generated for one model suit a second model too."""

from onnx import ValueInfoProto

from onnxopt.ops.standard import declared_dims
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import fix_dims
from onnxopt.verification.inputs.tables import rows_that_differ


def suit_both(a: Signature, b: Signature) -> list[str]:
    """Give `a` the sizes that only `b` fixes, and the rows in which their tables differ.

    Return the names of the inputs whose sizes have changed.
    """
    a.hints.rows = rows_that_differ(a.hints.roles, b.hints.roles)
    theirs, sizes = {info.name: info for info in b.inputs}, dict[tuple[str, int], int]()
    for info in a.inputs:
        other = theirs.get(info.name, ValueInfoProto()).type
        if not info.type.tensor_type.HasField("shape") and other.tensor_type.HasField("shape"):
            info.type.CopyFrom(other)
        pairs = enumerate(zip(declared_dims(info.type), declared_dims(other), strict=False))
        sizes |= {
            (info.name, i): y.dim_value for i, (x, y) in pairs if x.dim_value <= 0 < y.dim_value
        }
    fix_dims(a.inputs, sizes.items())
    return list(dict.fromkeys(name for name, _ in sizes))

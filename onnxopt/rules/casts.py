"""Remove casts that change nothing, and skip those that lose nothing."""

import numpy as np

from onnxopt.ir import Node, Value
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import source
from onnxopt.rewrite.rules import rule


@rule("CastLike", exact=True)
def resolve_cast_like(node: Node, graph: Builder) -> Value | None:
    """CastLike(x, y) = Cast(x) where the dtype of y is known"""
    dtype = node.operand(1).dtype
    return graph.Cast(node.operand(0), like=node, to=dtype) if dtype else None


@rule("Cast", exact=True)
def remove_same_cast(node: Node, graph: Builder) -> Value | None:
    """Cast(x) = x where x has that dtype already"""
    x = node.operand(0)
    return x if x.dtype and x.dtype == node.get("to") else None


@rule("Cast", exact=True)
def merge_casts(node: Node, graph: Builder) -> Value | None:
    """Cast(Cast(x)) = Cast(x) where the inner one loses nothing"""
    inner = source(node.operand(0), "Cast")
    if inner is None:
        return None
    dtypes = inner.operand(0).dtype, inner.get("to"), node.get("to")
    if not all(bits(dtype) and numpy_dtype(dtype).kind in "biuf" for dtype in dtypes):
        return None
    first, middle, last = map(numpy_dtype, dtypes)
    if any(dtype.isbuiltin != 1 for dtype in (first, middle, last)) or not _holds(middle, first):
        return None
    # Out of range, an integer wraps around but a float is undefined. And runtimes get to float16
    # by way of float32 from some dtypes and not from others, which may round twice.
    risky = (middle.kind == "f" and last.kind in "iu") or last == np.float16
    if risky and not _holds(last, first) and first.kind != "f":
        return None
    return graph.Cast(inner.operand(0), like=node)


def _holds(wide: np.dtype[np.generic], narrow: np.dtype[np.generic]) -> bool:
    """Return whether `wide` has every value of `narrow`. numpy's own test lets int64 round."""
    return np.can_cast(narrow, wide) and (
        narrow == wide or wide.itemsize > narrow.itemsize or narrow.kind == "b"
    )

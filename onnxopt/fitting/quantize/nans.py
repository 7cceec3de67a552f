"""Tell whether a row of a product's first factor may have a NaN among its numbers.

onnxruntime's 4-bit kernel rounds such a lone NaN to a number, but passes on a row of NaNs. It
takes time to spread a NaN over its row, which is needless behind a node that mixes the row itself.
"""

from onnxopt.ir import Node, Value
from onnxopt.ops import groups
from onnxopt.ops.axes import mixed_axes
from onnxopt.ops.indexing import reduced_axes
from onnxopt.rewrite.matching import either_order, scalar, source

# These make no NaN of finite numbers.
_HARMLESS = groups.ops("Add Cast Erf Gelu HardSwish LeakyRelu Mul Relu Sigmoid Sub Swish Tanh")
_LONGEST_SEARCH, _LONGEST_ROOT = 32, 6  # in tensors


def may_meet_lone_nan(product: Node) -> bool:
    """Follow the first factor back, and return False if every path ends where rows are mixed."""
    found = [product.operand(0)]
    for value in found:
        if value.const is not None:  # with a NaN, it would spoil every run and fail the check
            continue
        if (node := value.producer) is None or node.frozen or len(found) > _LONGEST_SEARCH:
            return True
        if _mixes_rows(node):
            continue
        if not _keeps_rows(node):
            return True
        operands = node.operands()[: 1 if node.op in groups.RESHAPING else None]
        found += [x for x in dict.fromkeys(operands) if x not in found]
    return bool(product.get("transA", 0))


def _keeps_rows(node: Node) -> bool:
    """Return whether the node passes on each row with NaNs in only the places that had them."""
    if node.op == "Div":
        return bool(scalar(node.input(1)))
    if node.op == "Pow":
        return scalar(node.input(1)) in (2, 3)
    if node.op in groups.RESHAPING:
        before, after = node.operand(0).shape, node.output.shape
        return bool(before and after and before[-1] == after[-1])
    return node.op in _HARMLESS


def _mixes_rows(node: Node) -> bool:
    """Return whether a NaN in the node's operands fills a whole row of its result."""
    if node.op in ("Gemm", "MatMul"):
        _, weight, *bias = node.operands()
        return len(weight.shape or ()) == 2 and all(x.const for x in (weight, *bias))
    if node.op in ("LayerNormalization", "RMSNormalization", "Softmax"):
        shape = node.operand(0).shape
        return shape is not None and len(shape) - 1 in mixed_axes(node)
    return node.op in ("Div", "Mul") and any(_is_norm_of(*pair) for pair in either_order(node))


def _is_norm_of(x: Value, factor: Value) -> bool:
    """Return whether the factor is made of the mean square of each row of `x`."""
    for _ in range(_LONGEST_ROOT):
        if node := source(factor, "Add", "Div", "Reciprocal", "Sqrt"):
            factor = next((value for value in node.operands() if not value.const), factor)
    if (mean := source(factor, "ReduceMean")) is None or not mean.get("keepdims", 1):
        return False
    square = source(mean.operand(0), "Mul", "Pow")
    is_of_rows = x.shape is not None and len(x.shape) - 1 in (reduced_axes(mean) or ())
    return is_of_rows and square is not None and x in square.operands()

"""Count the multiply-adds of the ops that are products, from the inferred shapes.

The count is that of the textbook formula. A bias adds nothing to it, and a product with the zeros
of a convolution's padding, or one that an attention masks, counts like any other.
"""

from collections import defaultdict
from collections.abc import Callable

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.jagged.schemas import BATCHED_BAG_OP, EMBEDDING_BAG_OP, PERMUTING_OPS, layout_of
from onnxopt.ops.equations import equation_of
from onnxopt.ops.groups import ops
from onnxopt.ops.info import Cost, OpInfo
from onnxopt.ops.jagged import feature_widths


def no_product(_: Node) -> Dim:
    return 0


FREE = OpInfo(PERMUTING_OPS, cost=no_product)
# These have products, for which no formula is written here.
UNCOUNTED = OpInfo(
    ops("""
    CausalConvWithState FlexAttention GroupedMatMul LinearAttention ai.onnx.ml::LinearClassifier
    ai.onnx.ml::LinearRegressor ai.onnx.ml::SVMClassifier ai.onnx.ml::SVMRegressor"""),
    cost=lambda _: None,
)


def _counts(*names: str) -> Callable[[Cost], OpInfo]:
    return lambda cost: OpInfo(names, cost=cost)


def _shape(value: Value | None) -> Shape | None:
    return None if value is None else value.shape


def second_factor(node: Node) -> Value | None:
    """Return a product's second factor, which in a QLinear op follows the first one's scale."""
    return node.input(3 if node.op.startswith("QLinear") else 1)


def _weight(node: Node) -> Shape | None:
    return _shape(second_factor(node))


@_counts("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(node: Node) -> Dim | None:
    a, b, result = node.operand(0).shape, _weight(node), node.output.shape
    if not a or not b or result is None:
        return None
    return dims.product(result) * (a[-1] if isinstance(a[-1], int) else b[-2:][0])


@_counts("Gemm")
def gemm(node: Node) -> Dim | None:
    b, result = _weight(node), node.output.shape
    if b is None or len(b) != 2 or result is None:
        return None
    return dims.product(result) * b[bool(node.get("transB", 0))]


@_counts("Conv", "ConvInteger", "DeformConv", "QLinearConv")
def conv(node: Node) -> Dim | None:
    """Each element of the result reads one filter."""
    weight, result = _weight(node), node.output.shape
    return None if weight is None or result is None else dims.product(result + weight[1:])


@_counts("ConvTranspose")
def conv_transpose(node: Node) -> Dim | None:
    """Each element of the input is spread over one filter."""
    x, weight = node.operand(0).shape, _weight(node)
    return None if x is None or weight is None else dims.product(x + weight[1:])


@_counts("Einsum")
def einsum(node: Node) -> Dim | None:
    """Multiply from left to right, and sum over each label as soon as nothing else needs it."""
    if (equation := equation_of(node)) is None:
        return None
    total: Dim = 0
    sizes: dict[str, Dim] = {}  # of the labels in the product so far
    for position, (term, operand) in enumerate(zip(equation.terms, node.operands(), strict=True)):
        later = set(equation.result).union(*equation.terms[position + 1 :])
        for label, size in zip(term, operand.shape or (), strict=True):
            if label in sizes or label in later:
                sizes[label] = dims.broadcast(sizes.get(label, 1), size)
        if position:
            total = total + dims.product(sizes.values())
        sizes = {label: size for label, size in sizes.items() if label in later}
    return total


@_counts("Attention")
def attention(node: Node) -> Dim | None:
    """Each element of the queries, and each of the result, meets every position of the keys."""
    q, k, result = node.operand(0).shape, _shape(node.input(1)), node.output.shape
    past = (0, 0) if node.input(4) is None else _shape(node.input(4))
    if q is None or k is None or past is None or result is None or min(len(k), len(past)) < 2:
        return None
    return (dims.product(q) + dims.product(result)) * (k[-2] + past[-2])


@_counts("GRU", "LSTM", "RNN")
def recurrent(node: Node) -> Dim | None:
    """Each step of each sequence reads both weights once."""
    x, w, r = (_shape(node.input(position)) for position in range(3))
    if x is None or w is None or r is None:
        return None
    return dims.product(x[:2]) * (dims.product(w) + dims.product(r))


@_counts(EMBEDDING_BAG_OP)
def bag(node: Node) -> Dim | None:
    """Each index adds one row of the table to its bag."""
    table, indices = node.operand(0).shape, node.operand(1).shape
    return None if table is None or indices is None else dims.product(indices + table[1:])


@_counts(BATCHED_BAG_OP)
def batched_bag(node: Node) -> Dim | None:
    """Each index adds a row for each feature of its key. Which key that is depends on the data."""
    indices, widths = node.operand(0).shape, feature_widths(node)
    if indices is None or widths is None:
        return None
    layout, by_key = layout_of(node), defaultdict[int, Dim](int)
    for key, width in zip(layout.keys, widths, strict=True):
        by_key[key] += width
    width, *others = {*by_key.values(), *[0] * (len(by_key) < layout.key_count)}
    if others:
        lows, highs = zip(*map(dims.bounds, (width, *others)), strict=True)
        width = dims.symbol(low=min(lows), high=max(highs))
    return dims.product(indices) * width

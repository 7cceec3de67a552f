"""Describe onnxruntime's QLinear ops, each of which is a standard op on quantized numbers."""

from onnx import TensorProto

from onnxopt.ir import Node
from onnxopt.ops import axes, elementwise, indexing, layers
from onnxopt.ops.costs import FREE
from onnxopt.ops.microsoft.analogues import RESULT, Analogue, like, rank_of

_ELEMENTWISE = elementwise.broadcasting, axes.elementwise, FREE


@like("QLinearAdd QLinearMul", *_ELEMENTWISE)
def binary(_: Node) -> Analogue:
    return Analogue("Add", (0, 3))


@like("QLinearWhere", *_ELEMENTWISE)
def where(node: Node) -> Analogue:
    return Analogue("Where", (0, 1, 4), node.operand(1).dtype)


@like("QLinearLeakyRelu QLinearSigmoid", elementwise.same_as_first, axes.elementwise, FREE)
def unary(_: Node) -> Analogue:
    return Analogue("Sigmoid")


@like("QLinearConcat", indexing.concat, axes.concat, FREE)
def concat(node: Node) -> Analogue:
    return Analogue("Concat", range(2, len(node.inputs), 3))


def _pool(node: Node, op: str) -> Analogue:
    rank = rank_of(node.operand(0))
    order = [0, rank - 1, *range(1, rank - 1)] if rank else []
    return Analogue(op, orders={0: order, RESULT: order} if node.get("channels_last") else {})


@like("QLinearAveragePool", layers.pool, axes.pool, FREE)
def pool(node: Node) -> Analogue:
    return _pool(node, "AveragePool")


@like("QLinearGlobalAveragePool", layers.global_pool, axes.pool, FREE)
def global_pool(node: Node) -> Analogue:
    return _pool(node, "GlobalAveragePool")


@like("QuantizeLinear", elementwise.same_as_first, axes.quantize, FREE)
def quantize(node: Node) -> Analogue:
    zero_point = node.input(2)
    return Analogue(
        "QuantizeLinear", range(3), zero_point.dtype if zero_point else TensorProto.UINT8
    )


@like("DequantizeLinear", elementwise.same_as_first, axes.quantize, FREE)
def dequantize(node: Node) -> Analogue:
    return Analogue("DequantizeLinear", range(3), node.operand(1).dtype)

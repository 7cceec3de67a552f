"""Describe onnxruntime's products and convolutions, and its lookup in a quantized table."""

from collections.abc import Iterator

from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Dim
from onnxopt.ops import axes, costs, layers
from onnxopt.ops.facts import Deduction, Fact
from onnxopt.ops.info import Lane, OpInfo
from onnxopt.ops.microsoft.analogues import Analogue, like, rank_of, straight
from onnxopt.ops.microsoft.signatures import describes, named

_MATMUL = layers.matmul, axes.matmul, costs.matmul
_GEMM = layers.gemm, axes.gemm, costs.gemm
_PACKED = "MatMulBnb4", "MatMulNBits"


@describes("infer", *_PACKED)
def packed_product(node: Node, _: Deduction) -> Fact:
    a = node.operand(0)
    return Fact(a.dtype, (*a.shape[:-1], node.get("N")) if a.shape else None)


@describes("axes", *_PACKED)
def packed_product_axes(node: Node) -> Iterator[Lane]:
    """The columns have no lane, since attributes fix the layout of the weight."""
    return straight(range(rank_of(node.output) - 1))


@describes("cost", *_PACKED)
def packed_product_cost(node: Node) -> Dim | None:
    result = node.output.shape
    return None if result is None else dims.product(result) * node.get("K")


def _order(value: Value, swaps: int, batch_first: int) -> list[int]:
    """Return the axes of a FusedMatMul's operand in the order in which it multiplies them."""
    order = list(range(rank_of(value)))
    if len(order) > 1 and batch_first:
        order = [*order[1:-1], 0, order[-1]]
    return order[:-2] + order[-2:][::-1] if swaps else order


@like("FusedMatMul", *_MATMUL)
def fused_matmul(node: Node) -> Analogue:
    orders = {
        position: _order(node.operand(position), node.get(f"trans{x}"), node.get(f"transBatch{x}"))
        for position, x in enumerate("AB")
    }
    return Analogue("MatMul", (0, 1), orders=orders)


@like("DynamicQuantizeMatMul", *_MATMUL)
def dynamic_matmul(_: Node) -> Analogue:
    return Analogue("MatMul", (0, 1), TensorProto.FLOAT, aligned=(2, 3, 4), measures=True)


@like("MatMulIntegerToFloat", *_MATMUL)
def integer_matmul(node: Node) -> Analogue:
    return Analogue("MatMul", (0, 1), node.operand(2).dtype, aligned=(3, 5, 6))


@like("FusedGemm", *_GEMM)
def fused_gemm(_: Node) -> Analogue:
    return Analogue("Gemm", (0, 1, 2))


@like("QGemm", *_GEMM)
def quantized_gemm(node: Node) -> Analogue:
    zero_point = node.input(8)
    dtype = zero_point.dtype if zero_point else 0 if node.input(7) else TensorProto.FLOAT
    return Analogue("Gemm", (0, 3, 6), dtype, aligned=(4, 5))


@like("FusedConv", layers.conv, axes.conv, costs.conv)
def fused_conv(_: Node) -> Analogue:
    return Analogue("Conv", (0, 1, 2), aligned=(3,))


@describes("infer", "DynamicQuantizeLSTM")
def quantized_lstm(node: Node, _: Deduction) -> list[Fact]:
    x, hidden = node.operand(0), node.get("hidden_size")
    steps, batch, _width = x.shape or (None,) * 3
    state = 2 if node.get("direction") == "bidirectional" else 1, batch, hidden
    return [Fact(x.dtype, (steps, *state)), Fact(x.dtype, state), Fact(x.dtype, state)]


QUANTIZED_LSTM = OpInfo(named("DynamicQuantizeLSTM"), cost=costs.recurrent.cost)


@describes("infer", "GatherBlockQuantized")
def quantized_gather(node: Node, _: Deduction) -> Fact:
    table, indices, dtype = node.operand(0), node.operand(1), node.operand(2).dtype
    if not table.shape or not table.dtype or indices.shape is None or node.get("bits", 4) < 1:
        return Fact(dtype)
    per_byte = 8 // node.get("bits", 4) if table.dtype == TensorProto.UINT8 else 1
    shape = (*table.shape[:-1], table.shape[-1] * per_byte)
    axis = from_front(node.get("gather_axis", 0), len(shape))
    return Fact(dtype, shape[:axis] + indices.shape + shape[axis + 1 :])


@describes("axes", "GatherBlockQuantized")
def quantized_gather_axes(node: Node) -> Iterator[Lane]:
    picked = from_front(node.get("gather_axis", 0), rank_of(node.operand(0)))
    return (Lane({1: axis}, {0: picked + axis}) for axis in range(rank_of(node.operand(1))))

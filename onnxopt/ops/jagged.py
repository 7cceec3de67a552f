"""Describe the ops of `ai.onnxopt`."""

import numpy as np
from onnx import FunctionProto, TensorProto

from onnxopt.ir import Array, Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import (
    BATCHED_BAG_OP,
    EMBEDDING_BAG_OP,
    FIRST_TABLE,
    JAGGED_OPS,
    OPS,
    PERMUTING_OPS,
    ROW_HEADER,
    layout_of,
    operand,
    permuting_op,
    variant_of,
)
from onnxopt.ops.facts import Deduction, Fact, single_item
from onnxopt.ops.info import OpInfo, infers


def _body(node: Node, _avoids: object) -> FunctionProto | None:
    if node.graph.opset < bodies.FIRST_OPSET:
        return None
    return bodies.function(OPS[node.proto.op_type], variant_of(node), node.graph.opset)


JAGGED = OpInfo(JAGGED_OPS, pure=True, removable=True, expand=_body)


@infers(*PERMUTING_OPS)
def _permuted(node: Node, _: Deduction) -> list[Fact]:
    if (op := permuting_op(node)) is None:
        return []
    indices, lengths = node.operand(0), node.operand(1)
    whole = takes_each_once(node)

    def resized(value: Value, axis: int, size: Dim | None) -> Fact:
        if value.shape is None:
            return Fact(value.dtype)
        kept = value.shape[axis] if whole else size
        return Fact(value.dtype, (*value.shape[:axis], kept, *value.shape[axis + 1 :]))

    if operand(node, "batch_sizes") is None:
        count = indices.shape[0] if indices.shape else None
    else:
        count = single_item(operand(node, "total_samples"))
    if (rows := single_item(operand(node, "total"))) is None:
        rows = dims.symbol()  # one for values and weights alike
    moved = (resized(value, 0, rows) for value in node.inputs[2:4] if value is not None)
    return [resized(lengths, op.axis, count), *moved]


@infers(EMBEDDING_BAG_OP)
def _pooled(node: Node, deduction: Deduction) -> list[Fact]:
    table, offsets = node.operand(0), node.operand(2)
    if offsets.shape:
        deduction.require(offsets.shape[0], 1)
    bags = offsets.shape[0] - 1 if offsets.shape else None
    return [Fact(table.dtype, (bags, table.shape[1] if table.shape else None))]


@infers(BATCHED_BAG_OP)
def _pooled_side_by_side(node: Node, deduction: Deduction) -> list[Fact]:
    offsets, widths = node.operand(1), feature_widths(node)
    if offsets.shape:
        deduction.require(offsets.shape[0], 1)
    batch = (
        dims.floordiv(offsets.shape[0] - 1, layout_of(node).key_count) if offsets.shape else None
    )
    return [Fact(TensorProto.FLOAT, (batch, None if widths is None else sum(widths)))]


def feature_widths(node: Node) -> list[Dim] | None:
    """Return the number of columns that each feature of a BatchedEmbeddingBag has."""
    layout, widths = layout_of(node), []
    for table, bits in zip(node.inputs[FIRST_TABLE:], layout.bits, strict=True):
        if table is None or table.shape is None or len(table.shape) != 2:
            return None
        widths.append(table.shape[1] if bits > 8 else (table.shape[1] - ROW_HEADER) * (8 // bits))
    return [widths[table] for table in layout.tables]


def constant_indices(node: Node) -> Array | None:
    tensor = node.operand(0).const
    if tensor is None or len(tensor.shape) != 1 or not tensor.is_numeric:
        return None
    array = tensor.numpy()
    return array if array.dtype.kind == "i" else None


def takes_each_once(node: Node) -> bool:
    """Return whether every key, or sample, is taken once, so that no size changes."""
    order = constant_indices(node)
    return (
        order is not None
        and len(order) == choices(node)
        and np.array_equal(np.sort(order), np.arange(len(order)))
    )


def choices(node: Node) -> Dim | None:
    """Return how many keys, or samples, the indices choose from."""
    op = permuting_op(node)
    assert op is not None
    shape = (operand(node, "batch_sizes") or node.operand(1)).shape
    return shape[op.axis] if shape is not None and len(shape) > op.axis else None

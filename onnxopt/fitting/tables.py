"""Give embedding bags a narrower table, which then stays narrow in memory too."""

from onnx import TensorProto, helper

from onnxopt.ir import Node, Value
from onnxopt.jagged.linking import can_add_our_ops
from onnxopt.jagged.schemas import (
    BATCHED_BAG_OP,
    EMBEDDING_BAG_OP,
    FIRST_TABLE,
    is_jagged,
    layout_of,
    mode_of,
)
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target

_FLOAT = TensorProto.FLOAT


def is_only_pooled(table: Value, target: Target) -> bool:
    """Return whether all readers of a table are bags that `repoint` can change."""

    def is_pooled(node: Node, position: int) -> bool:
        if node.op == BATCHED_BAG_OP:
            return position >= FIRST_TABLE
        is_strict = node.op == EMBEDDING_BAG_OP and position == 0 and node.get("strict", 1)
        return is_strict and can_add_our_ops(node.graph) and not target.avoids(BATCHED_BAG_OP)

    return all(is_jagged(node) and is_pooled(node, position) for node, position in table.uses)


def repoint(table: Value, stored: Value, bits: int, target: Target) -> None:
    """Let every bag read `stored` instead. An EmbeddingBag becomes a batch of one."""
    for node, position in list(table.uses):
        if node.op == BATCHED_BAG_OP:
            all_bits = list(layout_of(node).bits)
            all_bits[position - FIRST_TABLE] = bits
            node.set_attribute(helper.make_attribute("bits", all_bits))
            node.graph.set_input(node, position, stored)
            continue
        graph, weights, dtype = Builder(node, target), node.input(3), table.dtype
        pooled = graph.node(
            BATCHED_BAG_OP,
            *node.inputs[1:3],
            graph.Cast(weights, to=_FLOAT) if weights and dtype != _FLOAT else weights,
            stored,
            key_count=1,
            keys=[0],
            tables=[0],
            modes=[mode_of(node)],
            bits=[bits],
        ).output
        pooled = pooled if dtype == _FLOAT else graph.Cast(pooled, to=dtype)
        graph.commit({node.output: pooled}, "--quantize")

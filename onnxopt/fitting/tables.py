"""Give embedding bags a narrower table, which then stays narrow in memory too."""

from collections.abc import Mapping
from typing import NamedTuple

from onnx import helper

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
from onnxopt.rewrite.matching import FLOAT
from onnxopt.rewrite.target import Target


class NarrowTable(NamedTuple):
    """A narrow table has fewer bits, and is laid out as a BatchedEmbeddingBag reads it."""

    stored: Value
    bits: int


def is_only_pooled(table: Value, target: Target) -> bool:
    """Return whether all readers of a table are bags that `repoint` can change."""

    def is_pooled(node: Node, position: int) -> bool:
        if node.op == BATCHED_BAG_OP:
            return position >= FIRST_TABLE
        is_strict = node.op == EMBEDDING_BAG_OP and position == 0 and node.get("strict", 1)
        return is_strict and can_add_our_ops(node.graph) and not target.avoids(BATCHED_BAG_OP)

    return all(is_jagged(node) and is_pooled(node, position) for node, position in table.uses)


def repoint(tables: Mapping[Value, NarrowTable], target: Target) -> None:
    """Let every bag read the narrow form of these tables. Each batch is rewritten only once."""
    for node in dict.fromkeys(node for table in tables for node in table.users()):
        if node.op != BATCHED_BAG_OP:
            _as_batch_of_one(node, tables[node.operand(0)], target)
            continue
        bits = list(layout_of(node).bits)
        for number, table in enumerate(node.inputs[FIRST_TABLE:]):
            if table is not None and table in tables:
                stored, bits[number] = tables[table]
                node.graph.set_input(node, FIRST_TABLE + number, stored)
        node.set_attribute(helper.make_attribute("bits", bits))


def _as_batch_of_one(bag: Node, table: NarrowTable, target: Target) -> None:
    graph, weights, dtype = Builder(bag, target), bag.input(3), bag.operand(0).dtype
    pooled = graph.node(
        BATCHED_BAG_OP,
        *bag.inputs[1:3],
        graph.Cast(weights, to=FLOAT) if weights and dtype != FLOAT else weights,
        table.stored,
        key_count=1,
        keys=[0],
        tables=[0],
        modes=[mode_of(bag)],
        bits=[table.bits],
    ).output
    pooled = pooled if dtype == FLOAT else graph.Cast(pooled, to=dtype)
    graph.commit({bag.output: pooled}, "--quantize")

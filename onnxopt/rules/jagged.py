"""Jagged permutes and selects whose indices are constant."""

import numpy as np

from onnxopt.ir import Node, Value, traits
from onnxopt.jagged.schemas import operand, permuting_op
from onnxopt.passes.builder import Builder
from onnxopt.rules.matching import source
from onnxopt.rules.registry import rule
from onnxopt.shapes.jagged import choices, constant_indices


@rule(*traits.PERMUTING, exact=True)
def remove_identity_permute(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """JaggedPermute([0, 1, ..., keys - 1], x) = x, and so for an index select"""
    order = constant_indices(node) if permuting_op(node) else None
    # With fewer indices than keys, or an unknown number of keys, it takes a prefix.
    if order is None or len(order) != choices(node) or (order != np.arange(len(order))).any():
        return None
    return {new: node.operand(1 + i) for i, new in enumerate(node.outputs) if new is not None}


@rule(*traits.PERMUTING, exact=True)
def merge_permutes(node: Node, graph: Builder) -> list[Value] | None:
    """JaggedPermute(q, JaggedPermute(p, x)) = JaggedPermute(p[q], x), and so for index selects"""
    inner = source(node.operand(1), node.op) if permuting_op(node) else None
    if inner is None:
        return None
    moved = [value for value in node.inputs[1:4] if value is not None]
    first, second = constant_indices(inner), constant_indices(node)
    if moved != inner.outputs[: len(moved)] or first is None or second is None:
        return None
    if ((second < 0) | (second >= len(first))).any() or not _batches_follow(inner, node):
        return None
    order = graph.constant(first[second], inner.operand(0).dtype)
    inputs = [order, *inner.inputs[1 : 1 + len(moved)], *node.inputs[1 + len(moved) :]]
    if (batch_sizes := operand(inner, "batch_sizes")) is not None:
        inputs[4] = batch_sizes
    return graph.node(node.op, *inputs, results=len(node.results()), like=node).results()


def _batches_follow(inner: Node, outer: Node) -> bool:
    """Whether `outer` divides its lengths into the very keys that `inner` has put there."""
    before, after = operand(inner, "batch_sizes"), operand(outer, "batch_sizes")
    if before is None or after is None:
        return before is after
    order = constant_indices(inner)
    assert order is not None
    if (gather := source(after, "Gather")) is not None and gather.inputs[0] is before:
        taken = gather.operand(1).const
        return taken is not None and np.array_equal(taken.numpy(), order)
    if before.const is None or after.const is None or len(before.const.shape) != 1:
        return False
    in_range = ((order >= 0) & (order < before.const.size)).all()
    return bool(in_range) and np.array_equal(before.const.numpy()[order], after.const.numpy())

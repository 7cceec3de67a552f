"""Simplify jagged permutes and selects whose indices are constant."""

from collections.abc import Hashable

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import argument, operand_for
from onnxopt.jagged.linking import can_add_our_ops
from onnxopt.jagged.schemas import MOVABLE, PERMUTE_OP, PERMUTING_OPS, operand, permuting_op
from onnxopt.ops.jagged import choices, constant_indices, takes_each_once
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, rank, source
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.elements import elements_of
from onnxopt.rules.joins import MOST_UNREAD_PARTS

_INT64 = TensorProto.INT64


@rule(*PERMUTING_OPS, exact=True)
def remove_identity_permute(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """JaggedPermute([0, 1, ..., keys - 1], x) = x, and so for an index select"""
    order = constant_indices(node) if permuting_op(node) else None
    # With fewer indices than keys, or an unknown number of keys, it takes a prefix.
    if order is None or len(order) != choices(node) or (order != np.arange(len(order))).any():
        return None
    return {new: node.operand(1 + i) for i, new in enumerate(node.outputs) if new is not None}


@rule(*PERMUTING_OPS, exact=True)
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


@rule(*PERMUTING_OPS, exact=True, stage=Stage.FUSE)
def pass_totals(node: Node, graph: Builder) -> list[Value] | None:
    """A permute that takes each key once is told its totals, so that a GPU need not wait"""
    op = permuting_op(node)
    if op is None or operand(node, "total") or not takes_each_once(node):
        return None
    if not can_add_our_ops(node.graph):  # it gives the node an overload
        return None
    inputs = {name: operand(node, name) for name in op.inputs}
    inputs["total"] = graph.Gather(graph.Shape(node.operand(2)), graph.integers([0]))
    if inputs.get("batch_sizes") and not inputs["total_samples"]:
        inputs["total_samples"] = graph.Shape(node.operand(1))
    return graph.node(node.op, *inputs.values(), results=len(node.results()), like=node).results()


def _batches_follow(inner: Node, outer: Node) -> bool:
    """Return whether `outer` divides its lengths into the keys that `inner` has put there."""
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


@rule(PERMUTE_OP, exact=True)
def cancel_permute_split(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Split(JaggedPermute(p, x)) = Split(x)[p] where the result is only split by key again"""
    order, keys = (constant_indices(node), choices(node)) if permuting_op(node) else (None, None)
    if order is None or not isinstance(keys, int) or keys > len(order) + MOST_UNREAD_PARTS:
        return None
    if operand(node, "batch_sizes") or graph.opset < 13:
        return None
    lengths, moved = node.operand(1), node.results()[1:]
    splits = [user for value in moved for user in value.users()]
    if not splits or rank(lengths) not in (1, 2) or ((order < 0) | (order >= keys)).any():
        return None
    if not all(_splits_by_key(split, node, order.tolist()) for split in splits):
        return None
    wide = graph.Cast(lengths, to=_INT64)
    sizes = wide if rank(lengths) == 1 else graph.ReduceSum(wide, axes=[1], keepdims=0)
    found = {node.output: graph.Gather(lengths, node.operand(0))}
    for old, new in zip(node.inputs[2:], moved, strict=False):
        parts = graph.node("Split", old, results=keys, axis=0, split=sizes).results()
        for split in new.users():
            found |= {
                part: parts[key] for part, key in zip(split.outputs, order, strict=True) if part
            }
    return found


def _splits_by_key(split: Node, permute: Node, order: list[int]) -> bool:
    sizes = split.input(1) if split.op == "Split" and not split.frozen else None
    if sizes is None or sizes in permute.outputs[1:]:
        return False
    if split.graph is not permute.graph or axis_of(split, split.operand(0)) != 0:
        return False
    found = elements_of(sizes, casts=True)
    if found is None or not len(found) == len(order) == len(split.outputs):
        return False
    old, new = permute.operand(1), permute.output
    if (old.shape or ())[1:] in ((), (1,)):
        before = elements_of(old, casts=True)
        return found in (before and [before[key] for key in order], elements_of(new, casts=True))
    return all(
        (summed_by_row(sums), position) in ((matrix_key(old), key), (matrix_key(new), place))
        for place, ((sums, position), key) in enumerate(zip(found, order, strict=True))
    )


def matrix_key(value: Value) -> Hashable:
    """Return a key that is equal for Reshapes of one tensor into the same number of rows."""
    shape = value.shape or ()
    while len(shape) == 2 and isinstance(shape[0], int) and (node := source(value, "Reshape")):
        value = node.operand(0)
    return value, len(shape), shape[:1]


def summed_by_row(sums: Value) -> Hashable:
    """Return the `matrix_key` of the matrix whose rows these are the sums of, or None."""
    node = source(sums, "ReduceSum")
    if node is None or argument(node, "axes") not in ([1], [-1]):
        return None
    cast = source(node.operand(0), "Cast")
    return matrix_key(cast.operand(0) if cast and cast.get("to") == _INT64 else node.operand(0))


@rule("Concat", exact=True, stage=Stage.RECOMPOSE)
def fuse_jagged_permute(node: Node, graph: Builder) -> Value | None:
    """Concat(Split(x, sizes)[p]) = JaggedPermute(p, sizes, x) for computed sizes; --custom-ops"""
    split = source(node.operand(0), "Split")
    sizes = None if split is None else operand_for(split, "split")
    if split is None or sizes is None or sizes.const is not None or sizes.dtype != _INT64:
        return None
    x = split.operand(0)
    if axis_of(split, x) != 0 or axis_of(node, x) != 0:
        return None
    if any(part.producer is not split for part in node.operands()):
        return None
    if any(reader is not node for part in split.outputs if part for reader, _ in part.uses):
        return None
    if x.dtype not in MOVABLE or split.graph is not node.graph or not can_add_our_ops(node.graph):
        return None
    if not graph.can_emit(PERMUTE_OP):
        return None
    places = {part: place for place, part in enumerate(split.outputs)}
    order = graph.integers([places[part] for part in node.inputs])
    return graph.node(PERMUTE_OP, order, sizes, x, results=2).results()[1]

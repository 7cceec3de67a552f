"""Merge Transposes, and move them through elementwise ops wherever that leaves fewer."""

from collections.abc import Sequence

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.ops import groups
from onnxopt.ops.facts import symbolic
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import permutation, rank, same_shape, single_use_producer, source
from onnxopt.rewrite.rules import rule
from onnxopt.rules.reshapes import has_literal_target, reshape_to, reshaped_from

# Relu is a maximum of two registers, the same in every loop of its kernel.
_EXACT = groups.CORRECTLY_ROUNDED | {"Relu"}
_LARGEST_REGION = 32


def transposed(graph: Builder, x: Value, perm: Sequence[int]) -> Value:
    return x if list(perm) == sorted(perm) else graph.Transpose(x, perm=list(perm))


def before_transpose(value: Value, perm: Sequence[int]) -> tuple[Value, list[int]]:
    """Return the operand and perm of Transpose(value, perm), merged with one that made `value`."""
    inner = source(value, "Transpose")
    first = None if inner is None else permutation(inner)
    if inner is None or first is None or len(first) != len(perm):
        return value, list(perm)
    return inner.operand(0), [first[axis] for axis in perm]


@rule("Transpose", exact=True)
def merge_transposes(node: Node, graph: Builder) -> Value | None:
    """Transpose(Transpose(x, p), q) = Transpose(x, p[q]), which is x if the axes end up in order"""
    perm = permutation(node)
    if perm is None:
        return None
    x, merged = before_transpose(node.operand(0), perm)
    unchanged = x is node.operand(0) and merged != sorted(merged)
    return None if unchanged else transposed(graph, x, merged)


@rule("Reshape", exact=True)
def transpose_without_reshapes(node: Node, graph: Builder) -> Value | None:
    """Reshape(Transpose(Reshape(x))) = Transpose(Reshape(x)) where it swaps the last two axes"""
    middle, after = single_use_producer(node.operand(0), "Transpose"), node.output.shape
    x = None if middle is None else reshaped_from(middle.operand(0))
    if middle is None or x is None or after is None or len(after) < 2:
        return None
    flat = middle.output.shape
    if flat is None or permutation(middle) != _swap_last(len(flat)):
        return None
    perm = _swap_last(len(after))
    if _only_merges_heads(x, middle.operand(0), node):
        return graph.Transpose(x, perm=perm)
    if flat[-2:] != after[-2:]:
        return None
    wanted = tuple(after[axis] for axis in perm)
    if (shaped := reshape_to(graph, x, wanted)) is None:
        shaped = graph.Reshape(x, graph.Gather(node.operand(1), graph.integers(perm)), like=node)
        if shaped.shape != wanted and not has_literal_target(node):
            return None
    return graph.Transpose(shaped, perm=perm)


def _only_merges_heads(x: Value, merged: Value, last: Node) -> bool:
    """Return whether Reshapes go from [B, H, T, D] to [-1, T, D], and back to [B, H, D, T].

    The shapes don't show this, since a T of 0 would copy a dim. But then `last` would fail.
    """
    first = source(merged, "Reshape")
    if first is None or last.get("allowzero", 0) or x.shape is None or len(x.shape) != 4:
        return False
    batch, heads, steps, size = x.shape
    targets = [symbolic(node, "shape", None) for node in (first, last)]
    solid = dims.is_positive(heads) and dims.is_positive(size) and dims.is_nonnegative(steps)
    return solid and targets == [[-1, steps, size], [batch, heads, size, steps]]


@rule("Reshape", "Squeeze", exact=True)
def transpose_without_ones(node: Node, graph: Builder) -> Value | None:
    """Squeeze(Transpose(Unsqueeze(x))) = Transpose(x)"""
    middle, after = single_use_producer(node.operand(0), "Transpose"), node.output.shape
    x = None if middle is None else reshaped_from(middle.operand(0))
    if middle is None or x is None or x.shape is None or after is None or 1 in after:
        return None
    wide, perm = middle.operand(0).shape, permutation(middle)
    if wide is None or perm is None or tuple(size for size in wide if size != 1) != x.shape:
        return None
    kept = [axis for axis in perm if wide[axis] != 1]
    if tuple(wide[axis] for axis in kept) != after:
        return None
    return transposed(graph, x, [sorted(kept).index(axis) for axis in kept])


def _swap_last(count: int) -> list[int]:
    return [*range(count - 2), count - 1, count - 2]


@rule("Transpose", exact=True)
def cancel_transposes(node: Node, graph: Builder) -> Value | None:
    """Transpose(f(Transpose(x))) = f(x) for elementwise arithmetic f"""
    return _lift_through(node, graph, _EXACT)


@rule("Transpose", exact=False)
def cancel_transposes_around_functions(node: Node, graph: Builder) -> Value | None:
    """The same for functions such as Exp, whose last bit may depend on an element's position"""
    return _lift_through(node, graph, groups.ELEMENTWISE)


def _lift_through(node: Node, graph: Builder, ops: frozenset[str]) -> Value | None:
    """Apply the Transpose to the operands of the elementwise region above it instead."""
    perm, region = permutation(node), _region(node, ops)
    if perm is None or not region:
        return None
    inside = {node, *region}
    read = dict.fromkeys(value for inner in region for value in inner.operands())
    leaves = [value for value in read if value.producer not in inside]
    if sum(_added_transposes(leaf, perm, inside) for leaf in leaves) > 0:
        return None
    if not any(source(leaf, "Transpose") and _is_read_only_by(leaf, inside) for leaf in leaves):
        return None
    moved = {leaf: _transpose_leaf(graph, leaf, perm) for leaf in leaves}
    for inner in region:
        operands = [None if value is None else moved[value] for value in inner.inputs]
        moved[inner.output] = graph.node(inner.op, *operands, like=inner).output
    return moved[node.operand(0)]


def _region(root: Node, ops: frozenset[str]) -> list[Node]:
    """Return the elementwise nodes of full size that feed only `root`, in a runnable order."""
    found = [root]
    for node in found:
        for value in node.operands():
            inner = value.producer
            if inner is None or inner.op not in ops or inner.frozen or inner in found:
                continue
            near = inner.graph is root.graph and len(found) <= _LARGEST_REGION
            if near and same_shape(value, root.operand(0)) and _is_read_only_by(value, set(found)):
                found.append(inner)
    return found[:0:-1]


def _is_read_only_by(value: Value, nodes: set[Node]) -> bool:
    return all(user in nodes for user, _ in value.uses)


def _is_scalar(value: Value, count: int) -> bool:
    return value.shape is not None and set(value.shape) <= {1} and len(value.shape) <= count


def _is_movable_constant(value: Value, inside: set[Node]) -> bool:
    tensor = value.const
    if tensor is None or not tensor.is_numeric:
        return False
    return tensor.nbytes <= (8 * MIB if _is_read_only_by(value, inside) else SMALL_GROWTH)


def _added_transposes(leaf: Value, perm: list[int], inside: set[Node]) -> float:
    if _is_scalar(leaf, len(perm)) or _is_movable_constant(leaf, inside):
        return 0
    if rank(leaf) != len(perm) or leaf.const is not None:
        return np.inf
    x, merged = before_transpose(leaf, perm)
    return (merged != sorted(merged)) - (x is not leaf and _is_read_only_by(leaf, inside))


def _transpose_leaf(graph: Builder, leaf: Value, perm: list[int]) -> Value:
    if _is_scalar(leaf, len(perm)):
        return leaf
    if leaf.const is None:
        return transposed(graph, *before_transpose(leaf, perm))
    array = leaf.const.numpy()
    full = array.reshape((1,) * (len(perm) - array.ndim) + array.shape)
    return graph.constant(full.transpose(perm), leaf.dtype, leaf.name)


def _is_enlarged(operand: Value, result: Value) -> bool:
    if operand.shape is None or result.shape is None:
        return True
    return any(a == 1 != b for a, b in zip(operand.shape, result.shape, strict=True))


@rule(*sorted(_EXACT & groups.BROADCASTING), "Concat", exact=True, behind=["Transpose"])
def share_transpose(node: Node, graph: Builder) -> Value | None:
    """Add(Transpose(x, p), Transpose(y, p)) = Transpose(Add(x, y), p); Concat alike"""
    if source(node.operand(0), "Transpose") is None or len(set(node.inputs)) < 2:
        return None
    inners = [inner for v in node.operands() if (inner := single_use_producer(v, "Transpose"))]
    perm = permutation(inners[0]) if len(inners) == len(node.inputs) else None
    if perm is None or any(permutation(inner) != perm for inner in inners):
        return None
    operands = [inner.operand(0) for inner in inners]
    if node.op == "Concat":
        axis = node.get("axis")
        if not -len(perm) <= axis < len(perm):
            return None
        return graph.Transpose(graph.Concat(*operands, like=node, axis=perm[axis]), perm=perm)
    # A broadcast result could be much larger, and so slower to transpose, than the operands.
    if all(_is_enlarged(value, node.output) for value in node.operands()):
        return None
    return graph.Transpose(graph.node(node.op, *operands, like=node).output, perm=perm)

"""Simplify nodes that only give the same elements another shape."""

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Shape
from onnxopt.ops import groups
from onnxopt.ops.axes import ONE_AXIS_SOFTMAX_OPSET
from onnxopt.ops.facts import symbolic
from onnxopt.passes.shape_folding import constant_target
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, permutation, same_shape, single_use_producer, source
from onnxopt.rewrite.rules import rule

_CANDIDATES = (*sorted(groups.RESHAPING), "Expand", "Transpose")


def _only_reshapes(node: Node) -> bool:
    """Return whether a node keeps its elements in order, as some Expands and Transposes do."""
    before, after = node.operand(0).shape, node.output.shape
    if node.op in groups.RESHAPING:
        return True
    if before is None or after is None:
        return False
    if node.op == "Expand":
        return (1,) * (len(after) - len(before)) + before == after
    perm = permutation(node)
    moved = [axis for axis in perm or () if before[axis] != 1]
    return perm is not None and moved == sorted(moved)


def reshaped_from(value: Value) -> Value | None:
    """Return the tensor that has the same elements in another shape, one node earlier."""
    node = source(value, *_CANDIDATES)
    return node.operand(0) if node is not None and _only_reshapes(node) else None


def reshape_to(graph: Builder, x: Value, shape: Shape) -> Value | None:
    """Give `x` a shape of as many elements, in at most one node with constant arguments."""
    if x.shape == shape:
        return x
    if x.shape is not None:
        if axes := _extra_ones(shape, x.shape):
            return graph.Unsqueeze(x, axes=axes)
        if axes := _extra_ones(x.shape, shape):
            return graph.Squeeze(x, axes=axes)
    target = constant_target(x.shape, shape)
    return None if target is None else graph.Reshape(x, shape=target)


def _extra_ones(longer: Shape, shorter: Shape) -> list[int]:
    """Return the axes of size 1 without which the two shapes are equal, if there are such."""
    rest, axes = list(shorter), []
    for axis, size in enumerate(longer):
        if rest and rest[0] == size:
            del rest[0]
        elif size == 1:
            axes.append(axis)
        else:
            return []
    return [] if rest else axes


@rule(*_CANDIDATES, exact=True)
def remove_same_reshape(node: Node, graph: Builder) -> Value | None:
    """Reshape(x) = x where the shape stays; Flatten, Squeeze and Expand alike"""
    x = node.operand(0)
    return x if same_shape(x, node.output) and _only_reshapes(node) else None


@rule(*_CANDIDATES, exact=True)
def merge_reshapes(node: Node, graph: Builder) -> Value | None:
    """Reshape(Reshape(x)) = Reshape(x); Flatten, Squeeze and Unsqueeze alike"""
    x = reshaped_from(node.operand(0))
    if x is None or not _only_reshapes(node):
        return None
    if node.output.shape is not None and (merged := reshape_to(graph, x, node.output.shape)):
        return merged
    if node.op == "Reshape" and has_literal_target(node):
        return graph.Reshape(x, node.operand(1), like=node)
    inner, after = single_use_producer(node.operand(0), "Reshape"), node.output.shape
    if inner is None or after is None or inner.output.shape is None:
        return None
    # Axes of size 1 at the end can be left out of a target without moving any 0 in it.
    if inner.output.shape != after + (1,) * (len(inner.output.shape) - len(after)) or not after:
        return None
    if (symbolic(inner, "shape", None) or [])[len(after) :] != [*inner.output.shape[len(after) :]]:
        return None
    shorter = graph.Gather(inner.operand(1), graph.integers(range(len(after))))
    return graph.Reshape(x, shorter, like=inner)


def has_literal_target(node: Node) -> bool:
    """Return whether a Reshape's target means the same whatever shape the operand has."""
    target = symbolic(node, "shape", None)
    if target is None:
        return False
    if node.get("allowzero", 0) and all(map(dims.is_nonnegative, target)):
        return True
    return all(size == -1 or dims.is_positive(size) for size in target)


@rule(*sorted(groups.RESHAPING), exact=False)
def remove_reshapes_around(node: Node, graph: Builder) -> Value | None:
    """Reshape(f(Reshape(x))) = f(x) for an elementwise f, or a Softmax over an axis that stays"""
    inner = single_use_producer(node.operand(0), *groups.UNARY, "Hardmax", "LogSoftmax", "Softmax")
    x = None if inner is None else reshaped_from(inner.operand(0))
    if inner is None or x is None or not x.shape or not same_shape(x, node.output):
        return None
    if inner.op in groups.UNARY:
        return graph.node(inner.op, x, like=inner).output
    shape, default = inner.output.shape, -1 if graph.opset >= ONE_AXIS_SOFTMAX_OPSET else 1
    if not shape or shape[-1] != x.shape[-1]:
        return None
    if axis_of(inner, inner.output, default) != len(shape) - 1:
        return None
    return graph.node(inner.op, x, like=inner, axis=len(x.shape) - 1).output

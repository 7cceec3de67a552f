"""Remove ops that enlarge a tensor, where they do not or where the reader broadcasts anyway."""

from collections.abc import Mapping, Sequence

from onnxopt.ir import Node, Value, dims
from onnxopt.ops import groups
from onnxopt.ops.facts import broadcast
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import same_shape, single_use_producer, source, uniform
from onnxopt.rewrite.rules import rule
from onnxopt.rules.arithmetic import keeps_zero_sign

_FILLS = ("ConstantOfShape", "Expand")


def expanded(graph: Builder, x: Value, others: Mapping[int, Sequence[tuple[Value, int]]]) -> Value:
    """Broadcast axes of `x` against axes of other tensors, none of them empty (opset 15)."""
    assert x.shape is not None
    target: list[Value | None] = [None] * len(x.shape)
    for axis, sources in others.items():
        own, missing = dims.if_nonempty(x.shape[axis]), {}
        for value, position in sources:
            assert value.shape is not None
            size, start = dims.if_nonempty(value.shape[position]), position % len(value.shape)
            if dims.broadcast(own, size) != own and size not in missing:
                missing[size] = graph.Shape(value, start=start, end=start + 1)
        if missing:
            target[axis] = graph.Max(*missing.values())
    if not any(target):
        return x
    return graph.Expand(x, graph.Concat(*(size or graph.integers([1]) for size in target), axis=0))


@rule("Tile", exact=True)
def remove_single_tile(node: Node, graph: Builder) -> Value | None:
    """Tile(x, [1, ..., 1]) = x"""
    x = node.operand(0)
    return x if uniform(node.operand(1)) == 1 or same_shape(x, node.output) else None


@rule("Expand", exact=True)
def merge_expands(node: Node, graph: Builder) -> Value | None:
    """Expand(Expand(x, a), b) = Expand(x, b) where b covers a"""
    inner = single_use_producer(node.operand(0), "Expand")
    if inner is None:
        return None
    merged = graph.Expand(inner.operand(0), node.operand(1), like=node)
    return merged if same_shape(merged, node.output) else None


# Pow, Min and Max are left out: their kernels treat a scalar operand differently.
@rule(*sorted(groups.BROADCASTING & groups.CORRECTLY_ROUNDED), "Where", exact=True, behind=_FILLS)
def broadcast_instead_of_expand(node: Node, graph: Builder) -> Value | None:
    """Add(Expand(x), y) = Add(x, y) where the result's shape stays; ConstantOfShape alike"""
    operands = node.operands()
    for position, value in enumerate(operands):
        inner = source(value, *_FILLS)
        if inner is None or node.output.shape is None:
            continue
        if node.op == "Where" and not keeps_zero_sign(node):
            return None
        others = [other.shape for other in operands[:position] + operands[position + 1 :]]
        small = inner.operand(0).shape if inner.op == "Expand" else ()
        if broadcast(small, *others) != node.output.shape:
            continue
        if inner.op == "Expand":
            operands[position] = inner.operand(0)
        elif (fill := uniform(value)) is not None:
            operands[position] = graph.constant(fill, value.dtype)
        else:
            continue
        return graph.node(node.op, *operands, like=node).output
    return None


@rule("Resize", "Upsample", exact=True)
def remove_same_resize(node: Node, graph: Builder) -> Value | None:
    """Resize(x, [1, ..., 1]) = x where it picks the nearest element"""
    scales = node.input(1 if graph.opset < 11 else 2)
    shifted = node.get("coordinate_transformation_mode", "").startswith("tf_")
    if scales is None or shifted or node.get("mode", "nearest") != "nearest":
        return None
    return node.operand(0) if uniform(scales) == 1 else None

"""Simplify Concat and Split."""

from onnxopt.ir import Node, Value, dims
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, rank, single_use_producer, source
from onnxopt.rewrite.rules import rule
from onnxopt.rules.elements import elements_of

MOST_UNREAD_PARTS = 1024  # of a Split that a rule builds; each needs a name in the file


@rule("Concat", "Max", "Mean", "Min", "Sum", exact=True)
def remove_single_operand(node: Node, graph: Builder) -> Value | None:
    """Concat(x) = x; Sum, Mean, Min and Max alike"""
    return node.inputs[0] if len(node.inputs) == 1 else None


@rule("Split", exact=True)
def remove_single_split(node: Node, graph: Builder) -> Value | None:
    """Split(x) = x where there is one part"""
    return node.operand(0) if len(node.outputs) == 1 else None


@rule("Concat", exact=True)
def drop_empty_parts(node: Node, graph: Builder) -> Value | None:
    """Concat(x, empty, y) = Concat(x, y)"""
    axis, count = axis_of(node, node.output), len(node.output.shape or ())
    if axis is None or not count:
        return None
    kept = [v for v in node.operands() if v.shape is None or v.shape[axis : axis + 1] != (0,)]
    return graph.Concat(*kept, like=node) if 0 < len(kept) < len(node.inputs) else None


@rule("Concat", exact=True)
def merge_concats(node: Node, graph: Builder) -> Value | None:
    """Concat(Concat(x, y), z) = Concat(x, y, z) along one axis"""

    def absorbed(outer: Node, value: Value) -> Node | None:
        inner = single_use_producer(value, "Concat") if len(value.uses) == 1 else None
        return inner if inner is not None and _same_axis(inner, outer, node.output) else None

    # Only the last of a chain does the work, which keeps a long chain linear.
    user = next(iter(node.output.uses))[0]
    if user.op == "Concat" and not user.frozen and absorbed(user, node.output):
        return None
    parts, pending = [], node.operands()[::-1]
    while pending:
        if (inner := absorbed(node, pending[-1])) is None:
            parts.append(pending.pop())
        else:
            pending[-1:] = inner.operands()[::-1]
    return graph.Concat(*parts, like=node) if parts != node.inputs else None


def _same_axis(a: Node, b: Node, value: Value) -> bool:
    first = axis_of(a, value)
    return a.get("axis", 0) == b.get("axis", 0) or (
        first is not None and first == axis_of(b, value)
    )


@rule("Concat", exact=True)
def cancel_split_concat(node: Node, graph: Builder) -> Value | None:
    """Concat(Split(x)) = x where all parts come back in order"""
    split = source(node.operand(0), "Split")
    if split is None or split.outputs != node.inputs or not _same_axis(split, node, node.output):
        return None
    return split.operand(0)


@rule("Split", exact=True)
def cancel_concat_split(node: Node, graph: Builder) -> list[Value] | None:
    """Split(Concat(x, y)) = x, y where it cuts at the seams"""
    concat = source(node.operand(0), "Concat")
    if concat is None or len(concat.inputs) != len(node.outputs):
        return None
    if not _same_axis(concat, node, concat.output):
        return None
    shapes = [value.shape for value in concat.operands()]
    fits = None not in shapes and shapes == [value and value.shape for value in node.outputs]
    return concat.operands() if fits else None


@rule("Concat", exact=True)
def gather_picked_elements(node: Node, graph: Builder) -> Value | None:
    """Concat(x[2], x[0], x[1]) = Gather(x, [2, 0, 1]) for a vector x"""
    # Sizes of tensors are left to `fold_shapes`, which has its own way to spell them.
    picks = len(node.inputs) > 1 and all(value.shape == (1,) for value in node.operands())
    elements = elements_of(node.output) if picks else None
    if not elements or rank(x := elements[0][0]) != 1 or x.const or source(x, "Shape"):
        return None
    if any(origin is not x for origin, _ in elements) or x in node.inputs:
        return None
    return graph.Gather(x, graph.integers([position for _, position in elements]))


@rule("Concat", exact=True)
def concat_before_reshape(node: Node, graph: Builder) -> Value | None:
    """Concat(Reshape(Concat(x, y)), Reshape(z)) = Reshape(Concat(x, y, z)), which copies once"""
    axis, shape = axis_of(node, node.output), node.output.shape
    if axis is None or shape is None or not is_static(shape[axis:]) or 0 in shape[axis:]:
        return None
    flat = []
    for part in node.operands():
        reshape = single_use_producer(part, *groups.RESHAPING)
        x = reshape.operand(0) if reshape else None
        if x is None or x.shape is None or part.shape is None or x.shape[:-1] != part.shape[:axis]:
            return None
        if x.shape[-1:] != (dims.product(part.shape[axis:]),):
            return None
        flat.append(x)
    inner = (single_use_producer(x, "Concat") for x in flat)
    if not any(concat and axis_of(concat, concat.output) == axis for concat in inner):
        return None
    return graph.Reshape(graph.Concat(*flat, axis=axis), shape=[*[0] * axis, *shape[axis:]])

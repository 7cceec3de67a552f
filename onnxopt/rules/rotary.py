"""Recompose written-out rotary position embeddings that pair the two halves of each head."""

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static, static
from onnxopt.rewrite.algebra import multiplied_out, product
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    axis_of,
    other_operand,
    rank,
    same_shape,
    scalar,
    single_use_producer,
    sole_user,
    source,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.reshapes import reshape_to, reshaped_from
from onnxopt.rules.slices import sliced


@rule("Concat", exact=False, stage=Stage.RECOMPOSE)
def recompose_rotary_embedding(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """x * cos + Concat(-x₂, x₁) * sin = RotaryEmbedding(x) (opset 23)"""
    shape, dtype = node.output.shape, node.output.dtype
    if len(node.inputs) != 2 or not dtype or not graph.can_emit("RotaryEmbedding", dtype):
        return None
    if shape is None or len(shape) != 4 or axis_of(node, node.output) != 3:
        return None
    found = _by_rotated_copy(node) or _by_halves(node)
    if found is None or rank(found[0]) != 4 or rank(found[1]) != 4:
        return None
    result, x, cos, sin = found
    assert result.producer is not None and x.shape is not None and result.shape is not None
    graph.before = result.producer
    if any(a != b and isinstance(a, int) for a, b in zip(x.shape, result.shape, strict=True)):
        return None  # the tables are meant to enlarge x
    if x.shape != result.shape:  # they may do so, if the positions are an input of their own
        if not same_shape(cos, sin):
            return None
        lead = graph.Concat(graph.Shape(cos, end=-1), graph.integers([1]), axis=0)
        x = graph.Expand(x, lead)
        if x.shape != result.shape:
            return None
    # The tables are the same for all heads, which come second or third.
    for heads, steps in ((1, 2), (2, 1)):
        count, size = result.shape[heads], result.shape[3]
        if not isinstance(count, int) or not isinstance(size, int) or not count:
            continue
        tables = [_table(graph, table, x, heads, size // 2) for table in (cos, sin)]
        if None in tables:
            continue
        if steps == 2:
            return {result: graph.RotaryEmbedding(x, *tables)}
        flat = graph.Reshape(x, shape=[0, 0, count * size])
        rotated = graph.RotaryEmbedding(flat, *tables, num_heads=count)
        return {result: graph.Reshape(rotated, shape=[0, 0, count, size])}
    return None


@rule("RotaryEmbedding", exact=False, stage=Stage.RECOMPOSE)
def widen_rotary_embedding(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Concat(RotaryEmbedding(x₁), x₂) = RotaryEmbedding(x, rotary_embedding_dim)"""
    part = node.operand(0)
    split, join = single_use_producer(part, "Split"), sole_user(node.output, "Concat")
    if split is None or join is None or node.get("rotary_embedding_dim", 0):
        return None
    if split.outputs[0] is not part or join.inputs != [node.output, *split.outputs[1:]]:
        return None
    if part.shape is None or len(part.shape) != 4 or not isinstance(width := part.shape[3], int):
        return None
    whole = split.operand(0)
    is_last_axis = axis_of(split, part) == axis_of(join, part) == 3
    if not width or not is_last_axis or not is_static((whole.shape or ())[3:]):
        return None
    wide = graph.RotaryEmbedding(whole, *node.inputs[1:], like=node, rotary_embedding_dim=width)
    return {join.output: wide}


def _halves_of(first: Value, second: Value) -> Value | None:
    split = source(first, "Split")
    if split is None or split.outputs != [first, second] or not same_shape(first, second):
        return None
    return split.operand(0) if axis_of(split, first) == 3 else None


def _by_rotated_copy(node: Node) -> tuple[Value, Value, Value, Value] | None:
    """Match x * cos + Concat(-x₂, x₁) * sin. Returns the result, x, cos and sin."""
    negation, times = single_use_producer(node.operand(0), "Neg"), sole_user(node.output, "Mul")
    x = None if negation is None else _halves_of(node.operand(1), negation.operand(0))
    total = None if times is None else sole_user(times.output, "Add")
    if x is None or times is None or total is None:
        return None
    straight = single_use_producer(other_operand(total, times.output), "Mul")
    if straight is None or x not in straight.inputs:
        return None
    cos, sin = other_operand(straight, x), other_operand(times, node.output)
    return (total.output, x, cos, sin) if _repeats(cos) and _repeats(sin) else None


def _by_halves(node: Node) -> tuple[Value, Value, Value, Value] | None:
    """Match Concat(x₁ * cos - x₂ * sin, x₂ * cos + x₁ * sin), with tables half as wide as x."""
    difference = single_use_producer(node.operand(0), "Sub")
    if difference is None or single_use_producer(node.operand(1), "Add") is None:
        return None
    left, right = (single_use_producer(value, "Mul") for value in difference.operands())
    if left is None or right is None:
        return None
    for first in left.operands():
        for second in right.operands():
            if (x := _halves_of(first, second)) is not None:
                cos, sin = other_operand(left, first), other_operand(right, second)
                wanted = {product(second, cos): 1.0, product(first, sin): 1.0}
                if multiplied_out(node.operand(1)) == wanted:
                    return node.output, x, cos, sin
    return None


def _repeats(value: Value) -> bool:
    """Return whether the second half of the last axis is sure to equal the first."""
    while value.shape and isinstance(width := value.shape[-1], int) and width % 2 == 0:
        last, node = len(value.shape) - 1, value.producer
        if value.const is not None:
            if value.const.nbytes > 64 * MIB:
                return False
            table = value.const.numpy()
            return table[..., : width // 2].tobytes() == table[..., width // 2 :].tobytes()
        if node is None or node.frozen:
            return False
        if node.op == "Concat":
            twice = len(node.inputs) == 2 and node.inputs[0] is node.inputs[1]
            return twice and axis_of(node, value) == last
        inner = _same_columns(node)
        if inner is None or not inner.shape or inner.shape[-1] != width:
            return False
        value = inner
    return False


def _same_columns(node: Node) -> Value | None:
    """Return the operand that each column of the result is made from, all in the same way."""
    x = node.input(0)
    if x is None or not x.shape:
        return None
    last = len(x.shape) - 1
    if node.op in groups.UNARY or node.op in ("Cast", "Expand") or reshaped_from(node.output):
        return x
    if node.op in ("Mul", "Div") and scalar(node.operand(1)) is not None:
        return x
    if node.op == "Slice":
        axes = static(node, "axes")
        return x if axes and not {last, -1} & set(axes) else None
    return x if node.op == "Gather" and axis_of(node, x) not in (last, None) else None


def _table(graph: Builder, table: Value, x: Value, heads: int, half: int) -> Value | None:
    """Build a table as [batch, steps, half] in full, since the kernel broadcasts nothing."""
    if not table.shape or x.shape is None or table.shape[-1] not in (half, 2 * half):
        return None
    full = (1,) * (4 - len(table.shape)) + table.shape
    if full[heads] != 1:
        return None
    if table.shape[-1] != half:
        table = sliced(graph, table, {len(table.shape) - 1: (0, half, 1)})
    steps = 3 - heads
    flat = reshape_to(graph, table, (full[0], full[steps], half))
    if flat is None or (full[0], full[steps]) == (x.shape[0], x.shape[steps]):
        return flat
    sizes = [graph.Shape(x, start=axis, end=axis + 1) for axis in (0, steps)]
    return graph.Expand(flat, graph.Concat(*sizes, graph.integers([1]), axis=0))

"""Multiply without copies of a matrix, such as those of the keys for each head of a group."""

from typing import NamedTuple

import numpy as np

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.facts import symbolic
from onnxopt.rewrite.algebra import SCALING, number
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    axis_of,
    permutation,
    rank,
    single_use_producer,
    sole_user,
    source,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.reshapes import reshape_to, reshaped_from

_BETWEEN = ("Cast", "Transpose", *SCALING)
_REPEATING = ("Concat", "Expand", "Gather", "Tile")


class Repeat(NamedTuple):
    """This stands for `times` copies of `x` along an axis of static size."""

    x: Value
    axis: int  # counted from the end, as broadcasting does
    times: int
    interleaved: bool  # whether the order is a, a, b, b and not a, b, a, b
    # The other axes whose size is not provably that of `x`. They differ only if the tensors are
    # empty, or if `is_broadcast` and `x` has a 1 there.
    doubtful: tuple[int, ...] = ()
    is_broadcast: bool = False


def repeat_of(graph: Builder, value: Value) -> Repeat | None:
    """Return what `value` repeats along one axis, however that is written."""
    wide = reshaped_from(value)
    node = source(wide or value, *_REPEATING)
    found = None if node is None else _repeat_by(node)
    if found is None or wide is None:
        return found
    x, before, after = found.x, wide.shape, value.shape
    if x.shape is None or before is None or after is None or len(after) != len(before) - 1:
        return None
    if x.shape[found.axis] != 1:
        return None
    # The Reshape must merge the axis of the copies with the one before it or the one after it.
    copies = found.axis % len(before)
    small, merged = _without(x.shape, copies), _without(before, copies)
    for axis in (axis for axis in (copies - 1, copies) if 0 <= axis < len(after)):
        count = small[axis]
        if not isinstance(count, int) or not count or after[axis] != count * found.times:
            continue
        others = [i - len(after) for i in range(len(after)) if i != axis]
        doubtful = tuple(i for i in others if not small[i] == merged[i] == after[i])
        # The number of elements settles one size, and several if none of them can have grown.
        settled = len(doubtful) < 2 or all(_covers(merged[i], after[i]) for i in doubtful)
        plain = reshape_to(graph, reshaped_from(x) or x, small) or reshape_to(graph, x, small)
        if not settled or plain is None:
            return None
        is_broadcast = small != merged
        return Repeat(plain, axis - len(after), found.times, axis < copies, doubtful, is_broadcast)
    return None


def _covers(size: Dim, other: Dim) -> bool:
    return dims.broadcast(size, other) == size


def _without(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def _repeat_by(node: Node) -> Repeat | None:
    x = node.operand(0)
    before, after = x.shape, node.output.shape
    if before is None or after is None or len(before) != len(after):
        return None
    changed = [axis for axis in range(-len(after), 0) if before[axis] != after[axis]]
    static = [
        (axis, old, new)
        for axis in changed
        if isinstance(old := before[axis], int) and isinstance(new := after[axis], int)
    ]
    if len(static) != 1 or (len(changed) > 1 and node.op != "Expand"):
        return None
    ((axis, count, total),) = static
    if not 0 < count < total or total % count:
        return None
    times, doubtful = total // count, tuple(other for other in changed if other != axis)
    if node.op == "Concat" and (len(set(node.inputs)) > 1 or len(node.inputs) != times):
        return None
    if node.op != "Gather":
        return Repeat(x, axis, times, False, doubtful, bool(doubtful))
    indices = node.operand(1).const
    if indices is None or axis_of(node, x) != axis + len(after):
        return None
    for interleaved, copy in ((True, np.repeat), (False, np.tile)):
        if np.array_equal(indices.numpy(), copy(np.arange(count), times)):
            return Repeat(x, axis, times, interleaved)
    return None


@rule("MatMul", exact=False, stage=Stage.FUSE, behind=("Reshape", *_REPEATING, *_BETWEEN))
def multiply_without_repeat(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """MatMul(a, Repeat(b)) = Reshape(MatMul(Reshape(a), b)) for a repeat along a batch axis"""
    return _unrepeated(node, graph, 1) or _unrepeated(node, graph, 0)


def _unrepeated(node: Node, graph: Builder, side: int) -> dict[Value, Value] | None:
    repeated, steps = _before_steps(node.operand(side))
    other = node.operand(1 - side)
    has, wanted = other.shape, node.operand(side).shape
    if other is node.operand(side) or has is None or wanted is None or node.output.shape is None:
        return None
    if any(reader.op not in ("MatMul", "Shape", *_BETWEEN) for reader in repeated.users()):
        return None  # the copies would be made all the same
    if (repeat := repeat_of(graph, repeated)) is None:
        return None
    batch_axes = range(-len(has), -2)
    axis, *doubtful = (_moved(axis, steps) for axis in (repeat.axis, *repeat.doubtful))
    if axis not in batch_axes or has[axis] == 1 or _is_transposed_matrix(other):
        return None
    # A broadcast can be left to the product, if the other operand has that size.
    is_implied = all(i in batch_axes and _covers(has[i], wanted[i]) for i in doubtful)
    if len(doubtful) < 2 and (is_implied or not repeat.is_broadcast):
        x = _resized_if_empty(graph, repeat, repeated)
    else:
        x = _copied_once(graph, repeat, repeated)
    if x is None:
        return None
    if has[axis] != wanted[axis]:  # it may be 1 at run time
        other = graph.Expand(other, shape=[wanted[axis], *[1] * (-axis - 1)])
    return _product(graph, node, side, other, repeat._replace(x=x), steps)


def _is_transposed_matrix(value: Value) -> bool:
    """Return whether the last axis has moved. Runtimes read that in place, but not reshaped."""
    _, steps = _before_steps(value)
    return _moved(-1, steps) != -1


def _varying(node: Node) -> Value | None:
    """Return the operand of a node that treats all copies alike, or None for any other node."""
    if node.op not in SCALING:
        return node.operand(0) if node.op == "Cast" or permutation(node) else None
    if number(node, 1) is not None:
        return node.operand(0)
    return node.operand(1) if number(node, 0) is not None else None


def _applied(graph: Builder, steps: list[Node], x: Value, split: int | None = None) -> Value:
    """Apply the steps to `x`, in which the axis `split` may have become two."""
    for step in steps:
        operands = [x if value is _varying(step) else value for value in step.inputs]
        perm = permutation(step) if step.op == "Transpose" else None
        if perm is not None and split is not None:
            first, split = split + len(perm), _moved(split, [step])
            perm = [
                new for old in perm for new in range(old + (old > first), old + (old >= first) + 1)
            ]
        x = graph.node(step.op, *operands, like=step, perm=perm).output
    return x


def _before_steps(value: Value) -> tuple[Value, list[Node]]:
    """Return a value before it was cast, scaled and transposed, and those nodes in order."""
    steps: list[Node] = []
    while (node := single_use_producer(value, *_BETWEEN)) and (earlier := _varying(node)):
        value, steps = earlier, [node, *steps]
    return value, steps


def _moved(axis: int, steps: list[Node]) -> int:
    for step in steps:
        if step.op == "Transpose" and (perm := permutation(step)):
            axis = perm.index(axis + len(perm)) - len(perm)
    return axis


def _resized_if_empty(graph: Builder, repeat: Repeat, repeated: Value) -> Value | None:
    """Give an empty `x` the size that a Reshape of its copies gave the doubtful axis."""
    x, merge, wide = repeat.x, repeated.producer, reshaped_from(repeated)
    if not repeat.doubtful or wide is None:
        return x
    assert x.shape is not None and merge is not None and wide.shape is not None
    axis = repeat.doubtful[0] % len(x.shape)
    if all(map(dims.is_positive, _without(x.shape, axis))):
        return x  # the number of elements settles it
    target = symbolic(merge, "shape", None) if merge.op == "Reshape" else None
    if target is None or not dims.is_nonnegative(target[axis]):
        return None
    size = graph.Gather(merge.operand(1), graph.integers([axis]))
    if not merge.get("allowzero", 0):
        if not isinstance(copied := wide.shape[axis], int) or not copied:
            return None
        size = graph.Where(graph.Equal(size, graph.integers([0])), graph.integers([copied]), size)
    if repeat.is_broadcast:
        one = graph.integers([1])
        size = graph.Where(graph.Equal(_sizes(graph, x, axis, axis + 1), one), one, size)
    before = [_sizes(graph, x, 0, axis)] if axis else []
    after = [_sizes(graph, x, axis + 1, len(x.shape))] if axis + 1 < len(x.shape) else []
    return graph.Reshape(x, graph.Concat(*before, size, *after, axis=0), like=merge)


def _sizes(graph: Builder, x: Value, start: int, end: int) -> Value:
    if graph.opset >= 15:
        return graph.Shape(x, start=start, end=end)
    return graph.Gather(graph.Shape(x), graph.integers(range(start, end)))


def _copied_once(graph: Builder, repeat: Repeat, repeated: Value) -> Value | None:
    """Keep an Expand that may also broadcast other axes, but let it make one copy."""

    def divided(node: Node, x: Value, axis: int) -> Value | None:
        target = symbolic(node, "shape", None)
        if target is None or not isinstance(size := target[axis], int) or size % repeat.times:
            return None
        divisors = np.ones(len(target))
        divisors[axis] = repeat.times
        sizes = graph.Div(node.operand(1), graph.integers(divisors))
        return graph.node(node.op, x, sizes, like=node).output

    if (expand := source(repeated, "Expand")) is not None:
        return divided(expand, expand.operand(0), repeat.axis)
    merge = source(repeated, "Reshape")
    expand = source(merge.operand(0), "Expand") if merge and merge.get("allowzero", 0) else None
    if merge is None or expand is None:
        return None
    x = divided(expand, expand.operand(0), repeat.axis - (not repeat.interleaved))
    return x and divided(merge, x, repeat.axis)


def _product(
    graph: Builder, node: Node, side: int, other: Value, repeat: Repeat, steps: list[Node]
) -> dict[Value, Value]:
    """Build the product, and a scale behind it, which runtimes fuse with it only if adjacent."""
    assert other.shape is not None and node.output.shape is not None
    x, axis, times = repeat.x, _moved(repeat.axis, steps), repeat.times
    heads = other.shape[axis]
    count = dims.floordiv(heads, times)
    scaling = sole_user(node.output, *SCALING)
    scalings = [scaling] if scaling and _varying(scaling) else []

    def multiply(other: Value, x: Value, split: int | None = None) -> Value:
        operands = other, _applied(graph, steps, x, split)
        product = graph.MatMul(*(operands if side else operands[::-1]), like=node)
        return _applied(graph, scalings, product)

    # With the group in the rows, each matrix is read once and not once for each copy. That is
    # worth a computed target only if the matrix is transposed.
    pays = _moved(-1, steps) != -1 or _has_fixed_targets(other.shape, node.output.shape)
    if count == 1:
        result = multiply(other, x)
    elif pays and side == 1 and axis == -3 and repeat.interleaved:
        rows = _sizes(graph, other, len(other.shape) - 2, len(other.shape) - 1)
        folded = _resized(graph, other, axis, count, graph.Mul(rows, graph.integers([times])))
        result = _resized(graph, multiply(folded, x), axis, heads, rows)
    else:
        pair = (count, times) if repeat.interleaved else (times, count)
        split = _resized(graph, _unsqueezed(graph, other, axis), axis - 1, *pair)
        single = _unsqueezed(graph, x, repeat.axis - (not repeat.interleaved))
        result = _resized(graph, multiply(split, single, repeat.axis), axis - 1, heads, 1)
        result = graph.Squeeze(result, axes=[len(node.output.shape) + 1 + axis])
    return {[node, *scalings][-1].output: result}


def _has_fixed_targets(*shapes: Shape) -> bool:
    """Return whether a -1 can stand for the rows of these shapes."""
    return all(
        dims.is_positive(size) for shape in shapes for size in _without(shape, -2 % len(shape))
    )


def _unsqueezed(graph: Builder, x: Value, axis: int) -> Value:
    """Add an axis of size 1, which ends up at `axis`, counted from the end."""
    return graph.Unsqueeze(x, axes=[(rank(x) or 0) + 1 + axis])


def _resized(graph: Builder, x: Value, axis: int, first: Dim, second: Dim | Value) -> Value:
    """Give two neighbouring axes new sizes. All others are copied, so they may be empty."""
    before, after = [0] * ((rank(x) or 0) + axis), [0] * (-axis - 2)
    if not isinstance(second, Value):
        return graph.Reshape(x, shape=[*before, first, second, *after])
    ends = graph.integers([*before, first]), graph.integers(after)
    return graph.Reshape(x, graph.Concat(ends[0], second, ends[1], axis=0))

"""Recompose Softmax(Q Kᵀ * scale + mask) V, and what surrounds it, as one Attention."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxopt.ir import Node, Value
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.rewrite.algebra import SCALING, peel
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    FLOAT16,
    axis_of,
    other_operand,
    permutation,
    rank,
    scalar,
    single_use_producer,
    sole_user,
    source,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.broadcasts import expanded
from onnxopt.rules.grouped_products import (
    before_idle_reshape,
    nonempty_sizes,
    product_after,
    product_before,
)
from onnxopt.rules.repeats import repeat_of
from onnxopt.rules.reshapes import reshape_to, reshaped_from
from onnxopt.rules.transposes import before_transpose, transposed

_HEADS_FIRST, _HEADS_THIRD = [0, 1, 2, 3], [0, 2, 1, 3]


class _View(NamedTuple):
    """A view stands for Transpose(value, perm), which is not built until it is needed."""

    value: Value
    perm: list[int]

    @property
    def shape(self) -> Shape:
        sizes = nonempty_sizes(self.value)
        return tuple(sizes[axis] for axis in self.perm) if len(sizes) == len(self.perm) else ()


@dataclass
class _Match:
    result: Value
    steps: Dim  # of the result
    q: _View
    k: _View
    v: _View
    scale: float
    maskings: list[tuple[Node, Value]]  # each node that masks, with the scores that it reads
    guarded: bool  # weights that are NaN are replaced by 0
    cache: list[Node] = field(default_factory=list)  # the Concats of past and new keys and values


@rule("Softmax", exact=False, stage=Stage.RECOMPOSE)
def recompose_attention(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Softmax(Q Kᵀ * scale + mask) V = Attention(Q, K, V, mask) (only with --opset 23 or more)"""
    if not graph.can_emit("Attention", node.output.dtype):
        return None
    match = _match(graph, node)
    if match is None:
        return None
    assert match.result.producer is not None
    graph.before = match.result.producer
    if len(match.q.perm) == 4:
        _strip_repeated_heads(graph, match)
        _strip_cache(match)
    return _build(graph, match)


def _match(graph: Builder, softmax: Node) -> _Match | None:
    weights, shape = softmax.output, nonempty_sizes(softmax.output)
    if len(shape) not in (3, 4) or not weights.dtype:
        return None
    guard = _nan_guard(weights)
    mixing = product_after(guard or weights)
    scores, maskings = _unmasked(softmax.operand(0))
    scores, scale, _ = peel(scores, SCALING)
    pairing = product_before(graph, scores)
    if mixing is None or pairing is None:
        return None
    # A float16 mask is small enough for the scores to show through it, but not in the kernel.
    if maskings and weights.dtype == FLOAT16:
        return None
    order = [*range(len(shape))]
    q, q_scale = _scaled_view(pairing.left, order)
    k, k_scale = _scaled_view(pairing.right, [*order[:-2], order[-1], order[-2]])
    v = _View(*before_transpose(before_idle_reshape(mixing.right), order))
    scale *= pairing.scale * q_scale * k_scale
    if axis_of(softmax, weights, -1) != order[-1] or not 1e-12 < scale < 1e12:
        return None
    if not (q.shape and k.shape and v.shape) or q.shape[1:-2] != shape[1:-2]:
        return None
    # Keys and values may have one head for all, or one for each group.
    heads = {q.shape[1:-2], (1,) * (len(shape) - 3)}
    are_grouped = pairing.is_grouped and mixing.is_grouped
    if k.shape[1:-2] != v.shape[1:-2] or not (are_grouped or k.shape[1:-2] in heads):
        return None
    return _Match(mixing.result, shape[-2], q, k, v, scale, maskings, guard is not None)


def _nan_guard(weights: Value) -> Value | None:
    """Return the result of Where(IsNaN(weights), 0, weights), which guards fully masked rows."""
    readers = {node.op: node for node in weights.users() if not node.frozen}
    test, choice = readers.get("IsNaN"), readers.get("Where")
    if len(weights.uses) != 2 or test is None or choice is None:
        return None
    if sole_user(test.output, "Where") is not choice or choice.inputs[2] is not weights:
        return None
    is_guard = scalar(choice.operand(1)) == 0 and choice.output.shape == weights.shape
    return choice.output if is_guard else None


def _unmasked(scores: Value) -> tuple[Value, list[tuple[Node, Value]]]:
    """Return the scores before any masking, and the steps from there in order."""
    steps: list[tuple[Node, Value]] = []
    while len(steps) < 4 and (node := single_use_producer(scores, "Add", "Where")) is not None:
        if node.op == "Add":
            sides = [value for value in node.operands() if _leads_to_product(value)]
        else:
            # Adding such a number replaces any score, just as choosing it does.
            fills = [(scalar(node.inputs[3 - side]), node.operand(side)) for side in (1, 2)]
            sides = [value for fill, value in fills if fill is not None and fill < -1e30]
        if not sides or node.inputs.count(sides[0]) > 1:
            break
        scores = sides[0]
        steps.insert(0, (node, scores))
    return scores, steps


def _leads_to_product(value: Value, depth: int = 7) -> bool:
    node = single_use_producer(value, "MatMul", "Add", "Where", "Reshape", "Squeeze", *SCALING)
    if node is None or node.op == "MatMul" or not depth:
        return node is not None and node.op == "MatMul"
    return any(_leads_to_product(operand, depth - 1) for operand in node.operands())


def _scaled_view(value: Value, perm: list[int]) -> tuple[_View, float]:
    """Return a view and its scale, which may be applied on either side of a Transpose."""
    value, outer, _ = peel(value, SCALING)
    value, perm = before_transpose(value, perm)
    value, inner, _ = peel(value, SCALING)
    return _View(*before_transpose(before_idle_reshape(value), perm)), outer * inner


def _strip_repeated_heads(graph: Builder, match: _Match) -> None:
    k, v = _before_repeat(graph, match.k), _before_repeat(graph, match.v)
    if k is not None and v is not None and k.shape[1] == v.shape[1]:
        match.k, match.v = k, v


def _before_repeat(graph: Builder, view: _View) -> _View | None:
    """Return x, where the view has each head of x several times in a row."""
    repeat = repeat_of(graph, view.value)
    if repeat is None or repeat.axis != view.perm[1] - 4:
        return None
    found = _View(*before_transpose(repeat.x, view.perm))
    same = (found.shape[0], *found.shape[2:]) == (view.shape[0], *view.shape[2:])
    return found if same and (repeat.interleaved or found.shape[1] == 1) else None


def _strip_cache(match: _Match) -> None:
    """Let Attention extend the cache, if only the graph's outputs read it otherwise."""
    joins = []
    for view in (match.k, match.v):
        node = source(view.value, "Concat")
        if node is None or view.perm != _HEADS_FIRST or node.graph is not match.result.graph:
            return
        if len(node.inputs) != 2 or axis_of(node, view.value) != 2 or not view.value.is_output:
            return
        joins.append(node)
    between = _between(joins, match.result)
    needed = [match.q.value, *joins[0].operands(), *joins[1].operands()]
    needed += [v for node, scores in match.maskings for v in node.operands() if v is not scores]
    if between is None or joins[0] is joins[1] or any(v.producer in between for v in needed):
        return
    k, v = (_View(*before_transpose(node.operand(1), _HEADS_FIRST)) for node in joins)
    sizes = (*nonempty_sizes(match.result)[:1], match.steps)
    if k.shape[::2] == v.shape[::2] == match.q.shape[::2] == sizes:
        match.k, match.v, match.cache = k, v, joins


def _between(joins: list[Node], result: Value) -> list[Node] | None:
    """Return the nodes from the joins on, if all that they compute goes only into `result`."""
    found = list(joins)
    for node in found:
        for reader in (reader for value in node.results() for reader in value.users()):
            if reader is result.producer or reader in found or (not reader.op and node in joins):
                continue
            if reader.frozen or reader.graph is not result.graph or len(found) > 64:
                return None
            found.append(reader)
    return found


def _build(graph: Builder, match: _Match) -> dict[Value, Value] | None:
    views = match.q, match.k, match.v
    attributes: dict[str, Any] = {"scale": match.scale}
    flat = len(match.q.perm) == 4 and _can_merge_heads(match)
    if flat:
        q, k, v = (_merge_heads(graph, view) for view in views)
    else:
        q, k, v = (transposed(graph, *view) for view in views)
    if rank(q) == 3:
        counts = [view.shape[1] if flat else 1 for view in views[:2]]
        attributes.update(q_num_heads=counts[0], kv_num_heads=counts[1])
    past = [node.operand(0) for node in match.cache]
    mask = _mask(graph, match) if match.maskings else None
    if match.maskings and mask is None:
        return None
    if not past:
        if (aligned := _broadcast_operands(graph, q, k, v, mask)) is None:
            return None
        q, k, v = aligned
    mask = mask and _in_full(graph, mask, match, q, k, past)
    y, *present = graph.node(
        "Attention", q, k, v, mask, *past, results=1 + len(past), **attributes
    ).results()
    if match.guarded:
        y = graph.Where(graph.IsNaN(y), _with_zero_weights(graph, match, [v, *present][-1], y), y)
    if flat:
        y = graph.Reshape(y, shape=[0, 0, match.q.shape[1], match.v.shape[3]])
        y = graph.Transpose(y, perm=_HEADS_THIRD)
    if nonempty_sizes(match.result)[1:-2] != match.q.shape[1:-2]:
        y = graph.Reshape(y, shape=[0, *nonempty_sizes(match.result)[1:]])  # it stays grouped
    caches = {node.output: value for node, value in zip(match.cache, present, strict=True)}
    return {match.result: y, **caches}


def _with_zero_weights(graph: Builder, match: _Match, values: Value, y: Value) -> Value:
    """Build a row of `y` for weights of 0: it is 0, or NaN where a value is not finite."""
    row = graph.ReduceSum(graph.Sub(values, values), axes=[-2])
    if len(match.q.perm) == 3:
        return row
    heads, shared, size = match.q.shape[1], match.v.shape[1], match.v.shape[3]
    if heads != shared and isinstance(heads, int) and isinstance(shared, int):
        if rank(row) == 3:
            row = graph.Reshape(row, shape=[0, shared, 1, size])
        row = graph.Gather(row, graph.integers(np.arange(heads) * shared // heads), axis=1)
    return row if rank(row) == rank(y) else graph.Reshape(row, shape=[0, 1, heads * size])


def _unrotated(view: _View) -> tuple[_View, Node | None]:
    """Return the view in front of the RotaryEmbedding that makes it, if any, and that node."""
    node = single_use_producer(view.value, "RotaryEmbedding") if view.perm == _HEADS_FIRST else None
    return _View(*before_transpose(node.operand(0), view.perm)) if node else view, node


def _can_merge_heads(match: _Match) -> bool:
    """Return whether the op can split into heads, as the nodes around it do now."""
    after, views = sole_user(match.result, "Transpose"), (match.q, match.k, match.v)
    if after is None or permutation(after) != _HEADS_THIRD:
        return False
    fixed = all(isinstance(size, int) and size for view in views for size in view.shape[1::2])
    return fixed and all(_unrotated(view)[0].perm == _HEADS_THIRD for view in views)


def _merge_heads(graph: Builder, view: _View) -> Value:
    (x, _), rotary = _unrotated(view)
    heads, size = view.shape[1::2]
    x = graph.Reshape(x, shape=[0, 0, heads * size])
    if rotary is None:
        return x
    return graph.RotaryEmbedding(x, *rotary.inputs[1:], like=rotary, num_heads=heads)


def _broadcast_operands(
    graph: Builder, q: Value, k: Value, v: Value, mask: Value | None
) -> list[Value] | None:
    """Expand q, k and v to equal sizes, since the nodes broadcast and the kernel does not."""
    masks = [mask] if mask else []
    batch = [(value, 0) for value in (q, k, v, *masks)]
    wanted = [(q, [(m, -2) for m in masks]), (k, [(m, -1) for m in masks]), (v, [])]
    if nonempty_sizes(k)[-2] == nonempty_sizes(v)[-2]:  # then more keys would outnumber the values
        wanted[1] = k, []
    found = [expanded(graph, x, {0: batch, -2: steps}) for x, steps in wanted]
    grown = [x for x, result in zip((q, k, v), found, strict=True) if result is not x]
    # Copies cost more than the op saves where a batch of 1 is meant to be broadcast, or where
    # stored keys serve a few new queries.
    has_batch = any(nonempty_sizes(value)[0] != 1 for value, _ in batch)
    if has_batch and any(nonempty_sizes(x)[0] == 1 for x in grown):
        return None
    return None if q.producer and any(x.producer is None for x in grown) else found


def _mask(graph: Builder, match: _Match) -> Value | None:
    """Build what masking does to scores of 0, at the rank that onnxruntime's kernel needs."""
    dtype, mask = match.result.dtype, None
    for node, scores in match.maskings:
        if node.op == "Where":
            start = mask or graph.constant(0, dtype)
            mask = graph.Where(*(start if value is scores else value for value in node.inputs))
        else:
            added = other_operand(node, scores)
            mask = added if mask is None else graph.Add(mask, added)
    if mask is None or mask.shape is None:
        return None
    shape = (1,) * (len(match.q.perm) - len(mask.shape)) + mask.shape
    shape = shape if len(shape) == 4 else (shape[0], 1, *shape[1:])
    narrow = reshaped_from(mask)
    raised = None if narrow is None else reshape_to(graph, _above_lowest(graph, narrow), shape)
    return raised or reshape_to(graph, _above_lowest(graph, mask), shape)


def _in_full(
    graph: Builder, mask: Value, match: _Match, q: Value, k: Value, past: list[Value]
) -> Value:
    """Expand a mask to all queries and keys. The kernel broadcasts only batch and heads."""
    keys = nonempty_sizes(match.cache[0].output if match.cache else k)
    if nonempty_sizes(mask)[2:] == (nonempty_sizes(q)[-2], *keys[-2:-1]):
        return mask
    rows, columns, *earlier = (graph.Shape(value, start=-2, end=-1) for value in (q, k, *past[:1]))
    columns = graph.Add(earlier[0], columns) if earlier else columns
    return graph.Expand(mask, graph.Concat(rows, columns, axis=0))


def _above_lowest(graph: Builder, mask: Value) -> Value:
    """Raise a mask's lowest floats by one step.

    For a row that is all the lowest float, the kernel gives 0 where Softmax gives the average.
    """
    dtype = numpy_dtype(mask.dtype)
    lowest = np.finfo(dtype).min
    above = np.nextafter(lowest, dtype.type(0))

    def raised(value: Value) -> Value:
        assert value.const is not None
        array = value.const.numpy()
        return graph.constant(np.where(array == lowest, above, array), mask.dtype)

    if mask.const is not None and mask.const.size <= 1024:
        return raised(mask)
    choice = source(mask, "Where")
    if choice is not None and all(scalar(value) is not None for value in choice.inputs[1:]):
        return graph.Where(choice.operand(0), raised(choice.operand(1)), raised(choice.operand(2)))
    is_lowest = graph.Equal(mask, graph.constant(lowest, mask.dtype))
    return graph.Where(is_lowest, graph.constant(above, mask.dtype), mask)

"""Describe onnxruntime's attentions."""

from collections.abc import Sequence

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Deduction, Fact, items_of
from onnxopt.ops.microsoft.signatures import describes

# These project their input to queries, keys and values, and stack the keys on the values.
_PROJECTING = "Attention", "QAttention"


def _sizes(value: Value | None, rank: int) -> Sequence[Dim | None]:
    """Return the shape of an operand that must have this rank, with None for what is unknown."""
    if value is not None and value.shape is not None and len(value.shape) != rank:
        raise ValueError("the operand has another rank")
    return [None] * rank if value is None or value.shape is None else value.shape


def _share(size: Dim | None, count: int) -> Dim | None:
    return None if size is None or count < 1 else dims.floordiv(size, count)


def _joined(past: Value | None, steps: Dim | None) -> Dim | None:
    """Return the length of a cache once `steps` more positions are in it."""
    if past is None or steps is None:
        return steps
    return past.shape[-2] + steps if past.shape else None


def _stacked_past(node: Node) -> Value | None:
    return node.input(8 if node.op.endswith("QAttention") else 4)


@describes("infer", *_PROJECTING)
def projecting(node: Node, _: Deduction) -> list[Fact]:
    (batch, steps, _width), heads = _sizes(node.operand(0), 3), node.get("num_heads")
    width = node.get("qkv_hidden_sizes", [_share(_sizes(node.operand(1), 2)[1], 3)])[-1]
    total = None if node.get("past_present_share_buffer") else _joined(_stacked_past(node), steps)
    dtype = node.operand(2 if node.op.endswith("QAttention") else 0).dtype
    present = 2, batch, heads, total, _share(width, heads)
    return [Fact(dtype, (batch, steps, width)), Fact(dtype, present)]


@describes("cost", *_PROJECTING)
def projecting_cost(node: Node) -> Dim | None:
    x, weight, result = node.operand(0).shape, node.operand(1).shape, node.output.shape
    if not x or not weight or not result or len(x) != 3:
        return None
    total = _joined(_stacked_past(node), x[1])
    if total is None:
        return None
    keys = dims.floordiv(weight[-1] - result[-1], 2)
    return x[0] * x[1] * (dims.product(weight) + total * (keys + result[-1]))


def _keys_and_width(node: Node) -> tuple[Dim | None, Dim | None]:
    """Return how many keys a MultiHeadAttention sees, and how wide its result is."""
    key, value = node.input(1), node.input(2)
    if key is None or value is None or key.shape is None or value.shape is None:
        return None, None  # only the GPU's kernel takes them packed into one operand
    if len(key.shape) == len(value.shape) == 4:  # the cache of a cross-attention, split by heads
        return None if node.input(6) else key.shape[2], value.shape[1] * value.shape[3]
    if len(key.shape) == len(value.shape) == 3:
        return _joined(node.input(6), key.shape[1]), value.shape[2]
    return None, None


@describes("infer", "MultiHeadAttention")
def multi_head(node: Node, _: Deduction) -> list[Fact]:
    query, heads = node.operand(0), node.get("num_heads")
    (batch, steps, depth), (total, width) = _sizes(query, 3), _keys_and_width(node)
    caches = [(batch, heads, total, _share(size, heads)) for size in (depth, width)]
    return [Fact(query.dtype, shape) for shape in ((batch, steps, width), *caches)]


@describes("cost", "MultiHeadAttention")
def multi_head_cost(node: Node) -> Dim | None:
    query, result, total = node.operand(0).shape, node.output.shape, _keys_and_width(node)[0]
    if query is None or result is None or total is None:
        return None
    return (dims.product(query) + dims.product(result)) * total


def _total_length(node: Node) -> Dim | None:
    items = items_of(node.operand(6))
    return items.item() if items is not None and items.size == 1 else None


@describes("infer", "GroupQueryAttention")
def grouped(node: Node, _: Deduction) -> list[Fact]:
    """The present is as long as the past if that has room for the new positions."""
    query, heads, groups = node.operand(0), node.get("num_heads"), node.get("kv_num_heads")
    (batch, steps, width), total = _sizes(query, 3), _total_length(node)
    depth = _share(width, heads if node.input(1) else heads + 2 * groups)
    facts = [Fact(query.dtype, (batch, steps, None if depth is None else depth * heads))]
    for past in (node.input(3), node.input(4)):
        if past is None:
            is_plain = not node.get("kv_cache_bit_width")
            facts.append(Fact(query.dtype, (batch, groups, total, depth)) if is_plain else Fact())
            continue
        length, last = _sizes(past, 4)[2:]
        if not node.get("sliding_window_cache"):
            length = None if length is None or total is None else dims.maximum(length, total)
        facts.append(Fact(past.dtype, (batch, groups, length, last)))
    return facts


@describes("cost", "GroupQueryAttention")
def grouped_cost(node: Node) -> Dim | None:
    result, total = node.output.shape, _total_length(node)
    return None if result is None or total is None else 2 * dims.product(result) * total

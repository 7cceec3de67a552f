"""Describe onnxruntime's attentions."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.ops.facts import Deduction, Fact, items_of
from onnxopt.ops.info import Flow, Lane
from onnxopt.ops.microsoft.analogues import is_single, rank_of
from onnxopt.ops.microsoft.signatures import describes, named

# These project their input to queries, keys and values, and stack the keys on the values.
PROJECTING = named("Attention", "QAttention")
MULTI_HEAD, GROUPED = named("MultiHeadAttention", "GroupQueryAttention")
_NONE = 99  # a position at which no node has an operand


class Positions(NamedTuple):
    """These are the places of an attention's optional operands."""

    mask: int  # integers: not positive at hidden keys, or for each sequence the count of keys
    bias: int  # which is added to the scores
    past: int


POSITIONS = {
    PROJECTING[0]: Positions(3, 5, 4),
    PROJECTING[1]: Positions(5, _NONE, 8),
    MULTI_HEAD: Positions(4, 5, 6),
}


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
    return node.input(POSITIONS[node.op].past)


@describes("infer", *PROJECTING)
def projecting(node: Node, _: Deduction) -> list[Fact]:
    (batch, steps, _width), heads = _sizes(node.operand(0), 3), node.get("num_heads")
    width = node.get("qkv_hidden_sizes", [_share(_sizes(node.operand(1), 2)[1], 3)])[-1]
    total = None if node.get("past_present_share_buffer") else _joined(_stacked_past(node), steps)
    dtype = node.operand(0 if node.op == PROJECTING[0] else 2).dtype
    present = 2, batch, heads, total, _share(width, heads)
    return [Fact(dtype, (batch, steps, width)), Fact(dtype, present)]


def _masking_axes(node: Node) -> list[dict[int, int]] | None:
    """Return the axes of the mask and the bias for the batch, the queries and the keys.

    There are none for a mask that lists several numbers for each sequence in one vector.
    """
    at = POSITIONS[node.op]
    batch, queries, keys = ({at.bias: axis} if node.input(at.bias) else {} for axis in (0, 2, 3))
    if (mask := node.input(at.mask)) is not None:
        rank, rows = rank_of(mask), (node.output.shape or ())[0]
        if rank not in (2, 3) and not (rank == 1 and dims.is_one_or((mask.shape or ())[0], rows)):
            return None
        batch[at.mask] = 0
        queries |= {at.mask: 1} if rank == 3 else {}
        keys |= {at.mask: rank - 1} if rank > 1 else {}
    return [batch, queries, keys]


@describes("axes", *PROJECTING)
def projecting_axes(node: Node) -> Iterator[Lane]:
    if (masking := _masking_axes(node)) is None or node.get("past_present_share_buffer"):
        return
    if node.op == PROJECTING[0] or (is_single(node.input(3)) and is_single(node.input(6))):
        past = {POSITIONS[node.op].past: 1} if _stacked_past(node) else {}
        present = {1: 1} if any(node.outputs[1:]) else {}
        yield Lane({0: 0, **masking[0], **past}, {0: 0, **present}, Flow.BROADCAST)
        yield Lane({0: 1, **masking[2]}, {0: 1}, Flow.MIXED)


@describes("cost", *PROJECTING)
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


@describes("infer", MULTI_HEAD)
def multi_head(node: Node, _: Deduction) -> list[Fact]:
    query, heads = node.operand(0), node.get("num_heads")
    (batch, steps, depth), (total, width) = _sizes(query, 3), _keys_and_width(node)
    caches = [(batch, heads, total, _share(size, heads)) for size in (depth, width)]
    return [Fact(query.dtype, shape) for shape in ((batch, steps, width), *caches)]


@describes("axes", MULTI_HEAD)
def multi_head_axes(node: Node) -> Iterator[Lane]:
    rank = rank_of(node.input(1))
    if (masking := _masking_axes(node)) is None or rank != rank_of(node.input(2)) or rank < 3:
        return
    whole = {position: 0 for position in (0, 1, 2, 6, 7) if node.input(position)}
    present = [index for index, value in enumerate(node.outputs) if index and value]
    yield Lane({**whole, **masking[0]}, dict.fromkeys([0, *present], 0), Flow.BROADCAST)
    yield Lane({1: rank - 2, 2: rank - 2, **masking[2]}, dict.fromkeys(present, 2), Flow.MIXED)
    is_placed = node.get("unidirectional") or node.input(6)
    yield Lane({0: 1, **masking[1]}, {0: 1}, Flow.MIXED if is_placed else Flow.BROADCAST)


@describes("cost", MULTI_HEAD)
def multi_head_cost(node: Node) -> Dim | None:
    query, result, total = node.operand(0).shape, node.output.shape, _keys_and_width(node)[0]
    if query is None or result is None or total is None:
        return None
    return (dims.product(query) + dims.product(result)) * total


def _total_length(node: Node) -> Dim | None:
    items = items_of(node.operand(6))
    return items.item() if items is not None and items.size == 1 else None


@describes("infer", GROUPED)
def grouped(node: Node, _: Deduction) -> list[Fact]:
    """The present is as long as the past if that has room for the new positions."""
    query, heads, groups = node.operand(0), node.get("num_heads"), node.get("kv_num_heads")
    (batch, steps, width), total = _sizes(query, 3), _total_length(node)
    depth = _share(width, heads if node.input(1) else heads + 2 * groups)
    facts = [Fact(query.dtype, (batch, steps, None if depth is None else depth * heads))]
    is_plain = not node.get("kv_cache_bit_width") and node.get("k_quant_type", "NONE") == "NONE"
    for past in (node.input(3), node.input(4)):
        if past is None:
            facts.append(Fact(query.dtype, (batch, groups, total, depth)) if is_plain else Fact())
            continue
        length, last = _sizes(past, 4)[2:]
        if not node.get("sliding_window_cache"):
            length = None if length is None or total is None else dims.maximum(length, total)
        facts.append(Fact(past.dtype, (batch, groups, length, depth if is_plain else last)))
    return facts


@describes("cost", GROUPED)
def grouped_cost(node: Node) -> Dim | None:
    result, total = node.output.shape, _total_length(node)
    return None if result is None or total is None else 2 * dims.product(result) * total

"""Write onnxruntime's attentions and its rotary embedding, in float32 as its kernels compute.

Inside a form, queries, keys and values are [batch, heads, sequence, head size].
"""

import math
from itertools import accumulate, islice, pairwise
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.ops.forms import Body, NoFormError, expands
from onnxopt.ops.microsoft.quantized_forms import integer_product

_FILTER = -10000.0
_LOWEST = float(np.finfo(np.float32).min)
_SWAP = [0, 2, 1, 3]


def _split_heads(body: Body, x: str, heads: int, width: int) -> str:
    return body.Transpose(body.Reshape(x, [0, 0, heads, width // heads]), perm=_SWAP)


def _merge_heads(body: Body, x: str, width: int) -> str:
    return body.Reshape(body.Transpose(x, perm=_SWAP), [0, 0, width])


def _cut(body: Body, x: str, widths: list[int]) -> list[str]:
    """Cut the last axis into parts of these widths."""
    return [x and body.part(x, -1, *ends) for ends in pairwise(accumulate(widths, initial=0))]


def _scores(body: Body, q: str, k: str, scale: float, head_size: int) -> str:
    product = body.MatMul(q, body.Transpose(k, perm=[0, 1, 3, 2]))
    return body.Mul(product, body.number(scale or 1 / math.sqrt(head_size)))


def _is_padding(body: Body, mask: str, batch: str, keys: str) -> str:
    """Return which keys a mask hides, in a shape that broadcasts to that of the scores."""
    rank, numbers = body.rank(mask), body.Cast(mask, to=TensorProto.INT64)
    if rank > 3:
        raise NoFormError(f"has no form with a mask of rank {rank}")
    if rank == 3:
        return body.Unsqueeze(body.Less(numbers, 1), axes=[1])
    if rank == 2:  # a single column stands for no mask
        hidden = body.And(body.Less(numbers, 1), body.Greater(body.size(mask, 1), 1))
    else:  # the end of each row, and then its start if there are two numbers for each
        twice = body.Mul(batch, 2)
        starts = body.Slice(body.joined(numbers, numbers), batch, twice)
        starts = body.Where(body.Equal(body.size(mask), twice), starts, 0)
        starts, ends = (
            body.Unsqueeze(x, axes=[1]) for x in (starts, body.Slice(numbers, [0], batch))
        )
        hidden = body.Or(body.Less(keys, starts), body.Not(body.Less(keys, ends)))
    return body.Unsqueeze(hidden, axes=[1, 2])


def _attend(
    body: Body,
    qkv: list[str],
    pasts: list[str],
    mask: str,
    bias: str,
    widths: list[int],
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = _FILTER,
) -> list[str]:
    """Return the result, and the keys and values with their past."""
    q, *new = qkv
    k, v = (body.Concat(old, x, axis=2) if old else x for old, x in zip(pasts, new, strict=True))
    keys, penalty = body.indices(body.size(k, 2)), ""
    if mask:
        hidden = _is_padding(body, mask, body.size(q), keys)
        penalty = body.Where(hidden, body.number(mask_filter_value), body.number(0))
    if unidirectional:
        count, past = body.size(q, 2), pasts[0] and body.size(pasts[0], 2)
        queries = body.Unsqueeze(body.indices(count), axes=[1])
        is_limited = body.Less(queries, body.Sub(count, 1))  # the last sees all keys, however many
        is_later = body.And(body.Greater(keys, body.plus(queries, past)), is_limited)
        penalty = body.Where(is_later, body.number(_LOWEST), penalty or body.number(0))
    scores = _scores(body, q, k, scale, widths[0] // num_heads)
    weights = body.Softmax(body.plus(scores, body.plus(body.floats(bias), penalty)), axis=3)
    return [_merge_heads(body, body.MatMul(weights, v), widths[2]), k, v]


def _attend_packed(
    body: Body,
    packed: str,
    past: str,
    mask: str,
    bias: str,
    widths: list[int],
    dtype: int,
    **options: Any,
) -> list[str]:
    """Attend where one tensor holds queries, keys and values, and one the cache of both."""
    parts = zip(_cut(body, packed, widths), widths, strict=True)
    qkv = [_split_heads(body, x, options["num_heads"], width) for x, width in parts]
    pasts = [past and body.floats(body.Gather(past, index)) for index in (0, 1)]
    y, *cache = _attend(body, qkv, pasts, mask, bias, widths, **options)
    if widths[1] != widths[2]:
        return [body.Cast(y, to=dtype)]
    present = body.Concat(*(body.Unsqueeze(x, axes=[0]) for x in cache), axis=0)
    return [body.Cast(y, to=dtype), body.Cast(present, to=dtype)]


_OPTIONS = ("mask_filter_value", "num_heads", "scale", "unidirectional")


@expands(
    "com.microsoft::Attention",
    passes=_OPTIONS,
    do_rotary=0,
    past_present_share_buffer=0,
    rotary_embedding_dim=0,
)
def attention(
    body: Body,
    x: str,
    weights: str,
    bias: str = "",
    mask: str = "",
    past: str = "",
    score_bias: str = "",
    *,
    qkv_hidden_sizes: list[int] | None = None,
    **options: Any,
) -> list[str]:
    widths = qkv_hidden_sizes or [body.fixed(weights, 1) // 3] * 3
    packed = body.floats(body.plus(body.MatMul(x, weights), bias))
    return _attend_packed(body, packed, past, mask, score_bias, widths, body.dtype(x), **options)


@expands("com.microsoft::QAttention", passes=_OPTIONS, do_rotary=0, past_present_share_buffer=0)
def quantized_attention(
    body: Body,
    x: str,
    weights: str,
    bias: str,
    x_scale: str,
    weight_scale: str,
    mask: str = "",
    x_zero: str = "",
    weight_zero: str = "",
    past: str = "",
    **options: Any,
) -> list[str]:
    scale = body.Mul(body.floats(x_scale), body.floats(weight_scale))
    packed = integer_product(body, x, weights, x_zero, weight_zero, scale, bias)
    widths = [body.fixed(weights, 1) // 3] * 3
    return _attend_packed(body, packed, past, mask, "", widths, body.dtype(bias), **options)


@expands("com.microsoft::MultiHeadAttention", passes=_OPTIONS)
def multi_head_attention(
    body: Body,
    q: str,
    k: str = "",
    v: str = "",
    bias: str = "",
    mask: str = "",
    score_bias: str = "",
    past_key: str = "",
    past_value: str = "",
    **options: Any,
) -> list[str]:
    if not (k and v):
        raise NoFormError("has no form with packed keys and values")
    if past_key and len(body.node.results()) < 3:  # the kernel then overlooks the past
        raise NoFormError("has no form with a past but no present")
    heads, is_split = options["num_heads"], body.rank(k) == 4
    widths = [body.fixed(q, 2)] * 2 + [body.fixed(v, -1) * (heads if is_split else 1)]
    parts = zip(
        map(body.floats, (q, k, v)), _cut(body, body.floats(bias), widths), widths, strict=True
    )
    qkv = [
        _split_heads(body, body.plus(x, b), heads, width)
        for x, b, width in islice(parts, 1 if is_split else 3)
    ]
    if is_split:  # they come from a cache, and so have their bias already
        qkv += map(body.floats, (k, v))
    pasts = [body.floats(past_key), body.floats(past_value)]
    results = _attend(body, qkv, pasts, mask, score_bias, widths, **options)
    return [body.Cast(x, to=body.dtype(q)) for x in results]


def _rotated(body: Body, x: str, caches: tuple[str, str], positions: str, interleaved: int) -> str:
    """Rotate the first columns of each head. `positions` is [batch or 1, sequence]."""
    half = body.fixed(caches[0], 1)
    cos, sin = (body.Unsqueeze(body.floats(body.Gather(c, positions)), axes=[1]) for c in caches)
    if interleaved:
        real, imaginary = (body.part(x, 3, start, 2 * half, 2) for start in (0, 1))
    else:
        real, imaginary = _cut(body, x, [half, half])
    parts = [
        body.Sub(body.Mul(real, cos), body.Mul(imaginary, sin)),
        body.Add(body.Mul(imaginary, cos), body.Mul(real, sin)),
    ]
    if interleaved:
        pairs = body.Concat(*(body.Unsqueeze(part, axes=[4]) for part in parts), axis=4)
        parts = [body.Reshape(pairs, [0, 0, 0, 2 * half])]
    return body.Concat(*parts, body.part(x, 3, 2 * half), axis=3)


@expands("com.microsoft::RotaryEmbedding", is_packed_batching=0, scale=1.0)
def rotary_embedding(
    body: Body,
    x: str,
    positions: str,
    cos: str,
    sin: str,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> str:
    width, rotated, is_split = body.fixed(x, -1), 2 * body.fixed(cos, 1), body.rank(x) == 4
    head_size = width if is_split else width // num_heads if num_heads else rotated
    if rotated != (rotary_embedding_dim or head_size):
        raise NoFormError("has a form only where its caches have a column for each rotated pair")
    y = (
        body.floats(x)
        if is_split
        else _split_heads(body, body.floats(x), width // head_size, width)
    )
    if body.rank(positions) < 2:  # only the first is given
        positions = body.Unsqueeze(body.Add(body.indices(body.size(y, 2)), positions), axes=[0])
    y = _rotated(body, y, (cos, sin), positions, interleaved)
    return body.Cast(y if is_split else _merge_heads(body, y, width), to=body.dtype(x))


def _appended(
    body: Body, past: str, new: str, starts: str, length: str, heads: int, head_size: int
) -> str:
    """Return a cache of `length` rows: `starts` rows of the past, then the new ones, then zeros."""
    pool = body.Pad(body.Concat(*filter(None, (past, new)), axis=2), [0, 0, 0, 0, 0, 0, 1, 0])
    batch, rows, slots = body.size(new), body.size(pool, 2), body.indices(length)
    later = body.plus(body.Sub(slots, starts), past and body.size(past, 2))
    source = body.Where(body.Less(slots, starts), slots, body.smaller(later, body.Sub(rows, 1)))
    first = body.Mul(body.indices(body.Mul(batch, heads)), rows)
    first = body.Reshape(first, body.joined(batch, [heads, 1]))
    flat = body.Reshape(pool, [-1, head_size])
    return body.Gather(flat, body.Add(first, body.Unsqueeze(source, axes=[1])))


def _causal_weights(
    body: Body, scores: str, own: str, ends: str, window: int, window_moves_on: bool, sink: str
) -> str:
    """Return the softmax over the keys up to each query's `own` position, and before its row's end.

    A `sink` is one more score, which only takes a share of the weight.
    """
    if window == 0:
        raise NoFormError("has no form with a window of 0")
    keys, last = body.indices(body.size(scores, 3)), body.smaller(own, body.Sub(ends, 1))
    is_seen = body.Not(body.Greater(keys, body.Unsqueeze(last, axes=[1, 3])))
    if window > 0:
        before = body.Sub(own if window_moves_on else last, window)
        is_seen = body.And(is_seen, body.Greater(keys, body.Unsqueeze(before, axes=[1, 3])))
    scores = body.Where(is_seen, scores, body.number(-math.inf))
    if sink:
        column = body.Expand(sink, body.joined(body.but_last(body.Shape(scores)), [1]))
        return body.part(body.Softmax(body.Concat(scores, column, axis=3), axis=3), 3, 0, -1)
    weights = body.Softmax(scores, axis=3)
    # A window may then hold no key at all.
    return (
        body.Where(is_seen, weights, body.number(0)) if window > 0 and window_moves_on else weights
    )


@expands(
    "com.microsoft::GroupQueryAttention",
    causal=1,
    k_quant_type="NONE",
    v_quant_type="NONE",
    qk_output=0,
    sliding_window_cache=0,
)
def group_query_attention(
    body: Body,
    q: str,
    k: str,
    v: str,
    past_key: str,
    past_value: str,
    last_keys: str,
    total: str,
    cos: str = "",
    sin: str = "",
    positions: str = "",
    score_bias: str = "",
    sinks: str = "",
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
) -> list[str]:
    """Each row of the batch has its own number of keys, and the cache may have room for more."""
    dtype, counts = body.dtype(q), [num_heads, kv_num_heads, kv_num_heads]
    size = body.fixed(q, 2) // (num_heads if k else sum(counts))
    widths, new = [size * count for count in counts], body.size(q, 1)
    parts = zip([q, k, v] if k else _cut(body, q, widths), counts, widths, strict=True)
    q, k, v = (_split_heads(body, body.floats(x), count, width) for x, count, width in parts)

    total = body.Reshape(body.Cast(total, to=TensorProto.INT64), [1])
    ends = body.Add(body.Reshape(body.Cast(last_keys, to=TensorProto.INT64), [-1, 1]), 1)
    is_prompt = body.Equal(new, total)  # which may be padded on the right
    starts = body.Where(is_prompt, 0, body.Sub(ends, new))
    own = body.Add(starts, body.indices(new))
    if positions:  # a prompt counts on from the very first one
        given, first = body.Slice(positions, [0], new, [1]), body.Slice(positions, [0, 0], [1, 1])
        positions = body.Where(is_prompt, body.Add(first, own), given)
    added = body.size(k, 2)  # which is 0 where the cache is another layer's, and complete
    if do_rotary:
        positions = positions or own
        q = _rotated(body, q, (cos, sin), positions, rotary_interleaved)
        k = _rotated(
            body, k, (cos, sin), body.Slice(positions, [0], added, [1]), rotary_interleaved
        )
    kept = body.Where(body.Equal(added, 0), ends, starts)
    length = body.larger(total, body.size(past_key, 2)) if past_key else total
    presents = [
        _appended(body, past, body.Cast(x, to=dtype), kept, length, kv_num_heads, size)
        for past, x in ((past_key, k), (past_value, v))
    ]
    k, v = (body.floats(body.Slice(x, [0], total, [2])) for x in presents)

    # The queries of a group share their keys, so they are stacked and nothing is repeated.
    stacked = body.joined([0, kv_num_heads], body.Mul(new, num_heads // kv_num_heads))
    scores = _scores(body, body.Reshape(q, body.joined(stacked, [size])), k, scale, size)
    scores = body.Reshape(scores, body.joined([0, num_heads], new, total))
    if softcap > 0:
        cap = body.number(softcap)
        scores = body.Mul(body.Tanh(body.Div(scores, cap)), cap)
    scores = body.plus(scores, score_bias and body.floats(body.Slice(score_bias, [0], total, [3])))
    sink = body.Reshape(body.floats(sinks), [-1, 1, 1]) if sinks else ""
    sink = sink or (body.number(0) if smooth_softmax == 1 else "")
    # The kernel has two ways, which differ in where the window of a padded query lies.
    window_moves_on = dtype == TensorProto.FLOAT and not (softcap or sink)
    weights = _causal_weights(body, scores, own, ends, local_window_size, window_moves_on, sink)
    y = body.MatMul(body.Reshape(weights, body.joined(stacked, total)), v)
    y = body.Reshape(y, body.joined([0, num_heads], new, [size]))
    return [body.Cast(_merge_heads(body, y, widths[0]), to=dtype), *presents]

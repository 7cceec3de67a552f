"""The forms of the attentions and the rotary embedding, against their kernels."""

import numpy as np
import pytest

from tests.ops.microsoft.cases import i32
from tests.ops.microsoft.forms import (
    F32,
    I8,
    SIZES,
    U8,
    Fed,
    assert_form,
    codes,
    floats,
    opsets,
    real,
    rows,
    tokens,
    weight,
)
from tests.support import f32, i64, rand

pytestmark = pytest.mark.sampled(5)


def mask_of(kind, batch, length, total):
    """The first row of the batch is padded, and the second is masked wholly."""
    ends = i32([max(total - 1, 0), 0][:batch])
    flags = i32(np.arange(total) < ends[:, None])
    return {
        "ends": ends,
        "ends and starts": i32([*ends, *[1] * batch]),
        "offsets": i32([*ends, *[1] * (2 * batch + 2)]),
        "keys": flags,
        "one column": flags[:, :1],
        "pairs": flags[:, None] * i32(rand(batch, length, total) > 0),
    }[kind]


def masks(kind, past, sizes):
    return kind and Fed(*(mask_of(kind, b, s, s + past) for b, s in sizes))


# A wholly masked row has scores near -10000, where float32 has steps of 1e-3.
MASKED = 2e-3


@opsets
@pytest.mark.parametrize(
    "mask", [None, "ends", "ends and starts", "offsets", "keys", "one column", "pairs"]
)
@pytest.mark.parametrize("is_causal", [0, 1])
def test_attention(opset, mask, is_causal):
    past = Fed(*(rand(2, b, 2, 2, 4) for b, _ in SIZES)) if is_causal else None
    operands = [rows(F32, 6), rand(6, 24) / 3, rand(24), masks(mask, 2 * is_causal, SIZES), past]
    results = "y present" if is_causal else "y"
    assert_form(
        "Attention",
        operands,
        opset,
        results,
        MASKED if mask else 2e-5,
        num_heads=2,
        unidirectional=is_causal,
    )


@floats
def test_attention_with_its_other_options(dtype):
    bias = Fed(*(real(dtype, 1, 2, s, s) for _, s in SIZES))
    operands = [
        rows(dtype, 6),
        real(dtype, 6, 22) / 3,
        real(dtype, 22),
        masks("keys", 0, SIZES),
        None,
        bias,
    ]
    assert_form(
        "Attention",
        operands,
        17,
        num_heads=2,
        qkv_hidden_sizes=[8, 8, 6],
        scale=0.3,
        mask_filter_value=-3.0,
    )


@pytest.mark.parametrize("kind", [U8, I8])
@pytest.mark.parametrize("is_full", [0, 1])
def test_quantized_attention(kind, is_full):
    w, scale, zero = weight(kind, 6, 24, is_full)
    sizes = SIZES[:2]  # an empty input kills the kernel
    past = Fed(*(rand(2, b, 2, 2, 4) for b, _ in sizes))
    operands = [
        rows(U8, 6, sizes),
        w,
        rand(24),
        f32(0.01),
        scale,
        *[masks("ends", 2, sizes), U8(120), zero, past] * is_full,
    ]
    assert_form(
        "QAttention",
        operands,
        11,
        "y present" if is_full else "y",
        MASKED,
        num_heads=2,
        unidirectional=is_full,
    )


@floats
@pytest.mark.parametrize("mask", [None, "ends", "offsets", "keys", "pairs"])
@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("past", [None, 0, 2])
def test_multi_head_attention(dtype, mask, is_causal, past):
    sizes = SIZES
    cache = [
        Fed(*(real(dtype, b, 2, past, 4, seed=k) for b, _ in sizes))
        for k in (0, 1)
        if past is not None
    ]
    bias = (
        Fed(*(real(dtype, b, 1, s, s + (past or 0)) for b, s in sizes)) if mask == "keys" else None
    )
    operands = [
        *(rows(dtype, 8, sizes, k) for k in range(3)),
        real(dtype, 24) if mask else None,
        masks(mask, past or 0, sizes),
        bias,
        *cache,
    ]
    assert_form(
        "MultiHeadAttention",
        operands,
        14,
        "y k v" if cache else "y",
        MASKED if mask else 2e-5,
        num_heads=2,
        unidirectional=is_causal,
    )


@pytest.mark.parametrize("is_causal", [0, 1])
@pytest.mark.parametrize("is_split", [False, True])
def test_cross_attention(is_causal, is_split):
    widths = 8, 8 if is_split else 6
    k, v = (
        Fed(*(rand(b, *((2, 5, 4) if is_split else (5, w)), seed=n) for b, _ in SIZES[:2]))
        for n, w in enumerate(widths)
    )
    assert_form(
        "MultiHeadAttention",
        [rows(F32, 8, SIZES[:2]), k, v, rand(8 + sum(widths))],
        11,
        num_heads=2,
        scale=0.4,
        unidirectional=is_causal,
    )


@floats
@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize("is_partial", [False, True])
def test_rotary_embedding(dtype, interleaved, is_split, is_partial):
    x = Fed(*(real(dtype, b, 2, s, 8) for b, s in SIZES)) if is_split else rows(dtype, 16)
    positions = Fed(
        *(i64([2]) if is_partial else ids.astype(np.int64) for ids in tokens(9, 0).values)
    )
    caches = [real(dtype, 9, 2 if is_partial else 4, seed=k) for k in (0, 1)]
    attributes = {"num_heads": 2, "rotary_embedding_dim": 4} if is_partial else {}
    assert_form(
        "RotaryEmbedding",
        [x, positions, *caches],
        11 + 12 * interleaved,
        interleaved=interleaved,
        **attributes,
    )


# The new tokens, the rows of the cache, and the tokens that each row of the batch has in the end.
STEPS = [
    (5, 0, [5, 2, 1]),  # a padded prompt
    (5, 8, [5, 3]),  # a prompt into a cache with room
    (1, 0, [1]),
    (1, 5, [6, 3, 2]),
    (1, 8, [6, 3]),
    (3, 4, [7]),  # a second prompt
    (3, 9, [7]),
]


@floats
@pytest.mark.parametrize(
    ("extra", "attributes"),
    [
        ("", {}),
        ("packed", {"scale": 0.2}),
        ("rotary", {"do_rotary": 1}),
        ("packed rotary", {"do_rotary": 1, "rotary_interleaved": 1}),
        ("rotary positions", {"do_rotary": 1}),
        ("", {"local_window_size": 2}),
        ("", {"local_window_size": 1}),
        ("bias", {"softcap": 1.5}),
        ("bias", {"local_window_size": 2}),
        ("", {"local_window_size": 2, "softcap": 2.0}),
        ("", {"smooth_softmax": 1}),
        ("sinks", {"local_window_size": 3}),
        ("uncached", {}),
    ],
)
def test_group_query_attention(dtype, extra, attributes):
    steps = [step for step in STEPS if not step[1]] if extra == "uncached" else STEPS
    sizes = [(len(ends), new) for new, _, ends in steps]
    qkv = (
        [rows(dtype, 256, sizes), None, None]
        if "packed" in extra
        else [rows(dtype, w, sizes, k) for k, w in enumerate((128, 64, 64))]
    )
    cache = [
        Fed(*(real(dtype, len(ends), 2, room, 32, seed=k) for _, room, ends in steps))
        for k in (0, 1)
    ]
    optional = [
        *(
            real(dtype, 12, 8 if "packed" in extra else 16, seed=k) if "rotary" in extra else None
            for k in (0, 1)
        ),
        Fed(*(np.abs(codes(np.int64, *size, most=9)) for size in sizes))
        if "positions" in extra
        else None,
        Fed(*(real(dtype, 1, 4, new, max(ends)) for new, _, ends in steps))
        if extra == "bias"
        else None,
        real(dtype, 4) if extra == "sinks" else None,
    ]
    lengths = (
        Fed(*(i32(ends) - 1 for *_, ends in steps)),
        Fed(*(i32(max(ends)) for *_, ends in steps)),
    )
    operands = [*qkv, *([None] * 2 if extra == "uncached" else cache), *lengths, *optional]
    assert_form(
        "GroupQueryAttention",
        operands,
        11 if dtype is F32 else 21,
        "y k v",
        num_heads=4,
        kv_num_heads=2,
        **attributes,
    )


@pytest.mark.parametrize(("new", "room", "total"), [(3, 3, 3), (1, 4, 4), (2, 6, 5)])
def test_group_query_attention_on_the_cache_of_another_layer(new, room, total):
    none, cache = Fed(rand(1, 0, 16)), [Fed(rand(1, 1, room, 16, seed=k)) for k in (0, 1)]
    operands = [Fed(rand(1, new, 32)), none, none, *cache, Fed(i32([total - 1])), Fed(i32(total))]
    operands += [rand(9, 8), rand(9, 8, seed=1)]
    assert_form(
        "GroupQueryAttention", operands, 14, "y k v", num_heads=2, kv_num_heads=1, do_rotary=1
    )

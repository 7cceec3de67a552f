import numpy as np
import pytest

from onnxopt.testing import untied_feeds
from tests.rules.harness import accepted, parse, typed
from tests.support import INF, NAN, assert_holds, f32, feeds_for, ops

LOWEST = np.finfo(np.float32).min
CONSTANTS = {"lowest": f32(LOWEST), "never": f32(-INF)}
PLAIN = "float[B,4,S,8] q, float[B,4,T,8] k, float[B,4,T,6] v"
SCORES = "t = Transpose<perm=[0,1,3,2]>(k)  p = MatMul(q, t)  s = Div(p, 2.8)"
MIX = "w = Softmax<axis=-1>(m)  y = MatMul(w, v)"
TOKENS = "float[B,S,32] x, bool[B,S] keep"
PADDING = "flags = Unsqueeze(keep, [1,2])  mask = Where(flags, 0.0, lowest)"


def heads(name, count, perm="0,2,1,3"):
    return f"""{name}0 = MatMul(x, W32x{8 * count}{name})  {name}1 = Reshape({name}0, [0,0,{count},8])
        {name} = Transpose<perm=[{perm}]>({name}1)"""


def repeated(name, result):
    return f"""{name}u = Unsqueeze({name}, [2])  {name}e = Expand({name}u, [1,1,2,1,1])
        {name}n = Shape<start=2>({name})  {name}s = Concat<axis=0>([0,4], {name}n)  {result} = Reshape({name}e, {name}s)"""


def merged(values="v", weights="w"):
    return f"o = MatMul({weights}, {values})  r = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(r, [0,0,32])"


def recomposed(inputs, body, feeds=None, **options):
    original = typed(parse(inputs, body, 23, **CONSTANTS))
    return ops(assert_holds(original, feeds, options={"opset": 23, **options}))


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (PLAIN, f"{SCORES}  m = Identity(s)"),
        (PLAIN + ", float[B,1,1,T] mask", f"{SCORES}  m = Add(mask, s)"),
        (PLAIN + ", float[S,T] mask", f"{SCORES}  m = Add(s, mask)"),
        (PLAIN + ", float[4,S,1] mask", f"{SCORES}  m = Add(s, mask)"),
        (
            PLAIN + ", bool[S,T] c, float[B,4,S,T] bias",
            f"{SCORES}  b = Add(s, bias)  m = Where(c, lowest, b)",
        ),
        (
            PLAIN,
            "a = Mul(q, 0.6)  t = Transpose<perm=[0,1,3,2]>(k)  b = Mul(t, 0.6)  m = MatMul(a, b)",
        ),
        ("float[B,4,S,8] q, float[B,1,8,T] k, float[B,1,T,6] v", "m = MatMul(q, k)"),
        (
            "float[B,S,8] q, float[B,8,T] k, float[B,T,6] v, float[B,S,T] mask",
            "s = MatMul(q, k)  m = Add(s, mask)",
        ),
    ],
)
def test_forms_of_scale_and_mask(inputs, body):
    found = recomposed(inputs, f"{body}  {MIX}")
    assert found["Attention"] == 1
    assert not {"Softmax", "MatMul"} & set(found)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (PLAIN, f"{SCORES}  w = Softmax<axis=2>(s)  y = MatMul(w, v)"),
        (PLAIN, f"{SCORES}  y2 = Softmax(s)  y = MatMul(y2, v)"),
        (PLAIN, f"{SCORES}  m = Tanh(s)  {MIX}"),
        (PLAIN, f"{SCORES}  m = Mul(s, -1.0)  {MIX}"),
        (PLAIN + ", bool[S,T] c", f"{SCORES}  m = Where(c, s, -10.0)  {MIX}"),
        (PLAIN + ", float[S,T] mask", f"{SCORES}  a = Add(s, mask)  m = Mul(a, 0.5)  {MIX}"),
        ("float16[B,S,S] x", "s = MatMul(x, x)  m = Add(s, x)  w = Softmax(m)  y = MatMul(w, x)"),
        (PLAIN.replace("[B,4,S", "[1,4,S"), f"{SCORES}  m = Identity(s)  {MIX}"),
        (PLAIN.replace("B", "1") + ", float[B,1,S,T] mask", f"{SCORES}  m = Add(s, mask)  {MIX}"),
    ],
)
def test_near_misses_stay(inputs, body):
    assert "Attention" not in recomposed(inputs, body)


def test_without_the_opset_flag_an_empty_batch_still_runs():
    original = typed(parse(PLAIN, f"{SCORES}  m = Identity(s)  {MIX}", 23))
    assert "Attention" not in ops(assert_holds(original, feeds_for(original, [(0, 2, 3)])))


def padded_feeds():
    keep = np.array([[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0]], bool)
    return [{"x": f32(np.random.default_rng(0).standard_normal((3, 4, 32))) / 8, "keep": keep}]


def test_heads_are_absorbed_and_wholly_masked_rows_are_still_averaged():
    body = f"""{heads("q", 4)}  {heads("k", 4, "0,2,3,1")}  {heads("v", 4)}  {PADDING}
        s = MatMul(q, k)  m = Add(s, mask)  w = Softmax(m)  {merged()}"""
    found = recomposed(TOKENS, body, padded_feeds())
    assert found["Attention"] == 1
    assert not {"Transpose", "Reshape"} & set(found)


def test_a_mask_from_outside_may_hold_the_lowest_float_beside_minus_infinity():
    original = typed(parse(PLAIN + ", float[S,T] mask", f"{SCORES}  m = Add(s, mask)  {MIX}", 23))
    (feed,) = feeds_for(original, [(2, 3, 3)])
    feed["mask"] = f32([[LOWEST] * 3, [LOWEST, -INF, LOWEST], [0, LOWEST, -INF]])
    assert ops(assert_holds(original, [feed], options={"opset": 23}))["Attention"] == 1


@pytest.mark.parametrize("guard", ["w = Identity(p)", "bad = IsNaN(p)  w = Where(bad, 0.0, p)"])
def test_grouped_heads_and_a_cache_are_absorbed(guard):
    inputs = "float[B,S,32] x, float[B,2,P,8] old_k, float[B,2,P,8] old_v"
    body = f"""{heads("q", 4)}  {heads("k", 2)}  {heads("v", 2)}
        y2 = Concat<axis=2>(old_k, k)  y3 = Concat<axis=-2>(old_v, v)  {repeated("y2", "keys")}  {repeated("y3", "values")}
        t = Transpose<perm=[0,1,3,2]>(keys)  s = MatMul(q, t)  m = Mul(s, 0.01)  p = Softmax(m)  {guard}  {merged("values")}"""
    original = typed(parse(inputs, body, 23))
    feeds = list(feeds_for(original, [(2, 3, 5), (1, 1, 4), (2, 3, 0)]))
    feeds[0]["old_v"][0, 1, 2, 3] = feeds[0]["old_k"][1, 0, 0, 0] = NAN
    found = ops(assert_holds(original, feeds, options={"opset": 23}))
    assert (found["MatMul"], found["Attention"]) == (3, 1)
    assert not {"Concat", "Expand", "Transpose"} & set(found)


@pytest.mark.parametrize(
    ("inputs", "body"),
    [
        (PLAIN + ", float[B,1,S,T] mask", f"{SCORES}  m = Add(s, mask)  {MIX}"),
        (
            TOKENS,
            f"""{heads("q", 4)}  {heads("k", 4, "0,2,3,1")}  {heads("v", 4)}  {PADDING}
            s = MatMul(q, k)  m = Add(s, mask)  w = Softmax(m)  {merged()}""",
        ),
    ],
)
def test_dims_of_one_name_may_broadcast(inputs, body):
    original = typed(parse(inputs, body, 23, **CONSTANTS))
    feeds = list(accepted(original, untied_feeds(original)))
    assert len(feeds) > 4
    assert recomposed(inputs, body, feeds)["Attention"] == 1


def test_stored_keys_are_not_copied_for_a_few_queries():
    inputs = "float[B,S,32] x, float[B,4,T,8] k, float[B,4,T,8] v"
    body = f"{heads('q', 4)}  {SCORES}  m = Identity(s)  {MIX}"
    assert "Attention" not in recomposed(inputs, body)
    assert recomposed(inputs, body, trust_dim_names=True)["Attention"] == 1


def test_heads_that_are_tiled_instead_of_repeated_are_not_taken_for_groups():
    inputs = "float[B,4,3,8] q, float[B,2,3,8] old"
    body = f"""u = Unsqueeze(old, [1])  e = Expand(u, [1,2,1,1,1])  k = Reshape(e, [0,4,3,8])  v = Identity(k)
        {SCORES}  m = Identity(s)  {MIX}"""
    assert recomposed(inputs, body, trust_dim_names=True)["Expand"] == 1


@pytest.mark.parametrize("poisoned", [None, "q", "k", "v"])
def test_a_guard_against_nan_weights_keeps_its_effect(poisoned):
    body = f"""{SCORES}  mask = Where(keep, 0.0, never)  m = Add(s, mask)  p2 = Softmax(m)
        bad = IsNaN(p2)  w = Where(bad, 0.0, p2)  y = MatMul(w, v)"""
    original = typed(parse(PLAIN + ", bool[S,T] keep", body, 23, **CONSTANTS))
    (feed,) = feeds_for(original, [(2, 3, 3)])
    feed["keep"] = np.tri(3, k=-1, dtype=bool)  # the first row is wholly masked
    if poisoned:
        feed[poisoned][0, 1, 1, 2] = NAN
    assert ops(assert_holds(original, [feed], options={"opset": 23}))["Attention"] == 1

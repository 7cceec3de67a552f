import numpy as np
import pytest

from onnxopt.testing import untied_feeds
from tests.rules.harness import Case, accepted, each, parse, typed
from tests.support import assert_holds, assert_same, feeds_for, ops, optimized, rand, session

RULE = "multiply_without_repeat"
STATIC = "float[2,6,3,4] q, float[2,2,5,4] k"
GROUPS = "u = Unsqueeze(k, [2])  e = Expand(u, [1,1,3,1,1])  r = Reshape(e, [2,6,5,4])"
SCORES = "t = Transpose<perm=[0,1,3,2]>(r)  y = MatMul(q, t)"
FOLDED = """t = Transpose<perm=[0,1,3,2]>(k)  f = Reshape(q, [0,2,9,0])  p = MatMul(f, t)
    y = Reshape(p, [0,6,3,0])"""
TILED = """u = Unsqueeze(k, [1])  t = Transpose<perm=[0,1,2,4,3]>(u)  f = Reshape(q, [2,3,2,3,4])
    p = MatMul(f, t)  y = Reshape(p, [2,6,3,5])"""

CASES = [
    Case(RULE, STATIC, f"{GROUPS}  {SCORES}", FOLDED),
    Case(RULE, STATIC, f"{GROUPS.replace('Expand', 'Tile')}  {SCORES}", FOLDED),
    Case(RULE, STATIC, f"r = Gather<axis=1>(k, [0,0,0,1,1,1])  {SCORES}", FOLDED),
    Case(RULE, STATIC, f"r = Gather<axis=1>(k, [0,1,0,1,0,1])  {SCORES}", TILED),
    Case(RULE, STATIC, f"r = Concat<axis=1>(k, k, k)  {SCORES}", TILED),
    Case(RULE, STATIC, f"r = Tile(k, [1,3,1,1])  {SCORES}", TILED),
    Case(
        RULE,
        STATIC,
        f"""{GROUPS}  t = Transpose<perm=[0,1,3,2]>(r)  s = Mul(t, 0.5)  p = MatMul(q, s)
        y = Div(p, 3.0)""",
        """t = Transpose<perm=[0,1,3,2]>(k)  s = Mul(t, 0.5)  f = Reshape(q, [0,2,9,0])
        p = MatMul(f, s)  d = Div(p, 3.0)  y = Reshape(d, [0,6,3,0])""",
    ),
    Case(
        RULE,
        "float[B,6,S,4] q, float[B,1,T,4] k",
        f"r = Expand(k, [1,6,1,1])  {SCORES}",
        "t = Transpose<perm=[0,1,3,2]>(k)  y = MatMul(q, t)",
    ),
    Case(RULE, STATIC, f"r = Gather<axis=1>(k, [0,0,1,1,1,0])  {SCORES}"),
    Case(RULE, STATIC, f"n = Neg(k)  r = Concat<axis=1>(k, n, k)  {SCORES}"),
    Case(RULE, STATIC, f"{GROUPS}  {SCORES}  y2 = Relu(r)"),
    Case(RULE, STATIC, f"{GROUPS.replace('r =', 'g =')}  r = Mul(g, W6x1x1)  {SCORES}"),
    Case(RULE, "float[2,2,3,4] q, float[2,2,5,4] k", f"r = Tile(k, [1,1,3,1])  {SCORES}"),
    Case(RULE, "float[2,1,3,4] q, float[2,2,5,4] k", f"{GROUPS}  {SCORES}"),
    # The copies are of the rows, which the Reshape then deals out to the heads.
    Case(
        RULE,
        STATIC,
        f"u = Unsqueeze(k, [3])  e = Expand(u, [1,1,1,3,1])  r = Reshape(e, [2,6,5,4])  {SCORES}",
    ),
]


@each(CASES)
def test_repeats(case):
    case.check()


def repeated(name, sizes, allowzero):
    """As the exporters write it, with the batch and the steps taken from `sizes`."""
    return f"""{name}z = Shape({sizes})  {name}b = Gather({name}z, [0])  {name}n = Gather({name}z, [2])
        {name}u = Unsqueeze({name}, [2])  {name}w = Concat<axis=0>({name}b, [2,3], {name}n, [4])
        {name}e = Expand({name}u, {name}w)  {name}s = Concat<axis=0>({name}b, [6], {name}n, [4])
        {name}r = Reshape<allowzero={allowzero}>({name}e, {name}s)"""


ATTENTION = """t = Transpose<perm=[0,1,3,2]>(kr)  p = MatMul(q, t)  m = Mul(p, 0.5)
    w = Softmax<axis=-1>(m)  y = MatMul(w, vr)"""


@pytest.mark.parametrize("opset", [14, 18])
@pytest.mark.parametrize(("sizes", "allowzero"), [("v", 0), ("v", 1), ("k", 1)])
def test_empty_and_broadcast_batches_and_caches(sizes, allowzero, opset):
    inputs = "float[B,6,S,4] q, float[B,2,T,4] k, float[B,2,T,4] v"
    body = f"{repeated('k', 'k', allowzero)}  {repeated('v', sizes, allowzero)}  {ATTENTION}"
    original = typed(parse(inputs, f"{body}  y2 = Neg(m)", opset))
    result = assert_holds(original, accepted(original, untied_feeds(original)))
    assert ops(result)["Expand"] == (sizes == "k")  # which makes one copy, to broadcast
    rows = np.ndindex(3, 2, 3, 3, 3, 3)
    feeds = (
        {"q": rand(a, 6, s, 4), "k": rand(b, 2, t, 4), "v": rand(c, 2, u, 4, seed=1)}
        for a, s, b, t, c, u in rows
    )
    before, after = session(original), session(result)
    for feed in accepted(original, feeds):
        assert_same(before.run(None, feed), after.run(None, feed))


@pytest.mark.parametrize("allowzero", [0, 1])
@pytest.mark.parametrize(("batch", "steps", "keys"), ["BST", "B1T", "215", "235"])
@pytest.mark.parametrize("end", ["", "x = Transpose<perm=[0,2,1,3]>(o)  y = Reshape(x, [0,0,24])"])
def test_attention_is_recomposed_in_a_later_run(batch, steps, keys, allowzero, end):
    cache = f"float[{batch},2,{keys},4]"
    inputs = f"float[{batch},6,{steps},4] q, {cache} k, {cache} v"
    mixing = ATTENTION.replace("y =", "o =") if end else ATTENTION
    body = f"{repeated('k', 'k', allowzero)}  {repeated('v', 'v', allowzero)}  {mixing}  {end}"
    original = typed(parse(inputs, body, 23))
    first = optimized(original, trust_dim_names=True)
    assert not {"Attention", "Expand"} & set(ops(first))
    feeds = feeds_for(original, [(2, 3, 5), (1, 1, 1)])
    found = ops(assert_holds(first, feeds, options={"opset": 23, "trust_dim_names": True}))
    assert found["Attention"] == 1
    assert not {"Expand", "MatMul", "Mul", "Softmax"} & set(found)

"""Permutes that are written with Split, or that a Split undoes."""

import numpy as np
import pytest

import onnxopt
from tests.jagged.test_optimizing import FIXED, graph
from tests.rules.harness import parse
from tests.support import assert_holds, model, ops

SIZES = "sizes = ReduceSum<keepdims=0>(lengths, [1])"
PERMUTE = "l, v, w = P([2, 0, 1], lengths, values, weights)"
USE = "y = Neg(a)  y2 = Abs(b)  y3 = Neg(c)  y4 = Identity(l)"
PICKED = f"""{SIZES}  s0, s1, s2 = Split(sizes, [1, 1, 1])  k = Gather(s2, 0)  first = Reshape(k, [-1])
    cuts = Concat<axis=0>(first, s0, s1)"""


def optimize(body, inputs=FIXED, **options):
    subject, feed = graph(inputs, body)
    return ops(assert_holds(subject, [feed], exact=True, options=options))


@pytest.mark.parametrize(
    "body",
    [
        f"{PERMUTE}  {PICKED}  a, b, c = Split(v, cuts)  {USE}",
        f"{PERMUTE}  cuts = ReduceSum<keepdims=0>(l, [-1])  a, b, c = Split(v, cuts)  {USE}",
        f"{PERMUTE}  {PICKED}  a, b, unused = Split(v, cuts)  c, d, e = Split(w, cuts)  {USE}",
        f"l, v = P([2, 2, 0], lengths, values)  {SIZES}  cuts = Gather(sizes, [2, 2, 0])  a, b, c = Split(v, cuts)  {USE}",
        f"{SIZES}  l, v = P([2, 0, 1], sizes, values)  cuts = Gather(sizes, [2, 0, 1])  a, b, c = Split(v, cuts)  {USE}",
        f"{SIZES}  l, v = P([2, 0, 1], sizes, values)  a, b, c = Split(v, l)  {USE}",
    ],
)  # fmt: skip
def test_a_permute_that_is_only_split_by_key_disappears(body):
    assert "JaggedPermute" not in optimize(body)


@pytest.mark.parametrize(
    "body",
    [
        f"{PERMUTE}  {SIZES}  a, b, c = Split(v, sizes)  {USE}",
        f"{PERMUTE}  {SIZES}  cuts = Gather(sizes, [2, 1, 0])  a, b, c = Split(v, cuts)  {USE}",
        f"{PERMUTE}  {PICKED}  a, b, c = Split(v, cuts)  {USE}  y5 = Neg(w)",
        f"{PERMUTE}  cuts = ReduceSum<keepdims=0>(l, [0])  a, b = Split(v, cuts)  y = Neg(a)  y2 = Neg(b)",
    ],
    ids=["by the old sizes", "in another order", "and read whole", "by sample"],
)  # fmt: skip
def test_any_other_permute_stays(body):
    assert optimize(body)["JaggedPermute"] == 1


@pytest.mark.parametrize(("lists", "batch"), [("L", "B"), ("3", "B"), ("192", "B"), ("L", "64")])
def test_lengths_that_are_reshaped_twice_beside_a_dense_input(lists, batch):
    subject = parse(
        f"int64[{lists}] lengths, int64[N] values, float[{batch},3] dense",
        f"""one = Reshape<allowzero=1>(lengths, [3, -1])  other = Reshape(lengths, [3, -1])
        l, v = ai.onnxopt.JaggedPermute([2, 0, 1], one, values)  {PICKED.replace("lengths", "other")}
        a, b, c = Split(v, cuts)  y = Neg(a)  t = Transpose(l)  f = Cast<to=1>(t)  y2 = Concat<axis=1>(f, dense)""",
    )
    onnxopt.jagged.add_bodies(subject)
    result = onnxopt.optimize(subject, require_verified=True)
    assert result.report["verification"]["detail"] == "on 4 generated inputs"
    assert "JaggedPermute" not in ops(result.model)


def test_hundreds_of_keys():
    keys = range(300)
    order, parts = np.random.default_rng(0).permutation(300), ", ".join(f"k{key}" for key in keys)
    subject = model(
        f"""(int64[300,B] lengths, int64[N] values) => (int64[?] y) {{
        l, v = ai.onnxopt.JaggedPermute(order, lengths, values)  sizes = ReduceSum<keepdims=0>(lengths, one)
        cuts = Gather(sizes, order)  {parts} = Split(v, cuts)  y = Neg(k7) }}""",
        order=order,
        one=np.array([1]),
    )
    onnxopt.jagged.add_bodies(subject)
    result = onnxopt.optimize(subject, require_verified=True)
    assert ops(result.model) == {"ReduceSum": 1, "Split": 1, "Neg": 1}


WRITTEN_OUT = f"{SIZES}  a, b, c = Split(values, sizes)  y = Concat<axis=0>(c, a, c)"


def test_split_and_concat_become_a_permute_only_on_request():
    assert optimize(WRITTEN_OUT, custom_ops=True) == {"ReduceSum": 1, "JaggedPermute": 1}
    assert optimize(WRITTEN_OUT) == {"ReduceSum": 1, "Split": 1, "Concat": 1}
    report = onnxopt.optimize(graph(FIXED, WRITTEN_OUT)[0], require_verified=True).report
    assert "--custom-ops would turn 1 jagged permute of" in report["notes"][0]


@pytest.mark.parametrize(
    "body",
    [
        WRITTEN_OUT + "  y2 = Neg(b)",
        WRITTEN_OUT.replace("(c, a, c)", "(c, a, values)"),
        WRITTEN_OUT.replace("a, b, c = Split(values", "text = Cast<to=8>(values)  a, b, c = Split(text").replace("y =", "j =") + "  y = Cast<to=7>(j)",
        "m = Unsqueeze(values, [0])  " + WRITTEN_OUT.replace("Split(values", "Split<axis=1>(m").replace("axis=0", "axis=1"),
    ],
    ids=["a part is read", "a stranger is joined", "strings", "another axis"],
)  # fmt: skip
def test_other_splits_stay(body):
    assert "JaggedPermute" not in optimize(body, custom_ops=True)

"""Decoders are checked as generation uses them."""

from itertools import pairwise

import numpy as np
import pytest

import onnxopt
from onnxopt.storage.reader import read_model
from onnxopt.verification.inputs.signature import read_signature
from onnxopt.verification.isolation import worker
from onnxopt.verification.reference import Reference
from onnxopt.verification.verdict import Settings
from tests.support import f32, i64, model, rand

AS_USED = "with an empty cache and a filled one, and for 3 steps on each model's own cache"
CONSTANTS = {
    "table": rand(50, 8), "places": rand(600, 8), "wk": rand(8, 8, seed=1) / 3, "wv": rand(8, 8, seed=2),
    "one": f32(1), "zero": f32(0), "hidden": f32(-1e9), "axis": i64([1]), "none": i64([0]),
}  # fmt: skip


def attend(out, q, keys, values, mask):
    return f"""{out}_t = Transpose<perm=[0,2,1]>({keys})  {out}_s = MatMul({q}, {out}_t)
        {out}_f = Cast<to=1>({mask})  {out}_n = Sub(one, {out}_f)  {out}_h = Mul({out}_n, hidden)
        {out}_u = Unsqueeze({out}_h, axis)  {out}_m = Add({out}_s, {out}_u)
        {out}_p = Softmax({out}_m)  {out} = MatMul({out}_p, {values})"""


def cached(
    end="logits = Identity(y)",
    key="present_key = Identity(keys)",
    order=("key", "value"),
    dims=("S", "P", "T"),
):
    """A decoder with a mask and positions. The arguments are the places for a fault."""
    tokens, past, total = dims
    presents = ", ".join(f"float[B,?,8] present_{name}" for name in order)
    return model(
        f"""(int64[B,{tokens}] ids, int64[B,{total}] mask, int64[B,{tokens}] position_ids,
        float[B,{past},8] past_key, float[B,{past},8] past_value) => (float[B,?,8] logits, {presents}) {{
        e = Gather(table, ids)  p = Gather(places, position_ids)  x = Add(e, p)
        k = MatMul(x, wk)  v = MatMul(x, wv)
        keys = Concat<axis=1>(past_key, k)  present_value = Concat<axis=1>(past_value, v)
        {attend("y", "x", "keys", "present_value", "mask")}  {end}  {key} }}""",
        **CONSTANTS,
    )


def merged(with_cache="tl = Identity(ta)", without="el = Identity(ea)"):
    """The decoder of an encoder's states, with the two branches and the placeholder of optimum."""
    return model(
        f"""(int64[B,S] ids, float[B,E,8] encoder_states, int64[B,E] encoder_mask, float[B,P,8] past_decoder,
        float[B,E,8] past_encoder, bool[1] use_cache_branch)
        => (float[B,S,8] logits, float[B,?,8] present_decoder, float[?,?,8] present_encoder) {{
        logits, present_decoder, present_encoder = If(use_cache_branch) <
        then_branch = t () => (float[B,S,8] tl, float[B,?,8] td, float[?,?,8] te) {{
            tx = Gather(table, ids)  tk = MatMul(tx, wk)  td = Concat<axis=1>(past_decoder, tk)
            tm = ReduceMean(td, axis)  tq = Add(tx, tm)  {attend("ta", "tq", "past_encoder", "past_encoder", "encoder_mask")}
            {with_cache}  te = Constant<value=float[0,1,8] {{}}>() }},
        else_branch = e () => (float[B,S,8] el, float[B,?,8] ed, float[?,?,8] ee) {{
            ex = Gather(table, ids)  ed = MatMul(ex, wk)  ee = MatMul(encoder_states, wv)
            em = ReduceMean(ed, axis)  eq = Add(ex, em)  {attend("ea", "eq", "ee", "ee", "encoder_mask")}
            {without} }}> }}""",
        **CONSTANTS,
    )


def generation(source, **settings):
    """Return the input that the steps start from, and those of the steps."""
    signature = read_signature(read_model(source)[0])
    with worker(True) as remote:
        trials = Reference(remote, source, 0, signature, Settings(**settings)).trials
    steps = [trial for trial in trials if trial.fed_back]
    return [next(iter(steps[0].fed_back.values()))[0], *steps]


def presents(text):
    return read_signature(read_model(model(text))[0]).hints.decoder.presents


class TestPairing:
    def test_dataflow_counts_for_more_than_names_and_order(self):
        assert presents(
            """(float[B,P,4] past_0, float[B,P,4] past_1, float[B,S,4] x) => (present_0, present_1) {
            present_0 = Concat<axis=1>(past_1, x)  c = Concat<axis=1>(past_0, x)  present_1 = Identity(c) }"""
        ) == {"past_1": "present_0", "past_0": "present_1"}

    @pytest.mark.parametrize(
        ("outputs", "width", "paired"),
        [(("present_1", "present_0"), 4, (1, 0)), (("a", "b"), 4, (0, 1)), (("a", "b"), 6, (0, 1))],
    )
    def test_names_and_then_shapes_pair_what_dataflow_cannot(self, outputs, width, paired):
        first, second = outputs
        assert presents(
            f"""(float[B,P,4] past_0, float[B,P,{width}] past_1, float[B,S,4] x, float[B,S,{width}] z)
            => (float[B,S,9] y, float[B,T,4] {first}, float[B,T,{width}] {second}) {{
            c = Concat<axis=1>(past_0, x)  d = Concat<axis=1>(past_1, z)  {first} = Relu(c)  {second} = Relu(d)  y = Neg(x) }}"""
        ) == {f"past_{i}": outputs[k] for i, k in enumerate(paired)}


class TestSteps:
    def test_the_mask_the_positions_and_the_cache_grow(self):
        trials = generation(cached())
        assert [t.feed["past_key"].shape[1] for t in trials] == [0, 5, 6, 7]
        assert [t.feed["position_ids"][0].tolist() for t in trials] == [
            [0, 1, 2, 3, 4],
            [5],
            [6],
            [7],
        ]
        assert trials[-1].feed["mask"].tolist() == [[1] * 8, [0, 0, *[1] * 6]]
        for before, after in pairwise(trials):
            np.testing.assert_array_equal(
                after.feed["past_value"], before.expected["present_value"]
            )

    def test_a_merged_decoder_keeps_the_encoders_cache_from_its_first_step(self):
        first, *steps = generation(merged())
        assert not first.feed["use_cache_branch"]
        assert first.feed["past_decoder"].shape == first.feed["past_encoder"].shape == (2, 0, 8)
        assert len(steps) == 3
        for step in steps:
            assert step.feed["use_cache_branch"] and step.feed["ids"].shape == (2, 1)
            np.testing.assert_array_equal(
                step.feed["past_encoder"], first.expected["present_encoder"]
            )
            np.testing.assert_array_equal(step.feed["encoder_mask"], first.feed["encoder_mask"])

    def test_a_cache_of_fixed_size_is_written_at_a_growing_position(self):
        source = model(
            """(float[1,1,4] x, int64[1] cache_position, float[1,64,4] cache) => (float[1,64,4] updated) {
            updated = TensorScatter<axis=1>(cache, x, cache_position) }""",
            opset=24,
        )
        assert [t.feed["cache_position"].tolist() for t in generation(source)] == [
            [0],
            [1],
            [2],
            [3],
        ]

    def test_they_go_on_from_the_users_input(self):
        feed = {
            "ids": i64([[7, 8]]), "mask": i64([[0, 1, 1, 1]]), "position_ids": i64([[1, 2]]),
            "past_key": rand(1, 2, 8), "past_value": rand(1, 2, 8),
        }  # fmt: skip
        assert [t.feed["position_ids"].tolist() for t in generation(cached(), feed=feed)][1:] == [
            [[3]],
            [[4]],
            [[5]],
        ]
        result = onnxopt.optimize(cached(), feed=feed)
        assert (
            result.report["verification"]["detail"]
            == "on 1 given input, only with a filled cache, and for 3 steps on each model's own cache"
        )
        assert result.report["workload"]["shapes"]["ids"] == [1, 2]


class TestFaults:
    def test_in_the_cached_branch_with_one_token_only(self):
        fault = "s = Shape<start=1, end=2>(ids)  c = Equal(s, axis)  tl = Where(c, zero, ta)"
        found = onnxopt.verify(merged(), merged(with_cache=fault))
        assert found.verdict == "differ" and "ids[2, 1]" in found.detail

    def test_in_the_other_branch_with_a_long_prompt_only(self):
        fault = """s = Shape<start=1, end=2>(ids)  most = Constant<value=int64[1] {100}>()
            c = Greater(s, most)  el = Where(c, zero, ea)"""
        found = onnxopt.verify(merged(), merged(without=fault))
        assert found.verdict == "differ" and "ids[1, 131]" in found.detail

    def test_with_an_empty_cache_and_several_tokens_only(self):
        fault = """n = Shape<start=1, end=2>(past_key)  s = Shape<start=1, end=2>(ids)  a = Equal(n, none)
            b = Greater(s, axis)  c = And(a, b)  logits = Where(c, zero, y)"""
        found = onnxopt.verify(cached(), cached(fault))
        assert found.verdict == "differ" and "past_key[2, 0, 8]" in found.detail

    def test_with_the_empty_cache_of_the_encoder_only(self):
        fault = (
            "n = Shape<start=1, end=2>(past_encoder)  c = Equal(n, none)  el = Where(c, zero, ea)"
        )
        found = onnxopt.verify(merged(), merged(without=fault))
        assert found.verdict == "differ" and "past_encoder[2, 0, 8]" in found.detail

    def test_in_a_part_of_the_cache_that_only_the_next_step_magnifies(self):
        def decoder(factor):
            return model(
                """(float[B,S,2] x, float[B,P,2] past) => (float[B,1,2] y, float[B,T,2] present) {
                k = Mul(x, shrink)  present = Concat<axis=1>(past, k)  s = ReduceSum(past, axis)  y = Mul(s, grow) }""",
                shrink=f32([1, factor]), grow=f32([1, 1e6]), axis=i64([1]),
            )  # fmt: skip

        found = onnxopt.verify(decoder(1e-6), decoder(-1e-6))
        assert found.verdict == "differ" and "x[2, 1, 2], past[2, 5, 2], output 'y'" in found.detail

    def test_in_the_order_of_the_positions(self):
        found = onnxopt.verify(cached(), cached(key="present_key = Concat<axis=1>(k, past_key)"))
        assert (found.verdict, found.tensor) == ("differ", "present_key")

    def test_in_the_order_of_the_outputs(self):
        swapped = cached(order=("value", "key"))
        found = onnxopt.verify(cached(), swapped)
        assert found.verdict == "differ" and "in another order" in found.detail
        assert onnxopt.verify(swapped, swapped) and onnxopt.verify(swapped, cached())


@pytest.mark.sampled(7)
@pytest.mark.parametrize(
    ("source", "options", "conditions"),
    [
        (cached, {}, AS_USED),
        (cached, {"trust_dim_names": True}, AS_USED),
        (cached, {"slice_output": "logits[:, -1:]"}, AS_USED),
        (cached, {"slice_output": "present_key[:, -1:]"}, "which could not be fed back"),
        (cached, {"outputs": ["logits"]}, "with an empty cache and a filled one, which could not be fed back"),
        (cached, {"unpad": "mask"}, AS_USED),
        (cached, {"float16": True}, AS_USED),
        (cached, {"dim": {"S": 2}}, AS_USED),
        (cached, {"dim": {"S": 1, "P": 4, "T": 5}}, "only with a filled cache, which could not be fed back"),
        (lambda: cached(dims=("S", "S", "S")), {}, AS_USED),
        (merged, {}, f"on both branches of 'use_cache_branch', {AS_USED}"),
        (merged, {"trust_dim_names": True}, f"on both branches of 'use_cache_branch', {AS_USED}"),
        (merged, {"float16": True}, f"on both branches of 'use_cache_branch', {AS_USED}"),
        (merged, {"set_input": {"use_cache_branch": [True]}}, f"inputs, {AS_USED}"),
        (merged, {"dim": {"P": 4}}, "on both branches of 'use_cache_branch', only with a filled cache"),
    ],
)  # fmt: skip
def test_the_verdict_says_what_has_run(source, options, conditions):
    verification = onnxopt.optimize(source(), **options).report["verification"]
    assert (verification["verdict"], verification["faults"]) == ("agree", [])
    assert conditions in verification["detail"]


def test_a_scalar_may_choose_the_branch():
    source = merged()
    del source.graph.input[-1].type.tensor_type.shape.dim[:]
    assert (
        f"on both branches of 'use_cache_branch', {AS_USED}"
        in onnxopt.verify(source, source).detail
    )


def test_nothing_is_fed_back_into_a_branch_that_reads_no_cache():
    report = onnxopt.optimize(merged(), set_input={"use_cache_branch": [False]}).report
    assert report["verification"]["detail"] == "on 4 generated inputs"


def test_a_signal_is_as_long_as_the_table_of_positions_demands():
    source = model(
        """(float[B,C,T] x) => (float[B,?,4] y) {
        c = Conv<pads=[1,1], strides=[2]>(x, w)  r = Mul(half, c)  t = Transpose<perm=[0,2,1]>(r)  y = Add(t, places) }""",
        w=rand(4, 3, 3), half=f32(0.5), places=rand(750, 4),
    )  # fmt: skip
    assert onnxopt.verify(source, source)

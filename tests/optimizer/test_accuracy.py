"""The floor on accuracy, and the search for the layers at fault."""

import json
import shlex

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import InputError, VerificationError
from onnxopt.optimizer import layer_search
from onnxopt.passes.context import Layer
from onnxopt.verification.accuracy import Meter
from tests.fitting.test_unpad import feed_for, layer
from tests.support import f32, i64, model, plain_session, rand, weights
from tests.verification.test_decoders import cached


def network(harmful=(), count=6):
    """Residual layers. A harmful one takes a large offset off again, and so needs its digits."""
    lines, tensors = [], {}
    for i in range(count):
        w, offset = rand(64, 64, seed=i) / 16, np.full(64, 400 * (i in harmful), np.float32)
        tensors |= {f"w{i}": w, f"o{i}": offset, f"b{i}": -offset @ w}
        lines.append(
            f"s{i} = Add(h{i}, o{i})  p{i} = LeakyRelu<alpha=0.9>(s{i})"
            f'  ["/block.{i}/MatMul"] m{i} = MatMul(p{i}, w{i})  a{i} = Add(m{i}, b{i})'
            f"  t{i} = Tanh(a{i})  h{i + 1} = Add(h{i}, t{i})"
        )
    head = f"(float[4,64] x) => (float[4,64] h{count})"
    text = f"{head} {{ e = MatMul(x, first)  h0 = Tanh(e) {' '.join(lines)} }}"
    return model(text, first=rand(64, 64) / 8, **tensors)


def wide(result):
    return {name for name, w in weights(result).items() if w.dtype == np.float32 and w.size > 4000}


def test_the_accuracy_is_what_numpy_finds():
    original, feed = network(), {"x": rand(4, 64)}
    result = onnxopt.optimize(original, quantize="int8", feed=feed)
    x, y = (plain_session(m).run(None, feed)[0].astype(float) for m in (original, result.model))
    rows = (x * y).sum(1) / np.linalg.norm(x, axis=1) / np.linalg.norm(y, axis=1)
    check = json.loads(json.dumps(result.report["verification"], allow_nan=False))
    assert (check["verdict"], check["inputs"], check["min_cosine"]) == ("agree", "given", 0.98)
    found = check["accuracy"]["h6"]
    assert found["largest_error"] == pytest.approx(np.abs(x - y).max())
    assert found["cosine"] == pytest.approx(
        (x * y).sum() / np.linalg.norm(x) / np.linalg.norm(y), abs=1e-9
    )
    assert found["worst_row"] == pytest.approx(rows.min(), abs=1e-9)
    assert found["top1"] == (x.argmax(1) == y.argmax(1)).mean()
    assert found["strict_cosine"] <= found["cosine"] < 1


def steep(harmful):
    """Layers side by side. A harmful one is so steep that float16 moves where its sign changes."""
    lines = (f'["/block.{i}/MatMul"] m{i} = MatMul(h, w{i})  y{i} = Tanh(m{i})' for i in range(6))
    outputs = ", ".join(f"float[16,64] y{i}" for i in range(6))
    text = f"(float[16,64] x) => ({outputs}) {{ h = Tanh(x) {' '.join(lines)} }}"
    gains = {i: 60 if i in harmful else 1 / 8 for i in range(6)}
    return model(text, **{f"w{i}": rand(64, 64, seed=i) * gain for i, gain in gains.items()})


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("build", "options"),
    [
        (network, {"quantize": "int8"}),
        (network, {"quantize": "int4", "min_cosine": 0.98}),
        (network, {"quantize": "float16"}),
        (steep, {"float16": True}),
    ],
)
def test_only_the_layers_at_fault_are_kept_and_a_later_run_needs_no_search(build, options):
    first = onnxopt.optimize(build(harmful=(1, 4)), **options)
    check = first.report["verification"]
    assert (check["verdict"], check["inputs"]) == ("agree", "generated")
    assert wide(first.model) == {"w1", "w4"}
    assert check["keep_float32"] == ["/block.1/MatMul", "/block.4/MatMul"]
    (note,) = (note for note in first.report["notes"] if "needs no search" in note)
    value = shlex.split(note.rpartition("--keep-float32")[2])[0]
    again = onnxopt.optimize(build(harmful=(1, 4)), keep_float32=value, search_time=0, **options)
    assert again.model == first.model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"search_time": 0}, "no time"),
        ({"search_time": 1e-6}, "within the --search-time"),
        ({"min_cosine": 1}, "every weight"),
    ],
)
def test_nothing_is_written_below_the_floor(options, message, tmp_path):
    (output := tmp_path / "out.onnx").write_text("old")
    with pytest.raises(
        VerificationError, match=f"--quantize changes the results.*below the floor.*{message}"
    ):
        onnxopt.optimize(network(harmful=(1,), count=2), output, quantize="int8", **options)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_a_lower_floor_accepts_more():
    result = onnxopt.optimize(network(harmful=(1,)), quantize="int8", min_cosine=0.5)
    assert not wide(result.model)


@pytest.mark.sampled(3)
@pytest.mark.parametrize("options", [{"quantize": "int4"}, {"float16": True}, {"float16_io": True}])
def test_the_floor_hides_no_wrong_rule(options):
    @onnxopt.rule("Tanh", exact=False)
    def slightly_wrong(node, graph):
        """Tanh(x) is nearly 2 Sigmoid(2 x) - 1."""
        two, one = (graph.constant(x, onnx.TensorProto.FLOAT) for x in (2, 1.005))
        return graph.Sub(graph.Mul(graph.Sigmoid(graph.Mul(node.inputs[0], two)), two), one)

    result = onnxopt.optimize(network(), rules=[slightly_wrong], **options)
    assert [fault["rule"] for fault in result.report["verification"]["faults"]] == [
        "slightly_wrong"
    ]
    assert wide(result.model) <= {"first"}


@pytest.mark.slow
def test_padding_that_is_skipped_counts_for_nothing():
    original, feed = layer(), feed_for(np.arange(20) < [[3], [2]])
    result = onnxopt.optimize(original, quantize="int4", unpad="mask", feed=feed)
    x, y = (plain_session(m).run(None, feed)[0] for m in (original, result.model))
    is_real = feed["mask"] == 1
    assert not y[~is_real].any()
    cosine = (x * y).sum() / np.linalg.norm(x[is_real]) / np.linalg.norm(y)
    found = result.report["verification"]["accuracy"]["y"]["cosine"]
    assert found == pytest.approx(cosine, abs=1e-5) and found < 1 - 1e-4


def test_a_decoder_is_measured_on_a_prompt_and_its_own_cache():
    """The second model is wrong only on a cache of noise, whose keys are larger than its own."""
    key = """n = ReduceMax<keepdims=0>(past_key)  big = Greater(n, limit)
        k2 = Neg(y)  logits = Where(big, k2, y)"""
    original, other = cached(), cached(end="limit = Constant<value_float=1.0>() " + key)
    for each in (original, other):
        (wk,) = (tensor for tensor in each.graph.initializer if tensor.name == "wk")
        wk.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(wk) / 100, "wk"))
    assert onnxopt.verify(original, other).verdict == "differ"
    verdict = onnxopt.verify(original, other, min_cosine=0.9999)
    assert verdict and "1 generated input and 3 steps of decoding" in verdict.detail


def test_a_new_nan_fails_the_floor_on_an_input_that_is_not_ordinary():
    table = rand(5000, 8)
    text = "(int64[B,S] ids) => (float[B,S,8] y) { y = Gather(table, ids) }"
    original, table[0] = model(text, table=table), np.nan
    verdict = onnxopt.verify(original, model(text, table=table), min_cosine=0.9)
    assert verdict.verdict == "differ" and "has nan instead of" in verdict.detail


def scaled(factor):
    return model("(float[N,16] x) => (float[N,16] y) { y = Mul(x, k) }", k=f32(factor))


def test_verify_gives_the_accuracy_of_models_that_differ():
    a, b = scaled(1), scaled(1 + rand(16) / 20)
    verdict = onnxopt.verify(a, b)
    assert verdict.verdict == "differ" and verdict.min_cosine is None
    assert 0.99 < verdict.accuracy["y"].cosine < 0.9999
    assert onnxopt.verify(a, b, min_cosine=0.99)
    assert onnxopt.verify(a, b, min_cosine=0.9999).verdict == "differ"
    with pytest.raises(InputError, match="no --rtol"):
        onnxopt.verify(a, b, min_cosine=0.99, rtol=0.1)


@pytest.mark.parametrize("factor", [2, 0, -1, np.nan])
def test_the_floor_sees_what_a_cosine_does_not(factor):
    assert onnxopt.verify(scaled(1), scaled(factor), min_cosine=0.9).verdict == "differ"


def test_a_shared_offset_or_a_mask_raises_no_strict_cosine():
    x, y = rand(4, 32), rand(4, 32, seed=1)
    found = Meter().add(x - 100, y - 100).accuracy()
    assert found.cosine > 0.999 and found.strict_cosine < 0.3
    x[:, 20:] = y[:, 20:] = np.finfo(np.float32).min
    assert Meter().add(x, y).accuracy().cosine < 0.3


def test_the_meter_on_labels_zeros_and_other_shapes():
    assert Meter().add(i64([1, 2, 3, 4]), i64([1, 2, 3, 0])).accuracy().strict_cosine == 0.75
    zeros = np.zeros((2, 3), np.float32)
    assert Meter().add(zeros, -zeros).accuracy().strict_cosine == 1
    assert Meter().add(zeros[:0], zeros[:0]).accuracy().cosine is None
    assert "instead of float32[2, 3]" in Meter().add(zeros, zeros.T).accuracy().mismatch


def layers(*names):
    return [Layer(name, {name, "MatMul"}, 1) for name in names]


def searched(count, harm, seconds=60):
    every, runs = layers(*map(str, range(count))), []

    def measure(rounded):
        runs.append(rounded)
        return harm({int(layer.name) for layer in rounded})

    def suffices(kept):
        return measure([layer for layer in every if layer not in kept]) < 1

    kept = layer_search.LayerSearch(every, measure, suffices, seconds).run().kept
    return kept and sorted(int(layer.name) for layer in kept), len(runs)


def test_a_few_culprits_among_many_take_few_runs():
    kept, runs = searched(
        1000, lambda rounded: 5 * len(rounded & {3, 500, 777}) + len(rounded) / 2000
    )
    assert kept == [3, 500, 777] and runs < 80


def test_layers_that_harm_only_together():
    kept, _ = searched(40, lambda rounded: 2 * (rounded >= {5, 30}))
    assert kept in ([5], [30])


def test_harm_that_is_spread_over_all_layers():
    kept, _ = searched(20, lambda rounded: sum(rounded) / 137)
    assert kept == [17, 18, 19]


def test_patterns_mean_just_the_kept_layers():
    every = layers(
        *(f"/{part}/block.{i}/{op}" for part in "ab" for i in range(12) for op in ("up", "down")),
        "x, y",
    )
    kept = [
        x
        for x in every
        if x.name.startswith("/a") or "down" in x.name or x.name in ("/b/block.1/up", "x, y")
    ]
    assert layer_search.patterns_for(kept, every) == [
        "/a/block.*",
        "/b/block.*/down",
        "/b/block.1/up",
        "x? y",
    ]


@pytest.mark.parametrize("name", ["w", "h", "a/float16"])
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"float16": True}])
def test_a_name_keeps_its_layer_after_a_fusion(name, options):
    original = model(
        """(float[1,64,2,2] x) => (float[1,64,2,2] y) { t = Tanh(x)
        ["a/float16"] h = Conv(t, w)  y = BatchNormalization(h, g, g, g, g) }""",
        w=rand(64, 64, 1, 1), g=1 + rand(64) ** 2,
    )  # fmt: skip
    assert not wide(onnxopt.optimize(original, verify=False, **options).model)
    assert wide(onnxopt.optimize(original, keep_float32=name, verify=False, **options).model)

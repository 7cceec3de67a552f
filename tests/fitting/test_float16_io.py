"""--float16-io, and the note on the speed of float16."""

import shlex

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt.verification import model_spec, reference, timing
from tests.rules.harness import parse, typed
from tests.support import f32, graphs, model, ops, plain_session, rand, weights
from tests.verification.test_decoders import AS_USED, cached, merged

pytestmark = pytest.mark.sampled(5)

X = "float[N,8] x"
LAYER = typed(parse(X, "m = MatMul(x, W8x8)  y = Tanh(m)"))


def converted(original, **options):
    result = onnxopt.optimize(original, float16_io=True, require_verified=True, **options)
    onnx.checker.check_model(result.model, full_check=True)
    return result


def in_float32(subject):
    ports = (*subject.graph.input, *subject.graph.output)
    return [x.name for x in ports if x.type.tensor_type.elem_type == TensorProto.FLOAT]


def said(result, text="--float16-io"):
    return [note for note in result.report["notes"] if text in note.partition(": ")[0]]


def test_the_result_takes_and_returns_float16_without_a_cast():
    result = converted(LAYER)
    assert (in_float32(result.model), ops(result.model), said(result)) == ([], ops(LAYER), [])
    (found,) = plain_session(result.model).run(["y"], {"x": np.float16(x := rand(3, 8))})
    assert found.dtype == np.float16
    np.testing.assert_allclose(found, np.tanh(x @ weights(LAYER)["W8x8"]), atol=1e-2)
    assert onnxopt.verify(LAYER, result.model)


def gated():
    """A merged decoder without the sums in its front end, which look like the removal of an offset."""
    original = merged()
    for node in (node for graph in graphs(original.graph) for node in graph.node):
        node.op_type = "Mul" if node.output[0] in ("tq", "eq") else node.op_type
    return original


@pytest.mark.parametrize("decoder", [cached, gated])
def test_a_cache_goes_from_past_to_present_without_a_cast(decoder):
    result = converted(decoder())
    assert in_float32(result.model) == []
    assert AS_USED in result.report["verification"]["detail"]
    nodes = [node for graph in graphs(result.model.graph) for node in graph.node]
    joins = [node for node in nodes if node.op_type == "Concat" and "past" in node.input[0]]
    returned = {info.name for graph in graphs(result.model.graph) for info in graph.output}
    assert joins and all(node.output[0] in returned for node in joins)
    casts = {name for node in nodes if node.op_type == "Cast" for name in node.output}
    assert not casts & {node.input[0] for node in joins}
    assert not casts & {node.output[0] for node in joins}
    assert "Cast" not in [node.op_type for node in result.model.graph.node] or decoder is cached


@pytest.mark.parametrize(
    ("keep", "kept"),
    [
        ("logits", ["logits"]),
        ("past_key", ["past_key", "present_key"]),
        ("present_v*", ["past_value", "present_value"]),
    ],
)
def test_keep_float32_keeps_a_port_and_the_other_end_of_its_cache(keep, kept):
    assert in_float32(converted(cached(), keep_float32=keep).model) == kept


def test_the_name_of_an_output_keeps_neither_its_node_nor_the_weight():
    result = converted(typed(parse(X, "y = MatMul(x, W8x8)")), keep_float32="y")
    assert (in_float32(result.model), said(result)) == (["y"], [])
    assert weights(result.model)["W8x8"].dtype == np.float16


@pytest.mark.parametrize(
    ("past", "present"), [("state", "stateN"), ("h0", "hn"), ("in_s", "s_out")]
)
def test_a_state_is_known_by_its_name(past, present):
    original = model(
        f"""({X}, float[N,8] {past}) => (float[N,8] y, float[N,8] {present}) {{
        a = MatMul(x, w)  b = MatMul({past}, w)  s = Add(a, b)  {present} = Tanh(s)  y = Sigmoid(s) }}""",
        w=rand(8, 8),
    )
    result = converted(original, keep_float32=present)
    assert in_float32(result.model) == [past, present]
    assert said(result)[0].endswith(f"continue a port that stays: {past}")


@pytest.mark.parametrize(
    ("second", "body", "kept", "reason"),
    [
        ("float[1] t", "p = Mul(t, 1000.0)  s = Sin(p)  y = Mul(m, s)", ["t"], "digits"),
        ("float[2] t", "r = Floor(t)  u = ReduceMax(r)  v = Tanh(u)  y = Mul(m, v)", ["t"], "digits"),
        ("float[1] t", "a = Tanh(t)  b = Add(m, a)  c = Mul(b, 200.0)  y = Mul(c, c)", ["y"], "more range"),
        ("float[1] t", "a = Mul(m, t)  y = Exp(a)", ["y"], "beyond float16's range"),
        ("int64[1] t", "f = Cast<to=1>(t)  y = Add(m, f)", ["y"], "beyond float16's range"),
    ],
)  # fmt: skip
def test_a_port_that_needs_float32_stays_and_is_named(second, body, kept, reason):
    result = converted(typed(parse(f"{X}, {second}", f"l = MatMul(x, W8x8)  m = Tanh(l)  {body}")))
    assert [name for name in in_float32(result.model) if name != "x"] == kept
    assert any(reason in note and note.endswith(kept[0]) for note in said(result))


@pytest.mark.parametrize(
    "text",
    [
        "(float[N] x) => (float[N] x) {}",
        "(float[N] x, float[N] unused) => (float[N] y, float[N] y) { y = Tanh(x) }",
        "(float[N] x) => (float[N] y, float[N] z) { y = Tanh(x)  z = Neg(y) }",
        "(float[N] x) => (float[N] y, float[2] z, int64[1] n) { y = Identity(x)  z = Constant<value=float[2] {1, 2}>()  n = Shape(x) }",
        """(float[N] x, bool c) => (float[N] y, float[N] z) { y = If(c) <then_branch = a () => (float[N] p) { p = Identity(x) },
        else_branch = b () => (float[N] q) { q = Tanh(x) }>  z = Sigmoid(y) }""",
        """(float[N] x, bool c, bool d) => (float[N] y) { y = If(c) <then_branch = a () => (float[N] p) { p = Tanh(x) },
        else_branch = b () => (float[N] q) { q = If(d) <then_branch = e () => (float[N] r) { r = Identity(x) },
        else_branch = f () => (float[N] s) { s = Sigmoid(x) }> }> }""",
        "(float[4,2,8] x, float[2,8,3] k) => (float[2,4,3] y) { t = Transpose<perm=[1,0,2]>(x)  y = MatMul(t, k) }",
    ],
)  # fmt: skip
def test_ports_of_every_kind(text):
    assert in_float32(converted(model(text)).model) == []


def test_an_input_with_a_default_stays():
    original = model(
        f"({X}, float[8] b) => (float[N,8] y) {{ a = Add(x, b)  y = Tanh(a) }}", b=rand(8)
    )
    assert in_float32(converted(original).model) == ["b"]


def test_the_ends_of_a_cut_are_converted():
    original = typed(parse(X, "a = MatMul(x, W8x8)  b = Tanh(a)  c = MatMul(b, W8x4)  y = Neg(c)"))
    assert in_float32(converted(original, inputs="b", outputs="c").model) == []


def test_the_check_of_a_large_model_runs_it_in_the_runner(monkeypatch):
    monkeypatch.setattr(model_spec, "_MOST_PLAIN", 0)
    result = converted(cached())
    assert "in the runner" in result.report["verification"]["detail"]
    assert in_float32(result.model) == []


def test_the_result_is_timed():
    assert converted(LAYER, feed={"x": rand(4, 8)}).report["latency"] is not None


@pytest.mark.slow
@pytest.mark.parametrize("wide", ["encoder", "decoder", None])
def test_the_models_of_a_folder_fit_together(tmp_path, wide):
    (source := tmp_path / "in").mkdir()
    texts = {
        "encoder": f"({X}) => (float[N,8] last_hidden_state) {{ m = MatMul(x, w)  last_hidden_state = OP(m) }}",
        "decoder": "(float[N,8] encoder_hidden_states) => (float[N,8] y) { a = OP(encoder_hidden_states)  y = MatMul(a, w) }",
    }
    for name, text in texts.items():
        op = {"encoder": "Exp", "decoder": "Floor"}[name] if name == wide else "Tanh"
        onnx.save(model(text.replace("OP", op), w=rand(8, 8) / f32(3)), source / f"{name}.onnx")
    result = onnxopt.optimize(source, tmp_path / "out", float16_io=True, require_verified=True)
    kept = [in_float32(onnx.load(tmp_path / f"out/{name}.onnx")) for name in texts]
    assert "x" not in kept[0]
    assert ("last_hidden_state" in kept[0], "encoder_hidden_states" in kept[1]) == (bool(wide),) * 2
    assert len(said(result, "another model")) == bool(wide)


def timed(monkeypatch, factor):
    def measure(*_):
        return timing.measure(*(lambda _, s=s: [timing.Sample(s, None)] * 3 for s in (1.0, factor)))

    monkeypatch.setattr(reference.Reference, "time", measure)


@pytest.mark.parametrize("flag", ["float16", "float16_io"])
def test_a_slower_result_gets_a_note_with_the_other_command(monkeypatch, tmp_path, flag):
    timed(monkeypatch, 2.8)
    onnx.save(LAYER, path := tmp_path / "in.onnx")
    result = onnxopt.optimize(path, check_shape="x:4,8", **{flag: True})
    (note,) = said(result, "takes 2.8 times as long")
    assert shlex.split(note.partition(": ")[2])[2:] == [str(path), "OUT.onnx", "--check-shape", "x:4,8", "--quantize", "float16"]  # fmt: skip


def test_without_a_timing_of_its_steps_the_graph_decides(monkeypatch):
    def is_noted(original, **options):
        return bool(said(onnxopt.optimize(original, **{"float16": True} | options), "on a CPU"))

    timed(monkeypatch, 1.0)
    assert is_noted(LAYER, verify=False)
    assert is_noted(cached(), check_shape="ids:1,4")
    assert not is_noted(LAYER, check_shape="x:4,8")
    assert not is_noted(LAYER, verify=False, keep_float32="MatMul")
    assert not is_noted(LAYER, verify=False, float16=False)


@pytest.mark.slow
def test_a_glob_applies_to_the_models_of_a_folder_that_it_matches(tmp_path):
    (source := tmp_path / "in").mkdir()
    for name, original in (("layer", LAYER), ("decoder", cached())):
        onnx.save(original, source / f"{name}.onnx")
    onnxopt.optimize(source, out := tmp_path / "out", float16_io=True, keep_float32="past_k*")
    assert in_float32(onnx.load(out / "decoder.onnx")) == ["past_key", "present_key"]
    assert in_float32(onnx.load(out / "layer.onnx")) == []
    with pytest.raises(onnxopt.InputError, match="no op, node or tensor is named 'post"):
        onnxopt.optimize(source, out, float16_io=True, keep_float32="post_k*")

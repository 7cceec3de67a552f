"""What --float16 must leave in float32, judged by results and with the check off."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnxopt
from benchmarks.fitting import fused_ops
from onnxopt.analysis.inference import infer_model
from onnxopt.fitting.float16.probes import READINGS, Probes
from onnxopt.fitting.float16.ranges import Range
from onnxopt.ir.exporter import export_model
from onnxopt.storage.reader import read_model
from tests.rules.harness import parse, typed
from tests.support import INF, f32, model, optimized, rand, session, weights

LOWEST = f32(np.finfo("f").min)
X = "float[N,32] x"
LAYERS = "a = MatMul(x, first)  r = Relu(a)  h = MatMul(r, second)"
WEIGHTS = {"first": rand(32, 64) / 6, "second": rand(64, 32, seed=1) / 8}


def assert_close(original, feed, tolerance=1e-2, /, **options):
    """In onnxruntime, and in the reference evaluator, whose arithmetic really is float16."""
    result = optimized(original, float16=True, **options)
    onnx.checker.check_model(result, full_check=True)
    wanted = session(original).run(None, feed)
    with np.errstate(all="ignore"):
        runs = [session(result).run(None, feed), ReferenceEvaluator(result).run(None, feed)]
    for found in runs:
        for want, got in zip(wanted, found, strict=True):
            slack = tolerance * np.abs(want).max() if want.dtype.kind == "f" else 0
            np.testing.assert_allclose(got, want, rtol=0, atol=slack, strict=True)
    return result


def halved(result):
    return {name for name, array in weights(result).items() if array.dtype == np.float16}


def computes_in_float16(result):
    types = {info.name: info.type.tensor_type.elem_type for info in result.graph.value_info}
    nodes = (node for node in result.graph.node if node.op_type != "Cast")
    return [node.op_type for node in nodes if types.get(node.output[0]) == TensorProto.FLOAT16]


@pytest.mark.sampled(5)
@pytest.mark.parametrize(
    "body",
    [
        "s = MatMul(x, one)  f = Floor(s)  i = Cast<to=7>(f)  y = Mod(i, [2])",
        "s = MatMul(x, one)  y = Cast<to=6>(s)",
        "s = MatMul(x, one)  y = Greater(s, 3000.5)",
        "s = MatMul(x, one)  y = Mod<fmod=1>(s, 2.0)",
        "s = MatMul(x, one)  y = Cos(s)",
        "s = MatMul(x, one)  y = ArgMax(s)",
        "s = MatMul(x, one)  d = Sub(s, 3001.0)  y = Tanh(d)",
        "s = Gemm(x, one, [-3001.0])  y = Tanh(s)",
        "s = MatMul(x, one)  k = ReduceMax(s)  n = Cast<to=7>(k)  l = Reshape(n, [1])  y = Expand(1.0, l)",
        "s = MatMul(x, one)  m = ReduceMean(s)  y = Sub(s, m)",
        "s = MatMul(x, one)  d = Cast<to=11>(s)  y = Sin(d)",
        "s = MatMul(x, one)  q = SequenceConstruct(s)  t = SequenceAt(q, 0)  y = Sin(t)",
    ],
)
def test_a_number_whose_last_digits_count(body):
    original = typed(parse("float[N,1] x", body, one=f32([[1.0003]])))
    assert_close(original, {"x": f32([[2999.3], [2999.7], [3000.4], [3000.6]])})


@pytest.mark.parametrize(
    "body",
    [
        """p = MatMul(t, freq)  y = If(c) <then_branch = a () => (float[N,2] u) { u = Sin(p) },
            else_branch = b () => (float[N,2] v) { v = Neg(p) }>""",
        """p = If(c) <then_branch = a () => (float[N,2] u) { u = MatMul(t, freq) },
            else_branch = b () => (float[N,2] v) { v = Mul(t, freq) }>  y = Sin(p)""",
        """p = MatMul(t, freq)  last, all = Loop(two, "", p) <body = l (int64 i, bool go, float[N,2] s)
            => (bool on, float[N,2] next, float[N,2] wave) { on = Identity(go)  wave = Sin(s)  next = MatMul(s, turn) }>
            y = Gather(all, one)""",
        """p = MatMul(t, freq)  y = Scan(p) <num_scan_inputs = 1, body = l (float[2] row) => (float[2] wave) { wave = Sin(row) }>""",
    ],
)
def test_a_phase_is_followed_through_subgraphs(body):
    original = model(
        f"g (float[N,1] t, bool c) => (float[N,2] y) {{ {body} }}",
        freq=f32([[0.9, 0.31]]),
        turn=f32([[0.6, 0.8], [-0.8, 0.6]]),
        one=np.array(1),
        two=np.array(2),
    )
    feed = {"t": f32([[981], [4321]]), "c": np.array(True)}
    (got,) = session(optimized(original, float16=True)).run(None, feed)
    np.testing.assert_allclose(got, session(original).run(None, feed)[0], atol=1e-3)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "head",
    [
        "y = ArgMax<axis=1>(h)",
        "y, y2 = TopK(h, [3])",
        "s = Sin(h)  p = Pow(s, 2.0)  y = Add(h, p)",
        "k = Mul(h, 50.0)  s = Sin(k)  p = Pow(s, 2.0)  y = Add(h, p)",
        "s = Softmax(h)  y = Log(s)",
        "y, y2, y3 = DynamicQuantizeLinear(h)",
        "c = Greater(h, 0.5)  y = Where(c, h, 0.0)",
        "k = Mul(h, 255.0)  c = Clip(k, 0.0, 255.0)  y = Cast<to=2>(c)",
        "y = com.microsoft.Gelu(h)",
    ],
)
def test_layers_are_converted_whatever_follows_them(head):
    result = optimized(typed(parse(X, f"{LAYERS}  {head}", **WEIGHTS)), float16=True)
    assert [w.dtype for w in weights(result).values() if w.ndim == 2] == [np.float16] * 2
    assert computes_in_float16(result)[:3] == ["MatMul", "Relu", "MatMul"]


def test_layers_that_make_a_large_phase_stay():
    original = typed(parse(X, f"{LAYERS}  k = Mul(h, 50.0)  y = Sin(k)", **WEIGHTS))
    assert not halved(assert_close(original, {"x": rand(4, 32)}))


def test_layers_that_decide_a_size_stay():
    body = (
        f"{LAYERS}  e = Abs(h)  c = Ceil(e)  s = ReduceSum<keepdims=0>(c)  y = Range(0.0, s, 1.0)"
    )
    result = assert_close(typed(parse(X, body, **WEIGHTS)), {"x": rand(300, 32)}, 0)
    assert not halved(result)


def test_a_first_layer_that_takes_off_the_offset_of_the_users_input():
    first, offset = WEIGHTS["first"], np.full(32, 2020, "f")
    body = "a = Gemm(x, first, bias)  r = Tanh(a)  y = MatMul(r, second)"
    original = typed(parse(X, body, **WEIGHTS, bias=-offset @ first))
    feed = {"x": offset + rand(5, 32)}
    assert halved(assert_close(original, feed, feed=feed)) == {"second"}


def test_a_layer_that_overflows_still_stores_its_weight_in_float16():
    large = {name: 200 * array for name, array in WEIGHTS.items()}
    original = typed(parse(X, f"{LAYERS}  y = LpNormalization(h)", **large))
    result = assert_close(original, {"x": rand(9, 32, seed=3)})
    assert halved(result) == {"first", "second"}
    assert computes_in_float16(result) == ["MatMul", "Relu"]


@pytest.mark.parametrize("scale", [3e4, 1e-7])
def test_the_users_input_is_measured(scale):
    original, feed = typed(parse(X, f"{LAYERS}  y = Neg(h)", **WEIGHTS)), {"x": scale * rand(4, 32)}
    assert computes_in_float16(optimized(original, float16=True))
    assert not computes_in_float16(assert_close(original, feed, feed=feed))


@pytest.mark.parametrize(
    ("tail", "x"),
    [
        ("p = Mul(h, h)  v = ReduceMean(p, [1])  s = Sqrt(v)  y = Div(h, s)", 400 * rand(3, 32)),
        ("p = Abs(h)  e = Add(p, 1.0e-9)  s = Sqrt(e)  i = Reciprocal(s)  y = Mul(h, i)", f32([[0] * 32, [1] * 32])),
        ("p = Abs(h)  e = Max(p, 1.0e-10)  y = Log(e)", np.zeros((1, 32), "f")),
        ("e = Exp(h)  s = ReduceSum(e, [1])  y = Div(e, s)", np.full((1, 32), 12, "f")),
        ("p = Abs(h)  y = ReduceSum(p)", np.ones((6000, 32), "f")),
        ('y = Einsum<equation="ni,nj->ij">(h, h)', np.full((4000, 32), 4, "f")),
        ("t = Transpose(h)  y = MatMul(t, h)", np.full((4000, 32), 4, "f")),
    ],
)  # fmt: skip
def test_what_grows_or_vanishes_on_inputs_that_were_not_measured(tail, x):
    result = assert_close(typed(parse(X, f"{LAYERS}  {tail}", **WEIGHTS)), {"x": x}, 3e-2)
    assert computes_in_float16(result)[:3] == ["MatMul", "Relu", "MatMul"]


SPECTRA = {
    "STFT": "s = STFT<onesided=1>(x, 16, , 32)  q = Mul(s, s)  p = ReduceSum<keepdims=0>(q, [-1])",
    "basis": """f = Reshape(x, [-1, 32])  re = MatMul(f, W32x17)  im = MatMul(f, W32x17a)
        a = Pow(re, 2.0)  b = Pow(im, 2.0)  p = Add(a, b)""",
}


@pytest.mark.sampled(5)
@pytest.mark.parametrize("volume", [3e4, 3e-5])
@pytest.mark.parametrize("spectrum", SPECTRA.values(), ids=SPECTRA)
@pytest.mark.parametrize(
    "tail",
    [
        "m = MatMul(p, mel)  e = Add(m, 1.0e-10)  y = Log(e)",
        "y = MatMul(p, mel)",
        "m = MatMul(p, mel)  r = Relu(m)  y = MatMul(r, W16x16)",
        "g = Sigmoid(p)  k = Mul(p, g)  y = MatMul(k, mel)",
        "c = Max(p, 1.0e-14)  r = Sqrt(c)  m = MatMul(r, mel)  y = Log(m)",
    ],
)
def test_a_filter_bank_behind_a_spectrum(spectrum, tail, volume):
    original = typed(parse("float[1,512,1] x", f"{spectrum}  {tail}", mel=abs(rand(17, 16))))
    assert_close(original, {"x": volume * rand(1, 512, 1)})


@pytest.mark.parametrize(
    ("growth", "x"),
    [
        ("g = Mul(h, h)", 400 * rand(3, 32)),
        ("g = Exp(h)", 9 * rand(3, 32)),
        ("p = Abs(h)  g = ReduceSum(p, [0])", np.full((9000, 32), 9, "f")),
    ],
)
def test_a_layer_behind_what_grows_still_stores_its_weight_in_float16(growth, x):
    original = typed(parse(X, f"{LAYERS}  {growth}  y = MatMul(g, W32x64)", **WEIGHTS))
    assert halved(assert_close(original, {"x": x}, 3e-2)) == {"first", "second", "W32x64"}


@pytest.mark.parametrize(
    "body",
    [
        "s = Sin(h)  p = Pow(s, 2.0)  n = Add(h, p)",
        "p = Pow(h, 2.0)  v = ReduceMean(p, [1])  s = Sqrt(v)  i = Div(1.0, s)  n = Mul(h, i)",
    ],
)
def test_a_layer_behind_a_square_that_is_bounded_or_scaled_back(body):
    original = typed(parse(X, f"{LAYERS}  {body}  y = MatMul(n, W32x64)", **WEIGHTS))
    assert computes_in_float16(assert_close(original, {"x": rand(4, 32)})).count("MatMul") == 3


@pytest.mark.parametrize(
    "tail",
    [
        "p = Sigmoid(h)  q = Sub(1.0, p)  y = Log(q)",
        "p = Sigmoid(h)  q = Sub(1.0, p)  y = Div(p, q)",
        "p = Softmax(h)  y = Log(p)",
        "p = Softmax(h)  m = MatMul(p, mixture)  y = Log(m)",
        "k = Mul(h, 0.5)  t = Tanh(k)  s = Mul(t, t)  q = Sub(1.0, s)  y = Log(q)",
        "k = Mul(h, 0.5)  t = Tanh(k)  y = Atanh(t)",
    ],
)
def test_a_probability_near_0_or_1_that_enters_a_logarithm_or_a_divisor(tail):
    original = typed(parse(X, f"{LAYERS}  {tail}", **WEIGHTS, mixture=np.eye(32, dtype="f") / 2))
    result = assert_close(original, {"x": 4.5 * rand(40, 32)}, 2e-2)
    assert computes_in_float16(result)[:3] == ["MatMul", "Relu", "MatMul"]


def test_a_table_of_probabilities():
    table = f32(10) ** -f32(np.arange(32 * 64).reshape(32, 64) % 12)
    original = typed(parse("int64[N] i", "p = Gather(table, i)  y = Log(p)", table=table))
    assert_close(original, {"i": np.arange(32)})


CENTERS = 5 + rand(16, 16) / 10
FRONT_ENDS = {
    "a = MatMul(x, W16x16)  z = Sin(a)": 300 * abs(rand(9, 16)),
    "a = MatMul(x, W16x32)  b = MatMul(a, W32x16)  k = Mul(b, 0.1)  z = Cos(k)": 300 * rand(9, 16),
    """q = Mul(x, x)  s = ReduceSum(q, [1])  m = MatMul(x, centers)  a = Add(s, m)
        z = Add(a, norms)""": 5 + rand(9, 16) / 10,
    "z = MatMul(x, differences)": 1013 + rand(9, 16),
    "z = Gemm<transB=1>(x, differences)": 1013 + rand(9, 16),
    """p = Pad<mode="edge">(x, [0, 0, 0, 1])  u = Unsqueeze(p, [1])
        z = Conv(u, step)""": 1013 + rand(9, 16),
}


@pytest.mark.parametrize(("front", "x"), FRONT_ENDS.items(), ids=range(len(FRONT_ENDS)))
def test_a_raw_input_that_becomes_a_phase_or_cancels(front, x):
    constants = {
        "centers": -2 * CENTERS,
        "step": f32([[[-1, 1]]]),
        "norms": np.square(CENTERS).sum(0),
        "differences": f32(np.eye(16) - np.roll(np.eye(16), 1, 0)),
    }
    original = typed(parse("float[N,16] x", f"{front}  y = MatMul(z, W16x24)", **constants))
    assert "W16x24" in halved(assert_close(original, {"x": x}))


def test_layers_that_add_up_two_inputs_are_converted():
    body = "a = MatMul(x, W32x32)  b = MatMul(h, W32x32a)  s = Add(a, b)  y = Tanh(s)"
    original = typed(parse(f"{X}, float[N,32] h", body))
    assert halved(optimized(original, float16=True)) == {"W32x32", "W32x32a"}


def test_onnxruntime_still_fuses_a_written_out_layer_normalization(tmp_path):
    body = f"""{LAYERS}  u = Add(h, x)  m = ReduceMean<axes=[-1]>(u)  d = Sub(u, m)
        p = Pow(d, 2.0)  v = ReduceMean<axes=[-1]>(p)  e = Add(v, 1.0e-5)  s = Sqrt(e)  n = Div(d, s)
        k = Mul(n, W32)  b = Add(k, W32a)  y = MatMul(b, W32x64)"""
    original = typed(parse("float[1,N,32] x", body, 14, **WEIGHTS))
    result = assert_close(original, {"x": rand(1, 4, 32)})
    assert computes_in_float16(result) == ["MatMul", "Relu", "MatMul", "MatMul"]
    onnx.save(result, tmp_path / "half.onnx")
    assert fused_ops(tmp_path / "half.onnx")["LayerNormalization"] == 1


def test_a_count_in_front_of_a_narrow_weight():
    original = typed(parse("int64[N,1] n", "f = Cast<to=1>(n)  y = MatMul(f, W1x16)"))
    assert_close(original, {"n": np.array([[3], [1_000_000]])})


def test_the_squares_inside_a_normalization():
    large = {name: 15 * array for name, array in WEIGHTS.items()}
    original = typed(parse(X, f"{LAYERS}  y = LayerNormalization(h, W32)", **large))
    assert_close(original, {"x": rand(4, 32)})


def test_a_rare_input_in_a_residual_stream_that_has_outliers():
    """On the measured inputs, `h` is small and only a later term is large."""
    body = f"""{LAYERS}  t = Tanh(x)  s = Add(t, h)  b = MatMul(t, large)  u = Add(s, b)
        p = Pow(u, 2.0)  v = ReduceMean(p, [1])  e = Sqrt(v)  y = Div(u, e)"""
    given = {**WEIGHTS, "second": 2 * WEIGHTS["second"], "large": 40 * rand(32, 32)}
    original = typed(parse(X, body, **given))
    result = assert_close(original, {"x": 12000 * np.sign(rand(40, 32, seed=5))})
    assert halved(result) == set(given)


@pytest.mark.parametrize("tail", ["y = Div(m, [1.0e-8, 1.0])", "y = Mul(m, [1.0e8, 1.0])"])
def test_one_faint_column(tail):
    original = typed(parse(X, f"m = MatMul(x, w)  {tail}", w=rand(32, 2) * f32([1e-8, 1])))
    assert_close(original, {"x": rand(3, 32)})


@pytest.mark.parametrize(
    ("masking", "mask"),
    [
        ("hidden = Sub(1.0, mask)  b = Mul(hidden, lowest)  s = Add(h, b)", 0),
        ("hidden = Sub(1.0, mask)  b = Mul(hidden, -10000.0)  s = Add(h, b)", 0),
        ("shown = Cast<to=9>(mask)  b = Where(shown, 0.0, lowest)  s = Add(h, b)", 0),
        ("shown = Cast<to=9>(mask)  b = Where(shown, 0.0, -1.0e9)  s = Add(h, b)", 0),
        ("shown = Cast<to=9>(mask)  s = Where(shown, h, lowest)", 0),
        ("s = Add(h, mask)", LOWEST),
    ],
)
def test_a_wholly_masked_row(masking, mask):
    body = f"{LAYERS}  {masking}  y = Softmax(s)"
    original = typed(parse(f"{X}, float[N,32] mask", body, **WEIGHTS, lowest=LOWEST))
    result = assert_close(original, {"x": rand(2, 32), "mask": np.full((2, 32), mask, "f")})
    assert halved(result) == {"first", "second"}


def test_each_branch_is_judged_by_its_own_measurement():
    """The branches give their tensors the same names, and the last one never runs."""
    original = model(
        """g (float[N,32] x, bool c, int64 k) => (float[N,64] y, float[N,64] z) {
            y = If(c) <then_branch = a () => (float[N,64] u) { m = MatMul(x, w)  u = Tanh(m) },
                else_branch = b () => (float[N,64] u) { m = MatMul(x, large)  u = Softsign(m) }>
            square = Mul(k, k)  rare = Greater(square, far)
            z = If(rare) <then_branch = d () => (float[N,64] u) { m = MatMul(x, large)  u = Softsign(m) },
                else_branch = e () => (float[N,64] u) { u = Neg(y) }> }""",
        w=WEIGHTS["first"],
        large=8000 * np.sign(rand(32, 64)),
        far=np.array(10**15),
    )
    feed = {"x": 2 * rand(2, 32), "c": np.array(False), "k": np.array(10**8)}
    result = assert_close(original, feed)
    branches = [a.g for node in result.graph.node for a in node.attribute if a.HasField("g")]
    found = {g.name: computes_in_float16(onnx.ModelProto(graph=g)) for g in branches}
    assert found == {"a": ["MatMul", "Tanh"], "b": [], "d": [], "e": []}


def test_a_model_that_cannot_run_has_only_its_weights_converted():
    original = model(
        f"g ({X}) => (float[N,32] y) {{ {LAYERS}  y = acme.Thing(h) }}", domains={"acme": 1}, **WEIGHTS
    )  # fmt: skip
    result = onnxopt.optimize(original, float16=True, verify=False)
    assert (halved(result.model), computes_in_float16(result.model)) == ({"first", "second"}, [])
    assert "could not run the model" in result.report["notes"][0]


def test_a_table_is_never_cast_as_a_whole():
    text = "g (int64[N] i) => (float[N,64] y) { e = Gather(table, i)  y = acme.Thing(e) }"
    result = optimized(model(text, domains={"acme": 1}, table=rand(32, 64)), float16=True)
    assert [node.op_type for node in result.graph.node] == ["Gather", "Cast", "Thing"]


def test_a_model_too_large_for_a_session_is_measured_in_the_runner(monkeypatch):
    large = {name: 200 * array for name, array in WEIGHTS.items()}
    original = typed(parse(X, f"{LAYERS}  y = Softsign(h)", **large))
    monkeypatch.setattr("onnxopt.verification.model_spec._MOST_PLAIN", 0)
    result = onnxopt.optimize(original, float16=True)
    assert "in the runner" in result.report["verification"]["detail"]
    assert computes_in_float16(result.model) == ["MatMul", "Relu"]


def test_the_check_makes_no_difference_to_the_bytes():
    body = f"{LAYERS}  n = RandomNormalLike(h)  d = Div(h, n)  y = Tanh(d)  y2 = Neg(h)"
    original = typed(parse(X, body, **WEIGHTS))
    first, second = (
        onnxopt.optimize(original, float16=True, verify=v).model for v in (True, False)
    )
    assert first.SerializeToString() == second.SerializeToString()


@pytest.mark.parametrize("opset", [11, 18])
def test_the_probes(opset):
    ir, _ = read_model(
        model(
            """g (float[2] x, float[0,3] none, int64 n) => (float[2] y, float[0,3] z) { z = Neg(none)
                y = Loop(n, "", x) <body = l (int64 i, bool go, float[2] s) => (bool on, float[2] next) {
                    on = Identity(go)  twice = Add(s, s)  next = Div(twice, x) }> }""",
            opset,
        )
    )
    infer_model(ir)
    probes = Probes(ir, probed := export_model(ir))

    def measured(trips):
        feed = {"x": f32([-4, 0.5]), "none": np.zeros((0, 3), "f"), "n": np.array(trips)}
        return probes.read(session(probed).run([READINGS], feed)[0])

    assert measured(0) == {(0, "x"): Range(-4, 0.5, 0.5), (0, "y"): Range(-4, 0.5, INF)}
    assert measured(3)[1, "twice"] == Range(-8, 16, INF)

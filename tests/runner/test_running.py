"""Every case of `assert_holds` runs here too. These are for what only the runner does."""

import os
import tempfile
import weakref
from unittest import mock

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import onnxopt
from onnxopt.runner import compiled, piecewise
from onnxopt.runner.plan import make_plan
from onnxopt.runtime import segments
from tests.jagged import cases
from tests.properties.random_graphs import SIZES, feed, random_graph
from tests.support import assert_same, f32, i64, model, rand, runner, session

CHAIN = model(
    "(float[N,32] x, float[N,32] z) => (float[N,32] y) { [first] a = MatMul(x, w)  b = Relu(a)  c = Add(b, z)  y = Tanh(c) }",
    w=rand(32, 32),
)
X, Z = rand(3, 32), rand(3, 32, seed=1)
BOTH = pytest.mark.parametrize("segment_nodes", [1, 400])


def tapped(source, names):
    copy = onnx.ModelProto.FromString(source.SerializeToString())
    copy.graph.ClearField("output")
    copy.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return session(copy)


@pytest.mark.sampled(19)
@pytest.mark.parametrize(("segment_nodes", "budget"), [(1, None), (4, "1GiB")])
def test_any_tensors_of_a_random_graph(seed, segment_nodes, budget):
    source = random_graph(seed)
    names = [name for node in source.graph.node for name in node.output]
    wanted = list(dict.fromkeys(np.random.default_rng(seed).choice(names, 3).tolist()))
    ours, theirs = runner(source, segment_nodes, memory_budget=budget), tapped(source, wanted)
    for inputs in map(feed, SIZES):
        try:
            expected = theirs.run(None, inputs)
        except Exception:  # not a valid input
            continue
        assert_same(expected, ours.run(wanted, inputs))


@BOTH
def test_only_what_is_needed_runs(segment_nodes):
    loaded, w = runner(CHAIN, segment_nodes), rand(32, 32)
    assert_same([np.maximum(X @ w, 0), X @ w], loaded.run(["b", "a"], {"x": X}))
    assert_same([np.tanh(X + Z)], loaded.run(None, {"b": X, "z": Z}))
    assert_same([2 * X], loaded.run(["a"], {"x": X, "w": 2 * np.eye(32, dtype=np.float32)}))
    assert_same([np.tanh(X)], loaded.run([], input_feed={"c": X, "x": Z}))


def test_feeds_and_weights_are_never_overwritten():
    loaded, x = runner(CHAIN), X.copy()
    x.flags.writeable = False
    for result in loaded.run(["x", "w", "y"], {"x": x, "z": x}):
        result[...] = 7
    assert_same([X, rand(32, 32)], [x, *loaded.run(["w"], {})], exact=True)


@BOTH
def test_one_result_of_a_node_is_fed_and_the_other_computed(segment_nodes):
    source = model("(float[4] x) => (float[2] y) { a, b = Split<num_outputs=2>(x)  y = Sub(a, b) }")
    assert_same(
        [f32([7, 16]), f32([10, 20])],
        runner(source, segment_nodes).run(["y", "a"], {"x": f32([1, 2, 3, 4]), "a": f32([10, 20])}),
    )


@BOTH
def test_a_fed_shape_overrules_what_was_inferred(segment_nodes):
    source = model("(float[6] x) => (y) { r = Reshape(x, s)  y = Neg(r) }", s=i64([2, 3]))
    assert runner(source, segment_nodes).run(None, {"x": rand(6), "s": i64([3, 2])})[0].shape == (
        3,
        2,
    )


def test_the_interface_is_onnxruntimes():
    source = model(
        "(float[N,?,3] x, float[2] w, seq(int64[]) s, map(int64, float) m) => (float[N,M,3] y, seq(int64[]) s2) { y = Neg(x)  s2 = Identity(s) }",
        w=f32([1, 2]),
    )
    for method in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        ours, theirs = (
            getattr(loaded, method)()
            for loaded in (runner(source.SerializeToString()), session(source))
        )
        assert [tuple(port)[:2] for port in ours] == [(arg.name, arg.type) for arg in theirs]
    assert [port.shape for port in runner(source).get_inputs()] == [
        arg.shape for arg in session(source).get_inputs()
    ]


@BOTH
@pytest.mark.parametrize(
    ("text", "inputs"),
    [
        ("(seq(float[]) s) => (y, t) { a = SequenceAt(s, zero)  t = SequenceInsert(s, a)  y = ConcatFromSequence<axis=0>(t) }", {"s": [rand(2), rand(3)]}),
        ("(float[2] x) => (y) { e = SequenceEmpty()  n = Neg(x)  s = SequenceInsert(e, n)  y = SequenceLength(s) }", {"x": rand(2)}),
        ("(string[2] x) => (y) { a = Identity(x)  y = Concat<axis=0>(a, a) }", {"x": np.array(["a", "é"])}),
        ("(optional(float[2]) o, float[2] x) => (h, y) { p = Optional(x)  h = OptionalHasElement(o)  y = OptionalGetElement(p) }", {"x": rand(2)}),
        ("(float[2,4] x) => (y) { a = com.microsoft.Gelu(x)  b = com.microsoft.QuickGelu(a)  y = Neg(b) }", {"x": rand(2, 4)}),
        ("(float[2,2] x) => (y) { a = Neg(x)  m = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(a)  y = Identity(a) }", {"x": rand(2, 2)}),
        ("(float[2,2] x) => (y) { a = Neg(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[4, 7]>(a) }", {"x": rand(2, 2)}),
        ("(float[4] x) => (y, n) { b = Cast<to=16>(x)  t = Transpose(b)  y = Cast<to=1>(t)  s = SequenceConstruct(y)  n = SequenceLength(s) }", {"x": rand(4)}),
        ("(seq(float[]) s) => (y) { a = SequenceAt(s, zero)  b = Cast<to=16>(a)  y = Cast<to=1>(b) }", {"s": [f32([1.5])]}),
        ("(float[3] x) => (y) { k = Constant<value=float{0.5}>()  q = QuantizeLinear<output_dtype=22>(x, k)  y = DequantizeLinear(q, k) }", {"x": rand(3)}),
        ("(float[3,2] x, float[2] h) => (y, all) { n = Neg(h)  y, all = Scan<num_scan_inputs=1, body = b (float[2] s, float[2] i) => (float[2] t, float[2] u) { t = Add(s, i)  u = Mul(t, n) }>(h, x) }", {"x": rand(3, 2), "h": rand(2)}),
    ],
)  # fmt: skip
def test_every_kind_of_value_passes(text, inputs, segment_nodes):
    source = model(text, 21, domains={"com.microsoft": 1, "ai.onnx.ml": 3}, zero=i64(0))
    assert_same(session(source).run(None, inputs), runner(source, segment_nodes).run(None, inputs))


def test_dtypes_that_numpy_lacks_are_fed_fetched_and_stored():
    table = np.arange(-8, 8).repeat(256).astype(ml_dtypes.int4)
    source = model(
        "(bfloat16[2] x) => (bfloat16[2] y, float[4096] d) { y = Transpose(x)  d = DequantizeLinear(w, k) }",
        21,
        w=table,
        k=f32(2),
    )
    y, d = runner(source).run(None, {"x": np.array([1.5, -2], ml_dtypes.bfloat16)})
    assert (y.dtype, y.tolist(), d.tolist()) == (
        ml_dtypes.bfloat16,
        [1.5, -2],
        (2 * table.astype(int)).tolist(),
    )


def test_the_results_of_functions_keep_their_names():
    source = model(
        """g (float[2] x) => (float[2] y) { a, same = local.F(x)  y = Add(a, same) }
        <domain: "local", opset_import: ["": 18]> F (i) => (o, p) { t = Neg(i)  o = Abs(t)  p = Identity(i) }""",
        domains={"local": 1},
    )
    x = f32([-1, 2])
    assert_same([abs(x), x, abs(x) + x], runner(source, 1).run(["a", "same", "y"], {"x": x}))


@pytest.mark.parametrize("bodies", [True, False])
def test_our_own_ops(bodies):
    case = cases.small_case("variable")
    cases.assert_same_bits(
        runner(cases.build(case, bodies=bodies)).run(None, case), cases.reference(case)
    )


def test_seeded_draws_are_onnxruntimes():
    source = model(
        "() => (a, b) { a = RandomNormal<shape=[3], seed=1.0>()  b = RandomNormal<shape=[3], seed=1.0>() }"
    )
    ours, theirs = runner(source, 1), session(source)
    for _ in range(2):
        assert_same(theirs.run(None, {}), ours.run(None, {}), exact=True)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("y = MatMul(x, w)", (2, 3, 64)), ("y = MatMul(x, w)", (64,)), ("y = MatMul(x, w)", (0, 64)),
        ("t = Transpose(w)  y = MatMul(x, t)", (2, 3, 50)), ("t = Transpose(w)  y = MatMul(t, x)", (64, 2)),
        ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", (3, 64)), ("y = Gemm<transB=1>(x, w)", (3, 50)),
        ("t = Transpose(w)  y = Gemm<transB=1>(x, t, b)", (3, 64)), ("y = Gemm<transA=1>(x, w)", (64, 3)),
    ],
)  # fmt: skip
def test_products_with_weights_whole_or_in_pieces(body, x, large, monkeypatch):
    if large:
        monkeypatch.setattr(piecewise, "_MIN_MATRIX", 1024)
        monkeypatch.setattr(piecewise, "_PIECE", 3000)
    source, inputs = (
        model(
            f"(float[{','.join('?' * len(x))}] x) => (y) {{ {body} }}", w=rand(64, 50), b=rand(50)
        ),
        {"x": rand(*x)},
    )
    loaded = runner(source)
    assert_same(session(source).run(None, inputs), loaded.run(None, inputs))
    program = loaded._program
    plan = make_plan(program, frozenset(program.model.graph.outputs), frozenset(program.inputs))
    (step,) = plan.steps()  # so no Transpose copies the weight
    in_pieces = large and "transA" not in body and "(t, x)" not in body
    assert (plan.segments[0].spec.piecewise is step.task) == in_pieces


@pytest.mark.parametrize("declared", ["float[4]", "float[]"])
@pytest.mark.parametrize(
    ("shape", "perm"), [((4, 3), "1, 0"), ((4, 300), "1, 0"), ((2, 4, 3), "0, 2, 1")]
)
def test_a_transposed_weight_times_a_vector(declared, shape, perm):
    source = model(
        f"({declared} x) => (y) {{ t = Transpose<perm=[{perm}]>(w)  y = MatMul(t, x) }}",
        w=rand(*shape),
    )
    assert_same([rand(*shape).swapaxes(-1, -2) @ rand(4)], runner(source).run(None, {"x": rand(4)}))


def test_many_small_weights_take_no_file_handles(tmp_path):
    resource = pytest.importorskip("resource")
    adds = " ".join(f"t{i + 1} = Add(t{i}, w{i})" for i in range(300))
    onnx.save(
        model(
            f"(float[256] t0) => (t300) {{ {adds} }}",
            **{f"w{i}": np.ones(256, np.float32) for i in range(300)},
        ),
        tmp_path / "m.onnx",
    )
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert_same([rand(256) + 300], runner(tmp_path / "m.onnx").run(None, {"t0": rand(256)}))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_no_two_results_share_memory():
    loaded, items = (
        runner(model("(seq(float[]) s) => (y) { y = ConcatFromSequence<axis=0>(s) }")),
        [rand(2)],
    )
    fed, first, second = loaded.run(np.array(["s", "y", "y"]), {"s": items})
    assert not np.shares_memory(fed[0], items[0]) and not np.shares_memory(first, second)


def test_providers_that_cannot_start_are_passed_over():
    providers = onnxruntime.get_available_providers()
    loaded = runner(CHAIN, providers=providers)
    assert (
        loaded.get_providers()
        == onnxruntime.InferenceSession(
            CHAIN.SerializeToString(), providers=providers
        ).get_providers()
    )
    np.testing.assert_allclose(loaded.run(["a"], {"x": X})[0], X @ rand(32, 32), atol=2e-2)


def test_a_transposed_weight_can_still_be_fetched_and_fed():
    loaded = runner(
        model("(float[3,32] x) => (y) { t = Transpose(w)  y = MatMul(x, t) }", w=rand(16, 32))
    )
    assert_same([rand(16, 32).T, X @ rand(16, 32).T], loaded.run(["t", "y"], {"x": X}))
    assert_same([X @ rand(32, 16)], loaded.run(None, {"x": X, "t": rand(32, 16)}))


@pytest.mark.parametrize(
    "indices",
    [i64([[99, -100, 5], [5, 5, -1]]), np.array(7, np.int32), i64([]), np.arange(300) % 3],
)
def test_rows_of_a_large_table(indices, monkeypatch):
    monkeypatch.setattr(piecewise, "_MIN_TABLE", 1024)
    monkeypatch.setattr(piecewise, "_WINDOW", 256)
    source = model(
        f"({indices.dtype}[] i) => (y) {{ [embed] y = Gather(w, i) }}", w=rand(100, 2, 4)
    )
    loaded = runner(source)
    assert_same(
        session(source).run(None, {"i": indices}), loaded.run(None, {"i": indices}), exact=True
    )
    assert loaded.cache_info().builds == 0
    with pytest.raises(
        onnxopt.RunError, match="Gather node 'embed' failed: index 100 is out of range"
    ):
        loaded.run(None, {"i": np.array([100], indices.dtype)})


def test_rewritten_convolution_weights_leave_no_files(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    source = model(
        "(float[N,16,8,8] x) => (y) { c = Conv(x, w)  m = Mul(c, k)  y = Relu(m) }",
        w=rand(16, 16, 3, 3) / 9,
        k=f32(0.5),
    )
    loaded, inputs = runner(source), {"x": rand(2, 16, 8, 8)}
    assert_same(session(source).run(None, inputs), loaded.run(None, inputs))
    assert not list(tmp_path.iterdir())
    assert_same(session(source).run(None, inputs), loaded.run(None, inputs))


def test_a_result_is_dropped_after_its_last_reader():
    made, alive, run = [], [], compiled.Loaded.run

    def watched(self, inputs, options):
        alive.append([ref() is not None for ref in made])
        results = run(self, inputs, options)
        made.extend(map(weakref.ref, results))
        return results

    with mock.patch.object(compiled.Loaded, "run", watched):
        runner(CHAIN, 1).run(["y", "a"], {"x": X, "z": Z})
    assert alive == [[], [True], [True, True], [True, False, True]]


def test_tensors_stay_on_the_device_between_segments(monkeypatch):
    """With the CPU standing in for the device."""
    monkeypatch.setitem(segments.DEVICES, "CPUExecutionProvider", "cpu")
    passed, run = [], compiled.Loaded.run
    monkeypatch.setattr(
        compiled.Loaded,
        "run",
        lambda self, inputs, options: (passed.append(type(inputs[0])), run(self, inputs, options))[
            1
        ],
    )
    inputs = {"x": X, "z": Z}
    found = runner(CHAIN, 1, memory_budget="1GiB").run(["y", "b"], inputs)
    assert_same(tapped(CHAIN, "yb").run(None, inputs), found)
    assert passed == [np.ndarray, *[onnxruntime.OrtValue] * 3]


@pytest.mark.gpu
def test_on_the_cuda_provider():
    loaded, inputs = runner(CHAIN, 1, providers=["CUDAExecutionProvider"]), {"x": X, "z": Z}
    assert loaded.get_providers()[0] == "CUDAExecutionProvider"
    np.testing.assert_allclose(
        loaded.run(None, inputs), session(CHAIN).run(None, inputs), atol=2e-2
    )

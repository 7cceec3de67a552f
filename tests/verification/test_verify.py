"""`verify`, the inputs that it makes or is given, and what it survives."""

import json
import os
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import onnxopt
from onnxopt.runtime.library import find_library
from onnxopt.storage.reader import read_model
from onnxopt.verification import model_spec
from onnxopt.verification.inputs.generate import SIZINGS, Recipe, make_feed
from onnxopt.verification.inputs.signature import read_signature
from onnxopt.verification.isolation import CrashError, worker
from tests.jagged import cases
from tests.support import cli, f32, i64, model, rand

pytestmark = pytest.mark.sampled(5)


def network(axis=-1, epsilon=1e-5, row=None, table_row=None):
    w, table = rand(16, 16), rand(50_000, 16)
    if row is not None:
        w[row] *= 1.02
    if table_row is not None:
        table[table_row] *= 1.02
    return model(
        f"""(int64[B,S] ids, float[B,S,16] x) => (float[B,S,16] y, float[B,S,16] n) {{
        [embed] e = Gather(table, ids)  [norm] n = LayerNormalization<epsilon={epsilon:.9f}>(x, gain)  s = Add(e, n)
        [dense] m = MatMul(s, w)  [soft] p = Softmax<axis={axis}>(m)  y = Add(p, m) }}""",
        w=w, table=table, gain=rand(16),
    )  # fmt: skip


def generated(source, turn=0, plan=0):
    signature = read_signature(read_model(source)[0])
    return make_feed(signature.inputs, signature.hints, Recipe(SIZINGS[plan], "varied", turn), {})


@pytest.mark.parametrize(
    ("change", "tensor", "node"),
    [({"row": 3}, "m", "dense"), ({"table_row": 41_234}, "e", "embed"), ({"axis": 1}, "p", "soft"), ({"epsilon": 1e-6}, "n", "norm")],
)  # fmt: skip
def test_a_small_change_is_caught_and_placed(change, tensor, node):
    found = onnxopt.verify(network(), network(**change))
    assert (found.verdict, found.tensor, bool(found)) == ("differ", tensor, False)
    assert node in found.node and f"first tensor to differ is {tensor!r}" in found.detail


@pytest.mark.parametrize(
    ("inputs", "right", "wrong"),
    [
        ("float[1,S] x, int64[1,S] mask", "m = Cast<to=1>(mask)  y = Mul(x, m)", "y = Identity(x)"),
        ("float[N,4] x", "m = MatMul(x, w)  y = Add(m, masked)", "n = Neg(x)  m = MatMul(n, w)  y = Add(m, masked)"),
        ("float[N,S] x", "r = Relu(x)  y = Min(r, six)", "y = Relu(x)"),
        ("float[n,features] x", "y = MatMul(x, w)", "n = Neg(x)  y = MatMul(n, w)"),
        ("float[] x", "y = Conv(x, kernel)", "n = Neg(x)  y = Conv(n, kernel)"),
        ("float16[1,30000] x", "y = Softmax(x)", "n = Neg(x)  y = Softmax(n)"),
        ("float[N,S] x", "y = ArgMax<axis=1>(x)", "y = ArgMin<axis=1>(x)"),
    ],
)  # fmt: skip
def test_differences_that_plain_noise_would_hide(inputs, right, wrong):
    constants = {
        "w": rand(4, 4),
        "masked": f32([0, 0, 0, -1e9]),
        "six": f32(6),
        "kernel": rand(2, 11, 1, 1),
        "unused": np.float16(1),
    }
    a, b = (model(f"({inputs}) => (y) {{ {body} }}", **constants) for body in (right, wrong))
    assert (onnxopt.verify(a, a).verdict, onnxopt.verify(a, b).verdict) == ("agree", "differ")


def test_a_trees_thresholds_are_met():
    text = """(float[N,2] x) => (y) {{ y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1, nodes_treeids=[0,0,0], nodes_nodeids=[0,1,2],
        nodes_featureids=[1,0,0], nodes_modes=["BRANCH_LEQ","LEAF","LEAF"], nodes_values=[{},0.0,0.0], nodes_truenodeids=[1,0,0],
        nodes_falsenodeids=[2,0,0], target_treeids=[0,0], target_nodeids=[1,2], target_ids=[0,0], target_weights=[1.0,2.0]>(x) }}"""
    a, b = (
        model(text.format(threshold), domains={"ai.onnx.ml": 3}) for threshold in (3000.0, 2800.0)
    )
    assert onnxopt.verify(a, b).verdict == "differ"


@pytest.mark.slow
def test_a_rounding_that_falls_the_other_way_raises_no_alarm():
    text = "(float[400000] x) => (y) {{ {}  y = Cast<to=6>(m) }}"
    a, b = (
        model(text.format("m = Mul(x, k)"), k=f32(49)),
        model(text.format("m = Div(x, k)"), k=f32(1 / 49)),
    )
    assert onnxopt.verify(a, b)
    assert not onnxopt.verify(a, b, atol=0)
    assert not onnxopt.verify(a, model(text.format("m = Mul(x, k)"), k=f32(49.1)))


def test_outputs_that_show_nothing_are_not_called_checked():
    a, b = (
        model(f"(float[N] x) => (y) {{ a = Exp(x)  n = Neg(a)  y = {op}(n) }}")
        for op in ("Sqrt", "Log")
    )
    assert onnxopt.verify(a, b) == onnxopt.Verdict(
        "not_checked", "the outputs are empty or NaN on every input"
    )


def test_a_random_output_keeps_its_rank():
    a, b = (
        model(f"(float[N,8] x) => (y, z) {{ y = {op}(x)  z = Neg(x) }}")
        for op in ("RandomNormalLike", "ReduceSum<keepdims=0>")
    )
    assert "rank 0 instead of" in onnxopt.verify(a, b).detail


@pytest.mark.parametrize("data_is_linked", [True, False])
def test_linked_models_are_checked_under_a_new_interface(tmp_path, data_is_linked):
    (blobs := tmp_path / "blobs").mkdir()
    source = model("(float[N,32] x) => (y) { y = MatMul(x, w) }", w=rand(32, 32))
    onnx.save(source, blobs / "model.onnx", save_as_external_data=True, location="weights")
    (tmp_path / "snapshot").mkdir()
    (link := tmp_path / "snapshot/model.onnx").symlink_to(blobs / "model.onnx")
    if data_is_linked:
        link.with_name("weights").symlink_to((blobs / "weights").rename(blobs / "0123"))
    for options in ({}, {"dim": "N=2"}):
        assert onnxopt.optimize(link, **options).report["verification"]["verdict"] == "agree"


def test_tolerances_can_be_chosen():
    a, b = (
        model("(float[4] x) => (float[4] y) { t = Tanh(x)  y = Add(t, k) }", k=f32(k))
        for k in (5, 5.002)
    )
    verdicts = [
        bool(onnxopt.verify(a, b, **own))
        for own in ({}, {"rtol": 1e-3}, {"atol": 3e-3}, {"rtol": 0, "atol": 1e-3})
    ]
    assert verdicts == [False, True, True, False]
    assert onnxopt.verify(a, a, rtol=0, atol=0)
    with pytest.raises(onnxopt.InputError, match="rtol must be a number"):
        onnxopt.verify(a, a, rtol=float("nan"))


def test_a_model_that_amplifies_rounding_raises_no_alarm():
    text = "(float[500] x) => (float[500] y) {{ {}  y = Sin(m) }}"
    a = model(text.format("m = Mul(x, k)"), k=f32(3000))
    b = model(text.format("n = Neg(x)  h = Div(n, j)  m = Neg(h)"), j=f32(1 / 3000))
    assert onnxopt.verify(a, b)
    assert not onnxopt.verify(a, b, rtol=1e-4)
    assert not onnxopt.verify(a, model(text.format("m = Mul(x, k)"), k=f32(3000.1)))


def test_a_model_that_is_fed_ids_may_amplify_rounding_too():
    text = "(int64[500] i) => (float[500] y) {{ x = Gather(t, i)  {}  y = Sin(m) }}"
    a = model(text.format("m = Mul(x, k)"), k=f32(3000), t=rand(300))
    b = model(text.format("n = Neg(x)  h = Div(n, j)  m = Neg(h)"), j=f32(1 / 3000), t=rand(300))
    assert onnxopt.verify(a, b)
    assert not onnxopt.verify(a, b, rtol=1e-4)
    assert not onnxopt.verify(a, model(text.format("m = Mul(x, k)"), k=f32(3000.1), t=rand(300)))


def test_a_fault_in_onnxruntimes_own_rewrites_raises_no_alarm():
    """It merges these two Splits."""
    a = model(
        "(float[6] x) => (float[?] y) { a, b = Split(x)  c, d, e = Split(x)  y = Concat<axis=0>(b, e) }",
        13,
    )
    b = model("(float[6] x) => (float[?] y) { y = Gather(x, at) }", 13, at=i64([3, 4, 5, 4, 5]))
    assert onnxopt.verify(a, b)


@pytest.mark.parametrize(
    ("other", "detail"),
    [
        (
            "(float[N] x, float[N] z) => (float[N] y) { y = Neg(x) }",
            "only the second model needs the input 'z'",
        ),
        (
            "(double[N] x) => (double[N] y) { y = Neg(x) }",
            "is a tensor(double) instead of a tensor(float)",
        ),
        ("(float[N] x) => (float[N] w) { w = Neg(x) }", "only the first model has the output 'y'"),
        ("(float[7] x) => (float[7] y) { y = Neg(x) }", "fixes dims of x"),
    ],
)
def test_interfaces_are_compared(other, detail):
    found = onnxopt.verify(model("(float[N] x) => (float[N] y) { y = Neg(x) }"), model(other))
    assert detail in found.detail
    assert bool(found) == ("[7]" in other)


@pytest.mark.parametrize(
    "text",
    [
        "(float[N,2] x) => (seq(float[N,2]) y) {{ t = {}(x)  y = SequenceConstruct(x, t) }}",
        "(float[N,2] x) => (y) {{ t = {}(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s=[1, 2]>(t) }}",
        '(string[N] x) => (y) {{ t = ai.onnx.ml.LabelEncoder<keys_strings=["red", "tan"], values_floats=[1.0, 2.0], default_float=0.0>(x)  y = {}(t) }}',
        '(map(string, float) x) => (y) {{ t = ai.onnx.ml.DictVectorizer<string_vocabulary=["u", "v"]>(x)  y = {}(t) }}',
    ],
)  # fmt: skip
def test_sequences_maps_and_strings(text):
    a, b = (model(text.format(op), domains={"ai.onnx.ml": 3}) for op in ("Neg", "Abs"))
    assert (onnxopt.verify(a, a).verdict, onnxopt.verify(a, b).verdict) == ("agree", "differ")


def test_each_dim_takes_several_sizes_of_its_own():
    source = model("(float[B,S,T] x, float[B,U] z) => (y) { y = Neg(x) }")
    feeds = [generated(source, plan=plan) for plan in (0, 1)]
    assert [(feed["x"].shape, feed["z"].shape) for feed in feeds] == [
        ((2, 5, 7), (2, 3)),
        ((3, 9, 4), (3, 6)),
    ]


def test_masks_caches_lengths_and_indices_fit():
    source = model(
        """(int64[B,total] attention_mask, int64[B,S] ids, float[B,4,past,8] past_key, int64[B] lengths) => (y) {
        flat = Flatten(ids)  y = Gather(table, flat) }""",
        table=rand(3, 2),
    )
    right, left = generated(source, 0), generated(source, 1)
    assert right["attention_mask"].tolist() == [[1] * 8, [1] * 6 + [0] * 2]
    assert left["attention_mask"].tolist() == [[1] * 8, [0] * 2 + [1] * 6]
    assert (right["ids"].shape, right["past_key"].shape, right["lengths"].tolist()) == (
        (2, 5),
        (2, 4, 3, 8),
        [5, 4],
    )
    assert set(right["ids"].flat) == {0, 1, 2}


def test_spatial_sizes_survive_the_strides():
    source = model(
        """(float[N,1,H,W] x) => (y) { p = MaxPool<kernel_shape=[32,32], strides=[32,32]>(x)  u = Resize(p, , up)  y = Add(x, u) }""",
        up=f32([1, 1, 32, 32]),
    )
    assert onnxopt.verify(source, source).detail == "on 4 generated inputs"


def test_branches_are_sought_and_those_that_never_ran_reported():
    text = """(int64 rate, float[2] x) => (float[2] y) {{ c = Equal(rate, wide)
        y = [outer] If(c) <then_branch = t () => (float[2] a) {{ a = {}(x) }}, else_branch = e () => (float[2] b) {{
            b = Loop(two, , x) <body = l (int64 i, bool go, float[2] s) => (bool on, float[2] r) {{ on = Identity(go)  late = Greater(i, two)
                [inner] r = If(late) <then_branch = u () => (float[2] p) {{ p = Abs(s) }}, else_branch = v () => (float[2] q) {{ q = Neg(s) }}> }}> }}> }}"""
    a, b = (
        model(text.replace("y = [outer]", "[outer] y =").format(op), wide=i64(16000), two=i64(2))
        for op in ("Neg", "Abs")
    )
    found = onnxopt.verify(a, a)
    assert (found.verdict, found.unrun_branches) == ("agree", ["then_branch of If node 'inner'"])
    assert "never ran" in found.detail
    assert onnxopt.verify(a, b).verdict == "differ"


class TestUserFeeds:
    PICKY = "(float[N] x, float[N] z) => (y) {{ r = Reshape(x, size)  y = {}(r, z) }}"

    @pytest.fixture
    def folder(self, tmp_path):
        for name, op in (("a", "Add"), ("b", "Sub")):
            onnx.save(model(self.PICKY.format(op), size=i64([1009])), tmp_path / f"{name}.onnx")
        np.savez(tmp_path / "both.npz", x=rand(1009), z=np.zeros(1009, np.float32))
        np.save(tmp_path / "x=1.npy", rand(1009))
        (tmp_path / "test_data_set_0").mkdir()
        for position in (0, 1):
            onnx.save_tensor(
                numpy_helper.from_array(rand(1009, seed=position)),
                tmp_path / f"test_data_set_0/input_{position}.pb",
            )
        return tmp_path

    @pytest.mark.parametrize(
        ("feeds", "verdict"),
        [([], "not_checked"), (["both.npz"], "agree"), (["x=x=1.npy"], "differ"), (["test_data_set_0"], "differ"), (["both.npz", "test_data_set_0/"], "differ")],
    )  # fmt: skip
    def test_each_form(self, folder, feeds, verdict):
        done = cli(
            folder,
            "verify",
            "a.onnx",
            "b.onnx",
            *(f"--feed={feed}" for feed in feeds),
            "--json",
            "-",
        )
        assert (json.loads(done.stdout)["verdict"], done.returncode, done.stderr) == (
            verdict,
            verdict != "agree",
            "",
        )

    @pytest.mark.parametrize(
        ("feed", "message"),
        [({"xx": rand(3)}, "did you mean 'x'"), ({"x": np.zeros(3)}, "is float64"), ({"x": rand(3, 3)}, "has shape"), (".", "no input_0.pb"), ([rand(3)], "a path or a dict"), (rand(3), "not a ndarray")],
    )  # fmt: skip
    def test_a_bad_one_is_named(self, folder, feed, message):
        with pytest.raises(onnxopt.InputError, match=message):
            onnxopt.optimize(folder / "a.onnx", feed=feed)

    @pytest.mark.slow
    def test_unchecked_is_a_warning_unless_a_check_is_required(self, folder):
        refused = cli(folder, "optimize", "a.onnx", "out.onnx", "--require-verified")
        assert (refused.returncode, (folder / "out.onnx").exists()) == (1, False)
        assert "could not be checked" in refused.stderr
        warned = cli(folder, "optimize", "a.onnx", "out.onnx")
        assert (warned.returncode, warned.stderr[:8], (folder / "out.onnx").exists()) == (
            0,
            "warning:",
            True,
        )
        fed = cli(
            folder, "optimize", "a.onnx", "out.onnx", "--require-verified", "--feed", "both.npz"
        )
        assert (fed.returncode, fed.stderr) == (0, "")
        assert "agree on 1 given input" in fed.stdout


@pytest.mark.skipif(find_library() is None, reason="the op library was not built")
def test_other_peoples_ops():
    """A later version of our own domain is as foreign as any."""
    case = cases.small_case("2d")
    source = cases.build(case, bodies=False)
    source.opset_import[1].version = 2
    source.functions.extend(cases.build(case).functions)
    del source.functions[0].node[-1]  # so that only the library can run it
    source.functions[0].node.add(
        op_type="Unheard", domain="acme", output=source.functions[0].output[-1:]
    )
    source.functions[0].opset_import.add(domain="acme", version=1)
    assert onnxopt.verify(source, source, feed=case).verdict == "not_checked"
    assert onnxopt.verify(source, source, feed=case, op_library=find_library())
    with pytest.raises(onnxopt.InputError, match="does not exist"):
        onnxopt.verify(source, source, op_library="none.so")


def test_a_large_model_is_checked_in_the_runner(monkeypatch):
    monkeypatch.setattr(model_spec, "_MOST_PLAIN", 1000)
    assert "in the runner" in onnxopt.optimize(network()).report["verification"]["detail"]
    assert onnxopt.verify(network(), network(row=3)).tensor == "m"


ENDLESS = model(
    """(float[1] x) => (float[1] y) { y = Loop(, go, x) <body = b (int64 i, bool c, float[1] s) => (bool d, float[1] t) { d = Identity(c)  t = Neg(s) }> }""",
    go=np.array(True),
)
PLAIN = model("(float[1] x) => (float[1] y) { y = Neg(x) }")


@pytest.mark.slow
def test_a_hang_is_a_verdict():
    assert onnxopt.verify(PLAIN, PLAIN)  # which starts the worker
    found = [onnxopt.verify(*pair, timeout=3) for pair in ((ENDLESS, PLAIN), (PLAIN, ENDLESS))]
    assert [each.verdict for each in found] == ["not_checked", "differ"]
    assert all("no answer in" in each.detail for each in found)


def test_a_crash_is_an_error_and_the_worker_starts_again():
    with worker(keep=False) as remote:
        with pytest.raises(CrashError, match=r"crashed \(Abort"):
            remote.call(60, os.abort)
        assert remote.call(60, print, "noise") is None
        assert remote.call(60, max, 1, 2) == 2


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_hanging_worker_ends_with_its_parent():
    code = "import os, time; from onnxopt.verification.isolation import Worker; w = Worker(); print(w.call(60, os.getpid), flush=True); w.call(600, time.sleep, 600)"
    with subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE) as parent:
        pid = int(parent.stdout.readline())
        parent.kill()
    deadline = time.monotonic() + 30
    while (alive := os.path.exists(f"/proc/{pid}/fd/0")) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not alive

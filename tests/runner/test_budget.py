"""The memory budget, and the two commands."""

import json
import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.common.units import MIB
from onnxopt.storage.arrays import write_arrays
from tests.support import assert_same, f32, i64, model, rand, runner, session

LAYERS, WIDTH = 24, 1024  # of 4 MiB each


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    nodes = " ".join(
        f"[layer{i}] m{i} = MatMul(t{i}, w{i})  t{i + 1} = Tanh(m{i})" for i in range(LAYERS)
    )
    weights = {f"w{i}": rand(WIDTH, WIDTH, seed=i) / 32 for i in range(LAYERS)}
    source = model(
        f"(float[n,{WIDTH}] t0) => (float[n,{WIDTH}] t{LAYERS}) {{ {nodes} }}", **weights
    )
    onnx.save(source, folder / "model.onnx", save_as_external_data=True, location="weights")
    np.savez(folder / "in.npz", t0=rand(8, WIDTH))
    return folder


def cli(folder, *arguments):
    return subprocess.run(
        [sys.executable, "-m", "onnxopt", *arguments], cwd=folder, capture_output=True, text=True
    )


def least_for(source, feed):
    with pytest.raises(onnxopt.BudgetError) as refusal:
        runner(source, memory_budget=1).run(None, feed)
    return refusal.value.least


def test_a_refusal_gives_the_least_that_would_do(folder):
    path, feed = folder / "model.onnx", {"t0": rand(8, WIDTH)}
    least = least_for(path, feed)
    short = runner(path, memory_budget=least - MIB)
    with pytest.raises(
        onnxopt.BudgetError, match=rf"needs {least // MIB}MiB, at MatMul node 'layer\d+'$"
    ):
        short.run(None, feed)
    assert short.cache_info().builds == 0
    assert_same(session(path).run(None, feed), runner(path, memory_budget=least).run(None, feed))
    assert (
        json.loads(cli(folder, "plan", "model.onnx", "--dim", "n=8", "--json", "-").stdout)[
            "least_budget"
        ]
        == least
    )


def test_weights_stay_resident_as_far_as_the_budget_allows(folder):
    path, small, large = folder / "model.onnx", {"t0": rand(8, WIDTH)}, {"t0": rand(1024, WIDTH)}
    loaded, resident = runner(path, memory_budget=least_for(path, small) + 40 * MIB), []
    for feed in (small, small, large, small):
        assert_same(session(path).run(None, feed), loaded.run(None, feed))
        resident.append((loaded.cache_info().resident_bytes / MIB, loaded.cache_info().builds))
    assert 30 < resident[0][0] <= 40
    assert resident[1] == resident[0]
    assert resident[2][0] < resident[0][0] == resident[3][0]
    everything = runner(path, memory_budget="1GiB")
    everything.run(None, small)
    assert everything.cache_info().resident_bytes >= LAYERS * 4 * MIB


def test_a_size_that_depends_on_data_is_refused_at_its_step():
    source = model(
        "(int64[1] n) => (float[1] y) { m = Abs(n)  [fill] big = ConstantOfShape(m)  y = ReduceSum(big) }"
    )
    loaded = runner(source, memory_budget="64MiB")
    with pytest.raises(
        onnxopt.BudgetError, match=r"at (ConstantOfShape node 'fill'|ReduceSum)"
    ) as refusal:
        loaded.run(None, {"n": i64([2**40])})
    assert refusal.value.least > 2**42
    assert_same([f32([0])], loaded.run(None, {"n": i64([1000])}))


def test_a_size_that_nothing_foretells_is_refused_once_it_is_seen():
    source = model("(bool[N] x) => (int64[1] y) { [find] at = NonZero(x)  y = Shape<start=1>(at) }")
    loaded = runner(source, memory_budget="40MiB")
    assert_same([i64([0])], loaded.run(None, {"x": np.zeros(4 * MIB, bool)}))
    with pytest.raises(onnxopt.BudgetError, match="at NonZero node 'find'"):
        loaded.run(None, {"x": np.ones(4 * MIB, bool)})


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
def test_run_stays_within_a_budget_smaller_than_the_model(folder):
    done = cli(
        folder,
        "run",
        "model.onnx",
        "--feed",
        "in.npz",
        "--fetch",
        "m3",
        "--fetch",
        "t24",
        "--out",
        "out.npz",
        "--memory-budget",
        "64MiB",
        "--json",
        "run.json",
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert "Peak memory" in done.stdout and "float32[8, 1024]" in done.stdout
    assert json.loads((folder / "run.json").read_text())["peak_bytes"] <= 64 * MIB
    results = np.load(folder / "out.npz")
    assert list(results) == ["m3", "t24"]
    assert_same(session(folder / "model.onnx").run(None, {"t0": rand(8, WIDTH)}), [results["t24"]])


@pytest.mark.skipif(sys.platform != "linux", reason="the peak is read from /proc")
@pytest.mark.parametrize(
    ("dtype", "layer", "shape"),
    [
        ("float16", "t{j} = MatMul(t{i}, w{i})", (2048, 2048)),
        ("float", "c{i} = Cast<to=1>(w{i})  t{j} = MatMul(t{i}, c{i})", (2048, 2048)),
        ("float", "c{i} = ConstantOfShape(size)  t{j} = MatMul(t{i}, c{i})", (1,)),
    ],
)
def test_what_onnxruntime_computes_from_constants_counts(tmp_path, dtype, layer, shape):
    layers = " ".join(layer.format(i=i, j=i + 1) for i in range(6))
    weights = {f"w{i}": np.zeros(shape, np.float16) for i in range(6)}
    onnx.save(
        model(f"({dtype}[1,2048] t0) => (t6) {{ {layers} }}", size=i64([2048, 2048]), **weights),
        tmp_path / "m.onnx",
    )
    np.savez(tmp_path / "in.npz", t0=np.ones((1, 2048), "f2" if "16" in dtype else "f4"))
    least = least_for(tmp_path / "m.onnx", dict(np.load(tmp_path / "in.npz")))
    for budget in (least, least + 50 * MIB):
        done = cli(
            tmp_path,
            "run",
            "m.onnx",
            "--feed",
            "in.npz",
            "--threads",
            "1",
            "--memory-budget",
            str(budget),
            "--json",
            "-",
        )
        assert json.loads(done.stdout)["peak_bytes"] <= budget


def test_resident_quantized_weights_give_the_same_results():
    w = np.random.default_rng(0).integers(-128, 128, (256, 256), np.int8)
    source = model(
        "(float[2,256] x) => (y) { d = DequantizeLinear(w, k)  y = MatMul(x, d) }",
        w=w,
        k=f32(0.001),
    )
    for budget in (None, "1GiB"):
        feed = {"x": rand(2, 256)}
        assert_same(
            session(source).run(None, feed), runner(source, memory_budget=budget).run(None, feed)
        )


def test_dims_of_one_name_may_differ():
    source = model("(float[n,1] x, float[n] z) => (y) { a = Add(x, z)  y = Neg(a) }")
    loaded = runner(source, memory_budget="40MiB")
    assert loaded.run(None, {"x": rand(6000, 1), "z": rand(1)})[0].shape == (6000, 1)


def test_plan_prints_the_order_the_releases_and_the_peak(folder):
    done = cli(folder, "plan", "model.onnx")
    assert re.search(r"layer1 .* t1, w1", done.stdout)
    for expected in (
        "Alive at the peak",
        "float[1024, 1024]",
        "1 was taken for n",
        "Least --memory-budget",
    ):
        assert expected in done.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run model.onnx", "needed but not fed: 't0'"),
        ("run model.onnx --feed none.npz", "none.npz: No such file"),
        ("run model.onnx --feed model.onnx", "neither a .npz nor a .npy"),
        ("run model.onnx --feed in.npz --feed in.npz", "'t0' is fed twice"),
        ("run model.onnx --feed t0=in.npz", "names its arrays itself"),
        ("run model.onnx --feed in.npz --out in.npz", "would overwrite"),
        ("run model.onnx --feed in.npz --out weights", "would overwrite"),
        ("run model.onnx --feed in.npz --memory-budget 1MiB", "needs"),
        ("plan model.onnx --dim m=1", "no input dim named 'm'"),
        ("plan model.onnx --input-shape t0:1,5", "MatMul node 'layer0' cannot take"),
        ("plan model.onnx --fetch t99", "did you mean"),
    ],
)
def test_bad_input_gets_one_line(folder, arguments, message):
    done = cli(folder, *arguments.split())
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert message in done.stderr


def test_results_of_every_kind_are_saved(tmp_path):
    source = model(
        "(float[2] x, string[1] t) => (file, s, b) { file = Identity(t)  s = SequenceConstruct(x, x)  b = Neg(x) }"
    )
    onnx.save(source, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.array([1, 2], ">f4"))
    np.savez(tmp_path / "t.npz", t=np.array(["é"]))
    assert (
        cli(
            tmp_path, "run", "m.onnx", "--feed", "x=x.npy", "--feed", "t.npz", "--out", "out.npz"
        ).stderr
        == ""
    )
    saved = {name: array.tolist() for name, array in np.load(tmp_path / "out.npz").items()}
    assert saved == {"file": ["é"], "s[0]": [1, 2], "s[1]": [1, 2], "b": [-1, -2]}
    write_arrays(
        tmp_path / "out.npz",
        {"b": np.array([1.5], ml_dtypes.bfloat16), "m": [{4: 0.5}], "none": None},
    )
    assert {name: a.tolist() for name, a in np.load(tmp_path / "out.npz").items()} == {
        "b": [1.5],
        "m[0]": '{"4": 0.5}',
    }


def test_the_manual_runs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"x": rand(8, WIDTH)}
    (code,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/runner.md").read_text(), re.S
    )
    exec(code.replace('"input"', '"t0"').replace('"hidden"', '"t7"'), names)
    assert_same(names["y"], names["again"])

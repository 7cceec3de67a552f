"""A run stays within its memory budget, or is refused with the budget that would do."""

import json
import re
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.common.units import MIB
from onnxopt.runner.ledger import BudgetLedger, Reservation
from tests.runner.layers import WIDTH, needs_pool, save_layers
from tests.support import assert_same, cli, f32, i64, model, rand, runner, session

LAYERS = 24


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("layers"), LAYERS)


def least_for(source, feed):
    with pytest.raises(onnxopt.BudgetError) as refusal:
        runner(source, memory_budget=1).run(None, feed)
    return refusal.value.least


@pytest.mark.slow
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
    with pytest.raises(onnxopt.BudgetError) as refusal:
        onnxopt.Runner(path, memory_budget=1).run(None, feed)  # `plan` counts a thread a core
    least = refusal.value.least
    assert (
        json.loads(cli(folder, "plan", "model.onnx", "--dim", "n=8", "--json", "-").stdout)[
            "least_budget"
        ]
        == least
    )


@pytest.mark.slow
def test_weights_stay_resident_as_far_as_the_budget_allows(folder):
    path, small, large = folder / "model.onnx", {"t0": rand(8, WIDTH)}, {"t0": rand(1024, WIDTH)}
    loaded, resident = runner(path, memory_budget=least_for(path, small) + 40 * MIB, pack=False), []
    for feed in (small, small, large, small, large, *[small] * 18):
        assert_same(session(path).run(None, feed), loaded.run(None, feed))
        resident.append((loaded.cache_info().resident_bytes / MIB, loaded.cache_info().builds))
    assert 30 < resident[0][0] <= 40
    assert resident[1] == resident[0]
    assert resident[2][0] < resident[0][0] == resident[-1][0]
    assert resident[2] == resident[3] == resident[4]  # nothing is loaded only to be evicted
    everything = runner(path, memory_budget="1GiB")
    everything.run(None, small)
    assert everything.cache_info().resident_bytes >= LAYERS * 4 * MIB


@pytest.mark.slow
@needs_pool
def test_what_is_not_resident_is_packed_and_then_nothing_is_built(folder):
    path, feed = folder / "model.onnx", {"t0": rand(8, WIDTH)}
    loaded, counts = runner(path, memory_budget=least_for(path, feed) + 40 * MIB), []
    for _ in range(6):
        assert_same(session(path).run(None, feed), loaded.run(None, feed))
        counts.append(loaded.cache_info()[5:])
    _, resident, packed = counts[-1]
    assert counts[0][2] == 0 and counts[-2] == counts[-1]
    assert resident > 20 * MIB and resident + packed >= LAYERS * 4 * MIB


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
    source = model("(float[N] x, bool[N] c) => (y) { [find] at = Compress(x, c)  y = Shape(at) }")
    x = np.ones(5 * MIB // 2, np.float32)
    loaded = runner(source, memory_budget="40MiB")
    assert_same([i64([0])], loaded.run(None, {"x": x, "c": x < 0}))
    with pytest.raises(onnxopt.BudgetError, match="at Compress node 'find'"):
        loaded.run(None, {"x": x, "c": x > 0})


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


@pytest.mark.slow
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


UNFORESEEN = {
    "a contrib op": """m = Abs(n)  row = ConstantOfShape(m)  a = Unsqueeze(row, zero)
        [big] b = com.microsoft.FusedMatMul<transA=1>(a, a)  y = ReduceSum(b)""",
    "a loop": """trips = Squeeze(n)  [big] b = Loop<body = g (int64 i, bool c) => (bool d, float[] r) {
        d = Identity(c)  f = Cast<to=1>(i)  r = Expand(f, n) }>(trips, "")  y = ReduceSum(b)""",
}


@needs_pool
@pytest.mark.parametrize("kind", UNFORESEEN)
def test_the_allocator_refuses_what_no_plan_foresees(kind):
    source = model(
        f"(int64[1] n) => (y) {{ {UNFORESEEN[kind]} }}", domains={"com.microsoft": 1}, zero=i64([0])
    )
    loaded = runner(source, memory_budget="60MiB")
    for size in (10, 6000, 1500, 6000, 10):  # squared, in floats: 137 MiB is too much, 9 are not
        feed = {"n": i64([size])}
        if size < 6000:
            assert_same(session(source).run(None, feed), loaded.run(None, feed))
            continue
        with pytest.raises(onnxopt.BudgetError, match=r"node 'big'|Expand") as refusal:
            loaded.run(None, feed)
        assert refusal.value.least > 60 * MIB


@needs_pool
def test_a_kernel_that_needs_more_than_planned_gets_the_room_of_resident_weights():
    layers = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(8))
    source = model(
        f"(float[1,{WIDTH}] t0, int64[1] n) => (t8, y) {{ {layers} {UNFORESEEN['a loop']} }}",
        **{f"w{i}": rand(WIDTH, WIDTH, seed=i) / 32 for i in range(8)},
    )
    loaded, resident = runner(source, memory_budget="80MiB"), []
    for size in (1, 2200):
        feed = {"t0": rand(1, WIDTH), "n": i64([size])}
        assert_same(session(source).run(None, feed), loaded.run(None, feed))
        resident.append(loaded.cache_info().resident_bytes)
    assert resident[1] < 32 * MIB < resident[0]


def test_a_feed_that_onnxruntime_must_copy_counts_twice():
    source, x = model("(float[N,M] x) => (y) { y = ReduceSum(x) }"), np.ones((2048, 2048), "f4")
    assert least_for(source, {"x": x.T}) == least_for(source, {"x": x}) + x.nbytes


def test_waiting_runs_take_turns_in_order():
    ledger, started = BudgetLedger(100, 0), []
    ledger.enter(first := Reservation(60, alone=False))

    def run(size):
        ledger.enter(reservation := Reservation(size, alone=False))
        started.append(size)
        ledger.leave(reservation)

    threads = [threading.Thread(target=run, args=[size]) for size in (100, 1)]
    for count, thread in enumerate(threads, 1):
        thread.start()
        while thread.is_alive() and len(ledger._waiting) < count:
            time.sleep(0.001)
    assert not started  # though the small one would fit
    ledger.leave(first)
    for thread in threads:
        thread.join()
    assert (started, ledger.free) == ([100, 1], 100)


def test_an_interrupted_run_gives_back_its_reservation(folder, monkeypatch):
    loaded = runner(folder / "model.onnx", memory_budget="80MiB")
    loaded.run(None, {"t0": rand(8, WIDTH)})
    monkeypatch.setattr("onnxopt.runner.ledger.trim_heap", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        loaded.run(None, {"t0": rand(2048, WIDTH)})
    assert loaded._ledger.free + loaded.cache_info().resident_bytes == loaded._ledger.room


def test_threads_and_other_requests_count(folder):
    path, feed = folder / "model.onnx", {"t0": rand(8, WIDTH)}
    loaded = runner(path, memory_budget=(least := least_for(path, feed)))
    for layer in range(1, 9):
        loaded.run([f"t{layer}"], feed)
    assert loaded.cache_info().currsize < 4
    with pytest.raises(onnxopt.BudgetError):
        runner(path, memory_budget=least, threads=64).run(None, feed)


def hidden(nodes, **weights):
    """The nodes make y from x, whose sizes no plan can see."""
    text = f"""(bool c, float[N] flat, int64[3] s) => (out) {{ out = If(c) <
        then_branch = a () => (float[] y) {{ x = Reshape(flat, s)  {nodes} }},
        else_branch = b () => (float[] z) {{ z = Identity(flat) }}> }}"""
    feed = {"c": np.array(True), "flat": rand(512_000), "s": i64([1, 1000, 512])}
    return model(text, domains={"com.microsoft": 1}, **weights), feed


@needs_pool
def test_what_malloc_gives_a_kernel_of_unknown_size_counts():
    source, feed = hidden("y = Unique(x)")
    loaded = runner(source, memory_budget="40MiB")
    with pytest.raises(onnxopt.BudgetError):
        loaded.run(None, feed)
    assert loaded.cache_info().builds == 0


@pytest.mark.slow
@needs_pool
def test_a_refusal_inside_a_parallel_loop_is_no_crash(tmp_path):
    source, feed = hidden(
        """h = Cast<to=10>(x)  o, k, v = com.microsoft.GroupQueryAttention<num_heads=4,
        kv_num_heads=4>(h, h, h, "", "", last, total)  y = Cast<to=1>(o)""",
        last=np.array([999], np.int32),
        total=np.array(1000, np.int32),
    )
    onnx.save(source, tmp_path / "m.onnx")
    np.savez(tmp_path / "in.npz", **feed)
    code = """import numpy as np, onnxopt
for size in range(44, 56):
    try:
        onnxopt.Runner("m.onnx", None, size << 20, threads=2).run(None, dict(np.load("in.npz")))
    except onnxopt.BudgetError:
        print("refused")"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 0 and b"refused" in done.stdout


def test_dims_of_one_name_may_differ():
    source = model("(float[n,1] x, float[n] z) => (y) { a = Add(x, z)  y = Neg(a) }")
    loaded = runner(source, memory_budget="40MiB")
    assert loaded.run(None, {"x": rand(6000, 1), "z": rand(1)})[0].shape == (6000, 1)


def test_the_manual_runs(folder, monkeypatch):
    monkeypatch.chdir(folder)
    names = {"x": rand(8, WIDTH)}
    (code,) = re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/runner.md").read_text(), re.S
    )
    exec(code.replace('"input"', '"t0"').replace('"hidden"', '"t7"'), names)
    assert_same(names["y"], names["again"])

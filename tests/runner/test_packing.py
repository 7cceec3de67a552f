"""Weights are packed into temporary files, or a whole model stays resident, with equal results."""

import gc
import os
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.common.units import MIB
from onnxopt.runner import compiling, piecewise
from onnxopt.runtime.memory import resident_bytes, trim_heap
from tests.properties.random_graphs import SIZES, feed, random_graph
from tests.runner.layers import WIDTH, needs_pool, save_layers
from tests.runner.test_running import CHAIN, X, Z
from tests.support import assert_same, f32, i64, model, plain_session, rand, runner, session

pytestmark = needs_pool
FEED = {"t0": rand(8, WIDTH)}
CODES = np.random.default_rng(0).integers(0, 256, (512, 512), np.uint8)


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    return save_layers(tmp_path_factory.mktemp("layers"), 12) / "model.onnx"


def test_the_second_run_packs_and_the_weights_leave_memory(layers, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loaded, expected, counts = runner(layers), session(layers).run(None, FEED), []
    for _ in range(3):
        assert_same(expected, loaded.run(None, FEED))
        trim_heap()
        counts.append((*loaded.cache_info()[5:], resident_bytes()[0]))
    assert [packed // MIB for _, _, packed, _ in counts] == [0, 48, 48]
    assert counts[1][0] == counts[2][0]
    assert counts[2][3] - counts[0][3] < 16 * MIB
    assert not list(tmp_path.iterdir())
    del loaded
    gc.collect()
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


def test_inner_tensors_use_what_is_packed_but_are_slow_to_pack(layers):
    loaded = runner(layers)
    packed = [loaded.run(["t4"], FEED) and loaded.cache_info().packed_bytes for _ in range(10)]
    assert [size // MIB for size in packed[-2:]] == [0, 16]


@pytest.mark.parametrize("reason", ["asked", "tmpfs", "disk full", "threads"])
def test_it_runs_without_packing(layers, reason, monkeypatch):
    if reason == "tmpfs":
        if not os.access("/dev/shm", os.W_OK):
            pytest.skip("needs a tmpfs")
        monkeypatch.setenv("TMPDIR", "/dev/shm")
        monkeypatch.setattr(tempfile, "tempdir", None)
    elif reason == "disk full":
        monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: open("/dev/full", "wb"))  # noqa: SIM115
    elif reason == "threads":
        monkeypatch.setattr(compiling, "_MAX_PACKED_THREADS", 0)
    loaded = runner(layers, pack=reason != "asked", threads=2)
    for _ in range(3):
        assert_same(session(layers).run(None, FEED), loaded.run(None, FEED))
    assert loaded.cache_info().packed_bytes == 0


@pytest.mark.parametrize(
    ("body", "depth"),
    [
        ("y = MatMul(x, w)", 512),
        ("t = Transpose(w)  y = MatMul(x, t)", 200),
        ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", 512),
    ],
)
def test_a_large_matrix_is_packed_in_bands(body, depth, monkeypatch):
    monkeypatch.setattr(piecewise, "_MIN_MATRIX", 1024)
    monkeypatch.setattr(piecewise, "BAND", 150_000)
    source = model(f"(float[N,{depth}] x) => (y) {{ {body} }}", w=rand(512, 200) / 16, b=rand(200))
    loaded = runner(source)
    for rows in (3, 3, 0, 1, 70):
        inputs = {"x": rand(depth, rows).T}
        assert_same(session(source).run(None, inputs), loaded.run(None, inputs))
    assert loaded.cache_info().builds > 3


@pytest.mark.parametrize("options", [{}, {"pack": False}, {"memory_budget": "1GiB"}])
@pytest.mark.parametrize(
    ("body", "weights"),
    [
        ("d = DequantizeLinear(w, k)  y = MatMul(x, d)", {"w": CODES.view(np.int8), "k": f32(0.001)}),
        ("d = DequantizeLinear<axis=1>(w, k)  y = MatMul(x, d)", {"w": CODES, "k": rand(512) / 900}),
        (
            "y = com.microsoft.MatMulNBits<K=512, N=1024, bits=4, block_size=32, accuracy_level=4>(x, w, k)",
            {"w": CODES.reshape(1024, 16, 16), "k": rand(1024 * 16) / 90},
        ),
    ],
)  # fmt: skip
def test_quantized_weights_give_what_a_default_session_gives(body, weights, options):
    source = model(
        f"(float[2,512] x) => (y) {{ {body} }}", 21, domains={"com.microsoft": 1}, **weights
    )
    loaded, inputs = runner(source, **options), {"x": rand(2, 512)}
    for _ in range(3):
        assert_same(plain_session(source).run(None, inputs), loaded.run(None, inputs), exact=True)


@pytest.mark.parametrize("budget", [None, "1GiB"])
def test_a_seeded_sequence_stays_in_one_session(budget):
    source = model(
        "() => (y) { r = RandomNormal<shape=[1,512], seed=1.0>()  y = MatMul(r, w) }",
        w=rand(512, 512) / 16,
    )
    ours, theirs = runner(source, memory_budget=budget), session(source)
    for _ in range(3):
        assert_same(theirs.run(None, {}), ours.run(None, {}))
    assert ours.cache_info().resident_bytes == 0  # which could be evicted


@pytest.mark.parametrize("budget", [None, "50MiB", "1GiB"])
def test_a_full_disk_only_costs_speed(budget, monkeypatch):
    monkeypatch.setattr(compiling, "write_pieces", mock.Mock(side_effect=OSError(28, "full")))
    source = model("(float[1,16,8,8] x) => (y) { y = Conv(x, w) }", w=rand(16, 16, 3, 3))
    loaded, inputs = runner(source, memory_budget=budget), {"x": rand(1, 16, 8, 8)}
    for _ in range(2):
        assert_same(session(source).run(None, inputs), loaded.run(None, inputs))


class TestWhole:
    @pytest.mark.sampled(19)
    def test_random_graphs(self, seed):
        source = random_graph(seed)
        ours, theirs = runner(source, 4, memory_budget="1GiB"), session(source)
        for inputs in map(feed, [*SIZES, *SIZES]):
            try:
                expected = theirs.run(None, inputs)
            except Exception:  # not a valid input
                continue
            assert_same(expected, ours.run(None, inputs))

    @pytest.mark.slow
    def test_it_is_one_session_until_a_run_needs_the_room(self, layers):
        loaded, large = runner(layers, memory_budget="140MiB"), {"t0": rand(4096, WIDTH)}
        loaded.run(None, FEED)
        assert loaded.cache_info().segments == 1
        for inputs in (large, FEED):
            assert_same(session(layers).run(None, inputs), loaded.run(None, inputs))
            assert loaded.cache_info().segments > 1

    def test_a_repeated_request_is_still_checked(self):
        loaded = runner(CHAIN, memory_budget="64MiB")
        for inputs in ({"x": X, "z": Z}, {"z": Z[:2], "x": X[:2]}, {"x": X.tolist(), "z": Z}) * 2:
            for _ in range(2):
                assert_same(session(CHAIN).run(None, inputs), loaded.run(None, inputs))
        loaded.run(None, {"x": X, "z": Z})
        for x, error, message in (
            (X.astype(np.int32), onnxopt.InputError, "is int32"),
            (X.astype(">f4"), onnxopt.InputError, "is >f4"),
            (X[:, :5], onnxopt.InputError, "has shape"),
            (X[:2], onnxopt.RunError, "Add node 'c' failed"),
            (np.zeros((2**19, 32), "f4"), onnxopt.BudgetError, "too small"),
        ):
            with pytest.raises(error, match=message):
                loaded.run(None, {"x": x, "z": Z})

    def test_results_share_no_memory(self):
        source = model("(float[2] x) => (x, y, w) { y = Identity(x) }", w=f32([1, 2]))
        loaded, x = runner(source, memory_budget="64MiB"), f32([3, 4])
        for names in (["y"], ["y", "y"], ["x", "y", "w"]):
            for _ in range(3):
                found = loaded.run(names, {"x": x})
                assert [a.tolist() for a in found] == [
                    [1, 2] if n == "w" else [3, 4] for n in names
                ]
                for array in found:
                    array[:] = 0

    def test_a_table_may_be_fed_in_place_of_its_default(self, tmp_path):
        source = model("(int64[1] i, float[300,2] w) => (y) { y = Gather(w, i) }", w=rand(300, 2))
        onnx.save(source, tmp_path / "m.onnx")
        loaded = runner(tmp_path / "m.onnx", memory_budget="64MiB")
        for more in ({}, {}, {"w": -rand(300, 2)}, {"w": -rand(300, 2)}, {}):
            inputs = {"i": i64([7])} | more
            assert_same(session(source).run(None, inputs), loaded.run(None, inputs))

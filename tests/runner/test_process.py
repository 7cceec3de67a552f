"""A runner outlives a fork, and whatever is done to the model's files."""

import os
import shutil
import signal
import subprocess
import sys

import onnx
import pytest

import onnxopt
from tests.runner.layers import needs_pool, save_layers
from tests.runner.test_running import CHAIN, X
from tests.support import assert_same, model, rand, runner, session


def python(folder, code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=folder, timeout=60, capture_output=True, text=True)


def test_the_file_may_be_removed_but_not_changed(tmp_path):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for path in paths:
        onnx.save(CHAIN, path)
    removed, changed = map(runner, paths)
    paths[0].unlink()
    paths[1].write_bytes(b"")
    assert_same([X @ rand(32, 32)], removed.run(["a"], {"x": X}))
    with pytest.raises(onnxopt.InputError, match="has changed"):
        changed.run(["a"], {"x": X})


def test_more_data_files_than_handles_may_be_removed(tmp_path):
    resource = pytest.importorskip("resource")
    count = len(os.listdir("/dev/fd")) + 200
    adds = " ".join(f"t{i + 1} = Add(t{i}, w{i})" for i in range(count))
    weights = {f"w{i}": rand(301, seed=i) for i in range(count)}
    source, feed = (
        model(f"(float[301] t0) => (t{count}) {{ {adds} }}", **weights),
        {"t0": rand(301)},
    )
    expected = session(source).run(None, feed)
    (folder := tmp_path / "model").mkdir()
    onnx.save(source, folder / "m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (count, limits[1]))
    try:
        loaded = runner(folder / "m.onnx")
        shutil.rmtree(folder)
        assert_same(expected, loaded.run(None, feed))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


# The file changes at the worst moment: when its weights have been mapped, and before they are read.
OVERWRITING = """
import faulthandler, os, sys, numpy as np, onnxopt
from onnxopt.runner import piecewise, reading
from onnxopt.runtime import library
how, window = sys.argv[1], reading._window
if how == "pieces":
    piecewise._MIN_MATRIX = 1
if how == "no library":
    library.find_library = lambda: None
runner, feed = onnxopt.Runner("model.onnx", pack=False), dict(np.load("in.npz"))
runner.run(None, feed)
faulthandler.enable()
def overwrite(*arguments):
    data = window(*arguments)
    with open("weights", "r+b") as file:
        file.write(b"other") if how == "in place" else file.truncate(0)
    return data
reading._window = overwrite
try:
    runner.run(None, feed)
except onnxopt.InputError as error:
    print(error)
"""


@pytest.mark.sampled(4)
@pytest.mark.skipif(sys.platform == "win32", reason="a mapped file cannot be cut")
@pytest.mark.parametrize("how", ["cut", "in place", "pieces", "no library"])
def test_a_file_that_is_overwritten_during_a_run_is_an_error(tmp_path, how):
    done = python(save_layers(tmp_path, 1), OVERWRITING, how)
    assert (done.returncode, done.stderr) == (0, "")
    assert "has changed" in done.stdout


@needs_pool
def test_the_programs_own_bus_error_is_not_hidden(tmp_path):
    code = """
import faulthandler, mmap, numpy as np, onnxopt
faulthandler.enable()
onnxopt.Runner("model.onnx").run(None, dict(np.load("in.npz")))
with open("in.npz", "r+b") as file:
    mapping = mmap.mmap(file.fileno(), 0)
    file.truncate(0)
    mapping[0]
"""
    done = python(save_layers(tmp_path, 1), code)
    assert done.returncode == -signal.SIGBUS and "Bus error" in done.stderr


FORKING = """
import faulthandler, os, sys, threading, numpy as np, onnxopt
runner = onnxopt.Runner("model.onnx", None, sys.argv[1] or None, threads=2, cache_size=1)
feed, done = dict(np.load("in.npz")), threading.Event()
(expected,) = runner.run(None, feed)
def check():
    np.testing.assert_allclose(runner.run(None, feed)[0], expected, atol=1e-5)
def serve():
    while not done.is_set():
        check()
check()
(thread := threading.Thread(target=serve, daemon=True)).start()
for _ in range(2):
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(30, exit=True)
        for i in range(1, 5):
            runner.run([f"t{i}"], feed)
        check(), check(), check()
        sys.exit()
    assert not os.waitpid(child, 0)[1]
done.set(), thread.join()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="fork is safe only there")
@pytest.mark.parametrize("budget", ["", "50MiB", "1GiB"])
def test_a_forked_child_runs_and_exits(tmp_path, budget):
    done = python(save_layers(tmp_path, 4), FORKING, budget)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr

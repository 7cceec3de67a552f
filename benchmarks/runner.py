"""The runner's memory and latency beside InferenceSession's, its budget, and its cache."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx

import onnxopt
from benchmarks import planning, tools
from benchmarks.contestants import load, memory, prepare_b
from benchmarks.scoreboard import Scoreboard
from benchmarks.soundness import disagreement, outputs
from models import feeds, stress
from models.catalogue import MODELS
from onnxopt.common.units import MIB

# The feed, and the most that the peak may be of A's and of B's.
_WORKLOADS: dict[str, tuple[Callable[[], feeds.Feed], float, float]] = {
    "smollm_ts": (partial(feeds.tokens_of, 1, 128), 0.15, 0.40),
    "distilbert_ts": (partial(feeds.tokens_of, 1, 128), 0.15, 0.40),
    "resnet50_dynamo": (partial(feeds.photos, 0), 0.50, 0.85),
    "ocr_det": (partial(feeds.page_of, 1, 1280, 1280), 0.50, 0.85),
    "minilm": (lambda: feeds.with_types(feeds.tokens_of(16, 512)), 0.50, 0.85),
}
_LATENCY = 1.35
_SECONDS, _LEAST_ROUNDS = 6, 5
_SETTLE_SECONDS = 0.05  # for the idle threads of the other contestant to stop spinning


def bench(board: Scoreboard) -> None:
    for entry in MODELS.values():
        runner = onnxopt.Runner(entry.path())
        found = [array for size in (0, 1) for array in runner.run(None, entry.feed(size))]
        if how := disagreement(entry, outputs(entry, entry.path()), found):
            raise SystemExit(f"{entry.name}: the runner does not agree with onnxruntime: {how}")
    for name in _WORKLOADS:
        workload(board, name)
    over_budget(board)
    for name in ("smollm_ts", "distilbert_ts"):
        new_requests(board, name)
    planning.bench(board)


def workload(board: Scoreboard, name: str) -> None:
    make_feed, of_a, of_b = _WORKLOADS[name]
    model, feed = MODELS[name].path(), make_feed()
    with tools.scratch() as folder:
        if name == "resnet50_dynamo":
            onnxopt.optimize(model, model := folder / "optimized.onnx", verify=False)
        prepare_b(model, folder / "b.onnx")
        files = {"Runner": model, "A": model, "B": folder / "b.onnx"}
        peaks = {who: memory(who, file, feed, folder)[1] / MIB for who, file in files.items()}
        board.note(f"{name}, peak", "MiB", peaks)
        board.at_most(f"{name}: runner's peak over A's", peaks["Runner"] / peaks["A"], of_a)
        board.at_most(f"{name}: runner's peak over B's", peaks["Runner"] / peaks["B"], of_b)
        for threads in (1, 2):
            ours, theirs, ratio = _latency(
                load("Runner", model, threads), load("A", model, threads), feed
            )
            label = f"{name}, {threads} thread{'s' * (threads > 1)}"
            board.note(label, "ms", {"Runner": 1000 * ours, "A": 1000 * theirs})
            board.at_most(f"{label}: runner's latency over A's", ratio, _LATENCY)


def _seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _latency(ours: Any, theirs: Any, feed: feeds.Feed) -> tuple[float, float, float]:
    """The median seconds of each, and the median ratio, over runs that take turns."""
    for loaded in (ours, theirs) * 2:
        loaded.run(None, feed)
    times: tuple[list[float], list[float]] = [], []
    deadline = time.monotonic() + _SECONDS
    while len(times[0]) < _LEAST_ROUNDS or time.monotonic() < deadline:
        for loaded, found in zip((ours, theirs), times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            found.append(_seconds(loaded.run, None, feed))
    ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
    return statistics.median(times[0]), statistics.median(times[1]), ratio


def over_budget(board: Scoreboard) -> None:
    with tools.scratch() as folder:
        model, feed = folder / "external.onnx", folder / "feed.npz"
        stress.external(48, model)
        np.savez(feed, x=np.ones((8, stress.WIDTH), np.float32))
        command = ["run", model, "--feed", feed, "--memory-budget", "256MiB", "--json", "-"]
        data = json.loads(
            subprocess.check_output([sys.executable, "-m", "onnxopt", *map(str, command)])
        )
    board.at_most(
        "runner's peak MiB on external 48 (3 GiB), given 256", data["peak_bytes"] / MIB, 256
    )


def new_requests(board: Scoreboard, name: str) -> None:
    """Tensors from all through the model. The run itself is taken out: A would have to run too."""
    entry = MODELS[name]
    feed, model = entry.feed(0), onnx.load(entry.path())
    names = [node.output[0] for node in model.graph.node if node.op_type in ("MatMul", "Softmax")]
    names = names[len(names) // 10 :: len(names) // 5][:5]
    runner = load("Runner", entry.path(), 1)
    runner.run(None, feed)
    first, again, builds = [], [], 0
    for tensor in names:
        first.append(_seconds(runner.run, [tensor], feed))
        before = runner.cache_info().builds
        again.append(min(_seconds(runner.run, [tensor], feed) for _ in range(3)))
        builds += runner.cache_info().builds - before
    model.graph.output.add(name=names[2])
    with tools.scratch() as folder:
        onnx.save(model, folder / "tapped.onnx")
        rebuild = min(_seconds(load, "A", folder / "tapped.onnx", 1) for _ in range(3))
    extra = statistics.median(a - b for a, b in zip(first, again, strict=True))
    figures = {
        "first": statistics.median(first),
        "repeated": statistics.median(again),
        "extra": extra,
        "rebuilding A": rebuild,
    }
    board.note(f"{name}, a new tensor", "ms", {key: 1000 * s for key, s in figures.items()})
    board.at_most(f"{name}: a first request's extra time over rebuilding A", extra / rebuild, 0.05)
    board.at_most(f"{name}: sessions built by repeated requests", builds, 0)

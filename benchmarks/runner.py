"""The runner's memory and latency beside InferenceSession's, its budget, and its cache."""

import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxopt
from benchmarks import planning, tools
from benchmarks.contestants import load, memory, prepare_b
from benchmarks.scoreboard import Scoreboard
from benchmarks.soundness import disagreement, outputs
from models import feeds, stress
from models.catalogue import ALL_MODELS, MODELS
from models.feeds import GPT2, SMOLLM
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
_ALL = "4GiB"  # a budget that holds all weights
# The model, the feed, the budget, and the most that the latency may be of A's.
_SERVED: dict[str, tuple[str, Callable[[], feeds.Feed], str | None, float]] = {
    "distilgpt2, one step": ("gpt2_cached", partial(GPT2.step, 1, 64), None, 2.2),
    "distilgpt2, one step, resident": (
        "gpt2_cached",
        partial(GPT2.step, 1, 64),
        _ALL,
        1.15,
    ),
    "minilm in int8, resident": (
        "minilm_int8",
        lambda: feeds.with_types(feeds.tokens_of(1, 128)),
        _ALL,
        1.3,
    ),
    "SmolLM2 in int4, resident": ("smollm_int4", partial(SMOLLM.step, 1, 64), _ALL, 1.3),
}
_SECONDS, _LEAST_ROUNDS = 6, 5
_TURN_SECONDS = 0.01  # a shorter run is repeated, so that it is timed with warm caches
_SETTLE_SECONDS = 0.05  # for the idle threads of the other contestant to stop spinning


def bench(board: Scoreboard) -> None:
    for entry in MODELS.values():
        runner = onnxopt.Runner(entry.path())
        found = [array for size in (0, 1) for array in runner.run(None, entry.feed(size))]
        if how := disagreement(entry, outputs(entry, entry.path()), found):
            raise SystemExit(f"{entry.name}: the runner does not agree with onnxruntime: {how}")
    for name in _WORKLOADS:
        workload(board, name)
    for label, (name, make_feed, budget, most) in _SERVED.items():
        race(board, label, ALL_MODELS[name].path(), make_feed(), budget, most)
    other_forms(board)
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
        race(board, name, model, feed, None, _LATENCY)


def other_forms(board: Scoreboard) -> None:
    """Two models are made here: one whose weights are dequantized, and a recommender."""
    from models.recommenders import Dlrm

    with tools.scratch() as folder:
        onnx.save(_with_int8_weights(MODELS["distilbert_ts"].path()), model := folder / "int8.onnx")
        race(board, "distilbert, int8 weights, resident", model, feeds.tokens_of(1, 16), _ALL, 1.3)
        dlrm = Dlrm()
        onnxopt.optimize(dlrm.export(folder / "dlrm.onnx"), model := folder / "optimized.onnx")
        race(board, "DLRM, one sample, resident", model, dlrm.feed(1), _ALL, 1.6)


def _with_int8_weights(path: Path) -> onnx.ModelProto:
    """Put a DequantizeLinear in front of each MatMul's weight, as weight-only quantizers do."""
    model = onnx.load(path)
    weights = {node.input[1] for node in model.graph.node if node.op_type == "MatMul"}
    for proto in [proto for proto in model.graph.initializer if proto.name in weights]:
        name, weight = proto.name, numpy_helper.to_array(proto)
        scale, inputs = np.abs(weight).max(0) / 127, [f"{name}/codes", f"{name}/scale"]
        proto.CopyFrom(numpy_helper.from_array(np.rint(weight / scale).astype("i1"), inputs[0]))
        model.graph.initializer.append(numpy_helper.from_array(scale, inputs[1]))
        model.graph.node.insert(0, helper.make_node("DequantizeLinear", inputs, [name], axis=1))
    return model


def race(
    board: Scoreboard, name: str, model: Path, feed: feeds.Feed, budget: str | None, most: float
) -> None:
    """Time the runner beside A, with what each takes to get started."""
    for threads in (1, 2):
        label, start = f"{name}, {threads} thread{'s' * (threads > 1)}", time.perf_counter()
        theirs = load("A", model, threads)
        theirs.run(None, feed)
        middle, ours = time.perf_counter(), onnxopt.Runner(model, None, budget, threads=threads)
        ours.run(None, feed)
        starts = {"A": middle - start, "Runner": time.perf_counter() - middle}
        starts["its second run"] = _seconds(ours.run, None, feed)
        board.note(f"{label}, to the first result", "s", starts)
        board.note(label, "MiB", {"packed on disk": ours.cache_info().packed_bytes / MIB})
        our_time, their_time, ratio = _latency(ours, theirs, feed)
        board.note(label, "ms", {"Runner": 1000 * our_time, "A": 1000 * their_time})
        board.at_most(f"{label}: runner's latency over A's", ratio, most)


def _seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def _latency(ours: Any, theirs: Any, feed: feeds.Feed) -> tuple[float, float, float]:
    """The median seconds of each, and the median ratio, over runs that take turns."""
    for loaded in (ours, theirs) * 2:
        loaded.run(None, feed)
    times: tuple[list[float], list[float]] = [], []
    repeats = math.ceil(_TURN_SECONDS / _seconds(theirs.run, None, feed))
    deadline = time.monotonic() + _SECONDS
    while len(times[0]) < _LEAST_ROUNDS or time.monotonic() < deadline:
        for loaded, found in zip((ours, theirs), times, strict=True):
            time.sleep(_SETTLE_SECONDS)
            found.append(statistics.mean(_seconds(loaded.run, None, feed) for _ in range(repeats)))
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

"""Measure the runner as a service uses it: with a budget, and asked for other tensors."""

import json
import statistics
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

import onnxopt
from benchmarks import planning, tools
from benchmarks.contestants import RUNNER, load
from benchmarks.scoreboard import Scoreboard, on_threads
from benchmarks.soundness import disagreement, outputs
from benchmarks.turns import milliseconds, seconds
from models import feeds, stress
from models.catalogue import ALL_MODELS, MODELS
from onnxopt.common.units import MIB

_ALL = "4GiB"  # a budget that holds all weights
# Each has a label, a feed, and the most that its latency may be of A's.
_RESIDENT: dict[str, tuple[str, Callable[[], feeds.Feed], float]] = {
    "gpt2_cached": ("a token after 64", partial(feeds.GPT2.step, 1, 64), 1.15),
    "minilm_int8": ("128 tokens", lambda: feeds.with_types(feeds.tokens_of(1, 128)), 1.3),
    "smollm_int4": ("a token after 64", partial(feeds.SMOLLM.step, 1, 64), 1.3),
}


def bench(board: Scoreboard) -> None:
    wrong = sum(map(_disagrees, board.chosen(MODELS)))
    board.at_most("Models on which the runner does not agree with onnxruntime", wrong, 0)
    for name in board.chosen(_RESIDENT):
        label, make_feed, most = _RESIDENT[name]
        _race(board, f"{name}, {label}", ALL_MODELS[name].path(), make_feed(), most)
    for name in board.chosen(("smollm_ts", "distilbert_ts")):
        _new_requests(board, name)
    if not board.models:
        _other_forms(board)
        _over_budget(board)
        planning.bench(board)


def _disagrees(name: str) -> bool:
    entry, runner = MODELS[name], onnxopt.Runner(MODELS[name].path())
    found = [array for size in (0, 1) for array in runner.run(None, entry.feed(size))]
    if how := disagreement(entry, outputs(entry, entry.path()), found):
        print(f"{name}: the runner does not agree with onnxruntime: {how}", file=sys.stderr)
    return how is not None


def _race(board: Scoreboard, name: str, model: Path, feed: feeds.Feed, most: float) -> None:
    """Time a runner that holds all weights beside a default session."""
    for threads in board.threads:
        ours = onnxopt.Runner(model, None, _ALL, threads=threads)
        loaded = {"A": load("A", model, threads), RUNNER: ours}
        calls = {who: partial(session.run, None, feed) for who, session in loaded.items()}
        for call in [*calls.values()] * 2:
            call()
        times = milliseconds(calls, rounds=15, settles=threads > 1)
        what = f"Latency over A's with all weights in the budget: {name}, {on_threads(threads)}"
        board.at_most(what, times[RUNNER] / times["A"], most)


def _other_forms(board: Scoreboard) -> None:
    """Two models are made here: one whose weights are dequantized, and a recommender."""
    from models.recommenders import Dlrm

    with tools.scratch() as folder:
        onnx.save(_with_int8_weights(MODELS["distilbert_ts"].path()), model := folder / "int8.onnx")
        _race(board, "distilbert_ts in int8, 16 tokens", model, feeds.tokens_of(1, 16), 1.3)
        dlrm = Dlrm()
        onnxopt.optimize(dlrm.export(folder / "dlrm.onnx"), model := folder / "optimized.onnx")
        _race(board, "the DLRM, one sample", model, dlrm.feed(1), 1.6)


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


def _over_budget(board: Scoreboard) -> None:
    with tools.scratch() as folder:
        model, feed = tools.weighty_model(), folder / "feed.npz"
        np.savez(feed, x=np.ones((8, stress.WIDTH), np.float32))
        command = ["run", model, "--feed", feed, "--memory-budget", "256MiB", "--json", "-"]
        data = json.loads(
            subprocess.check_output([sys.executable, "-m", "onnxopt", *map(str, command)])
        )
    board.at_most(
        "Peak MiB on `external 48` (3 GiB) with a budget of 256", data["peak_bytes"] / MIB, 256
    )


def _new_requests(board: Scoreboard, name: str) -> None:
    """Ask for tensors from all through the model, less the run, which A would need too."""
    entry = MODELS[name]
    feed, model = entry.feed(0), onnx.load(entry.path())
    names = [node.output[0] for node in model.graph.node if node.op_type in ("MatMul", "Softmax")]
    names = names[len(names) // 10 :: len(names) // 5][:5]
    runner = load(RUNNER, entry.path(), 1)
    runner.run(None, feed)
    first, again, builds = [], [], 0
    for tensor in names:
        first.append(seconds(runner.run, [tensor], feed))
        before = runner.cache_info().builds
        again.append(min(seconds(runner.run, [tensor], feed) for _ in range(3)))
        builds += runner.cache_info().builds - before
    model.graph.output.add(name=names[2])
    with tools.scratch() as folder:
        onnx.save(model, folder / "tapped.onnx")
        rebuild = min(seconds(load, "A", folder / "tapped.onnx", 1) for _ in range(3))
    extra = statistics.median(a - b for a, b in zip(first, again, strict=True))
    figures = {
        "first": statistics.median(first),
        "repeated": statistics.median(again),
        "extra": extra,
        "rebuilding A": rebuild,
    }
    board.note(name, "Milliseconds for a new tensor", {key: 1000 * s for key, s in figures.items()})
    board.at_most(f"What a first request adds, over rebuilding A: {name}", extra / rebuild, 0.05)
    board.at_most(f"Sessions that repeated requests build: {name}", builds, 0)

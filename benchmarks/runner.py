"""Set the runner's memory and latency beside a default session's and a memory-tuned one's."""

import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import soundness, tools, turns
from benchmarks.contestants import RUNNER, load, memory, prepare_b
from benchmarks.scoreboard import Scoreboard, on_threads
from models import feeds
from models.catalogue import ALL_MODELS
from onnxopt.common.units import MIB


class _Workload(NamedTuple):
    label: str
    feed: Callable[[], feeds.Feed]
    most_memory: dict[str, float]  # of each session's peak
    most_latency: float = 1.35  # of A's
    rounds: int = 7


_WEIGHTY, _BUSY = {"A": 0.15, "B": 0.40}, {"A": 0.50, "B": 0.85}
_WORKLOADS = {
    "smollm_ts": _Workload("128 tokens", partial(feeds.tokens_of, 1, 128), _WEIGHTY, rounds=5),
    "distilbert_ts": _Workload("128 tokens", partial(feeds.tokens_of, 1, 128), _WEIGHTY),
    "gpt2_cached": _Workload("a token after 64", partial(feeds.GPT2.step, 1, 64), {}, 2.2),
    "resnet50_dynamo": _Workload("optimized", partial(feeds.photos, 0), _BUSY),
    "ocr_det": _Workload("1280x1280", partial(feeds.page_of, 1, 1280, 1280), _BUSY, rounds=5),
    "minilm": _Workload(
        "16x512", lambda: feeds.with_types(feeds.tokens_of(16, 512)), _BUSY, rounds=3
    ),
}
_SESSIONS = {"A": "A default session", "B": "A memory-tuned session"}
_OVER = {who: f"Over {who}" for who in _SESSIONS}


def bench(board: Scoreboard) -> None:
    for name in board.chosen(_WORKLOADS):
        model = ALL_MODELS[name].path()
        if name == "resnet50_dynamo":
            model = tools.made(tools.Job(tools.OURS, name)).path
        with tools.scratch() as folder:
            prepare_b(model, folder / "b.onnx")
            files = {RUNNER: model, "A": model, "B": folder / "b.onnx"}
            _memory(board, name, files)
            for threads in board.threads:
                _latency(board, name, files, threads)
    for table in ("Peak MiB", *map(_latency_table, board.threads)):
        what = f"The runner's {'peak memory' if table == 'Peak MiB' else 'latency'}"
        spreads = board.summarize(table, _OVER.values())
        for who in _SESSIONS if spreads and table != _latency_table(2) else ():
            board.headline(what, spreads[_OVER[who]], _SESSIONS[who], 1)


def _latency_table(threads: int) -> str:
    return f"Milliseconds, {on_threads(threads)}"


def _with_ratios(figures: dict[str, float]) -> dict[str, float]:
    return figures | {column: figures[RUNNER] / figures[who] for who, column in _OVER.items()}


def _memory(board: Scoreboard, name: str, files: dict[str, Path]) -> None:
    workload = _WORKLOADS[name]
    found = tools.side_by_side(lambda who: memory(who, files[who], workload.feed())[1] / MIB, files)
    peaks = _with_ratios(dict(zip(files, found, strict=True)))
    board.note(f"{name}, {workload.label}", "Peak MiB", peaks)
    for who, limit in workload.most_memory.items():
        board.at_most(f"Peak over {who}'s: {name}", peaks[_OVER[who]], limit)


def _latency(board: Scoreboard, name: str, files: dict[str, Path], threads: int) -> None:
    workload, loaded, starts = _WORKLOADS[name], dict[str, Any](), dict[str, float]()
    row, feed, outputs = f"{name}, {workload.label}", workload.feed(), {}
    for who, file in files.items():
        start = time.perf_counter()
        loaded[who] = load(who, file, threads)
        outputs[who] = loaded[who].run(None, feed)
        starts[who] = time.perf_counter() - start
    if fault := soundness.disagreement(ALL_MODELS[name], outputs["A"], outputs[RUNNER]):
        raise RuntimeError(f"{name}: the runner does not agree with onnxruntime: {fault}")
    calls = {who: partial(session.run, None, feed) for who, session in loaded.items()}
    second = {who: turns.seconds(call) for who, call in calls.items()}
    if threads == 1:
        starts["The runner's second run"] = second[RUNNER]
        starts["MiB that it packs on disk"] = loaded[RUNNER].cache_info().packed_bytes / MIB
        board.note(row, "Seconds to the first result", starts)
    times = _with_ratios(turns.milliseconds(calls, workload.rounds, settles=threads > 1))
    board.note(row, _latency_table(threads), times)
    what = f"Latency over A's: {name}, {on_threads(threads)}"
    board.at_most(what, times[_OVER["A"]], workload.most_latency)

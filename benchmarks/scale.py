"""On generated models, time must grow in step with the graph, and memory not with weights."""

import gc
import time
from math import inf
from statistics import median

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.stress import FAMILIES, GENERATORS, Family

_LIMIT = 120
_PEER_LIMIT = 12  # times our own run; a peer that takes longer cannot decide the target
# Start-up is subtracted from short times, so noise is kept down by taking the best of several.
_REPEATS = 5
_REPEAT_BELOW = 10  # seconds


def bench(board: Scoreboard) -> None:
    growths = {n: _seconds(x, 4 * x.size) / _seconds(x, x.size) for n, x in FAMILIES.items()}
    worst, lead = max(growths, key=growths.__getitem__), "Time at four times the size"
    board.at_most(f"{lead}, on {len(growths)} shapes of graph: median", median(growths.values()), 7)
    board.at_most(f"{lead}: the worst, {worst}", growths[worst], 7)

    ours = _growth(board, "constants", 50_000)
    fastest = inf
    # Each is stopped once it cannot be the fastest. That has been onnxsim, which thus goes first.
    for peer in sorted(board.peers, key=lambda peer: peer != "onnxsim"):
        limit = min(fastest, _PEER_LIMIT * ours.seconds)
        (run,) = _measure(board, "constants", [(50_000, peer)], 1, limit)
        fastest = min(fastest, _time(run))
    if board.peers:
        ratio = _time(ours) / fastest if fastest < inf else inf
        board.at_most("Time of `constants 50000` over the fastest peer's", ratio, 0.1)
    board.at_most("Peak MiB on `twins 1000000`", _growth(board, "twins", 1_000_000).peak_mib, 2048)

    weighty = tools.run_and_discard(tools.OURS, tools.weighty_model())
    board.at_most("Peak MiB on `external 48` (3 GiB)", weighty.peak_mib, 300)
    board.at_most("Weights left of its 48, 11 of them repeats", weighty.if_ok(weighty.weights), 37)


def _seconds(family: Family, size: int) -> float:
    """Return the least CPU time of some runs in this process: two, or enough to fill 0.2 s."""
    model, times = family.build(size), list[float]()
    while len(times) < 2 or sum(times) < 0.2:
        gc.collect()
        start = time.process_time()
        onnxopt.optimize(model, verify=False, **family.options)
        times.append(time.process_time() - start)
    return min(times)


def _growth(board: Scoreboard, kind: str, size: int) -> Run:
    """Hold the time at `size` against that at a tenth of it, and return the larger run."""
    runs = _measure(board, kind, [(n, "onnxopt") for n in (2, size // 10, size)], _REPEATS)
    start_up, tenth, whole = map(_time, runs)
    ratio = (whole - start_up) / (tenth - start_up)
    board.at_most(f"Time of `{kind} {size}` over a tenth of it, start-up aside", ratio, 12)
    return runs[-1]


def _time(run: Run) -> float:
    return inf if run.outcome == "failed" else run.seconds


def _measure(
    board: Scoreboard, kind: str, jobs: list[tuple[int, str]], repeats: int, limit: float = _LIMIT
) -> list[Run]:
    """Return the best run of each size and tool. They take turns, so a slow spell hits all."""
    runs: dict[tuple[int, str], list[Run]] = {job: [] for job in jobs}
    with tools.scratch() as folder:
        for size in {size for size, _ in jobs}:
            GENERATORS[kind](size, folder / f"{size}.onnx")
        for _ in range(repeats):
            for (size, tool), done in runs.items():
                if not done or (done[0].outcome == "ok" and done[0].seconds < _REPEAT_BELOW):
                    done.append(tools.run_and_discard(tool, folder / f"{size}.onnx", limit))
    best = {job: min(done, key=lambda run: run.seconds) for job, done in runs.items()}
    for (size, tool), run in best.items():
        cell = f"over {run.seconds:.0f}" if run.outcome == "timeout" else _time(run)
        board.note(f"`{kind} {size}`", "Seconds", {tool: cell})
    return list(best.values())

"""Generated models: time must grow in step with the graph, and memory not at all with weights."""

import gc
import time
from collections.abc import Sequence
from math import inf

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.stress import FAMILIES, GENERATORS, Family
from onnxopt.common.units import MIB

_LIMIT = 120
_PEER_LIMIT = 12  # times our own run; a peer that takes longer cannot decide the target
# Start-up is subtracted from short times, so noise is kept down by taking the best of several.
_REPEATS = 5
_REPEAT_BELOW = 10  # seconds


def bench(board: Scoreboard, peers: Sequence[str]) -> None:
    for name, family in FAMILIES.items():
        small, large = _seconds(family, family.size), _seconds(family, 4 * family.size)
        board.at_most(f"time of {name!r} at four times the size", large / small, 7)

    ours = _growth(board, "constants", 50_000)
    if peers:
        jobs = [(50_000, peer) for peer in peers]
        fastest = min(map(_time, _measure(board, "constants", jobs, 1, _PEER_LIMIT * ours.seconds)))
        ratio = _time(ours) / fastest if fastest < inf else inf
        board.at_most("time of constants 50000 over the fastest peer's", ratio, 0.1)
    board.at_most("peak MiB on twins 1000000", _growth(board, "twins", 1_000_000).peak / MIB, 2048)

    (weighty,) = _measure(board, "external", [(48, "onnxopt")], 1)
    board.at_most("peak MiB on external 48 (3 GiB)", weighty.peak / MIB, 300)
    board.at_most("weights left of its 48, 11 of them repeats", weighty.weights or inf, 37)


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
    board.at_most(f"time of {kind} {size} over a tenth of it, start-up aside", ratio, 12)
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
    return [
        board.record(f"{kind} {size}", tool, min(done, key=lambda run: run.seconds))
        for (size, tool), done in runs.items()
    ]

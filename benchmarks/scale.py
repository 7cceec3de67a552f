"""Generated models: time must grow in step with the graph, and memory not at all with weights."""

from collections.abc import Sequence
from math import inf

from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.stress import GENERATORS
from onnxopt.common.units import MIB

_LIMIT = 60
# Start-up is subtracted from short times, so noise is kept down by taking the best of several.
_REPEATS = 7
_REPEAT_BELOW = 10  # seconds


def bench(board: Scoreboard, peers: Sequence[str]) -> None:
    for kind, size in (("constants", 50_000), ("twins", 100_000)):
        jobs = [(n, "onnxopt") for n in (2, size // 10, size)]
        jobs += [(size // 10, peer) for peer in peers if kind == "constants"]
        runs = _measure(board, kind, jobs, _REPEATS)
        start_up, tenth, whole, *theirs = (
            inf if r.outcome == "failed" else r.seconds for r in runs
        )
        ratio = (whole - start_up) / (tenth - start_up)
        board.at_most(f"time of {kind} {size} over a tenth of it, start-up aside", ratio, 12)
        if theirs:
            what = f"time of {kind} {size // 10} over the fastest peer's"
            board.at_most(what, tenth / min(theirs) if min(theirs) < inf else inf, 0.2)
    (large,) = _measure(board, "external", [(48, "onnxopt")], 1)
    board.at_most("peak MiB on external 48 (3 GiB)", large.peak / MIB, 300)
    board.at_most("weights left of its 48, 11 of them repeats", large.weights or inf, 37)


def _measure(board: Scoreboard, kind: str, jobs: list[tuple[int, str]], repeats: int) -> list[Run]:
    """The best run of each (size, tool). They take turns, so that a slow spell hits all alike."""
    runs: dict[tuple[int, str], list[Run]] = {job: [] for job in jobs}
    with tools.scratch() as folder:
        for size in {size for size, _ in jobs}:
            GENERATORS[kind](size, folder / f"{size}.onnx")
        for _ in range(repeats):
            for (size, tool), done in runs.items():
                if not done or (done[0].outcome == "ok" and done[0].seconds < _REPEAT_BELOW):
                    done.append(tools.run_and_discard(tool, folder / f"{size}.onnx", _LIMIT))
    return [
        board.record(f"{kind} {size}", tool, min(done, key=lambda run: run.seconds))
        for (size, tool), done in runs.items()
    ]

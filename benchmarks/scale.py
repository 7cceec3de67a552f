"""Generated models: time must grow in step with the graph, and memory not at all with weights."""

from collections.abc import Sequence
from math import inf

from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.stress import GENERATORS
from onnxopt.units import MIB

_LIMIT = 60
# Start-up is subtracted from short times, so noise is kept down by taking the best of several.
_REPEATS = 5


def bench(board: Scoreboard, peers: Sequence[str]) -> None:
    def measure(kind: str, size: int, tool: str = "onnxopt", repeats: int = _REPEATS) -> Run:
        with tools.scratch() as folder:
            GENERATORS[kind](size, model := folder / "model.onnx")
            runs = [tools.run_and_discard(tool, model, _LIMIT)]
            while len(runs) < repeats and runs[0].outcome == "ok":
                runs.append(tools.run_and_discard(tool, model, _LIMIT))
        return board.record(f"{kind} {size}", tool, min(runs, key=lambda run: run.seconds))

    def seconds(run: Run) -> float:
        return inf if run.outcome == "failed" else run.seconds

    start_up = measure("constants", 2).seconds
    for kind, size in (("constants", 50_000), ("twins", 100_000)):
        tenth, whole = (seconds(measure(kind, n)) for n in (size // 10, size))
        ratio = (whole - start_up) / (tenth - start_up)
        board.at_most(f"time of {kind} {size} over a tenth of it, start-up aside", ratio, 12)
        if kind == "constants" and peers:
            fastest = min(seconds(measure(kind, size // 10, peer)) for peer in peers)
            board.at_most("time of constants 5000 over the fastest peer's", tenth / fastest, 0.2)
    large = measure("external", 48, repeats=1)
    board.at_most("peak MiB on external 48 (3 GiB)", large.peak / MIB, 300)
    board.at_most("weights left of its 48, 11 of them repeats", large.weights or inf, 37)

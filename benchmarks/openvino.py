"""Time the results of --runtime openvino in OpenVINO, over its time for their originals."""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import count
from math import inf, sqrt
from pathlib import Path
from typing import Any

from benchmarks import soundness, tools
from benchmarks.scoreboard import Scoreboard
from models.catalogue import ALL_MODELS, Entry
from models.feeds import Feed
from onnxopt.common.errors import RunError
from onnxopt.runtime.openvino import OpenVinoSession

_NO_SLOWER = 1.05
_SIZES = ("Small input", "Larger input")
# Where a session's tensors happen to lie in memory is worth up to a tenth. So a model is loaded
# again and again until the outcome is clear, and each pair of sessions takes only a few turns.
_MOST_SECONDS, _FEWEST_PAIRS, _TURN_SECONDS, _FEWEST_TURNS = 16, 4, 0.15, 3


def bench(board: Scoreboard) -> None:
    table = "Time over the original's in OpenVINO"
    for entry in map(ALL_MODELS.__getitem__, board.chosen(ALL_MODELS)):
        with tools.scratch() as folder:
            result = folder / "out.onnx"
            tools.run(tools.OURS, entry.path(), result, flags=("--runtime", "openvino"))
            ratios = _ratios(entry, result)
        if ratios is not None:
            board.note(entry.name, table, dict(zip(_SIZES, ratios, strict=True)))
    for size, spread in board.summarize(table).items():
        board.at_most(f"{size}: worst model", spread.worst, _NO_SLOWER)


def _ratios(entry: Entry, result: Path) -> list[float] | None:
    """Return the ratio at each size, inf for a wrong result, or None if the original is refused."""
    paths, deadline = (entry.path(), result), time.monotonic() + _MOST_SECONDS
    found: list[list[float]] = [[] for _ in _SIZES]
    for number in count():
        is_clear = number >= _FEWEST_PAIRS and all(map(_is_clear, found))
        if number and number % 2 == 0 and (is_clear or time.monotonic() > deadline):
            break
        sessions = {}
        for path in paths[:: -1 if number % 2 else 1]:
            try:
                sessions[path] = OpenVinoSession(path, threads=1)
            except RunError as error:
                print(f"OpenVINO does not load {path}: {str(error)[-120:]}", file=sys.stderr)
                return [inf] * len(_SIZES) if path == result else None
        # An output also keeps the names of the tensors that OpenVINO has merged into it.
        names = sorted(sessions[paths[0]].types.keys() & sessions[result].types.keys())
        for size, ratios in enumerate(found):
            before, after = (_call(sessions[path], names, entry.feed(size)) for path in paths)
            if fault := soundness.disagreement(entry, before(), after()):
                print(f"{entry.name}: the result is wrong in OpenVINO: {fault}", file=sys.stderr)
                return [inf] * len(_SIZES)
            ratios.append(_ratio(before, after))
            del before, after  # which hold the sessions
    return [statistics.geometric_mean(ratios) for ratios in found]


def _is_clear(ratios: list[float]) -> bool:
    """Return whether the mean is three standard errors from the target, on either side."""
    error = statistics.stdev(ratios) / sqrt(len(ratios))
    return abs(statistics.mean(ratios) - _NO_SLOWER) > 3 * error


def _call(session: OpenVinoSession, names: list[str], feed: Feed) -> Callable[[], list[Any]]:
    return partial(
        session.run, names, {name: feed[name] for name in feed if name in session.inputs}
    )


def _ratio(before: Callable[[], Any], after: Callable[[], Any]) -> float:
    """The runs alternate, and only this process's CPU time counts."""
    ratios: list[float] = []
    deadline = time.process_time() + _TURN_SECONDS
    while len(ratios) < _FEWEST_TURNS or time.process_time() < deadline:
        start = time.process_time()
        before()
        middle = time.process_time()
        after()
        ratios.append((time.process_time() - middle) / (middle - start))
    return statistics.median(ratios)

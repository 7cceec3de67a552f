"""How long OpenVINO takes to run a result of --runtime openvino, over its time for the original."""

import statistics
import time
from collections.abc import Callable, Collection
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

_LIMIT, _NO_SLOWER = 300, 1.05
_SIZES = ("small input", "larger input")
# Where a session's tensors happen to lie in memory is worth up to a tenth. So a model is loaded
# again and again until the outcome is clear, and each pair of sessions takes only a few turns.
_MOST_SECONDS, _FEWEST_PAIRS, _TURN_SECONDS, _FEWEST_TURNS = 16, 4, 0.15, 3


def bench(board: Scoreboard, names: Collection[str] = ALL_MODELS) -> None:
    for entry in (ALL_MODELS[name] for name in names):
        with tools.scratch() as folder:
            result = folder / "out.onnx"
            tools.run("onnxopt", entry.path(), result, _LIMIT, ("--runtime", "openvino"))
            ratios = _ratios(entry, result)
        if ratios is not None:
            figures = dict(zip(_SIZES, ratios, strict=True))
            board.note(f"{entry.name} in OpenVINO", "over the original", figures)
            board.at_most(f"OpenVINO: {entry.name}", max(ratios), _NO_SLOWER)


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
                sessions[path] = OpenVinoSession(path, timed=True)
            except RunError as error:
                print(f"{entry.name}: OpenVINO does not load {path.name}: {str(error)[-120:]}")
                return [inf] * len(_SIZES) if path == result else None
        # An output also keeps the names of the tensors that OpenVINO has merged into it.
        names = sorted(sessions[paths[0]].types.keys() & sessions[result].types.keys())
        for size, ratios in enumerate(found):
            before, after = (_call(sessions[path], names, entry.feed(size)) for path in paths)
            if fault := soundness.disagreement(entry, before(), after()):
                print(f"{entry.name}: the result is wrong in OpenVINO: {fault}")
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

"""How long onnxruntime takes to run a result, over how long it takes to run the original."""

import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks.soundness import session
from models.catalogue import Entry

_SECONDS, _LEAST_ROUNDS = 3, 9
# Where a session's weights happen to lie in memory is worth a few percent, so several are tried.
_SESSIONS = 3


def ratio(entry: Entry, result: Path) -> float:
    """The median over runs that take turns, at the larger input size, on one thread."""
    feed, ratios = entry.feed(1), []

    def seconds(loaded: Any) -> float:
        start = time.perf_counter()
        loaded.run(None, feed)
        return time.perf_counter() - start

    for _ in range(_SESSIONS):
        before, after = session(entry.path()), session(result)
        for loaded in (before, after) * 2:
            seconds(loaded)
        deadline, rounds = time.monotonic() + _SECONDS, 0
        while rounds < _LEAST_ROUNDS or time.monotonic() < deadline:
            order = (before, after)[:: 1 if rounds % 2 else -1]
            times = {loaded: seconds(loaded) for loaded in order}
            ratios.append(times[after] / times[before])
            rounds += 1
    return statistics.median(ratios)

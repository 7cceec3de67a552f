"""Measure the latency and the memory of the original and of the result, on one of the trials.

The models take turns in the worker. Each turn loads its model anew, so that only one is in memory.
"""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from onnxopt.common.errors import RunError
from onnxopt.common.units import MIB
from onnxopt.runtime.memory import resident_bytes
from onnxopt.verification import model_spec
from onnxopt.verification.model_spec import ModelSpec

SLOWEST_SECONDS = 5
TOO_SLOW = f"a run takes more than {SLOWEST_SECONDS} s"
_FEWEST_RUNS, _MOST_RUNS = 3, 15
# Two sessions of one model can differ by this share, or by this much, however steady their runs.
_LATENCY_FLOOR, _MEMORY_FLOOR = (0.08, 20e-6), (0.1, 2 * MIB)


class Sample(NamedTuple):
    seconds: float
    bytes: int | None  # that the session holds after the run, if the system tells


Turn = Callable[[int | None], list[Sample]]  # `take_turn` for one model, given the runs


def measure(original: Turn, result: Turn) -> dict[str, Any]:
    """Return the latency and the memory of two models, as the plain data of `--json`.

    A busy machine only ever adds time. So a model that seems slower gets a second turn, and the
    better of its two turns counts.
    """
    before = original(None)
    after = result(runs := len(before))
    change = _latency(before, after)["change"]
    if change == "down":
        before = min(before, original(runs), key=_median_seconds)
    elif change == "up":
        after = min(after, result(runs), key=_median_seconds)
    latency = _latency(before, after)
    if latency["change"] != change:  # the turns contradict each other
        latency["change"] = "none"
    old, new = ([x.bytes for x in side if x.bytes is not None] for side in (before, after))
    memory = _compared(old, new, _MEMORY_FLOOR, round) if len(old) == len(new) == runs else None
    return {"latency": latency, "memory": memory}


def _median_seconds(samples: list[Sample]) -> float:
    return statistics.median(sample.seconds for sample in samples)


def _latency(before: list[Sample], after: list[Sample]) -> dict[str, Any]:
    old, new = ([sample.seconds for sample in side] for side in (before, after))
    return _compared(old, new, _LATENCY_FLOOR, float)


def _compared(
    before: Sequence[float],
    after: Sequence[float],
    floor: tuple[float, float],
    kind: Callable[[float], float],
) -> dict[str, Any]:
    """Return both medians with their quartiles, and whether they differ beyond the noise."""

    def quartiles(side: Sequence[float]) -> dict[str, float]:
        low, median, high = map(kind, statistics.quantiles(side))
        return {"median": median, "low": low, "high": high}

    old, new = quartiles(before), quartiles(after)
    change = "down" if new["high"] < old["low"] else "up" if new["low"] > old["high"] else "none"
    least = kind(max(floor[0] * old["median"], floor[1]))
    if abs(new["median"] - old["median"]) < least:
        change = "none"
    return {"before": old, "after": new, "runs": len(before), "least": least, "change": change}


def take_turn(
    spec: ModelSpec,
    feed: Mapping[str, Any],
    runs: int | None,
    seconds: float,
    clock: Callable[[], float] = time.perf_counter,
) -> list[Sample]:
    """Load a model in the worker, and return a sample for each run after the first.

    Without a number of `runs`, they fill about `seconds`, and one that is too slow is a RunError.
    """
    model_spec.unload()
    base, session = resident_bytes(), model_spec.load_session(spec)
    names, own = list(session.types), model_spec.own_feed(spec, session.inputs, feed)

    def sample() -> Sample:
        start = clock()
        session.run(names, own)
        taken, now = clock() - start, resident_bytes()  # the arena still holds all that it took
        return Sample(taken, None if now is None or base is None else max(now[0] - base[0], 0))

    first = sample().seconds
    if runs is None and first > SLOWEST_SECONDS:
        raise RunError(TOO_SLOW)
    fitting = min(max(round(seconds / max(first, 1e-6)), _FEWEST_RUNS), _MOST_RUNS)
    return [sample() for _ in range(runs or fitting)]

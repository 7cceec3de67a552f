"""Time calls against each other on a noisy machine."""

import operator
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import onnxruntime

import onnxopt

_SETTLE_SECONDS = 0.05  # for the idle threads of the last contestant to stop spinning
_LONG_SECONDS = 0.3  # so long a run gains nothing from warm caches, and is a burst by itself


def cpu_session(source: str | bytes, threads: int, kernels: bool) -> Any:
    """Return a session with default settings, and with our op library if `kernels`."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    load = onnxopt.session if kernels else onnxruntime.InferenceSession
    return load(source, options, providers=["CPUExecutionProvider"])


def seconds(call: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    call(*arguments)
    return time.perf_counter() - start


def milliseconds(
    calls: Mapping[str, Callable[[], Any]],
    rounds: int = 7,
    burst: float = 0.08,
    settles: bool = True,
) -> dict[str, float]:
    """Time calls that take turns in bursts, whose first run only warms the caches.

    The machine's speed drifts, so each burst's median counts relative to the first contestant's
    in the same round. Calls on one thread leave nothing spinning, and can turn `settles` off.
    """
    medians: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            time.sleep(_SETTLE_SECONDS * settles)
            warming = seconds(call)
            times = [warming] if warming > _LONG_SECONDS else []
            deadline = 0 if times else time.perf_counter() + burst
            while (start := time.perf_counter()) < deadline:
                call()
                times.append(time.perf_counter() - start)
            medians[name].append(1000 * statistics.median(times))
    first = next(iter(medians.values()))
    return {
        name: statistics.median(first) * statistics.median(map(operator.truediv, found, first))
        for name, found in medians.items()
    }

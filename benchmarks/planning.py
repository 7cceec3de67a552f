"""Measure what planning costs, and what it saves over counting references."""

import gc
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from models import stress
from models.catalogue import MODELS
from onnxopt.ir import Value
from onnxopt.ir.collector import collector_paused
from onnxopt.runner.plan import Plan, make_plan
from onnxopt.runner.program import Program

_Step = tuple[Sequence[Value], Sequence[Value]]


def bench(board: Scoreboard) -> None:
    plan = _plan(MODELS["smollm_ts"].path())
    planned = [((*step.loads, *step.task.writes), step.releases) for step in plan.steps()]
    counted = [((*step.loads, *step.task.writes), step.task.reads) for step in plan.steps()]
    counts = Counter(value for _, reads in counted for value in reads) + Counter(plan.fetched)
    calls = {
        "no releases": partial(_release_by_plan, [(made, ()) for made, _ in planned]),
        "planned": partial(_release_by_plan, planned),
        "reference counts": partial(_release_by_counts, counted, counts),
    }
    times = _best(calls, 10)
    base = times.pop("no releases")
    board.note(
        "smollm_ts",
        "Microseconds to release tensors",
        {k: 1e6 * (s - base) for k, s in times.items()},
    )

    with tools.scratch() as folder:
        for size in (10_000, 100_000):
            stress.twins(size, folder / f"{size}.onnx")
        times = _best(
            {f"{n} nodes": partial(_plan, folder / f"{n}.onnx") for n in (10_000, 100_000)}, 5
        )
    board.note("twins", "Seconds to read and plan", times)
    small, large = times.values()
    board.at_most("Time to read and plan 100,000 nodes over 10,000", large / small, 12)


def _plan(path: Path) -> Plan:
    program = Program(path, stop_at_data=False)
    fetched = frozenset(program.values[name] for name in program.output_names)
    return make_plan(program, fetched, frozenset(program.inputs))


def _release_by_plan(steps: Sequence[_Step]) -> None:
    held: dict[Value, None] = {}
    for made, releases in steps:
        for value in made:
            held[value] = None
        for value in releases:
            del held[value]


def _release_by_counts(steps: Sequence[_Step], counts: dict[Value, int]) -> None:
    held: dict[Value, None] = {}
    left = dict(counts)
    for made, reads in steps:
        for value in made:
            held[value] = None
        for value in reads:
            left[value] -= 1
            if not left[value]:
                held.pop(value, None)


def _best(calls: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Return the least seconds of calls that take turns. None collects another's garbage."""
    times = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            gc.collect()
            with collector_paused():
                start = time.perf_counter()
                result = call()
                times[name] = min(times[name], time.perf_counter() - start)
            del result
    return times

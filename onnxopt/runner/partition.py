"""Cut the order into segments, each of which becomes one onnxruntime session.

A session for each node would lose onnxruntime's fusions, and one for all would hold every weight.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate

from onnxopt.common.units import MIB
from onnxopt.ir import Value
from onnxopt.runner.sizes import Sizes, own_symbols
from onnxopt.runner.tasks import Task, last_uses, weight_of

_SEGMENT_WEIGHTS = 8 * MIB
_COMPANIONS = MIB // 2  # a larger weight has a segment to itself, but for its bias and the like
_SEGMENT_NODES = 400
_BLOCKED = 1 << 200  # the cost of a cut through a value that cannot pass between sessions


def partition(
    tasks: Sequence[Task],
    alone: Collection[Task],
    inputs: Sequence[Value],
    sizes: Sizes,
    can_pass: Callable[[Value], bool],
    stop_at_data: bool,
) -> list[range]:
    """Return the range of tasks in each segment. The tasks in `alone` get a segment each.

    With `stop_at_data`, a segment also ends at each node whose result decides later sizes.
    """
    crossing = _crossing(tasks, lambda value: sizes(value) if can_pass(value) else _BLOCKED)
    stops = {i + side for i, task in enumerate(tasks) if task in alone for side in (0, 1)}
    if stop_at_data:
        seen = {atom for value in inputs for atom in own_symbols(value)}
        for position, task in enumerate(tasks):
            if new := {atom for value in task.writes for atom in own_symbols(value)} - seen:
                seen |= new
                stops.add(position + 1)
    segments, start = [], 0
    while start < len(tasks):
        candidates = _candidates(tasks, start, stops)
        stop = min(reversed(candidates), key=crossing.__getitem__)
        while crossing[stop] >= _BLOCKED:
            stop += 1
        segments.append(range(start, stop))
        start = stop
    return segments


def _crossing(tasks: Sequence[Task], cost: Callable[[Value], int]) -> list[int]:
    """Return the cost of what crosses each cut, from before the first task to after the last."""
    costs = {value: cost(value) for task in tasks for value in task.writes}
    changes = (
        sum(costs[value] for value in task.writes) - sum(costs.get(value, 0) for value in last)
        for task, last in zip(tasks, reversed(list(last_uses(tasks, ()))), strict=True)
    )
    return list(accumulate(changes, initial=0))


def _candidates(tasks: Sequence[Task], start: int, stops: set[int]) -> range:
    """Return the cuts that leave a segment from `start` between half full and full."""
    weights: set[Value] = set()
    totals, largest = [0], 0
    for stop in range(start, len(tasks)):
        if stop > start and stop in stops:
            return range(stop, stop + 1)
        if stop - start == _SEGMENT_NODES:
            return range(stop - _SEGMENT_NODES // 2, stop + 1)
        new = {v: t.nbytes for v in tasks[stop].reads if v not in weights and (t := weight_of(v))}
        total = totals[-1] + sum(new.values())
        if new and weights and total > max(_SEGMENT_WEIGHTS, largest + _COMPANIONS):
            half = next(i for i, size in enumerate(totals) if 2 * size >= totals[-1])
            return range(start + half, stop + 1)
        weights.update(new)
        totals.append(total)
        largest = max(largest, *new.values(), 0)
    return range(len(tasks), len(tasks) + 1)

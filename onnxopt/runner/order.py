"""Choose the one order in which a model's nodes run, whatever is fetched."""

import heapq
from collections import defaultdict
from collections.abc import Collection, Sequence

from onnxopt.ir import Value
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task

# The sizes are guesses, and the exporter's order keeps together what onnxruntime fuses.
_WORTH_REORDERING = 0.9


def choose_order(
    tasks: Sequence[Task], derived: Collection[Task], outputs: Sequence[Value], sizes: Sizes
) -> list[Task]:
    """Return the tasks in the file's order, unless a greedy order has a clearly lower peak.

    Either way, what is `derived` from weights alone is computed just before its first use.
    """
    rest = [task for task in tasks if task not in derived]
    greedy = _greedy(rest, set(outputs), sizes)
    if greedy != rest:
        peak, original = (sizes.peak_bytes(order, outputs)[0] for order in (greedy, rest))
        rest = greedy if peak < _WORTH_REORDERING * original else rest
    if not derived:
        return rest

    place = {task: position for position, task in enumerate(rest)}
    first_use: dict[Value, int] = {}
    for task in reversed(tasks):
        if task in derived:
            place[task] = min((first_use.get(v, len(rest)) for v in task.writes), default=len(rest))
        for value in task.reads:
            first_use[value] = min(place[task], first_use.get(value, len(rest)))
    return sorted(tasks, key=place.__getitem__)  # stable, so each stays ahead of its readers


def _greedy(tasks: Sequence[Task], kept: Collection[Value], sizes: Sizes) -> list[Task]:
    """Order the tasks by always taking the earliest ready one that adds the fewest bytes."""
    size = {value: sizes(value) for task in tasks for value in task.writes}
    readers: defaultdict[Value, set[int]] = defaultdict(set)
    waiting = [0] * len(tasks)
    for position, task in enumerate(tasks):
        for value in task.reads:
            if value in size:
                readers[value].add(position)
                waiting[position] += 1

    def entry(position: int) -> tuple[int, int]:
        task = tasks[position]
        last = (v for v in task.reads if v in size and len(readers[v]) == 1 and v not in kept)
        return sum(size[v] for v in task.writes) - sum(size[v] for v in last), position

    ready = sorted(entry(position) for position, count in enumerate(waiting) if not count)
    order: dict[Task, None] = {}
    while ready:
        position = heapq.heappop(ready)[1]
        if (task := tasks[position]) in order:
            continue  # it came up again with a lower cost
        order[task] = None
        for value in task.reads:
            if value in size:
                readers[value].remove(position)
                if len(readers[value]) == 1 and not waiting[last := next(iter(readers[value]))]:
                    heapq.heappush(ready, entry(last))
        for reader in [reader for value in task.writes for reader in readers[value]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, entry(reader))
    return list(order)

"""What a run does and when it lets go of each tensor, worked out once for a request."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.ir import Value
from onnxopt.ir.collector import collector_paused
from onnxopt.runner.piecewise import large_weight
from onnxopt.runner.program import Program
from onnxopt.runner.tasks import Task, last_uses, task_of, weight_of


class Step(NamedTuple):
    task: Task
    loads: tuple[Value, ...]  # weights that are mapped for it
    releases: tuple[Value, ...]  # weights and results whose last use it is


class Interface(NamedTuple):
    """All that decides how a segment is compiled, so equal ones share the work."""

    tasks: tuple[Task, ...]
    inputs: tuple[Value, ...]  # feeds, and results of earlier segments
    weights: tuple[Value, ...]
    outputs: tuple[Value, ...]
    shapes_hold: bool  # inferred shapes may not, once a tensor from inside the model is fed
    piecewise: Task | None  # its one task, if that reads a large weight in pieces


class Segment(NamedTuple):
    """Steps that one session runs. It frees what stays inside; the runner drops `releases`."""

    steps: tuple[Step, ...]
    interface: Interface
    releases: tuple[Value, ...]


@dataclass(frozen=True)
class Plan:
    fetched: frozenset[Value]
    fed: frozenset[Value]
    segments: tuple[Segment, ...]
    missing: tuple[Value, ...]  # inputs that it needs and that are not fed

    def steps(self) -> Iterator[Step]:
        return (step for segment in self.segments for step in segment.steps)


def make_plan(program: Program, fetched: frozenset[Value], fed: frozenset[Value]) -> Plan:
    """One walk backwards, in which `needed` holds what is fetched or read further on."""
    needed, segments = set(fetched), []
    shapes_hold = fed.issubset(program.inputs)
    with collector_paused():
        for span in reversed(program.segments):
            later = {
                v
                for task in program.tasks[span.start : span.stop]
                for v in task.writes
                if v in needed
            }
            tasks, first_read = [], set[Value]()
            for position in reversed(span):
                task = program.tasks[position]
                if any(value in needed and value not in fed for value in task.writes):
                    tasks.append(task := _with_feeds(task, fed))
                    first_read.update(value for value in task.reads if value not in needed)
                    needed.update(task.reads)
            if tasks:
                segments.append(
                    _segment(program, tasks[::-1], later - fed, first_read, fed, shapes_hold)
                )
    missing = (v for v in program.inputs if v in needed and v not in fed and v.stored is None)
    return Plan(fetched, fed, tuple(reversed(segments)), tuple(missing))


def _with_feeds(task: Task, fed: Collection[Value]) -> Task:
    """A transposed weight that is fed is read as it is given."""
    if not task.transposed:
        return task
    transposed = tuple(i for i in task.transposed if task.node.inputs[i] not in fed)
    return task if transposed == task.transposed else task_of(task.node, transposed)


def _segment(
    program: Program,
    tasks: Sequence[Task],
    outputs: Collection[Value],
    ending: Collection[Value],
    fed: frozenset[Value],
    shapes_hold: bool,
) -> Segment:
    """`ending` are the values that it reads and nothing needs afterwards."""
    written = dict.fromkeys(value for task in tasks for value in task.writes if value not in fed)
    inputs: dict[Value, None] = {}
    weights: dict[Value, None] = {}
    loads = []
    for task in tasks:
        new = []
        for value in task.reads:
            if value in written or value in weights:
                continue
            if value in fed or value not in value.graph.initializers:
                inputs[value] = None
            elif weight_of(value) is not None:
                new.append(value)
                weights[value] = None
        loads.append(tuple(new))
    releases = tuple(v for v in inputs if v in ending and v not in fed and v.producer is not None)
    own = {*written, *weights, *releases}
    last = [tuple([v for v in values if v in own]) for values in last_uses(tasks, outputs)]
    returned = tuple(value for value in written if value in outputs)
    alone = len(tasks) == 1 and tasks[0] in program.piecewise and large_weight(tasks[0]) in weights
    interface = Interface(
        tuple(tasks),
        tuple(inputs),
        tuple(weights),
        returned,
        shapes_hold,
        tasks[0] if alone else None,
    )
    return Segment(tuple(map(Step, tasks, loads, reversed(last))), interface, releases)

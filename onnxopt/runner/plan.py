"""Work out, once for a request, what a run does and when it lets go of each tensor."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.common.errors import InputError
from onnxopt.ir import Value
from onnxopt.ir.collector import collector_paused
from onnxopt.runner.piecewise import large_weight
from onnxopt.runner.program import Program
from onnxopt.runner.tasks import Task, last_uses, task_of, weight_of


class PlanStep(NamedTuple):
    """A step is a task, with the tensors that enter and leave memory around it."""

    task: Task
    loads: tuple[Value, ...]  # weights that are mapped for it
    releases: tuple[Value, ...]  # weights and results whose last use it is


class SegmentSpec(NamedTuple):
    """A spec holds all that decides how a segment is compiled, so equal specs share the work."""

    tasks: tuple[Task, ...]
    inputs: tuple[Value, ...]  # feeds, and results of earlier segments
    weights: tuple[Value, ...]
    outputs: tuple[Value, ...]
    shapes_hold: bool  # inferred shapes may not, once a tensor from inside the model is fed
    piecewise: Task | None  # its one task, if that reads a large weight in pieces


class Segment(NamedTuple):
    """One session runs these steps and frees what stays inside. The runner drops `releases`."""

    steps: tuple[PlanStep, ...]
    spec: SegmentSpec
    releases: tuple[Value, ...]


@dataclass(frozen=True)
class Plan:
    """A plan has the segments that compute the `fetched` values from the `fed` ones."""

    fetched: frozenset[Value]
    fed: frozenset[Value]
    segments: tuple[Segment, ...]
    missing: tuple[Value, ...]  # inputs that it needs and that are not fed

    def steps(self) -> Iterator[PlanStep]:
        return (step for segment in self.segments for step in segment.steps)


class Outline(NamedTuple):
    """An outline is the tasks of one graph in their order, cut into segments."""

    tasks: Sequence[Task]
    segments: Sequence[range]
    piecewise: Collection[Task]
    shapes_hold: bool


def make_plan(
    program: Program,
    fetched: frozenset[Value],
    fed: frozenset[Value],
    outline: Outline | None = None,
) -> Plan:
    """Plan a request in one walk backwards, keeping in `needed` what is used further on.

    An `outline` takes the place of the program's own.
    """
    needed, segments = set(fetched), []
    if outline is None:
        shapes_hold = fed.issubset(program.inputs)
        outline = Outline(program.tasks, program.segments, program.piecewise, shapes_hold)
    with collector_paused():
        for span in reversed(outline.segments):
            candidates = outline.tasks[span.start : span.stop]
            outputs = {v for task in candidates for v in task.writes if v in needed} - fed
            tasks, ending = [], set[Value]()
            for task in reversed(candidates):
                if any(value in needed and value not in fed for value in task.writes):
                    tasks.append(task := _with_feeds(task, fed))
                    ending.update(value for value in task.reads if value not in needed)
                    needed.update(task.reads)
            if tasks:
                segments.append(_segment(outline, tasks[::-1], outputs, ending, fed))
    missing = (v for v in program.inputs if v in needed and v not in fed and v.stored is None)
    return Plan(fetched, fed, tuple(reversed(segments)), tuple(missing))


def check_fed(program: Program, plan: Plan) -> None:
    """Raise InputError if the plan misses an input that is not optional."""
    if names := [repr(program.name(value)) for value in plan.missing if not _is_optional(value)]:
        raise InputError(f"these inputs are needed but not fed: {', '.join(names)}")


def _is_optional(value: Value) -> bool:
    return value.container is not None and value.container.HasField("optional_type")


def _with_feeds(task: Task, fed: Collection[Value]) -> Task:
    """Return the task as it runs with these feeds: a fed Transpose result is read directly."""
    if not task.transposed:
        return task
    transposed = tuple(i for i in task.transposed if task.node.inputs[i] not in fed)
    return task if transposed == task.transposed else task_of(task.node, transposed)


def _segment(
    outline: Outline,
    tasks: Sequence[Task],
    outputs: Collection[Value],
    ending: Collection[Value],
    fed: frozenset[Value],
) -> Segment:
    """Describe one segment. `ending` are the values that it reads and nothing needs afterwards."""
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
    alone = len(tasks) == 1 and tasks[0] in outline.piecewise and large_weight(tasks[0]) in weights
    piecewise = tasks[0] if alone else None
    spec = SegmentSpec(
        tuple(tasks), tuple(inputs), tuple(weights), returned, outline.shapes_hold, piecewise
    )
    return Segment(tuple(map(PlanStep, tasks, loads, reversed(last))), spec, releases)

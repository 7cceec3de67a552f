"""Run a model one node at a time, and show each tensor while the run holds it anyway."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnxopt.common.errors import RunError
from onnxopt.ir import Graph, Node, Value
from onnxopt.runner.budget import forecast, held_bytes, segment_need
from onnxopt.runner.compiled import Compiled
from onnxopt.runner.executor import KEPT_FREE, Executor, Held
from onnxopt.runner.partition import partition
from onnxopt.runner.plan import Outline, SegmentSpec, make_plan
from onnxopt.runner.reading import content_of
from onnxopt.runner.runner import Runner
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, tasks_of
from onnxopt.runtime.memory import trim_heap, trim_pool
from onnxopt.runtime.values import on_host

# Equal nodes share a session, so those of about one layer are kept for the next layer.
_KEPT_SESSIONS = 256


class TraceStep(NamedTuple):
    """A step is a node that has just run. `held` has its operands and results until the next."""

    node: Node
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]
    held: Held
    branch: Graph | None = None  # which an If has taken, and whose nodes have had their steps

    def content(self, value: Value) -> Any:
        """Return what the run holds for a value, or None if it is stored or was never returned."""
        return on_host(self.held.get(value))


class Trace:
    """A trace is one run, which advances as its steps are asked for.

    An If is followed into the branch that it takes, and then has a step for each result. A Loop or
    a Scan is one step. No fusion applies, so float16 is rounded after every node.
    """

    def __init__(self, runner: Runner, names: Sequence[str], feeds: Mapping[str, Any]) -> None:
        self._compiler, self._ledger = runner._compiler, runner._ledger
        self.program = program = self._compiler.program
        self.fetched = [program.value(name, "fetch") for name in names]
        fed = frozenset(program.value(name, "feed") for name in feeds)
        self._shapes_hold = fed.issubset(program.inputs)
        self._sizes = Sizes(threads=self._compiler.factory.threads)
        self._recent = deque[Compiled](maxlen=_KEPT_SESSIONS)
        self._executor = self._executor_for(program.tasks, frozenset(self.fetched), fed)
        self.held = self._executor.accept(feeds)

    def __iter__(self) -> Iterator[TraceStep]:
        if (ledger := self._ledger) is not None:
            for value, content in self.held.items():
                self._sizes.learn(value, content)
            needs = forecast(self._executor.plan, self._sizes, held_bytes(self.held.values()))
            ledger.check(needs.peak, needs.certain)
        yield from self._steps(self._executor, self.held, 0)
        self._recent.clear()

    def result(self, value: Value) -> Any:
        """Return a fetched tensor once the run has ended."""
        return self._executor.result(value, self.held, shared=False)

    def nodes(self) -> Iterator[Node]:
        """Yield the nodes that may get a step, with both branches of each If."""
        pending = [step.task.node for step in self._executor.plan.steps()]
        while pending:
            yield (node := pending.pop())
            if node.op == "If":
                pending += (inner for branch in node.subgraphs for inner in branch.nodes())

    def _executor_for(
        self, tasks: Sequence[Task], fetched: frozenset[Value], fed: frozenset[Value]
    ) -> Executor:
        """Plan the tasks of one graph, each as a segment of its own where its results can pass."""
        spans = partition(tasks, set(tasks), (), Sizes(), self.program.can_pass, stop_at_data=False)
        outline = Outline(tasks, spans, self.program.piecewise_among(tasks), self._shapes_hold)
        return Executor(make_plan(self.program, fetched, fed, outline), self._compiler)

    def _steps(self, executor: Executor, held: Held, outside: int) -> Iterator[TraceStep]:
        """Run a plan. The graphs around it hold `outside` bytes more."""
        for segment in executor.plan.segments:
            spec = segment.spec
            if self._can_enter(spec):
                yield from self._branch(spec, held, outside)
            else:
                self._compute(executor, spec, held, outside)
                for task in spec.tasks:
                    writes = tuple(value for value in task.writes if value not in executor.plan.fed)
                    yield TraceStep(task.node, task.reads, writes, held)
            for value in spec.outputs if self._ledger else ():
                self._sizes.learn(value, held[value])
            for value in segment.releases:
                del held[value]
            trim_pool(KEPT_FREE)
            if spec.piecewise:
                trim_heap()

    def _compute(self, executor: Executor, spec: SegmentSpec, held: Held, outside: int) -> None:
        if (ledger := self._ledger) is None:
            self._recent.append(compiled := executor.compile(spec, held))
            executor.compute(spec, compiled, held, None)
            return
        need = segment_need(spec, self._sizes, outside + held_bytes(held.values()), held)
        ledger.check(need, final=False)
        self._recent.append(compiled := executor.compile(spec, held))
        granted = need._replace(size=ledger.room)
        if refusal := executor.compute_within(granted.allowance, spec, compiled, held, None):
            ledger.check(granted.grown(refusal.wanted, ledger.room), False, refusal.place)

    def _can_enter(self, spec: SegmentSpec) -> bool:
        """Return whether a segment is an If whose branches can run as graphs of their own."""
        task = spec.tasks[0]
        if len(spec.tasks) > 1 or task.node.op != "If" or len(task.node.subgraphs) != 2:
            return False
        fits = all(len(branch.outputs) == len(task.node.outputs) for branch in task.node.subgraphs)
        # The type of anything else is known only to the session that has returned it.
        return fits and all(value.dtype for value in (*spec.inputs, *task.writes))

    def _branch(self, spec: SegmentSpec, held: Held, outside: int) -> Iterator[TraceStep]:
        """Run the branch that an If takes, and then yield a step for each of the If's results."""
        node, inner = spec.tasks[0].node, {value: held[value] for value in spec.inputs}
        condition = content_of(node.operand(0), held)
        if condition.size != 1:
            raise RunError(f"{node} failed: its condition has {condition.size} elements")
        branch = node.subgraph("then_branch" if condition.item() else "else_branch")
        sources = dict(zip(node.outputs, branch.outputs, strict=True))
        fetched = frozenset(sources[value] for value in spec.outputs)
        executor = self._executor_for(tasks_of(branch)[0], fetched, frozenset(inner))
        outside += held_bytes(content for value, content in held.items() if value not in inner)
        yield from self._steps(executor, inner, outside)
        for value, source in ((value, sources[value]) for value in spec.outputs):
            held[value] = inner[value] = content_of(source, inner)
            yield TraceStep(node, (node.operand(0), source), (value,), inner, branch)

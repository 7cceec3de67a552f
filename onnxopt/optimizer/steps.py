"""Define the parts of a schedule, and run one."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from onnxopt.ir import Model
from onnxopt.passes.context import Context
from onnxopt.rewrite.driver import Driver
from onnxopt.rewrite.rules import Apply, Rule, Stage
from onnxopt.rewrite.target import Target
from onnxopt.rewrite.trace import Trace

_PLAIN_ROUNDS = 6


@dataclass(frozen=True)
class Contract:
    """A contract says what the check may expect of a step that a run cannot do without."""

    advice: str  # what to try if the step makes the result differ
    rounding: float = 0.0  # the error that it may bring, relative to an output's scale
    floors: tuple[float, float] | None = None  # of a lossy step, on given and generated inputs


@dataclass(frozen=True)
class Step:
    """A step works on the whole model. Without a contract, --skip or a fault may leave it out."""

    name: str
    run: Callable[..., int]  # takes the model and the context, and returns a count of changes
    needs_facts: bool = False
    contract: Contract | None = None
    # Reads the model before any step has run, and returns further keywords for `run`.
    prepare: Callable[[Model], dict[str, Any]] | None = None
    # Returns the same work for a single node, which the driver does right behind a rewrite.
    follow_up: Callable[[Context], Apply] | None = None
    exact: bool = True  # whether results stay the same bit for bit
    measures: bool = False  # whether it needs `Context.measure`
    always: bool = False  # whether a run needs it even where the search for a fault stops that run

    @property
    def is_lossy(self) -> bool:
        return self.contract is not None and self.contract.floors is not None

    @property
    def summary(self) -> str:
        return (self.run.__doc__ or "").partition("\n")[0]


@dataclass(frozen=True)
class Rewrite:
    """A rewrite is one run of the driver, with the rules of one stage."""

    stage: Stage
    rules: Sequence[Rule]


@dataclass(frozen=True)
class Fixpoint:
    """A fixpoint runs a tier once those before it change nothing, until the last does not."""

    tiers: Sequence[Sequence[Step | Rewrite]]
    applies: Callable[[Model, Target], bool] = lambda _model, _target: True


Schedule = Sequence[Step | Fixpoint]


def steps_of(schedule: Schedule) -> Iterator[Step]:
    for item in schedule:
        parts = [item] if isinstance(item, Step) else [x for tier in item.tiers for x in tier]
        yield from (part for part in parts if isinstance(part, Step))


def run_schedule(
    schedule: Schedule, model: Model, context: Context, trace: Trace, tell: Callable[[str], None]
) -> None:
    """Run the steps on the model, and call `tell` with the name of each as it starts."""
    run = _Run(schedule, model, context, trace, tell)
    for item in schedule:
        if isinstance(item, Fixpoint):
            applies = item.applies(model, context.target)
            while applies and any(sum(map(run.unless_settled, tier)) for tier in item.tiers):
                pass
        else:  # it may alter what its count leaves out, such as the declared shapes
            run.step(item, traced=True)
    for graph in model.scopes():
        graph.bind_outputs()


class _Run:
    def __init__(
        self,
        schedule: Schedule,
        model: Model,
        context: Context,
        trace: Trace,
        tell: Callable[[str], None],
    ) -> None:
        self._model, self._context, self._trace, self._tell = model, context, trace, tell
        self._steps = list(dict.fromkeys(steps_of(schedule)))
        self._keywords = {step: step.prepare(model) for step in self._steps if step.prepare}
        self._changes = 0
        self._settled: dict[int, int] = {}
        self._runs = Counter[Stage]()

    def unless_settled(self, item: Step | Rewrite) -> int:
        """Run a part of a tier, unless it is known to find nothing in this very graph."""
        if self._settled.get(id(item)) == (before := self._changes):
            return 0
        changes = self.step(item) if isinstance(item, Step) else self._rewrite(item)
        # A step finishes its own job, but fresh facts may show more to whatever reads them.
        finishes = isinstance(item, Step) and not item.needs_facts
        self._settled[id(item)] = self._changes if finishes else before
        return changes

    def _refresh_facts(self) -> None:
        if not self._context.facts.are_fresh:
            self._tell("inferring shapes")
            self._context.facts.refresh(self._model)

    def step(self, step: Step, traced: bool = False) -> int:
        # A limit of -1 leaves out even the steps that always run, so that they can be blamed.
        if self._trace.limit == -1 if step.always else self._trace.is_stopped:
            return 0
        if step.needs_facts:
            self._refresh_facts()
        self._tell(step.name.replace("_", " "))
        start, tally = time.perf_counter(), self._trace.tallies[step.name]
        changes = step.run(self._model, self._context, **self._keywords.get(step, {}))
        tally.changes += changes
        tally.seconds += time.perf_counter() - start
        if (changes or traced) and not step.always:
            self._trace.steps.append(step.name)
        return self._count(changes)

    def _rewrite(self, rewrite: Rewrite) -> int:
        if self._trace.is_stopped:
            return 0
        self._refresh_facts()
        self._tell(f"rules: {rewrite.stage.name.lower()}")
        follow_ups = [
            Rule(step.name, step.summary, (), True, rewrite.stage, step.follow_up(self._context))
            for step in self._steps
            if step.follow_up
        ]
        driver = Driver(rewrite.rules, rewrite.stage, follow_ups, self._context.target, self._trace)
        # Many rounds show a chain in which passes feed each other. The driver does the work of
        # those passes on each node that it takes as touched, and so finishes the chain at once.
        self._runs[rewrite.stage] += 1
        is_slow = self._runs[rewrite.stage] % _PLAIN_ROUNDS == 0
        return self._count(driver.run(self._model, touches_all=is_slow))

    def _count(self, changes: int) -> int:
        if changes:
            self._changes += changes
            self._context.facts.expire()
        return changes

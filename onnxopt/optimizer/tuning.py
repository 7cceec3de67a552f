"""Carry out --tune: profile the untuned result, time its regions, and then time it as a whole."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from onnxopt.common.errors import RunError, TargetError
from onnxopt.common.options import OPENVINO, library_paths
from onnxopt.ir import Node
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.ops.facts import is_static
from onnxopt.optimizer.checking import ResultCheck
from onnxopt.optimizer.transform import Output, Transform
from onnxopt.report import Data
from onnxopt.report.tuning import Measured, progress_text
from onnxopt.rewrite.rules import Stage
from onnxopt.storage.writer import Serialized
from onnxopt.tuning import contest
from onnxopt.tuning.applying import tensor_of
from onnxopt.tuning.contest import Sighting
from onnxopt.tuning.decisions import WITHOUT, as_choices
from onnxopt.tuning.regions import proposals
from onnxopt.tuning.request import Request
from onnxopt.tuning.search import NOISE, Search, affordable
from onnxopt.verification import model_spec
from onnxopt.verification.trial import Trial

T = TypeVar("T")

_MOST_FEEDS, _SECONDS_PER_FEED = 3, 3.0  # of a contest of whole models
_LEAST_GAIN = 0.01


@dataclass
class Tuner:
    """A tuner makes the choices for one model. An obstacle ends it with those made so far."""

    check: ResultCheck
    transform: Transform
    request: Request
    tell: Callable[[str], None]

    def __post_init__(self) -> None:
        self._reference = reference = self.check.reference
        settings = reference.settings
        libraries = library_paths(settings.op_library)
        self._runtime = contest.Runtime(
            self.request.threads, settings.runtime == OPENVINO, libraries
        )
        self._call = reference.worker.call
        self._feeds: list[dict[str, Any]] = []
        self._found = Measured(self.request.threads)

    def run(self) -> Measured:
        self.tell("finding inputs to tune on")
        self._start = time.monotonic()
        try:
            if model_spec.is_large(self._reference.size):
                raise RunError("it is too large for two sessions at once")
            if (main := self._reference.main_trial) is None:
                raise RunError("the original runs on none of the inputs; give one with --feed")
            self._call(self._reference.timeout, model_spec.unload)
            self._start = time.monotonic()  # the check needs those inputs in any case
            self._tune(main)
        except RunError as error:
            self._found.obstacle = str(error)
        self._found.seconds = time.monotonic() - self._start
        return self._found

    @property
    def _left(self) -> float:
        return self._start + self.request.seconds - time.monotonic()

    def _tune(self, main: Trial) -> None:
        reference = self._reference
        others = [trial for trial in reference.trials if trial.is_user_feed and trial is not main]
        self._feeds = [dict(trial.feed) for trial in (main, *others)[:_MOST_FEEDS]]
        best = self._made([])
        is_fixed = all(is_static(value.shape) for value in best.source.ir.graph.inputs)
        self._found.is_guessed = not (main.is_user_feed or reference.requested or is_fixed)
        self._found.cpu, self._found.runtime = self._in_time(self._runtime.describe)
        sightings = self._profile(best)
        run = sum(seen.seconds for seen in sightings.values())
        # A contest of whole models makes one, loads two, and runs each several times.
        runs = 2 * (contest.FEWEST_ROUNDS + 1) * len(self._feeds)
        reserve = 2 * (self.request.seconds - self._left) + runs * run
        if reserve >= self._left:
            raise RunError(self._too_short(3 * reserve))
        untuned = best
        for name in self._costly_recompositions(best, sightings, NOISE * run):
            if not best.trace.built[name]:  # it has built on one that is now left out
                continue
            self._found.regions += 1
            if self._left > reserve:
                choice = {"form": WITHOUT + name, "tensor": None, "node": "whole model"}
                best = self._better(best, [choice], NOISE)
                self._found.timed += 1
        if choices := self._choose_forms(best, sightings if best is untuned else None, reserve):
            self._better(best, choices, _LEAST_GAIN)

    def _profile(self, output: Output) -> Mapping[str, Sighting]:
        self.tell("profiling")
        with self.transform.written_aside(_with_numbered_nodes(output)) as path:
            return self._in_time(contest.profile, self._runtime, path, self._feeds[0])

    def _costly_recompositions(
        self, output: Output, sightings: Mapping[str, Sighting], least: float
    ) -> list[str]:
        """Return the recompositions whose nodes take enough time to matter, the costliest first."""
        names = [rule.name for rule in self.transform.rules if rule.stage is Stage.RECOMPOSE]
        by_op = defaultdict[str, float](float)
        for node in output.source.ir.graph.all_nodes():
            # A node that has no kernel of its own is not seen, and may cost anything.
            by_op[node.op] += seen.seconds if (seen := sightings.get(node.proto.name)) else least
        costs = {name: sum(by_op[op] for op in output.trace.built[name]) for name in names}
        return sorted((n for n in names if costs[n] >= least), key=costs.__getitem__, reverse=True)

    def _choose_forms(
        self, output: Output, sightings: Mapping[str, Sighting] | None, reserve: float
    ) -> list[Data]:
        """Time the regions until only `reserve` seconds are left, and return the choices."""
        model, rules, found = output.source.ir, self.transform.rules, self._found
        forms = (r for r in rules if r.stage is Stage.TUNE and r.name in self.transform.chosen)
        if not (offers := proposals(model, output.context, forms)):
            return []

        def fetch(names: list[str]) -> dict[str, Any]:
            assert self._reference.main_trial is not None
            with self.transform.written_aside(output.serialized) as path:
                return self._reference.fetch(path, self._reference.main_trial, names)

        sightings = sightings or self._profile(output)
        search = Search(self._reference.worker, self._runtime, model, sightings, fetch)
        groups = search.distinct(offers)
        # With leeway, since all choices are lost if the last contest does not end in time.
        deadline = time.monotonic() + self._left - min(1.5 * reserve, (self._left + reserve) / 2)
        wins = search.wins(groups, deadline, lambda done: self.tell(progress_text(done)))
        found.regions, found.timed = found.regions + len(groups), found.timed + search.timed
        kept, found.unaffordable = affordable(wins, output.context.budget)
        return [
            {"form": offer.form, "tensor": tensor_of(offer.root), "node": _described(offer.root)}
            | _times(outcome)
            for offer, outcome in kept
        ]

    def _better(self, best: Output, choices: list[Data], least_gain: float) -> Output:
        """Time the model with further choices against `best`, and keep them if it gains."""
        found, aside = self._found, self.transform.written_aside
        try:
            other = self._made([*found.choices, *choices])
        except TargetError:  # such as from an avoided op that only a recomposition takes away
            return best
        with aside(best.serialized) as first, aside(other.serialized) as second:
            self.tell("timing the whole model")
            seconds = min(_SECONDS_PER_FEED, self._left / len(self._feeds) / 4)
            arguments = self._runtime, [first, second], self._feeds, seconds
            main, *others = self._in_time(contest.compete, *arguments)
        if (whole := main.get(1)) is None:
            return best
        before, after = found.whole or (whole.before, whole.before)
        found.whole = before, after
        if not (whole.gains(least_gain) and all(1 in x and x[1].keeps_up(NOISE) for x in others)):
            return best
        found.whole = before, after * whole.after / whole.before
        found.choices += [choice | _times(whole) | choice for choice in choices]
        return other

    def _made(self, choices: list[Data]) -> Output:
        transform = replace(self.transform, choices=as_choices(choices))
        return transform.run(transform.read(), self.tell)

    def _in_time(self, function: Callable[..., T], *arguments: Any) -> T:
        try:
            return self._call(max(self._left, 0), function, *arguments)
        except RunError:
            if self._left > 0:
                raise
        raise RunError(self._too_short(4 * self.request.seconds))

    def _too_short(self, enough: float) -> str:
        return f"{self.request.seconds:g} s are too short; try --tune-seconds {enough + 1:.0f}"


def _times(outcome: contest.Outcome) -> Data:
    return {"before": round(outcome.before, 7), "after": round(outcome.after, 7)}


def _with_numbered_nodes(output: Output) -> Serialized:
    """Give each node a name of its own, by which the profile will show it."""
    model = output.source.ir
    for number, node in enumerate(model.graph.all_nodes()):
        node.proto.name = f"node{number}"
    linking.write_bodies(model, skeleton := export_model(model))
    return Serialized(skeleton, model.vault)


def _described(node: Node) -> str:
    """Return the op with the shape of its first constant, such as `Conv 64x64x7`."""
    weight = next((value.const for value in node.operands() if value.const is not None), None)
    return f"{node.op} {'x'.join(map(str, weight.shape if weight else ()))}".strip()

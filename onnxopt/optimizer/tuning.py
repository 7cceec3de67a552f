"""Carry out --tune: profile the untuned result, time its regions, and then time it as a whole."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from onnxopt.common.errors import RunError
from onnxopt.common.options import OPENVINO, library_paths
from onnxopt.ir import Node
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.ops.facts import is_static
from onnxopt.optimizer.checking import ResultCheck
from onnxopt.optimizer.transform import Output, Transform
from onnxopt.report.tuning import Measured, progress_text
from onnxopt.rewrite.rules import Stage
from onnxopt.storage.writer import Serialized
from onnxopt.tuning import contest
from onnxopt.tuning.applying import tensor_of
from onnxopt.tuning.decisions import Choice
from onnxopt.tuning.regions import proposals
from onnxopt.tuning.request import Request
from onnxopt.tuning.search import NOISE, Search, Win, affordable
from onnxopt.verification import model_spec

_MOST_FEEDS, _SECONDS_PER_FEED = 3, 3.0  # of the last contest
_LEAST_GAIN = 0.01


@dataclass
class Tuner:
    """A tuner makes the choices for one model. Whatever goes wrong leaves it untuned."""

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
        self._found = Measured(self.request.threads)

    def run(self) -> Measured:
        self.tell("finding inputs to tune on")
        self._start = time.monotonic()
        try:
            if model_spec.is_large(self._reference.size):
                raise RunError("it is too large for two sessions at once")
            if self._reference.main_trial is None:
                raise RunError("the original runs on none of the inputs; give one with --feed")
            self._call(self._reference.timeout, model_spec.unload)
            self._start = time.monotonic()  # the check needs those inputs in any case
            self._tune()
        except RunError as error:
            self._found.obstacle, self._found.choices = str(error), []
        self._found.seconds = time.monotonic() - self._start
        return self._found

    @property
    def _left(self) -> float:
        return self._start + self.request.seconds - time.monotonic()

    def _tune(self) -> None:
        reference, found, transform = self._reference, self._found, self.transform
        main = reference.main_trial
        assert main is not None
        others = [trial for trial in reference.trials if trial.is_user_feed and trial is not main]
        feeds = [dict(trial.feed) for trial in (main, *others)[:_MOST_FEEDS]]

        untuned = self._made(())
        model = untuned.source.ir
        is_sized = main.is_user_feed or reference.requested
        found.is_guessed = not (is_sized or all(is_static(x.shape) for x in model.graph.inputs))
        forms = (r for r in transform.rules if r.stage is Stage.TUNE and r.name in transform.chosen)
        if not (offers := proposals(model, untuned.context, forms)):
            return
        self.tell("profiling")
        with transform.written_aside(_with_numbered_nodes(untuned)) as path:
            found.cpu, found.runtime = self._call(reference.timeout, self._runtime.describe)
            sightings = self._in_time(contest.profile, self._runtime, path, feeds[0])
            run = sum(seen.seconds for seen in sightings.values())
            # The last contest makes a second result, loads both, and runs each several times.
            reserve = 2 * (self.request.seconds - self._left)
            reserve += 2 * (contest.FEWEST_ROUNDS + 1) * len(feeds) * run
            if reserve >= self._left:
                raise RunError(self._too_short(self.request.seconds - self._left + 2 * reserve))
            fetch = partial(reference.fetch, path, main)
            search = Search(reference.worker, self._runtime, model, sightings, fetch)
            groups, deadline = search.distinct(offers), time.monotonic() + self._left - reserve
            wins = search.wins(groups, deadline, lambda done: self.tell(progress_text(done)))
            found.regions, found.timed = len(groups), search.timed
            kept = affordable(wins, untuned.context.budget)
            found.unaffordable = len({w.proposal.root for w in wins}) - len(kept)
            if kept:
                self._choose(kept, path, feeds)

    def _choose(self, wins: list[Win], untuned: Path, feeds: list[dict[str, Any]]) -> None:
        """Keep the wins if the whole model gains by them."""
        choices = tuple(Choice(win.proposal.form, tensor_of(win.proposal.root)) for win in wins)
        with self.transform.written_aside(self._made(choices).serialized) as tuned:
            self.tell("timing the tuned model")
            seconds = min(_SECONDS_PER_FEED, self._left / len(feeds) / 4)
            paths = [untuned, tuned]
            main, *others = self._in_time(contest.compete, self._runtime, paths, feeds, seconds)
        if (whole := main.get(1)) is None:
            raise RunError("the tuned model fails, or is far slower")
        self._found.whole = whole.before, whole.after
        if whole.gains(_LEAST_GAIN) and all(1 in x and x[1].keeps_up(NOISE) for x in others):
            self._found.choices = [
                {
                    "form": choice.form,
                    "tensor": choice.tensor,
                    "node": _described(win.proposal.root),
                    "before": round(win.outcome.before, 7),
                    "after": round(win.outcome.after, 7),
                }
                for choice, win in zip(choices, wins, strict=True)
            ]

    def _made(self, choices: tuple[Choice, ...]) -> Output:
        transform = replace(self.transform, choices=choices)
        return transform.run(transform.read(), self.tell)

    def _in_time(self, function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return self._call(max(self._left, 0), function, *arguments)
        except RunError:
            if self._left > 0:
                raise
        raise RunError(self._too_short(4 * self.request.seconds))

    def _too_short(self, enough: float) -> str:
        return f"{self.request.seconds:g} s are too short; try --tune-seconds {enough + 1:.0f}"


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

"""Find inputs that the original accepts, and what it makes of them."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxopt.errors import InputError, OnnxoptError, RunError
from onnxopt.runtime.session import LibraryError
from onnxopt.verification import edits, subject
from onnxopt.verification.compare import Tolerance, difference, is_telling, kind_of, nudged, shaken
from onnxopt.verification.given import checked
from onnxopt.verification.inputs import (
    LEVELS,
    PLANS,
    TURNS,
    Feed,
    NoInputError,
    Plan,
    Recipe,
    make_feed,
)
from onnxopt.verification.isolation import CrashError, Worker
from onnxopt.verification.signature import Signature
from onnxopt.verification.subject import Subject

Results = dict[str, Any]

_HELP = "--dim or --feed may help"
_MOST_CRASHES = 3
# A coin toss can come out the same a few times, so a cheap model is asked many times.
_MOST_REPEATS, _REPEAT_SECONDS = 32, 0.3


@dataclass
class Trial:
    feed: Feed
    expected: Results  # the outputs that are not random
    seconds: float
    kinds: dict[str, str]  # of all outputs
    inner: Feed  # the tensors at which the result is cut
    seeded: Results = field(default_factory=dict)  # the others, with the draws made repeatable


class Remote:
    """One model in the worker, which loads it again after a crash."""

    def __init__(self, worker: Worker, model: Subject, timeout: float) -> None:
        self._worker, self._model, self._timeout = worker, model, timeout
        self.branches = worker.call(timeout, subject.load, model)
        self._lost = False

    def run(self, names: Sequence[str], feed: Feed, timeout: float | None = None) -> Results:
        if self._lost:
            self._worker.call(self._timeout, subject.load, self._model)
        self._lost = False
        try:
            found = self._worker.call(timeout or self._timeout, subject.run, list(names), feed)
        except CrashError:
            self._lost = True
            raise
        return dict(zip(names, found, strict=True))


class Reference:
    """`trials` is empty if the original cannot be run, and `obstacle` then says why."""

    def __init__(
        self,
        worker: Worker,
        original: Subject,
        signature: Signature,
        given: Sequence[Feed],
        timeout: float,
    ) -> None:
        self._worker, self._original, self._signature = worker, original, signature
        self._timeout, self._crashes = timeout, 0
        self.trials: list[Trial] = []
        self.obstacle, self.loads = "", False
        self.refused: list[str] = []  # why the original fails on some of the given inputs
        try:
            remote = Remote(worker, original, timeout)
            self.loads = True
            self.trials += self._given(remote, given) if given else self._generated(remote)
        except LibraryError:
            raise
        except OnnxoptError as error:
            lead = "the original fails" if self.loads else "onnxruntime cannot load the original"
            self.obstacle = f"{lead}: {error}"
        if signature.drawn and not original.large:
            seeded = self._all(replace(original, seeded=True), sorted(signature.drawn))
            for trial, results in zip(self.trials, seeded, strict=False):
                trial.seeded = results

    def _given(self, remote: Remote, cases: Sequence[Feed]) -> Iterator[Trial]:
        signature, recipe = self._signature, Recipe(PLANS[0], LEVELS[0], 0)
        for number, case in enumerate(cases, 1):
            try:
                feed = make_feed(signature.inputs, signature.hints, recipe, case)
                yield self._trial(remote, feed)
            except (NoInputError, RunError) as error:
                self.obstacle = self.obstacle or f"the original fails: {error}"
                self.refused.append(f"the original fails on given input {number}: {error}")

    def _generated(self, remote: Remote) -> Iterator[Trial]:
        used: list[Plan] = []
        for turn in range(len(TURNS)):
            # The last turn tries sizes of 1, where broadcasting differs; the others, new ones.
            first = PLANS[-1] if turn == len(TURNS) - 1 else PLANS[turn]
            plans = sorted(PLANS, key=lambda plan: (plan in used, plan != first))
            recipes = [Recipe(plan, level, turn) for level in LEVELS for plan in plans]
            found = self._first_accepted(remote, recipes)
            if found is not None:
                used.append(found[0].plan)
                yield found[1]
            if self._crashes >= _MOST_CRASHES or (turn and not used):
                return

    def _first_accepted(self, remote: Remote, recipes: list[Recipe]) -> tuple[Recipe, Trial] | None:
        """One whose results are all empty or NaN shows little, and is the last resort."""
        seen, dull = set(), None
        for recipe in recipes:
            try:
                feed = make_feed(self._signature.inputs, self._signature.hints, recipe, {})
                if (key := (recipe.level, describe(feed))) in seen or (
                    dull and dull[0].level == recipe.level
                ):
                    continue
                seen.add(key)
                trial = self._trial(remote, feed)
            except (NoInputError, RunError) as error:
                ran = isinstance(error, RunError)
                lead = f"the original runs on none of the generated inputs ({_HELP}): " * ran
                self.obstacle = self.obstacle or f"{lead}{error}"
                if isinstance(error, CrashError):
                    self._crashes += _MOST_CRASHES if error.hung else 1
                    if self._crashes >= _MOST_CRASHES:
                        break
                continue
            if not trial.expected or is_telling(list(trial.expected.values())):
                return recipe, trial
            dull = dull or (recipe, trial)
        return dull

    def _trial(self, remote: Remote, feed: Feed) -> Trial:
        signature, start = self._signature, time.monotonic()
        feed, cuts = {**feed, **signature.pinned}, [info.name for info in signature.inner]
        found = remote.run(list(dict.fromkeys([*signature.outputs, *cuts])), feed)
        seconds = time.monotonic() - start
        results = {name: found[name] for name in signature.outputs}
        try:
            inner = {info.name: checked(info, found[info.name]) for info in signature.inner}
        except InputError as error:
            raise RunError(f"at the cut, {error}") from None
        expected = {name: found for name, found in results.items() if name not in signature.drawn}
        for _ in range(_MOST_REPEATS if signature.has_unknown_ops else 0):
            if not expected or time.monotonic() > start + seconds + _REPEAT_SECONDS:
                break
            again = remote.run(list(expected), feed)
            expected = {
                n: x for n, x in expected.items() if not difference(x, again[n], Tolerance())
            }
        return Trial(feed, expected, seconds, {n: kind_of(x) for n, x in results.items()}, inner)

    def _all(
        self, model: Subject, names: Sequence[str], feeds: Sequence[Feed] | None = None
    ) -> list[Results]:
        """A variant of the original on every trial; nothing if it cannot be run."""
        if not self.trials or self._original.large:
            return []
        try:
            remote = Remote(self._worker, model, self._timeout)
            return [remote.run(names, feed) for feed in feeds or [t.feed for t in self.trials]]
        except OnnxoptError:
            return []

    @cached_property
    def as_written(self) -> list[Results]:
        """Without onnxruntime's own rewrites, some of which are wrong."""
        return self._all(replace(self._original, literal=True), self._signature.outputs)

    @cached_property
    def _scrambled(self) -> list[Results]:
        return self._all(replace(self._original, scrambled=True), self._signature.outputs)

    def drops_as_undefined(self, number: int, name: str) -> bool:
        """Whether an output holds unwritten memory on that trial, where it then counts no more.

        onnxruntime lets a Concat of empty tensors pass whose other dims do not fit, for one.
        """
        expected = self.trials[number].expected
        if not self._scrambled or not difference(expected[name], self._scrambled[number][name]):
            return False
        del expected[name]
        return True

    @cached_property
    def on_nudged_inputs(self) -> list[Results]:
        """With each float moved by one step, to show how the model amplifies rounding."""
        random = np.random.default_rng(0)
        feeds = [{name: nudged(x, random) for name, x in t.feed.items()} for t in self.trials]
        return self._all(self._original, self._signature.outputs, feeds)

    @cached_property
    def on_shaken_inputs(self) -> list[list[Results]]:
        """Both ways, so that a near tie in a rounding or a ranking falls the other way in one."""
        step = self._signature.rounding / 16  # about what narrow dtypes inside do to a number
        ways = (
            [{n: shaken(x, sign, step) for n, x in t.feed.items()} for t in self.trials]
            for sign in (1, -1)
        )
        return [self._all(self._original, self._signature.outputs, feeds) for feeds in ways]

    @cached_property
    def unrun_branches(self) -> list[str] | None:
        """None if they could not be traced."""
        if not self._signature.has_branches:
            return []
        if self._original.large:
            return None
        try:
            remote = Remote(self._worker, replace(self._original, traced=True), self._timeout)
            counts = [remote.run([edits.BRANCHES], t.feed)[edits.BRANCHES] for t in self.trials]
        except OnnxoptError:
            return None
        return [name for i, name in enumerate(remote.branches) if not any(c[i] for c in counts)]


def describe(feed: Feed) -> str:
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    return ", ".join(f"{n}{list(array.shape)}" for n, array in arrays.items()) or "its inputs"

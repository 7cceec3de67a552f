"""Find inputs that the original accepts, and what it makes of them."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

import numpy as np

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.units import GIB, MIB
from onnxopt.verification.compare import (
    Tolerance,
    difference,
    distance,
    is_telling,
    kind_of,
    responds,
)
from onnxopt.verification.inputs import sizes
from onnxopt.verification.inputs.generate import LEVELS, NoInputError, Recipe, make_feed
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import PLANS, Asked, Layout, Plan
from onnxopt.verification.inputs.user_feeds import checked
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.remote import Remote
from onnxopt.verification.tensor_store import Shelf, Shelved, size_of

_HELP = "--check-shape or --feed may help"
_MOST_CRASHES = 3
# A coin toss can come out the same a few times, so a cheap model is asked many times.
_MOST_REPEATS, _REPEAT_SECONDS = 32, 0.3
# For all refused inputs together, and again for the run at realistic sizes. A slow model gets
# this many times its load, or its slowest run, on top.
_SECONDS, _SLOWNESS = 5, 5
_MOST_GROWTH = GIB  # of memory, in a run at sizes that nobody asked for
_MOST_ODD, _MOST_ODD_ATTEMPTS, _ODD_SECONDS = 6, 40, 3
_CHEAP_TENSORS, _CHEAP_WEIGHTS = 4 * MIB, 64 * MIB
_LARGE_TURN, _LAST_TURN = 2, 3


@dataclass(eq=False)
class Trial:
    recipe: Recipe
    layout: Layout
    label: str
    feed: Shelved  # with the tensors at which the result is cut
    expected: Shelved  # the outputs that are not random
    telling: set[str]  # those of them that are more than empty or NaN
    kinds: dict[str, str]  # of all outputs
    seconds: float
    size: int  # of the inputs and outputs, in bytes
    seeded: Shelved = field(default_factory=lambda: Shelved({}))  # the others, drawn repeatably
    is_given: bool = False
    is_large: bool = False  # so that rounding has had more room to grow
    defies_declaration: bool = False  # which onnxruntime may not survive
    is_odd: bool = False  # only there to defy it
    is_void: bool = False  # since the original only seemed to take it
    # Other contents in the same shapes, and how far they move each output that hardly follows.
    twin: Shelved | None = None
    variation: dict[str, float] = field(default_factory=dict)

    @property
    def is_dull(self) -> bool:
        return bool(self.expected) and not self.telling

    def holder(self, output: str) -> Shelved:
        return self.seeded if output in self.seeded else self.expected


class Search:
    """`obstacle` has the original's first refusal."""

    def __init__(self, remote: Remote, signature: Signature, shelf: Shelf) -> None:
        self._remote, self._signature, self._shelf = remote, signature, shelf
        self._inputs, self._hints = signature.inputs, signature.hints
        self._patience, self._crashes = _SECONDS + _SLOWNESS * remote.load_seconds, 0
        self._refusal = ""  # the latest attempt's first
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self.trials: list[Trial] = []
        self.obstacle = ""
        self.refused: list[str] = []  # why the original fails on some of the given inputs
        self.unmoved = set(signature.varying)  # the outputs that no input has moved much so far

    def given(self, cases: Sequence[Mapping[str, Any]]) -> None:
        for number, case in enumerate(cases, 1):
            shapes = {name: x.shape for name in case if isinstance(x := case[name], np.ndarray)}
            if trial := self._following(shapes, 0, case):
                trial.is_given = True
                self._keep(trial)
            else:
                self.obstacle = self.obstacle or f"the original fails: {self._refusal}"
                self.refused.append(f"the original fails on given input {number}: {self._refusal}")

    def asked(self, shapes: Asked) -> None:
        """Raises InputError if the original refuses them."""
        if (trial := self._following(shapes, _LARGE_TURN, {})) is None:
            raise InputError(f"the original cannot run at --check-shape: {self._refusal}")
        trial.is_large = True
        self._keep(trial)

    def generated(self, asked: Asked) -> None:
        """Small inputs first, since a difference is cheapest to follow up there.

        Odd ones come last: a run that fails midway puts seeded draws out of step.
        """
        self._small(0)
        self._small(1)
        if self.trials:
            self._small(_LAST_TURN)
        if asked:
            self.asked(asked)
        elif self.trials and not self._realistic():
            self._small(_LARGE_TURN)
        if self.trials and not self._hints.trusts_dim_names:
            self._odd(self.trials[0])

    def _small(self, turn: int) -> None:
        # The last turn tries sizes of 1, where broadcasting differs; the others, new ones.
        first = PLANS[-1] if turn == _LAST_TURN else PLANS[turn]
        used = [trial.recipe.plan._replace(tied=False) for trial in self.trials]
        plans = sorted(PLANS, key=lambda plan: (plan in used, plan != first))
        trial = self._first_accepted(self._recipes(plans, LEVELS, turn), {})
        if trial is None and self.trials and self._patience <= 0:
            trial = self._first_accepted([self.trials[0].recipe._replace(turn=turn)], {})
        if trial is not None:
            self._keep(trial)

    def _following(self, shapes: Asked, turn: int, given: Mapping[str, Any]) -> Trial | None:
        """What the user wants is tried with patience of its own."""
        self._patience, self._crashes = _SECONDS + _SLOWNESS * self._remote.load_seconds, 0
        levels = LEVELS if any(info.name not in given for info in self._inputs) else LEVELS[:1]
        recipes = self._recipes(sizes.following(self._inputs, self._hints, shapes), levels, turn)
        return self._first_accepted(recipes, given, generic=False)

    def _recipes(self, plans: Iterable[Plan], levels: Sequence[str], turn: int) -> Iterator[Recipe]:
        """Each set of shapes once a level."""
        plans, ways = list(plans), (True,) if self._hints.trusts_dim_names else (False, True)
        for level in levels:
            seen = []
            for plan in (plan._replace(tied=tied) for plan in plans for tied in ways):
                if (shapes := self._layout(plan).shapes) not in seen:
                    seen.append(shapes)
                    yield Recipe(plan, level, turn)

    def _layout(self, plan: Plan) -> Layout:
        key = plan.sizes, plan.cache, plan.tied, repr(plan.asked)
        if key not in self._layouts:
            self._layouts[key] = sizes.lay_out(self._inputs, self._hints, plan)
        return self._layouts[key]

    def _first_accepted(
        self, recipes: Iterable[Recipe], given: Mapping[str, Any], generic: bool = True
    ) -> Trial | None:
        """One whose results are all empty or NaN shows little, and is the last resort."""
        dull, self._refusal = None, ""
        for recipe in recipes:
            if self._crashes >= _MOST_CRASHES:
                break
            if dull and dull.recipe.level == recipe.level:
                continue
            start = time.monotonic()
            try:
                if not (trial := self._trial(recipe, given)).is_dull:
                    return trial
                dull = dull or trial
            except (NoInputError, RunError) as error:
                lead = f"the original runs on none of the generated inputs ({_HELP}): "
                ran = generic and isinstance(error, RunError)
                self._refusal = self._refusal or f"{lead * ran}{error}"
                self.obstacle = self.obstacle or self._refusal * generic
                if isinstance(error, CrashError):
                    self._crashes += _MOST_CRASHES if error.hung else 1
            self._patience -= time.monotonic() - start
            if self._patience <= 0:
                break
        return dull

    def _realistic(self) -> bool:
        """Whether the original took larger inputs than so far, within the time and the memory."""
        known = self.trials
        least = max(trial.layout.elements for trial in known)
        level = max((trial.recipe.level for trial in known), key=LEVELS.index)
        seconds = _SECONDS + _SLOWNESS * max(trial.seconds for trial in known)
        deadline, most, found = time.monotonic() + 2 * seconds, math.inf, None
        levels = dict.fromkeys([known[0].recipe.level, level, LEVELS[max(1, LEVELS.index(level))]])
        for plan in sizes.realistic(self._inputs, self._hints):
            for recipe in self._recipes([plan], list(levels), _LARGE_TURN):
                elements = self._layout(recipe.plan).elements
                if found or not least < elements <= most or time.monotonic() > deadline:
                    continue
                try:
                    trial = self._trial(recipe, {}, seconds)
                    found = None if trial.is_dull else trial
                except CrashError:
                    most = elements / 4
                except (NoInputError, RunError):
                    pass
        if found is None:
            return False
        trial = self._longer(found, seconds) or found
        trial.is_large = True
        self._keep(trial)
        return True

    def _longer(self, trial: Trial, seconds: float) -> Trial | None:
        before, weights = trial.layout.shapes, self._signature.weights
        plans = sizes.longer(self._hints, before)
        for recipe in self._recipes(plans, [trial.recipe.level], _LARGE_TURN):
            shapes = self._layout(recipe.plan).shapes
            growth = max(
                math.prod(shapes[name]) / (math.prod(before[name]) or 1) for name in shapes
            )
            cheap = growth * trial.size <= _CHEAP_TENSORS and growth * weights <= _CHEAP_WEIGHTS
            longer = max(chain(*shapes.values())) > max(chain(*before.values()))
            if cheap and longer and (found := self._attempt(recipe, seconds)):
                return found
        return None

    def _odd(self, base: Trial) -> None:
        """Shapes that the declaration rules out, as far as the original takes them all the same."""
        shapes, deadline = base.layout.shapes, time.monotonic() + _ODD_SECONDS
        seen, count = [shapes], 0
        scalars = list(islice(sizes.unscalared(self._inputs, shapes), _MOST_ODD))
        others = sizes.untied(self._inputs, self._hints, shapes)
        for other in islice(chain(scalars, others), _MOST_ODD_ATTEMPTS):
            if count == _MOST_ODD or time.monotonic() > deadline:
                return
            if other in seen:
                continue
            seen.append(other)
            recipe = base.recipe._replace(plan=base.recipe.plan._replace(asked=other))
            trial = self._attempt(recipe, _SECONDS + _SLOWNESS * base.seconds)
            # A model that passes the extra axis on to its outputs was not made for it.
            if trial and trial.kinds == base.kinds:
                trial.is_odd, count = True, count + 1
                self.trials.append(trial)
                seen += scalars if other is scalars[0] else []

    def _attempt(self, recipe: Recipe, seconds: float) -> Trial | None:
        try:
            trial = self._trial(recipe, {}, seconds)
        except (NoInputError, RunError):
            return None
        return None if trial.is_dull else trial

    def _keep(self, trial: Trial) -> None:
        """Also finds out which outputs follow the inputs, until all have been seen to."""
        self.trials.append(trial)
        if not (names := self.unmoved & trial.telling):
            return
        plan = trial.recipe.plan._replace(asked=trial.layout.shapes)
        recipe = trial.recipe._replace(plan=plan, redrawn=True)
        twin = self._attempt(recipe, _SECONDS + _SLOWNESS * trial.seconds)
        if twin is None:
            return
        trial.twin = twin.feed
        for name in names & twin.expected.keys():
            ours, theirs = trial.expected[name], twin.expected[name]
            if responds(ours, theirs, self._signature.rounding):
                self.unmoved.remove(name)
            else:
                trial.variation[name] = distance(ours, theirs)

    def _trial(
        self, recipe: Recipe, given: Mapping[str, Any], seconds: float | None = None
    ) -> Trial:
        """A limit of `seconds` goes with one on memory, unless these shapes have run before."""
        signature, remote = self._signature, self._remote

        def probe(names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
            return remote.fetch(names, {**feed, **signature.pinned})

        feed = make_feed(self._inputs, self._hints, recipe, given, probe) | dict(signature.pinned)
        label, size = _describe(feed), sum(map(size_of, feed.values()))
        names = list(dict.fromkeys([*signature.outputs, *(i.name for i in signature.inner)]))
        growth = _MOST_GROWTH + 8 * size if seconds and not recipe.redrawn else None
        found = remote.run(names, feed, seconds, growth)
        taken = remote.run_seconds
        try:
            inner = {info.name: checked(info, found[info.name]) for info in signature.inner}
        except InputError as error:
            raise RunError(f"at the cut, {error}") from None
        expected = {name: found[name] for name in signature.outputs if name not in signature.drawn}
        deadline = time.monotonic() + _REPEAT_SECONDS
        for _ in range(_MOST_REPEATS if signature.has_unknown_ops else 0):
            if not expected or time.monotonic() > deadline:
                break
            again = remote.run(list(expected), feed)
            expected = {
                n: x for n, x in expected.items() if not difference(x, again[n], Tolerance())
            }
        layout = self._layout(recipe.plan)
        return Trial(
            recipe,
            layout,
            label,
            self._shelf.put(feed | inner),
            self._shelf.put(expected),
            {name for name, result in expected.items() if is_telling(result)},
            {name: kind_of(found[name]) for name in signature.outputs},
            taken,
            size + sum(map(size_of, found.values())),
            defies_declaration=sizes.defies_declaration(self._inputs, layout.shapes),
        )


def _describe(feed: Mapping[str, Any]) -> str:
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    return ", ".join(f"{n}{list(array.shape)}" for n, array in arrays.items()) or "its inputs"

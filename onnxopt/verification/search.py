"""Find inputs that the original accepts, and what it makes of them."""

import math
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

import numpy as np

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.text import listed
from onnxopt.common.units import GIB, MIB
from onnxopt.verification.compare import (
    Tolerance,
    difference,
    distance,
    is_informative,
    kind_of,
    responds,
)
from onnxopt.verification.inputs import sizes
from onnxopt.verification.inputs.caches import Decoder
from onnxopt.verification.inputs.decoding import Generation
from onnxopt.verification.inputs.generate import LEVELS, NoInputError, Recipe, make_feed
from onnxopt.verification.inputs.landmarks import group_into_cases
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import SIZINGS, Layout, PartialShapes, Sizing
from onnxopt.verification.inputs.user_feeds import checked
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.model_spec import RemoteModel
from onnxopt.verification.tensor_store import TensorStore, size_of
from onnxopt.verification.trial import Trial

_HELP = "--check-shape or --feed may help"
_MOST_CRASHES = 3
# A coin toss can come out the same a few times, so a cheap model is asked many times.
_MOST_REPEATS, _REPEAT_SECONDS = 32, 0.3
# For all refused inputs together, and again for the run at realistic sizes. A slow model gets
# this many times its load, or its slowest run, on top.
_SECONDS, _SLOWNESS = 5, 5
_MOST_GROWTH = GIB  # of memory, in a run at sizes that nobody asked for
_MOST_PROBES, _MOST_PROBE_ATTEMPTS, _PROBE_SECONDS = 6, 40, 3
_CHEAP_TENSORS, _CHEAP_WEIGHTS = 4 * MIB, 64 * MIB
_LARGE_TURN, _LAST_TURN, _PROMPT_TURN = 2, 3, 4
_DECODING_STEPS = 3


class Search:
    """A search tries sizes and contents on the original, and keeps the accepted in `trials`."""

    def __init__(self, remote: RemoteModel, signature: Signature, store: TensorStore) -> None:
        self._remote, self._signature, self._store = remote, signature, store
        self._inputs, self._hints = signature.inputs, signature.hints
        self._refusal = ""  # the latest attempt's first
        self._layouts: dict[tuple[object, ...], Layout] = {}
        self.trials: list[Trial] = []
        self.loads, self.failure = True, ""  # the latter is the original's first error
        self.notes: list[str] = []  # on the inputs and outputs that do not count
        self.insensitive = set(signature.varying)  # the outputs that no input has moved much

    def run(self, user_feeds: Sequence[Mapping[str, Any]], requested: PartialShapes) -> "Search":
        """Collect the trials. Raise InputError if the original refuses the `requested` shapes.

        Small inputs come first, since a difference is cheapest to follow up there. Shape probes
        come last: a run that fails midway puts seeded draws out of step.
        """
        try:
            self._remote.load()
        except RunError as error:
            self.loads, self.failure = False, f"onnxruntime cannot load the original: {error}"
            return self
        self._renew_patience()
        for number, feed in enumerate(user_feeds, 1):
            self._user_feed(number, feed)
        if not user_feeds:
            self._small(0)
            if self._hints.is_ordinary and self._decodes():
                return self
            self._small(1)
        if generates := bool(self.trials and not user_feeds):
            self._small(_LAST_TURN)
            self._at_landmarks(self.trials[0])
        if decoder := self._hints.decoder:
            prompt = None if user_feeds else self._prompt(decoder, sizes.PROMPTS)
            if first := prompt or next(iter(self.trials), None):
                self._steps(decoder, first)
        if requested:
            self._requested(requested)
        elif generates and not self._realistic():
            self._small(_LARGE_TURN)
        # An input of realistic size runs only one branch of a merged decoder.
        if generates and not requested and decoder and decoder.switch:
            self._prompt(decoder, sizes.LONG_PROMPTS, is_large=True)
        if generates and not (self._hints.trusts_dim_names or self._hints.is_ordinary):
            self._shape_probes(self.trials[0])
        return self

    def _decodes(self) -> bool:
        """Put a prompt and its steps in place of the trials, whose caches are only noise."""
        if (decoder := self._hints.decoder) is None:
            return False
        if prompt := self._prompt(decoder, [*sizes.LONG_PROMPTS, *sizes.PROMPTS]):
            self.trials = [prompt]
            self._steps(decoder, prompt)
        return prompt is not None

    def _renew_patience(self) -> None:
        self._patience, self._crashes = _SECONDS + _SLOWNESS * self._remote.load_seconds, 0

    def _user_feed(self, number: int, feed: Mapping[str, Any]) -> None:
        shapes = {name: x.shape for name in feed if isinstance(x := feed[name], np.ndarray)}
        if trial := self._following(shapes, 0, feed):
            trial.is_user_feed = True
            self._keep(trial)
        else:
            self.failure = self.failure or f"the original fails: {self._refusal}"
            self.notes.append(f"the original fails on given input {number}: {self._refusal}")

    def _requested(self, shapes: PartialShapes) -> None:
        if (trial := self._following(shapes, _LARGE_TURN, {})) is None:
            raise InputError(f"the original cannot run at --check-shape: {self._refusal}")
        trial.is_large = True
        self._keep(trial)

    def _at_landmarks(self, base: Trial) -> None:
        """Add inputs of the shapes of `base` that hold the numbers which the graph singles out."""
        for case in group_into_cases(self._hints.landmarks, base.layout.shapes):
            recipe = base.recipe._replace(landmarks=case)
            if trial := self._attempt(recipe, _SECONDS + _SLOWNESS * base.seconds):
                # An output that follows only special values may still hide the rest of the model.
                is_typical = all(landmark.kind == "range" for landmark in case)
                (self._keep if is_typical else self.trials.append)(trial)

    def _small(self, turn: int) -> None:
        # The last turn tries sizes of 1, where broadcasting differs; the others, new ones.
        first = SIZINGS[-1] if turn == _LAST_TURN else SIZINGS[turn]
        used = [trial.recipe.sizing._replace(tied=False) for trial in self.trials]
        sizings = sorted(
            sizes.small(self._hints), key=lambda sizing: (sizing in used, sizing != first)
        )
        trial = self._first_accepted(self._recipes(sizings, LEVELS, turn), {})
        if trial is None and self.trials and self._patience <= 0:
            trial = self._first_accepted([self.trials[0].recipe._replace(turn=turn)], {})
        if trial is not None:
            self._keep(trial)

    def _following(
        self, shapes: PartialShapes, turn: int, user_feed: Mapping[str, Any]
    ) -> Trial | None:
        """Return a trial with the user's shapes, which gets a time limit of its own."""
        self._renew_patience()
        levels = LEVELS if any(info.name not in user_feed for info in self._inputs) else LEVELS[:1]
        recipes = self._recipes(sizes.following(self._inputs, self._hints, shapes), levels, turn)
        return self._first_accepted(recipes, user_feed, generic=False)

    def _recipes(
        self, sizings: Iterable[Sizing], levels: Sequence[str], turn: int
    ) -> Iterator[Recipe]:
        """Yield a recipe for each level and each distinct set of shapes."""
        sizings, ways = list(sizings), (True,) if self._hints.trusts_dim_names else (False, True)
        for level in levels:
            seen = []
            for sizing in (sizing._replace(tied=tied) for sizing in sizings for tied in ways):
                if (shapes := self._layout(sizing).shapes) not in seen:
                    seen.append(shapes)
                    yield Recipe(sizing, level, turn)

    def _layout(self, sizing: Sizing) -> Layout:
        key = sizing.sizes, sizing.cache, sizing.tied, repr(sizing.requested)
        if key not in self._layouts:
            self._layouts[key] = sizes.lay_out(self._inputs, self._hints, sizing)
        return self._layouts[key]

    def _first_accepted(
        self, recipes: Iterable[Recipe], user_feed: Mapping[str, Any], generic: bool = True
    ) -> Trial | None:
        """Return the first trial that runs. One with only empty or NaN outputs is a last resort."""
        degenerate, self._refusal = None, ""
        for recipe in recipes:
            if self._crashes >= _MOST_CRASHES:
                break
            if degenerate and degenerate.recipe.level == recipe.level:
                continue
            start = time.monotonic()
            try:
                if not (trial := self._trial(recipe, user_feed)).is_degenerate:
                    return trial
                degenerate = degenerate or trial
            except (NoInputError, RunError) as error:
                lead = f"the original runs on none of the generated inputs ({_HELP}): "
                ran = generic and isinstance(error, RunError)
                self._refusal = self._refusal or f"{lead * ran}{error}"
                self.failure = self.failure or self._refusal * generic
                if isinstance(error, CrashError):
                    self._crashes += _MOST_CRASHES if error.hung else 1
            self._patience -= time.monotonic() - start
            if self._patience <= 0:
                break
        return degenerate

    def _realistic(self) -> bool:
        """Add a trial of realistic size, and return whether one fitted the time and the memory."""
        known = self.trials
        so_far = max(trial.layout.elements for trial in known)
        level = max((trial.recipe.level for trial in known), key=LEVELS.index)
        seconds = _SECONDS + _SLOWNESS * max(trial.seconds for trial in known)
        deadline, most, found = time.monotonic() + 2 * seconds, math.inf, None
        levels = dict.fromkeys([known[0].recipe.level, level, LEVELS[max(1, LEVELS.index(level))]])
        for sizing in sizes.realistic(self._inputs, self._hints):
            for recipe in self._recipes([sizing], list(levels), _LARGE_TURN):
                elements = self._layout(recipe.sizing).elements
                if found or not so_far < elements <= most or time.monotonic() > deadline:
                    continue
                try:
                    trial = self._trial(recipe, {}, seconds)
                    found = None if trial.is_degenerate else trial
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
        sizings = sizes.longer(self._hints, before)
        for recipe in self._recipes(sizings, [trial.recipe.level], _LARGE_TURN):
            shapes = self._layout(recipe.sizing).shapes
            growth = max(
                math.prod(shapes[name]) / (math.prod(before[name]) or 1) for name in shapes
            )
            cheap = growth * trial.size <= _CHEAP_TENSORS and growth * weights <= _CHEAP_WEIGHTS
            longer = max(chain(*shapes.values())) > max(chain(*before.values()))
            if cheap and longer and (found := self._attempt(recipe, seconds)):
                return found
        return None

    def _prompt(
        self, decoder: Decoder, sizings: Sequence[Sizing], is_large: bool = False
    ) -> Trial | None:
        """Add the first step of a decoder, whose cache is empty."""
        hints, level = self._hints, self.trials[0].recipe.level if self.trials else LEVELS[0]
        for recipe in self._recipes(sizings, [level], _PROMPT_TURN):
            generation = Generation(self._inputs, hints, decoder, self._layout(recipe.sizing))
            with suppress(NoInputError):
                feed = make_feed(self._inputs, hints, recipe, {})
                if trial := self._added(recipe, generation.prompt(feed, hints.trusts_dim_names)):
                    trial.is_large = is_large
                    return trial
        return None

    def _steps(self, decoder: Decoder, first: Trial) -> None:
        """Add the steps of a decoder that follow `first`, each on the cache of the one before."""
        generation, last = Generation(self._inputs, self._hints, decoder, first.layout), first
        for number in range(1, _DECODING_STEPS + 1):
            presents = generation.presents(last.expected)
            caches = {past: last.expected[name] for past, name in presents.items()}
            feed = generation.step(first.feed, last.feed, caches, number) if caches else None
            if feed is None or (trial := self._added(first.recipe, feed)) is None:
                return
            trial.fed_back = last.fed_back | {past: (last, n) for past, n in presents.items()}
            last = trial

    def _added(self, recipe: Recipe, feed: Mapping[str, Any]) -> Trial | None:
        """Add the trial of a whole feed, if the original accepts it."""
        shapes = {name: x.shape for name, x in feed.items() if isinstance(x, np.ndarray)}
        recipe = recipe._replace(sizing=recipe.sizing._replace(requested=shapes), landmarks=())
        defies = sizes.defies_declaration(self._inputs, self._layout(recipe.sizing).shapes)
        if self._crashes >= _MOST_CRASHES or (defies and self._hints.trusts_dim_names):
            return None
        seconds = _SECONDS + _SLOWNESS * max((trial.seconds for trial in self.trials), default=0)
        if trial := self._attempt(recipe, seconds, feed):
            self.trials.append(trial)
        return trial

    def _shape_probes(self, base: Trial) -> None:
        """Add shapes that the declaration rules out, if the original takes them all the same."""
        shapes, deadline = base.layout.shapes, time.monotonic() + _PROBE_SECONDS
        seen, count = [shapes], 0
        scalars = list(islice(sizes.scalars_as_vectors(self._inputs, shapes), _MOST_PROBES))
        others = sizes.unequal_named_dims(self._inputs, self._hints, shapes)
        for other in islice(chain(scalars, others), _MOST_PROBE_ATTEMPTS):
            if count == _MOST_PROBES or time.monotonic() > deadline:
                return
            if other in seen:
                continue
            seen.append(other)
            recipe = base.recipe._replace(sizing=base.recipe.sizing._replace(requested=other))
            trial = self._attempt(recipe, _SECONDS + _SLOWNESS * base.seconds)
            # A model that passes the extra axis on to its outputs was not made for it.
            if trial and trial.kinds == base.kinds:
                trial.is_shape_probe, count = True, count + 1
                self.trials.append(trial)
                seen += scalars if other is scalars[0] else []

    def _attempt(
        self, recipe: Recipe, seconds: float, feed: Mapping[str, Any] | None = None
    ) -> Trial | None:
        try:
            trial = self._trial(recipe, feed or {}, seconds)
        except (NoInputError, RunError):
            return None
        return None if trial.is_degenerate else trial

    def _keep(self, trial: Trial) -> None:
        """Add a trial, and find out which outputs follow its contents."""
        self.trials.append(trial)
        if not (names := self.insensitive & trial.informative):
            return
        sizing = trial.recipe.sizing._replace(requested=trial.layout.shapes)
        recipe = trial.recipe._replace(sizing=sizing, redrawn=True)
        resampled = self._attempt(recipe, _SECONDS + _SLOWNESS * trial.seconds)
        if resampled is None:
            return
        trial.resampled_feed, signature = resampled.feed, self._signature
        for name in names & resampled.expected.keys():
            ours, theirs = trial.expected[name], resampled.expected[name]
            if responds(ours, theirs, max(signature.rounding, signature.later_rounding)):
                self.insensitive.remove(name)
            else:
                trial.variation[name] = distance(ours, theirs)

    def _trial(
        self, recipe: Recipe, user_feed: Mapping[str, Any], seconds: float | None = None
    ) -> Trial:
        """Run the original on a recipe. With `seconds`, new shapes also get a limit on memory."""
        signature, remote = self._signature, self._remote

        def probe(names: Sequence[str], feed: Mapping[str, Any]) -> list[Any]:
            return remote.fetch(names, {**feed, **signature.pinned})

        feed = make_feed(self._inputs, self._hints, recipe, user_feed, probe) | dict(
            signature.pinned
        )
        label, size = _describe(feed), sum(map(size_of, feed.values()))
        names = list(dict.fromkeys([*signature.outputs, *(i.name for i in signature.inner)]))
        growth = _MOST_GROWTH + 8 * size if seconds and not recipe.redrawn else None
        found = remote.run(names, feed, seconds, growth)
        taken = remote.run_seconds
        try:
            inner = {info.name: checked(info, found[info.name]) for info in signature.inner}
        except InputError as error:
            raise RunError(f"at the cut, {error}") from None
        expected = {
            name: found[name] for name in signature.outputs if name not in signature.random_outputs
        }
        deadline = time.monotonic() + _REPEAT_SECONDS
        for _ in range(_MOST_REPEATS if signature.has_unknown_ops else 0):
            if not expected or time.monotonic() > deadline:
                break
            again = remote.run(list(expected), feed)
            expected = {
                n: x for n, x in expected.items() if not difference(x, again[n], Tolerance())
            }
        layout = self._layout(recipe.sizing)
        return Trial(
            recipe,
            layout,
            label,
            self._store.put(feed | inner),
            self._store.put(expected),
            {name for name, result in expected.items() if is_informative(result)},
            {name: kind_of(found[name]) for name in signature.outputs},
            taken,
            size + sum(map(size_of, found.values())),
            defies_declaration=sizes.defies_declaration(self._inputs, layout.shapes),
        )


def _describe(feed: Mapping[str, Any]) -> str:
    arrays = {name: value for name, value in feed.items() if isinstance(value, np.ndarray)}
    return listed([f"{n}{list(array.shape)}" for n, array in arrays.items()], 6) or "its inputs"

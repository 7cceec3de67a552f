"""Run the original model of a check, on its trials and in other ways that show its noise."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from onnxopt.common.errors import InputError, OnnxoptError, RunError
from onnxopt.common.options import ONNXRUNTIME, OPENVINO, library_paths
from onnxopt.common.units import GIB
from onnxopt.storage.reader import ModelSource
from onnxopt.verification import edits, timing
from onnxopt.verification.batches import count_samples
from onnxopt.verification.compare import (
    QUANTIZED,
    Tolerance,
    perturbed_by_step,
    perturbed_by_tolerance,
)
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.user_feeds import read_feeds, read_shapes
from onnxopt.verification.isolation import Worker
from onnxopt.verification.model_spec import (
    ModelSpec,
    RemoteModel,
    binary,
    fetch_alone,
    is_large,
    unload,
)
from onnxopt.verification.padding import Padding
from onnxopt.verification.search import Search
from onnxopt.verification.tensor_store import StoredTensors, TensorStore
from onnxopt.verification.trial import Trial
from onnxopt.verification.verdict import Settings

# The outputs of one model on each trial that it runs on.
Results = dict[Trial, StoredTensors]

_SECONDS, _SECONDS_PER_GIB = 120, 120


class Candidate(NamedTuple):
    """A candidate is a model that should compute what the original does."""

    source: ModelSource
    same_draws: bool = True  # whether it has the original's random ops
    has_our_ops: bool = False  # so that it must agree on their kernels, not just on their functions
    padding: Padding | None = None
    literal: bool = False  # whether onnxruntime runs it without its own rewrites


@dataclass(eq=False)
class Reference:
    """The original is run once, however many results are compared with it."""

    worker: Worker
    source: ModelSource
    size: int
    signature: Signature
    settings: Settings
    portable: bool = True  # whether it runs without our op library
    retargeted: bool = False  # whether the signature has other sizes or outputs than the source
    cut: bool = False  # whether only the part from the signature's inputs on is run
    openvino: bool = False  # whether OpenVINO runs it in place of onnxruntime

    def __post_init__(self) -> None:
        settings, signature = self.settings, self.signature
        self._store = TensorStore()
        self._user_feeds = list(map(TensorStore().put, read_feeds(settings.feed, signature)))
        self.requested = read_shapes(settings.check_shape, signature)
        # A large model takes no edits, so its roundings cannot be taken out.
        self._floor = QUANTIZED if signature.narrows_in_runner and is_large(self.size) else 0.0
        rounding = max(signature.rounding, self._floor)
        self.tolerance = Tolerance(rounding, settings.rtol, settings.atol)
        self.timeout = settings.timeout or _SECONDS + _SECONDS_PER_GIB * self.size // GIB

    def tolerance_of(self, output: str) -> Tolerance:
        return replace(self.tolerance, min_rtol=max(self.signature.roundings[output], self._floor))

    def spec_of(self, model: ModelSource) -> ModelSpec:
        """Return how to run a model under the same conditions as the original."""
        libraries = library_paths(self.settings.op_library)
        spec = ModelSpec(binary(model), is_large(self.size), not self.portable, libraries)
        is_swayed = self.signature.measures_ranges and self.signature.hints.unpadded is not None
        is_swayed |= self.signature.narrows_factors
        spec = replace(spec, narrowed=self.signature.narrowed, openvino=self.openvino)
        return replace(spec, unrounded=is_swayed and not spec.large)

    @cached_property
    def in_openvino(self) -> "Reference":
        """Return a reference to fall back on where onnxruntime cannot run the original."""
        return replace(self, openvino=True)

    @cached_property
    def spec(self) -> ModelSpec:
        signature = self.signature
        spec = replace(self.spec_of(self.source), slices=signature.slices, batch=signature.batch)
        if self.retargeted:
            spec = replace(spec, outputs=[*signature.outputs, *(i.name for i in signature.inner)])
        if self.cut:
            spec = replace(
                spec, cut=([*signature.inputs, *signature.optional], [*signature.pinned])
            )
        return spec

    @cached_property
    def search(self) -> Search:
        """Search for inputs. Raise InputError if the original refuses --check-shape."""
        return self._seeded(self._new_search().run(self._user_feeds, self.requested))

    @cached_property
    def ordinary_trials(self) -> list[Trial]:
        """Return the trials on which accuracy is measured.

        Those of the search are made to find faults, with special tokens out of place and caches of
        noise. A network is so unstable on those that any rounding would seem to ruin it.
        """
        hints = self.signature.hints
        if self._user_feeds or not (self.trials and (hints.roles.lookups or hints.decoder)):
            return self.trials
        signature = replace(self.signature, hints=replace(hints, is_ordinary=True))
        search = self._new_search(signature).run([], self.requested)
        return self._seeded(search).trials or self.trials

    def _seeded(self, search: Search) -> Search:
        if self.signature.random_outputs and not self.spec.large:
            names = sorted(self.signature.random_outputs)
            for trial, results in self._results(search.trials, self._repeatable, names).items():
                if not trial.is_shape_probe:
                    trial.seeded = results
        return search

    @property
    def trials(self) -> list[Trial]:
        return self.search.trials

    def allow_rounding(self) -> None:
        """Judge later results as rounded ones.

        A network may make nonsense of shapes that defy the declared ones, and any rounding changes
        that nonsense. So on the shape probes, they need only run.
        """
        self._floor = max(self._floor, self.signature.later_rounding)
        self.tolerance = replace(self.tolerance, min_rtol=max(self.tolerance.min_rtol, self._floor))
        vars(self).pop("perturbed_by_tolerance", None)
        if self.settings.runtime == OPENVINO and not self.openvino:
            with suppress(RunError):
                if not self.trials:
                    self.in_openvino.allow_rounding()
        with suppress(RunError):
            for trial in (trial for trial in self.trials if trial.is_shape_probe):
                trial.expected = StoredTensors({})

    @property
    def main_trial(self) -> Trial | None:
        """Return the trial that is most like real use: at --check-shape, or else the largest."""
        with suppress(RunError):
            trials = (t for t in self.trials if not (t.is_shape_probe or t.is_discarded))
            starts = (trial for trial in trials if not trial.fed_back)
            return max(starts, key=lambda t: (t.is_large, t.size), default=None)
        return None

    def fetch(self, model: ModelSource, trial: Trial, names: list[str]) -> dict[str, Any]:
        """Return a model's tensors on a trial, or only those that are fed if it fails.

        Random nodes have a seed, so that the original and the result draw the same numbers.
        """
        found = {name: trial.feed[name] for name in names if name in trial.feed}
        if inner := [name for name in names if name not in found]:
            with suppress(RunError, InputError):
                spec = replace(self.spec_of(model), seeded=self._repeatable.seeded)
                tensors = self.worker.call(self.timeout, fetch_alone, spec, inner, dict(trial.feed))
                found.update(zip(inner, tensors, strict=True))
        return found

    def time(self, result: ModelSource, trial: Trial, our_ops: bool) -> dict[str, Any]:
        """Return the latency and the memory of the original as it came, and of a result.

        Raises RunError if they cannot be measured.
        """
        if self.spec.large:
            raise RunError("the model is so large that the check runs it in pieces")
        if self.signature.inner or self.cut:
            raise RunError("--inputs gives the result other inputs than the original's")
        if (batch := self.signature.batch) and count_samples(batch, trial.feed) != batch.old:
            raise RunError(f"the original takes only a batch of {batch.old}")
        if trial.seconds > timing.SLOWEST_SECONDS:
            raise RunError(timing.TOO_SLOW)

        # Whoever has chosen the input wants to know, and waits for more runs.
        seconds = 2 if trial.is_user_feed or self.requested else 0.3

        def turn(model: ModelSource, runs: int | None) -> list[timing.Sample]:
            spec = replace(self.spec_of(model), our_ops=our_ops or not self.portable, timed=True)
            spec = replace(spec, unrounded=False, openvino=self.settings.runtime == OPENVINO)
            arguments = spec, dict(trial.feed), runs, seconds
            return self.worker.call(4 * self.timeout, timing.take_turn, *arguments)

        found = timing.measure(partial(turn, self.source), partial(turn, result))
        found["latency"]["runtime"] = OPENVINO if self.settings.runtime == OPENVINO else ONNXRUNTIME
        return found

    def _new_search(self, signature: Signature | None = None) -> Search:
        remote = RemoteModel(self.worker, self.spec, self.timeout)
        return Search(remote, signature or self.signature, self._store)

    def refusal(self) -> str | None:
        """Return the original's error message for the first input that it failed on."""
        with suppress(RunError):
            if self.search.loads:
                return self.search.failure.partition(": ")[2] or None
        return None

    def feeds(self) -> Iterator[Mapping[str, Any]]:
        """Yield the inputs that the original accepts: the user's, and then generated ones."""
        with suppress(RunError):
            trials = self.trials + (
                self._new_search().run([], {}).trials if self._user_feeds else []
            )
            yield from (trial.feed for trial in trials if not trial.is_shape_probe)

    def run(self, model: ModelSource, output: str, feeds: Iterable[Mapping[str, Any]]) -> list[Any]:
        """Return one output of another model for each feed, without onnxruntime's rewrites."""
        try:
            literal = replace(self.spec_of(model), literal=True, outputs=[output])
            remote = RemoteModel(self.worker, literal, 2 * self.timeout).load()
            return [remote.run([output], feed)[output] for feed in feeds]
        finally:
            self.unload()

    def unload(self) -> None:
        """Free the model that the worker holds. A worker that has crashed holds none."""
        with suppress(OnnxoptError):
            self.worker.call(self.timeout, unload)

    @property
    def _repeatable(self) -> ModelSpec:
        return replace(
            self.spec, seeded=bool(self.signature.random_outputs) and not self.spec.large
        )

    def _results(
        self,
        trials: Sequence[Trial],
        spec: ModelSpec,
        names: Sequence[str],
        change: Callable[[Any], Any] = lambda x: x,
    ) -> Results:
        found: Results = {}
        if not trials:
            return found
        with suppress(RunError):
            remote = RemoteModel(self.worker, spec, self.timeout).load()
            for trial in trials:
                with suppress(RunError):
                    feed = {
                        name: change(content) for name, content in trial.feed_after(found).items()
                    }
                    found[trial] = self._store.put(remote.run(names, feed))
        return found

    def _variant(self, **options: Any) -> Results:
        """Return the results under other session options, which the runner does not have."""
        trials = [] if self.spec.large else self.trials
        return self._results(trials, replace(self._repeatable, **options), self.signature.outputs)

    def _perturbed(self, change: Callable[[Any], Any], lookups: bool = False) -> Results:
        spec = replace(self._repeatable, perturbed=lookups)
        return self._results(self.trials, spec, self.signature.outputs, change)

    @cached_property
    def unoptimized(self) -> Results:
        """Return the results without onnxruntime's own rewrites, some of which are wrong."""
        return self._variant(literal=True)

    @cached_property
    def scrambled(self) -> Results:
        """Return the results with other contents in the memory that kernels leave unwritten."""
        return self._variant(scrambled=True)

    @cached_property
    def perturbed_by_step(self) -> Results:
        """Return the results on floats moved by one step, which show how rounding is amplified."""
        change = partial(perturbed_by_step, random=np.random.default_rng(0))
        return self._perturbed(change, lookups=True)

    @cached_property
    def perturbed_by_tolerance(self) -> list[Results]:
        """Return the results on inputs moved both ways, so that a near tie flips in one of them."""
        step = self.tolerance.min_rtol / 16  # about what narrow dtypes inside do to a number
        return [
            self._perturbed(partial(perturbed_by_tolerance, sign=sign, min_step=step))
            for sign in (1, -1)
        ]

    @cached_property
    def unrun_branches(self) -> list[str] | None:
        """Return the If branches that no trial reaches, or None if they cannot be traced."""
        if not self.signature.has_branches:
            return []
        if self.spec.large:
            return None
        try:
            traced = replace(self._repeatable, traced=True)
            remote = RemoteModel(self.worker, traced, self.timeout).load()
        except RunError:
            return None
        counts = np.zeros(len(remote.branches))
        for trial in self.trials:
            try:
                counts += remote.run([edits.BRANCHES], trial.feed)[edits.BRANCHES]
            except RunError:
                if not trial.defies_declaration:
                    return None
        return [name for name, count in zip(remote.branches, counts, strict=True) if not count]

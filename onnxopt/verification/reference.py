"""The original's trials, and what it gives on them when it is run in other ways."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.verification import edits
from onnxopt.verification.compare import difference, nudged, shaken
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import Asked
from onnxopt.verification.isolation import Worker
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.remote import Remote
from onnxopt.verification.search import Search, Trial
from onnxopt.verification.tensor_store import Shelf, Shelved

# The results of each trial on which a variant of the original runs.
Variant = dict[Trial, Shelved]


class Reference:
    """`trials` is empty if the original cannot be run, and `obstacle` then says why."""

    def __init__(
        self,
        worker: Worker,
        original: ModelSpec,
        signature: Signature,
        given: Sequence[Mapping[str, Any]],
        asked: Asked,
        timeout: float,
    ) -> None:
        """Raises InputError if the original refuses the `asked` shapes."""
        self._worker, self._original, self._signature = worker, original, signature
        self._timeout, self._shelf = timeout, Shelf()
        self.trials: list[Trial] = []
        self.notes: list[str] = []  # on the inputs and outputs that do not count
        self.unmoved: list[str] = []  # the outputs that hardly follow the inputs
        try:
            search = Search(Remote(worker, original, timeout), signature, self._shelf)
        except RunError as error:
            self.obstacle, self.loads = f"onnxruntime cannot load the original: {error}", False
            return
        if given:
            search.given(given)
        if not given:
            search.generated(asked)
        elif asked:
            search.asked(asked)
        self.obstacle, self.loads = search.obstacle, True
        self.trials, self.notes = search.trials, search.refused
        measured = {name for trial in self.trials for name in trial.variation}
        self.unmoved = sorted(search.unmoved & measured)
        if signature.drawn and not original.large:
            self._original = replace(original, seeded=True)
            for trial, results in self._all(self._original, sorted(signature.drawn)).items():
                trial.seeded = trial.seeded if trial.is_odd else results

    def _all(
        self, model: ModelSpec, names: Sequence[str], change: Callable[[Any], Any] = lambda x: x
    ) -> Variant:
        """`change` is applied to each input. The runner takes no other variant."""
        found: Variant = {}
        if not self.trials or (model.large and model != self._original):
            return found
        with suppress(RunError):
            remote = Remote(self._worker, model, self._timeout)
            for trial in self.trials:
                with suppress(RunError):
                    feed = {name: change(content) for name, content in trial.feed.items()}
                    found[trial] = self._shelf.put(remote.run(names, feed))
        return found

    @cached_property
    def as_written(self) -> Variant:
        """Without onnxruntime's own rewrites, some of which are wrong."""
        return self._all(replace(self._original, literal=True), self._signature.outputs)

    @cached_property
    def _scrambled(self) -> Variant:
        return self._all(replace(self._original, scrambled=True), self._signature.outputs)

    def drops_as_undefined(self, trial: Trial, name: str) -> bool:
        """Whether an output holds unwritten memory on that trial, where it then counts no more.

        onnxruntime lets a Concat of empty tensors pass whose other dims do not fit, for one.
        """
        other = self._scrambled.get(trial)
        if other is None or not difference(trial.holder(name)[name], other[name]):
            return False
        del trial.holder(name)[name]
        return True

    @cached_property
    def on_nudged_inputs(self) -> Variant:
        """With each float moved by one step, to show how the model amplifies rounding."""
        nudge = partial(nudged, random=np.random.default_rng(0))
        return self._all(self._original, self._signature.outputs, nudge)

    @cached_property
    def on_shaken_inputs(self) -> list[Variant]:
        """Both ways, so that a near tie in a rounding or a ranking falls the other way in one."""
        step = self._signature.rounding / 16  # about what narrow dtypes inside do to a number
        ways = (partial(shaken, sign=sign, least=step) for sign in (1, -1))
        return [self._all(self._original, self._signature.outputs, way) for way in ways]

    @cached_property
    def unrun_branches(self) -> list[str] | None:
        """None if they could not be traced."""
        if not self._signature.has_branches:
            return []
        if self._original.large:
            return None
        try:
            remote = Remote(self._worker, replace(self._original, traced=True), self._timeout)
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

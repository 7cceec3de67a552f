"""Judge a result against the original's trials, in plain onnxruntime and in another process."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from onnxopt.common.errors import OnnxoptError, RunError
from onnxopt.common.options import library_paths
from onnxopt.common.text import listed
from onnxopt.common.units import GIB
from onnxopt.runtime.library import find_library
from onnxopt.storage.reader import ModelSource
from onnxopt.verification import model_spec
from onnxopt.verification.compare import (
    Errors,
    Tolerance,
    difference,
    errors,
    is_telling,
    kind_of,
)
from onnxopt.verification.evidence import find_doubt, first_mismatch
from onnxopt.verification.excuses import drops_as_chaotic, is_excused, only_seems_accepted
from onnxopt.verification.first_mismatch import first_difference
from onnxopt.verification.inputs.generate import Feed
from onnxopt.verification.inputs.signature import Signature
from onnxopt.verification.inputs.sizes import Asked, Shapes
from onnxopt.verification.inputs.user_feeds import read_feeds, read_shapes
from onnxopt.verification.isolation import CrashError, Worker
from onnxopt.verification.model_spec import ModelSpec, binary, is_large
from onnxopt.verification.reference import Reference
from onnxopt.verification.remote import Remote
from onnxopt.verification.search import Trial
from onnxopt.verification.tensor_store import Shelf, Shelved
from onnxopt.verification.verdict import Settings, Verdict

_SECONDS, _SECONDS_PER_GIB = 120, 120
_UNTIED = "these shapes defy the declared ones, which --trust-dim-names rules out"


class Checker:
    """The original is run once, however many results are judged."""

    def __init__(
        self,
        worker: Worker,
        original: ModelSource,
        size: int,
        signature: Signature,
        settings: Settings,
        *,
        portable: bool = True,
        retargeted: bool = False,
        cut: bool = False,
    ) -> None:
        """Unless `portable`, it needs our op library. `retargeted` is for a new interface.

        With `cut`, only the part of the original from the signature's inputs on is run.
        """
        self._worker, self._source, self._signature = worker, original, signature
        self._given = list(map(Shelf().put, read_feeds(settings.feed, signature)))
        self._asked = read_shapes(settings.check_shape, signature)
        self._tolerance = Tolerance(signature.rounding, settings.rtol, settings.atol)
        self._timeout = settings.timeout or _SECONDS + _SECONDS_PER_GIB * size // GIB
        self._like = ModelSpec(
            b"", is_large(size), not portable, library_paths(settings.op_library)
        )
        self._outputs = (
            [*signature.outputs, *(i.name for i in signature.inner)] if retargeted else None
        )
        self._cut = ([*signature.inputs, *signature.optional], [*signature.pinned]) if cut else None
        # Of the result that was judged last:
        self._errors: dict[str, list[Errors]] = {}
        self._found: dict[Trial, Shelved] = {}
        self._differing: tuple[Trial, str, bool] | None = None  # and whether it was seeded

    @cached_property
    def _original(self) -> ModelSpec:
        return replace(
            self._like, source=binary(self._source), outputs=self._outputs, cut=self._cut
        )

    @cached_property
    def _reference(self) -> Reference:
        return self._reference_on(self._given, self._asked)

    def _reference_on(self, given: list[Shelved], asked: Asked) -> Reference:
        return Reference(self._worker, self._original, self._signature, given, asked, self._timeout)

    def refusal(self) -> str | None:
        """What the original said to the first input that it failed on."""
        with suppress(RunError):
            if self._reference.loads:
                return self._reference.obstacle.partition(": ")[2] or None
        return None

    @property
    def shapes(self) -> list[Shapes]:
        """Of the inputs that the original has taken."""
        return [trial.layout.shapes for trial in self._reference.trials]

    def samples(self) -> Iterator[Mapping[str, Any]]:
        """The inputs that the original accepts: generated ones too, if the user gave some."""
        with suppress(RunError):
            trials = self._reference.trials
            if self._given:
                trials = trials + self._reference_on([], {}).trials
            yield from (trial.feed for trial in trials if not trial.is_odd)

    def run(self, model: ModelSource, output: str, feeds: Iterable[Feed]) -> list[Any]:
        """One output of another model for each feed, run node by node. Raises RunError."""
        try:
            literal = replace(self._like, source=binary(model), literal=True, outputs=[output])
            remote = Remote(self._worker, literal, 2 * self._timeout)
            return [remote.run([output], feed)[output] for feed in feeds]
        finally:
            self._worker.call(self._timeout, model_spec.load, None)

    def judge(
        self,
        result: ModelSource,
        same_draws: bool = True,
        has_our_ops: bool = False,
        traced: bool = True,
    ) -> Verdict:
        """With `same_draws`, the result has the same random ops.

        A result that `has_our_ops` must agree on their kernels, and not just on their functions.
        If `traced`, the verdict names the original's branches that never ran.
        """
        self._differing, self._errors, self._found = None, {}, {}
        try:
            reference, model = self._reference, replace(self._like, source=binary(result))
        except RunError as error:
            return Verdict("not_checked", f"onnxruntime cannot load a model: {error}")
        if not reference.loads:
            return Verdict("not_checked", reference.obstacle)
        seeded = same_draws and any(trial.seeded for trial in reference.trials)
        ways = [model, *[replace(model, seeded=True)] * seeded]
        if has_our_ops and not (model.our_ops or model.large) and find_library():
            ways.append(replace(model, our_ops=True))
        try:
            if fault := next(filter(None, map(self._fault, ways)), None):
                return Verdict("differ", fault)
            look = partial(self._worker.call, 4 * self._timeout, first_mismatch, self._original)
            doubt = find_doubt(
                reference, self._found, self._tolerance, partial(look, model, self._tolerance)
            )
        except CrashError as error:
            return Verdict(
                "not_checked", f"the check was killed, perhaps for lack of memory: {error}"
            )
        finally:
            with suppress(OnnxoptError):
                self._worker.call(self._timeout, model_spec.load, None)
        if doubt is None:
            return self._agreement(seeded, traced)
        if doubt.verdict == "differ":
            self._differing = doubt.trial, doubt.output, False
        return Verdict(doubt.verdict, doubt.detail)

    def excuses_untied(self, is_only_rounding: Callable[[], bool]) -> bool:
        """Whether the last difference was on shapes that defy the declared ones, and is excused.

        The numbers on such shapes then count no more, though a result must still run on them.
        """
        if not (self._differing and self._differing[0].defies_declaration and is_only_rounding()):
            return False
        for trial in (trial for trial in self._reference.trials if trial.defies_declaration):
            trial.expected = Shelved({})
        return True

    def _fault(self, model: ModelSpec) -> str | None:
        reference, faults = self._reference, {}
        try:
            trials = [trial for trial in reference.trials if not (model.seeded and trial.is_odd)]
            found = self._results(model, trials)
        except RunError as error:
            if isinstance(error, CrashError) and error.killed:
                raise
            return f"onnxruntime loads the original but not the result: {error}"
        for trial, actual in found.items():
            if trial.is_void or not (fault := self._fault_on(trial, actual, model.seeded)):
                continue
            if only_seems_accepted(reference, trial, self._tolerance):
                trial.is_void, trial.expected, trial.seeded = True, Shelved({}), Shelved({})
            elif not trial.is_odd or model.large:
                return f"{fault}; {_UNTIED}" if trial.defies_declaration else fault
            else:
                faults[trial] = fault
        # Which buffers onnxruntime shares for the names of their dims is an accident in any model.
        again = self._results(replace(model, undeclared=True), list(faults)) if faults else {}
        for trial, actual in again.items():
            if fault := self._fault_on(trial, actual, model.seeded):
                return f"{fault}; {_UNTIED}"
        self._differing = None
        if not self._found:
            self._found = {t: x for t, x in found.items() if isinstance(x, Shelved)}
        return None

    def _results(self, model: ModelSpec, trials: list[Trial]) -> dict[Trial, Shelved | str]:
        """For each trial, the model's outputs or why it fails. It ends at a plain failure."""
        # With leeway, since the original may have only just made it.
        remote, shelf = Remote(self._worker, model, 2 * self._timeout + 1), Shelf()
        found: dict[Trial, Shelved | str] = {}
        for trial in trials:
            try:
                # A result that takes this much longer than the original is not going to end.
                limit = 30 + 50 * trial.seconds
                found[trial] = shelf.put(remote.run(self._signature.outputs, trial.feed, limit))
            except RunError as error:
                if isinstance(error, CrashError) and error.killed:
                    raise
                found[trial] = f"the result fails on {trial.label}: {error}"
                if not trial.defies_declaration:
                    break
        return found

    def _fault_on(self, trial: Trial, found: Shelved | str, seeded: bool) -> str | None:
        reference, tolerance, self._differing = self._reference, self._tolerance, None
        if isinstance(found, str):
            return found
        for name, kind in trial.kinds.items():
            if name not in trial.expected and (other := kind_of(found[name])) != kind:
                return f"output {name!r} is {other} instead of {kind}"
        results, gaps = trial.seeded if seeded else trial.expected, {}
        for name in list(results):
            expected, actual = results[name], found[name]
            how, gaps[name] = difference(expected, actual, tolerance), errors(expected, actual)
            del expected
            if not how or is_excused(reference, trial, name, actual, tolerance):
                continue
            if not (
                reference.drops_as_undefined(trial, name)
                or drops_as_chaotic(reference, trial, name, actual, tolerance)
            ):
                self._differing = trial, name, seeded
                return f"on {trial.label}, output {name!r} {how}"
            del gaps[name]
        for name, gap in gaps.items():
            self._errors.setdefault(name, []).append(gap)
        return None

    def _agreement(self, seeded: bool, traced: bool) -> Verdict:
        reference = self._reference
        trials, outputs = reference.trials, self._signature.outputs
        compared = {name for t in trials for name in (*t.expected, *(t.seeded if seeded else ()))}
        if not trials:
            return Verdict("not_checked", f"the result loads, but {reference.obstacle}")
        if not compared:
            return Verdict("not_checked", "the result runs, but all outputs are random")
        telling = {name for trial in trials for name in trial.telling if name in trial.expected}
        telling |= {name for t in trials for name in t.seeded if is_telling(t.seeded[name])}
        dull = [name for name in outputs if name in compared - telling]
        if len(dull) == len(compared):
            return Verdict("not_checked", "the outputs are empty or NaN on every input")
        counted = [trial for trial in trials if trial.expected or (seeded and trial.seeded)]
        kinds = Counter("given" if t.is_given else "generated" for t in counted if not t.is_odd)
        counts = (f"{count} {kind} input{'s' * (count > 1)}" for kind, count in kinds.items())
        parts = [f"on {' and '.join(counts)}"]
        if self._asked:
            parts[0] += "".join(f", with {trial.label}" for trial in counted if trial.is_large)
        if self._like.large:
            parts[0] += ", in the runner because of its size"
        if not self._tolerance.is_chosen and self._tolerance.least > 1e-3:
            parts[0] += f", to {self._tolerance.least:.0%} for its narrow dtypes"
        worst = [Errors(*map(max, Errors(), *found)) for found in self._errors.values()]
        error = max((each.largest for each in worst), default=0.0)
        share = max((each.share for each in worst), default=0.0)
        if self._tolerance.least > 1e-3:
            parts.append(f"the largest error is {error:.2g}, and {share:.2%} of an output's scale")
        parts += reference.notes
        if dull:
            parts.append(f"empty or NaN on every input: {', '.join(dull)}")
        if random := [name for name in outputs if name not in compared]:
            parts.append(f"not compared because they are random: {', '.join(random)}")
        if (unrun := reference.unrun_branches if traced else []) is None:
            parts.append("which If branches ran is not known")
        elif unrun:
            parts.append(f"never ran: {listed(unrun, 2)}")
        return Verdict(
            "agree", "; ".join(parts), unrun_branches=unrun or [], error=error, relative_error=share
        )

    def located(self, verdict: Verdict, result: ModelSource) -> Verdict:
        """The verdict that `judge` has just given, with the place where the models part."""
        if self._differing is None:
            return verdict
        trial, output, seeded = self._differing
        place = None
        with suppress(OnnxoptError):
            sources = self._original.source, binary(result)
            models = [replace(self._like, source=source, seeded=seeded) for source in sources]
            place = self._worker.call(
                4 * self._timeout,
                first_difference,
                *models,
                [output],
                dict(trial.feed),
                self._tolerance,
            )
        if place is None:
            return replace(verdict, tensor=output)
        detail = f"{verdict.detail}; the first tensor to differ is {place[0]!r}, from {place[1]}"
        return replace(verdict, detail=detail, tensor=place[0], node=place[1])

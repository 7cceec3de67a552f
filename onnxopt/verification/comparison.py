"""Run a result on the original's trials, and give the verdict."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from onnxopt.common import text
from onnxopt.common.errors import OnnxoptError, RunError
from onnxopt.common.text import listed
from onnxopt.runtime.library import find_library
from onnxopt.verification import noise
from onnxopt.verification.batches import count_samples
from onnxopt.verification.compare import Errors, difference, errors, is_informative, kind_of
from onnxopt.verification.first_mismatch import first_mismatch
from onnxopt.verification.inputs.caches import Decoder
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.model_spec import ModelSpec, RemoteModel
from onnxopt.verification.openvino import BY_ELEMENT
from onnxopt.verification.reference import Candidate, Reference, Results
from onnxopt.verification.runtimes import for_runtime
from onnxopt.verification.sensitivity import check_insensitive_outputs
from onnxopt.verification.tensor_store import StoredTensors, TensorStore
from onnxopt.verification.trial import Trial
from onnxopt.verification.verdict import Verdict

_DEFIED = "these shapes defy the declared ones, which --trust-dim-names rules out"


class _Difference(NamedTuple):
    trial: Trial
    output: str
    seeded: bool
    gaps: Sequence[Errors] = ()  # of each output, on this trial


def run_trials(
    reference: Reference, model: ModelSpec, trials: list[Trial]
) -> Iterator[tuple[Trial, dict[str, Any] | str]]:
    """Yield the outputs, or the error, for each trial up to a failure on declared shapes."""
    # With leeway, since the original may have only just made it.
    remote = RemoteModel(reference.worker, model, 2 * reference.timeout + 1).load()
    store, caches = TensorStore(), Results()
    fed_back = {source for trial in trials for source in trial.fed_back.values()}
    for trial in trials:
        try:
            # A result that takes this much longer than the original is not going to end.
            limit = 30 + 50 * trial.seconds
            outputs = remote.run(reference.signature.outputs, trial.feed_after(caches), limit)
        except RunError as error:
            if isinstance(error, CrashError) and error.killed:
                raise
            yield trial, f"the result fails on {trial.label}: {error}"
            if not trial.defies_declaration:
                return
        else:
            caches[trial] = store.put({n: outputs[n] for n in outputs if (trial, n) in fed_back})
            yield trial, outputs
            outputs.clear()  # or two trials' outputs would be in memory at once


class Comparison:
    """A comparison runs one result against the original, and leaves the outcome in `verdict`."""

    def __init__(self, reference: Reference, result: Candidate, traced: bool = True) -> None:
        """Run the comparison. If `traced`, the verdict names the branches that never ran."""
        self._reference, self._result, self._padding = reference, result.source, result.padding
        self._errors: dict[str, list[Errors]] = {}
        self._found: Results = {}
        self._difference: _Difference | None = None
        self.verdict = for_runtime(reference, result, partial(self._compare, traced), BY_ELEMENT)

    @property
    def close_outputs(self) -> Results:
        """The result's outputs on the trials, if as written it agrees there to a float's digits."""
        reference = self._reference
        if not self.verdict or reference.tolerance.is_wide or reference.tolerance.is_user_set:
            return {}
        if reference.signature.random_outputs or not self._found or reference.spec.unrounded:
            return {}
        return {t: x for t, x in self._found.items() if not (t.is_discarded or t.is_shape_probe)}

    def located(self) -> Verdict:
        """Return the verdict, with the first tensor at which the models differ."""
        reference, verdict, place = self._reference, self.verdict, None
        if self._difference is None:
            return verdict
        trial, output, seeded, gaps = self._difference
        if any(gap.largest for gap in gaps):  # else they differ in a shape, an integer or a NaN
            error, share = max(gap.largest for gap in gaps), max(gap.share for gap in gaps)
            verdict = replace(verdict, error=error, relative_error=share)
        # Inner tensors differ at the padding, or in their batch, and rightly so.
        if self._padding is not None or reference.signature.batch is not None:
            return replace(verdict, tensor=output)
        with suppress(OnnxoptError):
            result = replace(reference.spec_of(self._result), seeded=seeded)
            original = replace(result, source=reference.spec.source)
            arguments = original, result, output, dict(trial.feed), reference.tolerance_of(output)
            place = reference.worker.call(4 * reference.timeout, first_mismatch, *arguments)
        if place is None:
            return replace(verdict, tensor=output)
        detail = f"{verdict.detail}; the first tensor to differ is {place[0]!r}, from {place[1]}"
        return replace(verdict, detail=detail, tensor=place[0], node=place[1])

    def _compare(self, traced: bool, result: Candidate) -> Verdict:
        reference, self._errors, self._found = self._reference, {}, {}
        try:
            search, model = reference.search, reference.spec_of(self._result)
        except RunError as error:
            return Verdict("not_checked", f"onnxruntime cannot load a model: {error}")
        if not search.loads:
            return Verdict("not_checked", search.failure)
        model = replace(model, literal=result.literal)
        seeded = result.same_draws and any(trial.seeded for trial in search.trials)
        ways = [model, *[replace(model, seeded=True)] * seeded]
        if result.has_our_ops and not (model.our_ops or model.large) and find_library():
            ways.append(replace(model, our_ops=True))
        try:
            if fault := next(filter(None, map(self._fault, ways)), None):
                return Verdict("differ", fault)
            if model.unrounded:  # the file as it is written must at least run
                written = self._run(replace(model, unrounded=False), reference.trials).values()
                if fault := next((x for x in written if isinstance(x, str)), None):
                    return Verdict("differ", fault)
            finding = check_insensitive_outputs(reference, model, self._found)
        except CrashError as error:
            return Verdict(
                "not_checked", f"the check was killed, perhaps for lack of memory: {error}"
            )
        finally:
            reference.unload()
        if finding is None:
            return self._agreement(seeded, traced)
        if finding.verdict == "differ":
            self._difference = _Difference(finding.trial, finding.output, False)
        return Verdict(finding.verdict, finding.detail)

    def _fault(self, model: ModelSpec) -> str | None:
        """Return how the result differs when it is run as `model` says, or None if it agrees."""
        reference, suspects = self._reference, []
        trials = [t for t in reference.trials if not (model.seeded and t.is_shape_probe)]
        try:
            found = self._run(model, trials)
        except RunError as error:
            if isinstance(error, CrashError) and error.killed:
                raise
            return f"onnxruntime loads the original but not the result: {error}"
        for trial, actual in found.items():
            # A cache that was not compared may hold anything, and so may the steps that read it.
            if any(name not in earlier.expected for earlier, name in trial.fed_back.values()):
                trial.discard()
            if trial.is_discarded or not (fault := self._fault_on(trial, actual, model.seeded)):
                continue
            if noise.is_accepted_by_accident(reference, trial):
                trial.discard()
            elif not trial.is_shape_probe or model.large:
                return f"{fault}; {_DEFIED}" if trial.defies_declaration else fault
            else:
                suspects.append(trial)
        # Which buffers onnxruntime shares for the names of their dims is an accident in any model.
        again = self._run(replace(model, undeclared=True), suspects) if suspects else {}
        for trial, actual in again.items():
            if fault := self._fault_on(trial, actual, model.seeded):
                return f"{fault}; {_DEFIED}"
        self._difference = None
        if not self._found:
            self._found = {t: x for t, x in found.items() if isinstance(x, StoredTensors)}
        return None

    def _run(self, model: ModelSpec, trials: list[Trial]) -> dict[Trial, StoredTensors | str]:
        store, found = TensorStore(), dict[Trial, StoredTensors | str]()
        for trial, outputs in run_trials(self._reference, model, trials):
            if self._padding is not None and not isinstance(outputs, str):
                expected = trial.seeded if model.seeded else trial.expected
                outputs = self._padding.restored(outputs, expected, trial.feed)
            found[trial] = outputs if isinstance(outputs, str) else store.put(outputs)
        return found

    def _fault_on(self, trial: Trial, found: StoredTensors | str, seeded: bool) -> str | None:
        reference, self._difference = self._reference, None
        if isinstance(found, str):
            return found
        for name, kind in trial.kinds.items():
            if name not in trial.expected and (other := kind_of(found[name])) != kind:
                return f"output {name!r} is {other} instead of {kind}"
        results, gaps = trial.seeded if seeded else trial.expected, {}
        for name in list(results):
            expected, actual = results[name], found[name]
            how = difference(expected, actual, reference.tolerance_of(name))
            gaps[name] = errors(expected, actual)
            del expected
            if not how or noise.is_within_noise(reference, trial, name, actual):
                continue
            if not noise.is_undefined(reference, trial, name):
                is_chaotic = noise.is_chaotic(reference, trial, name, actual)
                if is_chaotic and (gap := self._gap_as_written(trial, name, seeded)):
                    gaps[name] = gap
                    note = f"compared without onnxruntime's rewrites on {trial.label}: {name}"
                    reference.search.notes += [note] * (note not in reference.search.notes)
                    continue
                if not (is_chaotic and trial.is_large):
                    every = [errors(results[each], found[each]) for each in results]
                    self._difference = _Difference(trial, name, seeded, every)
                    return f"on {trial.label}, output {name!r} {how}"
                note = f"not compared on {trial.label}, where rounding decides it: {name}"
                reference.search.notes.append(note)
            del results[name], gaps[name]
        for name, gap in gaps.items():
            self._errors.setdefault(name, []).append(gap)
        return None

    def _gap_as_written(self, trial: Trial, name: str, seeded: bool) -> Errors | None:
        """Return the errors of an output that agrees once onnxruntime rewrites neither model."""
        reference = self._reference
        if trial.fed_back or (expected := reference.unoptimized.get(trial)) is None:
            return None
        model = replace(reference.spec_of(self._result), literal=True, seeded=seeded)
        with suppress(RunError):
            if not isinstance(found := self._run(model, [trial])[trial], str):
                pair = expected[name], found[name]
                return None if difference(*pair, reference.tolerance_of(name)) else errors(*pair)
        return None

    def _agreement(self, seeded: bool, traced: bool) -> Verdict:
        """Return the verdict on a result that showed no difference, with what was left out."""
        reference = self._reference
        trials, outputs = reference.trials, reference.signature.outputs
        compared = {name for t in trials for name in (*t.expected, *(t.seeded if seeded else ()))}
        if not trials:
            return Verdict("not_checked", f"the result loads, but {reference.search.failure}")
        if not compared:
            return Verdict("not_checked", "the result runs, but all outputs are random")
        informative = {name for t in trials for name in t.informative if name in t.expected}
        informative |= {name for t in trials for name in t.seeded if is_informative(t.seeded[name])}
        degenerate = [name for name in outputs if name in compared - informative]
        if len(degenerate) == len(compared):
            return Verdict("not_checked", "the outputs are empty or NaN on every input")
        worst = [Errors(*map(max, Errors(), *found)) for found in self._errors.values()]
        error = max((each.largest for each in worst), default=0.0)
        share = max((each.share for each in worst), default=0.0)
        parts = [self._conditions(seeded, share)]
        if reference.tolerance.is_wide:
            parts.append(f"the largest error is {error:.2g}, and {share:.2%} of an output's scale")
        parts += reference.search.notes
        if degenerate:
            parts.append(f"empty or NaN on every input: {listed(degenerate)}")
        if random := [name for name in outputs if name not in compared]:
            parts.append(f"not compared because they are random: {', '.join(random)}")
        if (unrun := reference.unrun_branches if traced else []) is None:
            parts.append("which If branches ran is not known")
        elif unrun:
            parts.append(f"never ran: {listed(unrun, 2)}")
        return Verdict(
            "agree", "; ".join(parts), unrun_branches=unrun or [], error=error, relative_error=share
        )

    def _conditions(self, seeded: bool, share: float) -> str:
        """Say on which inputs the models agree, and how closely if the tolerance is wide."""
        reference, tolerance = self._reference, self._reference.tolerance
        counted = [t for t in reference.trials if t.expected or (seeded and t.seeded)]
        starts = [t for t in counted if not (t.is_shape_probe or t.fed_back)]
        kinds = Counter("given" if t.is_user_feed else "generated" for t in starts)
        counts = (f"{count} {kind} input{'s' * (count > 1)}" for kind, count in kinds.items())
        parts = [f"on {' and '.join(counts)}"]
        if reference.requested:
            parts += (f"with {trial.label}" for trial in counted if trial.is_large)
        if (decoder := reference.signature.hints.decoder) is not None:
            parts += _decoder_conditions(decoder, [t for t in counted if not t.is_shape_probe])
        if (batch := reference.signature.batch) is not None:
            sizes = sorted({count_samples(batch, trial.feed) for trial in counted})
            found = ", ".join(map(str, sizes))
            parts.append(f"in batches of {found} against runs of the original on {batch.old}")
        if reference.spec.large:
            parts.append("in the runner because of its size")
        if reference.spec.unrounded:
            parts.append("with the rounding of dynamic quantization taken out of both")
        if tolerance.is_wide and not tolerance.is_user_set:
            holds = share <= tolerance.min_rtol
            bound = f"to {100 * tolerance.min_rtol:.2g}%" if holds else "with a wide tolerance"
            parts.append(f"{bound} for its narrow dtypes")
        return ", ".join(parts)


def _decoder_conditions(decoder: Decoder, trials: list[Trial]) -> Iterator[str]:
    """Say in which of the ways that a decoder is used it has run."""
    switch, cache = decoder.switch, next(iter(decoder.presents))
    if switch and len({bool(trial.feed[switch].any()) for trial in trials}) == 2:
        yield f"on both branches of {switch!r}"
    is_empty = {0 in trial.layout.shapes[cache] for trial in trials}
    if len(is_empty) == 2:
        yield "with an empty cache and a filled one"
    else:
        yield f"only with {'an empty' if any(is_empty) else 'a filled'} cache"
    if steps := sum(bool(trial.fed_back) for trial in trials):
        yield f"and for {text.counted(steps, 'step')} on each model's own cache"
    else:
        yield "which could not be fed back"

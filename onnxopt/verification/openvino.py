"""Run a result in OpenVINO too, and hold against it only what OpenVINO gets right on the original.

The expected outputs are onnxruntime's. So the original is loaded only if the result falls short,
and a result that OpenVINO runs can agree even where OpenVINO refuses the original.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import NamedTuple

from onnxopt.common.errors import RunError
from onnxopt.common.text import counted
from onnxopt.verification import noise
from onnxopt.verification.compare import NOISE_FACTOR, difference
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.model_spec import ModelSpec, RemoteModel
from onnxopt.verification.reference import Candidate, Reference, Results
from onnxopt.verification.tensor_store import TensorStore
from onnxopt.verification.trial import Trial
from onnxopt.verification.verdict import Verdict


class Judge(NamedTuple):
    """A judge chooses the trials, and says how the outputs on them differ, if they do."""

    trials: Callable[[Reference], list[Trial]]
    # It may ask for the original's outputs in OpenVINO, and raises DoubtError if those are wrong.
    fault: Callable[[Reference, Results, Callable[[], Results]], str | None]
    as_written: bool = False  # whether the roundings of dynamic quantization stay in


class DoubtError(Exception):
    """OpenVINO gets the original so wrong that its outputs say nothing about the result."""


class _Runs(NamedTuple):
    outputs: Results
    failures: dict[Trial, str]


def check_in_openvino(
    reference: Reference, result: Candidate, before: Verdict, judge: Judge
) -> Verdict:
    """Return the verdict of onnxruntime, which is `before`, together with that of OpenVINO."""
    try:
        if is_alone := not reference.trials:
            reference = reference.in_openvino
        trials = [t for t in judge.trials(reference) if not (t.is_shape_probe or t.is_discarded)]
        found = _verdict(reference, result, trials, judge) if trials else None
    except (DoubtError, RunError) as error:
        found = Verdict("not_checked", f"OpenVINO could not confirm that: {error}")
    finally:
        reference.unload()
    if found is None:
        return replace(before, detail=f"{before.detail}; OpenVINO cannot run the original either")
    if found.verdict == "differ":
        return replace(before, verdict="differ", detail=f"in OpenVINO, {found.detail}")
    if not found:
        lead = "in onnxruntime they agree " * bool(before)
        return replace(
            before, verdict=found.verdict, detail=f"{lead}{before.detail}; {found.detail}"
        )
    if is_alone and any(trial.informative for trial in trials):
        return replace(found, detail=f"only in OpenVINO, {found.detail}; {before.detail}")
    also = "also in OpenVINO," if before else "OpenVINO runs it"
    return replace(before, detail=f"{before.detail}; {also} {found.detail}")


def _verdict(reference: Reference, result: Candidate, trials: list[Trial], judge: Judge) -> Verdict:
    @cache
    def original() -> _Runs:
        return _run(reference, reference.spec, trials)

    model = reference.spec_of(result.source)
    runs = _run(reference, replace(model, unrounded=False), trials, result)
    for trial, failure in runs.failures.items():
        if trial not in original().failures:
            return Verdict("differ", f"the original runs, but the result {failure}")
    failure = next(iter(runs.failures.values()), "")
    if not runs.outputs:
        raise DoubtError(f"like the original, the result {failure}")
    if model.unrounded and not judge.as_written:
        runs = _run(reference, model, list(runs.outputs), result)
        if not runs.outputs:
            raise DoubtError("it does not run with the rounding of dynamic quantization taken out")
    if fault := judge.fault(reference, runs.outputs, lambda: original().outputs):
        return Verdict("differ", fault)
    detail = f"on {counted(len(runs.outputs), 'input')}"
    if failure:
        detail += f" of {len(trials)}, since like the original it {failure}"
    return Verdict("agree", detail)


def _run(
    reference: Reference, model: ModelSpec, trials: list[Trial], result: Candidate | None = None
) -> _Runs:
    """Run every trial, since OpenVINO may refuse only some, such as those with an empty tensor."""
    spec, runs, store = replace(model, openvino=True), _Runs({}, {}), TensorStore()
    try:
        remote = RemoteModel(reference.worker, spec, 2 * reference.timeout + 1).load()
    except RunError as error:
        return _Runs({}, dict.fromkeys(trials, f"does not load: {_reason(error)}"))
    for number, trial in enumerate(trials):
        try:
            feed = trial.feed_after(runs.outputs)
            outputs = remote.run(reference.signature.outputs, feed, 30 + 50 * trial.seconds)
        except RunError as error:
            ends = isinstance(error, CrashError) and error.hung
            failed = trials[number:] if ends else [trial]
            runs.failures.update(dict.fromkeys(failed, f"fails on {trial.label}: {_reason(error)}"))
            if ends:
                break
        else:
            if result and result.padding:
                outputs = result.padding.restored(outputs, trial.expected, trial.feed)
            runs.outputs[trial] = store.put(outputs)
    return runs


def _reason(error: RunError) -> str:
    if not isinstance(error, CrashError):
        return str(error)
    if error.killed:
        raise DoubtError("the check was killed, perhaps for lack of memory")
    return str(error).replace("onnxruntime", "OpenVINO", 1)


def _element_fault(
    reference: Reference, found: Results, original: Callable[[], Results]
) -> str | None:
    """An output may also equal what OpenVINO makes of the original, or be off by about as much."""
    doubt = None
    for trial, name in [(each, output) for each in found for output in each.expected]:
        expected, actual = trial.expected[name], found[trial][name]
        tolerance = reference.tolerance_of(name)
        how = difference(expected, actual, tolerance)
        if not how or noise.is_within_noise(reference, trial, name, actual):
            continue
        fault = f"on {trial.label}, output {name!r} {how}"
        if trial not in original():
            doubt = doubt or f"it cannot run the original, and {fault}"
            continue
        own, loose = original()[trial][name], replace(tolerance, slack=NOISE_FACTOR)
        if difference(expected, own, tolerance):
            if not (difference(own, actual, tolerance) and difference(expected, actual, loose)):
                continue
            if difference(expected, own, loose):
                doubt = doubt or f"it gets the original wrong too, and {fault}"
                continue
        is_noise = noise.is_undefined(reference, trial, name)
        if not (is_noise or noise.is_chaotic(reference, trial, name, actual)):
            return fault
    if doubt:
        raise DoubtError(doubt)
    return None


BY_ELEMENT = Judge(lambda reference: reference.trials, _element_fault)

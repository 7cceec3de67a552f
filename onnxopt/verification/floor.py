"""Measure the accuracy of a result on the original's trials, and hold it against a floor."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.common.text import cosine_text, counted
from onnxopt.runtime.library import find_library
from onnxopt.verification.accuracy import Meter
from onnxopt.verification.compare import is_float, is_informative
from onnxopt.verification.comparison import Comparison, run_trials
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.openvino import DoubtError, Judge
from onnxopt.verification.reference import Candidate, Reference, Results
from onnxopt.verification.runtimes import for_runtime
from onnxopt.verification.trial import Trial
from onnxopt.verification.verdict import Accuracy, Verdict

Runs = Iterator[tuple[Trial, Mapping[str, Any] | str]]


def against_floor(reference: Reference, result: Candidate, floor: float = math.inf) -> Verdict:
    """Return the accuracy of each output, and whether it reaches the floor.

    The result runs as it is written. If it reaches the floor on the ordinary trials, it must also
    run on the others, and give no other shapes and no new NaN.
    """
    in_onnxruntime = partial(_in_onnxruntime, reference, floor)
    if floor == math.inf:  # only the figures are wanted
        return in_onnxruntime(result)
    judge = Judge(lambda each: each.ordinary_trials, partial(_shortfall, result, floor), True)
    return for_runtime(reference, result, in_onnxruntime, judge)


def accuracy_after(reference: Reference, result: Candidate, comparison: Comparison) -> Verdict:
    """Return the accuracy of a result that has been compared, with no new runs if it is close."""
    if found := comparison.close_outputs:
        return _on_ordinary(reference, _as_runs(found), result, False, math.inf)
    literal = bool(comparison.verdict.onnxruntime_fault)
    return against_floor(reference, result._replace(literal=literal))


def _as_runs(outputs: Results) -> Runs:
    return ((trial, outputs[trial]) for trial in outputs)


def _shortfall(
    result: Candidate,
    floor: float,
    reference: Reference,
    found: Results,
    original: Callable[[], Results],
) -> str | None:
    """Return how the outputs in OpenVINO miss the floor, if the original's there reach it."""

    def judged(outputs: Results, model: Candidate) -> Verdict:
        return _on_ordinary(reference, _as_runs(outputs), model, False, floor)

    if (verdict := judged(found, result)).verdict != "differ":
        return None
    if not judged(original(), result._replace(padding=None)):
        raise DoubtError(f"it does not get the original right, and {verdict.detail}")
    return verdict.detail


def _in_onnxruntime(reference: Reference, floor: float, result: Candidate) -> Verdict:
    try:
        if not reference.search.loads:
            return Verdict("not_checked", reference.search.failure)
        ordinary = reference.ordinary_trials
        model = replace(reference.spec_of(result.source), unrounded=False)
    except RunError as error:
        return Verdict("not_checked", f"onnxruntime cannot load a model: {error}")
    seeded = result.same_draws and any(trial.seeded for trial in ordinary)
    our_ops = model.our_ops or (result.has_our_ops and find_library() is not None)
    model = replace(model, seeded=seeded, our_ops=our_ops, literal=result.literal)
    measured = [t for t in ordinary if not (t.is_discarded or t.is_shape_probe)]
    others = [t for t in reference.trials if not (t.is_discarded or t in measured)]
    runs = run_trials(reference, model, [*measured, *others])
    try:
        verdict = _on_ordinary(reference, islice(runs, len(measured)), result, seeded, floor)
        failure = verdict and next(_failures(runs, result), None)
        return replace(verdict, verdict="differ", detail=failure) if failure else verdict
    except RunError as error:
        if isinstance(error, CrashError) and error.killed:
            detail = f"the check was killed, perhaps for lack of memory: {error}"
            return Verdict("not_checked", detail)
        return Verdict("differ", f"onnxruntime loads the original but not the result: {error}")
    finally:
        reference.unload()


def _on_ordinary(
    reference: Reference, runs: Runs, result: Candidate, seeded: bool, floor: float
) -> Verdict:
    meters, used = dict[str, Meter](), list[Trial]()
    for trial, found in runs:
        if isinstance(found, str):
            return Verdict("differ", found)
        names = [*trial.expected, *(trial.seeded if seeded else ())]
        if _measure(meters, trial, names, found, result):
            used.append(trial)
    if not used:
        reason = "all outputs are random, empty or NaN" * bool(reference.trials)
        return Verdict("not_checked", f"the result loads, but {reason or reference.search.failure}")
    accuracy = {n: meters[n].accuracy() for n in reference.signature.outputs if n in meters}
    return _verdict(accuracy, held_outputs(reference, accuracy, used), used, floor)


def _failures(runs: Runs, result: Candidate) -> Iterator[str]:
    for trial, found in runs:
        if isinstance(found, str):
            yield found
        elif not trial.is_shape_probe:
            meters = dict[str, Meter]()
            _measure(meters, trial, [*trial.expected], found, result)
            mismatches = ((name, meter.accuracy().mismatch) for name, meter in meters.items())
            yield from (f"on {trial.label}, output {n!r} {how}" for n, how in mismatches if how)


def held_outputs(
    reference: Reference, accuracy: Mapping[str, Accuracy], trials: list[Trial] | None = None
) -> dict[str, Accuracy]:
    """Return the outputs that must reach the floor, on the ordinary trials unless others are given.

    A cache that was fed back need not, since the later steps show what its errors do. Nor need the
    indices of scores that are held themselves, which flip at every near tie.
    """
    trials = reference.ordinary_trials if trials is None else trials
    exempt = {name for trial in trials for _, name in trial.fed_back.values()}
    exempt |= {x.indices for x in reference.signature.rankings if x.scores in accuracy}
    held = {name: x for name, x in accuracy.items() if name not in exempt or x.mismatch}
    return held or dict(accuracy)


def _measure(
    meters: dict[str, Meter],
    trial: Trial,
    names: list[str],
    found: Mapping[str, Any],
    result: Candidate,
) -> bool:
    """Add a trial's outputs to their meters, and return whether any of them says something."""
    is_useful = False
    for name in names:
        expected, actual = trial.output(name), found[name]
        is_useful |= is_informative(expected)
        if result.padding is not None:
            expected = result.padding.zeroed(name, expected, actual, trial.feed)
        if _are_alike_floats(expected, actual) and (undefined := np.isnan(expected)).any():
            actual = np.where(undefined, expected, actual)
        meters.setdefault(name, Meter()).add(expected, actual)
    return is_useful


def _are_alike_floats(a: Any, b: Any) -> bool:
    return all(isinstance(x, np.ndarray) and is_float(x.dtype) for x in (a, b)) and (
        a.shape == b.shape
    )


def _verdict(
    accuracy: dict[str, Accuracy], held: dict[str, Accuracy], trials: list[Trial], floor: float
) -> Verdict:
    name, worst = min(held.items(), key=lambda item: item[1].strict_cosine)
    is_given = any(trial.is_user_feed for trial in trials)
    count = sum(trial.is_user_feed if is_given else not trial.fed_back for trial in trials)
    lead = f"on {counted(count, 'given input' if is_given else 'generated input')}"
    if steps := sum(bool(trial.fed_back) for trial in trials):
        lead += f" and {counted(steps, 'step')} of decoding"
    is_met = worst.strict_cosine >= floor and not worst.mismatch
    figure = f"a strict cosine of {cosine_text(worst.strict_cosine)}"
    if is_met:
        how = f"to {figure}{' in the worst output' * (len(held) > 1)} (the floor is {floor:g})"
    else:
        how = f"output {name!r} {worst.mismatch or f'has {figure}, below the floor of {floor:g}'}"
    errors = [x.largest_error for x in accuracy.values() if x.largest_error is not None]
    return Verdict(
        "agree" if is_met else "differ",
        f"{lead}, {how}",
        tensor=None if is_met else name,
        error=max(errors, default=None),
        accuracy=accuracy,
        inputs="given" if is_given else "generated",
        min_cosine=floor,
    )

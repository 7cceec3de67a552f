"""Measure the accuracy of a result on the original's trials, and hold it against a floor."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from onnxopt.common.errors import OnnxoptError, RunError
from onnxopt.common.text import cosine_text, counted
from onnxopt.runtime.library import find_library
from onnxopt.verification.accuracy import Meter
from onnxopt.verification.compare import is_float, is_informative
from onnxopt.verification.comparison import Candidate, run_trials
from onnxopt.verification.isolation import CrashError
from onnxopt.verification.model_spec import unload
from onnxopt.verification.reference import Reference
from onnxopt.verification.trial import Trial
from onnxopt.verification.verdict import Accuracy, Verdict


def against_floor(reference: Reference, result: Candidate, floor: float) -> Verdict:
    """Return the accuracy of each output, and whether it reaches the floor.

    The result runs as it is written. On shapes that only probe the declaration, it need only run.
    """
    try:
        if not reference.search.loads:
            return Verdict("not_checked", reference.search.failure)
        model = replace(reference.spec_of(result.source), unrounded=False)
    except RunError as error:
        return Verdict("not_checked", f"onnxruntime cannot load a model: {error}")
    seeded = result.same_draws and any(trial.seeded for trial in reference.trials)
    our_ops = model.our_ops or (result.has_our_ops and find_library() is not None)
    model = replace(model, seeded=seeded, our_ops=our_ops)
    trials = [t for t in reference.trials if not (t.is_discarded or (seeded and t.is_shape_probe))]
    meters, used = dict[str, Meter](), list[Trial]()
    try:
        for trial, found in run_trials(reference, model, trials):
            if isinstance(found, str):
                return Verdict("differ", found)
            names = [*trial.expected, *(trial.seeded if seeded else ())]
            if not trial.is_shape_probe and _measure(meters, trial, names, found, result):
                used.append(trial)
    except RunError as error:
        if isinstance(error, CrashError) and error.killed:
            detail = f"the check was killed, perhaps for lack of memory: {error}"
            return Verdict("not_checked", detail)
        return Verdict("differ", f"onnxruntime loads the original but not the result: {error}")
    finally:
        with suppress(OnnxoptError):
            reference.worker.call(reference.timeout, unload)
    if not used:
        reason = reference.search.failure if not trials else "all outputs are random, empty or NaN"
        return Verdict("not_checked", f"the result loads, but {reason}")
    accuracy = {n: meters[n].accuracy() for n in reference.signature.outputs if n in meters}
    return _verdict(accuracy, held_outputs(reference, accuracy), used, floor)


def held_outputs(reference: Reference, accuracy: Mapping[str, Accuracy]) -> dict[str, Accuracy]:
    """Leave out a cache that was fed back, since the later steps show what its errors do."""
    caches = {name for trial in reference.trials for _, name in trial.fed_back.values()}
    held = {name: x for name, x in accuracy.items() if name not in caches or x.mismatch}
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

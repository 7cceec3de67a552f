"""Differences that the original shows too, when it is run another way, are no fault of a result."""

from dataclasses import replace
from typing import Any

from onnxopt.verification.compare import (
    Tolerance,
    difference,
    differs_only_at_ties,
    distance,
    is_integral,
)
from onnxopt.verification.reference import Reference
from onnxopt.verification.search import Trial

_NOISE_FACTOR, _SHAKE_FACTOR = 16, 4


def is_excused(
    reference: Reference, trial: Trial, name: str, actual: Any, tolerance: Tolerance
) -> bool:
    """Whether the original, run another way, is as far from its own result."""
    literal = reference.as_written.get(trial)
    if literal is not None and not difference(literal[name], actual, tolerance):
        return True
    if tolerance.is_chosen or (nudged := reference.on_nudged_inputs.get(trial)) is None:
        return False
    expected = trial.holder(name)[name]
    if is_integral(expected):
        others = [way[trial][name] for way in reference.on_shaken_inputs if trial in way]
        return differs_only_at_ties(expected, actual, others)
    noise = distance(expected, nudged[name])
    return not difference(expected, actual, replace(tolerance, noise=noise))


def drops_as_chaotic(
    reference: Reference, trial: Trial, name: str, actual: Any, tolerance: Tolerance
) -> bool:
    """Whether mere rounding moves the original as far on a large input, which then shows nothing.

    Among thousands of scores, some are tied so nearly that a ranking or a threshold flips.
    """
    if not trial.is_large or tolerance.is_chosen:
        return False
    expected = trial.holder(name)[name]
    variants = [(v, _NOISE_FACTOR) for v in (reference.as_written, reference.on_nudged_inputs)]
    if tolerance.least > 1e-3 and not is_integral(expected):  # a narrow dtype rounds like a shake
        variants += [(way, _SHAKE_FACTOR) for way in reference.on_shaken_inputs]
    for other, factor in ((v[trial][name], factor) for v, factor in variants if trial in v):
        widened = replace(tolerance, atol=factor * distance(expected, other))
        if difference(expected, other, widened) or not difference(expected, actual, widened):
            del trial.holder(name)[name]
            return True
    return False


def only_seems_accepted(reference: Reference, trial: Trial, tolerance: Tolerance) -> bool:
    """Whether the original's results on shapes that defy its declaration are an accident.

    onnxruntime believes the declaration when it rewrites a model and when it shares buffers.
    """
    if not trial.defies_declaration or trial.is_given:
        return False
    literal = reference.as_written.get(trial)
    if literal is None:
        return bool(reference.as_written)
    loose = replace(tolerance, slack=_NOISE_FACTOR)
    return any(difference(trial.expected[name], literal[name], loose) for name in trial.expected)

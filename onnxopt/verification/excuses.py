"""Differences that the original shows too, when it is run another way, are no fault of a result."""

from dataclasses import replace
from typing import Any

from onnxopt.verification.compare import (
    Tolerance,
    difference,
    differs_only_at_ties,
    distance,
    is_integral,
    share_beyond,
)
from onnxopt.verification.reference import Reference
from onnxopt.verification.search import Trial

_NOISE_FACTOR, _SHAKE_FACTOR = 16, 4
_FEW = 0.02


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
    if not difference(expected, actual, replace(tolerance, noise=noise)):
        return True
    # Among the many elements of a large input, a few amplify rounding far more than the rest.
    if not trial.is_large or share_beyond(expected, actual, tolerance) > _FEW:
        return False
    gaps = [_NOISE_FACTOR * noise, _NOISE_FACTOR * distance(expected, literal and literal[name])]
    if tolerance.least > 1e-3:  # a narrow dtype rounds about as much as a shake does
        shaken = (way[trial][name] for way in reference.on_shaken_inputs if trial in way)
        gaps += [_SHAKE_FACTOR * distance(expected, other) for other in shaken]
    return not difference(expected, actual, replace(tolerance, atol=max(gaps)))


def drops_as_chaotic(
    reference: Reference, trial: Trial, name: str, actual: Any, tolerance: Tolerance
) -> bool:
    """Whether mere rounding changes the original as much on a large input, which then is no test.

    Among thousands of scores, some are tied so nearly that a ranking or a threshold flips.
    """
    if not trial.is_large or tolerance.is_chosen:
        return False
    expected = trial.holder(name)[name]
    share, gap = share_beyond(expected, actual, tolerance), distance(expected, actual)

    def is_as_far(other: Any) -> bool:
        own = share_beyond(expected, other, tolerance)
        is_as_wide = own == 1 or _NOISE_FACTOR * distance(expected, other) >= gap
        return is_as_wide and _NOISE_FACTOR * own >= share

    variants = reference.as_written, reference.on_nudged_inputs
    if not any(is_as_far(variant[trial][name]) for variant in variants if trial in variant):
        return False
    del trial.holder(name)[name]
    reference.notes.append(f"not compared on {trial.label}, where rounding decides it: {name}")
    return True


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

"""A difference is no fault of the result if the original shows it too when run another way."""

from dataclasses import replace
from typing import Any

from onnxopt.verification.compare import (
    NOISE_FACTOR,
    difference,
    differs_only_at_ties,
    distance,
    is_integral,
    share_beyond,
)
from onnxopt.verification.reference import Reference
from onnxopt.verification.trial import Trial

_NARROW_FACTOR = 4
_FEW = 0.02


def is_within_noise(reference: Reference, trial: Trial, name: str, actual: Any) -> bool:
    """Return whether the original, run another way, is as far from its own output as `actual`."""
    tolerance, literal = reference.tolerance_of(name), reference.unoptimized.get(trial)
    if literal is not None and not difference(literal[name], actual, tolerance):
        return True
    if tolerance.is_user_set or (perturbed := reference.perturbed_by_step.get(trial)) is None:
        return False

    def coarsely_perturbed() -> list[Any]:
        return [way[trial][name] for way in reference.perturbed_by_tolerance if trial in way]

    if is_integral(expected := trial.output(name)):
        return differs_only_at_ties(expected, actual, coarsely_perturbed())
    noise = distance(expected, perturbed[name])
    if not difference(expected, actual, replace(tolerance, noise=noise)):
        return True
    # Among the many elements of a large input, a few amplify rounding far more than the rest.
    if not trial.is_large or share_beyond(expected, actual, tolerance) > _FEW:
        return False
    gaps = [NOISE_FACTOR * noise, NOISE_FACTOR * distance(expected, literal and literal[name])]
    if tolerance.is_wide:  # a narrow dtype rounds about as much as this perturbation does
        gaps += [_NARROW_FACTOR * distance(expected, other) for other in coarsely_perturbed()]
    return not difference(expected, actual, replace(tolerance, atol=max(gaps)))


def is_undefined(reference: Reference, trial: Trial, name: str) -> bool:
    """Return whether the original's output holds unwritten memory on this trial.

    For example, onnxruntime lets a Concat of empty tensors pass whose other dims do not fit.
    """
    other = reference.scrambled.get(trial)
    return other is not None and difference(trial.output(name), other[name]) is not None


def is_chaotic(reference: Reference, trial: Trial, name: str, actual: Any) -> bool:
    """Return whether mere rounding changes the original as much.

    Among thousands of scores, some are tied so nearly that a ranking or a threshold flips. And the
    phase of a vocoder drifts with the last bit of its pitch.
    """
    tolerance = reference.tolerance_of(name)
    if tolerance.is_user_set:
        return False
    expected = trial.output(name)
    share, gap = share_beyond(expected, actual, tolerance), distance(expected, actual)

    def is_as_far(other: Any) -> bool:
        own = share_beyond(expected, other, tolerance)
        is_as_wide = own == 1 or NOISE_FACTOR * distance(expected, other) >= gap
        return is_as_wide and NOISE_FACTOR * own >= share

    variants = reference.unoptimized, reference.perturbed_by_step
    return any(is_as_far(variant[trial][name]) for variant in variants if trial in variant)


def is_accepted_by_accident(reference: Reference, trial: Trial) -> bool:
    """Return whether the original's results on shapes that defy its declaration are an accident.

    onnxruntime believes the declaration when it rewrites a model and when it shares buffers.
    """
    if not trial.defies_declaration or trial.is_user_feed:
        return False
    literal = reference.unoptimized.get(trial)
    if literal is None:
        return bool(reference.unoptimized)
    loose = replace(reference.tolerance, slack=NOISE_FACTOR)
    return any(difference(trial.expected[name], literal[name], loose) for name in trial.expected)

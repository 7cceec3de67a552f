"""An output that hardly follows the inputs agrees with almost anything, and is no evidence.

It must agree to a fraction of what the inputs do to it. Where they do nothing, as behind a
saturated Sigmoid, the last tensors that do follow them are compared in its place.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np

from onnxopt.common.errors import OnnxoptError
from onnxopt.ir import Value
from onnxopt.runner.runner import Runner
from onnxopt.verification import model_spec
from onnxopt.verification.batches import first_run
from onnxopt.verification.compare import RESPONSE, Tolerance, difference, distance, responds
from onnxopt.verification.first_mismatch import comparable
from onnxopt.verification.inputs.signature import data_operands, varying_values
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.reference import Reference, Results
from onnxopt.verification.trial import Trial

_SLACK = 4  # over measured noise, and for inner tensors, whose noise is not measured
_MOST_STEPS = 32
_HELP = "--feed with real data may help"


class Finding(NamedTuple):
    verdict: Literal["differ", "not_checked"]
    detail: str
    trial: Trial
    output: str


class _Mismatch(NamedTuple):
    output: str
    tensor: str  # the last before it that follows the inputs
    how: str | None  # it differs; None if the second model has nothing like it


def check_insensitive_outputs(
    reference: Reference, model: ModelSpec, found: Results
) -> Finding | None:
    """Return why the outputs `found` for `model` do not show agreement, though within tolerance."""
    tolerance = reference.tolerance
    unresponsive: dict[Trial, list[str]] = {}
    for name in sorted(reference.search.insensitive):
        trials = [trial for trial in found if name in trial.variation and name in trial.expected]
        gaps = {t: distance(t.expected[name], found[t][name]) for t in trials if t.variation[name]}
        for trial in () if tolerance.is_user_set else gaps:
            if finding := _off_by_its_variation(reference, trial, name, found[trial], tolerance):
                return finding
        if trials and all(RESPONSE * gap > trial.variation[name] for trial, gap in gaps.items()):
            unresponsive.setdefault(trials[0], []).append(name)
    for trial, names in unresponsive.items():
        lead = "output {!r} hardly depends on the inputs, and "
        try:
            feeds = [dict(trial.feed), dict(trial.resampled_feed or {})]
            feeds = [first_run(reference.signature.batch, feed) for feed in feeds]
            arguments = reference.spec, model, tolerance, names, feeds
            mismatch = reference.worker.call(4 * reference.timeout, _inner_mismatch, *arguments)
        except OnnxoptError as error:
            detail = f"{lead.format(names[0])}the tensors behind it cannot be computed: {error}"
            return Finding("not_checked", detail, trial, names[0])
        if mismatch is not None:
            output, tensor, how = mismatch
            lead = f"{lead.format(output)}tensor {tensor!r} behind it"
            if how is not None:
                return Finding("differ", f"on {trial.label}, {lead} {how}", trial, output)
            return Finding(
                "not_checked", f"{lead} has no equal in the result; {_HELP}", trial, output
            )
    return None


def _off_by_its_variation(
    reference: Reference, trial: Trial, name: str, found: Mapping[str, Any], tolerance: Tolerance
) -> Finding | None:
    expected, actual = trial.expected[name], found[name]
    variation = max(each.variation.get(name, 0) for each in reference.trials)
    # A few steps of the coarsest dtype always pass.
    close = Tolerance(
        rtol=tolerance.min_rtol / (8 if tolerance.is_wide else 200), atol=variation / 8
    )
    if not (how := difference(expected, actual, close)):
        return None
    # What varies may be only rounding noise, which any perturbation of the inputs draws anew.
    perturbed = (pair for way in reference.perturbed_by_tolerance for pair in way.items())
    noise = max(
        [0, *(distance(t.expected[name], x[name]) for t, x in perturbed if name in t.expected)]
    )
    if not difference(expected, actual, replace(close, atol=_SLACK * noise)):
        return None
    detail = f"on {trial.label}, output {name!r} varies by only {variation:.2g}, and {how}"
    if noise:
        return Finding("differ", detail, trial, name)
    return Finding("not_checked", f"{detail}; {_HELP}", trial, name)


def _inner_mismatch(
    a: ModelSpec,
    b: ModelSpec,
    tolerance: Tolerance,
    outputs: Sequence[str],
    feeds: Sequence[Mapping[str, Any]],
) -> _Mismatch | None:
    """Compare the tensors that lead to `outputs`. The two `feeds` have the same shapes."""
    model_spec.unload()
    first, second, loose = model_spec.runner_for(a), None, replace(tolerance, slack=_SLACK)
    for output in outputs:
        for name, ours in _last_responsive(first, output, feeds, tolerance.min_rtol):
            second, how = second or model_spec.runner_for(b), None
            if name in second._program.values:
                (theirs,) = model_spec.run_in(second, [name], feeds[0])
                if (how := difference(*comparable(ours, theirs), loose)) is None:
                    continue
                how = how if np.shape(ours) == np.shape(theirs) else None
            others = (x for _, x in _last_responsive(second, output, feeds, tolerance.min_rtol))
            if how is None:  # the tensor may have another name and another layout
                ours, others = _sorted(ours), (_sorted(x) for x in others)
            if all(difference(*comparable(ours, x), loose) for x in others):
                return _Mismatch(output, name, how)
    return None


def _last_responsive(
    runner: Runner, output: str, feeds: Sequence[Mapping[str, Any]], rounding: float
) -> Iterator[tuple[str, Any]]:
    """Yield the tensors nearest to `output` that follow the inputs, computed on the first feed."""
    program = runner._program
    varying, level = varying_values(program.model.graph), [program.values[output]]
    seen = set[Value](level)
    for _ in range(_MOST_STEPS):
        reads = (
            read for value in level if value.producer for read in data_operands(value.producer)
        )
        pending, level = [v for v in dict.fromkeys(reads) if v in varying and v not in seen], []
        seen.update(pending)
        for value in pending:
            name = program.names.get(value)
            if value.producer is None or name in feeds[0]:
                continue
            if name is not None:
                ours, theirs = (model_spec.run_in(runner, [name], feed)[0] for feed in feeds)
                if responds(ours, theirs, rounding):
                    yield name, ours
                    continue
            level.append(value)


def _sorted(tensor: Any) -> Any:
    return np.sort(tensor, axis=None) if isinstance(tensor, np.ndarray) else tensor

"""Judge a result against the original's trials, in plain onnxruntime and in another process."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxopt.errors import OnnxoptError, RunError
from onnxopt.options import library_paths
from onnxopt.runtime.library import find_library
from onnxopt.storage.reader import ModelSource
from onnxopt.units import GIB
from onnxopt.verification import subject
from onnxopt.verification.compare import (
    Tolerance,
    difference,
    differs_only_at_ties,
    distance,
    error_and_scale,
    is_integral,
    is_telling,
    kind_of,
)
from onnxopt.verification.given import read_feeds
from onnxopt.verification.inputs import Feed
from onnxopt.verification.isolation import CrashError, Worker
from onnxopt.verification.parting import first_difference
from onnxopt.verification.reference import Reference, Remote, describe
from onnxopt.verification.signature import Signature
from onnxopt.verification.subject import Subject, binary, is_large
from onnxopt.verification.verdict import Settings, Verdict

_TINY = 1e-4  # the least scale of an output, below which its error says nothing
_SECONDS, _SECONDS_PER_GIB = 120, 120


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
        self._given = read_feeds(settings.feed, signature)
        self._tolerance = Tolerance(signature.rounding, settings.rtol, settings.atol)
        self._timeout = settings.timeout or _SECONDS + _SECONDS_PER_GIB * size // GIB
        self._like = Subject(b"", is_large(size), not portable, library_paths(settings.op_library))
        self._outputs = (
            [*signature.outputs, *(i.name for i in signature.inner)] if retargeted else None
        )
        self._cut = ([*signature.inputs, *signature.optional], [*signature.pinned]) if cut else None
        self._errors: dict[str, list[tuple[float, float]]] = {}
        self._differing: tuple[Feed, str, bool] | None = None  # and whether it was seeded

    @cached_property
    def _original(self) -> Subject:
        return replace(
            self._like, source=binary(self._source), outputs=self._outputs, cut=self._cut
        )

    @cached_property
    def _reference(self) -> Reference:
        return Reference(self._worker, self._original, self._signature, self._given, self._timeout)

    def refusal(self) -> str | None:
        """What the original said to the first input that it failed on."""
        with suppress(RunError):
            if self._reference.loads:
                return self._reference.obstacle.partition(": ")[2] or None
        return None

    @property
    def feeds(self) -> list[Feed]:
        """Those that the original has taken."""
        return [trial.feed for trial in self._reference.trials]

    def samples(self) -> Iterator[Feed]:
        """The inputs that the original accepts: generated ones too, if the user gave some."""
        with suppress(RunError):
            trials = self._reference.trials
            if self._given:
                other = Reference(self._worker, self._original, self._signature, [], self._timeout)
                trials = trials + other.trials
            yield from (trial.feed | trial.inner for trial in trials)

    def run(self, model: ModelSource, output: str, feeds: Sequence[Feed]) -> list[Any]:
        """One output of another model for each feed, run node by node. Raises RunError."""
        try:
            literal = replace(self._like, source=binary(model), literal=True, outputs=[output])
            remote = Remote(self._worker, literal, 2 * self._timeout)
            return [remote.run([output], feed)[output] for feed in feeds]
        finally:
            self._worker.call(self._timeout, subject.load, None)

    def judge(
        self,
        result: ModelSource,
        inputs: Sequence[str],
        same_draws: bool = True,
        has_our_ops: bool = False,
        traced: bool = True,
    ) -> Verdict:
        """`inputs` are the result's own. With `same_draws` it has the same random ops.

        A result that `has_our_ops` must agree on their kernels, and not just on their functions.
        If `traced`, the verdict names the original's branches that never ran.
        """
        self._differing, self._errors = None, {}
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
            fault = next(filter(None, (self._fault(way, inputs) for way in ways)), None)
        except CrashError as error:
            return Verdict(
                "not_checked", f"the check was killed, perhaps for lack of memory: {error}"
            )
        finally:
            with suppress(OnnxoptError):
                self._worker.call(self._timeout, subject.load, None)
        return Verdict("differ", fault) if fault else self._agreement(seeded, traced)

    def _fault(self, model: Subject, inputs: Sequence[str]) -> str | None:
        doing, found = "onnxruntime loads the original but not the result", []
        try:
            # With leeway, since the original may have only just made it.
            remote = Remote(self._worker, model, timeout := 2 * self._timeout + 1)
            for trial in self._reference.trials:
                doing = f"the result fails on {describe(trial.feed)}"
                known = trial.feed | trial.inner
                feed = {name: known[name] for name in inputs if name in known}
                # A result that takes this much longer than the original is not going to end.
                limit = min(timeout, 30 + 50 * trial.seconds)
                found.append(remote.run(self._signature.outputs, feed, limit))
        except OnnxoptError as error:
            if isinstance(error, CrashError) and error.killed:
                raise
            return f"{doing}: {error}"
        for number, (trial, actual) in enumerate(zip(self._reference.trials, found, strict=True)):
            for name, kind in trial.kinds.items():
                if kind_of(actual[name]) != kind and name not in trial.expected:
                    return f"output {name!r} is {kind_of(actual[name])} instead of {kind}"
            for name, expected in list((trial.seeded if model.seeded else trial.expected).items()):
                how = difference(expected, actual[name], self._tolerance)
                if how and (model.seeded or not self._is_excused(number, name, actual[name])):
                    if not model.seeded and self._reference.drops_as_undefined(number, name):
                        continue
                    self._differing = trial.feed | trial.inner, name, model.seeded
                    return f"on {describe(trial.feed)}, output {name!r} {how}"
                self._errors.setdefault(name, []).append(error_and_scale(expected, actual[name]))
        return None

    def _is_excused(self, number: int, name: str, actual: Any) -> bool:
        """Whether the original, run another way, is as far from its own result."""
        reference, tolerance = self._reference, self._tolerance
        if any(
            not difference(r[name], actual, tolerance)
            for r in reference.as_written[number : number + 1]
        ):
            return True
        if tolerance.is_chosen or not reference.on_nudged_inputs:
            return False
        expected = reference.trials[number].expected[name]
        if is_integral(expected):
            others = [way[number][name] for way in reference.on_shaken_inputs if way]
            return differs_only_at_ties(expected, actual, others)
        noise = distance(expected, reference.on_nudged_inputs[number][name])
        return not difference(expected, actual, replace(tolerance, noise=noise))

    def _agreement(self, seeded: bool, traced: bool) -> Verdict:
        reference = self._reference
        trials, outputs = reference.trials, self._signature.outputs
        compared = {name for t in trials for name in (*t.expected, *(t.seeded if seeded else ()))}
        if not trials:
            return Verdict("not_checked", f"the result loads, but {reference.obstacle}")
        if not compared:
            return Verdict("not_checked", "the result runs, but all outputs are random")
        seen = [results for t in trials for results in (t.expected, t.seeded)]
        dull = [
            n for n in outputs if n in compared and not is_telling([r[n] for r in seen if n in r])
        ]
        if len(dull) == len(compared):
            return Verdict("not_checked", "the outputs are empty or NaN on every input")
        kind = "given" if self._given else "generated"
        count = sum(bool(trial.expected or (seeded and trial.seeded)) for trial in trials)
        parts = [f"on {count} {kind} input{'s' * (count > 1)}"]
        if self._like.large:
            parts[0] += ", in the runner because of its size"
        if not self._tolerance.is_chosen and self._tolerance.least > 1e-3:
            parts[0] += f", to {self._tolerance.least:.0%} for its narrow dtypes"
        worst = [tuple(map(max, zip(*found, strict=True))) for found in self._errors.values()]
        error = max((gap for gap, _ in worst), default=0.0)
        share = max((gap / max(scale, _TINY) for gap, scale in worst), default=0.0)
        if self._tolerance.least > 1e-3:
            parts.append(f"the largest error is {error:.2g}, and {share:.2%} of an output's scale")
        parts += reference.refused
        if dull:
            parts.append(f"empty or NaN on every input: {', '.join(dull)}")
        if random := [name for name in outputs if name not in compared]:
            parts.append(f"not compared because they are random: {', '.join(random)}")
        if (unrun := reference.unrun_branches if traced else []) is None:
            parts.append("which If branches ran is not known")
        elif unrun:
            parts.append(
                f"never ran: {', '.join(unrun[:2])}"
                + f" and {len(unrun) - 2} more" * (len(unrun) > 2)
            )
        return Verdict(
            "agree", "; ".join(parts), unrun_branches=unrun or [], error=error, relative_error=share
        )

    def located(self, verdict: Verdict, result: ModelSource) -> Verdict:
        """The verdict that `judge` has just given, with the place where the models part."""
        if self._differing is None:
            return verdict
        feed, output, seeded = self._differing
        place = None
        with suppress(OnnxoptError):
            sources = self._original.source, binary(result)
            models = [replace(self._like, source=source, seeded=seeded) for source in sources]
            place = self._worker.call(
                4 * self._timeout, first_difference, *models, [output], feed, self._tolerance
            )
        if place is None:
            return replace(verdict, tensor=output)
        detail = f"{verdict.detail}; the first tensor to differ is {place[0]!r}, from {place[1]}"
        return replace(verdict, detail=detail, tensor=place[0], node=place[1])

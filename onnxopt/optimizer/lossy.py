"""Check the steps that round, once the rest is known to be right, and mend them if need be."""

import math
import shlex
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from onnxopt.common.errors import VerificationError
from onnxopt.common.text import counted
from onnxopt.optimizer.checking import ResultCheck
from onnxopt.optimizer.layer_search import Layers, LayerSearch, patterns_for
from onnxopt.optimizer.schedule import lossy_steps
from onnxopt.optimizer.transform import Output, Transform
from onnxopt.verification.floor import against_floor, held_outputs
from onnxopt.verification.verdict import Verdict

SEARCH_SECONDS = 300


class LossyCheck:
    """A lossy check holds results against the lowest floor of the lossy steps."""

    def __init__(self, check: ResultCheck, transform: Transform, unrounded: Verdict) -> None:
        """`unrounded` is the verdict on the result without the lossy steps."""
        self._check, self._transform, self._unrounded = check, transform, unrounded
        steps = [step for step in lossy_steps(transform.target) if step.is_lossy]
        self._flags = " with ".join(step.name for step in steps)
        contracts = [step.contract for step in steps if step.contract]
        self._advice, floor = contracts[0].advice, check.reference.settings.min_cosine
        is_generated = not check.reference.settings.feed
        defaults = (c.floors[is_generated] for c in contracts if c.floors)
        self._floor = min(defaults) if floor is None else floor
        # By default, float16 arithmetic alone must also agree element by element.
        self._by_element = floor is None and all(contract.rounding for contract in contracts)
        check.reference.allow_rounding()

    def verdict(self, path: Path, output: Output) -> Verdict:
        verdict = self._measure(path, output, self._floor)
        if not verdict:
            return verdict
        if self._by_element:
            return self._check.compare(path, output).verdict.with_accuracy_of(verdict)
        # What the accuracy does not tell, such as a branch that never ran, the other check does.
        before = self._unrounded
        detail = f"{verdict.detail}; without {self._flags}, {'they agree ' * bool(before)}"
        return replace(
            verdict,
            verdict=before.verdict,
            detail=detail + before.detail,
            unrun_branches=before.unrun_branches,
        )

    def _measure(self, path: Path, output: Output, floor: float = math.inf) -> Verdict:
        return against_floor(self._check.reference, self._check.candidate(path, output), floor)

    def refusal(self, verdict: Verdict, outcome: str) -> VerificationError:
        hint = "real inputs in --feed may fare better; " * (verdict.inputs == "generated")
        return VerificationError(
            f"nothing was written, since {self._flags} changes the results: {verdict.detail}; "
            f"{outcome}; {hint}{self._advice}",
            [verdict.tensor],
        )

    def mended(self, output: Output, verdict: Verdict, tell: Callable[[str], None]) -> Output:
        """Return a result that leaves the layers at fault alone. Raise if there is none."""
        layers = [*{layer.name: layer for layer in output.context.layers[::-1]}.values()][::-1]
        start = time.monotonic()
        seconds = self._check.reference.settings.search_time
        seconds = SEARCH_SECONDS if seconds is None else seconds
        if not seconds:
            raise self.refusal(verdict, "--search-time 0 left no time to find the layers at fault")

        def run(kept: Layers, judge: Callable[[Path, Output], Verdict]) -> Verdict:
            tell(f"looking for the layers at fault, for {time.monotonic() - start:.0f} s so far")
            transform = self._keeping([layer.name for layer in kept])
            made = transform.run(transform.read(), lambda _: None)
            with transform.written_aside(made.serialized) as path:
                return judge(path, made)

        def harm(rounded: Layers) -> float:
            names = {layer.name for layer in rounded}
            found = run([layer for layer in layers if layer.name not in names], self._measure)
            held = held_outputs(self._check.reference, found.accuracy).values()
            return max((1 - accuracy.strict_cosine for accuracy in held), default=3)

        search = LayerSearch(
            layers, harm, lambda kept: run(kept, self.verdict).verdict != "differ", seconds
        )
        every = "it would have to leave every weight in float32"
        if len(layers) < 2 or (kept := search.run().kept) is None:
            late = f"no layers to keep were found within the --search-time of {seconds:g} s"
            raise self.refusal(verdict, every if search.is_complete else late)
        transform = self._keeping(patterns_for(kept, layers))
        mended = transform.run(transform.read(), tell)
        if _size(kept) and not _size(mended.context.layers):
            raise self.refusal(verdict, every)
        share = _size(kept) / max(_size(layers), 1)
        value = shlex.quote(",".join(sorted(transform.target.keep_float32)))
        mended.context.notes.append(
            f"{self._flags} was not accurate enough ({verdict.detail}), so it left {len(kept)} of "
            f"{counted(len(layers), 'layer')} in float32, with {share:.0%} of the weights"
            f"{'' if search.is_complete else ' (a longer --search-time may find fewer)'}; "
            f"a later run needs no search with --keep-float32 {value}"
        )
        return mended

    def _keeping(self, patterns: list[str]) -> Transform:
        target = self._transform.target
        kept = target.keep_float32.union(patterns)
        return replace(self._transform, target=replace(target, keep_float32=kept))


def _size(layers: Layers) -> int:
    return sum(layer.size for layer in layers)

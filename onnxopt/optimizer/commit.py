"""Write aside, check what was written, and only then let it replace anything."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from onnxopt.common.errors import VerificationError
from onnxopt.optimizer.schedule import EXPANSION, FLOAT16
from onnxopt.optimizer.transform import Output, Transform
from onnxopt.storage.staging import Staged, stage
from onnxopt.storage.wire import size_of
from onnxopt.verification.bisection import find_culprit
from onnxopt.verification.verdict import Verdict

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import Judge

_MOST_FAULTS = 3
_ADVICE = {
    FLOAT16: "--keep-float32 leaves a node as it is, and --rtol accepts a larger error",
    EXPANSION: "the op's definition in ONNX is not what onnxruntime computes",
}


@dataclass
class Delivery:
    target: Path | None
    external: bool
    tell: Callable[[str], None]
    # What has become of the last output.
    files: dict[str, Any] = field(default_factory=dict)
    verdict: Verdict = field(
        default_factory=lambda: Verdict("skipped", "verification was turned off")
    )
    faults: list[dict[str, Any]] = field(default_factory=list)

    def unchecked(self, output: Output) -> None:
        if self.target is None:
            size = size_of(output.serialized.embedded())
            self.files = {"path": None, "data_path": None, "bytes": size}
            return
        with self._staged(output) as staged:
            self._commit(staged)

    def checked(
        self,
        output: Output,
        judge: "Judge",
        transform: Transform,
        chosen: set[str],
        required: bool,
    ) -> Output:
        """Returns the output that was delivered, which leaves out any rule found at fault."""

        def is_wrong_after(steps: int) -> bool:
            partial = transform.run(transform.read(), chosen, lambda _: None, steps)
            with self._staged(partial, lambda _: None) as staged:
                return judge.verdict(staged.path, partial).verdict == "differ"

        def is_right_in_float32() -> bool:
            steps = output.context.steps
            return FLOAT16 in steps and not is_wrong_after(steps.index(FLOAT16))

        while True:
            with self._staged(output) as staged:
                self.tell("checking")
                self.verdict = judge.located(judge.verdict(staged.path, output), staged.path)
                # After a difference, only agreement shows that it is gone.
                if self.verdict.verdict == "not_checked" and (required or self.faults):
                    raise VerificationError(
                        f"nothing was written, since it could not be checked: {self.verdict.detail}"
                    )
                if self.verdict.verdict != "differ":
                    self._commit(staged)
                    return output
            # Untied sizes test what rewrites assume. A network may make nonsense of them, which
            # any rounding changes, so there it is enough that the float32 result agrees.
            if judge.excuses_untied(is_right_in_float32):
                continue
            self.tell("looking for the rule at fault")
            rule = (
                find_culprit(output.context.steps, is_wrong_after)
                if len(self.faults) < _MOST_FAULTS
                else None
            )
            if rule is None:
                tried = ", ".join(fault["rule"] for fault in self.faults)
                lead = f", even without {tried}" if tried else ", and no rule is at fault"
                raise VerificationError(f"nothing was written{lead}: {self.verdict.detail}")
            if rule in _ADVICE:
                raise VerificationError(
                    f"nothing was written, since {rule} changes the results: "
                    f"{self.verdict.detail}; {_ADVICE[rule]}"
                )
            found = self.verdict
            self.faults.append(
                {"rule": rule, "tensor": found.tensor, "node": found.node, "detail": found.detail}
            )
            chosen = chosen - {rule}
            output = transform.run(transform.read(), chosen, self.tell)

    @contextmanager
    def _staged(
        self, output: Output, tell: Callable[[str], None] | None = None
    ) -> Iterator[Staged]:
        (tell or self.tell)("writing")
        with ExitStack() as stack:
            path = self.target or Path(
                stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx"
            )
            yield stack.enter_context(
                stage(output.serialized, path, output.source.origin, self.external)
            )

    def _commit(self, staged: Staged) -> None:
        if self.target is not None:
            staged.commit()
        data = self.target and staged.data and str(staged.data)
        self.files = {
            "path": self.target and str(self.target),
            "data_path": data,
            "bytes": staged.size,
        }

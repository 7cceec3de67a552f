"""Write aside, check what was written, and only then let it replace anything."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from onnxopt.common.errors import VerificationError
from onnxopt.optimizer.schedule import BARRIERS, lossy_steps
from onnxopt.optimizer.transform import Input, Output, Transform
from onnxopt.storage.reader import Origin
from onnxopt.storage.staging import stage
from onnxopt.storage.wire import size_of
from onnxopt.storage.writer import Serialized
from onnxopt.verification.bisection import find_culprit
from onnxopt.verification.verdict import Verdict

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import ResultCheck

_MOST_FAULTS = 3


class Written(Protocol):
    """A written model waits at `path` until it is committed."""

    path: Path
    data: Path | None
    size: int

    def commit(self) -> None: ...


class Destination(Protocol):
    """A destination is a file of its own, or a place in a folder of models."""

    @property
    def path(self) -> Path | None: ...

    def stage(
        self, model: Serialized, origin: Origin, external: bool
    ) -> AbstractContextManager[Written]: ...


@dataclass(frozen=True)
class FileDestination:
    """The result goes to `path`. Without a path, it is written only for the check."""

    path: Path | None

    @contextmanager
    def stage(self, model: Serialized, origin: Origin, external: bool) -> Iterator[Written]:
        with ExitStack() as stack:
            folder = None if self.path else stack.enter_context(tempfile.TemporaryDirectory())
            path = self.path or Path(folder or "", "model.onnx")
            yield stack.enter_context(stage(model, path, origin, external))


@dataclass
class Committer:
    """A committer writes one job's result, and leaves out the rules that the check blames."""

    destination: Destination
    external: bool
    tell: Callable[[str], None]
    # What has become of the last output.
    files: dict[str, Any] = field(default_factory=dict)
    verdict: Verdict = field(
        default_factory=lambda: Verdict("skipped", "verification was turned off")
    )
    faults: list[dict[str, Any]] = field(default_factory=list)

    def unchecked(self, output: Output) -> None:
        if self.destination.path is None:
            size = size_of(output.serialized.embedded())
            self.files = {"path": None, "data_path": None, "bytes": size}
            return
        self.tell("writing")
        with self._staged(output) as staged:
            self._commit(staged)

    def checked(
        self,
        source: Input,
        check: "ResultCheck",
        transform: Transform,
        required: bool,
        before_commit: Callable[[Output, Path], None],
    ) -> Output:
        """Return the output that was committed, which leaves out any rule found at fault.

        `before_commit` gets that output and its file, while the original is still in its place.
        Lossy steps would hide a wrong rule, so the result is first checked without them.
        """
        is_lossy, transform = bool(lossy_steps(transform.target)), replace(transform, rounds=False)
        output = transform.run(source, self.tell)
        while True:
            with ExitStack() as stack:
                self.tell("writing")
                staged = None if is_lossy else stack.enter_context(self._staged(output))
                aside = transform.written_aside(output.serialized)
                path = staged.path if staged else stack.enter_context(aside)
                self.tell("checking")
                if self._accepts(check.compare(path, output).located(), required):
                    if staged is None:
                        break
                    before_commit(output, path)
                    self._commit(staged)
                    return output
            transform = replace(
                transform, chosen=transform.chosen - {self._blame(output, check, transform)}
            )
            output = transform.run(transform.read(), self.tell)
        return self._rounded(check, replace(transform, rounds=True), required, before_commit)

    def _rounded(
        self,
        check: "ResultCheck",
        transform: Transform,
        required: bool,
        before_commit: Callable[[Output, Path], None],
    ) -> Output:
        from onnxopt.optimizer.lossy import LossyCheck

        lossy = LossyCheck(check, transform, self.verdict)
        output, is_mended = transform.run(transform.read(), self.tell), False
        while True:
            self.tell("writing")
            with self._staged(output) as staged:
                self.tell("measuring the accuracy")
                if self._accepts(lossy.verdict(staged.path, output), required):
                    before_commit(output, staged.path)
                    self._commit(staged)
                    return output
            if is_mended:
                raise lossy.refusal(self.verdict, "keeping the layers at fault did not help")
            output, is_mended = lossy.mended(output, self.verdict, self.tell), True

    def _accepts(self, verdict: Verdict, required: bool) -> bool:
        self.verdict = verdict
        # After a difference, only agreement shows that it is gone.
        if verdict.verdict == "not_checked" and (required or self.faults):
            raise VerificationError(
                f"nothing was written, since it could not be checked: {verdict.detail}"
            )
        return verdict.verdict != "differ"

    def _blame(self, output: Output, check: "ResultCheck", transform: Transform) -> str:
        """Return the rule that makes the output differ. Raise if leaving one out cannot help."""

        def is_wrong_after(steps: int) -> bool:
            partial = transform.run(transform.read(), lambda _: None, steps)
            with transform.written_aside(partial.serialized) as path:
                return check.compare(path, partial).verdict.verdict == "differ"

        self.tell("looking for the rule at fault")
        rule, found = None, self.verdict
        if len(self.faults) < _MOST_FAULTS:
            rule = find_culprit(output.trace.steps, is_wrong_after)
            rule = rule or (None if is_wrong_after(-1) else BARRIERS.name)
        if rule is None:
            tried = ", ".join(fault["rule"] for fault in self.faults)
            lead = f", even without {tried}" if tried else ", and no rule is at fault"
            raise VerificationError(f"nothing was written{lead}: {found.detail}", [found.tensor])
        if contract := transform.contracts.get(rule):
            raise VerificationError(
                f"nothing was written, since {rule} changes the results: "
                f"{found.detail}; {contract.advice}",
                [found.tensor],
            )
        self.faults.append(
            {"rule": rule, "tensor": found.tensor, "node": found.node, "detail": found.detail}
        )
        return rule

    def _staged(self, output: Output) -> AbstractContextManager[Written]:
        return self.destination.stage(output.serialized, output.source.origin, self.external)

    def _commit(self, staged: Written) -> None:
        if (path := self.destination.path) is not None:
            staged.commit()
        data = path and staged.data and str(staged.data)
        self.files = {"path": path and str(path), "data_path": data, "bytes": staged.size}

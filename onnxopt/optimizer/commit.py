"""Write aside, check what was written, and only then let it replace anything."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from onnxopt.common.errors import VerificationError
from onnxopt.optimizer.schedule import BARRIERS
from onnxopt.optimizer.transform import Output, Transform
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
    @property
    def path(self) -> Path | None: ...

    def stage(
        self, model: Serialized, origin: Origin, external: bool
    ) -> AbstractContextManager[Written]: ...


@dataclass(frozen=True)
class FileDestination:
    """Without a path, the result is written only for the check."""

    path: Path | None

    @contextmanager
    def stage(self, model: Serialized, origin: Origin, external: bool) -> Iterator[Written]:
        with ExitStack() as stack:
            folder = None if self.path else stack.enter_context(tempfile.TemporaryDirectory())
            path = self.path or Path(folder or "", "model.onnx")
            yield stack.enter_context(stage(model, path, origin, external))


@dataclass
class Committer:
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
        with self._staged(output) as staged:
            self._commit(staged)

    def checked(
        self,
        output: Output,
        check: "ResultCheck",
        transform: Transform,
        required: bool,
        before_commit: Callable[[Output, Path], None],
    ) -> Output:
        """Return the output that was committed, which leaves out any rule found at fault.

        `before_commit` gets that output and its file, while the original is still in its place.
        """
        contracts = transform.contracts

        def is_wrong_after(steps: int) -> bool:
            partial = transform.run(transform.read(), lambda _: None, steps)
            with self._staged(partial, lambda _: None) as staged:
                return check.compare(staged.path, partial).verdict.verdict == "differ"

        def is_right_before_rounding() -> bool:
            steps = enumerate(output.trace.steps)
            lossy = (i for i, name in steps if name in contracts and contracts[name].rounding)
            return any(not is_wrong_after(index) for index in islice(lossy, 1))

        while True:
            with self._staged(output) as staged:
                self.tell("checking")
                comparison = check.compare(staged.path, output)
                self.verdict = comparison.located()
                # After a difference, only agreement shows that it is gone.
                if self.verdict.verdict == "not_checked" and (required or self.faults):
                    raise VerificationError(
                        f"nothing was written, since it could not be checked: {self.verdict.detail}"
                    )
                if self.verdict.verdict != "differ":
                    before_commit(output, staged.path)
                    self._commit(staged)
                    return output
            # A network may make nonsense of shapes that defy the declared ones, and any rounding
            # changes that nonsense. So there it is enough that it agrees before a step rounds.
            if comparison.waive_undeclared_shapes(is_right_before_rounding):
                continue
            self.tell("looking for the rule at fault")
            rule = None
            if len(self.faults) < _MOST_FAULTS:
                rule = find_culprit(output.trace.steps, is_wrong_after)
                rule = rule or (None if is_wrong_after(-1) else BARRIERS.name)
            if rule is None:
                tried = ", ".join(fault["rule"] for fault in self.faults)
                lead = f", even without {tried}" if tried else ", and no rule is at fault"
                raise VerificationError(f"nothing was written{lead}: {self.verdict.detail}")
            if rule in contracts:
                raise VerificationError(
                    f"nothing was written, since {rule} changes the results: "
                    f"{self.verdict.detail}; {contracts[rule].advice}"
                )
            found = self.verdict
            self.faults.append(
                {"rule": rule, "tensor": found.tensor, "node": found.node, "detail": found.detail}
            )
            transform = replace(transform, chosen=transform.chosen - {rule})
            output = transform.run(transform.read(), self.tell)

    def _staged(
        self, output: Output, tell: Callable[[str], None] | None = None
    ) -> AbstractContextManager[Written]:
        (tell or self.tell)("writing")
        return self.destination.stage(output.serialized, output.source.origin, self.external)

    def _commit(self, staged: Written) -> None:
        if (path := self.destination.path) is not None:
            staged.commit()
        data = path and staged.data and str(staged.data)
        self.files = {"path": path and str(path), "data_path": data, "bytes": staged.size}

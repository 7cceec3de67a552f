"""Optimize one model: read it, transform it, and write, check and report the result."""

import time
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from onnxopt.fitting.float16.ports import float32_ports
from onnxopt.ir.collector import collector_paused
from onnxopt.optimizer import schedule
from onnxopt.optimizer.commit import Committer, Destination
from onnxopt.optimizer.gains import Gains
from onnxopt.optimizer.steps import steps_of
from onnxopt.optimizer.transform import Input, Transform
from onnxopt.report.notes import advice, float16_speed, warnings
from onnxopt.report.provenance import Arguments
from onnxopt.report.summary import count_ops
from onnxopt.report.tuning import add_tuning
from onnxopt.storage.arrays import source_files
from onnxopt.storage.files import InputFile, check_unchanged, suspecting_changes
from onnxopt.storage.writer import Serialized
from onnxopt.tuning.decisions import as_choices
from onnxopt.tuning.request import Request
from onnxopt.verification.verdict import Settings

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import ResultCheck

Tell = Callable[[str], None]


class Done(NamedTuple):
    report: dict[str, Any]
    serialized: Serialized
    read: list[InputFile]  # the files that the result was made from
    float32_ports: Collection[str]  # of the result


@dataclass(frozen=True)
class Job:
    """A job is a call of `optimize` with its options parsed."""

    transform: Transform
    settings: Settings
    verify: bool
    require_verified: bool
    external_data: bool | None
    arguments: Arguments  # for the commands in the report
    tuning: Request | None = None

    def run(self, destination: Destination, tell: Tell) -> Done:
        start, transform = time.perf_counter(), replace(self.transform, memo={})
        measures = any(step.measures for step in steps_of(transform.schedule))
        with collector_paused(), ExitStack() as stack:
            tell("reading")
            pinned = source_files(transform.interface.values.values())
            files = [InputFile(path) for path in pinned if path.is_file()]
            source = transform.read()
            files += source.origin
            stack.enter_context(suspecting_changes(files))
            tell = _watching(files, tell)
            external = self.external_data
            external = bool(source.origin.data_files) if external is None else external
            committer = Committer(destination, external, tell)
            is_fed = measures or self.tuning is not None
            check, measured = self._check(stack, source) if self.verify or is_fed else None, None
            if check is not None and is_fed and not self.verify:
                check.require_feeds()  # no verdict would say that an input was left out
            if check is not None and measures:
                from onnxopt.optimizer.measuring import RangeMeasurer

                transform = replace(transform, measure=RangeMeasurer(check, transform))
            if check is not None and self.tuning is not None:
                from onnxopt.optimizer.tuning import Tuner

                measured = Tuner(check, transform, self.tuning, tell).run()
                transform = replace(transform, choices=as_choices(measured.choices))
            gains = Gains(transform, tell)
            if check is None or not self.verify:
                gains.count_original(source)
                made = transform.run(source, tell)
                gains.count_result(made)
                committer.unchecked(made)
            else:
                measure = partial(gains.measure, check)
                made = committer.checked(source, check, transform, self.require_verified, measure)
            if destination.path is None:  # a commit has made this check
                check_unchanged(files)

        model, chosen = made.source.ir, transform.chosen - {x["rule"] for x in committer.faults}
        verification = {**asdict(committer.verdict), "faults": committer.faults}
        verification["keep_float32"] = sorted(made.context.target.keep_float32)
        report: dict[str, Any] = {
            "input": source.summary,
            "output": {**committer.files, **count_ops(model)},
            **gains.report,
            "passes": [
                {"name": x.name, **asdict(made.trace.tallies[x.name]), "summary": x.summary}
                for x in schedule.describe(transform.rules)
                if x.name in chosen
            ],
            "tuning": None,
            "verification": verification,
            "notes": advice(model, made.context, made.trace, made.source.change, self.arguments),
            "seconds": time.perf_counter() - start,
            "warnings": warnings(model, made.context, verification, transform.interface.cuts),
        }
        report["notes"] += made.source.change.notes
        report["notes"] += float16_speed(model, made.context, report["latency"], self.arguments)
        if measured is not None or "decisions" in self.arguments:
            add_tuning(report, measured, transform.choices, made.context.tuned)
        return Done(report, made.serialized, files, [*float32_ports(model.graph)])

    def _check(self, stack: ExitStack, source: Input) -> "ResultCheck":
        # Imported only now: it would add a tenth to an unchecked run on a small model.
        from onnxopt.optimizer.checking import ResultCheck
        from onnxopt.verification.isolation import worker

        remote = stack.enter_context(worker(self.settings.is_light(source.origin.size)))
        return ResultCheck(remote, self.transform, source, self.settings)


def _watching(files: list[InputFile], progress: Tell) -> Tell:
    """Return a `progress` that also raises if an input has changed, since it is read again."""

    def tell(step: str) -> None:
        progress(step)
        check_unchanged(files)

    return tell

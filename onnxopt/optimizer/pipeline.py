"""optimize(): read, transform, write, verify, report."""

import os
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from onnx import ModelProto

from onnxopt.common import options
from onnxopt.common.errors import InputError
from onnxopt.common.indices import Indices, parse_indices
from onnxopt.common.units import parse_size
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.ir.collector import collector_paused
from onnxopt.optimizer import schedule
from onnxopt.optimizer.commit import Committer
from onnxopt.optimizer.gains import Gains
from onnxopt.optimizer.steps import steps_of
from onnxopt.optimizer.transform import Input, Transform
from onnxopt.quirks import kernels
from onnxopt.report.notes import advice, warnings
from onnxopt.report.summary import count_ops
from onnxopt.rewrite.rules import RuleSources
from onnxopt.rewrite.target import Target
from onnxopt.storage.arrays import source_files
from onnxopt.storage.files import InputFile, SpillingVault, check_unchanged, suspecting_changes
from onnxopt.storage.reader import ModelSource, read_skeleton
from onnxopt.storage.staging import check_model_destination
from onnxopt.storage.writer import Serialized
from onnxopt.verification.verdict import Settings

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import ResultCheck


class Result:
    """This is what `optimize` returns. `report` is the plain data behind `--json`."""

    def __init__(self, report: dict[str, Any], serialized: Serialized | InputFile) -> None:
        self.report, self._serialized = report, serialized

    def __getstate__(self) -> dict[str, Any]:
        """Embed a model that was not written, since it may lie in files that only we hold."""
        if isinstance(self._serialized, InputFile):
            return {"report": self.report, "_serialized": self._serialized}
        return {"report": self.report, "model": self.model, "_serialized": None}

    @cached_property
    def model(self) -> ModelProto:
        """The optimized model with all its weights in memory, built when first asked for."""
        if isinstance(self._serialized, Serialized):
            return self._serialized.to_proto()
        file, vault = self._serialized, SpillingVault()
        try:
            skeleton, _ = read_skeleton(file.path, vault)
        finally:
            file.open().close()  # raises if something else has been written there since
        return Serialized(skeleton, vault).to_proto()


def optimize(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    verify: bool = True,
    require_verified: bool = False,
    feed: options.Feeds | None = None,
    check_shape: options.Shapes | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    op_library: options.Paths | None = None,
    timeout: float | None = None,
    input_shape: options.Shapes | None = None,
    dim: options.Dims | None = None,
    set_input: options.Values | None = None,
    inputs: options.Names | None = None,
    outputs: options.Names | None = None,
    slice_output: Indices | None = None,
    unpad: str | None = None,
    opset: int | None = None,
    custom_ops: bool = False,
    avoid_ops: options.Names | None = None,
    require_static: bool = False,
    float16: bool = False,
    keep_float32: options.Names | None = None,
    exact: bool = False,
    freeze_inputs: bool = False,
    trust_dim_names: bool = False,
    inline_functions: bool = False,
    max_growth: int | str | None = None,
    external_data: bool | None = None,
    rules: RuleSources | None = None,
    skip: options.Names | None = None,
    only: options.Names | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Optimize `model`, a path or a ModelProto that is never changed, and write it to `output`.

    The keywords are the flags of `onnxopt optimize`; `progress` is called with each step's name.
    Raises an OnnxoptError, and then leaves `output` as it was.
    """
    arguments = dict(locals())
    start, tell = time.perf_counter(), progress or (lambda _: None)
    rule_set = schedule.all_rules(rules)
    chosen = schedule.select(
        rule_set, options.rule_names(skip), options.rule_names(only), inline_functions, exact
    )
    libraries = options.library_paths(op_library)
    settings = Settings(feed, rtol, atol, libraries, timeout, check_shape)
    if not verify and (require_verified or (feed and not float16)):
        raise InputError("--no-verify leaves nothing for --require-verified or --feed to do")
    if check_shape and not (verify or float16):
        raise InputError("--no-verify leaves nothing for --check-shape to do")
    if float16 and exact:
        raise InputError("--float16 changes rounding, so --exact rules it out")
    if unpad is not None and not isinstance(unpad, str):
        raise InputError(f"unpad is the name of one input, not {unpad!r}")
    if unpad is not None and exact:
        raise InputError("--unpad changes rounding, so --exact rules it out")
    if unpad is not None and require_static:
        raise InputError("--unpad makes sizes depend on the mask, so --require-static rules it out")
    if keep_float32 and not float16:
        raise InputError("--keep-float32 needs --float16")
    if not callable(tell):
        raise InputError(f"progress must be a function, such as print, not {progress!r}")
    interface = InterfaceOptions(
        options.parse_shapes(input_shape),
        options.parse_dims(dim),
        options.parse_values(set_input),
        None if inputs is None else options.as_list(inputs),
        None if outputs is None else options.as_list(outputs),
        freeze_inputs,
        trust_dim_names,
        parse_indices(slice_output),
    )
    read = (
        source_files([*options.feed_sources(feed), *interface.values.values(), *libraries])
        + rule_set.files
    )
    destination = None if output is None else check_model_destination(output, external_data, read)
    avoided, kept = (frozenset(options.split_names(names)) for names in (avoid_ops, keep_float32))
    avoided = frozenset(op.removeprefix("ai.onnx::").removeprefix("::") for op in avoided)
    target = Target(
        options.parse_opset(opset),
        custom_ops,
        avoided,
        require_static,
        float16,
        kept,
        exact,
        kernels.KERNEL_DTYPES,
        kernels.OPT_IN_OPS,
        unpad,
    )
    growth = None if max_growth is None else parse_size(max_growth)
    transform = Transform(
        model, destination and destination.parent, interface, target, growth, rule_set, chosen
    )
    measures = any(step.measures for step in steps_of(transform.schedule))

    with collector_paused(), ExitStack() as stack:
        tell("reading")
        files = [InputFile(p) for p in source_files(interface.values.values()) if p.is_file()]
        source = transform.read()
        files += source.origin
        stack.enter_context(suspecting_changes(files))
        tell = _watching(files, tell)
        external = bool(source.origin.data_files) if external_data is None else external_data
        committer = Committer(destination, external, tell)
        check = _result_check(stack, transform, source, settings) if verify or measures else None
        if check is not None and measures:
            from onnxopt.optimizer.measuring import RangeMeasurer

            if not verify:  # no verdict would say that an input was left out
                check.require_feeds()
            transform = replace(transform, measure=RangeMeasurer(check, transform.scratch))
        gains = Gains(transform, tell)
        if check is None or not verify:
            gains.count_original(source)
            made = transform.run(source, tell)
            gains.count_result(made)
            committer.unchecked(made)
        else:
            made = transform.run(source, tell)
            measure = partial(gains.measure, check)
            made = committer.checked(made, check, transform, require_verified, measure)
        if destination is None:  # a commit has made this check
            check_unchanged(files)

    report: dict[str, Any] = {
        "input": source.summary,
        "output": {**committer.files, **count_ops(made.source.ir)},
        **gains.report,
        "passes": [
            {"name": entry.name, **asdict(made.trace.tallies[entry.name]), "summary": entry.summary}
            for entry in schedule.describe(rule_set)
            if entry.name in chosen - {fault["rule"] for fault in committer.faults}
        ],
        "verification": {**asdict(committer.verdict), "faults": committer.faults},
        "notes": advice(made.source.ir, made.context, made.trace, made.source.change, arguments),
        "seconds": time.perf_counter() - start,
    }
    report["warnings"] = warnings(
        made.source.ir, made.context, report["verification"], interface.cuts
    )
    return Result(report, made.serialized.committed or made.serialized)


def _watching(files: list[InputFile], progress: Callable[[str], None]) -> Callable[[str], None]:
    """The check and the search for a fault read the input again, so it must stay the same."""

    def tell(step: str) -> None:
        progress(step)
        check_unchanged(files)

    return tell


def _result_check(
    stack: ExitStack, transform: Transform, source: Input, settings: Settings
) -> "ResultCheck":
    # Imported only now: it would add a tenth to an unchecked run on a small model.
    from onnxopt.optimizer.checking import ResultCheck
    from onnxopt.verification.isolation import worker

    remote = stack.enter_context(worker(settings.is_light(source.origin.size)))
    return ResultCheck(remote, transform, source, settings)

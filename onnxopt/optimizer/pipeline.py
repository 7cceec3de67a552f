"""Define optimize(), which parses its options into a job for one model or a folder."""

import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxopt.common import options
from onnxopt.common.errors import InputError
from onnxopt.common.indices import Indices, parse_indices
from onnxopt.common.units import parse_size
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.ir.schemas import MICROSOFT
from onnxopt.jagged.schemas import DOMAIN
from onnxopt.optimizer import schedule
from onnxopt.optimizer.commit import FileDestination
from onnxopt.optimizer.job import Job, Tell
from onnxopt.optimizer.transform import Transform
from onnxopt.quirks import kernels
from onnxopt.report import rendering
from onnxopt.report.destinations import check_writable, protected_files, write_report
from onnxopt.report.provenance import Options, describe_files, files_read, given_options, provenance
from onnxopt.rewrite.rules import RuleSources
from onnxopt.rewrite.target import Target
from onnxopt.runtime.openvino import require_openvino
from onnxopt.storage.arrays import source_files
from onnxopt.storage.destinations import check_model_destination
from onnxopt.storage.files import InputFile, SpillingVault
from onnxopt.storage.reader import ModelSource, read_skeleton
from onnxopt.storage.writer import Serialized
from onnxopt.tuning.decisions import DecisionSource, decisions_text, read_decisions
from onnxopt.tuning.request import tuning_request
from onnxopt.verification.verdict import Settings

_Outcome = tuple[dict[str, Any], Serialized | InputFile | None]  # the report, and the one model


class Result:
    """This is what `optimize` returns. `report` is the plain data behind `--json`."""

    def __init__(self, report: dict[str, Any], serialized: Serialized | InputFile | None) -> None:
        self.report, self._serialized = report, serialized

    def __getstate__(self) -> dict[str, Any]:
        """Embed a model that was not written, since it may lie in files that only we hold."""
        if isinstance(self._serialized, Serialized):
            return {"report": self.report, "model": self.model, "_serialized": None}
        is_on_disk = self._serialized is not None
        return {name: x for name, x in vars(self).items() if name != "model" or not is_on_disk}

    @cached_property
    def model(self) -> ModelProto:
        """The optimized model with all its weights in memory, built when first asked for."""
        if isinstance(self._serialized, Serialized):
            return self._serialized.to_proto()
        if self._serialized is None:
            raise InputError("a folder has no one model; `report['models']` has the path of each")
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
    tune: bool = False,
    tune_seconds: float | None = None,
    threads: int | None = None,
    save_decisions: str | os.PathLike[str] | None = None,
    decisions: DecisionSource | None = None,
    runtime: str | None = None,
    opset: int | None = None,
    custom_ops: bool = False,
    avoid_ops: options.Names | None = None,
    max_rank: int | None = None,
    require_static: bool = False,
    quantize: str | None = None,
    float16: bool = False,
    float16_io: bool = False,
    keep_float32: options.Names | None = None,
    keep_int8: options.Names | None = None,
    min_cosine: float | None = None,
    search_time: float | None = None,
    exact: bool = False,
    freeze_inputs: bool = False,
    trust_dim_names: bool = False,
    inline_functions: bool = False,
    max_growth: int | str | None = None,
    external_data: bool | None = None,
    rules: RuleSources | None = None,
    skip: options.Names | None = None,
    only: options.Names | None = None,
    report: str | os.PathLike[str] | None = None,
    digests: bool = True,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Optimize `model`, a path or a ModelProto that is never changed, and write it to `output`.

    If `model` is a folder, so is `output`, and each model in it is optimized.
    The keywords are the flags of `onnxopt optimize`; `progress` is called with each step's name.
    Without `digests`, the report has no SHA-256 of the files, which takes about a second a GB.
    Raises an OnnxoptError, and then leaves `output` as it was.
    """
    given = given_options(locals(), optimize.__kwdefaults__ or {})
    runtime = options.ONNXRUNTIME if runtime is None else runtime
    float16 = float16 or float16_io
    tell = progress or (lambda _: None)
    rule_set = schedule.all_rules(rules)
    choices = None if decisions is None else read_decisions(decisions, rule_set)
    inline_functions |= bool(tune or choices)  # a choice is for one call of a function
    chosen = schedule.select(
        rule_set, options.rule_names(skip), options.rule_names(only), inline_functions, exact
    )
    tuning = tuning_request(given, (rule for rule in rule_set if rule.name in chosen))
    libraries = options.library_paths(op_library)
    settings = Settings(
        feed, rtol, atol, libraries, timeout, check_shape, min_cosine, search_time, runtime
    )
    if (verify or tune) and runtime == options.OPENVINO:
        require_openvino()
    if custom_ops and runtime != options.ONNXRUNTIME:
        raise InputError(
            f"only onnxruntime has kernels for --custom-ops, and --runtime is {runtime}"
        )
    if not verify and (require_verified or (feed and not (float16 or tune))):
        raise InputError("--no-verify leaves nothing for --require-verified or --feed to do")
    if check_shape and not (verify or float16 or tune):
        raise InputError("--no-verify leaves nothing for --check-shape to do")
    _check_precision(given, float16)
    if unpad is not None and not isinstance(unpad, str):
        raise InputError(f"unpad is the name of one input, not {unpad!r}")
    if unpad is not None and exact:
        raise InputError("--unpad changes rounding, so --exact rules it out")
    if unpad is not None and require_static:
        raise InputError("--unpad makes sizes depend on the mask, so --require-static rules it out")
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
        + [Path(x) for x in [decisions] if isinstance(x, str | os.PathLike)]
    )
    avoided, kept = (frozenset(options.split_names(names)) for names in (avoid_ops, keep_float32))
    avoided = frozenset(op.removeprefix("ai.onnx::").removeprefix("::") for op in avoided)
    if runtime == options.PORTABLE:
        avoided |= {MICROSOFT, DOMAIN}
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
        float16_io,
        quantize,
        frozenset(options.split_names(keep_int8)),
        max_rank=options.parse_rank(max_rank),
        runtime=runtime,
    )
    growth = None if max_growth is None else parse_size(max_growth)
    transform = Transform(
        model, None, interface, target, growth, rule_set, chosen, choices=choices or ()
    )
    job = Job(transform, settings, verify, require_verified, external_data, given, tuning)
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        from onnxopt.optimizer.folder import optimize_folder

        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            raise InputError(f"{os.fspath(model)} is a folder, so it needs a folder as its output")
        run: Callable[[], _Outcome] = partial(
            optimize_folder, job, Path(model), Path(output), read, tell
        )
    else:
        path = None if output is None else check_model_destination(output, external_data, read)
        run = partial(_optimize_model, job, path, tell)
    # Iterators are used up by now, and the rules may have come as objects.
    named = given | {"op_library": libraries, "set_input": [*interface.values.values()]}
    named["rules"] = [rule.file for rule in rule_set if rule.name not in schedule.BUILT_IN_NAMES]
    return _reported(run, given, named, report, digests)


def _optimize_model(job: Job, path: Path | None, tell: Tell) -> _Outcome:
    job = replace(job, transform=replace(job.transform, scratch=path and path.parent))
    report, serialized, *_ = job.run(FileDestination(path), tell)
    return report, serialized.committed or serialized


def _reported(
    run: Callable[[], _Outcome],
    given: Options,
    named: Options,
    page: str | os.PathLike[str] | None,
    digests: bool,
) -> Result:
    """Run, and add the provenance to the report. `named` are the options with all their paths."""
    path = None if page is None else check_writable(page, "the HTML report", protected_files(named))
    if (saved := given.get("save_decisions")) is not None:
        others = protected_files({**named, "save_decisions": None})
        saved = check_writable(saved, "--save-decisions", others)
    read = describe_files(files_read(named), digests)  # now, since the output may replace them
    report, model = run()
    written = _files_written(report)
    if saved is not None:
        write_report(saved, decisions_text(report))
        written.append(saved)
    report |= provenance(given, read, describe_files(written, digests))
    if path is not None:
        write_report(path, rendering.optimization_page(report))
    return Result(report, model)


def _files_written(report: Mapping[str, Any]) -> list[Path]:
    outputs = (model["output"] for model in report.get("models", [report]))
    files = [Path(name) for x in outputs for name in (x["path"], x["data_path"]) if name]
    return [*files, *(Path(report["output"]["path"], name) for name in report.get("copied", ()))]


def _check_precision(given: Options, float16: bool) -> None:
    """Raise InputError for options of the lossy steps that have nothing to work on."""
    kind = given.get("quantize")
    if kind not in (None, *schedule.QUANTIZE):
        raise InputError(f"--quantize takes int8, int4 or float16, not {kind!r}")
    flag = "--quantize" if kind else "--float16" if float16 else None
    if flag and given.get("exact"):
        raise InputError(f"{flag} changes rounding, so --exact rules it out")
    if given.get("keep_int8") and kind != "int4":
        raise InputError("--keep-int8 needs --quantize int4")
    if given.get("keep_float32") and not flag:
        raise InputError("--keep-float32 needs --float16 or --quantize")
    for name in (name for name in ("min_cosine", "search_time") if name in given):
        option = f"--{name.replace('_', '-')}"
        if not flag:
            raise InputError(f"{option} needs --float16 or --quantize")
        if not given.get("verify", True):
            raise InputError(f"--no-verify leaves nothing for {option} to do")

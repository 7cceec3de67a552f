"""Define optimize(), which parses its options into a job for one model or a folder."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnxopt.common import options
from onnxopt.common.errors import InputError
from onnxopt.common.indices import Indices, parse_indices
from onnxopt.common.units import parse_size
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.ir.schemas import MICROSOFT
from onnxopt.jagged.schemas import DOMAIN
from onnxopt.optimizer import schedule
from onnxopt.optimizer.commit import FileDestination
from onnxopt.optimizer.conflicts import check_conflicts
from onnxopt.optimizer.job import Job, Tell
from onnxopt.optimizer.result import Result, run_and_report
from onnxopt.optimizer.transform import Transform
from onnxopt.quirks import kernels
from onnxopt.report.provenance import (
    explicit_arguments,
)
from onnxopt.rewrite.rules import RuleSources
from onnxopt.rewrite.target import Target
from onnxopt.runtime.openvino import require_openvino
from onnxopt.storage.arrays import source_files
from onnxopt.storage.destinations import check_model_destination
from onnxopt.storage.reader import ModelSource
from onnxopt.tuning.decisions import DecisionSource, read_decisions
from onnxopt.tuning.request import tuning_request
from onnxopt.verification.verdict import Settings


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
    Without `digests`, the report has no `versions`, `options` and `files`. It saves a second a GB.
    Raises an OnnxoptError, and then leaves `output` as it was, unless only `report` or
    `save_decisions` could not be written.
    """
    arguments = explicit_arguments(locals(), optimize.__kwdefaults__ or {})
    runtime = options.ONNXRUNTIME if runtime is None else runtime
    float16 = float16 or float16_io
    tell = progress or (lambda _: None)
    rule_set = schedule.all_rules(rules)
    choices = None if decisions is None else read_decisions(decisions, rule_set)
    inline_functions |= bool(tune) or choices is not None  # a choice is for one call of a function
    chosen = schedule.select(
        rule_set, options.rule_names(skip), options.rule_names(only), inline_functions, exact
    )
    tuning = tuning_request(arguments, (rule for rule in rule_set if rule.name in chosen))
    libraries = options.library_paths(op_library)
    settings = Settings(
        feed, rtol, atol, libraries, timeout, check_shape, min_cosine, search_time, runtime
    )
    if (verify or tune) and runtime == options.OPENVINO:
        require_openvino()
    check_conflicts(arguments)
    if unpad is not None and not isinstance(unpad, str):
        raise InputError(f"unpad is the name of one input, not {unpad!r}")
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
        opset=options.parse_opset(opset),
        custom_ops=custom_ops,
        avoid_ops=avoided,
        require_static=require_static,
        float16=float16,
        keep_float32=kept,
        exact=exact,
        kernel_dtypes=kernels.KERNEL_DTYPES,
        opt_in_ops=kernels.OPT_IN_OPS,
        unpad=unpad,
        float16_io=float16_io,
        quantize=quantize,
        keep_int8=frozenset(options.split_names(keep_int8)),
        max_rank=options.parse_rank(max_rank),
        runtime=runtime,
    )
    growth = None if max_growth is None else parse_size(max_growth)
    transform = Transform(
        model, None, interface, target, growth, rule_set, chosen, choices=choices or ()
    )
    job = Job(transform, settings, verify, require_verified, external_data, arguments, tuning)
    if isinstance(model, str | os.PathLike) and os.path.isdir(model):
        from onnxopt.optimizer.folder import optimize_folder

        if not isinstance(output, str | os.PathLike) or not os.fspath(output):
            raise InputError(f"{os.fspath(model)} is a folder, so it needs a folder as its output")
        run = partial(optimize_folder, job, Path(model), Path(output), read, tell)
    else:
        path = None if output is None else check_model_destination(output, external_data, read)
        run = partial(_optimize_model, job, path, tell)
    paths = {
        "op_library": libraries,
        "set_input": [*interface.values.values()],
        "rules": [rule.file for rule in rule_set if rule.name not in schedule.BUILT_IN_NAMES],
    }
    return run_and_report(run, arguments, paths, report, digests)


def _optimize_model(job: Job, path: Path | None, tell: Tell) -> Result:
    job = replace(job, transform=replace(job.transform, scratch=path and path.parent))
    report, serialized, *_ = job.run(FileDestination(path), tell)
    return Result(report, serialized.committed or serialized)

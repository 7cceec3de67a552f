"""optimize(): read, transform, write, verify, report."""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxopt import options, schedule
from onnxopt.errors import VerificationError
from onnxopt.ir import Model, Value, traits
from onnxopt.ir.collector import collector_paused
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.passes import interface
from onnxopt.passes.context import Budget, Context
from onnxopt.report.notes import advice
from onnxopt.report.summary import count_ops
from onnxopt.storage.files import InputFile, SpillingVault
from onnxopt.storage.reader import ModelSource, Origin, read_model, read_skeleton
from onnxopt.storage.staging import check_destination, stage
from onnxopt.storage.wire import size_of
from onnxopt.storage.writer import Serialized
from onnxopt.units import parse_size
from onnxopt.verification.check import Signature, Verdict, check
from onnxopt.verification.compare import coarsest_rounding
from onnxopt.verification.jagged_inputs import JaggedInput, find_jagged_inputs


class Result:
    """What `optimize` returns. `report` is the plain data behind `--json`."""

    def __init__(self, report: dict[str, Any], serialized: Serialized | InputFile) -> None:
        self.report, self._serialized = report, serialized

    @cached_property
    def model(self) -> ModelProto:
        """The optimized model with all its weights in memory, built when first asked for."""
        if isinstance(self._serialized, Serialized):
            return self._serialized.to_proto()
        self._serialized.open().close()  # raises if something else has been written there since
        vault = SpillingVault()
        return Serialized(read_skeleton(self._serialized.path, vault)[0], vault).to_proto()


def optimize(
    model: ModelSource,
    output: str | os.PathLike[str] | None = None,
    *,
    verify: bool = True,
    input_shape: options.Shapes | None = None,
    dim: options.Dims | None = None,
    outputs: options.Names | None = None,
    opset: int | None = None,
    exact: bool = False,
    freeze_inputs: bool = False,
    inline_functions: bool = False,
    max_growth: int | str | None = None,
    external_data: bool | None = None,
    skip: options.Names | None = None,
    only: options.Names | None = None,
    progress: Callable[[str], None] | None = None,
) -> Result:
    """Optimize `model`, a path or a ModelProto that is never changed, and write it to `output`.

    The keywords are the flags of `onnxopt optimize`; `progress` is called with each step's name.
    Raises InputError, OutputError or VerificationError, and then leaves `output` as it was.
    """
    start, tell = time.perf_counter(), progress or (lambda _: None)
    chosen = schedule.select(
        options.rule_names(skip), options.rule_names(only), inline_functions, exact
    )
    growth = None if max_growth is None else parse_size(max_growth)
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    cut = None if outputs is None else options.as_list(outputs)
    target = None if output is None else check_destination(output)

    with collector_paused():
        tell("reading")
        ir, origin = read_model(model, target and target.parent)
        before = {"path": origin.path and str(origin.path), "bytes": origin.size, **count_ops(ir)}
        portable = linking.take_bodies(ir)
        cut_inputs = interface.change(ir, shapes, dims, cut, freeze_inputs)
        changed = bool(shapes or dims or cut)
        jagged = find_jagged_inputs(ir)
        context = Context(Budget(growth, origin.size), exact, opset)
        tallies = schedule.run_passes(ir, context, chosen, changed, tell)
        skeleton = export_model(ir)
        linking.write_bodies(ir, skeleton)
        serialized = Serialized(skeleton, ir.vault)

    signature = _signature(ir, cut_inputs, changed, jagged, portable) if verify else None
    external = bool(origin.data_files) if external_data is None else external_data
    files, verdict = _deliver(serialized, target, model, origin, external, signature, tell)
    report = {
        "input": before,
        "output": {**files, **count_ops(ir)},
        "passes": [{"name": name, **asdict(tally)} for name, tally in tallies.items()],
        "verification": asdict(verdict),
        "notes": advice(ir, [value.name for value in cut_inputs]),
        "seconds": time.perf_counter() - start,
    }
    # Once there is an output, the input's files may be gone.
    return Result(report, serialized if target is None else InputFile(target))


def _signature(
    ir: Model, cut_inputs: list[Value], changed: bool, jagged: list[JaggedInput], portable: bool
) -> Signature:
    graph = ir.graph
    needed, cut = (
        [value.info for value in values if value.stored is None and value.info is not None]
        for values in (graph.inputs, cut_inputs)
    )
    pure = all(map(traits.Effects().is_pure, graph.nodes()))
    outputs = [info.name for info in graph.declared]
    return Signature(
        needed, outputs, cut, changed, not pure, coarsest_rounding(ir), jagged, portable
    )


def _deliver(
    serialized: Serialized,
    target: Path | None,
    source: ModelSource,
    origin: Origin,
    external: bool,
    signature: Signature | None,
    tell: Callable[[str], None],
) -> tuple[dict[str, Any], Verdict]:
    """Write aside, check what was written, and only then let it replace anything."""
    verdict = Verdict("skipped", "verification was turned off")
    if target is None and signature is None:
        return {"path": None, "data_path": None, "bytes": size_of(serialized.embedded())}, verdict
    with ExitStack() as stack:
        path = target or Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
        tell("writing")
        staged = stack.enter_context(stage(serialized, path, origin, external))
        if signature is not None:
            tell("checking")
            original = source if isinstance(source, ModelProto) else Path(source)
            verdict = check(original, staged.path, signature)
            if verdict.verdict == "differ":
                raise VerificationError(f"nothing was written: {verdict.detail}")
        if target is None:
            return {"path": None, "data_path": None, "bytes": staged.size}, verdict
        staged.commit()
    data = staged.data and str(staged.data)
    return {"path": str(target), "data_path": data, "bytes": staged.size}, verdict

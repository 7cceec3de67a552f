"""Read a model and run the schedule on it. The search for a fault repeats both."""

import tempfile
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from onnxopt.analysis.measurement import Measure
from onnxopt.common.errors import InputError, LoweringError, OpsetError, TargetError
from onnxopt.fitting import requirements
from onnxopt.fitting.batch.request import Batch
from onnxopt.fitting.cutting import drop_unused_inputs
from onnxopt.fitting.interface import (
    InterfaceChange,
    InterfaceOptions,
    refuse_shape_errors,
)
from onnxopt.fitting.unpad.step import mask_input
from onnxopt.ir import Model
from onnxopt.ir.exporter import export_model
from onnxopt.ir.tensor_index import TensorIndex
from onnxopt.jagged import linking
from onnxopt.optimizer.batching import change_interface_and_batch
from onnxopt.optimizer.schedule import BUILT_IN_NAMES, build_schedule
from onnxopt.optimizer.steps import Contract, Schedule, run_schedule, steps_of
from onnxopt.passes.context import Budget, Context
from onnxopt.quirks.quantization import check_quantized, may_not_load
from onnxopt.report.summary import count_ops
from onnxopt.rewrite.rules import RuleSet
from onnxopt.rewrite.target import Target
from onnxopt.rewrite.trace import Trace
from onnxopt.storage.reader import ModelSource, Origin, read_model
from onnxopt.storage.staging import stage
from onnxopt.storage.writer import Serialized
from onnxopt.tuning.decisions import WITHOUT, Choice


@dataclass
class Input:
    """An input is a model with the interface that the user asked for. The steps change it."""

    ir: Model
    origin: Origin
    summary: dict[str, Any]
    change: InterfaceChange
    portable: bool  # whether it runs without our op library
    batch: Batch | None  # if it takes another than the original


@dataclass
class Output:
    """An output is what one run of the schedule has made of an input."""

    source: Input
    serialized: Serialized
    context: Context
    trace: Trace


@dataclass(frozen=True)
class Transform:
    """A transform holds all that decides the result, so that running it again gives the same."""

    model: ModelSource
    scratch: Path | None
    interface: InterfaceOptions
    target: Target
    max_growth: int | None
    rules: RuleSet
    chosen: frozenset[str]  # the names of the passes and rules to run
    measure: Measure | None = None
    stored: TensorIndex | None = None  # the tensors of the models that share its data file
    rounds: bool = True  # whether the lossy steps run
    choices: tuple[Choice, ...] = ()  # where alternatives apply
    memo: dict[Hashable, Any] = field(default_factory=dict)  # see `Context.memo`

    @property
    def schedule(self) -> Schedule:
        new_interface = (
            self.interface.sets_sizes or self.interface.cuts or bool(self.interface.slices)
        )
        return build_schedule(
            self.target, self.rules, self.chosen, new_interface, self.rounds, self.choices
        )

    @property
    def contracts(self) -> dict[str, Contract]:
        return {step.name: step.contract for step in steps_of(self.schedule) if step.contract}

    def read(self) -> Input:
        ir, origin = read_model(self.model, self.scratch)
        summary = {"path": origin.path and str(origin.path), "bytes": origin.size, **count_ops(ir)}
        requirements.check_names(self.target, ir)
        portable = linking.take_bodies(ir)
        ir, change, batch = change_interface_and_batch(ir, self._read_again, self.interface)
        if self.target.unpad is not None:
            mask_input(ir, self.target.unpad)
        return Input(ir, origin, summary, change, portable, batch)

    def _read_again(self) -> Model:
        linking.take_bodies(ir := read_model(self.model, self.scratch)[0])
        return ir

    def run(self, source: Input, tell: Callable[[str], None], limit: int | None = None) -> Output:
        """Run the schedule, or only `limit` steps of it. A full run may raise TargetError."""
        ir, old_opset, trace = source.ir, source.ir.graph.opset, Trace(limit)
        context = Context(self.target, Budget(self.max_growth, source.origin.size), self.measure)
        context.stored, context.memo = self.stored, self.memo
        context.tuned += [(x.form, None) for x in self.choices if x.form.startswith(WITHOUT)]
        try:
            run_schedule(self.schedule, ir, context, trace, tell)
        except OpsetError as error:
            if may_not_load(ir, old_opset, error.highest):  # which only the result can show
                try:
                    self._try_opset(error.highest, tell)
                except OpsetError as further:
                    raise OpsetError(error.reason, further.highest) from None
            raise
        except LoweringError as error:
            if self.target.may_be_refused:
                try:
                    self._try_opset(error.lowest, tell)
                except LoweringError as further:
                    raise LoweringError(error.reason, error.offenders, further.lowest) from None
                except (InputError, TargetError) as other:
                    why = str(other).removeprefix("nothing was written: ")
                    text = f"{error.reason}; opset {error.lowest} would take the nodes, but {why}"
                    raise TargetError(text, error.offenders) from None
            raise
        # Folding has made more shapes known. After a user's rule, the check says who is at fault.
        is_excused = source.change.had_shape_errors or any(
            name in self.rules and name not in BUILT_IN_NAMES for name in set(trace.steps)
        )
        if self.interface.sets_sizes and not is_excused and limit is None:
            refuse_shape_errors(ir)
        if self.interface.cuts:  # the passes may have found another source for an input's shape
            drop_unused_inputs(ir, source.change.cut_inputs)
        skeleton = export_model(ir)
        linking.write_bodies(ir, skeleton)
        serialized = Serialized(skeleton, ir.vault)
        if limit is None:
            requirements.enforce(self.target, ir, skeleton)
            check_quantized(ir, serialized, old_opset)
        return Output(source, serialized, context, trace)

    def _try_opset(self, opset: int, tell: Callable[[str], None]) -> None:
        """Raise what a run for that opset would."""
        other = replace(self, target=replace(self.target, opset=opset), memo={})
        other.run(other.read(), tell)

    @contextmanager
    def written_aside(self, model: Serialized) -> Iterator[Path]:
        """Write a model that is only to be run, and never to be committed."""
        path = Path(self.scratch or tempfile.gettempdir(), "candidate.onnx")
        with stage(model, path, Origin(), external=True) as staged:
            yield staged.path

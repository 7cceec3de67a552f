"""From a model's source to the optimized one in memory. A faulty result is made again from here."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.fitting import requirements
from onnxopt.fitting.cutting import drop_unused_inputs
from onnxopt.fitting.float16.ranges import Measure
from onnxopt.fitting.interface import Change, Interface, change, refuse_shape_errors
from onnxopt.fitting.opsets import check_quantized
from onnxopt.ir import Model
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.optimizer import schedule
from onnxopt.passes.context import Budget, Context, Tally
from onnxopt.report.summary import count_ops
from onnxopt.rewrite.target import Target
from onnxopt.storage.reader import ModelSource, Origin, read_model
from onnxopt.storage.writer import Serialized


@dataclass
class Input:
    """With the interface that the user asked for. The passes use it up."""

    ir: Model
    origin: Origin
    summary: dict[str, Any]
    change: Change
    portable: bool  # whether it runs without our op library


@dataclass
class Output:
    source: Input
    serialized: Serialized
    tallies: dict[str, Tally]
    context: Context


@dataclass(frozen=True)
class Transform:
    model: ModelSource
    scratch: Path | None
    interface: Interface
    target: Target
    max_growth: int | None
    exact: bool
    measure: Measure | None = None

    def read(self) -> Input:
        ir, origin = read_model(self.model, self.scratch)
        summary = {"path": origin.path and str(origin.path), "bytes": origin.size, **count_ops(ir)}
        requirements.check_names(self.target, ir)
        portable = linking.take_bodies(ir)
        return Input(ir, origin, summary, change(ir, self.interface), portable)

    def run(
        self,
        source: Input,
        chosen: set[str],
        tell: Callable[[str], None],
        most_steps: int | None = None,
    ) -> Output:
        """Raises TargetError, unless it is to stop after `most_steps`."""
        ir, budget = source.ir, Budget(self.max_growth, source.origin.size)
        context = Context(budget, self.exact, self.target, self.measure, most_steps=most_steps)
        retargeted, old_opset = self.interface.sets_sizes or self.interface.cuts, ir.graph.opset
        tallies = schedule.run_passes(ir, context, chosen, retargeted, tell)
        if self.interface.sets_sizes and not source.change.had_shape_errors and most_steps is None:
            refuse_shape_errors(ir)  # folding has made more shapes known
        if self.interface.cuts:  # the passes may have found another source for an input's shape
            drop_unused_inputs(ir, source.change.named)
        skeleton = export_model(ir)
        linking.write_bodies(ir, skeleton)
        serialized = Serialized(skeleton, ir.vault)
        if most_steps is None:
            requirements.enforce(self.target, ir, skeleton)
            check_quantized(ir, serialized, old_opset)
        return Output(source, serialized, tallies, context)

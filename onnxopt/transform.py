"""From a model's source to the optimized one in memory. A faulty result is made again from here."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt import options, schedule
from onnxopt.ir import Model, Value
from onnxopt.ir.exporter import export_model
from onnxopt.jagged import linking
from onnxopt.passes import interface
from onnxopt.passes.context import Budget, Context, Tally
from onnxopt.report.summary import count_ops
from onnxopt.storage.reader import ModelSource, Origin, read_model
from onnxopt.storage.writer import Serialized


@dataclass
class Input:
    """With the interface that the user asked for. The passes use it up."""

    ir: Model
    origin: Origin
    summary: dict[str, Any]
    cut_inputs: list[Value]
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
    shapes: Mapping[str, list[options.Size]]
    dims: Mapping[str, int]
    outputs: Sequence[str] | None
    freeze_inputs: bool
    max_growth: int | None
    exact: bool
    opset: int | None
    custom_ops: bool

    @property
    def changes_interface(self) -> bool:
        return bool(self.shapes or self.dims or self.outputs)

    def read(self) -> Input:
        ir, origin = read_model(self.model, self.scratch)
        summary = {"path": origin.path and str(origin.path), "bytes": origin.size, **count_ops(ir)}
        portable = linking.take_bodies(ir)
        cut = interface.change(ir, self.shapes, self.dims, self.outputs, self.freeze_inputs)
        return Input(ir, origin, summary, cut, portable)

    def run(
        self,
        source: Input,
        chosen: set[str],
        tell: Callable[[str], None],
        most_steps: int | None = None,
    ) -> Output:
        ir, budget = source.ir, Budget(self.max_growth, source.origin.size)
        context = Context(budget, self.exact, self.opset, self.custom_ops, most_steps=most_steps)
        tallies = schedule.run_passes(ir, context, chosen, self.changes_interface, tell)
        skeleton = export_model(ir)
        linking.write_bodies(ir, skeleton)
        return Output(source, Serialized(skeleton, ir.vault), tallies, context)

"""Run one plan. All that changes during a run is local to it, so threads may share an executor."""

from functools import partial
from typing import Any

import numpy as np
from onnx import TypeProto, helper

from onnxopt.common.errors import InputError
from onnxopt.ir import Value
from onnxopt.ir.tensor import onnx_dtype
from onnxopt.runner import budget
from onnxopt.runner.budget import BudgetLedger, Need
from onnxopt.runner.compiling import Compiled, Compiler
from onnxopt.runner.plan import Plan, Segment, SegmentSpec
from onnxopt.runner.program import known_type
from onnxopt.runner.sizes import Sizes, bytes_of
from onnxopt.runtime.memory import trim_heap, trim_pool
from onnxopt.runtime.values import on_host

Held = dict[Value, Any]


class Executor:
    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        self.plan, self._compiler = plan, compiler
        # Segments are compiled when first reached: only the one before knows some of their types.
        self._compiled: list[Compiled | None] = [None] * len(plan.segments)
        self._types: dict[Value, TypeProto] = {}
        self._forecast: tuple[object, Need, bool] | None = None  # for the last sizes of the feeds

    def run(self, held: Held, run_options: Any) -> None:
        """Run the plan on the feeds in `held`, and leave the fetched tensors in `held`."""
        for index, segment in enumerate(self.plan.segments):
            self._run_segment(segment, self._streaming(index, held), held, run_options)

    def run_within(self, ledger: BudgetLedger, held: Held, run_options: Any) -> None:
        sizes = Sizes()
        for value, content in held.items():
            sizes.learn(value, content)
        need, certain = self.forecast_need(sizes, bytes_of([*held.values()]))
        ledger.check(need, certain)
        with ledger.reservation(need.size, alone=not certain) as ticket:

            def claim(need: Need) -> None:
                ledger.check(need, final=False)
                ledger.resize(ticket, need.size)

            for index, segment in enumerate(self.plan.segments):
                spec = segment.spec
                if not certain:
                    size, node = budget.segment_need(spec, sizes)
                    claim(Need(bytes_of([*held.values()]) + size, node))
                spare = ledger.room - ledger.resident_bytes - budget.mapped_bytes(spec, sizes)
                trim_pool(0 if spec.piecewise else spare)  # numpy's results are not pooled
                build = partial(self._compiler.get, spec, partial(self._type, held), True)
                compiled = ledger.resident(spec, build) or self._streaming(index, held)
                self._run_segment(segment, compiled, held, run_options)
                if index and self.plan.segments[index - 1].spec.piecewise:
                    trim_heap()  # a piecewise result came from the heap
                del compiled  # so that the next claim can evict it
                if not certain:
                    for value in spec.outputs:
                        sizes.learn(value, held[value])
                    claim(Need(bytes_of([*held.values()]), spec.tasks[-1].node))

    def forecast_need(self, sizes: Sizes, fed_bytes: int) -> tuple[Need, bool]:
        """Return the most that the run is known to need, and whether all its sizes are known."""
        key, forecast = (dict(sizes.symbols), fed_bytes), self._forecast
        if forecast is None or forecast[0] != key:
            most = budget.most_needed(self.plan, sizes, fed_bytes)
            results = (value for step in self.plan.steps() for value in step.task.writes)
            certain = all(sizes.known(value) is not None for value in results)
            certain &= all(segment.spec.shapes_hold for segment in self.plan.segments)
            forecast = self._forecast = key, most, certain
        return forecast[1:]

    def _run_segment(
        self, segment: Segment, compiled: Compiled, held: Held, run_options: Any
    ) -> None:
        self.compute(segment.spec, compiled, held, run_options)
        for value in segment.releases:
            del held[value]

    def compute(self, spec: SegmentSpec, compiled: Compiled, held: Held, run_options: Any) -> None:
        results = compiled.run([held[value] for value in spec.inputs], run_options)
        held.update(zip(spec.outputs, results, strict=True))
        for position, value in enumerate(spec.outputs):
            if not value.dtype and value not in self._types:
                self._types[value] = compiled.output_type(position)

    def compile(self, spec: SegmentSpec, held: Held) -> Compiled:
        return self._compiler.get(spec, partial(self._type, held))

    def _streaming(self, index: int, held: Held) -> Compiled:
        if (compiled := self._compiled[index]) is None:
            compiled = self._compiled[index] = self.compile(self.plan.segments[index].spec, held)
        return compiled

    def _type(self, held: Held, value: Value) -> TypeProto:
        if (kind := self._types.get(value) or known_type(value)) is not None:
            return kind
        content = on_host(held[value])
        if not isinstance(content, np.ndarray):
            raise InputError(f"the type of {value.name!r} is not known, so it must be fed an array")
        return helper.make_tensor_type_proto(onnx_dtype(content.dtype), None)

"""Run one plan. All that changes during a run is local to it, so threads may share an executor."""

import copy
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from onnx import TypeProto, helper

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Value
from onnxopt.ir.tensor import onnx_dtype
from onnxopt.runner.compiled import Compiled
from onnxopt.runner.compiling import Compiler, Form
from onnxopt.runner.feeds import accept
from onnxopt.runner.plan import Plan, SegmentSpec, check_fed
from onnxopt.runner.program import known_type
from onnxopt.runner.reading import content_of
from onnxopt.runtime.memory import close_account, open_account, trim_pool
from onnxopt.runtime.values import on_host

Held = dict[Value, Any]  # the feeds and results that a run has in memory

# Free pages that outlast a run. A short run would spend a twentieth of its time faulting them in.
KEPT_FREE = 12 * MIB
# Packing takes as long as several runs. A request for the outputs that comes twice will come often,
# while one for inner tensors alone is more likely to be somebody's look at the model.
_PACK_OUTPUTS_FROM, _PACK_INNER_FROM = 2, 10


class Request(NamedTuple):
    """A request has the values behind the caller's names, in the caller's order and as sets."""

    fetches: tuple[Value, ...]
    feeds: tuple[Value, ...]
    fetched: frozenset[Value]
    fed: frozenset[Value]


class Refusal(NamedTuple):
    """A refusal tells that the allocator has stopped a kernel at the end of its allowance."""

    wanted: int  # the allowance that would have let the kernel go on
    place: str  # the node, as a message names it


class Executor:
    """An executor without a budget holds as little as it can."""

    def __init__(self, plan: Plan, compiler: Compiler) -> None:
        check_fed(compiler.program, plan)
        self.plan, self._compiler = plan, compiler
        # Segments are compiled when first reached: only the one before knows some of their types.
        self._compiled: list[Compiled | None] = [None] * len(plan.segments)
        self._types: dict[Value, TypeProto] = {}
        for_outputs = not plan.fetched.isdisjoint(compiler.program.model.graph.outputs)
        self._runs_to_packing = _PACK_OUTPUTS_FROM if for_outputs else _PACK_INNER_FROM
        self._unpacked = set(range(len(plan.segments)))  # those that packing has not been tried on

    def accept(self, feeds: Mapping[str, Any]) -> Held:
        """Check the feeds, and return what a run starts with. An unfed optional is None."""
        values = self._compiler.program.values
        held = {values[name]: accept(name, values[name], x) for name, x in feeds.items()}
        return held | dict.fromkeys(self.plan.missing)

    def result(self, value: Value, held: Held, shared: bool) -> Any:
        """Return a fetched tensor after a run. One that is `shared` or stored is copied."""
        content = content_of(value, held)
        return copy.deepcopy(content) if shared or value not in held else content

    def run(self, held: Held, run_options: Any) -> None:
        """Run the plan on the feeds in `held`, and leave the fetched tensors in `held`."""
        self._runs_to_packing -= 1
        try:
            for index, segment in enumerate(self.plan.segments):
                if index in self._unpacked:
                    self._try_packing(index, held)
                for following in filter(None, self._compiled[index + 1 : index + 2]):
                    following.read_ahead()
                self.compute(segment.spec, self._compiled_at(index, held), held, run_options)
                for value in segment.releases:
                    del held[value]
        finally:
            trim_pool(KEPT_FREE)

    def compute(self, spec: SegmentSpec, compiled: Compiled, held: Held, run_options: Any) -> None:
        """Run one segment on what is `held`, and add its results to that."""
        results = compiled.run([held[value] for value in spec.inputs], run_options)
        for position, value in enumerate(spec.outputs):
            held[value] = results[position]
            if not value.dtype and value not in self._types:
                self._types[value] = compiled.output_type(position)

    def compute_within(
        self, allowance: int, spec: SegmentSpec, compiled: Compiled, held: Held, run_options: Any
    ) -> Refusal | None:
        """Compute a segment, unless its kernels ask the allocator for more than `allowance`."""
        open_account(allowance)
        try:
            self.compute(spec, compiled, held, run_options)
        except RunError as error:
            if not (wanted := close_account()):
                raise
            return Refusal(wanted, str(error).partition(" failed: ")[0])
        finally:
            close_account()
        return None

    def try_shortcut(
        self, request: Request, arrays: Collection[Any], run_options: Any
    ) -> list[Any] | None:
        """Return the results if there is a way to them that is quicker than `run`."""
        return None

    def compile(self, spec: SegmentSpec, held: Held) -> Compiled:
        return self._compiler.get(spec, partial(self._type, held))

    def _try_compile(self, spec: SegmentSpec, held: Held, form: Form) -> Compiled | None:
        return self._compiler.try_get(spec, partial(self._type, held), form)

    def _try_packing(self, index: int, held: Held) -> None:
        spec, due = self.plan.segments[index].spec, self._runs_to_packing <= 0
        packed = self._compiler.already_packed(spec)
        if packed is None and due and self._compiler.can_pack(spec):
            packed = self._try_compile(spec, held, Form.PACKED)
        if packed is not None:
            self._compiled[index] = packed
        if packed is not None or due:
            self._unpacked.discard(index)

    def _compiled_at(self, index: int, held: Held) -> Compiled:
        """Return a segment of the plan, in the streamed form unless it has been packed."""
        if (compiled := self._compiled[index]) is None:
            compiled = self.compile(self.plan.segments[index].spec, held)
            self._compiled[index] = self._compiled[index] or compiled
        return compiled

    def _type(self, held: Held, value: Value) -> TypeProto:
        """Return a value's type as a session has told it, as inferred, or from its content."""
        if (kind := self._types.get(value) or known_type(value)) is not None:
            return kind
        content = on_host(held[value])
        if not isinstance(content, np.ndarray):
            raise InputError(f"the type of {value.name!r} is not known, so it must be fed an array")
        return helper.make_tensor_type_proto(onnx_dtype(content.dtype), None)

"""Describe the runner's plan as plain data, whose keys are those of `plan --json`."""

import os
from collections.abc import Iterable, Mapping, Sequence

from onnxopt.common.errors import InputError
from onnxopt.common.options import split_tensor_names
from onnxopt.common.text import listed
from onnxopt.fitting import interface
from onnxopt.ir import Value, dims
from onnxopt.ir.tensor import dtype_name
from onnxopt.ops.standard import declared_dims
from onnxopt.report import Data
from onnxopt.runner import budget
from onnxopt.runner.piecewise import footprint, large_weight
from onnxopt.runner.plan import Plan, PlanStep, make_plan
from onnxopt.runner.program import Program
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import weight_of
from onnxopt.storage.reader import ModelSource


def describe_plan(
    model: ModelSource,
    fetch: Sequence[str],
    shapes: Mapping[str, interface.Shape],
    dim_sizes: Mapping[str, int],
) -> Data:
    """Return the steps and the peak of a run, for these input shapes and sizes of named dims."""
    program = Program(model, stop_at_data=True)
    sizes, assumed = _input_sizes(program, shapes, dim_sizes)
    names = split_tensor_names(fetch, program.values, "--fetch") if fetch else program.output_names
    fetched = frozenset(program.value(name, "fetch") for name in names)
    fed = make_plan(program, fetched, frozenset()).missing
    plan = make_plan(program, fetched, frozenset(fed))
    steps, peak = _Timeline(program, plan, sizes).walk(fed)

    notes = []
    if assumed:
        notes.append(f"1 was taken for {listed(assumed)}; --dim and --input-shape set sizes")
    results = (value for step in plan.steps() for value in step.task.writes)
    if unknown := [program.name(value) for value in results if sizes.known(value) is None]:
        notes.append(f"the figures are lower bounds, since only a run can size {listed(unknown)}")
    need = budget.forecast(plan, sizes, sum(map(sizes, fed))).peak
    return {
        "steps": steps,
        "peak": peak,
        "least_budget": budget.least_budget(need, budget.overhead(program, os.cpu_count() or 1)),
        "unknown_sizes": unknown,
        "notes": notes,
        "path": os.fspath(model) if isinstance(model, str | os.PathLike) else None,
        "inputs": [{"name": program.name(v), "type": _type_text(v, sizes)} for v in fed],
    }


def _input_sizes(
    program: Program, shapes: Mapping[str, interface.Shape], dim_sizes: Mapping[str, int]
) -> tuple[Sizes, list[str]]:
    """Return the sizes of the inputs, and the names of the dims for which 1 was assumed."""
    interface.change_interface(program.model, interface.InterfaceOptions(shapes, dim_sizes))
    sizes, inputs = Sizes(), [v for v in program.inputs if v.info and v.shape is not None]
    for value in inputs:
        assert value.info is not None and value.shape is not None
        for dim, declared in zip(value.shape, declared_dims(value.info.type), strict=True):
            if declared.HasField("dim_value") and declared.dim_value >= 0:
                if isinstance(dim, int) and dim != declared.dim_value:
                    raise InputError(
                        f"input {value.name!r} has the fixed size {dim}, not {declared.dim_value}"
                    )
                sizes.bind([dim], [declared.dim_value])
    assumed = []
    for value in inputs:
        for axis, dim in enumerate(value.shape or ()):
            if (atom := dims.atom_of(dim)) is not None and atom not in sizes.symbols:
                assumed.append(atom.name or f"axis {axis} of {value.name}")
                sizes.bind([dim], [1])
    return sizes, assumed


class _Timeline:
    """A timeline replays a plan without running it, and counts the bytes alive at each step."""

    def __init__(self, program: Program, plan: Plan, sizes: Sizes) -> None:
        self._program, self._plan, self._sizes = program, plan, sizes
        self._piecewise = {segment.spec.piecewise for segment in plan.segments}

    def walk(self, fed: Sequence[Value]) -> tuple[list[Data], Data]:
        name, steps = self._program.name, list[Data]()
        alive = {value: self._sizes(value) for value in fed}
        total, weights = sum(alive.values()), 0
        for number, segment in enumerate(self._plan.segments):
            for step in segment.steps:
                total += self._add(step, alive)
                weights += self._weights_among({*step.loads, *step.task.writes}, alive)
                node = step.task.node
                steps.append(
                    {
                        "node": node.proto.name or name(step.task.writes[0]),
                        "op": node.op,
                        "segment": number,
                        "inputs": [*map(name, step.task.reads)],
                        "outputs": [*map(name, step.task.writes)],
                        "loads": [*map(name, step.loads)],
                        "releases": [*map(name, step.releases)],
                        "bytes": total + self._sizes.scratch_bytes(step.task),
                        "weight_bytes": weights,
                    }
                )
                weights -= self._weights_among(step.releases, alive)
                total -= sum(alive.pop(value) for value in step.releases)
        at = max(range(len(steps)), key=lambda index: steps[index]["bytes"], default=None)
        size = total if at is None else steps[at]["bytes"]
        return steps, {"bytes": size, "step": at, "tensors": self._alive_at(at, fed)}

    def _add(self, step: PlanStep, alive: dict[Value, int]) -> int:
        new = {value: self._loaded(step, value) for value in step.loads}
        new.update((v, self._sizes(v)) for v in step.task.writes)
        alive.update(new)
        return sum(new.values())

    def _loaded(self, step: PlanStep, weight: Value) -> int:
        if step.task in self._piecewise and weight is large_weight(step.task):
            return footprint(step.task, self._sizes, {})[1]
        return self._sizes(weight)

    def _alive_at(self, at: int | None, fed: Sequence[Value]) -> list[Data]:
        alive = {value: self._sizes(value) for value in fed}
        for index, step in enumerate(self._plan.steps()):
            self._add(step, alive)
            if index == at:
                break
            for value in step.releases:
                del alive[value]
        return [self._tensor(*entry) for entry in sorted(alive.items(), key=lambda e: -e[1])]

    def _tensor(self, value: Value, size: int) -> Data:
        return {
            "name": self._program.name(value),
            "kind": self._kind(value),
            "type": _type_text(value, self._sizes),
            "bytes": size,
        }

    def _kind(self, value: Value) -> str:
        return "feed" if value in self._plan.fed else "weight" if weight_of(value) else "result"

    def _weights_among(self, values: Iterable[Value], alive: Mapping[Value, int]) -> int:
        return sum(alive[value] for value in values if self._kind(value) == "weight")


def _type_text(value: Value, sizes: Sizes) -> str:
    shape = sizes.shape(value)
    described = f"{dtype_name(value.dtype)}{'[?]' if shape is None else list(shape)}"
    return described if value.dtype else "?"

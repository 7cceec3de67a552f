"""Work out what a run needs of its memory budget, and keep weights resident in the rest."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.common.errors import BudgetError
from onnxopt.common.units import KIB, MIB, format_size
from onnxopt.ir import Node
from onnxopt.runner import piecewise
from onnxopt.runner.compiling import Compiled, folded_bytes, rewritten_weights
from onnxopt.runner.plan import Plan, SegmentSpec
from onnxopt.runner.program import Program
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, weight_of
from onnxopt.runtime.memory import trim_heap

# What no plan shows, as measured on the benchmark's models: onnxruntime's own tables and code, the
# graph in our form and in its, and a session's threads.
_FIXED, _PER_NODE, _PER_SEGMENT = 24 * MIB, 8 * KIB, 64 * KIB
# Kernels take scratch space and change layouts, in proportion to their results.
_SCRATCH = 0.25
# While onnxruntime rewrites a weight, it holds the old one, the new one and one in between.
_REWRITING = 3
_PACKED = 1.1  # what a resident weight takes, over its size in the file


class Need(NamedTuple):
    size: int
    node: Node | None  # where the peak is; None for the end of the run


def overhead(program: Program) -> int:
    return (
        _FIXED + _PER_NODE * len(program.model.all_nodes()) + _PER_SEGMENT * len(program.segments)
    )


def least_budget(need: Need, overhead: int) -> int:
    """Return the smallest budget that covers the need, rounded up to whole MiB."""
    return -(-(need.size + overhead) // MIB) * MIB


def weight_bytes(spec: SegmentSpec) -> int:
    return sum(tensor.nbytes for value in spec.weights if (tensor := weight_of(value)))


def mapped_bytes(spec: SegmentSpec, sizes: Sizes) -> int:
    """Return the most bytes of a segment's weights that are mapped at one time."""
    if (task := spec.piecewise) is None:
        return weight_bytes(spec)
    return piecewise.footprint(task, sizes(task.writes[0]))


def widened_bytes(task: Task, sizes: Sizes) -> int:
    """Return the size of the float32 copies that CPU kernels make of float16 and 4-bit data."""
    if task.node.op in ("com.microsoft::MatMulBnb4", "com.microsoft::MatMulNBits"):
        return 4 * int(task.node.get("K", 0)) * int(task.node.get("N", 0))
    return sum(2 * sizes(v) for v in (*task.reads, *task.writes) if v.dtype == TensorProto.FLOAT16)


def resident_sizes(spec: SegmentSpec) -> tuple[int, int]:
    """Return the bytes that a resident segment keeps, and the extra bytes that loading takes."""
    sizes, weights = Sizes(), spec.weights
    halves = sum(sizes(value) for value in weights if value.dtype == TensorProto.FLOAT16)
    computed = 2 * halves + folded_bytes(spec, weights)
    # While a weight is packed, the weight itself takes the room that the run has for it.
    loading = computed + (weight_bytes(spec) if spec.piecewise else 0)
    return int((weight_bytes(spec) + computed) * _PACKED), loading


def segment_need(spec: SegmentSpec, sizes: Sizes) -> Need:
    """Return what a segment needs beyond the tensors that are held when it starts."""
    results, task = sizes.peak_bytes(spec.tasks, spec.outputs)
    widened = 0 if spec.piecewise else max(widened_bytes(t, sizes) for t in spec.tasks)
    running = mapped_bytes(spec, sizes) + widened + int(results * (1 + _SCRATCH))
    compiling = _REWRITING * sum(map(sizes, rewritten_weights(spec)))
    if spec.weights and results < weight_bytes(spec):
        heaviest = max(spec.weights, key=sizes)
        task = next(task for task in spec.tasks if heaviest in task.reads)
    return Need(max(running, compiling), task.node if task else None)


def most_needed(plan: Plan, sizes: Sizes, fed_bytes: int) -> Need:
    """Return the peak of a plan, with all that is held then. Unknown sizes count as 0."""
    held, found = fed_bytes, []
    for segment in plan.segments:
        size, node = segment_need(segment.spec, sizes)
        found.append(Need(held + size, node))
        held += sum(map(sizes, segment.spec.outputs)) - sum(map(sizes, segment.releases))
    stored = sum(sizes(v) for v in plan.fetched if v in plan.fed or v.producer is None)
    return max([*found, Need(held + stored, None)], key=lambda need: need.size)  # those are copied


class BudgetLedger:
    """The ledger shares one budget between the runs in flight and the resident segments."""

    def __init__(self, budget: int, program: Program) -> None:
        self._budget, self._overhead = budget, overhead(program)
        self.room = budget - self._overhead
        self._changed = threading.Condition()
        self._reserved: dict[object, int] = {}
        self._resident: dict[SegmentSpec, tuple[Compiled, int]] = {}  # least recently used first
        self.resident_bytes = 0
        self._exclusive = False

    def check(self, need: Need, final: bool) -> None:
        """Raise BudgetError if the need is too large. It is `final` if no step can need more."""
        if need.size > self.room:
            least = least_budget(need, self._overhead)
            place = "its end" if need.node is None else repr(need.node)
            more = "" if final else "; later sizes depend on data, and may need more"
            raise BudgetError(
                f"the memory budget of {format_size(self._budget)} is too small: this run needs "
                f"{least // MIB}MiB, at {place}{more}",
                least,
            )

    @contextmanager
    def reservation(self, size: int, alone: bool) -> Iterator[object]:
        """Reserve bytes, waiting for other runs if need be. A run that may grow runs `alone`."""
        ticket = object()
        with self._changed:
            while self._reserved and (alone or self._exclusive or size > self._free()):
                self._changed.wait()
            self._exclusive = alone
            self.resize(ticket, size)
        try:
            yield ticket
        finally:
            with self._changed:
                del self._reserved[ticket]
                self._changed.notify_all()

    def resize(self, ticket: object, size: int) -> None:
        with self._changed:
            self._reserved[ticket] = max(size, self._reserved.get(ticket, 0))
            while self._resident and self._free() < 0:
                self.resident_bytes -= self._resident.pop(next(iter(self._resident)))[1]
                trim_heap()

    def resident(self, spec: SegmentSpec, build: Callable[[], Compiled]) -> Compiled | None:
        """Return the segment with its weights in memory, or None if there is no room for it."""
        with self._changed:
            if (entry := self._resident.pop(spec, None)) is None:
                if not spec.weights or weight_bytes(spec) > self._free():
                    return None
                kept, loading = resident_sizes(spec)
                if kept + loading > self._free():
                    return None
                entry = build(), kept
                self.resident_bytes += entry[1]
            self._resident[spec] = entry
            return entry[0]

    def _free(self) -> int:
        return self.room - self.resident_bytes - sum(self._reserved.values())

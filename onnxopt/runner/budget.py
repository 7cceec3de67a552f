"""What a run needs of its memory budget, and the weights that stay resident in the rest."""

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
from onnxopt.runner.plan import Interface, Plan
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
    node: Node | None  # at which the most is needed


def overhead(program: Program) -> int:
    nodes = sum(len(graph.nodes()) for graph in program.model.scopes())
    return _FIXED + _PER_NODE * nodes + _PER_SEGMENT * len(program.segments)


def least_budget(need: Need, overhead: int) -> int:
    """In whole MiB."""
    return -(-(need.size + overhead) // MIB) * MIB


def weight_bytes(interface: Interface) -> int:
    return sum(tensor.nbytes for value in interface.weights if (tensor := weight_of(value)))


def mapped_bytes(interface: Interface, sizes: Sizes) -> int:
    """Of weights, at any one time."""
    if (task := interface.piecewise) is None:
        return weight_bytes(interface)
    return piecewise.footprint(task, sizes(task.writes[0]))


def widened_bytes(task: Task, sizes: Sizes) -> int:
    """Of the float32 copies that the CPU's kernels make of float16 and of 4-bit operands."""
    if task.node.op == "com.microsoft::MatMulNBits":
        return 4 * int(task.node.get("K", 0)) * int(task.node.get("N", 0))
    return sum(2 * sizes(v) for v in (*task.reads, *task.writes) if v.dtype == TensorProto.FLOAT16)


def resident_sizes(interface: Interface) -> tuple[int, int]:
    """What a resident segment keeps, and what it takes beyond that and a run's need to load."""
    sizes, weights = Sizes(), interface.weights
    halves = sum(sizes(value) for value in weights if value.dtype == TensorProto.FLOAT16)
    computed = 2 * halves + folded_bytes(interface, weights)
    # While a weight is packed, the weight itself takes the room that the run has for it.
    loading = computed + (weight_bytes(interface) if interface.piecewise else 0)
    return int((weight_bytes(interface) + computed) * _PACKED), loading


def segment_need(interface: Interface, sizes: Sizes) -> Need:
    """Beyond the tensors that are held when it starts."""
    results, task = sizes.rise(interface.tasks, interface.outputs)
    widened = 0 if interface.piecewise else max(widened_bytes(t, sizes) for t in interface.tasks)
    running = mapped_bytes(interface, sizes) + widened + int(results * (1 + _SCRATCH))
    compiling = _REWRITING * sum(map(sizes, rewritten_weights(interface)))
    if interface.weights and results < weight_bytes(interface):
        heaviest = max(interface.weights, key=sizes)
        task = next(task for task in interface.tasks if heaviest in task.reads)
    return Need(max(running, compiling), task.node if task else None)


def most_needed(plan: Plan, sizes: Sizes, fed_bytes: int) -> Need:
    """In any segment, with all that is held during it. Sizes that are not known count as 0."""
    held, found = fed_bytes, []
    for segment in plan.segments:
        size, node = segment_need(segment.interface, sizes)
        found.append(Need(held + size, node))
        held += sum(map(sizes, segment.interface.outputs)) - sum(map(sizes, segment.releases))
    stored = sum(sizes(v) for v in plan.fetched if v in plan.fed or v.producer is None)
    return max([*found, Need(held + stored, None)], key=lambda need: need.size)  # those are copied


class Ledger:
    """Shares one budget between the runs in flight and the resident segments."""

    def __init__(self, budget: int, program: Program) -> None:
        self._budget, self._overhead = budget, overhead(program)
        self.room = budget - self._overhead
        self._changed = threading.Condition()
        self._reserved: dict[object, int] = {}
        self._resident: dict[Interface, tuple[Compiled, int]] = {}  # the least recently used first
        self.resident_bytes = 0
        self._exclusive = False

    def check(self, need: Need, final: bool) -> None:
        """`final` says that no later step can turn out to need more."""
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
        """Waits for other runs where they leave no room. One whose need may grow runs `alone`."""
        ticket = object()
        with self._changed:
            self._changed.wait_for(
                lambda: (
                    not self._reserved
                    or (not alone and not self._exclusive and size <= self._free())
                )
            )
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

    def resident(self, interface: Interface, build: Callable[[], Compiled]) -> Compiled | None:
        """The segment with its weights in memory, if it is there or there is room for it."""
        with self._changed:
            if (entry := self._resident.pop(interface, None)) is None:
                if not interface.weights or weight_bytes(interface) > self._free():
                    return None
                kept, loading = resident_sizes(interface)
                if kept + loading > self._free():
                    return None
                entry = build(), kept
                self.resident_bytes += entry[1]
            self._resident[interface] = entry
            return entry[0]

    def _free(self) -> int:
        return self.room - self.resident_bytes - sum(self._reserved.values())

"""Work out what a run needs of its memory budget."""

from collections.abc import Hashable, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from onnxopt.common.units import KIB, MIB
from onnxopt.ir import Node, Value
from onnxopt.ir.tensor import is_foreign_dtype
from onnxopt.ops import groups
from onnxopt.runner import piecewise, weights
from onnxopt.runner.plan import Plan, SegmentSpec
from onnxopt.runner.program import Program
from onnxopt.runner.scratch import ON_HEAP
from onnxopt.runner.sizes import Sizes, bytes_of
from onnxopt.runner.tasks import stored_tensor, weight_of
from onnxopt.runner.weights import weight_bytes

# What no plan shows, as measured on the benchmark's models: onnxruntime's own tables and code, the
# graph in our form and in its, and a session's threads.
_FIXED, _PER_NODE, _PER_SEGMENT = 23 * MIB, 8 * KIB, 64 * KIB
_PER_SESSION, _PER_THREAD = 256 * KIB, 64 * KIB  # of a session that is not shared
_PER_STEP = 256  # of a plan
_NOT_PAGED = 64 * KIB  # a smaller weight stays on the heap
# Kernels take scratch space and change layouts, in proportion to their results.
_SCRATCH = 0.25
_SMALL_TENSORS = MIB  # each takes more than its elements
# While onnxruntime rewrites a weight, it holds the old one, the new one and one in between.
_REWRITING = 3
# A kernel may take several times its operands from malloc, where the allocator does not see it.
_HEAP_SHARES = dict.fromkeys(ON_HEAP.keys() - groups.REDUCTIONS, 4) | {"Unique": 32}
_PACKED = 1.1  # what a resident weight takes, over its size in the file


class Need(NamedTuple):
    """A need is the `size` in bytes that a run takes at one point, and what it is made of."""

    size: int
    node: Node | None  # where the peak is; None for the end of the run
    outside: int = 0  # the part that no kernel allocates: what is held already, and the weights
    results: int = 0  # the part that the pool's free pages are sure to serve
    heap: int = 0  # the part of `outside` that kernels take from malloc
    share: int = 1  # of the rest, the allocator gives out one part in this many

    @property
    def allowance(self) -> int:
        """Return how much the allocator may give to the kernels."""
        return (self.size - self.outside) // self.share

    def grown(self, wanted: int, limit: int) -> "Need":
        """Return the need for the next try, after a kernel was refused an allowance of `wanted`.

        It allows twice that, as far as `limit` has room. It exceeds the limit only if it must.
        """
        inside = self.share * wanted
        size = max(self.outside + inside, min(self.outside + 2 * inside, limit))
        return self._replace(size=size)


class Forecast(NamedTuple):
    """A forecast has the needs of one run. Unless it is `certain`, they are lower bounds."""

    peak: Need
    segments: list[Need]
    certain: bool


class Footprint(NamedTuple):
    """A footprint is what a session that is kept between runs takes of the budget."""

    kept: int
    loading: int  # beyond that, while it is made


def overhead(program: Program, threads: int) -> int:
    """Return what a runner takes of its budget before any run, and for as long as it lives."""
    graph = _PER_NODE * len(program.model.all_nodes()) + _PER_SEGMENT * len(program.segments)
    pools = len(set(map(partial(_session_key, program), program.segments))) if threads > 1 else 0
    return _FIXED + graph + pools * (threads - 1) * _PER_THREAD + program.copied_bytes


def _session_key(program: Program, segment: range) -> Hashable:
    """Return a key that is equal for the segments that will share a session."""

    def operand(value: Value) -> Hashable:
        if (tensor := stored_tensor(value)) is None or not tensor.is_numeric:
            return None
        return tensor.shape if weight_of(value) else bytes(tensor.payload.read(0, tensor.nbytes))

    tasks = program.tasks[segment.start : segment.stop]
    if any(task.node.op in weights.CONVOLUTIONS for task in tasks):
        return segment
    return tuple((task.node.op, *map(operand, task.reads)) for task in tasks)


def _session_bytes(threads: int) -> int:
    return _PER_SESSION + (threads - 1) * _PER_THREAD


def request_bytes(program: Program, threads: int) -> int:
    """Return what one more request in the cache takes: its plan, and the segments that it cuts."""
    nodes = _PER_NODE // 2 * max(map(len, program.segments), default=0)
    return _PER_STEP * len(program.tasks) + nodes + 2 * _session_bytes(threads)


def least_budget(need: Need, overhead: int) -> int:
    """Return the smallest budget that covers the need, rounded up to whole MiB."""
    return -(-(need.size + overhead) // MIB) * MIB


def held_bytes(contents: Iterable[Any]) -> int:
    """Return what tensors take. onnxruntime copies an array that is not in C's order."""
    total = 0
    for content in contents:
        scattered = type(content) is np.ndarray and not content.flags.c_contiguous
        total += bytes_of(content) * (1 + scattered)
    return total


def resident_footprint(spec: SegmentSpec, program: Program, threads: int) -> Footprint:
    """Return what a segment takes if its weights stay in memory."""
    stored, loaded = weight_bytes(spec.weights), weights.loaded_bytes(spec, spec.weights)
    # Until a weight is packed, it is there as it is stored, or as a fusion has copied it.
    loading = max(loaded, _rewriting_bytes(spec) - loaded)
    kept = int(loaded * _PACKED) + (threads - 1) * _PER_THREAD
    # On a tmpfs, the temporary file with the weights is memory too.
    return Footprint(kept + (0 if program.temporary.on_disk else stored), loading)


def packed_footprint(spec: SegmentSpec, threads: int) -> Footprint:
    """Return what a segment takes between runs if its weights are packed into a file."""
    if spec.piecewise:
        sessions = len(piecewise.bands(spec.piecewise))
        return Footprint(sessions * _session_bytes(threads), _REWRITING * piecewise.BAND)
    constant = weights.packed_weights(spec)
    small = sum(size for value in constant if (size := weight_bytes([value])) < _NOT_PAGED)
    kept = _session_bytes(threads) + _PER_NODE // 2 * len(spec.tasks) + small
    return Footprint(kept, _REWRITING * weights.loaded_bytes(spec, constant))


def _rewriting_bytes(spec: SegmentSpec) -> int:
    """Return what the weights take while a segment is loaded that cannot do without constants."""
    if weights.is_quantized(spec):  # with its file, which may be on a tmpfs
        return (_REWRITING + 1) * weights.loaded_bytes(spec, weights.packed_weights(spec))
    return _REWRITING * weight_bytes(weights.rewritten_weights(spec))


def kernels_need(spec: SegmentSpec, sizes: Sizes, held: int) -> Need:
    """Return what a segment needs beside its weights, if `held` bytes are there when it starts."""
    results, task = sizes.peak_bytes(spec.tasks, spec.outputs)
    widened = max(map(sizes.widened_bytes, spec.tasks))
    # A dtype that numpy lacks is copied twice on its way out.
    copied = sum(2 * sizes(value) for value in spec.outputs if is_foreign_dtype(value.dtype))
    size = held + widened + copied + int(results * (1 + _SCRATCH)) + _SMALL_TENSORS
    share = max((_heap_share(task.node, sizes) for task in weights.all_tasks(spec)), default=1)
    # An operand of unknown size may be a view of an input, which the allocator has not seen either.
    unplanned = (share - 1) * max(map(sizes, spec.inputs), default=0)
    heap, outputs = sizes.heap_bytes(spec.tasks) + unplanned, sum(map(sizes, spec.outputs))
    share = max(share, 1 + any(value.container for value in spec.outputs))  # those are copied out
    return Need(size + unplanned, task.node if task else None, held + heap, outputs, heap, share)


def _heap_share(node: Node, sizes: Sizes) -> int:
    """Return the `Need.share` that leaves room for a kernel's malloc, if no plan can size that."""
    if node.op not in _HEAP_SHARES or (operand := node.input(0)) is None:
        return 1
    return _HEAP_SHARES[node.op] if sizes.known(operand) is None else 1


def segment_need(
    spec: SegmentSpec, sizes: Sizes, held: int, contents: Mapping[Value, Any] | None = None
) -> Need:
    """Return all that a segment needs. Once it is next to run, `contents` has its inputs."""
    if (task := spec.piecewise) is not None:
        others = weight_bytes([v for v in spec.weights if v is not piecewise.large_weight(task)])
        result, piece = piecewise.footprint(task, sizes, contents or {})
        outside = held + others + result
        return Need(outside + piece + _SMALL_TENSORS, task.node, outside)
    need, mapped = kernels_need(spec, sizes, held), weight_bytes(spec.weights)
    node, loading = need.node, _rewriting_bytes(spec)
    if need.size - held - _SMALL_TENSORS < mapped:
        heaviest = max(spec.weights, key=sizes)
        node = next(task.node for task in spec.tasks if heaviest in task.reads)
    size = max(need.size + mapped, held + loading)
    return need._replace(size=size, node=node, outside=need.outside + mapped)


def forecast(plan: Plan, sizes: Sizes, fed_bytes: int) -> Forecast:
    """Return what a plan needs at each segment, with all that is held then."""
    held, needs = fed_bytes, []
    for segment in plan.segments:
        needs.append(segment_need(segment.spec, sizes, held))
        held += sum(map(sizes, segment.spec.outputs)) - sum(map(sizes, segment.releases))
    peak = max([*needs, Need(held + copied_bytes(plan, sizes), None)], key=lambda need: need.size)
    return Forecast(peak, needs, _is_certain(plan, sizes))


def copied_bytes(plan: Plan, sizes: Sizes) -> int:
    """Return the size of the fetched feeds and weights, which the caller gets copies of."""
    return sum(sizes(v) for v in plan.fetched if v in plan.fed or v.producer is None)


def _is_certain(plan: Plan, sizes: Sizes) -> bool:
    results = (value for step in plan.steps() for value in step.task.writes)
    known = all(sizes.known(value) is not None for value in results)
    return known and all(segment.spec.shapes_hold for segment in plan.segments)

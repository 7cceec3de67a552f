"""Compute the bytes of a value from its inferred shape and the sizes that have been seen."""

import math
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Graph, Node, Value, dims
from onnxopt.ir.dims import Atom, Dim, Shape
from onnxopt.ir.tensor import bits, byte_size
from onnxopt.runner.scratch import ON_HEAP, POOLED, WIDENED, Call, Formula, evaluate
from onnxopt.runner.tasks import Task, last_uses, task_of
from onnxopt.runtime.values import is_ort_value

_NOMINAL_BATCH, _NOMINAL_SIZE = 1, 64
_CORES = os.cpu_count() or 1


class Sizes:
    """Calling an instance with a value gives the value's bytes, or 0 if they are not known."""

    def __init__(self, default: int | None = None, threads: int | None = None) -> None:
        self.symbols: dict[Atom, int | None] = {}
        self.seen: dict[Value, tuple[int, ...]] = {}  # shapes of which nothing was inferred
        self._default, self._threads = default, threads or _CORES
        self._atoms: dict[Atom, int | None] = {}
        self._shapes: dict[Shape, tuple[int, ...] | None] = {}

    @classmethod
    def nominal(cls, inputs: Iterable[Value]) -> "Sizes":
        """Return guessed sizes, for choices that are made before any input is seen."""
        sizes = cls(_NOMINAL_SIZE)
        for value in inputs:
            sizes.bind((value.shape or ())[:1], [_NOMINAL_BATCH])
        return sizes

    def bind(self, symbolic: Iterable[Dim], actual: Iterable[int]) -> None:
        """Record the sizes of those dims that are plain symbols."""
        for dim, size in zip(symbolic, actual, strict=False):
            atom = dims.atom_of(dim)
            if atom is None or atom.kind != "symbol" or self.symbols.get(atom, ...) in (size, None):
                continue
            # onnxruntime lets dims of one name differ. Nothing is then known of either.
            self.symbols[atom] = None if atom in self.symbols else size
            self._atoms, self._shapes = {}, {}

    def learn(self, value: Value, content: Any) -> None:
        """Record what a value's content tells of the symbols in its shape and in its items."""
        if isinstance(content, np.ndarray):
            self.bind(value.shape or (), content.shape)
            if value.shape is None:
                self.seen[value] = content.shape
            if value.items is not None and value.items.size == content.size:
                self.bind(value.items.flat, map(int, content.flat))
        elif is_ort_value(content) and content.is_tensor():
            self.bind(value.shape or (), content.shape())

    def shape(self, value: Value) -> tuple[int, ...] | None:
        if value.shape is None:
            return self.seen.get(value)
        if value.shape not in self._shapes:
            sizes = [dims.evaluate(dim, self._symbol, self._atoms) for dim in value.shape]
            known = tuple([max(size, 0) for size in sizes if size is not None])
            self._shapes[value.shape] = known if len(known) == len(sizes) else None
        return self._shapes[value.shape]

    def known(self, value: Value) -> int | None:
        """Return a value's bytes, or None if they are not known."""
        shape = self.shape(value)
        return None if shape is None or not bits(value.dtype) else byte_size(value.dtype, shape)

    def __call__(self, value: Value) -> int:
        return self.known(value) or 0

    def _symbol(self, atom: Atom) -> int | None:
        return self.symbols.get(atom, self._default)

    def peak_bytes(self, tasks: Sequence[Task], kept: Iterable[Value]) -> tuple[int, Task | None]:
        """Return the most that `tasks` take at once, and the task that is most to blame.

        The allocator and malloc each keep what is freed, so their peaks add up.
        """
        pooled, task = self._pooled_peak(tasks, kept)
        heap = self.heap_bytes(tasks)
        if heap > pooled:
            task = max(tasks, key=lambda task: self._heap_scratch(task.node))
        return pooled + heap, task

    def scratch_bytes(self, task: Task) -> int:
        """Return what a task takes while it runs, in its kernel or in its subgraphs."""
        return self._pooled_scratch(task.node) + self._heap_scratch(task.node)

    def heap_bytes(self, tasks: Iterable[Task]) -> int:
        """Return the part of `peak_bytes` that comes from malloc, which no allocator sees."""
        return max((self._heap_scratch(task.node) for task in tasks), default=0)

    def widened_bytes(self, task: Task) -> int:
        """Return the size of the float32 copies that CPU kernels make of float16 and 4-bit data."""
        if formula := WIDENED.get(task.node.op):
            return self._evaluate(formula, task.node)
        halves = (v for v in (*task.reads, *task.writes) if v.dtype == TensorProto.FLOAT16)
        return 2 * sum(map(self, halves))

    def _evaluate(self, formula: Formula, node: Node) -> int:
        return evaluate(formula, Call(node, self.shape, self._threads))

    def _pooled_peak(self, tasks: Sequence[Task], kept: Iterable[Value]) -> tuple[int, Task | None]:
        own = {value for task in tasks for value in task.writes}
        live = most = 0
        peak = tasks[0] if tasks else None
        for task, last in zip(tasks, reversed(list(last_uses(tasks, set(kept)))), strict=True):
            live += sum(map(self, task.writes))
            if (need := live + self._pooled_scratch(task.node)) > most:
                most, peak = need, task
            live -= sum(self(value) for value in last if value in own)
        return most, peak

    def _pooled_scratch(self, node: Node) -> int:
        if formula := POOLED.get(node.op):
            return self._evaluate(formula, node)
        return max(map(self._subgraph_peak, node.subgraphs)) if node.subgraphs else 0

    def _heap_scratch(self, node: Node) -> int:
        if formula := ON_HEAP.get(node.op):
            return self._evaluate(formula, node)
        if not node.subgraphs:
            return 0
        nodes = (inner for graph in node.subgraphs for inner in graph.nodes())
        return max(map(self._heap_scratch, nodes), default=0)

    def _subgraph_peak(self, graph: Graph) -> int:
        tasks = [task_of(node) for node in graph.nodes()]
        return sum(map(self, graph.inputs)) + self._pooled_peak(tasks, graph.outputs)[0]


def bytes_of(content: Any) -> int:
    """Return the size of an array, an OrtValue, or a list or a map, with all that it holds."""
    if isinstance(content, np.ndarray):
        objects = content.flat if content.dtype == object else ()
        return content.nbytes + sum(map(sys.getsizeof, objects))
    if isinstance(content, list):
        return sum(map(bytes_of, content))
    if isinstance(content, dict):
        return sum(map(sys.getsizeof, (content, *content, *content.values())))
    if is_ort_value(content) and content.is_tensor():
        return math.prod(content.shape()) * bits(content.element_type()) // 8
    return 0


def own_symbols(value: Value) -> Iterator[Atom]:
    """Yield the symbols whose size can be read off the value's shape or items."""
    items = () if value.items is None else value.items.flat
    atoms = (dims.atom_of(dim) for dim in (*(value.shape or ()), *items))
    return (atom for atom in atoms if atom is not None and atom.kind == "symbol")

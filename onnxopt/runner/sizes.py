"""Compute the bytes of a value from its inferred shape and the sizes that have been seen."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from onnxopt.ir import Graph, Value, dims
from onnxopt.ir.dims import Atom, Dim, Shape
from onnxopt.ir.tensor import bits, byte_size
from onnxopt.runner.tasks import Task, last_uses, task_of
from onnxopt.runtime.values import is_ort_value

# For the choices that are made before any input is seen: the order, and where segments end.
_NOMINAL_BATCH, _NOMINAL_SIZE = 1, 64


class Sizes:
    """Calling an instance with a value gives the value's bytes, or 0 if they are not known."""

    def __init__(self, default: int | None = None) -> None:
        self.symbols: dict[Atom, int | None] = {}
        self._default = default
        self._atoms: dict[Atom, int | None] = {}
        self._shapes: dict[Shape, tuple[int, ...] | None] = {}

    @classmethod
    def nominal(cls, inputs: Iterable[Value]) -> "Sizes":
        sizes = cls(_NOMINAL_SIZE)
        for value in inputs:
            sizes.bind((value.shape or ())[:1], [_NOMINAL_BATCH])
        return sizes

    def bind(self, symbolic: Iterable[Dim], actual: Iterable[int]) -> None:
        for dim, size in zip(symbolic, actual, strict=False):
            atom = dims.atom_of(dim)
            if atom is None or atom.kind != "symbol" or self.symbols.get(atom, ...) in (size, None):
                continue
            # onnxruntime lets dims of one name differ. Nothing is then known of either.
            self.symbols[atom] = None if atom in self.symbols else size
            self._atoms, self._shapes = {}, {}

    def learn(self, value: Value, content: Any) -> None:
        if isinstance(content, np.ndarray):
            self.bind(value.shape or (), content.shape)
            if value.items is not None and value.items.size == content.size:
                self.bind(value.items.flat, map(int, content.flat))
        elif is_ort_value(content) and content.is_tensor():
            self.bind(value.shape or (), content.shape())

    def shape(self, value: Value) -> tuple[int, ...] | None:
        if value.shape is None:
            return None
        if value.shape not in self._shapes:
            sizes = [dims.evaluate(dim, self._symbol, self._atoms) for dim in value.shape]
            known = tuple([max(size, 0) for size in sizes if size is not None])
            self._shapes[value.shape] = known if len(known) == len(sizes) else None
        return self._shapes[value.shape]

    def known(self, value: Value) -> int | None:
        shape = self.shape(value)
        return None if shape is None or not bits(value.dtype) else byte_size(value.dtype, shape)

    def __call__(self, value: Value) -> int:
        return self.known(value) or 0

    def _symbol(self, atom: Atom) -> int | None:
        return self.symbols.get(atom, self._default)

    def peak_bytes(self, tasks: Sequence[Task], kept: Iterable[Value]) -> tuple[int, Task | None]:
        """Return the most that the results of `tasks` take at once, and the task at that peak."""
        own = {value for task in tasks for value in task.writes}
        live = most = 0
        peak = tasks[0] if tasks else None
        for task, last in zip(tasks, reversed(list(last_uses(tasks, set(kept)))), strict=True):
            live += sum(map(self, task.writes))
            if (need := live + self.scratch_bytes(task)) > most:
                most, peak = need, task
            live -= sum(self(value) for value in last if value in own)
        return most, peak

    def scratch_bytes(self, task: Task) -> int:
        """Return what a task takes while it runs: in subgraphs, or for ConvTranspose's columns."""
        if task.node.op == "ConvTranspose":
            image, weight = (task.node.operand(position) for position in (0, 1))
            if (shape := self.shape(image)) and len(shape) > 2 and shape[1]:
                return self(weight) // shape[1] * math.prod(shape[2:])
        return max(map(self._of_subgraph, task.node.subgraphs), default=0)

    def _of_subgraph(self, graph: Graph) -> int:
        tasks = [task_of(node) for node in graph.nodes()]
        return sum(map(self, graph.inputs)) + self.peak_bytes(tasks, graph.outputs)[0]


def bytes_of(content: Any) -> int:
    """Return the size of an array, an OrtValue, or a list of those."""
    if isinstance(content, np.ndarray):
        return content.nbytes
    if isinstance(content, list):
        return sum(map(bytes_of, content))
    if is_ort_value(content) and content.is_tensor():
        return math.prod(content.shape()) * bits(content.element_type()) // 8
    return 0


def own_symbols(value: Value) -> Iterator[Atom]:
    """Yield the symbols whose size can be read off the value's shape or items."""
    items = () if value.items is None else value.items.flat
    atoms = (dims.atom_of(dim) for dim in (*(value.shape or ()), *items))
    return (atom for atom in atoms if atom is not None and atom.kind == "symbol")

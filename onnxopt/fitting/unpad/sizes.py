"""Take sizes for equal if the graph broadcasts them against each other.

Inference keeps the batch sizes of the ids and of the mask apart, since either may be 1. To find the
tokens in each tensor, it is enough to know that both mean the same axis.
"""

import math
from collections.abc import Iterator

from onnxopt.analysis.demand import exact_shape, lanes
from onnxopt.ir import Graph, Value, dims
from onnxopt.ir.dims import Atom, Dim, Polynomial, Shape
from onnxopt.ops.facts import known_items
from onnxopt.ops.info import Flow


class LooseSizes:
    """Each set of sizes that meet in a broadcast has one of them stand for all."""

    def __init__(self, graph: Graph) -> None:
        self._stands_for: dict[Atom, Dim] = {}
        atoms, meetings = _atoms(graph), dict.fromkeys(_meetings(graph))
        for is_first_round in (True, False):
            for atom in atoms:
                if atom not in self._stands_for and (simpler := self._simpler(atom)) is not None:
                    self._stands_for[atom] = simpler
            for sizes in meetings:
                self._unite(sizes)
            # A Reshape may take a size from another input, and only a later broadcast shows that
            # the two are equal. Its -1 may have been taken for a size that it meets, so start anew.
            if is_first_round:
                self._stands_for = dict(self._left_overs(graph))
        self._known: dict[Dim, Dim] = {}
        self._shapes: dict[Value, Shape] = {}

    def of(self, size: Dim) -> Dim:
        if size not in self._known:
            self._known[size] = self._resolved(size)
        return self._known[size]

    def shape(self, value: Value) -> Shape:
        if value not in self._shapes:
            self._shapes[value] = tuple(map(self.of, exact_shape(value)))
        return self._shapes[value]

    def _resolved(self, size: Dim) -> Dim:
        known = self._stands_for
        return dims.substituted(size, lambda a: self._resolved(known[a]) if a in known else None)

    def _left_overs(self, graph: Graph) -> Iterator[tuple[Atom, Dim]]:
        """Yield the size that the -1 of each Reshape stands for, where inference did not see it."""
        for node in (node for node in graph.nodes() if node.op == "Reshape" and not node.frozen):
            before, after, target = node.operand(0).shape, node.output.shape, node.input(1)
            items = None if target is None else known_items(target)
            if before is None or after is None or items is None or -1 not in (sizes := [*items]):
                continue
            axis = sizes.index(-1)
            atom, others = dims.atom_of(after[axis]), (*after[:axis], *after[axis + 1 :])
            if atom is None or any(atom in dims.atoms_in(size) for size in before):
                continue
            size = dims.quotient(*(self._resolved(dims.product(x)) for x in (before, others)))
            if size is not None and atom not in dims.atoms_in(size):
                self._stands_for[atom] = size
                yield atom, size

    def _simpler(self, atom: Atom) -> Dim | None:
        if atom.low >= 0 and atom.high <= 1:  # such as the one token that a slice takes
            return 1
        if atom.kind == "broadcast":
            return self._unite(atom.arguments)
        if atom.kind == "unless_empty":
            return self._unite(atom.arguments[1:])
        if atom.kind == "floordiv":
            return dims.quotient(*map(self._resolved, atom.arguments))
        return atom.arguments[0] if atom.kind == "nonzero_or" else None

    def _unite(self, sizes: tuple[Dim, ...]) -> Dim:
        """Let one size stand for all: a sum such as past + sequence, or else the oldest symbol."""

        def age(size: Dim) -> int:
            return -1 if (atom := dims.atom_of(size)) is None else atom.serial

        found = [size for size in map(self._resolved, sizes) if size != 1]
        first = min(found, key=age, default=1)
        for size in (size for size in found if isinstance(size, Polynomial)):
            factor = math.gcd(*size.terms.values())  # such as heads that are merged into the batch
            atom, other = dims.atom_of(dims.floordiv(size, factor)), dims.quotient(first, factor)
            if atom and isinstance(other, Polynomial) and atom not in dims.atoms_in(other):
                self._stands_for[atom] = other
        return first


def _atoms(graph: Graph) -> list[Atom]:
    """Return all that the graph's sizes are made of, each after its arguments."""
    pending = list({size for value in graph.values() for size in value.shape or ()})
    atoms: set[Atom] = set()
    while pending:
        new = set(dims.atoms_in(pending.pop())) - atoms
        atoms |= new
        pending += (argument for atom in new for argument in atom.arguments)
    return sorted(atoms, key=lambda atom: atom.serial)


def _meetings(graph: Graph) -> Iterator[tuple[Dim, ...]]:
    """Yield the sizes that a node needs to be equal or 1. No shape shows it if one is above 1."""
    for node in (node for node in graph.nodes() if len(node.inputs) > 1):
        for axes, _, flow in lanes(node):
            if flow in (Flow.ROWS, Flow.BROADCAST):
                yield tuple(exact_shape(node.operand(at))[axis] for at, axis in axes.items())

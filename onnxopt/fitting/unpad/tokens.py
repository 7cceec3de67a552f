"""Find the tokens that a mask speaks of, in every tensor of the main graph."""

from collections.abc import Collection
from functools import cache

from onnxopt.analysis.costs import multiply_adds
from onnxopt.analysis.demand import Crossing, Part, Site, complete, cross, lanes
from onnxopt.fitting.unpad.sizes import LooseSizes
from onnxopt.ir import Node, Value
from onnxopt.ir.dims import Dim, Polynomial, atoms_in, quotient
from onnxopt.ops import groups
from onnxopt.ops.axes import mixed_axes
from onnxopt.ops.microsoft.attention import POSITIONS
from onnxopt.ops.microsoft.normalizations import EMBEDDING

# These hand a mask on from any operand. Other ops do so only from their first.
_COMBINING = groups.ELEMENTWISE | {"Concat", "ScatterND"}
_HANDING_ON = groups.MOVING | {"Einsum", "GatherElements", "GatherND", "Pad", "Trilu"}


def mask_values(mask: Value) -> dict[Value, None]:
    """Return, in order, the mask and the values that are made of it position by position."""
    found = {mask: None}
    for node in mask.graph.nodes():
        operands = node.inputs if node.op in _COMBINING else node.inputs[: node.op in _HANDING_ON]
        if any(value in found for value in operands):
            found.update(dict.fromkeys(node.results()))
        elif node.op in EMBEDDING and node.input(7) in found and all(node.outputs[:1]):
            # Its second result counts the mask's ones.
            found.update(dict.fromkeys(filter(None, node.outputs[1:2])))
    return found


def masked_operand(node: Node) -> Value | None:
    """Return the operand by which an attention learns of a mask, if the node is one."""
    if node.frozen:
        return None
    if (at := POSITIONS.get(node.op)) is not None:
        return node.input(at.mask) or node.input(at.bias)
    position = {"Attention": 3, "Softmax": 0}.get(node.op)
    return None if position is None else node.input(position)


def is_batch_first(part: Part) -> bool:
    batch, sequence = part[0], part[-1]
    return (
        batch.axis < sequence.axis
        or (batch.axis == sequence.axis and sequence.inner == 1)
        or len(part) == 1
    )


class Tokens:
    """The tokens lie in a tensor as a part with a site for the batch and one for the sequence.

    The site for the batch is left out if the mask always has one row. A sequence that is longer
    or shorter than the mask, as with a cache, ends where the mask ends.
    """

    def __init__(self, mask: Value) -> None:
        self.mask, self.graph = mask, mask.graph
        self.sizes, self.masks = LooseSizes(mask.graph), mask_values(mask)
        self.parts: dict[Value, list[Part]] = {}
        self._crossed: set[tuple[Node, bool, int, Part]] = set()
        self._lanes = cache(lanes)  # each operand of a wide Concat asks for them
        rows, length = self.sizes.shape(mask)
        self.has_batch = rows != 1
        self._spread(mask, (Site(0, rows), Site(1, length))[not self.has_batch :])
        # No axis map leads from the mask to these, as where it is read by computed indices. So
        # it is only supposed that their keys are its tokens, and the lengths must bear that out.
        self.supposed: list[Value] = []
        for node in self.graph.nodes():
            value = masked_operand(node)
            is_new = value in self.masks and value not in self.parts
            if is_new and value and value.shape and (part := self._keys(node, value, rows)):
                if isinstance(extra := part[-1].size - length, int) and extra:
                    continue  # the model adds tokens of its own, on a side that is not known
                self.supposed.append(value)
                self._spread(value, part)
        # The values that come after a product of tokens. The mask can be used before them all.
        self.late: set[Value] = set()
        self.holders: dict[Dim, dict[Dim, tuple[Value, int]]] = {}  # by loose and by exact size
        self._divide()

    def cross(self, node: Node, position: int, part: Part, *, from_result: bool) -> Crossing | None:
        shape = self.sizes.shape
        return cross(node, position, part, shape, from_result=from_result, lanes_of=self._lanes)

    @property
    def masks_attention(self) -> bool:
        return any(masked_operand(node) in self.masks for node in self.graph.nodes())

    def has_size(self, size: Dim) -> bool:
        """Return whether a size follows from the shapes of values that are not late."""
        return size in self.holders or all(
            Polynomial({(x,): 1}) in self.holders for x in atoms_in(size)
        )

    def can_spread(self, value: Value, part: Part) -> bool:
        """Return whether flags for the tokens can be laid out as they lie in a value.

        For that the tokens share an axis only with each other, or with a fixed number.
        """
        shape = self.sizes.shape(value)
        if not all(self.has_size(site.size) for site in part):
            return False
        if len(part) == 2 and part[0].axis == part[1].axis:
            return part[0].size * part[1].size == shape[part[0].axis]
        return all(isinstance(quotient(shape[site.axis], site.size), int) for site in part)

    def has_early_shape(self, node: Node) -> bool:
        """Return whether the node is a Shape whose sizes can all be read off other values."""
        if node.op != "Shape" or node.frozen or node.output.items is None:
            return False
        return all(self.has_size(self.sizes.of(size)) for size in node.output.items.flat)

    def _keys(self, node: Node, value: Value, rows: Dim) -> Part | None:
        """Return where an attention's keys would be, given that the batch comes first."""
        shape = self.sizes.shape(value)
        last = len(shape) - 1
        if last < 1 or (node.op == "Softmax" and [*mixed_axes(node)] != [last]):
            return None
        if not self.has_batch:
            return (Site(last, shape[last]),)
        merged, batch = shape[0], rows  # the heads may be merged into the batch
        if isinstance(merged, Polynomial) and len(merged.terms) == 1:
            ((atoms, heads),) = merged.terms.items()
            batch = Polynomial({atoms: 1})
        elif isinstance(merged, int) and isinstance(rows, int) and rows and merged % rows == 0:
            heads = merged // rows
        else:
            return None
        return Site(0, batch, heads), Site(last, shape[last])

    def _spread(self, start: Value, part: Part) -> None:
        """Follow a part in both directions, wherever the axis maps lead."""
        pending = [(start, part)]
        while pending:
            value, part = pending.pop()
            if value.const is not None or part in self.parts.setdefault(value, []):
                continue
            self.parts[value].append(part)
            ends = [(node, False, position) for node, position in value.uses]
            if (source := value.producer) is not None:
                ends.append((source, True, source.outputs.index(value)))
            for node, is_result, position in ends:
                is_new = (node, is_result, position, part) not in self._crossed
                if is_new and node.graph is self.graph:
                    found = self.cross(node, position, part, from_result=is_result)
                    pending += self._reached(node, found) if found else ()

    def _reached(self, node: Node, crossing: Crossing) -> list[tuple[Value, Part]]:
        reached = []
        for is_result, values in ((False, node.inputs), (True, node.outputs)):
            for position, sites in crossing[is_result].items():  # type: ignore[union-attr]
                if (part := complete(sites)) and (value := values[position]):
                    self._crossed.add((node, is_result, position, part))
                    reached.append((value, part))
        return reached

    def _divide(self) -> None:
        """Find the late values, and for each size the early ones that have it."""
        self._hold(self.graph.inputs)
        of_inputs, measured = set(self.holders), set[Value]()
        for node in self.graph.nodes():
            is_product = multiply_adds(node) != 0 and any(v in self.parts for v in node.results())
            if not self.late.isdisjoint(node.reads()):
                (measured if self.has_early_shape(node) else self.late).update(node.results())
            elif is_product:
                self.late.update(node.results())
            elif not measured.isdisjoint(node.reads()):  # it will be made of the holders' sizes
                measured.update(node.results())
            else:
                self._hold(node.results(), of_inputs)

    def _hold(self, values: list[Value], settled: Collection[Dim] = ()) -> None:
        for value in values:
            for axis, size in enumerate(value.shape or ()):
                if not isinstance(loose := self.sizes.of(size), int) and loose not in settled:
                    self.holders.setdefault(loose, {}).setdefault(size, (value, axis))

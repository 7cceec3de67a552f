"""Prove that a tensor which was folded to the size of the batch holds the same for each sample."""

import math

from onnxopt.fitting.batch.lanes import lanes_of
from onnxopt.fitting.batch.places import Place, places_at, shape_of
from onnxopt.ir import Tensor, Value

_Claim = tuple[Value, Place]  # that the tensor does not vary along the batch at this place


class Uniformity:
    """A uniformity proves claims about tensors from those that they are made of, each only once."""

    def __init__(self, batch: int) -> None:
        self._batch, self._known = batch, dict[_Claim, bool]()

    def holds(self, value: Value, place: Place) -> bool:
        """Return whether the tensor is sure not to vary along the batch at this place."""
        known, pending = self._known, [(value, place)]
        while pending:  # a chain of nodes may be too long for recursion
            if (claim := pending.pop()) in known:
                continue
            proofs = self._proofs(*claim)
            if unsettled := [step for proof in proofs for step in proof if step not in known]:
                pending += [claim, *unsettled]
            else:
                known[claim] = any(all(known[step] for step in proof) for proof in proofs)
        return known[value, place]

    def _proofs(self, value: Value, place: Place) -> list[list[_Claim]]:
        """Return each list of other claims that would prove this one. An empty list always does."""
        if self._batch == 1 or (size := shape_of(value)[place.axis]) == 1:
            return [[]]
        node, offset = value.producer, place.offset(shape_of(value))
        if value.const is not None:
            return [[]] if isinstance(offset, int) and self._repeats(value.const, offset) else []
        if node is None or any(v.shape is None for v in (*node.operands(), *node.results())):
            return []
        if node.op == "ConstantOfShape":
            return [[]]
        if node.op in ("Flatten", "Reshape"):
            x = node.operand(0)
            return [[(x, before)] for before in places_at(offset, shape_of(x), self._batch)]
        if node.op == "Tile" and shape_of(node.operand(0))[place.axis] == 1:
            return [[]]
        proofs = (
            [(node.operand(p), place._replace(axis=axis)) for p, axis in lane.operands.items()]
            for lane in (lanes_of(node) if node.inputs else ())
            if lane.results.get(node.outputs.index(value)) == place.axis
        )
        return [p for p in proofs if all(shape_of(x)[at.axis] in (1, size) for x, at in p)]

    def _repeats(self, tensor: Tensor, offset: int) -> bool:
        if not tensor.is_numeric or not math.prod(tensor.shape):
            return False
        samples = tensor.numpy().reshape(offset, self._batch, -1)
        return len({samples[:, index].tobytes() for index in range(self._batch)}) == 1

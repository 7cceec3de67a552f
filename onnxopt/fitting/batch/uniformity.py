"""Prove that a tensor which was folded to the size of the batch holds the same for each sample."""

import math

from onnxopt.fitting.batch.lanes import lanes_of
from onnxopt.fitting.batch.places import Place, places_at, shape_of
from onnxopt.ir import Tensor, Value


class Uniformity:
    def __init__(self, batch: int) -> None:
        self._batch, self._known = batch, dict[tuple[Value, Place], bool]()

    def holds(self, value: Value, place: Place) -> bool:
        """Return whether the tensor is sure not to vary along the batch at this place."""
        if self._batch == 1 or shape_of(value)[place.axis] == 1:
            return True
        if (value, place) not in self._known:
            self._known[value, place] = self._prove(value, place)
        return self._known[value, place]

    def _prove(self, value: Value, place: Place) -> bool:
        node, offset = value.producer, place.offset(shape_of(value))
        if value.const is not None:
            return isinstance(offset, int) and self._repeats(value.const, offset)
        if node is None or any(v.shape is None for v in (*node.operands(), *node.results())):
            return False
        if node.op == "ConstantOfShape":
            return True
        if node.op in ("Flatten", "Reshape"):
            source = node.operand(0)
            places = places_at(offset, shape_of(source), self._batch)
            return any(self.holds(source, before) for before in places)
        if node.op == "Tile" and shape_of(node.operand(0))[place.axis] == 1:
            return True
        index, size = node.outputs.index(value), shape_of(value)[place.axis]
        return any(
            all(
                shape_of(node.operand(position))[axis] in (1, size)
                and self.holds(node.operand(position), place._replace(axis=axis))
                for position, axis in lane.operands.items()
            )
            for lane in (lanes_of(node) if node.inputs else ())
            if lane.results.get(index) == place.axis
        )

    def _repeats(self, tensor: Tensor, offset: int) -> bool:
        if not tensor.is_numeric or not math.prod(tensor.shape):
            return False
        samples = tensor.numpy().reshape(offset, self._batch, -1)
        return len({samples[:, index].tobytes() for index in range(self._batch)}) == 1

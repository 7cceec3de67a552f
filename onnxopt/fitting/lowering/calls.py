"""Hold a node as an older version of its op would take it, without changing the node yet."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from onnxopt.ir import Node, Tensor, Value
from onnxopt.ir.schemas import schema_of
from onnxopt.ir.tensor import LARGE, Array
from onnxopt.ops.facts import is_static


class InexpressibleError(Exception):
    """The older version cannot take the node as it is. The text completes a sentence about it."""


def require(condition: object, reason: str) -> None:
    if not condition:
        raise InexpressibleError(reason)


def constant_array(value: Value | None) -> Array | None:
    """Return the content of a small operand, if it is the same on every run."""
    if value is None:
        return None
    if value.const is not None:
        return value.const.numpy() if value.const.is_real and value.const.size <= LARGE else None
    if value.items is not None and is_static(value.items.reshape(-1).tolist()):
        return np.array(value.items.tolist(), np.int64)
    return None


class Call:
    """A call is a draft of a node: its op, operands, attributes and results."""

    def __init__(self, node: Node) -> None:
        self.node, self.op = node, node.op
        self.inputs, self.outputs = list(node.inputs), list(node.outputs)
        self.attributes = dict(node.attributes)

    def get(self, name: str) -> Any:
        """Return an attribute, or else its default at the node's own opset, or else None."""
        schema = schema_of(self.node)
        attribute = self.attributes.get(name)
        if attribute is None and schema is not None and name in schema.attributes:
            attribute = schema.attributes[name].default_value
        if attribute is None or not attribute.name:
            return None
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def set(self, name: str, value: Any) -> None:
        self.attributes[name] = helper.make_attribute(name, value)

    def pop(self, name: str) -> Any:
        value = self.get(name)
        self.attributes.pop(name, None)
        return value

    def input(self, position: int) -> Value | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def constant(self, position: int) -> list[Any]:
        """Return the elements of an operand that must be a constant. An absent one has none."""
        if (value := self.input(position)) is None or value.shape == (0,):
            return []
        if (array := constant_array(value)) is None:
            raise InexpressibleError(f"needs {value.name!r} to be a constant")
        return list(array.reshape(-1).tolist())

    def set_operand(self, position: int, array: Array | None) -> None:
        """Make an operand a new constant, or leave it out."""
        graph = self.node.graph
        self.inputs += [None] * (position + 1 - len(self.inputs))
        self.inputs[position] = None
        if array is not None:
            tensor = Tensor.from_array(array, graph.model.vault)
            self.inputs[position] = graph.add_constant(tensor, f"{self.node.output.name}/constant")

    def rank(self, value: Value | None = None) -> int:
        """Return the rank of a value, by default of the first operand."""
        value = value or self.node.operand(0)
        if value.shape is None:
            raise InexpressibleError(f"needs the rank of {value.name!r}, which is not known")
        return len(value.shape)

    def spread(self, items: Sequence[Any], axes: Sequence[int], others: Sequence[Any]) -> list[Any]:
        """Return one or two items for every axis, from those of `axes` and the `others`."""
        rank = len(others)
        if len(items) % len(axes) or not all(-rank <= axis < rank for axis in axes):
            raise InexpressibleError("has axes that do not fit its operands")
        full = list(others) * (len(items) // len(axes))
        for index, item in enumerate(items):
            full[index // len(axes) * rank + axes[index % len(axes)] % rank] = item
        return full

    def apply(self) -> None:
        """Make the node what this draft says."""
        node = self.node
        node.op, node.proto.op_type = self.op, self.op.rpartition("::")[2]
        node.graph.set_inputs(node, self.inputs)
        node.outputs = self.outputs
        for attribute in [a for a in node.proto.attribute if a.name not in self.attributes]:
            node.proto.attribute.remove(attribute)
        node.bind_attributes(None)
        for name, attribute in self.attributes.items():
            if node.attributes.get(name) != attribute:
                node.set_attribute(attribute)

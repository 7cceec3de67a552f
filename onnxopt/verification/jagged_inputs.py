"""Inputs that a jagged op accepts. Random lengths would never sum to the number of values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from onnxopt.ir import Array, Model, Node, Value
from onnxopt.jagged.linking import our_nodes
from onnxopt.jagged.schemas import permuting_op
from onnxopt.passes.constants import constant_of
from onnxopt.shapes.inference import ANONYMOUS

_ROWS, _KEYS, _BATCH = 97, 4, 3


@dataclass(frozen=True)
class JaggedInput:
    """The operands of a node that reads its lengths and values from the model's inputs."""

    axis: int
    fed: Mapping[str, str]  # the model's input for each role that has one
    constants: Mapping[str, Array]
    layout: Sequence[int] | None  # what a Reshape makes of the lengths on their way
    least: tuple[int, int]  # keys and samples, to cover the constant indices of all nodes

    def leading_sizes(self, lengths_rank: int) -> dict[tuple[str, int], int]:
        """Sizes that suit the node, by input and axis, for those of its dims that are dynamic."""
        batch_sizes, (keys, batch) = self.constants.get("batch_sizes"), self.least
        # A constant total is right at least where every key is taken once.
        rows = int(self.constants["total"].sum()) if "total" in self.constants else _ROWS
        sizes = {("values", 0): rows, ("weights", 0): rows, ("batch_sizes", 0): keys}
        if batch_sizes is not None:
            sizes["lengths", 0] = int(batch_sizes.sum())
        elif "batch_sizes" in self.fed:
            sizes["lengths", 0] = keys * batch
        elif self.layout is None:
            sizes |= {("lengths", 0): keys, ("lengths", 1): batch}
        elif lengths_rank == 1:
            sizes["lengths", 0] = math.prod(
                size if size > 0 else other
                for size, other in zip(self.layout, self.least, strict=False)
            )
        return {(self.fed[r], axis): size for (r, axis), size in sizes.items() if r in self.fed}

    def fill(self, feed: dict[str, Any], filled: set[str], random: np.random.Generator) -> None:
        """Rewrite the contents, but for the inputs that another node has `filled` already."""

        def put(role: str, content: Any) -> None:
            if (name := self.fed.get(role)) is not None and name not in filled:
                filled.add(name)
                feed[name] = np.asarray(content, feed[name].dtype).reshape(feed[name].shape)

        def get(role: str) -> Any:
            return feed[self.fed[role]] if role in self.fed else self.constants.get(role)

        def shares(total: int, role: str) -> Array:
            return random.multinomial(total, random.dirichlet(np.ones(get(role).size)))

        put("lengths", shares(len(get("values")), "lengths"))
        lengths = get("lengths").reshape(self.layout or get("lengths").shape)
        if "batch_sizes" in self.fed:
            put("batch_sizes", shares(lengths.size, "batch_sizes"))
        if (batch_sizes := get("batch_sizes")) is None:
            groups = list(np.moveaxis(lengths, self.axis, 0))
        else:
            groups = np.split(lengths, np.cumsum(batch_sizes)[:-1])
        if "indices" in self.fed:
            put("indices", random.integers(0, len(groups), get("indices").size))
        if (order := get("indices")) is not None:
            put("total", sum(groups[index].sum() for index in order))
            put("total_samples", sum(groups[index].size for index in order))


def find_jagged_inputs(model: Model) -> list[JaggedInput]:
    nodes, highest = [node for node in our_nodes(model) if permuting_op(node)], [-1, -1]
    for node in nodes:
        if (order := _constant(node.operand(0))) is not None and order.dtype.kind == "i":
            axis = permuting_op(node).axis
            highest[axis] = max(highest[axis], int(order.max(initial=-1)))
    least = highest[0] + 1 or _KEYS, max(highest[1] + 1, _BATCH)
    found = (_describe(node, model, least) for node in nodes)
    return [entry for entry in found if {"lengths", "values"} <= set(entry.fed)]


def _describe(node: Node, model: Model, least: tuple[int, int]) -> JaggedInput:
    op = permuting_op(node)
    fed, constants, layout = {}, {}, None
    for role, value in zip(("indices", *op.inputs[1:]), node.inputs, strict=False):
        while value and value.producer and value.producer.op in ("Cast", "Identity", "Reshape"):
            if role == "lengths" and value.producer.op == "Reshape" and layout is None:
                target = _constant(value.producer.input(1))
                layout = None if target is None else target.tolist()
            value = value.producer.operand(0)
        if value in model.graph.inputs and value is not None and value.stored is None:
            fed[role] = value.name
        elif (
            role in ("indices", "batch_sizes", "total") and (array := _constant(value)) is not None
        ):
            constants[role] = array
    return JaggedInput(op.axis, fed, constants, layout, least)


def _constant(value: Value | None) -> Array | None:
    tensor = None if value is None else constant_of(value)
    return None if tensor is None else tensor.numpy()


def with_fitting_dims(
    inputs: Sequence[ValueInfoProto], jagged: Sequence[JaggedInput]
) -> list[ValueInfoProto]:
    """A copy of the inputs, with the dims that the nodes care about made static."""
    copies = {info.name: ValueInfoProto(name=info.name, type=info.type) for info in inputs}
    shapes = {
        name: info.type.tensor_type.shape.dim
        for name, info in copies.items()
        if info.type.tensor_type.HasField("shape")
    }
    for entry in jagged:
        rank = len(shapes.get(entry.fed["lengths"], ()))
        for (name, axis), size in entry.leading_sizes(rank).items():
            if axis >= len(shapes.get(name, ())):
                continue
            dim = shapes[name][axis]
            if not dim.HasField("dim_value") or dim.dim_value < 0:
                label = None if dim.dim_param in ANONYMOUS else dim.dim_param
                dim.dim_value = size
                for other in (d for shape in shapes.values() for d in shape):
                    if other.dim_param == label:
                        other.dim_value = size
    return list(copies.values())

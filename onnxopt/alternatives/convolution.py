"""Read a convolution, and build the changes of shape that its other forms need."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value
from onnxopt.ops.sizes import size_along, vector
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import FLOAT

_FIRST_OPSET = 11  # from which Pad and Slice take sizes that are found at run time
_LARGEST_WEIGHT = 64 * MIB


@dataclass(frozen=True)
class Convolution:
    """This is a float32 Conv or ConvTranspose with finite constant weights and explicit pads."""

    x: Value
    weight: Value
    bias: Value | None
    sizes: tuple[int, ...]  # of the weight
    group: int
    strides: list[int]
    dilations: list[int]
    pads: list[int]

    @classmethod
    def of(cls, node: Node) -> "Convolution | None":
        weight = node.operand(1).const
        if weight is None or weight.dtype != FLOAT or not 0 < weight.nbytes <= _LARGEST_WEIGHT:
            return None
        if node.graph.opset < _FIRST_OPSET or node.get("auto_pad", "NOTSET") != "NOTSET":
            return None
        axes = len(weight.shape) - 2
        strides, dilations = node.get("strides", [1] * axes), node.get("dilations", [1] * axes)
        pads, group = node.get("pads", [0] * 2 * axes), node.get("group", 1)
        if not 0 < axes == len(strides) == len(dilations) == len(pads) / 2:
            return None
        # An infinite weight makes NaN of the zeros that one form pads with and another skips.
        if min(strides + dilations) < 1 or min(pads) < 0 or not np.isfinite(weight.numpy()).all():
            return None
        x, bias = node.operand(0), node.input(2)
        return cls(x, node.operand(1), bias, weight.shape, group, strides, dilations, pads)

    @property
    def kernel(self) -> tuple[int, ...]:
        return self.sizes[2:]

    def last_output_size(self, graph: Builder) -> Value:
        """Build the size of a Conv's result along its last axis, for a stride of 1."""
        axes = len(self.kernel)
        reach = self.dilations[-1] * (self.kernel[-1] - 1)
        change = self.pads[axes - 1] + self.pads[-1] - reach
        return graph.Add(size_along(graph, self.x, axes + 1), graph.integers([change]))


def reshape(graph: Builder, x: Value, *sizes: int | Value) -> Value:
    """Reshape `x`. Only the batch may be empty, so that is the size to leave to a -1."""
    return graph.Reshape(x, vector(graph, *sizes))


def convolve(graph: Builder, x: Value, weight: Value, bias: Value | None, **given: Any) -> Value:
    """Build a Conv with these `pads`. One along a single axis is written with a height of 1."""
    if len(given["pads"]) > 2:
        return graph.Conv(x, weight, bias, **given)
    first, last = given.pop("pads")
    given |= {name: [1, *sizes] for name, sizes in given.items() if isinstance(sizes, list)}
    x, weight = (graph.Unsqueeze(value, axes=[2]) for value in (x, weight))
    return graph.Squeeze(graph.Conv(x, weight, bias, pads=[0, first, 0, last], **given), axes=[2])

"""Propose forms that reach a runtime's kernels for blocks of channels, or that stay in them.

Those kernels take images only, and each op that they lack costs a change of layout on both sides.
"""

import numpy as np

from onnxopt.alternatives.convolution import Convolution, convolve
from onnxopt.ir import Array, Node, Value
from onnxopt.ops import groups
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    FLOAT,
    either_order,
    same_shape,
    single_use_producer,
    sole_user,
    source,
)
from onnxopt.rewrite.rules import Stage, rule


@rule("Conv", exact=False, stage=Stage.TUNE)
def conv_1d_as_2d(node: Node, graph: Builder) -> Value | None:
    """Conv(x, w) = Squeeze(Conv(Unsqueeze(x), Unsqueeze(w))), with a height of 1"""
    conv = Convolution.of(node)
    if conv is None or len(conv.kernel) != 1:
        return None
    sizes = {"strides": conv.strides, "dilations": conv.dilations, "pads": conv.pads}
    return convolve(graph, conv.x, conv.weight, conv.bias, group=conv.group, **sizes)


@rule("Add", "Mul", exact=False, stage=Stage.TUNE)
def scale_as_conv(node: Node, graph: Builder) -> Value | None:
    """x * s + t = Conv(x, s, t), depthwise with a kernel of 1, behind a convolution"""
    if (found := _with_channel_constant(node)) is None:
        return None
    x, last = found
    if node.op == "Mul" and (add := sole_user(node.output, "Add")) and _with_channel_constant(add):
        return None  # the shift takes this scale along
    scale, shift = (last, None) if node.op == "Mul" else (np.ones_like(last), last)
    product = single_use_producer(x, "Mul") if node.op == "Add" else None
    if product is not None and (found := _with_channel_constant(product)) is not None:
        x, scale = found
    if not _has_pixels(x):
        return None
    weight = graph.constant(scale.reshape(-1, 1, 1, 1), FLOAT)
    bias = None if shift is None else graph.constant(shift, FLOAT)
    return graph.Conv(x, weight, bias, group=len(scale))


def _has_pixels(x: Value, hops: int = 4) -> bool:
    """Return whether an image has the shape of a Conv's result. Conv refuses an empty one."""
    node = source(x, "Conv", *groups.ELEMENTWISE) if hops else None
    if node is None or node.op == "Conv":
        return node is not None
    return any(same_shape(x, other) and _has_pixels(other, hops - 1) for other in node.operands())


def _with_channel_constant(node: Node) -> tuple[Value, Array] | None:
    """Return an image operand, and the other operand as one number for each of its channels."""
    for x, other in either_order(node):
        if x.dtype != FLOAT or x.shape is None or len(x.shape) != 4 or other.const is None:
            continue
        channels, shape = x.shape[1], (1,) * (4 - len(other.const.shape)) + other.const.shape
        if isinstance(channels, int) and channels and shape in ((1, 1, 1, 1), (1, channels, 1, 1)):
            return x, np.broadcast_to(other.const.numpy().reshape(-1), channels)
    return None

"""Propose convolutions that give several neighbouring positions at once, as more channels."""

import math
from functools import reduce

from onnxopt.alternatives.convolution import Convolution, convolve, reshape
from onnxopt.ir import Node, Value
from onnxopt.ops.sizes import size_along, vector
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Rule, Stage, rule

_END = 2**63 - 1
_FEW_CHANNELS = 32  # which fill two blocks of the widest kernels


@rule("ConvTranspose", exact=False, stage=Stage.TUNE)
def conv_transpose_as_conv(node: Node, graph: Builder) -> Value | None:
    """ConvTranspose(x, w) = Shuffle(Conv(x, w')), with a channel for each phase of the stride"""
    conv = Convolution.of(node)
    if conv is None or conv.group != 1 or max(conv.dilations) > 1 or node.get("output_shape"):
        return None
    (inputs, channels, *kernel), strides, axes = conv.sizes, conv.strides, len(conv.kernel)
    extra, starts = node.get("output_padding", [0] * axes), conv.pads[:axes]
    crops = [pad - more for pad, more in zip(conv.pads[axes:], extra, strict=False)]
    if len(extra) != axes or min(crops) < 0:
        return None
    if any(k % s for k, s in zip(kernel, strides, strict=True)):
        return None  # taps of 0 would fill the gap, and carry a NaN further than the original does
    taps = [k // s for k, s in zip(kernel, strides, strict=True)]
    split = [n for pair in zip(taps, strides, strict=True) for n in pair]
    tap_axes, phases = [*range(2, 2 + 2 * axes, 2)], math.prod(strides)
    weight = reshape(graph, conv.weight, inputs, channels, *split)
    backwards = [-1] * axes
    weight = graph.Slice(
        weight, starts=backwards, ends=[-_END] * axes, axes=tap_axes, steps=backwards
    )
    weight = graph.Transpose(weight, perm=[1, *(axis + 1 for axis in tap_axes), 0, *tap_axes])
    weight = reshape(graph, weight, channels * phases, inputs, *taps)
    bias = _repeated(graph, conv.bias, phases)
    folded = convolve(graph, conv.x, weight, bias, pads=[n - 1 for n in taps] * 2)
    whole = _shuffle(graph, folded, channels, strides)
    if not any(starts + crops):
        return whole
    ends = [-crop or _END for crop in crops]
    return graph.Slice(whole, starts=starts, ends=ends, axes=[*range(2, 2 + axes)])


def _in_columns(count: int) -> Rule:
    def apply(node: Node, graph: Builder) -> Value | None:
        conv = Convolution.of(node)
        if conv is None or conv.group != 1 or conv.strides[-1] != 1 or conv.dilations[-1] != 1:
            return None
        (channels, inputs, *kernel), axes = conv.sizes, len(conv.kernel)
        if channels * count > _FEW_CHANNELS or kernel[-1] == 1:
            return None
        front = [0] * (axes + 1)
        shifted = [
            graph.Pad(conv.weight, pads=[*front, shift, *front, count - 1 - shift])
            for shift in range(count)
        ]
        kernel[-1] += count - 1
        folded = convolve(
            graph,
            conv.x,
            reshape(graph, graph.Concat(*shifted, axis=1), channels * count, inputs, *kernel),
            _repeated(graph, conv.bias, count),
            strides=[*conv.strides[:-1], count],
            dilations=conv.dilations,
            pads=[*conv.pads[:-1], conv.pads[-1] + count - 1],
        )
        whole = _shuffle(graph, folded, channels, [1] * (axes - 1) + [count])
        return graph.Slice(whole, starts=[0], ends=conv.last_output_size(graph), axes=[axes + 1])

    summary = f"Conv(x, w) = Shuffle(Conv(x, w')), with {count} columns as channels where few are"
    return Rule(f"conv_in_{count}_columns", summary, ("Conv",), False, Stage.TUNE, apply)


COLUMNS = conv_in_2_columns, conv_in_4_columns, conv_in_8_columns, conv_in_16_columns = [
    _in_columns(count) for count in (2, 4, 8, 16)
]


def _repeated(graph: Builder, bias: Value | None, times: int) -> Value | None:
    if bias is None:
        return None
    return reshape(graph, graph.Tile(reshape(graph, bias, -1, 1), vector(graph, 1, times)), -1)


def _shuffle(graph: Builder, x: Value, channels: int, factors: list[int]) -> Value:
    """Turn [batch, (channels, *factors), *sizes] into [batch, channels, *(size, factor)].

    One axis moves at a time, for which runtimes have far faster loops than for a general Transpose.
    """
    sizes = [size_along(graph, x, 2 + axis) for axis in range(len(factors))]
    larger = [graph.Mul(n, vector(graph, f)) for n, f in zip(sizes, factors, strict=True)]
    for axis, factor in reversed([*enumerate(factors)]):
        if factor > 1:
            front = reduce(graph.Mul, sizes[: axis + 1])
            behind = [reduce(graph.Mul, larger[axis + 1 :])] if larger[axis + 1 :] else []
            grouped = reshape(graph, x, -1, factor, front, *behind)
            x = graph.Transpose(grouped, perm=[0, 2, 1, 3][: 3 + len(behind)])
    return reshape(graph, x, -1, channels, *larger)

"""Propose a 1-D convolution in tiles, which are transformed so that they take fewer products.

A tile of n samples gives n - k + 1 results of a kernel of k. A NaN spreads over its whole tile.
The weights are transformed by ops on constants, which the runtime computes as it loads the model.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from onnxopt.alternatives.convolution import Convolution, reshape
from onnxopt.common.units import MIB
from onnxopt.ir import Array, Node, Value
from onnxopt.ops.sizes import size_along, vector
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import FLOAT
from onnxopt.rewrite.rules import Rule, Stage

_FEWEST_CHANNELS = 32  # below which the transforms cost more than all the original's products
_MOST_GROWTH, _LARGEST_WEIGHT = 14, 128 * MIB  # of a weight, as the session holds it


class _Algorithm(NamedTuple):
    """A correlation is results.T @ ((taps @ w) @ (samples @ x)), with one block for each point."""

    samples: Array  # [point, block, sample]
    taps: Array  # [point, block, block, tap]
    results: Array  # [point, block, sample], of which the first samples are the results


def _toom_cook(n: int, k: int) -> _Algorithm:
    points = (0, 1, -1, 2, -2, 0.5, -0.5)[: n - 1]

    def powers(count: int) -> Array:
        """Evaluate a polynomial at each point, and at infinity."""
        return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])

    samples, results = np.linalg.inv(powers(n)).T, powers(n - k + 1)
    return _Algorithm(samples[:, None], powers(k)[:, None, None], results[:, None])


def _fourier(n: int, k: int) -> _Algorithm:
    """Return a real DFT. The first block holds the two frequencies that have no imaginary part."""
    angles = 2 * np.pi / n * np.outer(np.arange(n // 2), np.arange(n))
    cos, sin, alternating = np.cos(angles), np.sin(angles), (-1.0) ** np.arange(n)
    samples = np.stack([cos, sin], 1)
    taps = np.stack([samples, np.stack([-sin, cos], 1)], 1)
    samples[0, 1] = taps[0, 1, 1] = alternating
    results = samples * 2 / n
    results[0] /= 2
    return _Algorithm(samples, taps[..., :k], results[..., : n - k + 1])


def _in_tiles(n: int, method: str, algorithm: Callable[[int, int], _Algorithm]) -> Rule:
    def apply(node: Node, graph: Builder) -> Value | None:
        conv = Convolution.of(node)
        if conv is None or conv.group != 1 or conv.strides != [1]:
            return None
        k = conv.kernel[0]
        if not 3 <= k <= n // 2 + 1 or min(conv.sizes[:2]) < _FEWEST_CHANNELS:
            return None
        found = algorithm(n, k)
        growth = found.taps[..., 0].size / k
        if growth > _MOST_GROWTH or growth * 4 * math.prod(conv.sizes) > _LARGEST_WEIGHT:
            return None
        return _tiled(graph, conv, found)

    summary = f"A 1-D Conv goes through tiles of {n} samples by {method}"
    return Rule(f"conv_in_tiles_of_{n}", summary, ("Conv",), False, Stage.TUNE, apply)


conv_in_tiles_of_8 = _in_tiles(8, "Toom-Cook's method", _toom_cook)
conv_in_tiles_of_16 = _in_tiles(16, "a DFT", _fourier)
conv_in_tiles_of_32 = _in_tiles(32, "a DFT", _fourier)
conv_in_tiles_of_48 = _in_tiles(48, "a DFT", _fourier)


def _tiled(graph: Builder, conv: Convolution, algorithm: _Algorithm) -> Value:
    (outputs, inputs, k), (dilation,) = conv.sizes, conv.dilations
    points, block, step = algorithm.results.shape

    def matrix(array: Array, *shape: int) -> Value:
        # Rounding gives the same bits on every machine, also for what should be 0.
        return graph.constant(array.round(12).reshape(shape) + 0.0, FLOAT)

    def times(value: Value, factor: int) -> Value:
        return value if factor == 1 else graph.Mul(value, vector(graph, factor))

    # Each op behind this product would cost another copy of the large weight as the model loads.
    taps = matrix(algorithm.taps, -1, 1, block, k)
    weight = graph.MatMul(taps, graph.Transpose(conv.weight, perm=[0, 2, 1]))
    weight = reshape(graph, weight, points, block * outputs, block * inputs)

    # All channels are tiled as one row. A spare tile keeps each apart from the next.
    length, span = conv.last_output_size(graph), step * dilation
    tiles = graph.Div(graph.Add(length, vector(graph, 2 * span - 1)), vector(graph, span))
    padded, columns = times(tiles, span), times(tiles, dilation)
    behind = graph.Sub(padded, graph.Add(size_along(graph, conv.x, 2), vector(graph, conv.pads[0])))
    x = graph.Pad(conv.x, pads=vector(graph, 0, 0, conv.pads[0], 0, 0, behind))
    if dilation > 1:  # the samples of each phase make a sequence of their own
        x = graph.Transpose(reshape(graph, x, -1, times(tiles, step), dilation), perm=[0, 2, 1])
    x = reshape(graph, x, -1, 1, times(padded, inputs))
    samples = matrix(algorithm.samples, points * block, 1, -1)
    x = graph.Conv(x, samples, strides=[step], pads=[0, k - 1])

    y = graph.MatMul(weight, reshape(graph, x, -1, points, block * inputs, columns))
    y = graph.Transpose(
        reshape(graph, y, -1, points * block, times(columns, outputs)), perm=[0, 2, 1]
    )
    y = graph.MatMul(y, matrix(algorithm.results, -1, step))
    if dilation > 1:
        y = graph.Transpose(reshape(graph, y, -1, dilation, times(tiles, step)), perm=[0, 2, 1])
    y = graph.Slice(reshape(graph, y, -1, outputs, padded), starts=[0], ends=length, axes=[2])
    return y if conv.bias is None else graph.Add(y, reshape(graph, conv.bias, outputs, 1))

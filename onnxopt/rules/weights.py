"""Move scales and shifts per channel into the weights of the linear layer next to them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Array, Node, Value
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.ops import groups
from onnxopt.rewrite.algebra import ROUNDS_TO_INTEGERS, ends_a_runtime_pattern
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    FLOATS,
    either_order,
    rank,
    single_use_producer,
    sole_user,
    source,
    uniform,
)
from onnxopt.rewrite.rules import Stage, rule

_LAYERS = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_AFFINE = ("Add", "BatchNormalization", "Div", "Mul", "Sub")
_LARGEST_WEIGHT = 64 * MIB  # it is held in memory while it is scaled
# A large shift or bias is there to cancel the leading digits of its operand. What is left of
# that would drown in the rounding of weights that are scaled, or of a sum that is not shifted yet.
_LARGEST_SHIFT, _LARGEST_BIAS = 16, 256
_SHORT_BITS = 5  # few trained weights have no more, even if they were stored in bfloat16
_NORMALIZATIONS = ("InstanceNormalization", "LayerNormalization", "RMSNormalization")
_BETWEEN_LAYERS = groups.UNARY | groups.BROADCASTING | {"BatchNormalization", "Clip", "PRelu"}


class _Affine(NamedTuple):
    """This stands for x * scale + shift, with arrays that broadcast against x."""

    x: Value
    scale: Array
    shift: Array


def _floats(value: Value | None) -> Array | None:
    tensor = None if value is None else value.const
    if tensor is None or tensor.dtype not in FLOATS or tensor.nbytes > MIB:
        return None
    return tensor.numpy().astype(np.float64)


def _read_affine(node: Node) -> _Affine | None:
    if node.op == "BatchNormalization":
        return _read_batch_norm(node)
    for x, other in either_order(node):
        constant, first = _floats(other), x is node.inputs[0]
        if constant is not None and x.const is None and (first or node.op != "Div"):
            one, zero = np.ones(()), np.zeros(())
            if node.op in ("Mul", "Div"):
                return _Affine(x, constant if node.op == "Mul" else 1 / constant, zero)
            if node.op == "Sub":
                return _Affine(x, one, -constant) if first else _Affine(x, -one, constant)
            return _Affine(x, one, constant)
    return None


def _read_batch_norm(node: Node) -> _Affine | None:
    x, arrays = node.operand(0), [a for v in node.inputs[1:] if (a := _floats(v)) is not None]
    training = len(node.outputs) > 1 or node.get("training_mode", 0) or not node.get("spatial", 1)
    if training or x.shape is None or len(x.shape) < 2 or len(arrays) != 4:
        return None
    if len({array.shape for array in arrays}) != 1:
        return None
    gamma, beta, mean, variance = (a.reshape(-1, *[1] * (len(x.shape) - 2)) for a in arrays)
    scale = gamma / np.sqrt(variance + node.get("epsilon", 1e-5))
    return _Affine(x, scale, beta - mean * scale)


@dataclass
class _Layer:
    """A layer is a convolution or a product, with a constant weight and bias."""

    node: Node
    weight: Value
    bias: Array | None  # for a MatMul, that of the Add behind it

    @classmethod
    def of(
        cls, node: Node | None, bias: Value | None = None, from_behind: bool = False
    ) -> "_Layer | None":
        if node is None:
            return None
        weight, bias = node.operand(1), bias or node.input(2)
        if weight.const is None or weight.dtype not in FLOATS or not weight.const.size:
            return None
        # A shared weight would be copied.
        shared = len(weight.uses) > 1 and not (from_behind and _is_scaled_alike(weight))
        if weight.const.nbytes > (SMALL_GROWTH if shared else _LARGEST_WEIGHT):
            return None
        layer, count = cls(node, weight, _floats(bias)), len(weight.const.shape)
        if bias is not None and layer.bias is None:
            return None
        if layer.bias is not None and layer.bias.size > 1 and layer.bias.shape[-1] == 1:
            return None  # a Gemm's bias for each row would grow to the size of the result
        if layer.is_convolution:
            group = node.get("group", 1)
            return layer if count > 2 and group > 0 and weight.const.shape[0] % group == 0 else None
        return layer if count == 2 and (rank(node.output) or 0) >= 2 else None

    @property
    def is_convolution(self) -> bool:
        return self.node.op.startswith("Conv")

    def grouped(self, array: Array) -> Array:
        """Return a view of the weights as [group, output channel, input channel, position]."""
        if not self.is_convolution:
            return (array if self.node.get("transB", 0) else array.T)[None, :, :, None]
        group = self.node.get("group", 1)
        view = array.reshape(group, array.shape[0] // group, array.shape[1], -1)
        return view if self.node.op == "Conv" else view.swapaxes(1, 2)

    def channels(self, axis: int) -> tuple[int, int]:
        """Return the number of groups, and of output (axis 1) or input (2) channels in each."""
        assert self.weight.const is not None
        sizes = self.grouped(np.empty(self.weight.const.shape, "V0")).shape
        return sizes[0], sizes[axis]

    def per_channel(self, affine: _Affine, axis: int) -> tuple[Array, Array] | None:
        """Return scale and shift as [group, channel], if they vary only along the channels."""
        count, (groups, each) = rank(self.node.output) or 0, self.channels(axis)
        behind = count - 2 if self.is_convolution else 0
        if axis == 2 and (rank(affine.x) != count or affine.x.shape[-1 - behind] != groups * each):  # type: ignore[index]
            return None  # the constant may be what broadcasts x to the layer's size
        found = []
        for array in (affine.scale, affine.shift):
            channelwise = array.shape[-1 - behind :] == (groups * each,) + (1,) * behind
            if array.ndim > count or array.size != (groups * each if channelwise else 1):
                return None
            found.append(np.broadcast_to(array.reshape(-1), groups * each).reshape(groups, each))
        return (found[0], found[1]) if np.isfinite(found).all() else None

    def effective_bias(self) -> Array:
        return np.zeros(()) if self.bias is None else self.bias * self.node.get("beta", 1.0)

    def rebuild(self, graph: Builder, x: Value, scale: Array, bias: Array) -> Value | None:
        """Build the layer anew, with a `scale` that broadcasts against the grouped weights."""
        assert self.weight.const is not None
        weight, dtype = self.weight, self.weight.dtype
        if (scale != 1).any():
            array = self.weight.const.numpy().copy()
            view = self.grouped(array)
            if _underflows(view, scale):
                return None
            np.multiply(view, scale, out=view, casting="same_kind")
            if not np.isfinite(array).all():
                return None
            weight = graph.constant(array, dtype, self.weight.name)
        added = None
        if bias.any() or self.bias is not None:
            added = graph.constant(bias, dtype, f"{self.weight.name}/bias")
            if added.const is None or not np.isfinite(added.const.numpy()).all():
                return None
        if self.node.op != "MatMul":
            return graph.node(self.node.op, x, weight, added, like=self.node, beta=None).output
        result = graph.MatMul(x, weight, like=self.node)
        return result if added is None else graph.Add(result, added)


def _is_scaled_alike(weight: Value) -> bool:
    """Return whether two branches read the weight in a MatMul, and scale its result alike.

    Both then get the same new weight, which is stored once again.
    """
    if len(weight.uses) != 2 or len({node.graph for node, _ in weight.uses}) != 2:
        return False
    scales = []
    for node, position in weight.uses:
        if (node.op, position) != ("MatMul", 1):
            return False
        reader = sole_user((sole_user(node.output, "Add") or node).output, "Div", "Mul")
        if reader is None or (affine := _read_affine(reader)) is None:
            return False
        scales.append(affine.scale)
    return np.array_equal(scales[0], scales[1])


def _underflows(view: Array, scale: Array) -> bool:
    """Return whether a scale shrinks its channel to where the dtype loses digits."""
    across = tuple(axis for axis, size in enumerate(scale.shape) if size == 1)
    largest = np.maximum(view.max(across, keepdims=True), -view.min(across, keepdims=True))
    scaled, tiny = largest * np.abs(scale), 16 * float(np.finfo(view.dtype).smallest_normal)
    return bool(((scaled > 0) & (scaled < tiny) & (scaled < largest)).any())


def _layer_behind(value: Value) -> _Layer | None:
    if (add := single_use_producer(value, "Add")) is not None:
        for inner, bias in either_order(add):
            if rank(bias) in (0, 1) and (node := single_use_producer(inner, "MatMul")) is not None:
                return (
                    _Layer.of(node, bias, from_behind=True) if inner.shape == value.shape else None
                )
    return _Layer.of(single_use_producer(value, *_LAYERS), from_behind=True)


@rule("Conv", "ConvTranspose", "Gemm", exact=False)
def remove_zero_bias(node: Node, graph: Builder) -> Value | None:
    """Conv(x, w, 0) = Conv(x, w), up to the sign of a zero; ConvTranspose and Gemm alike"""
    bias = node.input(2)
    if bias is None or uniform(bias) != 0:
        return None
    if node.op == "Gemm" and (graph.opset < 11 or not np.isfinite(node.get("beta", 1.0))):
        return None
    return graph.node(node.op, *node.inputs[:2], like=node).output


@rule(*_AFFINE, exact=False, stage=Stage.FUSE, behind=("Add", *_LAYERS))
@np.errstate(all="ignore")
def fold_into_previous_layer(node: Node, graph: Builder) -> Value | None:
    """Conv(x, w, b) * s + t = Conv(x, w*s, b*s + t); BatchNormalization, Gemm and MatMul alike"""
    layer = next(filter(None, map(_layer_behind, node.operands()[:2])), None)
    affine = None if layer is None else _read_affine(node)
    if layer is None or affine is None or (found := layer.per_channel(affine, 1)) is None:
        return None
    scale, shift = found
    bare = layer.node.op == "MatMul" and layer.bias is None
    if bare and shift.any() and (node.op != "BatchNormalization" or rank(node.output) != 2):
        return None  # the Add would only come back
    bias = layer.effective_bias() * scale.reshape(-1) + shift.reshape(-1)
    if np.abs(shift).max() >= ROUNDS_TO_INTEGERS:
        return None
    if (scale != 1).any() and np.abs(bias).max() > _LARGEST_BIAS:
        return None
    x = layer.node.operand(0)
    is_raw = _rounds(scale) and not _is_rounded_already(x)
    if is_raw and (_may_be_exact(layer.node) or _is_cancelled_later(node.output)):
        return None
    return layer.rebuild(graph, x, scale[:, :, None, None], bias)


@rule(*_LAYERS, exact=False, stage=Stage.FUSE)
@np.errstate(all="ignore")
def fold_into_next_layer(node: Node, graph: Builder) -> Value | None:
    """Conv(x * s + t, w, b) = Conv(x, w*s, b + Σ w*t), with only a small shift between layers"""
    inner = single_use_producer(node.operand(0), *_AFFINE)
    if inner is None or node.get("transA", 0) or ends_a_runtime_pattern(inner):
        return None
    layer, affine = _Layer.of(node), _read_affine(inner)
    found = None if layer is None or affine is None else layer.per_channel(affine, 2)
    if layer is None or affine is None or found is None:
        return None
    scale, shift = found
    bias = layer.effective_bias()
    # Rounded weights err the same way on every row, where rounded operands would average out.
    is_cancelled = np.abs(bias).max() > _LARGEST_BIAS or _is_cancelled_later(node.output)
    if is_cancelled and _rounds(scale) and not _is_rounded_already(affine.x):
        return None
    if shift.any():
        padded = any(node.get("pads", ())) or node.get("auto_pad", "").startswith("SAME")
        if padded or node.op in ("ConvTranspose", "MatMul") or not _is_rounded_already(affine.x):
            return None
        assert layer.weight.const is not None
        weights, alpha = layer.grouped(layer.weight.const.numpy()), node.get("alpha", 1.0)
        squares = np.einsum("goik,goik,gi->go", weights, weights, np.square(alpha * shift))
        if not max(np.abs(shift).max(), np.sqrt(squares.max())) <= _LARGEST_SHIFT:
            return None
        bias = bias + np.einsum("goik,gi->go", weights, shift).reshape(-1) * alpha
    return layer.rebuild(graph, affine.x, scale[:, None, :, None], bias)


def _rounds(scale: Array) -> bool:
    """Return whether some factor is no power of two."""
    return not np.isin(np.abs(np.frexp(scale)[0]), (0, 0.5)).all()


def _is_rounded_already(value: Value, depth: int = 6) -> bool:
    """Return whether a layer has rounded the value. A raw input may need all its digits."""
    if source(value, *_NORMALIZATIONS) is not None:
        return True
    node = source(value, *_LAYERS, *_BETWEEN_LAYERS) if depth else None
    if node is not None and node.op in _LAYERS and not _may_be_exact(node):
        return True
    return node is not None and any(_is_rounded_already(v, depth - 1) for v in node.operands()[:2])


def _may_be_exact(layer: Node) -> bool:
    """Return whether many weights are such short numbers that their products do not round.

    Such a layer picks columns or takes differences, and keeps every digit of its input.
    """
    weight = layer.operand(1).const
    if weight is None or weight.dtype not in FLOATS:
        return False
    sample = np.frombuffer(
        weight.payload.read(0, min(weight.nbytes, MIB)), numpy_dtype(weight.dtype)
    )
    digits = np.frexp(sample)[0] * 2**_SHORT_BITS
    long = np.count_nonzero(digits - np.rint(digits) != 0)
    return bool(long < 0.75 * np.count_nonzero(sample))


def _is_cancelled_later(value: Value, depth: int = 4) -> bool:
    """Return whether the plain arithmetic that follows takes off a large offset."""
    reader = sole_user(value, *_AFFINE) if depth else None
    if reader is None or (affine := _read_affine(reader)) is None:
        return False
    is_large = (np.abs(affine.shift) > _LARGEST_BIAS * np.abs(affine.scale)).any()
    return bool(is_large) or _is_cancelled_later(reader.output, depth - 1)

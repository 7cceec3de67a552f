"""Recompose written-out layer and RMS normalizations, with the scale and bias behind them."""

import math
from itertools import islice
from typing import NamedTuple

import numpy as np

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.ir.tensor import byte_size
from onnxopt.ops import groups
from onnxopt.ops.facts import fits_into, is_static
from onnxopt.ops.indexing import reduced_axes
from onnxopt.rewrite.algebra import is_rounded, multiplied_out, number, peel
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    FLOAT,
    FLOAT16,
    axis_of,
    either_order,
    other_operand,
    single_use_producer,
    sole_user,
    source,
    uniform,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.arithmetic import inverted
from onnxopt.rules.reshapes import reshaped_from

_MOST_FOLLOWED = 32  # values behind a normalization
_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization")
_MOST_NORMALIZED = 1 << 18  # elements, for each of which the op needs a scale


class _Mean(NamedTuple):
    """This stands for the mean of `x` over its last axes, plus a shift."""

    x: Value
    axes: int  # how many, all at the end
    shift: float  # what is added to it


def _mean(value: Value) -> _Mean | None:
    """Read `value` as a mean over the last axes, which have fixed sizes and are kept."""
    node, scale, shift = source(value, "Add", "Mul", "Div"), 1.0, 0.0
    if node is not None:
        terms = multiplied_out(value)
        shift = terms.pop((), 0.0)
        if len(terms) != 1 or len(key := next(iter(terms))) != 1:
            return None
        value, scale = key[0], terms[key]
    node = source(value, "ReduceMean", "ReduceSum", "GlobalAveragePool")
    shape = None if node is None else node.operand(0).shape
    if node is None or shape is None or not node.get("keepdims", 1):
        return None
    axes = [*range(2, len(shape))] if node.op == "GlobalAveragePool" else reduced_axes(node)
    if not axes or axes != [*range(axes[0], len(shape))]:
        return None
    count = dims.product(shape[axes[0] :])
    if not isinstance(count, int) or not 0 < count <= _MOST_NORMALIZED:
        return None
    whole = is_rounded(scale, 1 / count if node.op == "ReduceSum" else 1, value.dtype)
    return _Mean(node.operand(0), len(axes), shift) if whole else None


def _squared(value: Value) -> Value | None:
    node = single_use_producer(value, "Pow", "Mul")
    if node is None:
        return None
    is_square = number(node, 1) == 2 if node.op == "Pow" else node.inputs[0] is node.inputs[1]
    return node.operand(0) if is_square else None


def _centred(deviation: Value, axes: int) -> tuple[Value, Value] | None:
    """Return x and its mean, where `deviation` is their difference."""
    node = source(deviation, "Sub")
    if node is None or _mean(node.operand(1)) != (node.operand(0), axes, 0):
        return None
    return node.operand(0), node.operand(1)


@rule("Sqrt", "Pow", exact=False, stage=Stage.RECOMPOSE)
def recompose_normalization(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """x / Sqrt(Mean(x²) + ε) = RMSNormalization (opset 23); centred, LayerNormalization (17)"""
    exponent = 0.5 if node.op == "Sqrt" else number(node, 1)
    if exponent not in (0.5, -0.5) or node.output.dtype not in (FLOAT, FLOAT16):
        return None
    variance = _mean(node.operand(0))
    deviation = None if variance is None else _squared(variance.x)
    if variance is None or deviation is None or deviation.shape is None or variance.shift < 0:
        return None
    centred = _centred(deviation, variance.axes)
    op, x = ("LayerNormalization", centred[0]) if centred else ("RMSNormalization", deviation)
    if not graph.can_emit(op):
        return None
    found = _division(node.output, exponent < 0, deviation, centred)
    if found is None:
        return None
    result, scale, bias = found
    if not all(fits_into(value, deviation) for value in (scale, bias) if value is not None):
        return None
    if centred is not None and _is_raw(x) and _is_summed_over_rows(result):
        return None
    assert result.producer is not None
    graph.before = result.producer
    ones = graph.constant(np.ones(deviation.shape[-variance.axes :]), deviation.dtype)
    normal = graph.node(op, x, ones, axis=-variance.axes, epsilon=variance.shift).output
    scaled = normal if scale is None else graph.Mul(normal, scale)
    return {result: scaled if bias is None else graph.Add(scaled, bias)}


def _division(
    root: Value, is_inverse: bool, deviation: Value, centred: tuple[Value, Value] | None
) -> tuple[Value, Value | None, Value | None] | None:
    """Return the value that is deviation / root * scale + bias, with any scale and bias."""
    node = sole_user(root, "Reciprocal", "Div", "Mul")
    if node is not None and not is_inverse and inverted(node.output) is root:
        root, is_inverse, node = node.output, True, sole_user(node.output, "Mul")
    if node is None or node.op != ("Mul" if is_inverse else "Div"):
        return None
    if node.inputs[0] is node.inputs[1] or not (is_inverse or node.inputs[1] is root):
        return None
    other = other_operand(node, root)
    if other is deviation:
        return node.output, None, None
    if (early := single_use_producer(other, "Mul")) is not None and deviation in early.inputs:
        return node.output, other_operand(early, deviation), None
    # From here on, `node` gives scale / root.
    if (late := sole_user(node.output, "Mul")) and other_operand(late, node.output) is deviation:
        return late.output, other, None
    return None if centred is None else _distributed(node.output, other, *centred)


def _distributed(
    factor: Value, scale: Value, x: Value, mean: Value
) -> tuple[Value, Value, Value] | None:
    """Match x * factor + (bias - mean * factor), as TensorFlow writes it."""
    readers = [node for node in factor.users() if node.op == "Mul" and not node.frozen]
    products = {other_operand(node, factor): node.output for node in readers}
    if len(factor.uses) != 2 or products.keys() != {x, mean}:
        return None
    offset, total = sole_user(products[mean], "Sub"), sole_user(products[x], "Add")
    if offset is None or total is None or offset.inputs[1] is not products[mean]:
        return None
    if sole_user(offset.output, "Add") is not total:
        return None
    return total.output, scale, offset.operand(0)


def _is_raw(value: Value, depth: int = 4) -> bool:
    """Return whether the value is an input that no layer has read, and so may have any offset."""
    node = source(value, *groups.ELEMENTWISE, *groups.REARRANGING) if depth else None
    if node is None:
        return value.producer is None and value.const is None
    return any(_is_raw(operand, depth - 1) for operand in node.operands()[:2])


def _is_summed_over_rows(value: Value) -> bool:
    """Return whether a sum over other axes than the last follows within a few nodes.

    Beside a large offset, the kernel's running mean errs alike in every row. Such a sum lays that
    bare, where the errors of the written-out form average out.
    """
    values = [value]
    for _ in range(_MOST_FOLLOWED):
        readers = [node for node, _ in islice(values.pop(0).uses, 4)] if values else []
        for node in (node for node in readers if node.op in ("ReduceMean", "ReduceSum")):
            if reduced_axes(node) != [len(node.operand(0).shape or ()) - 1]:
                return True
        values += [v for node in readers for v in node.outputs[:1] if v and v not in values]
    return False


@rule("BatchNormalization", exact=False, stage=Stage.RECOMPOSE)
def batch_to_layer_normalization(node: Node, graph: Builder) -> Value | None:
    """BatchNormalization of one sample by its own statistics = LayerNormalization (opset 17)"""
    x, scale, bias, mean, variance = node.operands()  # Keras writes its layer so
    is_training = len(node.outputs) > 1 or node.get("training_mode", 0)
    if is_training or not graph.can_emit("LayerNormalization"):
        return None
    if x.dtype != FLOAT or not x.shape or x.shape[0] != 1 or not is_static(inner := x.shape[2:]):
        return None
    count, axes = math.prod(inner), [0, *range(2, len(x.shape))]
    total, share, shift = peel(variance)
    squares, kept = source(total, "ReduceSumSquare"), reshaped_from(mean)
    average = None if kept is None else source(kept, "ReduceMean")
    deviation = None if squares is None else source(squares.operand(0), "Sub")
    if squares is None or average is None or deviation is None or deviation.inputs != [x, kept]:
        return None
    if not inner or not 0 < count <= _MOST_NORMALIZED or (uniform(scale), uniform(bias)) != (1, 0):
        return None
    own = average.inputs[0] is x and average.get("keepdims", 1) and not shift
    if not own or reduced_axes(average) != axes or reduced_axes(squares) != axes:
        return None
    if not is_rounded(share, 1 / count, FLOAT):
        return None
    ones = graph.constant(np.ones(inner), FLOAT)
    return graph.LayerNormalization(x, ones, axis=2, epsilon=node.get("epsilon", 1e-5))


@rule("Add", "Mul", exact=False, stage=Stage.RECOMPOSE, behind=_NORMALIZATIONS)
def fold_into_normalization(node: Node, graph: Builder) -> Value | None:
    """LayerNormalization(x, 1) * a + b = LayerNormalization(x, a, b); RMSNormalization alike"""
    for value, operand in either_order(node):
        norm = single_use_producer(value, *_NORMALIZATIONS)
        if norm is None or value.shape is None or len(norm.outputs) > 1:
            continue
        if (axis := axis_of(norm, value, -1)) is None:
            continue
        bias, multiplying = norm.input(2), node.op == "Mul"
        if multiplying and (uniform(norm.operand(1)) != 1 or bias is not None):
            continue
        if not multiplying and (norm.op == "RMSNormalization" or bias is not None):
            continue
        if operand is not value and (vector := _spread(graph, operand, value, axis)) is not None:
            operands = [vector] if multiplying else [norm.operand(1), vector]
            return graph.node(norm.op, norm.operand(0), *operands, like=norm).output
    return None


def _spread(graph: Builder, operand: Value, value: Value, axis: int) -> Value | None:
    """Return `operand` in exactly the normalized shape, which is all that every runtime takes."""
    assert value.shape is not None
    shape = value.shape[axis:]
    if operand.shape == shape:
        return operand
    if operand.const is None or not is_static(shape) or not fits_into(operand, value):
        return None
    if byte_size(operand.dtype, tuple(shape)) > operand.const.nbytes + SMALL_GROWTH:
        return None
    array = operand.const.numpy()
    lead = max(array.ndim - len(shape), 0)
    if set(array.shape[:lead]) - {1}:
        return None
    spread = np.broadcast_to(array.reshape(array.shape[lead:]), shape)
    return graph.constant(spread, operand.dtype, operand.name)

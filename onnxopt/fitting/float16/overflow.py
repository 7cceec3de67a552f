"""Find the nodes that meet a number near either end of float16's range.

A measurement vouches for a tensor only as far as other inputs leave it about as large. That does
not hold for a raw input, a square, a sum of any length, or whatever a mask or an epsilon enters.
A node that reads such a tensor stays in float32, up to the node that scales the tensor back.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set
from enum import IntEnum

from onnx import TensorProto

from onnxopt.fitting.float16.layers import (
    GROWING,
    LINEAR,
    NORMALIZING,
    PRODUCTS,
    PROPORTIONAL,
    factors_of,
    is_layer,
    source_of,
    weights_of,
)
from onnxopt.fitting.float16.ranges import (
    FLOAT,
    FLOAT16,
    LARGEST,
    SMALLEST,
    Ranges,
    divisor_of,
    floats,
)
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.ops import groups

_WITHIN_ONE = groups.ops("Cos Erf HardSigmoid Sigmoid Sin Softmax Softsign Tanh")
# No probe sees the squares or exponentials inside these, so their operand has narrower bounds.
_SQUARING = NORMALIZING | {"Attention"}
_LEAST_SQUARED, _MOST_SQUARED = math.sqrt(SMALLEST), math.sqrt(LARGEST)


class _Scale(IntEnum):
    """A scale says how far other inputs may take a tensor from its measured range."""

    MEASURED = 0
    RAW = 1  # as far as the inputs themselves go; a layer was trained on those, and may read it
    GROWN = 2  # much further, and a layer passes that on


def overflowing_nodes(order: Sequence[Node], ranges: Ranges, vouched: Set[Value]) -> set[Node]:
    """Return the nodes that need float32's range. Their weights may still be stored in float16.

    The `vouched` inputs stay as near to their measured range as a computed tensor does.
    """
    unfit, scales, found = unfit_values(order, ranges), _scales(order, ranges, vouched), set()
    for node in order:
        operands = floats(node.inputs)
        beyond = any(scales[value] > _readable_scale(node, value) for value in operands)
        beyond |= not unfit.isdisjoint([*operands, *node.results()])
        if beyond or _scale_of_results(node, scales, ranges):
            found.add(node)
    return found


def unfit_values(order: Sequence[Node], ranges: Ranges) -> set[Value]:
    """Return the tensors whose measured range is too much for float16."""
    values = {v for node in order for v in floats([*node.inputs, *node.outputs])}
    return {v for v in values if v.uses and is_unfit(v, ranges)} | _terms_of_outliers(order, ranges)


def unbounded_values(order: Sequence[Node], ranges: Ranges, vouched: Set[Value]) -> set[Value]:
    """Return the tensors that other inputs may take far from their measured range."""
    return {value for value, scale in _scales(order, ranges, vouched).items() if scale}


def _scales(order: Sequence[Node], ranges: Ranges, vouched: Set[Value]) -> Mapping[Value, _Scale]:
    scales = defaultdict[Value, _Scale](lambda: _Scale.MEASURED)
    for node in order:
        for value in floats(node.inputs):
            if value.producer is None and value.const is None and value not in vouched:
                outer = value.graph.owner.operands() if value.graph.owner else []
                scales[value] = max([_Scale.RAW, *(scales[v] for v in outer)])
        scales.update(dict.fromkeys(floats(node.outputs), _scale_of_results(node, scales, ranges)))
    return scales


def is_unfit(value: Value, ranges: Ranges) -> bool:
    """Return whether float16 lacks the range for the value, or the value was never measured."""
    if not ranges.of(value):
        return value.const is None
    is_squared = any(node.op in _SQUARING and position == 0 for node, position in value.uses)
    if is_squared and not _LEAST_SQUARED < ranges.largest(value) < _MOST_SQUARED:
        return True
    # A bias may well be next to nothing.
    is_bias = all(node.op in PRODUCTS and value not in factors_of(node) for node in value.users())
    return ranges.is_too_large(value) or (not is_bias and ranges.is_too_small(value))


def _terms_of_outliers(order: Sequence[Node], ranges: Ranges) -> set[Value]:
    """Return each large sum that is squared, as by a normalization, with all of its terms.

    Training leaves the size of such a residual stream free. Where a sample shows outliers in it,
    a rare token may make any of its terms a hundred times larger.
    """
    found: set[Value] = set()
    for node in reversed(order):
        if (node.op in NORMALIZING and "Softmax" not in node.op) or _is_power(node):
            found.update(v for v in floats(node.inputs[:1]) if ranges.largest(v) > _MOST_SQUARED)
        adds = node.op in groups.MOVING or node.op in ("Add", "Sub", "Sum")
        if adds and not found.isdisjoint(node.results()):
            found.update(floats(node.inputs))
    return found


def _readable_scale(node: Node, operand: Value) -> _Scale:
    """Return the widest scale of the operand with which the node may compute in float16."""
    meets_weight = operand in factors_of(node) and weights_of(node)
    is_trained_on = meets_weight and (operand.producer is None or is_layer(node))
    return _Scale.RAW if is_trained_on else _Scale.MEASURED


def _scale_of_results(node: Node, scales: Mapping[Value, _Scale], ranges: Ranges) -> _Scale:
    operands = floats([*node.inputs, *(v for body in node.subgraphs for v in body.outputs)])
    widest = max((scales[value] for value in operands), default=_Scale.MEASURED)
    if _grows(node):
        return _Scale.GROWN
    if _is_opaque(node):
        return max(widest, _Scale.RAW)
    if node.op in LINEAR and widest is _Scale.GROWN:
        return widest
    if node.op == "Gemm":  # its bias may be a mask
        is_masked = any(scales[bias] or ranges.is_too_large(bias) for bias in operands[2:])
        return _Scale.RAW if is_masked else _Scale.MEASURED
    if node.op not in PROPORTIONAL:
        return _Scale.MEASURED
    if any(ranges.is_too_large(v) or (v.const and ranges.is_too_small(v)) for v in operands):
        return max(widest, _Scale.RAW)
    if node.op not in ("Div", "Mul") or not operands or any(value.const for value in operands):
        return widest
    if node.op == "Div":  # a computed divisor scales it back, as in a normalization
        return _Scale.MEASURED
    if widest is _Scale.GROWN and not any(map(_is_inverse, operands)):
        return widest
    return min(_Scale.RAW, *(scales[value] for value in operands))


def _is_power(node: Node) -> bool:
    return node.op == "Pow" or (node.op == "Mul" and node.inputs[0] is node.inputs[1])


def _is_inverse(value: Value) -> bool:
    """Return whether a product with the value is a division, as with 1 / sqrt(variance)."""
    node = source_of(value, {*groups.RELABELING, "Expand", "Sqrt"}).producer
    if node is None or node.op not in ("Div", "Pow", "Reciprocal"):
        return False
    return (divisor := divisor_of(node)) is not None and divisor.const is None


def _grows(node: Node) -> bool:
    """Return whether the result grows faster than the operands, or with their size."""
    if _is_power(node):
        base = node.operand(0).producer
        return base is None or base.op not in _WITHIN_ONE or divisor_of(node) is not None
    if node.op in ("Einsum", "Gemm", "MatMul") and not weights_of(node):
        return _sums_any_number_of_terms(node)
    return node.op in GROWING


def _is_opaque(node: Node) -> bool:
    """Return whether as little is known of the node's results as of a raw input."""
    if node.op in ("Cast", "SequenceAt", "ConcatFromSequence"):
        return node.operand(0).dtype not in (TensorProto.BOOL, FLOAT, FLOAT16)
    is_foreign = bool(domain_of(node)) and not weights_of(node)
    return is_foreign or bool(node.subgraphs) or node.op == "DynamicQuantizeLinear"


def _sums_any_number_of_terms(product: Node) -> bool:
    """Return whether the summed axis is dynamic, unless a Softmax makes the sum an average."""
    left = product.operand(0)
    shape = left.shape or ()
    summed = shape if product.op == "Einsum" else shape[:1] if product.get("transA") else shape[-1:]
    if summed and all(isinstance(size, int) for size in summed):
        return False
    source = source_of(left, {*groups.MOVING, "Cast", "Where"}).producer
    return source is None or source.op != "Softmax"

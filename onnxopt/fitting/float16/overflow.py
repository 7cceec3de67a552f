"""The measured analysis: which nodes meet a number near either end of float16's range.

A measurement vouches for a tensor only as far as other inputs leave it about as large. That does
not hold for an *open* tensor: a raw input, a square, a sum of any length, or whatever a mask or
an epsilon enters. What reads one stays in float32, up to the node that scales it back.
"""

import math
from collections.abc import Sequence, Set

from onnx import TensorProto

from onnxopt.fitting.float16.layers import (
    NORMALIZING,
    PRODUCTS,
    factors_of,
    is_layer,
    weights_of,
)
from onnxopt.fitting.float16.ranges import FLOAT16, LARGEST, SMALLEST, Ranges, floats
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.ops import groups

# Their results grow faster than their operands, or with the size of those.
_GROWING = groups.ops("""
    Cosh CumProd CumSum Det DFT DynamicQuantizeLinear Exp Pow ReduceL1 ReduceL2 ReduceProd ReduceSum
    ReduceSumSquare Sinh STFT""")
# Their results are as open as their operands.
_PROPORTIONAL = (groups.MOVING | groups.BROADCASTING | groups.REDUCTIONS) | groups.ops("""
    Abs AveragePool Cast Clip GatherElements GatherND GlobalAveragePool MaxPool Neg Pad Range
    Reciprocal Relu Resize ScatterElements ScatterND Sqrt Trilu""")
# No probe sees the squares or exponentials inside these, so their operand has narrower bounds.
_SQUARING = NORMALIZING | {"Attention"}
_LEAST_SQUARED, _MOST_SQUARED = math.sqrt(SMALLEST), math.sqrt(LARGEST)


def overflowing_nodes(order: Sequence[Node], ranges: Ranges) -> set[Node]:
    """Those that must compute in float32. Their weights may still be stored in float16."""
    found, opened = set(), set[Value]()
    values = {value for node in order for value in floats([*node.inputs, *node.outputs])}
    unfit = {value for value in values if value.uses and is_unfit(value, ranges)}
    unfit |= _terms_of_outliers(order, ranges)
    for node in order:
        operands, results = floats(node.inputs), floats(node.outputs)
        opened.update(v for v in operands if v.producer is None and v.const is None)
        # A layer goes by the measurement alone, as does an input that meets a weight at once.
        factors = factors_of(node) if weights_of(node) else []
        exempt = [value for value in factors if value.producer is None or is_layer(node)]
        reads_open = any(value in opened and value not in exempt for value in operands)
        if _opens(node) or _stays_open(node, opened, ranges):
            opened.update(results)
            found.add(node)
        elif reads_open or not unfit.isdisjoint([*operands, *results]):
            found.add(node)
    return found


def is_unfit(value: Value, ranges: Ranges) -> bool:
    """Whether float16 lacks the range for the value. One that was never measured is unfit too."""
    if not ranges.of(value):
        return value.const is None
    is_squared = any(node.op in _SQUARING and position == 0 for node, position in value.uses)
    if is_squared and not _LEAST_SQUARED < ranges.largest(value) < _MOST_SQUARED:
        return True
    # A bias may well be next to nothing.
    is_bias = all(node.op in PRODUCTS and value not in factors_of(node) for node in value.users())
    return ranges.is_too_large(value) or (not is_bias and ranges.is_too_small(value))


def _terms_of_outliers(order: Sequence[Node], ranges: Ranges) -> set[Value]:
    """Each large sum that is squared, as by a normalization, with all of its terms.

    Training leaves the size of such a residual stream free. Where a sample shows outliers in it,
    a rare token may make any of its terms a hundred times larger.
    """
    found: set[Value] = set()
    for node in reversed(order):
        is_norm = node.op in NORMALIZING and "Softmax" not in node.op
        if is_norm or node.op == "Pow" or _is_square(node):
            found.update(v for v in floats(node.inputs[:1]) if ranges.largest(v) > _MOST_SQUARED)
        adds = node.op in groups.MOVING or node.op in ("Add", "Sub", "Sum")
        if adds and not found.isdisjoint(node.results()):
            found.update(floats(node.inputs))
    return found


def _is_square(node: Node) -> bool:
    return node.op == "Mul" and node.inputs[0] is node.inputs[1]


def _stays_open(node: Node, opened: Set[Value], ranges: Ranges) -> bool:
    if node.op not in _PROPORTIONAL:  # but for a bias, which may be a mask
        return node.op == "Gemm" and any(
            bias in opened or ranges.is_too_large(bias) for bias in node.operands()[2:]
        )
    operands = floats(node.inputs)
    if any(ranges.is_too_large(v) or (v.const and ranges.is_too_small(v)) for v in operands):
        return True
    if node.op in ("Div", "Mul") and all(value.const is None for value in operands):
        # A computed divisor or an ordinary factor scales it back, as in a normalization.
        return node.op == "Mul" and opened >= set(operands)
    return not opened.isdisjoint(operands)


def _opens(node: Node) -> bool:
    if node.op in _GROWING or _is_square(node) or node.subgraphs:
        return True
    if domain_of(node):
        return not weights_of(node)
    if node.op in ("Einsum", "Gemm", "MatMul") and not weights_of(node):
        return _sums_any_number_of_terms(node)
    if node.op in ("Cast", "SequenceAt", "ConcatFromSequence"):
        return node.operand(0).dtype not in (TensorProto.BOOL, TensorProto.FLOAT, FLOAT16)
    return False


def _sums_any_number_of_terms(product: Node) -> bool:
    """Attention does too, but its weights add up to 1."""
    left = product.operand(0)
    shape = left.shape or ()
    summed = shape if product.op == "Einsum" else shape[:1] if product.get("transA") else shape[-1:]
    if summed and all(isinstance(size, int) for size in summed):
        return False
    while left.producer is not None and left.producer.op in (*groups.MOVING, "Cast", "Where"):
        left = left.producer.operand(-1 if left.producer.op == "Where" else 0)
    return left.producer is None or left.producer.op != "Softmax"

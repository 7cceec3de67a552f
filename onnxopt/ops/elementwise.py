"""Infer elementwise ops, and follow the integer arithmetic that shapes are computed with."""

import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Array, Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ops import groups
from onnxopt.ops.facts import (
    ITEM_DTYPES,
    Deduction,
    Fact,
    as_items,
    broadcast_shapes,
    can_have_items,
    fact_of,
    items_of,
    known_items,
    unknown_item,
)
from onnxopt.ops.info import OpInfo, infers

BOOL = TensorProto.BOOL
_LIMITS: dict[int, int] = {TensorProto.INT64: 2**63, TensorProto.INT32: 2**31, BOOL: 2}
_SHAPE_KEEPING = groups.ops("""
    Clip CumSum Hardmax InstanceNormalization LogSoftmax LpNormalization LRN
    MeanVarianceNormalization PRelu RotaryEmbedding ScatterElements ScatterND Softmax Trilu""")

# Min and Max are not here: they tell -0.0 from 0.0 by the order of their operands.
COMMUTATIVE = OpInfo(
    groups.ops("Add And BitwiseAnd BitwiseOr BitwiseXor Equal Mul Or Sum Xor"), commutative=True
)


def _less(a: Dim, b: Dim) -> Dim:
    if dims.at_most(a + 1, b):
        return 1
    return 0 if dims.at_most(b, a) else dims.if_negative(a - b, 1, 0)


def _equal(a: Dim, b: Dim) -> Dim:
    if a == b:
        return 1
    if dims.at_most(a + 1, b) or dims.at_most(b + 1, a):
        return 0
    return dims.if_negative(a - b, 0, dims.if_negative(b - a, 0, 1))


def _divide(a: Dim, b: Dim) -> Dim | None:
    """Divide as Div does: toward zero, which is down only if no operand is negative."""
    if b == 0:
        return None
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    if dims.is_nonnegative(a) and dims.is_nonnegative(b):
        return dims.floordiv(a, b)
    return dims.quotient(a, b)


def _modulo(a: Dim, b: Dim) -> Dim | None:
    if b == 0 or not (dims.is_nonnegative(a) and dims.is_nonnegative(b)):
        return None
    return a - b * dims.floordiv(a, b)


def _choose(condition: Dim, a: Dim, b: Dim) -> Dim:
    return dims.if_negative(-condition, a, b)


_ON_ITEMS: dict[str, Callable[..., Dim | None]] = {
    "Abs": lambda a: dims.maximum(a, -a),
    "Add": operator.add,
    "And": dims.minimum,
    "Div": _divide,
    "Equal": _equal,
    "Greater": lambda a, b: _less(b, a),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
    "Less": _less,
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "Max": lambda *items: reduce(dims.maximum, items),
    "Min": lambda *items: reduce(dims.minimum, items),
    "Mod": _modulo,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": lambda a: 1 - a,
    "Or": dims.maximum,
    "Relu": lambda a: dims.maximum(a, 0),
    "Sub": operator.sub,
    "Where": _choose,
}


def map_items(function: Callable[..., Dim | None], dtype: int, *operands: Array) -> Array:
    """Apply a function to items. A result that is unknown or might wrap becomes a new symbol."""

    def apply(*arguments: Dim) -> Dim:
        item = function(*arguments)
        if item is None:
            return unknown_item(dtype)
        if isinstance(item, int):
            fits = -_LIMITS[dtype] <= item < _LIMITS[dtype]
        else:
            fits = all(abs(factor) * 2 < _LIMITS[dtype] for factor in item.terms.values())
        return item if fits or dtype == BOOL else unknown_item(dtype)

    return as_items(np.frompyfunc(apply, len(operands), 1)(*operands))


def _items(node: Node, dtype: int, shape: Any) -> Array | None:
    if node.op not in _ON_ITEMS or not can_have_items(dtype, shape):
        return None
    operands = node.operands()
    # Arithmetic on data is not worth following; only what involves sizes, or is all constant.
    computed = [value for value in operands if not value.const]
    if computed and all(value.items is None for value in computed):
        return None
    arrays = [items for value in operands if (items := items_of(value)) is not None]
    return map_items(_ON_ITEMS[node.op], dtype, *arrays) if len(arrays) == len(operands) else None


@infers(*groups.UNARY)
def unary(node: Node, _: Deduction) -> Fact:
    x = node.operand(0)
    dtype = BOOL if node.op in groups.PREDICATES else x.dtype
    return Fact(dtype, x.shape, _items(node, dtype, x.shape), single=x.single)


@infers(*groups.BROADCASTING)
def broadcasting(node: Node, _: Deduction) -> Fact | None:
    if node.graph.opset < BROADCASTING_OPSET:
        return None
    operands = node.operands()
    typed = operands[1:] if node.op == "Where" else operands[:1] if node.op == "Pow" else operands
    dtype = BOOL if node.op in groups.PREDICATES else typed[0].dtype or typed[-1].dtype
    shape = broadcast_shapes(*[value.shape for value in operands if not value.single])
    if shape == () and any(value.single for value in operands):
        return Fact(dtype, single=True)
    return Fact(dtype, shape, _items(node, dtype, shape))


@infers("Identity")
def identity(node: Node, _: Deduction) -> Fact:
    return fact_of(node.operand(0))


@infers("Cast", "CastLike")
def cast(node: Node, _: Deduction) -> Fact | None:
    x = node.operand(0)
    dtype = node.get("to") if node.op == "Cast" else node.operand(1).dtype
    if not isinstance(dtype, int):  # a string before opset 6
        return None
    items = known_items(x) if x.dtype in ITEM_DTYPES else _whole_number(x)
    if items is None or dtype not in ITEM_DTYPES:
        return Fact(dtype, x.shape, single=x.single)
    if dtype == BOOL and x.dtype != BOOL:
        return Fact(dtype, x.shape, map_items(lambda item: 1 - _equal(item, 0), dtype, items))
    if dtype == TensorProto.INT32 and x.dtype == TensorProto.INT64:
        # A model that casts a size to int32 relies on its fitting; other numbers may wrap.
        return Fact(dtype, x.shape, map_items(lambda n: n if _is_size(n) else None, dtype, items))
    return Fact(dtype, x.shape, items)


def _whole_number(value: Value) -> Array | None:
    """Return a whole float constant as an item. dynamo writes a Range's 0 and 1 as floats."""
    if value.const is None or value.const.size != 1 or value.dtype != TensorProto.FLOAT:
        return None
    number = value.const.numpy().item()
    exact = number.is_integer() and abs(number) < 2**31
    return as_items(int(number), value.const.shape) if exact else None


def _is_size(item: Dim) -> bool:
    """Return whether an item is computed from sizes alone, and not from a tensor's contents."""
    return all(atom.is_from_sizes for atom in dims.atoms_in(item))


@infers(*_SHAPE_KEEPING)
def same_as_first(node: Node, _: Deduction) -> Fact:
    return Fact(node.operand(0).dtype, node.operand(0).shape)


@infers("BatchNormalization", "GroupNormalization", "LayerNormalization")
def normalization(node: Node, _: Deduction) -> Fact | None:
    return Fact(node.operand(0).dtype, node.operand(0).shape) if len(node.outputs) == 1 else None


@infers("RMSNormalization")
def rms_normalization(node: Node, _: Deduction) -> Fact:
    return Fact(node.operand(1).dtype, node.operand(0).shape)

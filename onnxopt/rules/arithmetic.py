"""Remove neutral operands, double negations, and choices that are none."""

import math

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.ir.tensor import is_integer
from onnxopt.ops import groups
from onnxopt.ops.facts import fits_into
from onnxopt.ops.random import is_training_dropout
from onnxopt.ops.table import op_info
from onnxopt.rewrite.algebra import ends_a_runtime_pattern
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    DOUBLE,
    FLOAT,
    FLOATS,
    either_order,
    scalar,
    single_use_producer,
    source,
    uniform,
)
from onnxopt.rewrite.rules import Stage, rule

# x + 0.0 is not x: it turns -0.0 into 0.0. The neutral element of addition is -0.0.
_NEUTRAL = {
    "Add": -0.0,
    "And": 1,
    "BitwiseOr": 0,
    "BitwiseXor": 0,
    "Div": 1,
    "Mul": 1,
    "Or": 0,
    "Pow": 1,
    "Sub": 0.0,
    "Xor": 0,
}
# Ops whose result is the same for an operand of -0.0 as for 0.0.
_SIGN_BLIND = groups.PREDICATES | groups.ops("Abs Cos Cosh Exp Log LogSoftmax Sigmoid Softmax")


def _beside(node: Node, element: float) -> Value | None:
    """Return the operand that is combined with a tensor full of `element`, and keeps its shape."""
    for x, other in either_order(node):
        if (found := uniform(other)) != element or not fits_into(other, x):
            continue
        signed = isinstance(found, float) and math.copysign(1, found) != math.copysign(1, element)
        if not signed and (x is node.inputs[0] or op_info(node).commutative):
            return None if _completes_a_normalization(node, x) else x
    return None


def _completes_a_normalization(node: Node, x: Value) -> bool:
    """Return whether the node is a normalization's scale or bias, which runtimes fuse with it."""
    if node.op == "Add" and (scaling := single_use_producer(x, "Mul")) is not None:
        return any(_completes_a_normalization(scaling, value) for value in scaling.operands())
    division = single_use_producer(x, "Div", "Cast") if node.op == "Mul" else None
    if division is not None and division.op == "Cast":
        division = single_use_producer(division.operand(0), "Div")
    return division is not None and _is_root_of_a_mean(division.operand(1))


def _is_root_of_a_mean(value: Value) -> bool:
    root = source(value, "Sqrt")
    total = None if root is None else source(root.operand(0), "Add")
    return total is not None and any(source(v, "ReduceMean") for v in total.operands())


@rule(*_NEUTRAL, exact=True)
def remove_neutral_operand(node: Node, graph: Builder) -> Value | None:
    """x * 1 = x / 1 = x - 0 = x, and so on, where no broadcast enlarges x"""
    # An integer power goes through a double, which cannot hold every int64.
    if node.op == "Pow" and node.operand(0).dtype not in FLOATS:
        return None
    return _beside(node, _NEUTRAL[node.op])


@rule("Add", exact=True)
def remove_unseen_zero(node: Node, graph: Builder) -> Value | None:
    """x + 0.0 = x where no reader can tell -0.0 from 0.0"""
    for user, _ in node.output.uses:
        if user.op not in _SIGN_BLIND:
            return None
    return _beside(node, 0.0)


@rule("BitwiseNot", "Neg", "Not", exact=True)
def remove_double_negation(node: Node, graph: Builder) -> Value | None:
    """Neg(Neg(x)) = x; Not alike"""
    inner = source(node.operand(0), node.op)
    return None if inner is None else inner.operand(0)


@rule("Abs", "Ceil", "Floor", "Relu", "Round", exact=True)
def remove_repetition(node: Node, graph: Builder) -> Value | None:
    """Relu(Relu(x)) = Relu(x); Abs, Ceil, Floor and Round alike"""
    return node.operand(0) if source(node.operand(0), node.op) else None


def _two_constants(node: Node) -> tuple[Value, Value, Value] | None:
    """Return x, a and b in op(op(x, a), b), where a and b are constants of one element."""
    for middle, b in either_order(node):
        inner = single_use_producer(middle, node.op)
        if inner is not None and scalar(b) is not None:
            return next(((x, a, b) for x, a in either_order(inner) if scalar(a) is not None), None)
    return None


def _combined(node: Node, graph: Builder, x: Value, a: Value, b: Value) -> Value:
    assert a.const is not None and b.const is not None
    with np.errstate(over="ignore"):
        both = (np.add if node.op == "Add" else np.multiply)(a.const.numpy(), b.const.numpy())
    return graph.node(node.op, x, graph.constant(both, a.dtype), like=node).output


@rule("Add", "Mul", exact=True, behind=("Add", "Mul"))
def merge_integer_constants(node: Node, graph: Builder) -> Value | None:
    """(x + a) + b = x + (a + b) for integers; Mul alike"""
    found = _two_constants(node)
    if found is None or not is_integer(found[1].dtype):
        return None
    return _combined(node, graph, *found)


@rule("Mul", exact=False, stage=Stage.FUSE, behind=["Mul"])
def merge_scales(node: Node, graph: Builder) -> Value | None:
    """(x * a) * b = x * (a * b) for floats of moderate size"""
    found = _two_constants(node)
    if found is None or found[1].dtype not in (FLOAT, DOUBLE):
        return None
    if any(ends_a_runtime_pattern(inner) for v in node.operands() if (inner := source(v, "Mul"))):
        return None
    moderate = all(1e-6 <= abs(scalar(factor)) <= 1e6 for factor in found[1:])
    return _combined(node, graph, *found) if moderate else None


def inverted(value: Value) -> Value | None:
    """Return y, where `value` is 1 / y and has the shape of y."""
    node = source(value, "Reciprocal", "Div")
    if node is None or node.op == "Reciprocal":
        return None if node is None else node.operand(0)
    one, y = node.operands()
    return y if scalar(one) == 1 and fits_into(one, y) else None


@rule("Mul", exact=False, behind=("Div", "Reciprocal"))
def divide_by_root(node: Node, graph: Builder) -> Value | None:
    """x * (1 / Sqrt(y)) = x / Sqrt(y), the form in which runtimes recognise a normalization"""
    for x, factor in either_order(node):
        root = inverted(factor) if len(factor.uses) == 1 else None
        # The inverse of a root never overflows, as that of a tiny number would.
        if root is not None and source(root, "Sqrt") and factor.graph is node.graph:
            return graph.Div(x, root)
    return None


@rule("Dropout", exact=True)
def remove_dropout(node: Node, graph: Builder) -> Value | None:
    """Dropout(x) = x outside training, where the mask is not read"""
    masked = any(mask.uses for mask in node.results()[1:])
    return None if masked or is_training_dropout(node) else node.operand(0)


def keeps_zero_sign(node: Node) -> bool:
    """Return whether a Where is safe from onnxruntime making 0.0 of a -0.0 in its first choice."""
    if node.output.dtype and node.output.dtype not in (*FLOATS, TensorProto.BFLOAT16):
        return True
    return all(
        scalar(value) is not None and str(scalar(value)) != "-0.0" for value in node.inputs[1:]
    )


def _decided(node: Node) -> Value | None:
    condition, x, y = node.operands()
    choice = True if x is y else uniform(condition)
    taken, left = (x, y) if choice else (y, x)
    whole = fits_into(condition, taken) and (x is y or fits_into(left, taken))
    return taken if choice is not None and whole else None


def _unnegated(node: Node, graph: Builder) -> Value | None:
    negation = single_use_producer(node.operand(0), "Not")
    if negation is None:
        return None
    return graph.Where(negation.operand(0), node.operand(2), node.operand(1), like=node)


@rule("Where", exact=True)
def simplify_where(node: Node, graph: Builder) -> Value | None:
    """Where(true, x, y) = Where(c, x, x) = x, and Where(Not(c), x, y) = Where(c, y, x)"""
    return _decided(node) or _unnegated(node, graph) if keeps_zero_sign(node) else None


@rule("Where", exact=False)
def simplify_float_where(node: Node, graph: Builder) -> Value | None:
    """The same for floats, where onnxruntime's own kernel may lose the sign of a zero"""
    return None if keeps_zero_sign(node) else _decided(node) or _unnegated(node, graph)

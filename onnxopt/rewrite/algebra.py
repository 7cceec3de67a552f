"""Read arithmetic as mathematics, whatever order an exporter wrote it in."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from onnxopt.ir import Node, Value
from onnxopt.ops.facts import fits_into
from onnxopt.rewrite.matching import FLOAT16, scalar, single_use_producer, sole_user, source

ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Neg")
SCALING = ("Mul", "Div")
_DEPTH = 6
ROUNDS_TO_INTEGERS = 2**22  # adding this much and taking it off again is a way to round a float32
_LARGEST_PEELED = 128  # of a shift; a larger one cancels digits, so its order matters

# A sum of products of values, each product with its coefficient.
Terms = dict[tuple[Value, ...], float]


def product(*values: Value) -> tuple[Value, ...]:
    """Return the key of a product in `Terms`, whatever the order of its factors."""
    return tuple(sorted(values, key=id))


def number(node: Node, position: int) -> float | None:
    """Return an operand of a binary node, if it is one finite number that enlarges nothing."""
    found = scalar(node.operand(position))
    usable = found is not None and fits_into(node.operand(position), node.operand(1 - position))
    return float(found) if usable and math.isfinite(found) else None


def multiplied_out(value: Value, depth: int = _DEPTH) -> Terms:
    """Return `value` as a polynomial in values that are shared or made by other ops."""
    node = (source if depth == _DEPTH else single_use_producer)(value, *ARITHMETIC)
    whole: Terms = {(value,): 1.0}
    if node is None or depth == 0:
        return whole
    if node.op == "Neg":
        return _times(multiplied_out(node.operand(0), depth - 1), {(): -1.0})
    first, second = number(node, 0), number(node, 1)
    if (node.op == "Div" and not second) or (node.op == "Pow" and second not in (2, 3)):
        return whole
    a: Terms = multiplied_out(node.operand(0), depth - 1) if first is None else {(): first}
    b: Terms = multiplied_out(node.operand(1), depth - 1) if second is None else {(): second}
    if node.op in ("Add", "Sub"):
        sign = 1 if node.op == "Add" else -1
        found = {key: a.get(key, 0) + sign * b.get(key, 0) for key in {**a, **b}}
    elif node.op == "Pow":
        found = _times(a, a) if second == 2 else _times(a, _times(a, a))
    else:
        found = _times(a, b if node.op == "Mul" else {(): 1 / b[()]})
    return found if len(found) <= 4 else whole


def _times(a: Terms, b: Terms) -> Terms:
    terms: Terms = {}
    for (left, p), (right, q) in itertools.product(a.items(), b.items()):
        key = product(*left, *right)
        terms[key] = terms.get(key, 0) + p * q
    return terms


def is_rounded(found: float, true: float, dtype: int) -> bool:
    """Return whether a coefficient is as near to `true` as constants of this dtype can get."""
    return math.isclose(found, true, rel_tol=2e-3 if dtype == FLOAT16 else 1e-6)


def equals(found: Terms, wanted: Terms, dtype: int) -> bool:
    """Return whether two polynomials are equal, up to the rounding of their coefficients."""
    same_products = found.keys() == wanted.keys()
    return same_products and all(is_rounded(found[key], wanted[key], dtype) for key in wanted)


def downstream(value: Value) -> Iterator[Value]:
    """Go through the results of the chain of arithmetic that alone reads `value`."""
    for _ in range(4):
        node = sole_user(value, *ARITHMETIC)
        if node is None:
            return
        value = node.output
        yield value


def ends_a_runtime_pattern(node: Node, depth: int = 3) -> bool:
    """Return whether a node ends a Gelu or normalization, which runtimes fuse only whole."""
    if node.op in ("Erf", "Tanh", "Sqrt"):
        return depth < 2
    inners = (
        source(value, "Add", "Div", "Mul", "Erf", "Sqrt", "Tanh") for value in node.operands()
    )
    return depth > 0 and any(ends_a_runtime_pattern(n, depth - 1) for n in inners if n is not None)


class Affine(NamedTuple):
    """This stands for scale * x + shift."""

    x: Value
    scale: float = 1.0
    shift: float = 0.0


def peel(value: Value, ops: tuple[str, ...] = ("Add", "Sub", "Mul", "Div")) -> Affine:
    """Return `value` as scale * x + shift, looking past arithmetic that only serves it."""
    found = Affine(value)
    while (node := single_use_producer(found.x, *ops)) is not None:
        first, second = number(node, 0), number(node, 1)
        constant = first if second is None else second
        if constant is None or (node.op == "Div" and not second):
            break
        if node.op in ("Add", "Sub") and abs(found.scale * constant) > _LARGEST_PEELED:
            break
        x, scale, shift = node.operand(second is None), found.scale, found.shift
        if node.op in ("Mul", "Div"):
            found = Affine(x, scale * (constant if node.op == "Mul" else 1 / constant), shift)
        elif node.op == "Sub" and second is None:
            found = Affine(x, -scale, shift + scale * constant)
        else:
            found = Affine(x, scale, shift + scale * (constant if node.op == "Add" else -constant))
    return found

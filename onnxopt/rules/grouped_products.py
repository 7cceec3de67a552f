"""Read a product head by head, even where `multiply_without_repeat` has grouped its heads.

All of this holds only if no size is 0, which is enough for an op whose kernel refuses those.
"""

from typing import NamedTuple

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.dims import Shape
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static
from onnxopt.rewrite.algebra import SCALING, peel
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import single_use_producer, sole_user, source
from onnxopt.rules.reshapes import reshaped_from


class Product(NamedTuple):
    """This stands for result = scale * MatMul(left, right)."""

    result: Value
    left: Value
    right: Value
    scale: float = 1.0
    is_grouped: bool = False  # whether each head of `right` serves several in a row of `left`


def nonempty_sizes(value: Value) -> Shape:
    """Return a shape, or () if unknown, given that no size is 0."""
    return tuple(map(dims.if_nonempty, value.shape or ()))


def before_idle_reshape(value: Value) -> Value:
    """Look past a Reshape that can change only an empty tensor."""
    if (node := source(value, "Reshape")) is None:
        return value
    before, after = nonempty_sizes(node.operand(0)), nonempty_sizes(value)
    is_idle = (
        len(before) == len(after) > 0
        and sum(a != b for a, b in zip(before, after, strict=True)) <= 1
    )
    return node.operand(0) if is_idle else value


def product_before(graph: Builder, result: Value) -> Product | None:
    """Return the product that only `result` is made of."""
    if (node := single_use_producer(result, "MatMul")) is not None:
        return Product(result, node.operand(0), node.operand(1))
    grouped, scale, _ = peel(_before_reshapes(result), SCALING)
    node = single_use_producer(grouped, "MatMul")
    if node is None or not _is_grouping(grouped, result) or not (right := _shared_heads(node)):
        return None
    _, heads, steps, _ = nonempty_sizes(result)
    left, sizes = _before_reshapes(node.operand(0)), nonempty_sizes(node.operand(0))
    if nonempty_sizes(left) != (sizes[0], heads, steps, sizes[-1]):
        if not is_static(target := (0, heads, steps, sizes[-1])):
            return None
        left = graph.Reshape(node.operand(0), shape=target)
    return Product(result, left, right, scale, True)


def product_after(left: Value) -> Product | None:
    """Return the product that alone reads `left`. A result of static sizes may stay grouped."""
    grouped = _reshapes_of(left)[-1]
    node = sole_user(grouped, "MatMul")
    if node is None or node.inputs[1] is grouped:
        return None
    if grouped is left:
        return Product(node.output, left, node.operand(1))
    if not _is_grouping(grouped, left) or not (right := _shared_heads(node)):
        return None
    sizes = nonempty_sizes(node.output)
    wanted = *nonempty_sizes(left)[1:3], sizes[-1]
    result = next((v for v in _reshapes_of(node.output) if nonempty_sizes(v)[1:] == wanted), None)
    if result is None and not is_static(sizes[1:]):
        return None
    return Product(result or node.output, left, right, 1.0, True)


def _is_grouping(grouped: Value, plain: Value) -> bool:
    """Return whether [B, G * n, S, D] has become [B, G, n * S, D] or [B, G, n, S, D]."""
    found, sizes = nonempty_sizes(grouped), nonempty_sizes(plain)
    if len(sizes) != 4 or len(found) < 4 or not is_static((sizes[1], found[1])) or not found[1]:
        return False
    batch, heads, steps, size = sizes
    count, each = found[1], dims.floordiv(heads, found[1])
    forms = (batch, count, each * steps, size), (batch, count, each, steps, size)
    return count * each == heads and found in forms


def _shared_heads(node: Node) -> Value | None:
    """Return the right operand of a grouped product, with one head for each group."""
    left, right = map(nonempty_sizes, node.operands())
    if not 4 <= len(left) == len(right) or left[1] != right[1]:
        return None
    if len(right) == 4:
        return node.operand(1)
    x = reshaped_from(node.operand(1))
    return x if x and right[2] == 1 and nonempty_sizes(x) == (*right[:2], *right[3:]) else None


def _before_reshapes(value: Value) -> Value:
    while (node := single_use_producer(value, *groups.RESHAPING)) is not None:
        value = node.operand(0)
    return value


def _reshapes_of(value: Value) -> list[Value]:
    """Return a value and the results of the chain of reshapes that alone reads it."""
    found = [value]
    while (node := sole_user(found[-1], *groups.RESHAPING)) and node.inputs[0] is found[-1]:
        found.append(node.output)
    return found

"""Build the nodes that compute with sizes at run time, and none where the sizes are numbers.

A size is an int, or an int64 tensor of the shape [1]. The functions here serve both ways of adding
nodes: a `Builder`, whose tensors are values, and a form's `Body`, whose tensors are names.
"""

import math
from collections.abc import Callable
from functools import reduce
from itertools import groupby
from typing import Any, Protocol, TypeVar

from onnx import TensorProto

from onnxopt.ir.dims import Dim, Polynomial

EXPAND_OPSET, ALLOWZERO_OPSET = 8, 14  # the first opsets with Expand, and with Reshape's allowzero

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class Emitter(Protocol[T_co]):
    """An emitter adds a node for a call such as `graph.Mul(a, b)`, and returns its result."""

    @property
    def opset(self) -> int: ...

    def integers(self, values: Any) -> T_co: ...

    def __getattr__(self, op: str) -> Callable[..., T_co]: ...


def vector(graph: Emitter[T], *sizes: int | T) -> T:
    """Return the sizes as one vector."""
    parts: list[Any] = []
    for are_numbers, group in groupby(sizes, lambda size: isinstance(size, int)):
        run = list(group)
        parts += [graph.integers(run)] if are_numbers else run
    if len(parts) > 1:
        return graph.Concat(*parts, axis=0)
    return parts[0] if parts else graph.integers([])


def size_along(graph: Emitter[T], x: T, axis: int) -> T:
    return graph.Gather(graph.Shape(x), graph.integers([axis]))


def product(graph: Emitter[T], *sizes: int | T) -> int | T:
    return _combined(graph, "Mul", math.prod, sizes)


def total(graph: Emitter[T], *sizes: int | T) -> int | T:
    return _combined(graph, "Add", sum, sizes)


def _combined(
    graph: Emitter[T], op: str, combine: Callable[[list[int]], int], sizes: tuple[int | T, ...]
) -> int | T:
    number = combine([size for size in sizes if isinstance(size, int)])
    if not (tensors := [size for size in sizes if not isinstance(size, int)]):
        return number
    if number != combine([]):
        tensors.append(graph.integers([number]))
    return reduce(getattr(graph, op), tensors)


def quotient(graph: Emitter[T], a: int | T, b: int | T) -> int | T:
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    return a if b == 1 else graph.Div(vector(graph, a), vector(graph, b))


def evaluated(graph: Emitter[T], size: Polynomial, factor_size: Callable[[Dim], T]) -> T:
    """Compute a symbolic size from its factors, each of which `factor_size` builds."""
    terms = (
        product(graph, number, *(factor_size(Polynomial({(atom,): 1})) for atom in atoms))
        for atoms, number in size.terms.items()
    )
    return vector(graph, total(graph, *terms))


def repeated(graph: Emitter[T], x: T, counts: T) -> T:
    """Repeat the axes of size 1, by a count for each axis of `x` that is 1 for all other axes."""
    return (graph.Expand if graph.opset >= EXPAND_OPSET else graph.Tile)(x, counts)


def reshaped_with_zeros(graph: Emitter[T], x: T, target: T) -> T:
    """Reshape so that a 0 in the target is a size of 0, without the attribute `allowzero`.

    A plain Reshape copies the operand's size where the target has a 0, so `x` gets its empty axes
    first. They start at size 1, beside a last axis that has size 0 only if `x` is empty.
    """
    kept = graph.Cast(graph.Cast(target, to=TensorProto.BOOL), to=TensorProto.INT64)
    counts = vector(graph, kept, 1)
    last = total(graph, product(graph, graph.ReduceProd(counts), 2), -1)
    filled = graph.Add(target, graph.Sub(graph.integers([1]), kept))
    x = graph.Reshape(x, vector(graph, filled, last))
    return graph.Reshape(repeated(graph, x, counts), target)

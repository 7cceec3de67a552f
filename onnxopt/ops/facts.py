"""A fact is what is known about a value. Shape rules read and state facts with these helpers."""

import math
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np
from onnx import TensorProto, TypeProto

from onnxopt.ir import Array, Node, Value, dims
from onnxopt.ir.arguments import argument, operand_for
from onnxopt.ir.dims import Dim, Shape

# Integer and boolean tensors up to this size carry a symbolic value for each element.
_MOST_ITEMS = 64
ITEM_DTYPES = (TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL)


class Fact(NamedTuple):
    """The items of a small integer tensor are its elements, as numbers or symbolic dims."""

    dtype: int = 0  # 0 if unknown, or not a tensor
    shape: Sequence[Dim | None] | None = None  # each None gets a symbol of its own
    items: Array | None = None  # of Dim objects, in the tensor's shape
    container: TypeProto | None = None  # the type of a sequence, map or optional
    single: bool = False  # in place of a shape: it is either [] or [1]


class CannotRunError(Exception):
    """The node fails on every input."""


class Deduction(Protocol):
    """A shape rule tells this what its node demands of the sizes."""

    def require(self, dim: Dim, lower_bound: int) -> None:
        """Note that the node being inferred fails unless dim >= lower_bound."""

    def require_equal(self, a: Dim, b: Dim) -> None:
        """Note that the node being inferred fails unless a == b."""


def fact_of(value: Value) -> Fact:
    return Fact(value.dtype, value.shape, known_items(value), value.container, value.single)


def fact_key(fact: Fact) -> Hashable:
    """Return a key that is equal for equal facts."""
    items = None if fact.items is None else tuple(fact.items.flat)
    container = fact.container and fact.container.SerializeToString()
    return fact.dtype, fact.shape, items, container, fact.single


def record(value: Value, fact: Fact) -> None:
    """Store a fact in a value, with a new symbol for each size that is not known."""
    value.dtype, shape, value.items, value.container, value.single = fact
    if shape is not None and None in shape:
        shape = [dims.symbol() if dim is None else dim for dim in shape]
    value.shape = None if shape is None else tuple(shape)  # type: ignore[arg-type]


def record_constant(value: Value) -> None:
    assert value.const is not None
    value.dtype, value.shape = value.const.dtype, value.const.shape
    value.items = value.container = None


def is_static(shape: Iterable[Dim | None] | None) -> TypeGuard[Sequence[int]]:
    """Return whether all these dims, or items, are known numbers."""
    return shape is not None and all(isinstance(dim, int) for dim in shape)


def can_have_items(dtype: int, shape: Sequence[Dim | None] | None) -> bool:
    """Return whether a tensor is small enough to follow. An empty one may have a long axis."""
    if dtype not in ITEM_DTYPES or not is_static(shape):
        return False
    return math.prod(filter(None, shape)) <= _MOST_ITEMS


def known_items(value: Value) -> Array | None:
    """Return the items of a small constant, or those that inference has found."""
    if value.items is None and value.const and can_have_items(value.dtype, value.shape):
        value.items = value.const.numpy().astype(np.int64).astype(object)
    return value.items


def single_item(value: Value | None) -> Dim | None:
    """Return the item of a tensor of one element, if it is known."""
    items = None if value is None else known_items(value)
    return items.item() if items is not None and items.size == 1 else None


def items_of(value: Value) -> Array | None:
    """Return a small tensor's items, with a new symbol for each one that is unknown."""
    if known_items(value) is None and can_have_items(value.dtype, value.shape):
        assert is_static(value.shape)
        count = math.prod(value.shape)
        value.items = as_items([unknown_item(value.dtype) for _ in range(count)], value.shape)
    return value.items


def unknown_item(dtype: int) -> Dim:
    low, high = (0, 1) if dtype == TensorProto.BOOL else (-math.inf, math.inf)
    return dims.symbol(low=low, high=high)


def as_items(elements: Any, shape: Any = None) -> Array:
    array = np.array(elements, object)
    return array if shape is None else array.reshape(shape)


def symbolic(node: Node, name: str, default: Any = ()) -> Any:
    """Return an argument, with a list that is computed at run time as dims where possible."""
    value = operand_for(node, name)
    if value is None or value.const is not None:
        return argument(node, name, default)
    items = items_of(value)
    return None if items is None else items.reshape(-1).tolist()


def static(node: Node, name: str, default: Any = ()) -> Any:
    """Return an argument that is a list of known integers, or None if it is not."""
    found = symbolic(node, name, default)
    return found if found is None or found is default or is_static(found) else None


def broadcast_shapes(*shapes: Shape | None) -> Shape | None:
    """Broadcast shapes, or return None if one is not known. Raises CannotRunError."""
    result: Shape = ()
    for shape in shapes:
        if shape is None:
            return None
        if not result:
            result = shape
        elif shape != result[max(len(result) - len(shape), 0) :]:
            lead = len(shape) - len(result)
            pairs = zip((1,) * lead + result, (1,) * -lead + shape, strict=True)
            result = tuple([broadcast_sizes(a, b) for a, b in pairs])
    return result


def broadcast(*shapes: Shape | None) -> Shape | None:
    """Broadcast shapes, or return None if one is not known or they do not fit."""
    try:
        return broadcast_shapes(*shapes)
    except CannotRunError:
        return None


def fits_into(small: Value, large: Value) -> bool:
    """Return whether broadcasting `small` against `large` is sure to keep the latter's shape."""
    if small.shape == ():
        return True
    return large.shape is not None and broadcast(large.shape, small.shape) == large.shape


def broadcast_sizes(a: Dim, b: Dim) -> Dim:
    """Return the size that two sizes broadcast to. Raises CannotRunError if they cannot."""
    if isinstance(a, int) and isinstance(b, int) and a != b and 1 not in (a, b):
        raise CannotRunError
    return dims.broadcast(a, b)

"""Infer the ops that read a shape, make a tensor of one, or give a tensor another."""

import math
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Tensor, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.constants import constant_of
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.facts import (
    CannotRunError,
    Deduction,
    Fact,
    as_items,
    broadcast_shapes,
    can_have_items,
    is_static,
    items_of,
    known_items,
    static,
    symbolic,
)
from onnxopt.ops.info import infers

INT64 = TensorProto.INT64


@infers("Constant")
def constant(node: Node, _: Deduction) -> Fact | None:
    """Read the items of a Constant, for those who infer before it has become an initializer."""
    tensor = constant_of(node.output)
    if tensor is None or not can_have_items(tensor.dtype, tensor.shape):
        return None
    return Fact(tensor.dtype, tensor.shape, as_items(tensor.numpy().astype(np.int64)))


def _reshaped(x: Value, shape: Any) -> Fact:
    items = known_items(x) if can_have_items(x.dtype, shape) else None
    return Fact(x.dtype, shape, None if items is None else items.reshape(shape))


@infers("Shape")
def shape_of(node: Node, _: Deduction) -> Fact:
    shape = node.operand(0).shape
    if shape is None:
        return Fact(INT64, [None])
    window = shape[node.get("start", 0) : node.get("end")]
    return Fact(INT64, [len(window)], as_items(window))


@infers("Size")
def size_of(node: Node, _: Deduction) -> Fact:
    shape = node.operand(0).shape
    return Fact(INT64, (), None if shape is None else as_items(dims.product(shape)))


@infers("Reshape")
def reshape(node: Node, deduction: Deduction) -> Fact:
    x, target = node.operand(0), symbolic(node, "shape", None)
    if target is None:
        return Fact(x.dtype)
    copies = not node.get("allowzero", 0)
    if copies and x.shape is not None:
        for size in target[len(x.shape) :]:  # a 0 there has no dim to copy
            if dims.is_nonnegative(size):
                deduction.require(size, 1)
    shape = [_entry(size, axis, x.shape, copies) for axis, size in enumerate(target)]
    if -1 in target:
        axis = target.index(-1)
        others = [size for size in shape[:axis] + shape[axis + 1 :] if size is not None]
        if copies:  # -1 has no meaning beside a 0
            if 0 in others:
                raise CannotRunError
            for size in others:
                deduction.require(size, 1)
        if x.shape is not None and len(others) == len(shape) - 1:
            shape[axis] = _left_over(x.shape, others, copies)
    if is_static(x.shape) and is_static(shape) and math.prod(x.shape) != math.prod(shape):
        raise CannotRunError
    known = [size for size in shape if size is not None]
    if x.shape is not None and len(known) == len(shape) and -1 not in target:
        deduction.require_equal(dims.product(x.shape), dims.product(known))
    return _reshaped(x, shape)


def _entry(size: Dim, axis: int, before: Shape | None, copies: bool) -> Dim | None:
    """Return the size that an entry of a Reshape's target gives, even if it is 0 at run time."""
    if not dims.is_nonnegative(size):
        return None
    if not copies or dims.is_positive(size):
        return size
    if before is None:
        return None
    return dims.nonzero_or(size, before[axis]) if axis < len(before) else size


def _left_over(before: Shape, others: list[Dim], never_zero: bool) -> Dim | None:
    """Return the size that the -1 in a Reshape's target stands for.

    The specification forbids a 0 beside it under `allowzero` too, but onnxruntime then leaves the
    zeros out on both sides. That gives the same wherever a dim that may be 0 cancels.
    """
    factors, divisors = list(before), []
    for size in others:
        if size in factors:
            factors.remove(size)
        else:
            divisors.append(size)
    if not never_zero and not all(map(dims.is_positive, divisors)):
        return None
    return dims.floordiv(dims.product(factors), dims.product(divisors))


@infers("Flatten")
def flatten(node: Node, _: Deduction) -> Fact:
    x, axis = node.operand(0), node.get("axis", 1)
    if x.shape is None:
        return Fact(x.dtype, [None, None])
    return _reshaped(x, (dims.product(x.shape[:axis]), dims.product(x.shape[axis:])))


@infers("Squeeze")
def squeeze(node: Node, _: Deduction) -> Fact:
    x, axes = node.operand(0), static(node, "axes")
    if x.shape is None or axes is None or axes == []:  # runtimes differ on an empty list
        return Fact(x.dtype)
    if not axes:
        if not all(isinstance(dim, int) or dims.bounds(dim)[0] > 1 for dim in x.shape):
            return Fact(x.dtype)
        return _reshaped(x, [dim for dim in x.shape if dim != 1])
    dropped = {from_front(axis, len(x.shape)) for axis in axes}
    if any(isinstance(x.shape[axis], int) and x.shape[axis] != 1 for axis in dropped):
        raise CannotRunError
    return _reshaped(x, [dim for axis, dim in enumerate(x.shape) if axis not in dropped])


@infers("Unsqueeze")
def unsqueeze(node: Node, _: Deduction) -> Fact:
    x, axes = node.operand(0), static(node, "axes")
    if x.shape is None or axes is None:
        return Fact(x.dtype)
    shape = list(x.shape)
    for axis in sorted(from_front(axis, len(x.shape) + len(axes)) for axis in axes):
        shape.insert(axis, 1)
    return _reshaped(x, shape)


@infers("Transpose")
def transpose(node: Node, _: Deduction) -> Fact:
    x, perm = node.operand(0), node.get("perm")
    if x.shape is None:
        return Fact(x.dtype, None if perm is None else [None] * len(perm))
    perm = range(len(x.shape))[::-1] if perm is None else perm
    if sorted(perm) != list(range(len(x.shape))):
        raise ValueError("not a permutation")
    items = known_items(x)
    return Fact(
        x.dtype, [x.shape[i] for i in perm], None if items is None else items.transpose(perm)
    )


@infers("Expand")
def expand(node: Node, _: Deduction) -> Fact:
    x, target = node.operand(0), symbolic(node, "shape", None)
    if target is None or any(isinstance(size, int) and size < 0 for size in target):
        return Fact(x.dtype)
    return _filled(x.dtype, broadcast_shapes(x.shape, tuple(target)), known_items(x))


@infers("ConstantOfShape")
def constant_of_shape(node: Node, _: Deduction) -> Fact:
    target, fill = items_of(node.operand(0)), node.get("value")
    dtype = TensorProto.FLOAT if fill is None else fill.data_type
    if target is None:
        return Fact(dtype)
    shape = tuple(target.reshape(-1))
    if not can_have_items(dtype, shape):
        return Fact(dtype, shape)
    item = Tensor.from_proto(fill, node.graph.model.vault).numpy().item()
    return _filled(dtype, shape, as_items(int(item)))


def _filled(dtype: int, shape: Any, items: Any) -> Fact:
    known = items is not None and can_have_items(dtype, shape)
    return Fact(dtype, shape, np.broadcast_to(items, shape) if known else None)


@infers("Tile")
def tile(node: Node, _: Deduction) -> Fact:
    x, repeats = node.operand(0), symbolic(node, "repeats", None)
    if x.shape is None or repeats is None:
        return Fact(x.dtype, None if x.shape is None else [None] * len(x.shape))
    return Fact(x.dtype, [size * count for size, count in zip(x.shape, repeats, strict=True)])


@infers("Range")
def range_of(node: Node, _: Deduction) -> Fact | None:
    dtype = next((value.dtype for value in node.operands() if value.dtype), 0)
    known = [items.item() for value in node.operands() if (items := items_of(value)) is not None]
    if len(known) < 3:
        return Fact(dtype, [None])
    start, limit, step = known
    if not isinstance(step, int) or step == 0:
        return Fact(dtype, [None])
    count = dims.maximum(dims.ceildiv(limit - start if step > 0 else start - limit, abs(step)), 0)
    if not isinstance(count, int) or not can_have_items(dtype, [count]):
        return Fact(dtype, [count])
    return Fact(dtype, [count], as_items([start + step * index for index in range(count)]))


@infers("Pad")
def pad(node: Node, deduction: Deduction) -> Fact:
    x, pads, axes = node.operand(0), symbolic(node, "pads", None), static(node, "axes")
    if x.shape is None or pads is None or axes is None:
        return Fact(x.dtype, None if x.shape is None else [None] * len(x.shape))
    shape = list(x.shape)
    axes = range(len(shape)) if axes == () else axes
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        shape[axis] += before + after
        deduction.require(shape[axis], 0)
    return Fact(x.dtype, shape)

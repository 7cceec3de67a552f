"""Infer the ops that cut, join, pick from or reduce tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from onnxopt.ir import Node, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops import groups
from onnxopt.ops.elementwise import map_items
from onnxopt.ops.facts import (
    CannotRunError,
    Deduction,
    Fact,
    as_items,
    can_have_items,
    is_static,
    items_of,
    known_items,
    static,
    symbolic,
)
from onnxopt.ops.info import infers

# Exporters write either for "to the end", and onnxruntime reads both so, whatever the size.
OPEN_ENDS = (2**31 - 1, 2**63 - 1)


def slice_bounds(size: Dim, start: Dim, end: Dim, step: int) -> tuple[Dim, Dim]:
    """Return the first index that a Slice takes along one axis, and how many it takes."""
    if step > 0:
        first = _clamped(start, size, 0, size)
        if step == 1 and end in OPEN_ENDS and isinstance(start, int) and -dims.MOST < start < 0:
            return first, dims.minimum(size, -start)  # a form whose bounds are tight
        stop = size if end in OPEN_ENDS else _clamped(end, size, 0, size)
        return first, dims.maximum(dims.ceildiv(stop - first, step), 0)
    if end in OPEN_ENDS:  # going backward, the specification would take nothing
        end = -dims.MOST
    if start in (-1, *OPEN_ENDS[1:]) and isinstance(end, int) and end <= -dims.MOST:
        return size - 1, dims.ceildiv(size, -step)  # the whole axis, reversed
    first, stop = _clamped(start, size, 0, size - 1), _clamped(end, size, -1, size - 1)
    return first, dims.maximum(dims.ceildiv(first - stop, -step), 0)


def _clamped(index: Dim, size: Dim, low: int, high: Dim) -> Dim:
    if isinstance(index, int) and abs(index) >= dims.MOST:
        return high if index > 0 else dims.minimum(low, high)
    from_back = dims.maximum(index + size, low)
    if isinstance(index, int) and index < 0 and low == 0 and high == size:
        return from_back  # which is never past the size
    if index == 0 and high == size:
        return 0
    return dims.minimum(dims.if_negative(index, from_back, index), high)


def slice_arguments(node: Node) -> list[tuple[int, Dim, Dim, int]] | None:
    """Return (axis, start, end, step) for each axis that a Slice names."""
    starts, ends = symbolic(node, "starts"), symbolic(node, "ends")
    if starts is None or ends is None:
        return None
    axes, steps = static(node, "axes", range(len(starts))), static(node, "steps", [1] * len(starts))
    if axes is None or steps is None or 0 in steps:
        return None
    if not len(axes) == len(starts) == len(ends) == len(steps):
        return None
    return list(zip(axes, starts, ends, steps, strict=True))


@infers("Slice")
def slice_of(node: Node, _: Deduction) -> Fact:
    x, cuts = node.operand(0), slice_arguments(node)
    if x.shape is None or cuts is None:
        return Fact(x.dtype, None if x.shape is None else [None] * len(x.shape))
    shape: list[Dim | None] = list(x.shape)
    items = known_items(x)
    for axis, start, end, step in cuts:
        first, count = slice_bounds(x.shape[axis], start, end, step)
        shape[axis] = count
        if items is not None and isinstance(first, int) and isinstance(count, int):
            items = items.take(np.array([first + step * i for i in range(count)], np.int64), axis)
        else:
            items = None
    return Fact(x.dtype, shape, items)


@infers("Concat")
def concat(node: Node, _: Deduction) -> Fact:
    operands = node.operands()
    dtype = next((value.dtype for value in operands if value.dtype), 0)
    shapes = [value.shape for value in operands if value.shape is not None]
    if not shapes:
        return Fact(dtype)
    if any(len(shape) != len(shapes[0]) for shape in shapes):
        raise CannotRunError
    axis = from_front(node.get("axis", 1), len(shapes[0]))
    shape: list[Dim | None] = []
    for index, sizes in enumerate(zip(*shapes, strict=True)):
        if index == axis:
            shape.append(sum(sizes) if len(shapes) == len(operands) else None)
        else:
            shape.append(_shared_size(sizes, shapes, axis))
    if not can_have_items(dtype, shape) or all(known_items(v) is None for v in operands):
        return Fact(dtype, shape)
    parts = [items for value in operands if (items := items_of(value)) is not None]
    return Fact(dtype, shape, np.concatenate(parts, axis) if len(parts) == len(operands) else None)


def _shared_size(sizes: Sequence[Dim], shapes: Sequence[Shape], axis: int) -> Dim | None:
    """Return a Concat's size along another axis, where an empty operand may have any size."""
    parts = list(zip(sizes, shapes, strict=True))
    parts = [(size, shape) for size, shape in parts if shape[axis] != 0] or parts
    if fixed := {size for size, _ in parts if isinstance(size, int)}:
        return fixed.pop() if len(fixed) == 1 else None
    if len({size for size, _ in parts}) == 1:
        return parts[0][0]
    for size, shape in parts:
        if all(map(dims.is_positive, shape)):
            return size
    if len(parts) > 2:
        return None
    (first, _), (second, shape) = parts
    return dims.unless_empty(dims.product(shape), second, first)


@infers("Split")
def split(node: Node, _: Deduction) -> list[Fact]:
    x, sizes, count = node.operand(0), symbolic(node, "split"), len(node.outputs)
    if x.shape is None:
        return [Fact(x.dtype)] * count
    axis = from_front(node.get("axis", 0), len(x.shape))
    if sizes is None:
        sizes = [None] * count
    elif not sizes:
        each = dims.ceildiv(x.shape[axis], count)
        sizes = [each] * (count - 1) + [x.shape[axis] - each * (count - 1)]
        if node.graph.opset < 18:  # only even splits are valid
            sizes = [each] * count
    items = known_items(x)
    parts: Any = [None] * count
    if items is not None and is_static(sizes):
        parts = np.split(items, np.cumsum(sizes)[:-1], axis)
    return [
        Fact(x.dtype, (*x.shape[:axis], size, *x.shape[axis + 1 :]), part)
        for size, part in zip(sizes, parts, strict=True)
    ]


@infers("SplitToSequence")
def split_to_sequence(node: Node, _: Deduction) -> Fact | None:
    x = node.operand(0)
    if node.input(1) is None or node.get("keepdims", 1) or not x.dtype:
        return None
    # onnxruntime drops the axis here, and the specification keeps it.
    element = helper.make_tensor_type_proto(x.dtype, None)
    return Fact(container=helper.make_sequence_type_proto(element))


@infers("Gather")
def gather(node: Node, _: Deduction) -> Fact:
    x, indices = node.operand(0), node.operand(1)
    if x.shape is None or indices.shape is None:
        return Fact(x.dtype)
    axis = from_front(node.get("axis", 0), len(x.shape))
    shape = x.shape[:axis] + indices.shape + x.shape[axis + 1 :]
    if can_have_items(x.dtype, shape) and (items := known_items(x)) is not None:
        picks = known_items(indices)
        if picks is not None and is_static(picks.flat):
            return Fact(x.dtype, shape, as_items(items.take(picks.astype(np.int64), axis)))
    return Fact(x.dtype, shape)


@infers("GatherElements")
def gather_elements(node: Node, _: Deduction) -> Fact:
    return Fact(node.operand(0).dtype, node.operand(1).shape)


@infers("NonZero")
def non_zero(node: Node, _: Deduction) -> Fact:
    shape = node.operand(0).shape
    return Fact(TensorProto.INT64, [len(shape) if shape else None, None])  # a scalar: 0 or 1 rows


@infers("TopK")
def top_k(node: Node, _: Deduction) -> list[Fact]:
    x, k = node.operand(0), symbolic(node, "k")
    shape: list[Dim | None] | None = None
    if x.shape is not None:
        shape = list(x.shape)
        shape[node.get("axis", -1)] = k[0] if isinstance(k, list) else k
    return [Fact(x.dtype, shape), Fact(TensorProto.INT64, shape)]


def reduced_axes(node: Node) -> list[int] | None:
    """Return the axes of a reduction, counted from the front and sorted."""
    shape = node.operand(0).shape
    axes = [node.get("axis", 0)] if node.op.startswith("Arg") else static(node, "axes")
    if shape is None or axes is None or not all(-len(shape) <= a < len(shape) for a in axes):
        return None
    if not axes and not node.get("noop_with_empty_axes", 0):
        return list(range(len(shape)))
    return sorted({from_front(axis, len(shape)) for axis in axes})


@infers(*groups.REDUCTIONS, "ArgMax", "ArgMin")
def reduce(node: Node, _: Deduction) -> Fact:
    x, axes, keep = node.operand(0), reduced_axes(node), node.get("keepdims", 1)
    dtype = TensorProto.INT64 if node.op.startswith("Arg") else x.dtype
    if x.shape is None or axes is None:
        return Fact(dtype, [None] * len(x.shape) if keep and x.shape is not None else None)
    shape = [1 if i in axes else size for i, size in enumerate(x.shape) if keep or i not in axes]
    items = known_items(x)
    if items is None or items.ndim != 1 or not axes or node.op not in ("ReduceProd", "ReduceSum"):
        return Fact(dtype, shape)
    total = dims.product(items) if node.op == "ReduceProd" else sum(items)
    if isinstance(total, int) and abs(total) > 2**53:  # onnxruntime accumulates in a double
        return Fact(dtype, shape)
    return Fact(dtype, shape, map_items(lambda item: item, dtype, as_items(total, shape)))

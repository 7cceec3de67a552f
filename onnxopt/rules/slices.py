"""Simplify Slice and Gather."""

from typing import cast

from onnxopt.ir import Node, Value, dims
from onnxopt.ops.facts import static
from onnxopt.ops.indexing import OPEN_ENDS, slice_arguments, slice_bounds
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import axis_of, integer, same_shape, single_use_producer
from onnxopt.rewrite.rules import rule

Cuts = dict[int, tuple[int, int, int]]  # axis: (start, end, step)

_MOST_READERS = 128


def constant_cuts(node: Node) -> Cuts | None:
    """Return a Slice's cuts by axis from the front, without the axes that it takes whole."""
    found, shape = slice_arguments(node), node.operand(0).shape
    if found is None:
        return None
    cuts = {}
    for axis, start, end, step in found:
        if shape is not None and -len(shape) <= axis < len(shape):
            axis %= len(shape)
            if step == 1 and slice_bounds(shape[axis], start, end, step) == (0, shape[axis]):
                continue
        elif shape is not None or axis < 0:
            return None
        if not isinstance(start, int) or not isinstance(end, int) or axis in cuts:
            return None
        if (start, step) != (0, 1) or end not in OPEN_ENDS:
            cuts[axis] = start, end, step
    return cuts


def sliced(graph: Builder, x: Value, cuts: Cuts) -> Value:
    starts, ends, steps = map(list, zip(*cuts.values(), strict=True))
    strides = None if set(steps) == {1} else steps  # before opset 10 there are none
    return graph.Slice(x, starts=starts, ends=ends, axes=list(cuts), steps=strides)


@rule("Slice", exact=True)
def remove_whole_slice(node: Node, graph: Builder) -> Value | None:
    """Slice(x) = x where it takes everything, in order"""
    return node.operand(0) if constant_cuts(node) == {} else None


@rule("Slice", exact=True)
def merge_slices(node: Node, graph: Builder) -> Value | None:
    """Slice(Slice(x)) = Slice(x)"""
    inner = single_use_producer(node.operand(0), "Slice")
    first, second = (None, None) if inner is None else (constant_cuts(inner), constant_cuts(node))
    if inner is None or not first or not second:
        return None
    merged = {**first, **second}
    for axis in first.keys() & second.keys():
        (start, end, step), (then_start, then_end, then_step) = first[axis], second[axis]
        if min(start, end, then_start, then_end) < 0 or step != 1 or then_step < 1:
            return None
        if max(start, then_start) >= dims.MOST:
            return None
        if then_end not in OPEN_ENDS and then_end < dims.MOST:
            end = start + then_end if end in OPEN_ENDS else min(end, start + then_end)
        merged[axis] = start + then_start, end, then_step
    return sliced(graph, inner.operand(0), merged)


@rule("Slice", exact=True)
def slices_to_split(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Slices that cut one axis into adjoining parts = Split"""
    x, span = node.operand(0), _span(node)
    if span is None or span[1] != 0 or x.shape is None or x.const is not None:
        return None
    if len(x.uses) > _MOST_READERS:  # each slice that starts at 0 looks at all the others
        return None
    siblings = [n for n in x.users() if n.op == "Slice" and n.graph is node.graph and not n.frozen]
    spans = {n: found for n in siblings if n.inputs[0] is x and (found := _span(n))}
    following = {found[:2]: n for n, found in spans.items()}
    axis, parts = span[0], [node]
    while (end := sum(spans[parts[-1]][1:])) != x.shape[axis]:
        if (axis, end) not in following:
            return None
        parts.append(following[axis, end])
    if len(parts) < 2:
        return None
    graph.before = node.graph.earliest(parts)
    sizes = [spans[part][2] for part in parts]
    split = graph.node("Split", x, results=len(parts), axis=axis, split=sizes)
    return {part.output: piece for part, piece in zip(parts, split.results(), strict=True)}


def _span(node: Node) -> tuple[int, int, int] | None:
    """Return (axis, first index, count) if a Slice takes a fixed, unbroken part of one axis."""
    if node.memo is None:  # each of its siblings may ask
        node.memo = _find_span(node)
    return cast(tuple[int, int, int] | None, node.memo)


def _find_span(node: Node) -> tuple[int, int, int] | None:
    cuts, shape = constant_cuts(node), node.operand(0).shape
    if cuts is None or len(cuts) != 1 or shape is None:
        return None
    ((axis, (start, end, step)),) = cuts.items()
    first, count = slice_bounds(shape[axis], start, end, step) if step == 1 else (None, None)
    if isinstance(first, int) and isinstance(count, int) and count:
        return axis, first, count
    return None


@rule("Gather", exact=True)
def remove_whole_gather(node: Node, graph: Builder) -> Value | None:
    """Gather(x, [0, 1, ..., n - 1]) = x where that axis has n entries"""
    x, indices = node.operand(0), node.operand(1).const
    if indices is None or len(indices.shape) != 1 or not same_shape(x, node.output):
        return None
    is_whole = indices.size < 1 << 16 and indices.numpy().tolist() == [*range(indices.size)]
    return x if is_whole else None


@rule("Unsqueeze", exact=True)
def gather_keeping_axis(node: Node, graph: Builder) -> Value | None:
    """Unsqueeze(Gather(x, i)) = Gather(x, [i]) where it restores the same axis"""
    inner = single_use_producer(node.operand(0), "Gather")
    index = integer(inner.operand(1)) if inner and inner.operand(1).shape == () else None
    if inner is None or index is None:
        return None
    axis, axes = axis_of(inner, inner.operand(0)), static(node, "axes")
    if axis is None or axes != [axis]:
        return None
    return graph.Gather(inner.operand(0), graph.integers([index]), like=inner)

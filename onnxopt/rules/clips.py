"""Merge Clips, and the Relu, Min and Max that amount to one."""

from typing import Any

from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import argument
from onnxopt.ops.facts import fits_into
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import FLOAT, FLOATS, either_order, scalar, single_use_producer
from onnxopt.rewrite.rules import rule


def clip_bounds(node: Node) -> tuple[Any, Any] | None:
    """Return the bounds of a Clip or Relu, if constant and in order. A missing one is ()."""
    if node.op == "Relu":
        return 0, ()
    low, high = argument(node, "min"), argument(node, "max")
    given = [bound for bound in (low, high) if bound != ()]
    if None in given or any(bound != bound for bound in given) or given != sorted(given):
        return None
    return low, high


@rule("Clip", "Relu", exact=True)
def merge_clips(node: Node, graph: Builder) -> Value | None:
    """Clip(Clip(x)) = Clip(Relu(x)) = Relu(Clip(x)) = Clip(x) where the ranges overlap"""
    inner = single_use_producer(node.operand(0), "Clip", "Relu")
    if inner is None or "Clip" not in (inner.op, node.op) or not inner.operand(0).dtype:
        return None
    first, second = clip_bounds(inner), clip_bounds(node)
    if first is None or second is None:
        return None
    lows, highs = ([b for b in pair if b != ()] for pair in zip(first, second, strict=True))
    # A Clip without a bound stops at the largest finite number, and so would cut an infinite one.
    if any(abs(bound) == float("inf") for bound in lows + highs):
        return None
    low, high = max(lows, default=None), min(highs, default=None)
    if low is not None and high is not None and low >= high:
        return None
    return graph.Clip(inner.operand(0), min=low, max=high)


@rule("Max", "Min", exact=False)
def min_max_to_clip(node: Node, graph: Builder) -> Value | None:
    """Min(Max(x, low), high) = Clip(x, low, high), up to the sign of a zero"""
    if len(node.inputs) != 2 or node.output.dtype not in (FLOATS if graph.opset >= 12 else [FLOAT]):
        return None
    for middle, outer in either_order(node):
        inner = single_use_producer(middle, "Max" if node.op == "Min" else "Min")
        if inner is None or len(inner.inputs) != 2 or scalar(outer) is None:
            continue
        for x, bound in either_order(inner):
            low, high = (bound, outer) if node.op == "Min" else (outer, bound)
            ordered = scalar(bound) is not None and scalar(low) < scalar(high)
            if ordered and fits_into(low, x) and fits_into(high, x):
                return graph.Clip(x, min=scalar(low), max=scalar(high))
    return None

"""Remove a Pad that adds nothing, follows another, or feeds an op that can pad by itself."""

import math
from typing import Any, NamedTuple

from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import argument
from onnxopt.ops.facts import static
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import rank, single_use_producer
from onnxopt.rewrite.rules import Stage, rule


class _Padding(NamedTuple):
    x: Value
    pads: list[int]  # before each axis, then after each
    fill: Any


def _constant_padding(node: Node | None) -> _Padding | None:
    """Read a Pad that adds a known constant and crops nothing, or return None."""
    if node is None or node.get("mode", "constant") != "constant":
        return None
    pads, axes, fill = static(node, "pads"), static(node, "axes"), argument(node, "value", 0.0)
    count = rank(node.operand(0))
    if not pads or axes is None or fill is None or min(pads) < 0:
        return None
    if axes:
        if not count or len(pads) != 2 * len(axes) or not -count <= min(axes) <= max(axes) < count:
            return None
        given, pads = pads, [0] * 2 * count
        for index, axis in enumerate(axes):
            pads[axis % count :: count] = given[index :: len(axes)]
    return _Padding(node.operand(0), pads, fill)


@rule("Pad", exact=True)
def remove_zero_pad(node: Node, graph: Builder) -> Value | None:
    """Pad(x, [0, ..., 0]) = x"""
    pads = static(node, "pads")
    return node.operand(0) if pads and not any(pads) else None


@rule("Pad", exact=True)
def widen_pad_axes(node: Node, graph: Builder) -> Value | None:
    """Constant int32 axes of a Pad become int64, since ONNX's inference refuses any other"""
    given, axes = node.input(3), argument(node, "axes")
    if given is None or given.dtype != TensorProto.INT32 or not axes:
        return None
    return graph.Pad(node.operand(0), node.operand(1), node.input(2), axes=axes, like=node)


@rule("Pad", exact=True)
def merge_pads(node: Node, graph: Builder) -> Value | None:
    """Pad(Pad(x, a), b) = Pad(x, a + b) where both add the same constant"""
    inner = _constant_padding(single_use_producer(node.operand(0), "Pad"))
    outer = None if inner is None else _constant_padding(node)
    if inner is None or outer is None or len(inner.pads) != len(outer.pads):
        return None
    if inner.fill != outer.fill or math.copysign(1, inner.fill) != math.copysign(1, outer.fill):
        return None
    pads = [a + b for a, b in zip(inner.pads, outer.pads, strict=True)]
    return graph.Pad(inner.x, None, node.input(2), pads=pads, like=node)


# MaxPool is left out: where it pads by itself, its kernel turns -inf into the lowest float.
@rule("AveragePool", "Conv", exact=False, stage=Stage.FUSE)
def fold_pad(node: Node, graph: Builder) -> Value | None:
    """Conv(Pad(x, 0)) = Conv(x, pads); AveragePool alike"""
    padding = _constant_padding(single_use_producer(node.operand(0), "Pad"))
    if padding is None or node.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return None
    count = len(padding.pads) // 2
    before, after = padding.pads[:count], padding.pads[count:]
    own = node.get("pads") or [0] * 2 * (count - 2)
    if any(before[:2] + after[:2]) or count < 3 or len(own) != 2 * (count - 2):
        return None
    if padding.fill != 0 or (any(own) and node.get("auto_pad") == "VALID"):
        return None
    pads = [a + b for a, b in zip(own, before[2:] + after[2:], strict=True)]
    changes: dict[str, Any] = {"pads": pads, "auto_pad": None}
    if node.op == "AveragePool":
        # onnxruntime refuses a window that could lie wholly in the padding.
        fits = all(
            pad < size for pad, size in zip(pads, node.get("kernel_shape") * 2, strict=False)
        )
        if not fits or node.get("ceil_mode", 0) or set(node.get("dilations", [1])) != {1}:
            return None
        # It also refuses an empty axis, which the Pad would have filled.
        sizes = padding.x.shape
        if sizes is None or not all(map(dims.is_positive, sizes[2:])):
            return None
        if any(own) and not node.get("count_include_pad", 0):
            return None
        changes["count_include_pad"] = 1
    return graph.node(node.op, padding.x, *node.inputs[1:], like=node, **changes).output

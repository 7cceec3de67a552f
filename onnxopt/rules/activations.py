"""Recompose written-out activations. Each rule starts at the nonlinear node in the middle."""

import math

from onnxopt.ir import Node, Value
from onnxopt.rewrite.algebra import (
    ARITHMETIC,
    downstream,
    equals,
    is_rounded,
    multiplied_out,
    peel,
    product,
)
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import other_operand, sole_user
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.clips import clip_bounds

_TANH_SCALE = math.sqrt(2 / math.pi)


@rule("Erf", "Tanh", exact=False, stage=Stage.RECOMPOSE, behind=ARITHMETIC)
def recompose_gelu(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """x/2 * (1 + Erf(x/√2)) = Gelu(x), and the approximation with Tanh alike (opset 20)"""
    dtype = node.output.dtype
    if not dtype or not graph.can_emit("Gelu", dtype):
        return None
    inside = multiplied_out(node.operand(0))
    x = next((values[0] for values in inside if values), None)
    if x is None:
        return None
    if node.op == "Erf":
        wanted, approximate = {product(x): math.sqrt(0.5)}, None
    else:
        wanted, approximate = {(x,): _TANH_SCALE, (x, x, x): 0.044715 * _TANH_SCALE}, "tanh"
    if equals(inside, wanted, dtype):
        for result in downstream(node.output):
            if equals(multiplied_out(result), {(x,): 0.5, product(x, node.output): 0.5}, dtype):
                return {result: graph.Gelu(x, approximate=approximate)}
    return None


@rule("Clip", exact=False, stage=Stage.RECOMPOSE)
def recompose_hard_sigmoid(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Clip(a*x + b, 0, c) / c = HardSigmoid(x), also with a factor x in between"""
    dtype, clipped = node.output.dtype, node.output
    low, high = clip_bounds(node) or (1, 0)
    x, scale, shift = peel(node.operand(0))
    if not dtype or low != 0 or not high or not 0 < high < math.inf:
        return None
    if not graph.can_emit("HardSigmoid", dtype):
        return None
    alpha, beta = scale / high, shift / high
    # A bare Relu6 is left for runtimes to fuse, and a large shift would cancel differently.
    if x is node.operand(0) or not 1e-3 < abs(alpha) < 1e3 or abs(beta) > 16:
        return None
    # OpenVINO fuses the written-out form and HardSwish into a convolution, but no HardSigmoid.
    is_wanted = graph.target.is_for_onnxruntime
    is_swish = _is_standard(alpha, beta, dtype) and graph.can_emit("HardSwish", dtype)
    for result in downstream(clipped):
        terms = multiplied_out(result)
        if is_wanted and equals(terms, {(clipped,): 1 / high}, dtype):
            return {result: graph.HardSigmoid(x, alpha=alpha, beta=beta)}
        if equals(terms, {product(x, clipped): 1 / high}, dtype):
            if is_wanted:
                return {result: graph.Mul(x, graph.HardSigmoid(x, alpha=alpha, beta=beta))}
            return {result: graph.HardSwish(x)} if is_swish else None
    is_bare = is_wanted and high == 1
    return {clipped: graph.HardSigmoid(x, alpha=alpha, beta=beta)} if is_bare else None


def _is_standard(alpha: float, beta: float, dtype: int) -> bool:
    return is_rounded(alpha, 1 / 6, dtype) and is_rounded(beta, 0.5, dtype)


@rule("HardSigmoid", exact=False, stage=Stage.RECOMPOSE)
def recompose_hard_swish(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """x * HardSigmoid(x, 1/6, 1/2) = HardSwish(x) (opset 14)"""
    x, times = node.operand(0), sole_user(node.output, "Mul")
    if times is None or not x.dtype or not graph.can_emit("HardSwish", x.dtype):
        return None
    standard = _is_standard(node.get("alpha", 0.2), node.get("beta", 0.5), x.dtype)
    if not standard or other_operand(times, node.output) is not x:
        return None
    return {times.output: graph.HardSwish(x)}

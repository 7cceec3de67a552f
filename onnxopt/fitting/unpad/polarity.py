"""Refuse a mask in which 0 marks the real tokens, since --unpad would drop just those."""

import operator
from collections.abc import Callable
from contextlib import suppress

from onnx import TensorProto

from onnxopt.common.errors import InputError
from onnxopt.fitting.unpad.tokens import Tokens, masked_operand
from onnxopt.ir import Node, Value
from onnxopt.ops import groups
from onnxopt.rewrite.matching import FLOATS, uniform

HIDDEN = 1000  # a score that lies this far below another has a weight of 0
_USUAL_MASK = -10_000

# For each op, what it computes, and the number that stands in for an operand that is not known.
_OPS: dict[str, tuple[Callable[..., float], float | None]] = {
    "Add": (operator.add, 0),
    "And": (min, 1),
    "Div": (operator.truediv, None),
    "Equal": (operator.eq, None),
    "Greater": (operator.gt, None),
    "Less": (operator.lt, None),
    "Max": (max, None),
    "Mul": (operator.mul, 1),
    "Neg": (operator.neg, None),
    "Not": (operator.not_, None),
    "Or": (max, 0),
    "Sub": (operator.sub, 0),
    "Where": (lambda test, then, otherwise: then if test else otherwise, 0),
}


def check_polarity(tokens: Tokens) -> None:
    """Raise InputError if an attention hides the positions where the mask is not 0."""
    others = [1, _USUAL_MASK] if tokens.mask.dtype in FLOATS else [1]
    at_zero, *elsewhere = (_levels(tokens, number) for number in (0, *others))
    for node in tokens.graph.nodes():
        if (value := masked_operand(node)) in at_zero and value is not None:
            step = HIDDEN if value.dtype in FLOATS else 1
            gaps = [found[value] - at_zero[value] for found in elsewhere if value in found]
            if gaps and gaps[0] < step and min(gaps) <= -step:
                raise InputError(
                    f"--unpad needs a mask that is 0 at the padding, but {node} hides the "
                    f"positions where {tokens.mask.name!r} is not 0"
                )


def _levels(tokens: Tokens, number: float) -> dict[Value, float]:
    """Return what the values that are made of the mask hold where it holds `number`."""
    levels = {tokens.mask: number}
    for value in tokens.masks:
        with suppress(TypeError, ZeroDivisionError):  # an operand is not known
            if value.producer is not None:
                levels[value] = float(_level(value.producer, tokens, levels))
    return levels


def _level(node: Node, tokens: Tokens, levels: dict[Value, float]) -> float:
    compute, neutral = _OPS.get(node.op, (None, None))

    def level(value: Value) -> float | None:
        if value in tokens.masks:
            return levels.get(value)
        found = 0 if value in tokens.late else uniform(value)
        return neutral if found is None else found

    if compute is not None:
        return compute(*map(level, node.operands()))
    known = next(level(value) for value in node.operands() if value in tokens.masks)
    if known is None or (node.op in groups.ELEMENTWISE and node.op != "Cast"):
        raise TypeError
    return bool(known) if node.output.dtype == TensorProto.BOOL else known

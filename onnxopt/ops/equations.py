"""Read the equation of an Einsum."""

from collections.abc import Sequence
from typing import NamedTuple

from onnxopt.ir import Node


class Equation(NamedTuple):
    """An equation has a label for each axis of each operand, and of the result.

    The axes under an ellipsis are labelled ".0", ".1" and so on from the back, as they broadcast.
    """

    terms: list[list[str]]
    result: list[str]
    is_ambiguous: bool  # whether it has no "->", and runtimes sort the result's labels differently


def parse_equation(text: str, ranks: Sequence[int]) -> Equation:
    """Read an equation for operands of these ranks. Raises ValueError if it does not fit them."""
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = [_labels(term, rank) for term, rank in zip(left.split(","), ranks, strict=True)]
    once = sorted(label for label in left if label.isalpha() and left.count(label) == 1)
    right = right if arrow else "".join(["...", *once])
    labels = {label for term in terms for label in term}
    hidden = sum(label.startswith(".") for label in labels) * ("..." in right)
    result = _labels(right, len(right.replace("...", "")) + hidden)
    if not labels.issuperset(result):
        raise ValueError(f"no operand has some label of the result in {text!r}")
    return Equation(terms, result, not arrow and once != sorted(once, key=str.swapcase))


def equation_of(node: Node) -> Equation | None:
    """Return an Einsum's equation, or None if it is not valid or a rank is not known."""
    ranks = [len(value.shape) for value in node.operands() if value.shape is not None]
    try:
        found = parse_equation(node.get("equation", ""), ranks)
    except ValueError:
        return None
    return found if len(ranks) == len(node.inputs) else None


def _labels(term: str, rank: int) -> list[str]:
    head, dots, tail = term.partition("...")
    hidden = rank - len(head) - len(tail)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"{term!r} does not label {rank} axes")
    return [*head, *(f".{number}" for number in reversed(range(hidden))), *tail]

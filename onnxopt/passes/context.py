"""Hold what the passes of one run share."""

from collections.abc import Hashable, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from onnxopt.analysis.demand import Part
from onnxopt.analysis.facts import Facts
from onnxopt.analysis.measurement import Measure
from onnxopt.common.units import KIB
from onnxopt.ir import Node, Tensor
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.ir.tensor_index import TensorIndex
from onnxopt.rewrite.target import Target


class Budget:
    """A budget counts the bytes that folding and tuning may still add to the whole model."""

    def __init__(self, max_growth: int | None = 0, model_size: int = 0) -> None:
        self._left = 32 * KIB + model_size // 100 if max_growth is None else max_growth
        self._each = SMALL_GROWTH if max_growth is None else max_growth

    def spend(self, growth: int, is_one_fold: bool = True) -> bool:
        """Take `growth` out of the budget if it fits. Savings are not credited."""
        if growth > self._left or (is_one_fold and growth > self._each):
            return False
        self._left -= max(growth, 0)
        return True


class Layer(NamedTuple):
    """A layer is a weight or a node that a lossy step has rounded, and could leave alone."""

    name: str
    names: Set[str]  # all by which --keep-float32 would mean it
    size: int  # of its weights, in bytes


@dataclass
class Context:
    """A context holds what the steps of one run read, and what they leave for later ones."""

    target: Target = field(default_factory=Target)
    budget: Budget = field(default_factory=Budget)
    measure: Measure | None = None  # runs a model on the check's inputs
    notes: list[str] = field(default_factory=list)  # for the report
    # What a flag would save, and the keywords of `optimize` for it.
    savings: list[tuple[str, dict[str, Any]]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    # Where the tokens lie in each output whose padding --unpad has set to 0.
    padded_outputs: dict[str, list[Part]] = field(default_factory=dict)
    facts: Facts = field(default_factory=Facts)
    tensors: TensorIndex = field(default_factory=TensorIndex)
    stored: TensorIndex | None = None  # those that other models have put in the data file
    # Nodes that could not be computed, or that are there to save space.
    unfoldable: set[Node] = field(default_factory=set)
    # Pairs of matrices are compared once, whatever the number of rounds.
    transposes: dict[Tensor, Tensor | None] = field(default_factory=dict)
    tuned: list[tuple[str, str | None]] = field(default_factory=list)  # each form and its tensor
    layers: list[Layer] = field(default_factory=list)
    # Costly findings, such as a weight's codes by its digest. The runs on one model share it.
    memo: dict[Hashable, Any] = field(default_factory=dict)

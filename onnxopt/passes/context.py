"""What the passes of one run share."""

from collections import defaultdict
from dataclasses import dataclass, field

from onnxopt.analysis.input_dims import InputDims
from onnxopt.common.units import KIB
from onnxopt.fitting.float16.ranges import Measure
from onnxopt.ir import Graph, Node, Tensor
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.passes.tensor_index import TensorIndex
from onnxopt.rewrite.target import Target


class Budget:
    """How many bytes folding may add to the whole model."""

    def __init__(self, max_growth: int | None, model_size: int) -> None:
        self._left = 32 * KIB + model_size // 100 if max_growth is None else max_growth
        self._each = SMALL_GROWTH if max_growth is None else max_growth

    def spend(self, growth: int) -> bool:
        """Take `growth` out of the budget if it fits. Savings are not credited."""
        if growth > min(self._left, self._each):
            return False
        self._left -= max(growth, 0)
        return True


@dataclass
class Tally:
    changes: int = 0
    seconds: float = 0.0


@dataclass
class Context:
    budget: Budget
    exact: bool = False  # results must stay the same bit for bit
    target: Target = field(default_factory=Target)
    measure: Measure | None = None  # for --float16
    notes: list[str] = field(default_factory=list)  # for the report
    for_custom_ops: dict[Node, None] = field(default_factory=dict)  # that would have become one
    tensors: TensorIndex = field(default_factory=TensorIndex)
    # Nodes that could not be computed, or that are there to save space.
    unfoldable: set[Node] = field(default_factory=set)
    # Pairs of matrices are compared once, whatever the number of rounds.
    transposes: dict[Tensor, Tensor | None] = field(default_factory=dict)
    # From inference: what is known of the input dims, and Ifs that can take only one branch.
    input_dims: InputDims = field(default_factory=InputDims)
    only_branches: dict[Node, Graph] = field(default_factory=dict)
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    # The name behind each rewrite, and each run of a pass that changed something. Stopping after
    # `most_steps` of them shows which one first made the model wrong.
    steps: list[str] = field(default_factory=list)
    most_steps: int | None = None

    @property
    def is_stopped(self) -> bool:
        return self.most_steps is not None and len(self.steps) >= self.most_steps

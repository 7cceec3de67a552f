"""What the passes of one run share."""

from collections import defaultdict
from dataclasses import dataclass, field

from onnxopt.ir import Graph, Node, Tensor
from onnxopt.passes.catalogue import Catalogue
from onnxopt.passes.float16.ranges import Measure
from onnxopt.shapes.input_dims import InputDims
from onnxopt.units import KIB

# Without a stated budget, no single fold may add more than this. The total is then seldom
# reached, so what is folded does not depend on the order of the nodes or on the number of runs.
SMALL_GROWTH = 4 * KIB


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


@dataclass(frozen=True)
class Target:
    """What the user wants of the result, beyond its inputs and outputs."""

    opset: int | None = None  # if the user has asked for one, and so for its ops
    custom_ops: bool = False  # whether rules may bring in our own ops
    avoid_ops: frozenset[str] = frozenset()
    require_static: bool = False
    float16: bool = False
    keep_float32: frozenset[str] = frozenset()

    def avoids(self, op: str) -> bool:
        """An op of another domain goes by its full name or by its bare one."""
        return bool(self.avoid_ops) and not self.avoid_ops.isdisjoint((op, op.rpartition("::")[2]))


@dataclass
class Context:
    budget: Budget
    exact: bool = False  # results must stay the same bit for bit
    target: Target = Target()
    measure: Measure | None = None  # for --float16
    notes: list[str] = field(default_factory=list)  # for the report
    for_custom_ops: dict[Node, None] = field(default_factory=dict)  # that would have become one
    catalogue: Catalogue = field(default_factory=Catalogue)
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

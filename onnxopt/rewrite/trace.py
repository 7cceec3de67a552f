"""Record what one run has done to a model."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxopt.ir import Node


@dataclass
class Tally:
    changes: int = 0
    seconds: float = 0.0


class Refusal(NamedTuple):
    """A refusal names an op that a rule could not use, and says why."""

    op: str
    reason: str


@dataclass
class Trace:
    """A run is deterministic, so one with a `limit` repeats the start of the full run.

    That is how the search for a fault finds the step with which a model turns wrong.
    """

    limit: int | None = None
    steps: list[str] = field(default_factory=list)  # the name behind each rewrite and each pass
    tallies: defaultdict[str, Tally] = field(default_factory=lambda: defaultdict(Tally))
    built: defaultdict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # ops
    refusals: dict[tuple[str, Node], Refusal] = field(default_factory=dict)  # by rule and root

    @property
    def is_stopped(self) -> bool:
        return self.limit is not None and len(self.steps) >= self.limit

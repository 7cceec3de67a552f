"""Time the regions of a model, the costliest first, and choose a form for each."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.passes.context import Budget
from onnxopt.storage.writer import Serialized
from onnxopt.tuning import contest
from onnxopt.tuning.contest import Outcome, Runtime, Shape, Sighting
from onnxopt.tuning.regions import Proposal, Region
from onnxopt.verification.isolation import Worker

_LEAST_SHARE = 0.001  # of the model's time, below which equal regions together are not timed
NOISE = 0.03  # by which two sessions of one model can differ, however steady their runs
_SECONDS_PER_FEED = 0.25
_LONG = 16  # from which a dynamic dim is also tried at a smaller size


class Win(NamedTuple):
    proposal: Proposal
    outcome: Outcome


@dataclass
class Search:
    """A search needs a model whose nodes are named as in the `sightings`."""

    worker: Worker
    runtime: Runtime
    model: Model
    sightings: Mapping[str, Sighting]
    fetch: Callable[[list[str]], Mapping[str, Any]]  # returns tensors of the profiled run
    shapes: dict[Value, Shape] = field(default_factory=dict)
    timed: int = 0  # of the distinct regions

    def __post_init__(self) -> None:
        for node in self.model.graph.all_nodes():
            if (seen := self.sightings.get(node.proto.name)) is not None:
                sides = ((node.operands(), seen.inputs), (node.results(), seen.outputs))
                for values, shapes in (side for side in sides if len(side[0]) == len(side[1])):
                    self.shapes.update(zip(values, shapes, strict=True))

    def distinct(self, proposals: Mapping[Node, list[Proposal]]) -> list[list[Region]]:
        """Return the groups of equal regions that are worth timing, the costliest first."""
        groups = defaultdict[Hashable, list[Region]](list)
        for region in (Region(offers, self.shapes) for offers in proposals.values()):
            if all(value.dtype and value in self.shapes for value in region.inputs):
                groups[region.key(self.shapes)].append(region)
        least = _LEAST_SHARE * sum(seen.seconds for seen in self.sightings.values())
        worthy = (group for group in groups.values() if self._cost(group) >= least)
        return sorted(worthy, key=self._cost, reverse=True)

    def _cost(self, group: list[Region]) -> float:
        nodes = {node for region in group for offer in region.offers for node in offer.replaced}
        seen = (self.sightings.get(node.proto.name) for node in nodes)
        return sum(each.seconds for each in seen if each)

    def wins(
        self, groups: Sequence[list[Region]], deadline: float, tell: Callable[[float], None]
    ) -> list[Win]:
        """Time groups until the deadline. `tell` gets the share of the work that is done."""
        found, start = list[Win](), time.monotonic()
        inputs = {value for group in groups for value in group[0].inputs}
        # An index or a mask must be real, while any floats take the same time.
        real = [v.name for v in inputs if not _is_float(v) and v.graph is self.model.graph]
        tensors = self.fetch(sorted(real)) if real else {}
        for done, group in enumerate(groups):
            if (left := deadline - time.monotonic()) <= 0:
                break
            tell(max(done / len(groups), 1 - left / (deadline - start)))
            with suppress(RunError):
                for position, outcome in self._gains(group[0], tensors, left):
                    found += [Win(region.offers[position - 1], outcome) for region in group]
                self.timed += 1
        return found

    def _gains(
        self, region: Region, tensors: Mapping[str, Any], seconds: float
    ) -> list[tuple[int, Outcome]]:
        """Return the forms that gain, and that do not lose on a smaller input."""
        models = [Serialized(each, self.model.vault).to_bytes() for each in region.skeletons]
        shapes = {value: self.shapes[value] for value in region.inputs}
        smaller = {value: _smaller(value, shape) for value, shape in shapes.items()}
        feeds = [
            {name: _content(v, sizes[v], tensors.get(v.name)) for v, name in region.inputs.items()}
            for sizes in [shapes, smaller][: 1 + (smaller != shapes)]
        ]
        main, *others = self.worker.call(
            seconds, contest.compete, self.runtime, models, feeds, _SECONDS_PER_FEED
        )
        return [
            (position, outcome)
            for position, outcome in main.items()
            if outcome.gains(NOISE)
            if all(position in other and other[position].keeps_up(NOISE) for other in others)
        ]


def _is_float(value: Value) -> bool:
    return numpy_dtype(value.dtype).kind == "f"


def _smaller(value: Value, shape: Shape) -> Shape:
    """Return a shape with a quarter of the elements, as far as its long dims are dynamic."""
    dims = value.shape if value.shape and len(value.shape) == len(shape) else shape
    long = [not isinstance(dim, int) and n >= _LONG for dim, n in zip(dims, shape, strict=True)]
    divisor = 4 if sum(long) == 1 else 2
    return tuple(n // divisor if is_long else n for n, is_long in zip(shape, long, strict=True))


def _content(value: Value, shape: Shape, real: Any) -> Any:
    if isinstance(real, np.ndarray) and real.ndim == len(shape):
        return np.array(real[tuple(map(slice, shape))])
    dtype = numpy_dtype(value.dtype)
    if not _is_float(value):
        return np.ones(shape, dtype)
    return np.asarray(np.random.default_rng(0).random(shape, np.float32) + 0.5, dtype)


def affordable(wins: Iterable[Win], budget: Budget) -> tuple[list[Win], int]:
    """Return the largest wins that do not overlap and fit the budget, and how many do not fit.

    A place whose fastest form is too large gets its next one.
    """
    too_large = set[Node]()
    chosen, replaced, stored = list[Win](), set[Node](), set[Any]()
    for win in sorted(wins, key=lambda win: win.outcome.after - win.outcome.before):
        offer = win.proposal
        new = {(offer.form, key): n for key, n in offer.constant_bytes.items()}
        size = offer.node_bytes + sum(n for key, n in new.items() if key not in stored)
        if not replaced.isdisjoint(offer.replaced):
            continue
        if budget.spend(size, is_one_fold=False):
            chosen.append(win)
            replaced |= offer.replaced
            stored.update(new)
        else:
            too_large.add(offer.root)
    return chosen, len(too_large)

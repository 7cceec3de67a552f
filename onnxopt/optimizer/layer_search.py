"""Find the few layers that must keep their precision for a result to be accurate enough."""

import heapq
import math
import re
import time
from collections.abc import Callable, Sequence
from itertools import count

from onnxopt.fitting.kept import as_pattern, matching
from onnxopt.passes.context import Layer

Layers = Sequence[Layer]


class _OutOfTimeError(Exception):
    pass


class LayerSearch:
    """A search ranks the layers by their harm, and keeps as few from the top as it must.

    `harm` rounds only the given layers, and `suffices` all but those. Each call costs a run of the
    model, so harm is measured for groups, and only the most harmful group is split further.
    """

    def __init__(
        self,
        layers: Layers,
        harm: Callable[[Layers], float],
        suffices: Callable[[Layers], bool],
        seconds: float,
    ) -> None:
        self._layers, self._harm, self._suffices = layers, harm, suffices
        self._deadline, self._slowest = time.monotonic() + seconds, 0.0
        self.kept: Layers | None = None  # the fewest that are known to suffice
        self.is_complete = True  # whether there was time for all the runs

    def run(self) -> "LayerSearch":
        try:
            ranking, too_few = self._rank()
            enough = len(self.kept or self._layers)
            while enough - too_few > 1:
                middle = (too_few + enough) // 2
                is_enough = self._try(ranking[:middle])
                too_few, enough = (too_few, middle) if is_enough else (middle, enough)
            self._prune(self.kept or [])
        except _OutOfTimeError:
            self.is_complete = False
        return self

    def _rank(self) -> tuple[list[Layer], int]:
        """Return the layers with the most harmful first, and a number of them that is too few."""
        order, culprits, too_few = count(), list[Layer](), 0
        groups: list[tuple[float, int, Layers]] = [(0.0, next(order), self._layers)]
        reserve = math.log2(len(self._layers)) + 4  # runs, for the bisection
        while groups and self.kept is None:
            if time.monotonic() + reserve * self._slowest > self._deadline:
                self.is_complete = False
                break
            _, _, group = heapq.heappop(groups)
            if len(group) > 1:
                # Among equals the last comes first, so that the search goes down and not across.
                for half in (group[: len(group) // 2], group[len(group) // 2 :]):
                    heapq.heappush(groups, (-self._timed(self._harm, half), -next(order), half))
                continue
            culprits += group
            is_due = len(culprits) > 1.2 * too_few  # after each of the first few
            if groups and is_due and not self._try(culprits.copy()):
                too_few = len(culprits)
        groups.sort(key=lambda entry: entry[0] / len(entry[2]))
        return culprits + [layer for _, _, group in groups for layer in group], too_few

    def _prune(self, kept: Layers) -> None:
        """Round again whatever the others make up for, the largest weights first."""
        for layer in sorted(kept, key=lambda layer: layer.size)[::-1]:
            fewer = [other for other in kept if other is not layer]
            if fewer and self._try(fewer):
                kept = fewer

    def _try(self, kept: Layers) -> bool:
        if is_enough := self._timed(self._suffices, kept):
            self.kept = kept
        return bool(is_enough)

    def _timed(self, run: Callable[[Layers], float], layers: Layers) -> float:
        if (start := time.monotonic()) + self._slowest > self._deadline:
            raise _OutOfTimeError
        result = run(layers)
        self._slowest = max(self._slowest, time.monotonic() - start)
        return result


def patterns_for(kept: Layers, layers: Layers) -> list[str]:
    """Return few patterns that mean the kept layers, and none of the other `layers`."""
    left = dict.fromkeys(layer.name for layer in kept)
    others = {name for layer in layers if layer.name not in left for name in layer.names}
    globs = dict.fromkeys(glob for name in left for glob in _globs(name))
    meant = {glob: matching(glob, left) for glob in globs}
    patterns = []
    for glob in sorted(globs, key=lambda glob: (-len(meant[glob]), glob.count("*"), -len(glob))):
        if len(meant[glob] & left.keys()) > 1 and not matching(glob, others):
            patterns.append(glob)
            left = {name: None for name in left if name not in meant[glob]}
    return sorted([*patterns, *map(as_pattern, left)])


def _globs(name: str) -> list[str]:
    """Return patterns for the modules that a name lies in, and for its like in other blocks."""
    name = as_pattern(name)
    modules = [f"{name[: match.end()]}*" for match in re.finditer(r"\w[/.]", name)]
    return [*modules, *(re.sub(r"\d+", "*", glob) for glob in (name, *modules))]

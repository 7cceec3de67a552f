"""Find the pass or rule that made a result wrong."""

from bisect import bisect_left
from collections.abc import Callable, Sequence


def find_culprit(steps: Sequence[str], is_wrong_after: Callable[[int], bool]) -> str | None:
    """Return the step that turns the model wrong, or None if it is wrong before any step.

    Bisecting the steps, and not the set of rules, spares a rule that only prepared the way.
    """
    if not steps or is_wrong_after(0):
        return None
    return steps[bisect_left(range(len(steps)), True, lo=1, key=is_wrong_after) - 1]

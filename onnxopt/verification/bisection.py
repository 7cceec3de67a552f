"""Find the pass or rule that made a result wrong."""

from collections.abc import Callable, Sequence


def find_culprit(steps: Sequence[str], is_wrong_after: Callable[[int], bool]) -> str | None:
    """The step with which the model turns wrong; None if it is so before any.

    Bisecting the steps, and not the set of rules, spares a rule that only prepared the way.
    """
    if not steps or is_wrong_after(0):
        return None
    right, wrong = 0, len(steps)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (right, middle) if is_wrong_after(middle) else (middle, wrong)
    return steps[wrong - 1]

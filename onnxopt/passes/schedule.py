"""The passes by name, and the order in which they run."""

import time
from collections.abc import Callable, Collection
from dataclasses import dataclass

from onnxopt.errors import InputError, suggestion
from onnxopt.ir import Model
from onnxopt.passes import cleanup, constants, cse, folding, inlining
from onnxopt.passes.context import Context

Pass = Callable[[Model, Context], int]

_FIRST: tuple[Pass, ...] = (inlining.inline_functions, constants.lift_constants)
# Each of these finishes its own job in one go, but may make work for the others.
_REPEATED: tuple[Pass, ...] = (
    cleanup.remove_identities,
    cleanup.remove_dead_code,
    constants.pool_constants,
    cse.share_subexpressions,
    folding.fold_constants,
    inlining.inline_ifs,
    constants.tie_transposed_weights,
)
_LAST: tuple[Pass, ...] = (cleanup.remove_unused_functions, cleanup.remove_unused_opsets)


@dataclass(frozen=True)
class Description:
    name: str
    summary: str
    exact: bool  # whether results stay the same bit for bit


@dataclass
class Tally:
    changes: int = 0
    seconds: float = 0.0


def describe() -> list[Description]:
    return [
        Description(step.__name__, (step.__doc__ or "").splitlines()[0], exact=True)
        for step in (*_FIRST, *_REPEATED, *_LAST)
    ]


def select(skip: Collection[str], only: Collection[str], inline_functions: bool) -> set[str]:
    """The names of the passes to run."""
    known = [entry.name for entry in describe()]
    for name in (*skip, *only):
        if name not in known:
            hint = suggestion(name, known) or "; `onnxopt rules` lists them"
            raise InputError(f"there is no pass or rule named {name!r}{hint}")
    # The other passes see a constant only once it is an initializer.
    chosen = {*only, "lift_constants"} if only else set(known) - {"inline_functions"}
    if inline_functions:
        chosen.add("inline_functions")
    return chosen - set(skip)


def run_passes(
    model: Model, context: Context, chosen: set[str], progress: Callable[[str], None]
) -> dict[str, Tally]:
    tallies = {entry.name: Tally() for entry in describe() if entry.name in chosen}

    def run(step: Pass) -> int:
        if step.__name__ not in chosen:
            return 0
        progress(step.__name__.replace("_", " "))
        start = time.perf_counter()
        changes = step(model, context)
        tallies[step.__name__].changes += changes
        tallies[step.__name__].seconds += time.perf_counter() - start
        return changes

    for step in _FIRST:
        run(step)
    turn, due = 0, len(_REPEATED)
    while due:  # until every other pass has seen the last change
        due = len(_REPEATED) - 1 if run(_REPEATED[turn % len(_REPEATED)]) else due - 1
        turn += 1
    for step in _LAST:
        run(step)
    for graph in model.scopes():
        graph.bind_outputs()
    return tallies

"""Every pass and rule by name, and the order in which they run."""

import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from onnxopt.analysis.annotate import annotate_outputs, annotate_values
from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError, suggestion
from onnxopt.fitting import legalization
from onnxopt.fitting.float16.choosing import names_of
from onnxopt.fitting.float16.converting import convert_to_float16
from onnxopt.fitting.opsets import raise_opset
from onnxopt.ir import Model, Node
from onnxopt.jagged.linking import functions_to_inline
from onnxopt.passes import cleanup, constants, cse, folding, inlining, shape_folding
from onnxopt.passes.context import Context, Tally
from onnxopt.quirks import barriers
from onnxopt.rewrite.driver import Driver, Stage
from onnxopt.rules import RULES

Pass = Callable[[Model, Context], int]

# Steps that the user has asked for, which are no passes to choose from or to leave out.
EXPANSION, FLOAT16 = "--avoid-ops", "--float16"

_FIRST: tuple[Pass, ...] = (inlining.inline_functions, constants.lift_constants)
# Each of these finishes its own job in one go, but may make work for the others.
_STRUCTURAL: tuple[Pass, ...] = (
    cleanup.remove_identities,
    cleanup.remove_dead_code,
    constants.pool_constants,
    cse.share_subexpressions,
    folding.fold_constants,
    inlining.inline_ifs,
    constants.tie_transposed_weights,
)
_WITH_SHAPES: tuple[Pass, ...] = (inlining.inline_only_branches, shape_folding.fold_shapes)
_LAST: tuple[Pass, ...] = (cleanup.remove_unused_functions, cleanup.remove_unused_opsets)


@dataclass(frozen=True)
class Description:
    name: str
    topic: str
    summary: str
    exact: bool  # whether results stay the same bit for bit


_ANNOTATE = Description(
    "annotate_shapes", "passes", "The inferred types and shapes are written as value_info.", True
)


def describe() -> list[Description]:
    def first_line(function: Callable[..., object]) -> str:
        return (function.__doc__ or "").partition("\n")[0]

    passes = (*_FIRST, *_STRUCTURAL, *_WITH_SHAPES, *_LAST)
    return [
        *(Description(step.__name__, "passes", first_line(step), True) for step in passes),
        _ANNOTATE,
        *(Description(rule.name, rule.topic, first_line(rule.apply), rule.exact) for rule in RULES),
    ]


def select(
    skip: Collection[str], only: Collection[str], inline_functions: bool, exact: bool
) -> set[str]:
    """The names of the passes and rules to run."""
    known = {entry.name: entry for entry in describe()}
    for name in (*skip, *only):
        if name not in known:
            hint = suggestion(name, known) or "; `onnxopt rules` lists them"
            raise InputError(f"there is no pass or rule named {name!r}{hint}")
        if exact and name in only and not known[name].exact:
            raise InputError(f"{name} changes rounding, so --exact rules it out")
    # The other passes see a constant only once it is an initializer.
    chosen = {*only, "lift_constants"} if only else set(known) - {"inline_functions"}
    if inline_functions:
        chosen.add("inline_functions")
    return {name for name in chosen - set(skip) if known[name].exact or not exact}


def run_passes(
    model: Model,
    context: Context,
    chosen: set[str],
    new_interface: bool,
    progress: Callable[[str], None],
) -> dict[str, Tally]:
    run = _Run(model, context, chosen, progress)
    target, nodes = context.target, (n for graph in model.scopes() for n in graph.nodes())
    names = {name for node in nodes for name in names_of(node)} if target.keep_float32 else set()
    usual = barriers.usual_fusions(model)
    holders = functions_to_inline(model) | legalization.functions_with_avoided_ops(model, context)
    if target.float16 or target.require_static:  # a function's dtypes and shapes vary by call
        holders = set(model.functions.values())
    if holders:
        inlining.inline_calls(model, holders)
        cleanup.drop_uncalled_functions(model)
    run.passes(_FIRST)
    if context.target.opset is not None:  # only now, because converting a node needs shapes
        progress("raising the opset")
        run.changes += raise_opset(model, context.target.opset)
        run.passes(_FIRST)
    # Later stages match only the forms that the first leaves, so they wait until it is done.
    while True:
        before = run.changes
        run.passes(_STRUCTURAL)
        run.refresh_facts()
        run.passes(_WITH_SHAPES)
        run.rules(Stage.SIMPLIFY)
        if run.changes == before and target.avoid_ops:
            run.asked_for(EXPANSION, lambda: legalization.expand_avoided_ops(model, context))
        if run.changes == before:
            run.rules(Stage.RECOMPOSE)
        if run.changes == before:
            run.rules(Stage.FUSE)
        if run.changes == before:
            run.insert_barriers(usual)
        if run.changes == before:
            break
    if target.float16:  # last, so that weights are folded and fused before they are rounded
        run.asked_for(FLOAT16, lambda: convert_to_float16(model, context, names))
    run.passes(_LAST)
    run.finish(new_interface or target.require_static)
    return {entry.name: context.tallies[entry.name] for entry in describe() if entry.name in chosen}


class _Run:
    def __init__(
        self, model: Model, context: Context, chosen: set[str], progress: Callable[[str], None]
    ) -> None:
        self.changes = 0
        self._model, self._context, self._chosen, self._progress = model, context, chosen, progress
        rules = [rule for rule in RULES if rule.name in chosen]
        self._driver = Driver(model, context, rules)
        self._needs_facts = bool(rules) or any(step.__name__ in chosen for step in _WITH_SHAPES)
        self._facts_at = -1
        self._ran_at: dict[Pass | Stage, tuple[int, int]] = {}

    def passes(self, steps: Sequence[Pass]) -> None:
        for step in steps:
            facts = self._facts_at if step in _WITH_SHAPES else 0
            if self._context.is_stopped:
                return
            if step.__name__ in self._chosen and self._ran_at.get(step) != (self.changes, facts):
                self._progress(step.__name__.replace("_", " "))
                start, tally = time.perf_counter(), self._context.tallies[step.__name__]
                changes = step(self._model, self._context)
                tally.changes += changes
                tally.seconds += time.perf_counter() - start
                self.changes += changes
                self._context.steps += [step.__name__] if changes else []
                self._ran_at[step] = self.changes, facts

    def asked_for(self, name: str, step: Callable[[], int]) -> None:
        if not self._context.is_stopped:
            self._needs_facts = True
            self.refresh_facts()
            self._progress(name)
            if changes := step():
                self.changes += changes
                self._context.steps.append(name)

    def insert_barriers(self, usual: Collection[Node]) -> None:
        """This is no step: a graph needs them wherever the search for a fault has stopped it."""
        self._needs_facts = True
        self.refresh_facts()
        self.changes += barriers.insert_barriers(self._model, self._context, usual)

    def rules(self, stage: Stage) -> None:
        state = self.changes, self._facts_at
        if self._ran_at.get(stage) != state:  # else it found nothing in this very graph
            self._progress(f"rules: {stage.name.lower()}")
            self.changes += self._driver.run(stage)
            self._ran_at[stage] = state

    def refresh_facts(self) -> None:
        """Facts stay true through every change, but a change may let more be known."""
        if self._needs_facts and self._facts_at != self.changes:
            self._progress("inferring shapes")
            context = self._context
            context.only_branches = infer_model(self._model, context.input_dims, for_rewriting=True)
            self._facts_at = self.changes

    def finish(self, new_interface: bool) -> None:
        model, annotating = (
            self._model,
            _ANNOTATE.name in self._chosen and not self._context.is_stopped,
        )
        bound = sum(graph.bind_outputs() for graph in model.scopes())
        if not (annotating or new_interface):
            return
        start = time.perf_counter()
        # From the final graph alone, so that a second run writes the same.
        doubted = any(value.single for value in model.graph.inputs)
        if (
            bound
            or doubted
            or self._context.input_dims.has_learned
            or self._facts_at != self.changes
        ):
            infer_model(model)
        annotate_outputs(model)
        if annotating:
            annotate_values(model)
            self._context.steps.append(_ANNOTATE.name)
            self._context.tallies[_ANNOTATE.name].seconds = time.perf_counter() - start

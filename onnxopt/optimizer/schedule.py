"""Name every pass and rule, and give the order in which they run."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from onnxopt.alternatives import ALTERNATIVES
from onnxopt.common.errors import InputError
from onnxopt.common.options import OPENVINO
from onnxopt.common.text import suggestion
from onnxopt.fitting import legalization, opsets
from onnxopt.fitting.float16 import converting
from onnxopt.fitting.kept import original_names
from onnxopt.fitting.lowering.step import finish_lowering, lowers
from onnxopt.fitting.quantize import step as quantizing
from onnxopt.fitting.rank.step import limit_rank
from onnxopt.fitting.unpad.step import unpad
from onnxopt.optimizer.steps import Contract, Fixpoint, Rewrite, Schedule, Step
from onnxopt.passes import (
    annotation,
    cleanup,
    constants,
    cse,
    folding,
    inlining,
    shape_folding,
)
from onnxopt.passes.slicing.moving import move_slices
from onnxopt.quirks import barriers
from onnxopt.quirks.openvino import compute_empty_constants
from onnxopt.report.savings import note_savings
from onnxopt.rewrite.rules import Rule, RuleSet, RuleSources, Stage, guarded
from onnxopt.rewrite.target import Target
from onnxopt.rules import BUILT_IN
from onnxopt.rules.casts import resolve_cast_like
from onnxopt.rules.gemms import tied_weight_into_gemm
from onnxopt.tuning.applying import apply_form
from onnxopt.tuning.decisions import WITHOUT, Choice


def _pass(run: Callable[..., int], **keywords: Any) -> Step:
    return Step(run.__name__, run, **keywords)


_FIRST = (_pass(inlining.inline_functions), _pass(constants.lift_constants))
_CLEANUP = (
    _pass(cleanup.remove_identities, follow_up=cleanup.identity_remover),
    _pass(cleanup.remove_dead_code),
    _pass(constants.pool_constants, follow_up=constants.operand_pooler),
    _pass(cse.share_subexpressions, follow_up=cse.twin_finder),
    _pass(folding.fold_constants, follow_up=folding.node_folder),
    _pass(inlining.inline_ifs, follow_up=inlining.if_inliner),
    _pass(constants.tie_transposed_weights),
    _pass(inlining.inline_only_branches, needs_facts=True),
    _pass(shape_folding.fold_shapes, needs_facts=True, follow_up=shape_folding.size_folder),
)
_AFTER_TUNING = [
    step
    for step in _CLEANUP
    if step.name in ("remove_dead_code", "pool_constants", "share_subexpressions", "fold_shapes")
]
_SLICES = _pass(move_slices, needs_facts=True, exact=False)
_LAST = (
    _pass(constants.share_transposed_weights),
    _pass(cleanup.remove_unused_functions),
    _pass(cleanup.remove_unused_opsets),
    _pass(annotation.annotate_shapes),
)

BUILT_IN_NAMES = frozenset(rule.name for rule in (*BUILT_IN, *ALTERNATIVES))

_OUR_FAULT = Contract("this is a fault in onnxopt or in onnxruntime")
_INLINING = Step("inlining", legalization.inline_for_target, contract=_OUR_FAULT)
BARRIERS = Step(
    "barriers",
    lambda model, context, usual: barriers.insert_barriers(model, context.target, usual),
    needs_facts=True,
    contract=_OUR_FAULT,
    prepare=barriers.usual_fusions,
    always=True,
)
_OLD_BARRIERS = Step("lifting barriers", barriers.lift_barriers, contract=_OUR_FAULT)
_EMPTY_CONSTANTS = Step(
    "empty constants",
    lambda model, context: compute_empty_constants(model, context.target),
    contract=_OUR_FAULT,
    always=True,
)
_OUTPUTS = Step("output types", annotation.declare_outputs, contract=_OUR_FAULT, always=True)
_OPSET = Step(
    "--opset",
    opsets.convert_opset,
    contract=Contract("onnxruntime computes an op otherwise at that opset; try a nearer one"),
)
_LOWERED = Step("the lower opset", finish_lowering, needs_facts=True, contract=_OUR_FAULT)
_EXPANSION = Step(
    "--avoid-ops",
    legalization.expand_avoided_ops,
    needs_facts=True,
    contract=Contract("the op's definition in ONNX is not what onnxruntime computes"),
)
_RANK = Step("--max-rank", limit_rank, needs_facts=True, contract=_OUR_FAULT)
_SAVINGS = Step("looking for savings", note_savings, needs_facts=True, always=True)
_UNPAD = Step(
    "--unpad",
    unpad,
    needs_facts=True,
    contract=Contract("real positions may depend on the padding in a way that onnxopt missed"),
)
_FLOAT16 = Step(
    "--float16",
    converting.convert_to_float16,
    needs_facts=True,
    contract=Contract(
        "--min-cosine judges by the cosine alone, and --rtol accepts a larger error",
        rounding=2e-2,
        floors=(0.999, 0.999),
    ),
    prepare=original_names,
    measures=True,
)


_QUANTIZE_OPSET = Step(
    "the opset of --quantize",
    quantizing.prepare_opset,
    needs_facts=True,
    contract=Contract(
        "onnxruntime computes an op otherwise at that opset; choose one with --opset"
    ),
    prepare=original_names,
)
# A language model loses up to three times as much on random tokens as on a text.
_FLOORS = {"int8": (0.98, 0.95), "int4": (0.9, 0.8), "float16": (0.9999, 0.9999)}
QUANTIZE = {
    kind: Step(
        "--quantize",
        quantizing.quantize,
        needs_facts=True,
        contract=Contract("--min-cosine sets another floor", floors=floors),
        prepare=original_names,
    )
    for kind, floors in _FLOORS.items()
}


def lossy_steps(target: Target) -> list[Step]:
    """Return the steps that round. They come last, when the weights are folded and fused."""
    steps = [QUANTIZE[target.quantize]] if target.quantize else []
    return [*steps, *[_EXPANSION] * bool(steps and target.avoid_ops), *[_FLOAT16] * target.float16]


def build_schedule(
    target: Target,
    rules: Iterable[Rule],
    chosen: Collection[str],
    new_interface: bool,
    rounds: bool = True,
    choices: Sequence[Choice] = (),
) -> Schedule:
    """Return the steps of one run, with only the `chosen` passes and rules.

    Unless the run `rounds`, it has all but the lossy steps.
    """

    def only(steps: Iterable[Step]) -> list[Step]:
        return [step for step in steps if step.name in chosen]

    forms = {choice.form for choice in choices}
    rules = [rule for rule in rules if rule.name in chosen and WITHOUT + rule.name not in forms]
    tuned = [
        Step(rule.name, partial(apply_form, form=rule, tensors=tensors), needs_facts=True)
        for rule in rules
        if (tensors := {choice.tensor for choice in choices if choice.form == rule.name})
    ]
    # This rule merges the batch with the sequence, so it waits for steps that follow those axes.
    late = [Rewrite(Stage.FUSE, [rule]) for rule in rules if rule is tied_weight_into_gemm]
    late *= target.quantize in (None, "float16")  # integer products read a tied weight as it is
    rules = [rule for rule in rules if rule is not tied_weight_into_gemm]
    stages = (Stage.SIMPLIFY, Stage.RECOMPOSE, Stage.FUSE)
    simplify, recompose, fuse = ([Rewrite(stage, rules)] * bool(rules) for stage in stages)
    rank = [_RANK] * (target.max_rank is not None)
    expand = [_EXPANSION] * bool(target.avoid_ops)
    tiers: list[Sequence[Step | Rewrite]]
    tiers = [[*only(_CLEANUP), *simplify], expand, recompose, fuse, only([_SLICES])]
    return [
        _INLINING,
        *[_OLD_BARRIERS] * (not target.is_for_onnxruntime),
        *only(_FIRST),
        # Older ops take as attributes what only folding makes constant.
        Fixpoint([*tiers[:2], fuse], applies=lowers),
        # Converting a node needs its constant operands, and may bring new Constant nodes.
        *[_OPSET, *only(_FIRST)] * (target.opset is not None),
        Fixpoint([*tiers, [BARRIERS]]),
        _SAVINGS,
        *[_UNPAD] * (target.unpad is not None),
        *[_QUANTIZE_OPSET, *only(_FIRST)] * (target.quantize is not None),
        Fixpoint([*tiers, late, rank, [BARRIERS]]),
        *lossy_steps(target) * rounds,
        *tuned,
        # Folding constants would store the weights that the forms make as the model loads.
        *[Fixpoint([only(_AFTER_TUNING), [BARRIERS]])] * bool(tuned),
        *[_LOWERED] * (target.opset is not None),
        *[_EMPTY_CONSTANTS] * (target.runtime == OPENVINO),
        *[_OUTPUTS] * (new_interface or target.require_static or bool(rank)),
        *only(_LAST),
    ]


def unfolding_schedule() -> Schedule:
    """Return the steps that make sizes known, and take apart what would hide a batch's way."""
    rules = [resolve_cast_like, *(rule for rule in BUILT_IN if rule.topic == "sequences")]
    return [*_FIRST, Fixpoint([[*_CLEANUP, Rewrite(Stage.SIMPLIFY, rules)]])]


@dataclass(frozen=True)
class Description:
    """This is a pass or a rule as `onnxopt rules` lists it."""

    name: str
    topic: str
    summary: str
    exact: bool  # whether results stay the same bit for bit


def all_rules(own: RuleSources | None = None) -> RuleSet:
    """Return the user's rules followed by the built-in ones. Raises InputError."""
    rules = RuleSet(map(guarded, RuleSet(() if own is None else own)), BUILT_IN, ALTERNATIVES)
    for step in (*_FIRST, *_CLEANUP, _SLICES, *_LAST, _INLINING, BARRIERS):
        if step.name in rules:
            raise InputError(f"a pass is named {step.name!r} already; rename your rule")
    return rules


def describe(rules: RuleSet | None = None) -> list[Description]:
    """Return the passes and rules that --skip and --only choose from."""
    passes = (*_FIRST, *_CLEANUP, _SLICES, *_LAST)
    return [
        *(Description(step.name, "passes", step.summary, step.exact) for step in passes),
        *(
            Description(rule.name, rule.topic, rule.summary, rule.exact)
            for rule in rules or all_rules()
        ),
    ]


def select(
    rules: RuleSet,
    skip: Collection[str],
    only: Collection[str],
    inline_functions: bool,
    exact: bool,
) -> frozenset[str]:
    """Return the names of the passes and rules to run."""
    known = {entry.name: entry for entry in describe(rules)}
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
    return frozenset(name for name in chosen - set(skip) if known[name].exact or not exact)

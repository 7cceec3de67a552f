"""Take the model down one opset at a time, so that it is a valid model after each.

At each opset, the nodes that the one below cannot take are first written out in other nodes. Only
then do all nodes get their older operands and attributes, and the model its lower opset.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import product

from onnx import IR_VERSION, FunctionProto, SparseTensorProto, TypeProto, helper

from onnxopt.common.errors import InputError, LoweringError, TargetError
from onnxopt.common.text import unmet
from onnxopt.fitting.legalization import definition, lacking, write_out
from onnxopt.fitting.lowering.calls import Call, InexpressibleError, require
from onnxopt.fitting.lowering.changes import RESTRICTIONS
from onnxopt.fitting.lowering.dtypes import has_kernel, widened
from onnxopt.fitting.lowering.forms import FORMS
from onnxopt.fitting.lowering.schemas import older_call
from onnxopt.fitting.node_conversion import ir_version_for
from onnxopt.ir import Model, Node
from onnxopt.ir.schemas import NEWEST_OPSET, domain_of, schema_of
from onnxopt.jagged import bodies
from onnxopt.jagged.linking import our_nodes
from onnxopt.ops import groups
from onnxopt.ops.forms import NoFormError
from onnxopt.ops.standard import type_of
from onnxopt.passes.cleanup import drop_uncalled_functions, remove_dead_code
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context
from onnxopt.passes.folding import fold_constants
from onnxopt.passes.inlining import inline_calls, inline_ifs
from onnxopt.rewrite.target import Target
from onnxopt.runtime.session import empty_model, loads

LOWEST_OPSET = 7
_ML = "ai.onnx.ml"
_EXACTLY_DEFINED = groups.MOVING | groups.PREDICATES | {"Clip", "Relu", "Where"}
_MOST_ROUNDS, _MOST_LISTED = 8, 12
# Each IR version has added its dtypes at the end of the list, and these are the last of each.
_LAST_DTYPES = {3: 15, 4: 16, 9: 20, 10: 22, 11: 23, 12: 24, 13: 26}
# Under this key, `Context.memo` has the ops that onnxruntime had no kernel for to begin with.
_EXCUSED = "ops without a kernel"


@dataclass
class _Progress:
    """This record holds what the conversion to one opset hands on to the next."""

    # Unless this is None, each node of an op outside it must keep a kernel.
    excused: Collection[str] | None = None
    # The nodes that have passed, and need no second look until their op changes.
    checked: set[Node] = field(default_factory=set)
    # For each node that was written in the place of another, the description of the model's own.
    origins: dict[Node, str] = field(default_factory=dict)


_Blocker = tuple[str, str]  # a node in the way, as the model had it, and the reason


def lowers(model: Model, target: Target) -> bool:
    return target.opset is not None and LOWEST_OPSET <= target.opset < model.graph.opset


def lower_opset(model: Model, context: Context) -> int:
    """Convert the model to the opset of --opset, or raise TargetError with the nodes in the way."""
    first, target = model.graph.opset, context.target.opset
    assert target is not None
    if first > NEWEST_OPSET or model.proto.training_info:
        what = "training graphs" if model.proto.training_info else f"the unknown opset {first}"
        raise InputError(f"--opset cannot convert a model that has {what}")
    inline_calls(model)  # how a node is written depends on the dtypes and shapes of each call
    drop_uncalled_functions(model)
    if calls := [node for node in model.graph.all_nodes() if model.callee(node)]:
        raise _refusal(context.target, [(str(x), "cannot be inlined") for x in calls], first)
    _settle(model, context)
    progress = _Progress()
    for opset in range(first, target, -1):
        if progress.excused is None and loads(empty_model(opset)):
            progress.checked = set(nodes := _nodes_of(model, ""))
            progress.excused = {node.op for node in nodes if not has_kernel(Call(node), opset)}
        stuck = []
        if opset == bodies.FIRST_OPSET:
            stuck = [(str(node), "has no body in standard ops") for node in our_nodes(model)]
        while not stuck and model.graph.opsets.get(_ML, 0) > _ml_version(opset - 1):
            stuck = _convert(model, context, _ML, model.graph.opsets[_ML] - 1, _Progress())
        if stuck := stuck or _convert(model, context, "", opset - 1, progress):
            raise _refusal(context.target, stuck, opset)
    context.memo[_EXCUSED] = progress.excused
    remove_dead_code(model, context)
    return 1


def finish_lowering(model: Model, context: Context) -> int:
    """Hold what the later steps have built to the lower opset, and set the IR version."""
    if _EXCUSED not in context.memo:
        return 0
    opset = model.graph.opset
    if stuck := _convert(model, context, "", opset, _Progress(context.memo[_EXCUSED])):
        raise _refusal(context.target, stuck, None)
    remove_dead_code(model, context)
    wanted = ir_version_for(opset)
    version, reason = max([(wanted, ""), *_ir_needs(model)], key=lambda need: need[0])
    if reason:
        context.notes.append(f"the IR version is {version} and not {wanted}, because of {reason}")
    model.proto.ir_version = version
    if version < 4:  # an initializer must be an input there, and a subgraph's are positional
        for graph in model.graph.scopes()[1:]:
            for value in [value for value in graph.initializers if value.const is not None]:
                model.graph.adopt(value)
    return 1


def _refusal(target: Target, stuck: Sequence[_Blocker], lowest: int | None) -> TargetError:
    offenders = list(dict.fromkeys(node for node, _ in stuck))
    reasons: dict[tuple[str, str], str] = {}  # one for each op and cause
    for node, why in stuck:
        reasons.setdefault((node.split()[0], why), f"{node} {why}")
    below = target.opset if lowest is None else lowest - 1
    parts = [unmet(f"--opset {target.opset}", offenders)]
    parts += [f"at opset {below}, {reason}" for reason in reasons.values()][:_MOST_LISTED]
    parts += ["--exact rules out forms that round otherwise"] * target.exact
    text = f"nothing was written: {'; '.join(parts)}"
    if lowest is None:
        return TargetError(text, offenders)
    return LoweringError(text, offenders, lowest)


def _ml_version(opset: int) -> int:
    """Return the version of ai.onnx.ml that was released with an opset."""
    return max(int(row[3]) for row in helper.VERSION_TABLE if int(row[2]) <= opset)


def _since(node: Node) -> int:
    return schema.since_version if (schema := schema_of(node)) else 0


def _nodes_of(model: Model, domain: str) -> list[Node]:
    nodes = model.graph.all_nodes()
    return [node for node in nodes if domain_of(node) == domain and schema_of(node)]


def _convert(
    model: Model, context: Context, domain: str, version: int, progress: _Progress
) -> list[_Blocker]:
    """Bring a domain to `version`, or else return the nodes in the way."""
    excused, checked, origins = progress.excused, progress.checked, progress.origins
    is_stricter = any(until == version + 1 for until, _, _ in RESTRICTIONS)
    for rounds_left in reversed(range(_MOST_ROUNDS)):
        calls, stuck = [], {}
        for node in _nodes_of(model, domain):
            if node in checked and not is_stricter and _since(node) <= version:
                continue
            try:
                call = older_call(node, version)
                is_excused = excused is None or node.op in excused
                require(is_excused or has_kernel(call, version), "has no kernel in onnxruntime")
                calls.append(call)
            except InexpressibleError as error:
                stuck[node] = str(error)
            except (LookupError, TypeError, ValueError):
                stuck[node] = "is not valid"
        if not stuck:
            break
        # All are written before any is put in, since new values have no facts yet.
        found = {node: next(_replacements(node, version, context.target), None) for node in stuck}
        if not rounds_left or not any(found.values()):
            return [
                (origins[node], f"would be written with {node.op}, which {why}")
                if node in origins
                else (str(node), why)
                for node, why in stuck.items()
            ]
        for node, function in found.items():
            if function is not None:
                origin = origins.get(node, str(node))
                origins.update(dict.fromkeys(write_out(node, function), origin))
        _settle(model, context)
    for call in calls:
        call.apply()
        checked.add(call.node)
    model.graph.opsets[domain] = version
    return []


def _replacements(node: Node, version: int, target: Target) -> Iterator[FunctionProto]:
    """Go through the ways to write a node in other nodes, best first."""
    if node.frozen or node.subgraphs or "::" in node.op:
        return
    if function := widened(node, version):
        yield function
    forms = [form.expand for form in FORMS if node.op in form.ops and form.expand]
    forms += [definition] * (not target.exact or node.op in _EXACTLY_DEFINED)
    tests = lacking(target, node), lambda _: False  # a later round may replace what is lacking
    for expand, avoids in product(forms, tests):
        with suppress(NoFormError):
            if function := expand(node, avoids):
                yield function


def _settle(model: Model, context: Context) -> None:
    """Work out the constants that older ops need as attributes, and infer the facts anew."""
    for run in (lift_constants, remove_dead_code, fold_constants, inline_ifs):
        run(model, context)
    context.facts.refresh(model)


def _ir_needs(model: Model) -> Iterator[tuple[int, str]]:
    """Go through what only later IR versions can hold, each with the first that can."""
    if model.proto.configuration:
        yield 11, "the device configurations"
    if our_nodes(model):
        yield bodies.IR_VERSION, "the functions of onnxopt's own ops"
    for graph in model.graph.scopes():
        if graph.annotated:
            yield 5, "the quantization annotations"
        for value in graph.values():
            if isinstance(value.stored, SparseTensorProto):
                yield 6, f"the sparse initializer {value.name!r}"
            elif value.stored is not None:
                yield 4, f"the default of the input {value.name!r}, which --freeze-inputs removes"
            if (kind := type_of(value, lambda _: None)) is not None:
                yield _ir_version_of(kind), f"the type of {value.name!r}"


def _ir_version_of(kind: TypeProto) -> int:
    if kind.HasField("optional_type"):
        return max(8, _ir_version_of(kind.optional_type.elem_type))
    if kind.HasField("sequence_type"):
        return _ir_version_of(kind.sequence_type.elem_type)
    dtype = kind.tensor_type.elem_type
    return next((version for version, last in _LAST_DTYPES.items() if dtype <= last), IR_VERSION)

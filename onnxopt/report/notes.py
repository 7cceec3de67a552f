"""Word the notes and warnings in the report of `optimize`."""

import os
import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from onnx import TensorProto, ValueInfoProto

from onnxopt.common.errors import InputError
from onnxopt.common.indices import index_text
from onnxopt.common.options import PORTABLE
from onnxopt.common.text import counted, listed
from onnxopt.fitting.float16.layers import PRODUCTS
from onnxopt.fitting.interface import InterfaceChange, overridable_inputs
from onnxopt.fitting.opsets import check_kernels
from onnxopt.ir import Model
from onnxopt.ir.schemas import NEWEST_OPSET
from onnxopt.jagged.linking import our_nodes
from onnxopt.ops.standard import fixed_sizes
from onnxopt.passes.context import Context
from onnxopt.report.provenance import Arguments
from onnxopt.rewrite.builder import NEEDS_CUSTOM_OPS
from onnxopt.rewrite.trace import Trace
from onnxopt.rules import BUILT_IN

_FUSED_OPSET = 23  # which has Attention, RMSNormalization and RotaryEmbedding
_INTERFACE = ("dim", "input_shape", "set_input", "inputs", "outputs", "slice_output", "unpad")


def command_line(arguments: Arguments, **changes: Any) -> str:
    """Return the shell command that repeats a call of `optimize`, with these keywords changed.

    What only Python can pass, such as a ModelProto or an array, becomes a word in capitals.
    """
    keywords = dict(arguments)
    files = [
        _word(keywords.pop("model"), "IN.onnx"),
        _word(keywords.pop("output", None), "OUT.onnx"),
    ]
    if os.path.realpath(files[0]) == os.path.realpath(files[1]):  # it has its new interface now
        keywords = {name: x for name, x in keywords.items() if name not in _INTERFACE}
    words = ["onnxopt", "optimize", *("./" * path.startswith("-") + path for path in files)]
    for name, value in (keywords | changes).items():
        words += _flags(name, value)
    return shlex.join(words)


def _flags(name: str, value: Any) -> Iterator[str]:
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        yield f"--{flag}" if value else f"--no-{flag}"
    elif isinstance(value, Mapping) and name != "feed":
        for key, x in value.items():
            if name == "slice_output":
                yield from (f"--{flag}", index_text(key, x))
            elif name.endswith("shape"):
                yield from (f"--{flag}", f"{key}:{','.join(_word(size, '?') for size in x)}")
            else:
                yield from (f"--{flag}", f"{key}={_word(x, 'FILE.npy')}")
    elif value is not None:
        several = isinstance(value, Iterable) and not isinstance(value, str | Mapping)
        words = [_word(each, "FILE") for each in (value if several else [value])]
        for word in sorted(words) if isinstance(value, set | frozenset) else words:
            yield from (f"--{flag}", word)


def _word(value: object, placeholder: str) -> str:
    return str(value) if isinstance(value, str | os.PathLike | Real) else placeholder


def advice(
    model: Model, context: Context, trace: Trace, change: InterfaceChange, arguments: Arguments
) -> list[str]:
    """Return notes on what was left alone or removed, and on the flags that would change it."""
    notes, inputs = list(context.notes), model.graph.inputs
    left = set(inputs)
    if removed := [value.name for value in change.original_inputs if value not in left]:
        notes.append(f"inputs that these outputs don't need were removed: {listed(removed)}")
    if change.cut_inputs and (kept := [v.name for v in inputs if v.name not in change.cut_inputs]):
        notes.append(f"these inputs are still needed beside --inputs, and stay: {', '.join(kept)}")
    if unused := [
        value.name for value in inputs if value.name in change.cut_inputs and not value.uses
    ]:
        notes.append(f"the outputs do not depend on these --inputs: {listed(unused)}")
    if overridable := [value.name for value in overridable_inputs(model)]:
        notes.append(
            f"initializers that are also inputs can be overridden, and were left alone "
            f"({listed(overridable)}); --freeze-inputs makes them constants"
        )
    # A Loop has gone if it was vectorized, which is still slower than our op.
    refusals = {
        key: x for key, x in trace.refusals.items() if key[1].op == "Loop" or not key[1].is_removed
    }
    wanted = Counter(
        node.op
        for (rule, node), x in refusals.items()
        if rule in BUILT_IN and x.reason == NEEDS_CUSTOM_OPS
    )
    if wanted:
        kinds = {"Loop": "EmbeddingBag loop", "Concat": "jagged permute"}
        found = " and ".join(counted(n, kinds[op]) for op, n in wanted.items())
        notes.append(
            f"--custom-ops would turn {found} of the input into onnxopt's own ops, which run "
            "faster with its op library and still run without it"
        )
    if _gains_from_fused_ops(model, context, [x.op for x in refusals.values()]):
        notes.append(
            f"--opset {_FUSED_OPSET} makes single ops of this decoder's normalizations and "
            "attentions, which speeds up steps with a short cache, though not with a long one: "
            f"{command_line(arguments, opset=_FUSED_OPSET)}"
        )
    for text, changes in context.savings:
        if not any(arguments.get(name) for name in changes.keys() - {"opset"}):
            notes.append(f"{text}: {command_line(arguments, **changes)}")
    held_back = Counter((rule, x) for (rule, _), x in refusals.items() if rule not in BUILT_IN)
    for (rule, (op, reason)), count in held_back.items():
        notes.append(f"{rule} left {counted(count, 'node')} alone, since {op} {reason}")
    for node in our_nodes(model):
        if any(value.dtype == TensorProto.STRING for value in node.operands()):
            notes.append(f"{node} moves strings, which the op library's kernels refuse")
    return notes


def _gains_from_fused_ops(model: Model, context: Context, refused: list[str]) -> bool:
    """Return whether the model is a decoder with a cache, whose RMS norms are written out.

    Only in a step of one token do small nodes take time beside the products, and onnxruntime
    fuses a layer normalization by itself.
    """
    graph, op = model.graph, "RMSNormalization"
    if graph.opset >= _FUSED_OPSET or op not in refused or context.target.avoids(op):
        return False
    joins = (node for value in graph.inputs for node in value.users() if node.op == "Concat")
    has_cache = any(node.output.is_output for node in joins)
    if not has_cache or all(node.op != "Softmax" for node in graph.all_nodes()):
        return False
    try:
        check_kernels(model, _FUSED_OPSET)
    except InputError:
        return False
    return True


def float16_speed(
    model: Model, context: Context, latency: Mapping[str, Any] | None, arguments: Arguments
) -> list[str]:
    """Return a note if the result of --float16 is slower on the CPU, or is likely to be."""
    if not context.target.float16:
        return []
    products = (node for node in model.all_nodes() if node.op in PRODUCTS)
    multiplies = any(node.operand(0).dtype == TensorProto.FLOAT16 for node in products)
    if latency and latency["change"] == "up":
        factor = latency["after"]["median"] / latency["before"]["median"]
        finding = f"the float16 model takes {factor:.1f} times as long on this CPU"
    elif multiplies and (latency is None or (context.measure and context.measure.caches)):
        # The check times a decoder on a prompt, and its steps of one token lose far more.
        finding = "float16 products are usually slower on a CPU, most of all in steps of one token"
    else:
        return []
    kind = arguments.get("quantize")
    command = command_line(arguments, float16=None, float16_io=None, quantize=kind or "float16")
    if kind:
        return [f"{finding}; for a CPU, leave the arithmetic in float32: {command}"]
    return [
        f"{finding}; for a CPU, --quantize float16 only stores the weights in float16, and runs "
        f"at the speed of float32: {command}"
    ]


def warnings(
    model: Model, context: Context, verification: dict[str, Any], is_cut: bool
) -> list[str]:
    """Return the reasons to doubt the result, such as a check that could not run."""
    notes = context.warnings + [
        f"{fault['rule']} changed the results, so the model was optimized again without it: "
        f"{fault['detail']}"
        for fault in verification["faults"]
    ]
    notes += [
        f"no shape is known behind {cause}; the node is invalid, or its shape rule has a fault"
        for cause in context.facts.errors.values()
    ]
    if verification["verdict"] == "not_checked":
        notes.append(f"the result could not be checked: {verification['detail']}")
    if context.target.runtime == PORTABLE and (fault := verification["onnxruntime_fault"]):
        notes.append(
            f"onnxruntime's own optimizer gets this result wrong ({fault}); run it there with "
            "graph optimizations off, or make a file for it with --runtime onnxruntime"
        )
    ends = (*(value.info for value in model.graph.inputs), *model.graph.declared) if is_cut else ()
    if vague := [info.name for info in ends if info and _lacks_rank(info)]:
        notes.append(
            f"the rank of {listed(vague)} could not be inferred; onnxruntime does without it, but "
            "onnx.checker does not"
        )
    if model.graph.opset > NEWEST_OPSET:
        notes.append(
            f"opset {model.graph.opset} is newer than {NEWEST_OPSET}, the newest that "
            "onnxopt knows here, so no node was rewritten"
        )
    return notes


def _lacks_rank(info: ValueInfoProto) -> bool:
    return info.type.WhichOneof("value") in (None, "tensor_type") and fixed_sizes(info) is None

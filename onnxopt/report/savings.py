"""Find out whether --unpad or --slice-output would save a model much of its arithmetic."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from onnxopt.analysis.costs import multiply_adds, usual_size
from onnxopt.common.errors import InputError
from onnxopt.fitting.unpad.step import FIRST_OPSET, Unpadding, mask_input
from onnxopt.fitting.unpad.tokens import mask_values, masked_operand
from onnxopt.ir import Model
from onnxopt.ops.indexing import OPEN_ENDS
from onnxopt.passes.context import Context
from onnxopt.passes.slicing.planning import plan_move
from onnxopt.passes.slicing.selection import Selection
from onnxopt.rewrite.target import Target

_WORTH_A_NOTE = 0.1  # of the arithmetic
_VOCABULARY = 4096  # entries, from which on a row holds scores and no features

Saving = tuple[str, dict[str, Any]]  # what it would bring, and the keywords of `optimize` for it


def note_savings(model: Model, context: Context) -> int:
    """Note for the report what the flags would save, at the point where they would act."""
    context.savings += _savings(model, context.target)
    return 0


def _savings(model: Model, target: Target) -> Iterator[Saving]:
    """Yield what the two flags would do for a model with attention."""
    attentions = [node for node in model.graph.nodes() if node.op in ("Attention", "Softmax")]
    if not attentions or target.exact:
        return
    if target.unpad is None and not target.require_static:
        masked = {masked_operand(node) for node in attentions}
        for value in model.graph.inputs:
            if len(value.shape or ()) == 2 and not masked.isdisjoint(mask_values(value)):
                yield from _unpadding(model, value.name)
    yield from _slicing(model)


def _unpadding(model: Model, name: str) -> Iterator[Saving]:
    with suppress(InputError):
        if (share := Unpadding.of(mask_input(model, name)).share) >= _WORTH_A_NOTE:
            opset = {"opset": FIRST_OPSET} if model.graph.opset < FIRST_OPSET else {}
            text = f"if your batches are padded, --unpad skips the padding in {share:.0%}"
            yield f"{text} of the arithmetic", {"unpad": name, **opset}


def _slicing(model: Model) -> Iterator[Saving]:
    """Yield the gain of the last position of a vocabulary's scores, or the first of features."""
    graph = model.graph
    total = sum(usual_size(multiply_adds(node)) for node in graph.nodes())
    for position, (info, value) in enumerate(zip(graph.declared, graph.outputs, strict=True)):
        if value.shape is not None and len(value.shape) == 3 and total:
            is_last = usual_size(value.shape[2]) >= _VOCABULARY or "logits" in info.name
            end = Selection(range(-1, OPEN_ENDS[-1]) if is_last else range(1))
            move = plan_move((graph.sink, position), 1, end, ())
            if move and (share := min(move.gain / total, 0.99)) >= _WORTH_A_NOTE:
                which, index = ("last", "-1:") if is_last else ("first", ":1")
                text = f"if you read only the {which} position of {info.name}, --slice-output saves"
                cut = f"{info.name}[:, {index}]"
                yield f"{text} about {share:.0%} of the arithmetic", {"slice_output": cut}

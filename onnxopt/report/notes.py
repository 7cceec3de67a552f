"""What the user may want to know or do about the result."""

from typing import Any

from onnx import TensorProto

from onnxopt.ir import Model, traits
from onnxopt.jagged.linking import our_nodes
from onnxopt.passes.interface import overridable_inputs


def advice(model: Model, cut_inputs: list[str]) -> list[str]:
    notes = []
    if cut_inputs:
        notes.append(f"inputs that these outputs don't need were removed: {some(cut_inputs)}")
    if overridable := [value.name for value in overridable_inputs(model)]:
        notes.append(
            f"initializers that are also inputs can be overridden, and were left alone "
            f"({some(overridable)}); --freeze-inputs makes them constants"
        )
    for node in our_nodes(model):
        if any(value.dtype == TensorProto.STRING for value in node.operands()):
            notes.append(f"{node} moves strings, which the op library's kernels refuse")
    return notes


def warnings(model: Model, verification: dict[str, Any]) -> list[str]:
    notes = [
        f"{fault['rule']} changed the results, so the model was optimized again without it: "
        f"{fault['detail']}"
        for fault in verification["faults"]
    ]
    if verification["verdict"] == "not_checked":
        notes.append(
            "the result could not be checked against the original; --dim or --feed may help"
        )
    if model.graph.opset > traits.NEWEST_OPSET:
        notes.append(
            f"opset {model.graph.opset} is newer than {traits.NEWEST_OPSET}, the newest that "
            "onnxopt knows here, so no node was rewritten"
        )
    return notes


def some(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

"""Work around what OpenVINO gets wrong as it reads a model."""

import numpy as np
from onnx import helper, numpy_helper

from onnxopt.ir import Model, Node, Tensor
from onnxopt.ir.arguments import has_arguments
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target

# OpenVINO knows what an empty constant means to these, as a part, a shape or an absent operand.
_UNDERSTOOD = ("Concat", "ConstantOfShape", "Resize")


def compute_empty_constants(model: Model, target: Target) -> int:
    """OpenVINO reads an empty constant as a scalar, so a ConstantOfShape makes it instead."""
    changed = 0
    for graph in model.scopes():
        for value in list(graph.initializers):
            if (tensor := value.const) is None or tensor.size or not tensor.is_numeric:
                continue
            if not (uses := [use for use in value.uses if _is_misread(*use)]):
                continue
            before = graph.first_reader(value)
            if not Builder(before, target).can_emit("ConstantOfShape"):
                continue
            zero = numpy_helper.from_array(np.zeros(1, numpy_dtype(tensor.dtype)))
            sizes = Tensor.from_array(np.array(tensor.shape, np.int64), model.vault)
            shape = graph.add_constant(sizes, f"{value.name}/shape")
            fill = [helper.make_attribute("value", zero)]
            made = graph.add_node("ConstantOfShape", [shape], [value.name], before, fill).output
            for reader, position in uses:
                reader.graph.set_input(reader, position, made)
            if not value.uses:
                graph.drop_initializer(value)
            changed += 1
    return changed


def _is_misread(reader: Node, position: int) -> bool:
    return reader.op not in _UNDERSTOOD and not (position and has_arguments(reader.op))

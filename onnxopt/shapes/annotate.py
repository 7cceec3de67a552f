"""Bring the declared types up to date after the interface has changed."""

from onnx import shape_inference

from onnxopt.ir import Model
from onnxopt.ir.exporter import export_model


def annotate(model: Model) -> None:
    inferred = shape_inference.infer_shapes(export_model(model), data_prop=True).graph
    for declared, found in zip(model.graph.declared, inferred.output, strict=True):
        for index, dim in enumerate(found.type.tensor_type.shape.dim):
            if dim.dim_param.startswith("unk__"):
                found.type.tensor_type.shape.dim[index].Clear()
        declared.type.CopyFrom(found.type)

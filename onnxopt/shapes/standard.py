"""ONNX's own inference, for one node at a time."""

from collections.abc import Sequence

from onnx import NodeProto, TypeProto, checker, helper, shape_inference

from onnxopt.ir import Node, traits
from onnxopt.ir.tensor import LARGE


def infer_with_onnx(node: Node, types: Sequence[TypeProto | None]) -> list[TypeProto | None]:
    """The type of each result, given that of each operand; None where ONNX cannot tell."""
    unknown: list[TypeProto | None] = [None] * len(node.outputs)
    schema = traits.schema(node)
    if schema is None:
        return unknown
    proto = NodeProto(
        op_type=node.proto.op_type,
        domain=schema.domain,
        attribute=node.proto.attribute,
        input=[f"i{k}" if value else "" for k, value in enumerate(node.inputs)],
        output=[f"o{k}" if value else "" for k, value in enumerate(node.outputs)],
    )
    input_types, input_data = {}, {}
    for name, value, kind in zip(proto.input, node.inputs, types, strict=True):
        if value is not None:
            if kind is None:
                return unknown
            input_types[name] = kind
            if value.const is not None and value.const.nbytes < LARGE:
                input_data[name] = value.const.to_proto(name)
    opsets = [helper.make_opsetid(*entry) for entry in node.graph.opsets.items()]
    try:
        found = shape_inference.infer_node_outputs(
            schema, proto, input_types, input_data, opset_imports=opsets
        )
    except (shape_inference.InferenceError, checker.ValidationError, ValueError, RuntimeError):
        return unknown
    return [found.get(name) for name in proto.output]

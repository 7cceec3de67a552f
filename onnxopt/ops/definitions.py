"""Find the function by which ONNX defines an op, and fit it to the model's opset."""

from onnx import FunctionProto, NodeProto, TypeProto, defs, helper

from onnxopt.ir import Node
from onnxopt.ir.importer import node_protos
from onnxopt.ir.schemas import find_schema, schema_of
from onnxopt.jagged.pooling import CAST_LIKE_OPSET
from onnxopt.ops import groups
from onnxopt.ops.standard import type_of


def standard_definition(node: Node, _avoids: object) -> FunctionProto | None:
    schema, opset = schema_of(node), node.graph.opset
    if schema is None or schema.domain or node.subgraphs:
        return None
    if node.op in groups.UNARY:  # later versions of these have only gained dtypes and a definition
        schema = find_schema(node.op, max(opset, 18)) or schema
    versions = {*schema.function_opset_versions, *schema.context_dependent_function_opset_versions}  # type: ignore[attr-defined]
    # The newest that is written for this opset or an older one; failing that, the oldest.
    for version in sorted(versions, key=lambda v: (v > opset, abs(v - opset)))[:1]:
        function = _written_for(node, schema, version)
        if function is not None and opset < CAST_LIKE_OPSET:
            _resolve_casts(function, node)
        if function is not None and _means_the_same(function, version, opset):
            del function.attribute_proto[:]
            defaults = (attribute.default_value for attribute in schema.attributes.values())
            function.attribute_proto.extend(default for default in defaults if default.name)
            return function
    return None


def _written_for(node: Node, schema: defs.OpSchema, version: int) -> FunctionProto | None:
    if version in schema.function_opset_versions:  # type: ignore[attr-defined]
        return FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined]
    types = [type_of(value, lambda _: None) if value else TypeProto() for value in node.inputs]
    call = NodeProto(
        op_type=node.op,
        attribute=node.proto.attribute,
        input=[value.name if value else "" for value in node.inputs],
        output=[value.name if value else "" for value in node.outputs],
    )
    serialized = [kind.SerializeToString() for kind in types if kind is not None]
    if len(serialized) < len(types):
        return None
    written = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
        version, call.SerializeToString(), serialized
    )
    function = FunctionProto.FromString(written)
    return function if function.node else None


def _resolve_casts(function: FunctionProto, node: Node) -> None:
    dtypes = {name: v.dtype for name, v in zip(function.input, node.inputs, strict=False) if v}
    for proto in function.node:
        if proto.op_type == "CastLike" and (dtype := dtypes.get(proto.input[1])):
            proto.op_type = "Cast"
            proto.input.pop()
            proto.attribute.append(helper.make_attribute("to", dtype))


def _means_the_same(function: FunctionProto, version: int, opset: int) -> bool:
    """Return whether each op of the body takes the same arguments at the model's opset."""
    for proto in (p for p in node_protos(function.node) if p.op_type != "Constant"):
        theirs, ours = (find_schema(proto.op_type, v) for v in (version, opset))
        if theirs is None or ours is None:
            return False
        names = {attribute.name for attribute in proto.attribute}
        if not names <= ours.attributes.keys() or len(proto.input) > ours.max_input:
            return False
    return True

"""Ops that the target lacks are replaced by the functions that ONNX defines them by."""

import numpy as np
from onnx import FunctionProto, NodeProto, TypeProto, ValueInfoProto, defs, helper, numpy_helper

from onnxopt.fitting.conversion import alone
from onnxopt.ir import Graph, Model, Node, traits
from onnxopt.ir.importer import callees, functions_callees_first, import_body, node_protos
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.jagged import bodies
from onnxopt.jagged.pooling import CAST_LIKE_OPSET
from onnxopt.jagged.schemas import OPS, variant_of
from onnxopt.ops.stable_forms import FORMS, stable_form
from onnxopt.ops.standard import type_of
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import instance
from onnxopt.runtime.session import loads

# On integers, onnxruntime's kernels for these round at other steps than their definitions do.
_REAL_VALUED = ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp")


def expand_avoided_ops(model: Model, context: Context) -> int:
    """An op of --avoid-ops becomes the function that ONNX defines it by."""
    nodes = (node for graph in model.graph.scopes() for node in graph.nodes())
    expanded = 0
    for node in [n for n in nodes if context.target.avoids(n.op) and not n.frozen]:
        if (function := _definition(node)) is not None:
            # A definition has all the op's outputs, but makes only those that the node has.
            function.output[:] = [
                n for n, v in zip(function.output, node.outputs, strict=False) if v
            ]
            function = _with_tensors(instance(function, node))
            if traits.is_jagged(node) or _keeps_its_kernels(node, function):
                node.outputs = list(node.results())
                node.graph.splice(import_body(function, node), node)
                expanded += 1
    if expanded:
        lift_constants(model, context)
    return expanded


def functions_with_avoided_ops(model: Model, context: Context) -> set[Graph]:
    """They must be inlined first: a definition depends on the dtypes and attributes of a call."""
    found: set[Graph] = set()
    for function in functions_callees_first(model) if context.target.avoid_ops else ():
        ops = (node.op for graph in function.scopes() for node in graph.nodes())
        named = context.target.avoids(function.proto.name)
        if named or any(map(context.target.avoids, ops)) or not found.isdisjoint(callees(function)):
            found.add(function)
    return found


def _keeps_its_kernels(node: Node, function: FunctionProto) -> bool:
    """onnxruntime may have the op for a dtype, and lack one of those that define it."""
    before, after = alone(node), alone(node)
    del after.graph.node[:], after.graph.output[:]
    after.graph.node.extend(function.node)
    after.graph.output.extend(ValueInfoProto(name=name) for name in function.output)
    formals = (name for name, value in zip(function.input, node.inputs, strict=False) if value)
    for info, name in zip(after.graph.input, formals, strict=False):
        info.name = name
    return loads(after) or not loads(before)


def _definition(node: Node) -> FunctionProto | None:
    schema, opset = traits.schema(node), node.graph.opset
    if traits.is_jagged(node) and opset >= bodies.FIRST_OPSET:
        return bodies.function(OPS[node.proto.op_type], variant_of(node), opset)
    if schema is None or schema.domain or node.subgraphs:
        return None
    if node.op in _REAL_VALUED and "float" not in numpy_dtype(node.operand(0).dtype or 1).name:
        return None
    if node.op in FORMS:
        return stable_form(node)
    if node.op in traits.UNARY:  # later versions of these have only gained dtypes and a definition
        schema = traits.find_schema(node.op, max(opset, 18)) or schema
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


def _with_tensors(function: FunctionProto) -> FunctionProto:
    """Before opset 12, a Constant takes no plain number."""
    for proto in (p for p in function.node if p.op_type == "Constant"):
        for attribute in (a for a in proto.attribute if a.name.startswith(("value_f", "value_i"))):
            dtype = np.float32 if attribute.name.startswith("value_f") else np.int64
            tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
            attribute.CopyFrom(helper.make_attribute("value", tensor))
    return function


def _resolve_casts(function: FunctionProto, node: Node) -> None:
    dtypes = {name: v.dtype for name, v in zip(function.input, node.inputs, strict=False) if v}
    for proto in function.node:
        if proto.op_type == "CastLike" and (dtype := dtypes.get(proto.input[1])):
            proto.op_type = "Cast"
            proto.input.pop()
            proto.attribute.append(helper.make_attribute("to", dtype))


def _means_the_same(function: FunctionProto, version: int, opset: int) -> bool:
    """Whether each op of the body takes the same operands and attributes at the model's opset."""
    for proto in (p for p in node_protos(function.node) if p.op_type != "Constant"):
        theirs, ours = (traits.find_schema(proto.op_type, v) for v in (version, opset))
        if theirs is None or ours is None:
            return False
        names = {attribute.name for attribute in proto.attribute}
        if not names <= ours.attributes.keys() or len(proto.input) > ours.max_input:
            return False
    return True

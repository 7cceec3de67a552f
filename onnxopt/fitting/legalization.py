"""Replace the ops that the target lacks by the functions that ONNX defines them by."""

import numpy as np
from onnx import FunctionProto, ValueInfoProto, helper, numpy_helper

from onnxopt.fitting.node_conversion import single_node_model
from onnxopt.ir import Model, Node
from onnxopt.ir.calls import functions_running
from onnxopt.ir.importer import import_body
from onnxopt.jagged.linking import functions_to_inline
from onnxopt.jagged.schemas import is_jagged
from onnxopt.ops.table import op_info
from onnxopt.passes.cleanup import drop_uncalled_functions
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import inline_calls, instance
from onnxopt.quirks.kernels import departs_from_definition
from onnxopt.runtime.session import loads


def expand_avoided_ops(model: Model, context: Context) -> int:
    """An op of --avoid-ops becomes the function that ONNX defines it by."""
    expanded = 0
    for node in (
        n for n in model.graph.all_nodes() if context.target.avoids(n.op) and not n.frozen
    ):
        expand = None if departs_from_definition(node) else op_info(node).expand
        if expand is not None and (function := expand(node)) is not None:
            # A definition has all the op's outputs, but makes only those that the node has.
            function.output[:] = [
                n for n, v in zip(function.output, node.outputs, strict=False) if v
            ]
            function = _with_tensor_constants(instance(function, node))
            if is_jagged(node) or _keeps_its_kernels(node, function):
                node.outputs = list(node.results())
                node.graph.splice(import_body(function, node), node)
                expanded += 1
    if expanded:
        lift_constants(model, context)
    return expanded


def inline_for_target(model: Model, context: Context) -> int:
    """Local functions that cannot stay for this target become their bodies."""
    inlined, avoids = functions_to_inline(model), context.target.avoids
    if context.target.avoid_ops:  # a definition depends on the dtypes and attributes of a call
        inlined |= {body for body in model.functions.values() if avoids(body.proto.name)}
        inlined |= functions_running(model, lambda node: avoids(node.op))
    target = context.target
    if target.float16 or target.require_static or target.unpad:  # dtypes and shapes vary by call
        inlined = set(model.functions.values())
    return inline_calls(model, inlined) + drop_uncalled_functions(model) if inlined else 0


def _keeps_its_kernels(node: Node, function: FunctionProto) -> bool:
    """Return whether onnxruntime has kernels for the definition, if it has one for the node."""
    before, after = single_node_model(node), single_node_model(node)
    del after.graph.node[:], after.graph.output[:]
    after.graph.node.extend(function.node)
    after.graph.output.extend(ValueInfoProto(name=name) for name in function.output)
    formals = (name for name, value in zip(function.input, node.inputs, strict=False) if value)
    for info, name in zip(after.graph.input, formals, strict=False):
        info.name = name
    return loads(after) or not loads(before)


def _with_tensor_constants(function: FunctionProto) -> FunctionProto:
    """Give each Constant a tensor, since it takes no plain number before opset 12."""
    for proto in (p for p in function.node if p.op_type == "Constant"):
        for attribute in (a for a in proto.attribute if a.name.startswith(("value_f", "value_i"))):
            dtype = np.float32 if attribute.name.startswith("value_f") else np.int64
            tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
            attribute.CopyFrom(helper.make_attribute("value", tensor))
    return function

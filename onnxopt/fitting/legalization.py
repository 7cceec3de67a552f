"""Ops that the target lacks are replaced by the functions that ONNX defines them by."""

import numpy as np
from onnx import FunctionProto, ValueInfoProto, helper, numpy_helper

from onnxopt.fitting.conversion import alone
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
    nodes = model.graph.all_nodes()
    expanded = 0
    for node in [n for n in nodes if context.target.avoids(n.op) and not n.frozen]:
        expand = None if departs_from_definition(node) else op_info(node).expand
        if expand is not None and (function := expand(node)) is not None:
            # A definition has all the op's outputs, but makes only those that the node has.
            function.output[:] = [
                n for n, v in zip(function.output, node.outputs, strict=False) if v
            ]
            function = _with_tensors(instance(function, node))
            if is_jagged(node) or _keeps_its_kernels(node, function):
                node.outputs = list(node.results())
                node.graph.splice(import_body(function, node), node)
                expanded += 1
    if expanded:
        lift_constants(model, context)
    return expanded


def inline_for_target(model: Model, context: Context) -> int:
    """Local functions that cannot stay for this target become their bodies."""
    holders, avoids = functions_to_inline(model), context.target.avoids
    if context.target.avoid_ops:  # a definition depends on the dtypes and attributes of a call
        holders |= {
            function for function in model.functions.values() if avoids(function.proto.name)
        }
        holders |= functions_running(model, lambda node: avoids(node.op))
    if context.target.float16 or context.target.require_static:  # dtypes and shapes vary by call
        holders = set(model.functions.values())
    return inline_calls(model, holders) + drop_uncalled_functions(model) if holders else 0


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


def _with_tensors(function: FunctionProto) -> FunctionProto:
    """Before opset 12, a Constant takes no plain number."""
    for proto in (p for p in function.node if p.op_type == "Constant"):
        for attribute in (a for a in proto.attribute if a.name.startswith(("value_f", "value_i"))):
            dtype = np.float32 if attribute.name.startswith("value_f") else np.int64
            tensor = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute), dtype))
            attribute.CopyFrom(helper.make_attribute("value", tensor))
    return function

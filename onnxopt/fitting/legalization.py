"""Replace the ops that the target lacks by their definitions in simpler ops."""

import numpy as np
from onnx import FunctionProto, ValueInfoProto, helper, numpy_helper

from onnxopt.fitting.node_conversion import single_node_model
from onnxopt.ir import Graph, Model, Node
from onnxopt.ir.calls import functions_running
from onnxopt.ir.importer import import_body
from onnxopt.ir.schemas import NEWEST_OPSET, find_schema, is_onnxruntimes_own, version_of
from onnxopt.jagged.linking import functions_to_inline
from onnxopt.jagged.schemas import JAGGED_OPS, is_jagged
from onnxopt.ops.forms import NoFormError
from onnxopt.ops.info import Avoids
from onnxopt.ops.simpler.choices import BROADCASTING_MAX_OPSET
from onnxopt.ops.table import find_info
from onnxopt.passes.cleanup import drop_uncalled_functions
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import inline_calls, instance
from onnxopt.quirks.kernels import departs_from_definition
from onnxopt.rewrite.target import Target
from onnxopt.runtime.session import loads

PACKED_PRODUCT = "com.microsoft::MatMulNBits"


def expand_avoided_ops(model: Model, context: Context) -> int:
    """Replace each op of --avoid-ops by its definition in simpler ops, and count those."""
    expanded = 0
    for node in avoided_nodes(model.graph, context.target):
        try:
            function = definition(node, lacking(context.target, node))
        except NoFormError:
            continue  # `requirements.enforce` says why, unless a later round can do better
        write_out(node, function)
        expanded += 1
    if expanded:
        lift_constants(model, context)
    return expanded


def lacking(target: Target, node: Node) -> Avoids:
    """Return the test for what a node's form should not use, as avoided or too new for --opset."""
    opset = target.opset
    if opset is None or opset >= node.graph.opset:
        return target.avoids
    too_new = ("Max", "Min") if opset < BROADCASTING_MAX_OPSET else ()
    return lambda op: target.avoids(op) or op in too_new or find_schema(op, opset) is None


def write_out(node: Node, function: FunctionProto) -> list[Node]:
    """Put a node's definition in its place, and return the new nodes."""
    # A definition has all the op's outputs, but makes only those that the node has.
    made = [(n, v) for n, v in zip(function.output, node.outputs, strict=False) if n and v]
    function.output[:], node.outputs = [n for n, _ in made], [v for _, v in made]
    body = import_body(function, node)
    nodes = body.all_nodes()
    node.graph.splice(body, node)
    return nodes


def avoided_nodes(graph: Graph, target: Target) -> list[Node]:
    return [node for node in graph.all_nodes() if target.avoids(node.op, graph.opset)]


def dequantized_bytes(model: Model, target: Target) -> int:
    """Return the size of the float weights that onnxruntime makes as it loads the result."""
    nodes = avoided_nodes(model.graph, target) if target.avoids(PACKED_PRODUCT) else []
    products = [node.attributes for node in nodes if node.op == PACKED_PRODUCT]
    return sum(4 * each["K"].i * each["N"].i for each in products if "K" in each and "N" in each)


def definition(node: Node, avoids: Avoids = lambda _: False) -> FunctionProto:
    """Return the node in simpler ops, or raise NoFormError with the reason why that cannot be."""
    is_own = is_onnxruntimes_own(node.op, node.graph.opset)
    # One of onnxruntime's own ops may be frozen only because ONNX has no schema for it.
    if node.proto.device_configurations or (node.frozen and not is_own):
        raise NoFormError("must not be rewritten")
    if (expand := find_info(node.op, version_of(node)).expand) is None:
        raise NoFormError("has no form in simpler ops")
    function = None if departs_from_definition(node) else expand(node, avoids)
    if function is not None:
        function = _with_tensor_constants(instance(function, node))
        if is_own or is_jagged(node) or _keeps_its_kernels(node, function):
            return function
    hint = "may be expanded at a higher --opset, or for another dtype"
    raise NoFormError(hint if _has_definition(node.op) else "has no form in simpler ops")


def _has_definition(op: str) -> bool:
    if op in JAGGED_OPS:
        return True
    newest = find_schema(op, NEWEST_OPSET)
    return bool(newest and (newest.has_function or newest.has_context_dependent_function))  # type: ignore[attr-defined]


def inline_for_target(model: Model, context: Context) -> int:
    """Inline the local functions that cannot stay for this target."""
    target, inlined = context.target, functions_to_inline(model)
    # What these flags do to a node depends on the dtypes, shapes and weights of each call.
    if any((target.float16, target.quantize, target.require_static, target.unpad, target.max_rank)):
        inlined = set(model.functions.values())
    elif target.avoid_ops:
        for (domain, name, _), body in model.functions.items():
            if target.avoids(f"{domain}::{name}"):
                inlined.add(body)
        inlined |= functions_running(model, lambda node: target.avoids(node.op, node.graph.opset))
    return inline_calls(model, inlined) + drop_uncalled_functions(model) if inlined else 0


def _keeps_its_kernels(node: Node, function: FunctionProto) -> bool:
    """Return whether onnxruntime has kernels for the definition, if it has one for the node."""
    before, after = single_node_model(node), single_node_model(node)
    del after.graph.node[:], after.graph.output[:]
    after.graph.node.extend(function.node)
    made = (name for name, value in zip(function.output, node.outputs, strict=False) if value)
    after.graph.output.extend(ValueInfoProto(name=name) for name in made)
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

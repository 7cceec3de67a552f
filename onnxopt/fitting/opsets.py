"""Raise the standard opset, or hand the model to `lowering` if it is to go down.

ONNX's converter knows how each op changed, but given a whole model it drops local functions,
rewrites output dims and leaves the IR version behind. So it is shown one node at a time, and
only what it makes of that node is taken over.
"""

from collections.abc import Hashable, Mapping

from onnx import FunctionProto, NodeProto, defs, helper

from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError, OpsetError
from onnxopt.fitting.lowering.step import LOWEST_OPSET, lower_opset, lowers
from onnxopt.fitting.node_conversion import (
    ConversionError,
    convert_node,
    input_type,
    ir_version_for,
    single_node_model,
)
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.importer import import_body
from onnxopt.ir.schemas import NEWEST_OPSET, find_schema, schema_of
from onnxopt.passes.cleanup import drop_uncalled_functions
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import inline_calls
from onnxopt.runtime.session import empty_model, loads


def convert_opset(model: Model, context: Context) -> int:
    """Convert the model to the opset of --opset, which may be above or below its own."""
    return (lower_opset if lowers(model, context.target) else raise_opset)(model, context)


def raise_opset(model: Model, context: Context) -> int:
    """Convert the model to the opset of --opset, and count the nodes whose op has changed.

    Raises OpsetError if a node cannot be converted, or onnxruntime could no longer run it.
    """
    current, target = model.graph.opset, context.target.opset
    assert target is not None
    if target < max(current, 1):
        raise InputError(f"--opset lowers no further than {LOWEST_OPSET}; {target} was given")
    # What a function's attribute becomes, an operand for instance, depends on its value.
    known = min(target, NEWEST_OPSET)
    if any(_needs_inlining(node, known) for node in _changed_nodes(model, known)):
        inline_calls(model)
        drop_uncalled_functions(model)
    infer_model(model, for_rewriting=True)
    check_kernels(model, target, context.target.quantize)
    nodes = {node: _signature(node) for node in _changed_nodes(model, target)}
    samples = {signature: node for node, signature in nodes.items()}
    bodies = {signature: _replacement(node, target) for signature, node in samples.items()}
    for root in model.roots():
        root.opsets[""] = target
    model.proto.ir_version = max(model.proto.ir_version, ir_version_for(target))
    for node, signature in nodes.items():
        if (body := bodies[signature]) is not None:
            _replace(node, body)
    return len(nodes)


def _changed_nodes(model: Model, target: int) -> list[Node]:
    """Return the nodes whose op has a newer version at the target opset.

    Control flow and Constant are left out, since they only gained dtypes.
    """
    changed = []
    for node in model.all_nodes():
        old, new = schema_of(node), find_schema(node.op, target)
        if old is None or new is None or old.domain or node.op == "Constant":
            continue
        if old.since_version != new.since_version and not node.subgraphs:
            changed.append(node)
    return changed


def _has_references(node: Node) -> bool:
    return any(attribute.ref_attr_name for attribute in node.proto.attribute)


def _needs_inlining(node: Node, target: int) -> bool:
    """Return whether the node takes an attribute from its function, and its op changes form."""
    if not _has_references(node):
        return False
    old, new = schema_of(node), find_schema(node.op, target)
    assert old is not None and new is not None

    def form(schema: defs.OpSchema) -> Hashable:
        defaults = {name: str(a.default_value) for name, a in schema.attributes.items()}
        return frozenset(defaults.items()), len(schema.inputs)

    return form(old) != form(new) or node.op == "GroupNormalization"


def _signature(node: Node) -> Hashable:
    """Return all that a node's conversion depends on, so that equal nodes are converted once."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    types = tuple(
        v and input_type(node, i, v).SerializeToString() for i, v in enumerate(node.inputs)
    )
    typed = all(value.dtype for value in node.operands()[:1])
    results = tuple(value and bool(value.uses) for value in node.outputs)
    return node.op, node.graph.opset, attributes, types, typed, results


def _replacement(node: Node, target: int) -> FunctionProto | None:
    """Return the nodes that replace this one as a function, or None if it stays as it is."""
    if _has_references(node):
        return None
    (old,), graph = single_node_model(node).graph.node, convert_node(node, target).graph

    def form(proto: NodeProto) -> object:
        attributes = {a.name: helper.get_attribute_value(a) for a in proto.attribute}
        return proto.op_type, list(proto.input), list(proto.output), attributes

    if [form(new) for new in graph.node] == [form(old)]:
        return None
    constants = [helper.make_node("Constant", [], [t.name], value=t) for t in graph.initializer]
    outputs = [info.name for info in graph.output]
    inputs = [f"i{position}" for position in range(len(node.inputs))]
    return FunctionProto(name=node.op, input=inputs, output=outputs, node=[*constants, *graph.node])


def _replace(node: Node, body: FunctionProto) -> None:
    copy = FunctionProto()
    copy.CopyFrom(body)
    graph = import_body(copy, node)
    last = graph.outputs[0].producer
    assert last is not None
    last.inherit_notes(node)
    last.frozen = node.frozen
    ports = [*zip(node.proto.input, node.inputs, strict=False)]
    ports += zip(node.proto.output, node.outputs, strict=False)
    values = dict(ports) | dict(zip(filter(None, node.proto.output), graph.outputs, strict=False))
    for inner in graph.nodes() if node.proto.device_configurations else ():
        if inner.op != "Constant":
            _place_like(node, inner, values)
    node.outputs = list(node.results())
    node.graph.splice(graph, node)


def _place_like(old: Node, new: Node, values: Mapping[str, Value | None]) -> None:
    """Put the new node on the old one's devices, and shard the tensors that both have."""
    new.frozen, names = True, {value: name for name, value in values.items() if value}
    new.proto.input[:] = [names.get(value, "") if value else "" for value in new.inputs]
    new.proto.output[:] = [names.get(value, "") if value else "" for value in new.outputs]
    new.proto.device_configurations.extend(old.proto.device_configurations)
    shared = {*new.proto.input, *new.proto.output}
    for specs in (c.sharding_spec for c in new.proto.device_configurations):
        for spec in [spec for spec in specs if spec.tensor_name not in shared]:
            specs.remove(spec)


def check_kernels(model: Model, target: int, quantize: str | None = None) -> None:
    """Refuse an opset that a node cannot reach, or at which onnxruntime loses its kernel.

    Even an op that has not changed may lose its kernel, and so may one that only onnxruntime knows.
    """
    standard = (n for n in model.all_nodes() if "::" not in n.op and n.op != "Constant")
    nodes = {_signature(node): node for node in standard if not node.subgraphs}.values()

    def why_not(opset: int) -> str | None:
        if reason := _model_objection(model, opset) or quantizing_objection(quantize, opset):
            return reason
        for node in (node for node in nodes if node.graph.opset < opset):
            try:
                if not loads(convert_node(node, opset)) and loads(single_node_model(node)):
                    return f"this onnxruntime has no kernel for {node.op} at opset {opset}"
            except ConversionError as error:
                return str(error)
        return None

    if target > model.graph.opset and (reason := why_not(target)):
        lower = range(min(target - 1, NEWEST_OPSET), model.graph.opset, -1)
        highest = next((opset for opset in lower if not why_not(opset)), model.graph.opset)
        raise OpsetError(reason.rstrip("."), highest)


def quantizing_objection(kind: str | None, opset: int) -> str | None:
    """Return why onnxruntime could not load what this --quantize writes at an opset that it has."""
    if kind in (None, "float16") or not defs.has("QuantizeLinear", opset):
        return None
    if not loads(probe := empty_model(opset)):
        return None
    probe.graph.node.add(op_type="QuantizeLinear", input=["x", "x"], output=["codes"])
    probe.graph.node.add(op_type="DequantizeLinear", input=["codes", "x"], output=["y"])
    probe.graph.output[0].name = "y"
    if loads(probe):
        return None
    return f"this onnxruntime has no kernels for --quantize {kind} at opset {opset}"


def _model_objection(model: Model, opset: int) -> str | None:
    """Return what keeps the model from a higher opset, other than the conversion of a node."""
    if opset > NEWEST_OPSET:
        return f"onnxopt knows no opset above {NEWEST_OPSET}"
    if model.proto.training_info:
        return "--opset cannot convert a model that has training graphs"
    if not loads(empty_model(opset)):
        return f"this onnxruntime does not support opset {opset}"
    for node in model.all_nodes():
        if node.op == "Scan" and node.graph.opset == 8:
            return f"--opset cannot convert {node}: at opset 8 it has a batch axis"
    for node in _changed_nodes(model, opset):
        if _needs_inlining(node, opset):
            return f"--opset cannot convert {node} in a function that must stay"
    return None

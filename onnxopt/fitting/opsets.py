"""Raise the standard opset.

ONNX's converter knows how each op changed, but given a whole model it drops local functions,
rewrites output dims and leaves the IR version behind. So it is shown one node at a time, and
only what it makes of that node is taken over.
"""

from collections.abc import Hashable, Mapping

from onnx import (
    FunctionProto,
    NodeProto,
    defs,
    helper,
)

from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError
from onnxopt.fitting.conversion import ConversionError, alone, converted, input_type, ir_version_for
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.importer import import_body
from onnxopt.ir.schemas import NEWEST_OPSET, find_schema, schema_of
from onnxopt.passes.cleanup import drop_uncalled_functions
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import inline_calls
from onnxopt.runtime.session import empty_model, loads


def raise_opset(model: Model, context: Context) -> int:
    """Convert the model to the opset of --opset, and count the nodes whose op has changed.

    Raises InputError if one cannot be converted, or onnxruntime could no longer run it.
    """
    current, target = model.graph.opset, context.target.opset
    assert target is not None
    if not max(current, 1) <= target <= NEWEST_OPSET:
        raise InputError(
            f"--opset can only raise the model's opset, {current}, and onnxopt knows none above "
            f"{NEWEST_OPSET}; {target} was given"
        )
    if model.proto.training_info and target != current:
        raise InputError("--opset cannot convert a model that has training graphs")
    # What a function's attribute becomes, an operand for instance, depends on its value.
    if any(_refers_to_changed(node, target) for node in _changed_nodes(model, target)):
        inline_calls(model)
        drop_uncalled_functions(model)
        for node in _changed_nodes(model, target):
            if _refers_to_changed(node, target):
                raise InputError(f"--opset cannot convert {node} in a function that must stay")
    infer_model(model, for_rewriting=True)
    nodes = {node: _signature(node) for node in _changed_nodes(model, target)}
    samples = {signature: node for node, signature in nodes.items()}
    _check_kernels(model, target)
    bodies = {signature: _replacement(node, target) for signature, node in samples.items()}
    for root in model.roots():
        root.opsets[""] = target
    model.proto.ir_version = max(model.proto.ir_version, ir_version_for(target))
    for node, signature in nodes.items():
        if (body := bodies[signature]) is not None:
            _replace(node, body)
    return len(nodes)


def _changed_nodes(model: Model, target: int) -> list[Node]:
    """Those whose op has a newer version by then. Control flow and Constant only gained dtypes."""
    changed = []
    for node in model.all_nodes():
        old, new = schema_of(node), find_schema(node.op, target)
        if old is None or new is None or old.domain or node.op == "Constant":
            continue
        if node.op == "Scan" and old.since_version == 8 and target > 8:
            raise InputError(f"--opset cannot convert {node}: at opset 8 it has a batch axis")
        if old.since_version != new.since_version and not node.subgraphs:
            changed.append(node)
    return changed


def _refers_to_changed(node: Node, target: int) -> bool:
    if not any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return False
    old, new = schema_of(node), find_schema(node.op, target)
    assert old is not None and new is not None

    def form(schema: defs.OpSchema) -> Hashable:
        defaults = {name: str(a.default_value) for name, a in schema.attributes.items()}
        return frozenset(defaults.items()), len(schema.inputs)

    return form(old) != form(new) or node.op == "GroupNormalization"


def _signature(node: Node) -> Hashable:
    """All that the conversion of a node can depend on."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    types = tuple(
        v and input_type(node, i, v).SerializeToString() for i, v in enumerate(node.inputs)
    )
    typed = all(value.dtype for value in node.operands()[:1])
    results = tuple(value and bool(value.uses) for value in node.outputs)
    return node.op, node.graph.opset, attributes, types, typed, results


def _replacement(node: Node, target: int) -> FunctionProto | None:
    """None if the node stays as it is."""
    if any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return None
    (old,), graph = alone(node).graph.node, converted(node, target).graph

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
    """The new node runs on the old one's devices, and shards the tensors that they share."""
    new.frozen, names = True, {value: name for name, value in values.items() if value}
    new.proto.input[:] = [names.get(value, "") if value else "" for value in new.inputs]
    new.proto.output[:] = [names.get(value, "") if value else "" for value in new.outputs]
    new.proto.device_configurations.extend(old.proto.device_configurations)
    shared = {*new.proto.input, *new.proto.output}
    for specs in (c.sharding_spec for c in new.proto.device_configurations):
        for spec in [spec for spec in specs if spec.tensor_name not in shared]:
            specs.remove(spec)


def _check_kernels(model: Model, target: int) -> None:
    """Refuse an opset that a node cannot reach, or at which onnxruntime loses its kernel.

    That also befalls ops that have not changed, and those that only onnxruntime knows.
    """
    every = model.all_nodes()
    leaves = (n for n in every if "::" not in n.op and n.op != "Constant" and not n.subgraphs)
    nodes = {_signature(node): node for node in leaves}.values()

    def obstacle(opset: int) -> str | None:
        if not loads(empty_model(opset)):
            return f"this onnxruntime does not support opset {opset}"
        for node in (node for node in nodes if node.graph.opset < opset):
            try:
                if not loads(converted(node, opset)) and loads(alone(node)):
                    return f"this onnxruntime has no kernel for {node.op} at opset {opset}"
            except ConversionError as error:
                return str(error)
        return None

    if target > model.graph.opset and (reason := obstacle(target)):
        lower = range(target - 1, model.graph.opset, -1)
        highest = next((opset for opset in lower if not obstacle(opset)), model.graph.opset)
        raise InputError(f"{reason.rstrip('.')}; the highest opset that works is {highest}")

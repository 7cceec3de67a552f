"""Raise the standard opset.

ONNX's converter knows how each op changed, but given a whole model it drops local functions,
rewrites output dims and leaves the IR version behind. So it is shown one node at a time, and
only what it makes of that node is taken over.
"""

from collections.abc import Hashable

from onnx import (
    FunctionProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    defs,
    helper,
    parser,
    version_converter,
)

from onnxopt.errors import InputError, one_line
from onnxopt.ir import Model, Node, Value, traits
from onnxopt.ir.importer import import_body
from onnxopt.passes.cleanup import drop_uncalled_functions
from onnxopt.passes.inlining import inline_calls
from onnxopt.runtime.session import RunError, Session
from onnxopt.shapes.inference import infer_model
from onnxopt.shapes.standard import type_of


def raise_opset(model: Model, target: int) -> int:
    """Returns how many nodes it had to look at.

    Raises InputError if one cannot be converted, or onnxruntime could no longer run it.
    """
    current = model.graph.opset
    if not isinstance(target, int) or not max(current, 1) <= target <= traits.NEWEST_OPSET:
        raise InputError(
            f"--opset can only raise the model's opset, {current}, and to {traits.NEWEST_OPSET} "
            f"at most; {target!r} was given"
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
    infer_model(model)
    nodes = {node: _signature(node) for node in _changed_nodes(model, target)}
    samples = {signature: node for node, signature in nodes.items()}
    _check_kernels(list(samples.values()), model, target)
    bodies = {signature: _replacement(node, target) for signature, node in samples.items()}
    for root in model.roots():
        root.opsets[""] = target
    model.proto.ir_version = max(model.proto.ir_version, _ir_version(target))
    for node, signature in nodes.items():
        if (body := bodies[signature]) is not None:
            _replace(node, body)
    return len(nodes)


def _changed_nodes(model: Model, target: int) -> list[Node]:
    """Those whose op has a newer version by then. Control flow and Constant only gained dtypes."""
    changed = []
    for node in (node for graph in model.scopes() for node in graph.nodes()):
        old, new = traits.schema(node), traits.find_schema(node.op, target)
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
    old, new = traits.schema(node), traits.find_schema(node.op, target)
    assert old is not None and new is not None

    def form(schema: defs.OpSchema) -> Hashable:
        defaults = {name: str(a.default_value) for name, a in schema.attributes.items()}
        return frozenset(defaults.items()), len(schema.inputs)

    return form(old) != form(new) or node.op == "GroupNormalization"


def _signature(node: Node) -> Hashable:
    """All that the conversion of a node can depend on."""
    attributes = tuple(attribute.SerializeToString() for attribute in node.proto.attribute)
    types = tuple(
        v and _input_type(node, i, v).SerializeToString() for i, v in enumerate(node.inputs)
    )
    return node.op, node.graph.opset, attributes, types, tuple(v is None for v in node.outputs)


def _input_type(node: Node, position: int, value: Value) -> TypeProto:
    kind = type_of(value, lambda _: None)
    if kind is None:  # the conversion does not depend on the dtype, so any that is allowed does
        schema = traits.schema(node)
        assert schema is not None
        allowed = schema.inputs[min(position, len(schema.inputs) - 1)].types
        dtype = TensorProto.FLOAT if "tensor(float)" in allowed else TensorProto.INT64
        return helper.make_tensor_type_proto(dtype, None)
    if node.graph.opset >= 7:  # before that, how to broadcast depended on the sizes
        for dim in kind.tensor_type.shape.dim:
            dim.Clear()
    return kind


def _ir_version(opset: int) -> int:
    return helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)


def _alone(node: Node) -> ModelProto:
    """A model of just this node."""
    proto = NodeProto(
        op_type=node.op,
        attribute=[a for a in node.proto.attribute if not a.ref_attr_name],
        input=[f"i{k}" if value else "" for k, value in enumerate(node.inputs)],
        output=[f"o{k}" if value else "" for k, value in enumerate(node.outputs)],
    )
    model = ModelProto(ir_version=max(4, _ir_version(node.graph.opset)))
    model.opset_import.add(domain="", version=node.graph.opset)
    model.graph.name = node.op
    model.graph.node.append(proto)
    for position, value in enumerate(node.inputs):
        if value is not None:
            model.graph.input.add(name=f"i{position}", type=_input_type(node, position, value))
    for name in filter(None, proto.output):
        model.graph.output.add(name=name)
    return model


def _converted(node: Node, target: int) -> ModelProto:
    model = _alone(node)
    try:
        if node.op in ("Resize", "Upsample") and node.graph.opset < 11 <= target:
            model = _resize_at_11(node)
        elif node.op == "GroupNormalization" and node.graph.opset < 21 <= target:
            model = _group_normalization_at_21(node)
        model = version_converter.convert_version(model, target)
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        raise InputError(f"--opset {target} cannot convert {node}: {one_line(error)}") from None
    model.ir_version = max(4, _ir_version(target))
    return model


def _rewritten(model: ModelProto, opset: int, text: str) -> ModelProto:
    """The one-node model with other nodes; those of the old op get the old node's attributes."""
    (old,) = model.graph.node
    nodes = parser.parse_graph(f"g () => () {{ {text} }}").node
    for node in nodes:
        if node.op_type == old.op_type:
            node.attribute.extend(old.attribute)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    model.opset_import[0].version = opset
    return model


def _resize_at_11(node: Node) -> ModelProto:
    """The old Resize samples at other coordinates than the new one's defaults do."""
    model = version_converter.convert_version(_alone(node), 10)
    *constants, resize = model.graph.node
    del model.graph.node[:-1]
    x, scales = resize.input
    call = 'Resize<coordinate_transformation_mode = "asymmetric", nearest_mode = "{}">({}, roi, {})'
    text = f"o0 = {call.format('floor', x, scales)}"
    if node.op == "Resize" and node.get("mode", "nearest") == "nearest":
        # It rounds up along axes that shrink, and down along those that grow.
        text = f"""one = Constant<value = float {{1}}>()
            down = Min(i1, one)  up = Max(i1, one)
            small = {call.format("ceil", "i0", "down")}
            o0 = {call.format("floor", "small", "up")}"""
    _rewritten(model, 11, f"roi = Constant<value = float[0] {{}}>()  {text}")
    for constant in constants:
        model.graph.node.insert(0, constant)
    return model


def _group_normalization_at_21(node: Node) -> ModelProto:
    """Scale and bias were given per group, and now are per channel."""
    spread = "{0}_column = Unsqueeze({0}, one)  {0}_wide = Expand({0}_column, each)"
    text = f"""
        one = Constant<value_ints = [1]>()  flat = Constant<value_ints = [-1]>()
        groups = Constant<value_ints = [{node.get("num_groups")}]>()
        channels = Shape<start = 1, end = 2>(i0)  each = Div(channels, groups)
        {spread.format("i1")}  scale = Reshape(i1_wide, flat)
        {spread.format("i2")}  bias = Reshape(i2_wide, flat)
        o0 = GroupNormalization(i0, scale, bias)"""
    return _rewritten(_alone(node), 21, text)


def _replacement(node: Node, target: int) -> FunctionProto | None:
    """None if the node stays as it is."""
    if any(attribute.ref_attr_name for attribute in node.proto.attribute):
        return None
    (old,), graph = _alone(node).graph.node, _converted(node, target).graph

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
    node.outputs = list(node.results())
    node.graph.splice(graph, node)


def _loads(model: ModelProto) -> bool:
    try:
        Session(model.SerializeToString(), literal=True)
    except RunError:
        return False
    return True


def _check_kernels(nodes: list[Node], model: Model, target: int) -> None:
    """Refuse an opset at which the installed onnxruntime lacks something that it has now."""
    runnable = [node for node in nodes if _loads(_alone(node))]

    def obstacle(opset: int) -> str | None:
        if not _loads(_empty_model(opset)):
            return f"does not support opset {opset}"
        lacking = (
            n for n in runnable if n.graph.opset < opset and not _loads(_converted(n, opset))
        )
        return next((f"has no kernel for {node.op} at opset {opset}" for node in lacking), None)

    if target > model.graph.opset and (reason := obstacle(target)):
        lower = range(target - 1, model.graph.opset, -1)
        highest = next((opset for opset in lower if not obstacle(opset)), model.graph.opset)
        raise InputError(f"this onnxruntime {reason}; the highest opset that works is {highest}")


def _empty_model(opset: int) -> ModelProto:
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    graph, imports = helper.make_graph([], "empty", [x], [x]), [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=imports, ir_version=_ir_version(opset))

"""Convert one node to a newer opset with ONNX's converter, and mend what that gets wrong."""

from collections.abc import Iterable, Sequence

from onnx import (
    AttributeProto,
    ModelProto,
    TensorProto,
    TypeProto,
    helper,
    parser,
    version_converter,
)

from onnxopt.common.errors import InputError
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import find_schema, schema_of
from onnxopt.ops.standard import type_of


class ConversionError(InputError):
    """A node cannot be expressed at the requested opset."""


def input_type(node: Node, position: int, value: Value) -> TypeProto:
    """Return the type of an operand, with only as much detail as a conversion depends on."""
    kind = type_of(value, lambda _: None)
    if kind is None:  # any dtype that is allowed stands in
        schema = schema_of(node)
        formal = schema and schema.inputs[min(position, len(schema.inputs) - 1)]
        takes_float = not formal or "tensor(float)" in formal.types
        dtype = TensorProto.FLOAT if takes_float else TensorProto.INT64
        return helper.make_tensor_type_proto(dtype, None)
    if node.graph.opset >= 7:  # before that, how to broadcast depended on the sizes
        for dim in kind.tensor_type.shape.dim:
            dim.Clear()
    return kind


def ir_version_for(opset: int) -> int:
    return helper.find_min_ir_version_for([helper.make_opsetid("", opset)], ignore_unknown=True)


def single_node_model(node: Node) -> ModelProto:
    """Return a model of just this node, with inputs i0, i1, ... and outputs o0, o1, ..."""
    attributes = [a for a in node.proto.attribute if not a.ref_attr_name]
    return call_model(node, node.op, node.graph.opset, node.inputs, node.outputs, attributes)


def call_model(
    node: Node,
    op: str,
    opset: int,
    inputs: Sequence[Value | None],
    outputs: Sequence[Value | None],
    attributes: Iterable[AttributeProto],
) -> ModelProto:
    """Return the `single_node_model` of a node as it would be with these parts."""
    model = ModelProto(ir_version=max(4, ir_version_for(opset)))
    model.opset_import.add(domain="", version=opset)
    model.graph.name = op
    proto = model.graph.node.add(op_type=op, attribute=attributes)
    proto.input.extend(f"i{k}" if value else "" for k, value in enumerate(inputs))
    proto.output.extend(f"o{k}" if value else "" for k, value in enumerate(outputs))
    for position, value in enumerate(inputs):
        if value is not None:
            model.graph.input.add(name=f"i{position}", type=input_type(node, position, value))
    for name in filter(None, proto.output):
        model.graph.output.add(name=name)
    return model


def convert_node(node: Node, target: int) -> ModelProto:
    """Return the node's `single_node_model` at the target opset, or raise ConversionError."""

    def crosses(opset: int, *ops: str) -> bool:
        return node.op in ops and node.graph.opset < opset <= target

    reads_mask = any(mask.uses for mask in node.results()[1:])
    if reads_mask and (crosses(10, "Dropout") or crosses(12, "Dropout")):
        raise ConversionError(f"{node} cannot be converted: its mask would change")
    try:
        model = single_node_model(node)
        if crosses(11, "Resize", "Upsample"):
            model = _resize_at_11(node)
        elif crosses(21, "GroupNormalization"):
            model = _group_normalization_at_21(node)
        old, new = schema_of(node), find_schema(node.op, target)
        if old is None or new is None or old.since_version == new.since_version:
            model.opset_import[0].version = target
        else:
            model = version_converter.convert_version(model, target)
    except (RuntimeError, ValueError, version_converter.ConvertError) as error:
        reason = " ".join(str(error).rpartition(" failed: ")[2].split())  # less the C++ assertion
        raise ConversionError(f"{node} cannot be converted: {reason}") from None
    if crosses(11, "Clip", "Pad"):
        _cast_new_operands(node, model, target)
    if crosses(13, "Hardmax", "LogSoftmax", "Softmax") and target >= 14:
        for reshape in (inner for inner in model.graph.node if inner.op_type == "Reshape"):
            reshape.attribute.append(helper.make_attribute("allowzero", 1))  # for empty inputs
    if crosses(13, "MeanVarianceNormalization") and not node.attributes:
        # From there on, ONNX's checker cannot expand the op unless its default is spelled out.
        model.graph.node[0].attribute.append(helper.make_attribute("axes", [0, 2, 3]))
    model.ir_version = max(4, ir_version_for(target))
    return model


def _cast_new_operands(node: Node, model: ModelProto, target: int) -> None:
    """Cast a bound or a fill value to the data's dtype, since the converter writes float32."""
    dtype, nodes = node.operand(0).dtype, model.graph.node
    if dtype == TensorProto.FLOAT:
        return
    if not dtype and target < 15:
        raise ConversionError(f"{node} has an unknown dtype, so it needs an opset of 15 or more")
    index = next(index for index, inner in enumerate(nodes) if inner.op_type == node.op)
    main = nodes[index]
    for position in range(1 if node.op == "Clip" else 2, len(main.input)):
        if name := main.input[position]:
            cast = helper.make_node("Cast", [name], [f"{name}_cast"], to=dtype)
            like = helper.make_node("CastLike", [name, "i0"], cast.output)
            main.input[position] = cast.output[0]
            nodes.insert(index, cast if dtype else like)
    del model.graph.value_info[:]


def _replace_node(model: ModelProto, opset: int, text: str) -> ModelProto:
    """Replace the model's node by those in `text`. Nodes of the same op inherit its attributes."""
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
    """Convert a Resize so that it samples at the old coordinates, unlike the new defaults."""
    model = version_converter.convert_version(single_node_model(node), 10)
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
    _replace_node(model, 11, f"roi = Constant<value = float[0] {{}}>()  {text}")
    for constant in constants:
        model.graph.node.insert(0, constant)
    return model


def _group_normalization_at_21(node: Node) -> ModelProto:
    """Convert a GroupNormalization, whose scale and bias were per group and now are per channel."""
    spread = "{0}_column = Unsqueeze({0}, one)  {0}_wide = Expand({0}_column, each)"
    text = f"""
        one = Constant<value_ints = [1]>()  flat = Constant<value_ints = [-1]>()
        groups = Constant<value_ints = [{node.get("num_groups")}]>()
        channels = Shape<start = 1, end = 2>(i0)  each = Div(channels, groups)
        {spread.format("i1")}  scale = Reshape(i1_wide, flat)
        {spread.format("i2")}  bias = Reshape(i2_wide, flat)
        o0 = GroupNormalization(i0, scale, bias)"""
    return _replace_node(single_node_model(node), 21, text)

"""Run ONNX's own inference on one node, for the ops that have no rule here."""

from collections.abc import Callable, Iterator, Sequence

from onnx import (
    NodeProto,
    TensorShapeProto,
    TypeProto,
    ValueInfoProto,
    checker,
    helper,
    shape_inference,
)

from onnxopt.ir import Node, Value
from onnxopt.ir.dims import Dim
from onnxopt.ir.schemas import schema_of
from onnxopt.ir.tensor import LARGE
from onnxopt.ops.facts import Fact

# Exporters give these names to unrelated dims.
ANONYMOUS = frozenset({"", "?", "*", "-1", "None"})

# TypeError is for a number that does not fit the bindings, such as a damaged opset version.
_REFUSALS = (
    shape_inference.InferenceError,
    checker.ValidationError,
    RuntimeError,
    TypeError,
    ValueError,
)


def infer_with_onnx(node: Node, types: Sequence[TypeProto | None]) -> list[TypeProto | None]:
    """Return each result's type, given each operand's, or None where ONNX cannot tell."""
    unknown: list[TypeProto | None] = [None] * len(node.outputs)
    schema = schema_of(node)
    if schema is None:
        return unknown
    proto = NodeProto(
        op_type=node.proto.op_type,
        domain=schema.domain,
        attribute=node.attributes.values(),
        input=[f"i{k}" if value else "" for k, value in enumerate(node.inputs)],
        output=[f"o{k}" if value else "" for k, value in enumerate(node.outputs)],
    )
    for attribute, name in zip(proto.attribute, node.attributes, strict=True):
        attribute.name = name  # one that is bound to a call's attribute has the name from there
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
    except _REFUSALS:
        return unknown
    return [found.get(name) for name in proto.output]


def facts_from_onnx(node: Node) -> list[Fact]:
    """Ask ONNX for a node's facts. Symbolic dims go there and back under temporary names."""
    names: dict[Dim, str] = {}

    def name(dim: Dim) -> str:
        return names.setdefault(dim, f"d{len(names)}")

    types = infer_with_onnx(
        node, [type_of(value, name) if value else None for value in node.inputs]
    )
    named = {text: dim for dim, text in names.items()}
    return [Fact() if kind is None else fact_from_type(kind, named.get) for kind in types]


def type_of(value: Value, name: Callable[[Dim], str | None]) -> TypeProto | None:
    if not value.dtype:
        return value.container
    shape = [dim if isinstance(dim, int) else name(dim) for dim in value.shape or ()]
    return helper.make_tensor_type_proto(value.dtype, None if value.shape is None else shape)


def fact_from_type(kind: TypeProto, dim_named: Callable[[str], Dim | None]) -> Fact:
    if not kind.HasField("tensor_type"):
        return Fact(container=without_dims(kind, keep_fixed=True) if kind.ListFields() else None)
    tensor = kind.tensor_type
    if not tensor.HasField("shape"):
        return Fact(tensor.elem_type)
    shape = [
        dim.dim_value
        if dim.HasField("dim_value") and dim.dim_value >= 0
        # Protobuf hands out bytes for a name that is not UTF-8, and would not take them back.
        else dim_named(dim.dim_param if isinstance(dim.dim_param, str) else "")
        for dim in tensor.shape.dim
    ]
    return Fact(tensor.elem_type, shape)


def fixed_sizes(info: ValueInfoProto | None) -> Sequence[Dim | None] | None:
    """Return the declared shape, with None for each dim that is not a number."""
    return None if info is None else fact_from_type(info.type, lambda _: None).shape


def without_dims(container: TypeProto, keep_fixed: bool = False) -> TypeProto:
    """Return a sequence or optional type without its elements' shape, or its dim names."""
    copy = TypeProto()
    copy.CopyFrom(container)
    if keep_fixed:
        for dim in declared_dims(copy):
            if dim.dim_param or dim.dim_value < 0:
                dim.ClearField("value")
    elif (element := _element(copy)).HasField("tensor_type"):
        element.tensor_type.ClearField("shape")
    return copy


def declared_dims(kind: TypeProto) -> Iterator[TensorShapeProto.Dimension]:
    yield from _element(kind).tensor_type.shape.dim


def _element(kind: TypeProto) -> TypeProto:
    while (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, str(which)).elem_type
    return kind

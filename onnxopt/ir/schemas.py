"""Look up ONNX's schema of a node, and hold the node to it."""

from collections.abc import Sequence
from functools import cache

from onnx import AttributeProto, defs

from onnxopt.common.errors import InputError
from onnxopt.ir.node import Node

# The newest standard opset that the shape rules and the rewrite rules were checked against.
NEWEST_OPSET = min(29, defs.onnx_opset_version())
BROADCASTING_OPSET = 7  # before it, broadcasting and many ops worked differently
# onnxruntime defines this op in the standard domain.
SIMPLIFIED_NORM = "SimplifiedLayerNormalization"

MICROSOFT = "com.microsoft"
_OPTIONAL = defs.OpSchema.FormalParameterOption.Optional


def domain_of(node: Node) -> str:
    return node.op.rpartition("::")[0]


@cache
def find_schema(op: str, opset: int) -> defs.OpSchema | None:
    domain, mark, op_type = op.rpartition("::")
    if mark and not domain:  # a local function in the standard domain
        return None
    try:
        return defs.get_schema(op_type, opset, domain)
    except (defs.SchemaError, TypeError):
        return None


def is_onnxruntimes_own(op: str, opset: int) -> bool:
    """Return whether an op is in one of onnxruntime's domains, or in ONNX's without a schema.

    onnxruntime puts SimplifiedLayerNormalization there, and LayerNormalization before opset 17.
    """
    if "::" in op:
        return op.startswith((f"{MICROSOFT}::", f"{MICROSOFT}.", "com.ms.internal."))
    return find_schema(op, opset) is None


@cache
def standard_ops() -> frozenset[str]:
    """Return the ops of every opset, in every domain that ONNX defines."""
    return frozenset(found.name for found in defs.get_all_schemas_with_history())


def version_of(node: Node) -> int:
    """Return the opset version of the node's domain, or 0 if its graph imports none."""
    return node.graph.opsets.get(domain_of(node) if "::" in node.op else "", 0)


def schema_of(node: Node) -> defs.OpSchema | None:
    return find_schema(node.op, version_of(node))


@cache
def attribute_types(op: str, opset: int) -> dict[str, int]:
    schema = find_schema(op, opset)
    attributes = schema.attributes if schema else {}
    return {name: int(a.type) for name, a in attributes.items()}  # type: ignore[call-overload]


@cache
def _signature(op: str, opset: int) -> tuple[range, set[int], list[str]]:
    """Return the valid numbers of operands, the optional operands and the required attributes."""
    schema = find_schema(op, opset)
    assert schema is not None
    return (
        range(schema.min_input, schema.max_input + 1),
        {position for position, formal in enumerate(schema.inputs) if formal.option == _OPTIONAL},
        [name for name, attribute in schema.attributes.items() if attribute.required],
    )


def check_signature(node: Node, attributes: Sequence[AttributeProto]) -> None:
    """Raise InputError unless a standard node has the operands and attributes that its op needs."""
    counts, optional, required = _signature(node.op, opset := node.graph.opset)
    if len(node.inputs) not in counts:
        raise InputError(f"{node} cannot take {len(node.inputs)} inputs at this opset")
    if None in node.inputs and any(
        value is None and position not in optional for position, value in enumerate(node.inputs)
    ):
        raise InputError(f"{node} lacks a required input")
    for name in required:
        if name not in node.attributes:
            raise InputError(f"{node} lacks its required attribute {name!r}")
    for attribute in attributes:
        if attribute_types(node.op, opset).get(attribute.name, attribute.type) != attribute.type:
            raise InputError(f"attribute {attribute.name!r} of {node} has the wrong type")

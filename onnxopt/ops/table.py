"""Gather the records of all topics, and look up the one for a node."""

from dataclasses import replace
from functools import cache, reduce

from onnxopt.ir import Node
from onnxopt.ir.schemas import find_schema, version_of
from onnxopt.jagged.schemas import DOMAIN, VERSION
from onnxopt.ops import (
    axes,
    costs,
    elementwise,
    indexing,
    jagged,
    layers,
    layout,
    ml,
    random,
)
from onnxopt.ops.definitions import standard_definition
from onnxopt.ops.info import OpInfo
from onnxopt.ops.microsoft import (
    attention,
    attention_forms,
    normalization_forms,
    normalizations,
    product_forms,
    products,
    quantized,
    quantized_forms,
    signatures,
)
from onnxopt.ops.simpler import activations, contractions, moves, powers, statistics

_TOPICS = (axes, costs, elementwise, indexing, jagged, layers, layout, ml, random)
_MICROSOFT = (attention, normalizations, products, quantized, signatures)
_FORMS = (attention_forms, normalization_forms, product_forms, quantized_forms)
SIMPLER = (activations, contractions, moves, powers, statistics)
_RECORDS = [
    x
    for topic in (*_TOPICS, *_MICROSOFT, *_FORMS, *SIMPLER)
    for x in vars(topic).values()
    if isinstance(x, OpInfo)
]

_STANDARD = OpInfo(pure=True, removable=True, expand=standard_definition, cost=costs.no_product)
# Ops of these domains may draw random numbers, but none acts on the outside world.
_EFFECT_FREE, _EFFECT_FREE_DOMAINS = OpInfo(removable=True), ("", "ai.onnx.ml", "com.microsoft")


def op_info(node: Node) -> OpInfo:
    """Return all that is known of the node's op."""
    info = find_info(node.op, version_of(node))
    return info if info.applies is None or info.applies(node) else _EFFECT_FREE


@cache
def find_info(op: str, version: int) -> OpInfo:
    """Return all that is known of an op at that version of its domain.

    An unknown op is neither pure nor removable, since it may be there to log or to assert.
    """
    domain = op.rpartition("::")[0]
    if domain == DOMAIN and version != VERSION:  # it may mean something else by our names
        return OpInfo()
    default = OpInfo()
    if domain in _EFFECT_FREE_DOMAINS:
        default = _STANDARD if find_schema(op, version) else _EFFECT_FREE
    return reduce(_overlay, (record for record in _RECORDS if op in record.ops), default)


def described_ops() -> set[str]:
    """Return each op that has a record, without its domain."""
    return {op.rpartition("::")[2] for record in _RECORDS for op in record.ops}


def _overlay(below: OpInfo, above: OpInfo) -> OpInfo:
    return replace(below, **{name: x for name, x in vars(above).items() if x is not None})

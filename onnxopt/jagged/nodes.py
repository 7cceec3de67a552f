"""Build the nodes of the jagged ops as protos."""

from collections.abc import Sequence
from typing import Any

from onnx import NodeProto, helper

from onnxopt.common.errors import InputError
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import (
    BATCHED_BAG,
    DOMAIN,
    EMBEDDING_BAG,
    INDEX_SELECT,
    MODES,
    PERMUTE,
    Op,
)


def permute_node(
    permute: str,
    lengths: str,
    values: str,
    outputs: Sequence[str],
    *,
    weights: str | None = None,
    batch_sizes: str | None = None,
    total: str | None = None,
    total_samples: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """Make a JaggedPermute node. `outputs` name the new lengths, values and any weights."""
    inputs = [permute, lengths, values, weights, batch_sizes, total, total_samples]
    return _node(PERMUTE, inputs, outputs, name)


def index_select_node(
    indices: str,
    lengths: str,
    values: str,
    outputs: Sequence[str],
    *,
    weights: str | None = None,
    total: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """Make a KeyedJaggedIndexSelect node, with `outputs` as in `permute_node`."""
    return _node(INDEX_SELECT, [indices, lengths, values, weights, total], outputs, name)


def embedding_bag_node(
    table: str,
    indices: str,
    offsets: str,
    output: str,
    *,
    weights: str | None = None,
    mode: str = "sum",
    strict: bool = True,
    name: str | None = None,
) -> NodeProto:
    """Make an EmbeddingBag node. `offsets` has one entry more than there are bags."""
    inputs = [table, indices, offsets, weights]
    return _node(EMBEDDING_BAG, inputs, [output], name, mode=mode, strict=None if strict else 0)


def batched_bag_node(
    indices: str,
    offsets: str,
    tables: Sequence[str],
    output: str,
    *,
    key_count: int,
    bits: Sequence[int],
    keys: Sequence[int] | None = None,
    feature_tables: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
    weights: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """Make a BatchedEmbeddingBag node. By default, feature `i` sums key `i` in table `i`."""
    feature_tables = range(len(tables)) if feature_tables is None else feature_tables
    modes = ["sum"] * len(feature_tables) if modes is None else modes
    if not (len(feature_tables) and {*modes} <= {*MODES}):
        raise InputError("a BatchedEmbeddingBag needs features, whose modes are sum, mean or max")
    return _node(
        BATCHED_BAG,
        [indices, offsets, weights, *tables],
        [output],
        name,
        key_count=key_count,
        keys=range(len(feature_tables)) if keys is None else keys,
        tables=feature_tables,
        modes=[MODES.index(mode) for mode in modes],
        bits=bits,
    )


def _node(
    op: Op, inputs: list[str | None], outputs: Sequence[str], name: str | None, **attributes: Any
) -> NodeProto:
    names = [operand or "" for operand in inputs]
    results = [outputs] if isinstance(outputs, str) else outputs
    node = helper.make_node(op.name, names, results, name, domain=DOMAIN, **attributes)
    bodies.link(node)
    return node

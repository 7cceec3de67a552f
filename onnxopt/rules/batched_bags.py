"""Pool all features of a keyed jagged tensor in one BatchedEmbeddingBag."""

from collections.abc import Callable, Hashable, Sequence
from functools import cache
from itertools import groupby
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import argument
from onnxopt.ir.tensor import bits
from onnxopt.jagged.linking import can_add_our_ops
from onnxopt.jagged.schemas import (
    BATCHED_BAG_OP,
    EMBEDDING_BAG_OP,
    FIRST_TABLE,
    PERMUTE_OP,
    is_jagged,
    layout_of,
    mode_of,
    operand,
)
from onnxopt.ops import groups
from onnxopt.ops.jagged import choices, constant_indices
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    FLOAT,
    FLOAT16,
    axis_of,
    integer,
    rank,
    single_use_producer,
    source,
    uniform,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.elements import INDICES, elements_of
from onnxopt.rules.jagged import matrix_key, summed_by_row
from onnxopt.rules.slices import constant_cuts


class _Feature(NamedTuple):
    """A feature is a bag over one key of a keyed jagged tensor."""

    bag: Node
    split: Node  # of the values, by key
    lengths: Value  # with a row for each key
    key: int

    @property
    def group(self) -> Hashable:
        return self.split, matrix_key(self.lengths), self.bag.input(3) is None


@rule("Concat", exact=False, stage=Stage.RECOMPOSE)
def batch_embedding_bags(node: Node, graph: Builder) -> Value | None:
    """Concat(EmbeddingBag(t, Split(x)[k]), ...) = BatchedEmbeddingBag(x, t, ...)"""
    if node.get("axis") not in (1, -1) or node.output.dtype not in (FLOAT, FLOAT16):
        return None
    sums_rows = cache(_sums_rows)
    features = {x: found for x in node.operands() if (found := _feature(x, sums_rows))}
    if len(features) < 2 or not can_add_our_ops(node.graph):
        return None
    parts = list[Value]()
    for group, same in groupby(node.operands(), lambda x: x in features and features[x].group):
        run = list(same)
        siblings = [features[part] for part in run] if group else []
        is_batch = len(siblings) > 1 and _are_all_keys(siblings)
        parts += [_batched(graph, siblings)] if is_batch else run
    if len(parts) == len(node.inputs):
        return None
    return graph.node("Concat", *parts, like=node).output if parts[1:] else parts[0]


def _feature(pooled: Value, sums_rows: Callable[[Node, Value], bool]) -> _Feature | None:
    bag = single_use_producer(pooled, EMBEDDING_BAG_OP)
    if bag is None or not is_jagged(bag) or not bag.get("strict", 1):
        return None
    indices, offsets = bag.operand(1), bag.operand(2)
    if (split := source(indices, "Split")) is None or rank(split.operand(0)) != 1:
        return None
    # The sums are taken for all keys at once, or for each key.
    if (row := _row(offsets)) and (lengths := _summed_up(row[0])):
        row = lengths, row[1]
    else:
        row = _row(lengths) if (lengths := _summed_up(offsets)) else None
    if row is None:
        return None
    lengths, key = row
    gather = source(_uncast(lengths), "Gather")
    order = gather.operand(1).const if gather and axis_of(gather, lengths) == 0 else None
    if gather and order is not None and len(order.shape) == 1 and not sums_rows(split, lengths):
        lengths, key = gather.operand(0), int(order.numpy()[key])
    if key < 0 or split.outputs[key : key + 1] != [indices]:
        return None
    return _Feature(bag, split, _uncast(lengths), key)


def _sums_rows(split: Node, lengths: Value) -> bool:
    """Return whether the size of each part is the sum of its row of the lengths."""
    sizes, wanted = split.input(1), matrix_key(_uncast(lengths))
    if sizes is None or (lengths.shape or ())[:1] != (len(split.outputs),):
        return False
    found = elements_of(sizes, casts=True) or []
    return len(found) == len(split.outputs) and all(
        (summed_by_row(sums), position) == (wanted, key)
        for key, (sums, position) in enumerate(found)
    )


def _are_all_keys(siblings: Sequence[_Feature]) -> bool:
    """Return whether the lengths describe all the values, and each key has one set of weights."""
    split, lengths = siblings[0].split, siblings[0].lengths
    weighted = {(feature.key, feature.bag.input(3)) for feature in siblings}
    is_weighted_once = len(weighted) == len({feature.key for feature in siblings})
    return is_weighted_once and all(split.outputs) and _sums_rows(split, lengths)


def _batched(graph: Builder, siblings: Sequence[_Feature]) -> Value:
    first, bags = siblings[0], [feature.bag for feature in siblings]
    tables = {table: i for i, table in enumerate(dict.fromkeys(bag.operand(0) for bag in bags))}
    dtype, weights = first.bag.output.dtype, None
    if first.bag.input(3) is not None:
        own = {feature.key: feature.bag.operand(3) for feature in siblings}
        # Any numbers do for a key that is not read.
        parts = (own.get(key, part) for key, part in enumerate(first.split.results()))
        floats = (x if x.dtype == FLOAT else graph.Cast(x, to=FLOAT) for x in parts)
        weights = graph.Concat(*floats, axis=0)
    pooled = graph.node(
        BATCHED_BAG_OP,
        *(first.split.operand(0), _offsets(graph, first.lengths), weights, *tables),
        key_count=len(first.split.outputs),
        keys=[feature.key for feature in siblings],
        tables=[tables[bag.operand(0)] for bag in bags],
        modes=list(map(mode_of, bags)),
        bits=[bits(dtype)] * len(tables),
    ).output
    return pooled if dtype == FLOAT else graph.Cast(pooled, to=dtype)


def _offsets(graph: Builder, lengths: Value) -> Value:
    flat = graph.Cast(graph.Reshape(lengths, shape=[-1]), to=TensorProto.INT64)
    return graph.CumSum(graph.Concat(graph.integers([0]), flat, axis=0), graph.integers(0))


@rule(BATCHED_BAG_OP, exact=True)
def absorb_permute(node: Node, graph: Builder) -> Value | None:
    """BatchedEmbeddingBag<keys>(JaggedPermute(p, x)) = BatchedEmbeddingBag<p[keys]>(x)"""
    permute = source(node.operand(0), PERMUTE_OP) if is_jagged(node) else None
    lengths = _summed_up(node.operand(1))
    if permute is None or lengths is None or operand(permute, "batch_sizes") is not None:
        return None
    while reshape := source(lengths, *groups.RESHAPING):
        lengths = _uncast(reshape.operand(0))
    moved = [lengths, node.operand(0), *filter(None, [node.input(2)])]
    order, count, layout = constant_indices(permute), choices(permute), layout_of(node)
    if moved != permute.outputs[: len(moved)] or order is None or not isinstance(count, int):
        return None
    if len(order) != layout.key_count or ((order < 0) | (order >= count)).any():
        return None
    return graph.node(
        node.op,
        permute.operand(2),
        _offsets(graph, permute.operand(1)),
        node.input(2) and permute.operand(3),
        *node.inputs[FIRST_TABLE:],
        like=node,
        key_count=count,
        keys=order[list(layout.keys)].tolist(),
    ).output


def _uncast(value: Value) -> Value:
    while (cast := source(value, "Cast")) and {value.dtype, cast.operand(0).dtype} <= {*INDICES}:
        value = cast.operand(0)
    return value


def _row(vector: Value) -> tuple[Value, int] | None:
    """Return the matrix that a vector is a row of, and the row's index."""
    if rank(vector := _uncast(vector)) != 1:
        return None
    squeeze = source(vector, *groups.RESHAPING)
    part = squeeze.operand(0) if squeeze else vector
    node = source(part, "Gather", "Slice", "Split")
    if node is None or rank(matrix := node.operand(0)) != 2 or matrix.shape is None:
        return None
    index: int | None = None
    if node.op == "Slice":
        cuts = constant_cuts(node) or {}
        index = cuts[0][0] if cuts.keys() == {0} and (part.shape or ())[:1] == (1,) else None
    elif axis_of(node, matrix) == 0 and node.op == "Gather":
        index = integer(node.operand(1))
    elif axis_of(node, matrix) == 0 and argument(node, "split") in ((), [1] * len(node.outputs)):
        index = node.outputs.index(part) if matrix.shape[0] == len(node.outputs) else None
    is_inside = index is not None and index >= 0 and dims.at_most(index + 1, matrix.shape[0])
    return (matrix, index) if index is not None and is_inside else None


def _summed_up(offsets: Value) -> Value | None:
    """Return the lengths whose running sums along the last axis, after a 0, are the offsets."""
    sums = _after_zero(offsets)
    node = source(sums or _uncast(offsets), "CumSum")
    if node is None or node.get("exclusive") or node.get("reverse") or not rank(offsets):
        return None
    if integer(node.operand(1)) not in (-1, len(offsets.shape or ()) - 1):
        return None
    return _uncast(node.operand(0)) if sums else _after_zero(node.operand(0))


def _after_zero(value: Value) -> Value | None:
    """Return the tensor in front of whose last axis a single 0 was put."""
    node, last = source(_uncast(value), "Concat", "Pad"), (rank(value) or 0) - 1
    if node is None or last < 0:
        return None
    if node.op == "Concat":
        zero = node.operand(0)
        is_zero = uniform(zero) == 0 and (zero.shape or ())[-1:] == (1,)
        is_joined = len(node.inputs) == 2 and axis_of(node, value) == last
        return _uncast(node.operand(1)) if is_zero and is_joined else None
    is_plain = node.get("mode", "constant") == "constant" and not node.input(3)
    is_zero = (fill := node.input(2)) is None or uniform(fill) == 0
    is_single = argument(node, "pads") == [*[0] * last, 1, *[0] * (last + 1)]
    return _uncast(node.operand(0)) if is_plain and is_zero and is_single else None

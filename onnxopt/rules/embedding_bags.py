"""Replace a Loop that pools a bag of table rows on each trip, as PyTorch exports EmbeddingBag."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.jagged import bodies
from onnxopt.jagged.linking import can_add_our_ops
from onnxopt.jagged.pooling import CAST_LIKE_OPSET, FEWEST_BAGS
from onnxopt.jagged.schemas import EMBEDDING_BAG, EMBEDDING_BAG_OP, LENIENT
from onnxopt.jagged.writing import END
from onnxopt.ops.facts import single_item
from onnxopt.ops.standard import fixed_sizes
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import FLOAT, FLOAT16, integer, rank, scalar, sole_user, source
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.loop_terms import (
    Call,
    Count,
    Entry,
    Fixed,
    Last,
    LoopBody,
    NoBagError,
    Number,
    Pool,
    Series,
    Step,
    need,
)

_INT64 = TensorProto.INT64
_MOST_NODES = 200  # in the body, which also bounds the depth of the recursion over it
_MOST_PADDING = 512  # zeros that are stored to fill up the offsets of a Loop without trips


@dataclass
class _Match:
    result: Value  # [bags, columns]
    pool: Pool
    count: Series
    trips: dims.Dim | None


@rule("Loop", exact=False, stage=Stage.RECOMPOSE)
def fuse_bag_loop(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """Loop(ReduceSum(table[indices[start:end]])) = EmbeddingBag, also mean and max; --custom-ops"""
    found = _match(node) if can_add_our_ops(node.graph) else None
    dtypes = (FLOAT, FLOAT16) if graph.opset >= CAST_LIKE_OPSET else (FLOAT,)
    if found is None or found.pool.rows.table.dtype not in dtypes:
        return None
    if not graph.can_emit(EMBEDDING_BAG_OP):
        return None
    pool = partial(graph.node, EMBEDDING_BAG_OP, mode=found.pool.mode, strict=0)
    return _Lowering(found, graph).replacement(lambda *operands: pool(*operands).output)


@rule("Loop", exact=False, stage=Stage.RECOMPOSE)
def vectorize_bag_loop(node: Node, graph: Builder) -> dict[Value, Value] | None:
    """The same Loop = standard ops that pool bags in blocks, unless there are known to be few"""
    found = _match(node) if graph.opset >= bodies.FIRST_OPSET else None
    if found is None or (found.trips is not None and dims.bounds(found.trips)[1] < FEWEST_BAGS):
        return None
    rows = found.pool.rows
    variant = [*["weights"] * (rows.weights is not None), found.pool.mode, LENIENT]
    function = bodies.function(EMBEDDING_BAG, variant, graph.opset, rows.table.dtype)
    return _Lowering(found, graph).replacement(partial(graph.expand, function))


def _match(loop: Node) -> _Match | None:
    try:
        return _read_loop(loop)
    except (NoBagError, IndexError):  # the latter for a Loop that is not valid
        return None


def _read_loop(loop: Node) -> _Match:
    graph = loop.subgraphs[0]
    need(len(graph.all_nodes()) <= _MOST_NODES)
    need(len(graph.inputs) == len(loop.inputs) and None not in loop.inputs[2:])
    carried = range(len(loop.inputs) - 2)
    counters = [i for i in carried if integer(loop.inputs[2 + i]) == 0]
    ranks = {graph.inputs[2 + i]: len(loop.operand(2 + i).shape or ()) for i in counters}
    # onnxruntime passes i as a vector where it is declared so.
    body = LoopBody(graph, {graph.inputs[0]: len(fixed_sizes(graph.inputs[0].info) or ()), **ranks})
    need(all(body.term(graph.outputs[1 + i]) == Step(1) for i in counters))
    count = _trip_count(loop, body)

    used = [i for i, value in enumerate(loop.outputs) if value is not None and value.uses]
    need(len(used) == 1)
    result, row = loop.outputs[used[0]], graph.outputs[1 + used[0]]
    assert result is not None
    row_rank = 1
    if used[0] in carried:
        insert, join = source(row, "SequenceInsert"), sole_user(result, "ConcatFromSequence")
        if insert is None or join is None or not source(loop.operand(2 + used[0]), "SequenceEmpty"):
            raise NoBagError
        need(insert.inputs[0] is graph.inputs[2 + used[0]] and insert.input(2) is None)
        result, row = join.output, insert.operand(1)
        need(join.get("axis") in (0, -2))
        row_rank = 2 - join.get("new_axis", 0)
    pool = body.term(row)
    if not isinstance(pool, Pool) or body.ranks[row] != row_rank:
        raise NoBagError
    if row.dtype != (narrow := pool.rows.table.dtype):  # the op rounds to it, so the model must too
        need((cast := sole_user(result, "Cast")) and cast.get("to") == narrow)
    # A NaN is the op's maximum, where onnxruntime's ReduceMax keeps it only in a bag's first row.
    need(pool.mode != "max" or _lacks_nan(pool.rows.table))
    return _Match(result, pool, count, body.trips)


def _lacks_nan(table: Value) -> bool:
    if table.const is None:
        return False
    dtype = numpy_dtype(table.dtype)
    return not any(np.isnan(np.frombuffer(c, dtype)).any() for c in table.const.payload.chunks())


def _trip_count(loop: Node, body: LoopBody) -> Series:
    """Return the n of a Loop that is `for i in range(n)`, or `while i < n`."""
    graph, limit, entry = loop.subgraphs[0], loop.inputs[0], loop.inputs[1]
    going_on = graph.outputs[0]
    if limit is not None:
        passed = source(going_on, "Identity")
        going_on = passed.operand(0) if passed else going_on
        need(entry is None or scalar(entry) is True)
        need(going_on is graph.inputs[1] or scalar(going_on) is True)
    else:
        test = source(going_on, "Less")
        if test is None or entry is None or body.term(test.operand(0)) != Step(1):
            raise NoBagError
        limit = test.operand(1)
        if (first := source(entry, "Less")) is not None:
            need(integer(first.operand(0)) == 0 and first.operand(1) is limit)
        else:
            need(scalar(entry) is True and dims.is_positive(single_item(limit) or 0))
    count = body.series(limit)
    need(isinstance(count, Fixed | Number) and limit.dtype == _INT64)
    body.trips = single_item(limit)
    return count


class _Lowering:
    """A lowering computes terms for all trips at once: a series becomes a vector or a number."""

    def __init__(self, found: _Match, graph: Builder) -> None:
        self._found, self._graph, self._rows = found, graph, found.pool.rows
        self._built: dict[Series, Value] = {}

    def replacement(self, pool: Callable[..., Value]) -> dict[Value, Value] | None:
        graph, term, result = self._graph, self._found.pool, self._found.result
        try:
            offsets = self._offsets
        except NoBagError:
            return None
        indices, weights = self._entries
        pooled = pool(self._reached(self._rows.table), indices, offsets, weights)
        dtype = result.dtype or FLOAT
        if dtype != self._rows.table.dtype:
            pooled = graph.Cast(pooled, to=dtype)
        if term.factor is not None:
            pooled = graph.Mul(pooled, self._column(term.factor))
        for condition, number in term.fills:
            pooled = graph.Where(self._column(condition), graph.constant(number, dtype), pooled)
        return {result: pooled}

    def _reached(self, value: Value) -> Value:
        """Return a value as seen from outside the Loop, which takes a copy of a body's constant."""
        is_local = value.const is not None and value.graph not in self._graph.graph.lineage()
        return self._graph.store(value.const) if is_local and value.const else value

    @cached_property
    def _entries(self) -> tuple[Value, Value | None]:
        graph, indices = self._graph, self._reached(self._rows.indices)
        if self._rows.weights is None:
            return indices, None
        weights = self._reached(self._rows.weights)
        if rank(weights) != 1:
            weights = graph.Reshape(weights, shape=[-1])
        if self._rows.broadcasts:
            indices = graph.Expand(indices, shape=graph.Shape(weights))
            weights = graph.Expand(weights, shape=graph.Shape(indices))
        elif weights.shape != indices.shape:
            # The op takes one weight for each index, so the longer vector is cut. It stays longer,
            # and is refused, if an offset would mean another place in each of the two.
            offsets = graph.Cast(self._offsets, to=_INT64)
            shorter = self._smaller(graph.Shape(indices), graph.Shape(weights))
            outside = graph.Or(graph.Less(offsets, graph.integers(0)), graph.Less(shorter, offsets))
            end = graph.Add(shorter, graph.Size(graph.NonZero(outside)))
            indices, weights = (graph.Slice(x, starts=[0], ends=end) for x in (indices, weights))
        return indices, weights

    @cached_property
    def _count(self) -> Value:
        """Build the number of trips, as a vector of one."""
        count = self._graph.Reshape(self._series(self._found.count), shape=[1])
        is_known = (trips := self._found.trips) is not None and dims.is_nonnegative(trips)
        return count if is_known else self._not_negative(count)

    @cached_property
    def _offsets(self) -> Value:
        """Build the offsets. Raises NoBagError unless each bag ends where the next one starts."""
        graph, start, end, final = self._graph, self._rows.start, self._rows.end, None
        if isinstance(end, Call) and end.op == "Where" and end.arguments[0] == Last():
            _, final, end = end.arguments
            need(isinstance(final, Fixed | Number))
        if not isinstance(start, Entry) or not isinstance(end, Entry):
            raise NoBagError
        if end != Entry(start.vector, start.shift + 1):
            start = self._joined(start, end)
        if final is not None:
            last = graph.Cast(graph.Reshape(self._series(final), shape=[1]), to=start.vector.dtype)
            return graph.Concat(self._series(start), last, axis=0)
        vector, trips = self._reached(start.vector), self._found.trips
        size = (start.vector.shape or ())[0]
        # A Loop that fills a sequence has failed if there was no trip.
        has_trips = self._found.result.producer is not graph.root
        fits = not start.shift and trips is not None and size == trips + 1
        if fits and (has_trips or dims.is_positive(size)):
            return vector
        if not has_trips and not dims.at_most(start.shift + 1, size):
            need(start.shift < _MOST_PADDING)
            zeros = graph.constant([0] * (start.shift + 1), vector.dtype)
            vector = graph.Concat(vector, zeros, axis=0)
        return self._window(vector, start.shift, 1)

    def _joined(self, start: Entry, end: Entry) -> Entry:
        """Join constant starts and ends into the one vector that folding has made them from."""
        trips = self._found.trips
        if start.vector.const is None or end.vector.const is None or not isinstance(trips, int):
            raise NoBagError
        starts = start.vector.const.numpy()[start.shift :][:trips]
        ends = end.vector.const.numpy()[end.shift :][:trips]
        need(len(starts) == len(ends) == trips > 0 and np.array_equal(starts[1:], ends[:-1]))
        return Entry(self._graph.integers([starts[0], *ends]), 0)

    def _window(self, vector: Value, shift: int, more: int = 0) -> Value:
        end = self._graph.Add(self._count, self._graph.integers([shift + more]))
        return self._graph.Slice(vector, starts=[shift], ends=end)

    def _column(self, series: Series) -> Value:
        return self._graph.Reshape(self._series(series), shape=[-1, 1])

    def _series(self, series: Series) -> Value:
        if series not in self._built:
            self._built[series] = self._lowered(series)
        return self._built[series]

    def _lowered(self, series: Series) -> Value:
        graph = self._graph
        match series:
            case Number(number, dtype):
                return graph.constant(number, dtype)
            case Fixed(value, size):
                return graph.Shape(self._reached(value)) if size else self._reached(value)
            case Entry(vector, shift):
                return self._window(self._reached(vector), shift)
            case Step(shift):
                steps = graph.Range(
                    graph.integers(0), graph.Squeeze(self._count, axes=[0]), graph.integers(1)
                )
                return graph.Add(steps, graph.integers(shift))
            case Last():
                return graph.Equal(self._series(Step(1)), self._count)
            case Call(op, arguments, to):
                return graph.node(op, *map(self._series, arguments), to=to).output
        assert isinstance(series, Count)
        return self._sizes()

    def _sizes(self) -> Value:
        """Build the sizes of the bags, whose bounds are read as Slice reads them."""
        graph = self._graph
        offsets, size = graph.Cast(self._offsets, to=_INT64), graph.Shape(self._entries[0])
        negative = graph.Less(offsets, graph.integers(0))
        offsets = self._not_negative(graph.Where(negative, graph.Add(offsets, size), offsets))
        offsets = self._smaller(offsets, size)
        ends = graph.Slice(offsets, starts=[1], ends=[END])
        return self._not_negative(graph.Sub(ends, graph.Slice(offsets, starts=[0], ends=[-1])))

    def _smaller(self, a: Value, b: Value) -> Value:
        return self._graph.Where(self._graph.Less(a, b), a, b)

    def _not_negative(self, value: Value) -> Value:
        zero = self._graph.integers(0)
        return self._graph.Where(self._graph.Less(value, zero), zero, value)

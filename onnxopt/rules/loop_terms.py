"""Describe what a Loop's body computes on trip i as a term, as far as pooling bags needs.

Terms are equal if they compute the same, whatever the names and the order of the nodes.
"""

import math
from dataclasses import dataclass, replace
from typing import Any

from onnx import TensorProto

from onnxopt.ir import Graph, Node, Value, dims
from onnxopt.ir.arguments import argument, operand_for
from onnxopt.ops import groups
from onnxopt.ops.facts import is_static, single_item
from onnxopt.rewrite.matching import (
    FLOAT,
    FLOAT16,
    FLOATS,
    either_order,
    rank,
    scalar,
    source,
    uniform,
)
from onnxopt.rules.elements import INDICES
from onnxopt.rules.slices import constant_cuts

# None of these can fail, so they may be computed for the trips that took another branch too.
_ARITHMETIC = groups.PREDICATES | {"Add", "And", "Cast", "Max", "Min", "Mul", "Not", "Or", "Sub"}
_RESHAPING = ("Reshape", "Squeeze", "Unsqueeze")
_MODES = {"ReduceSum": "sum", "ReduceMean": "mean", "ReduceMax": "max"}


class NoBagError(Exception):
    """The Loop does something else."""


def need(condition: object) -> None:
    if not condition:
        raise NoBagError


class Series:
    """A series has one number for each trip."""


@dataclass(frozen=True)
class Number(Series):
    number: float
    dtype: int


@dataclass(frozen=True)
class Fixed(Series):
    """This series is a value from outside the Loop, or its size along the first axis."""

    value: Value
    size: bool = False


@dataclass(frozen=True)
class Step(Series):
    shift: int  # i + shift


@dataclass(frozen=True)
class Last(Series):
    """This series says whether the trip is the last one."""


@dataclass(frozen=True)
class Entry(Series):
    vector: Value
    shift: int  # vector[i + shift]


@dataclass(frozen=True)
class Call(Series):
    op: str
    arguments: tuple[Series, ...]
    to: int | None = None


@dataclass(frozen=True)
class Span:
    """A span is vector[start:end], perhaps as a column."""

    vector: Value
    start: Series
    end: Series


@dataclass(frozen=True)
class Rows:
    """These are the rows table[indices[start:end]] * weights[start:end]."""

    table: Value
    indices: Value
    start: Series
    end: Series
    weights: Value | None = None
    broadcasts: bool = False  # whether indices and weights are broadcast against each other first


@dataclass(frozen=True)
class Count(Series):
    rows: Rows


@dataclass(frozen=True)
class Pool:
    """A pool has a row for each trip. `mode` is that of our op, so an empty bag gives zeros."""

    rows: Rows
    mode: str
    factor: Series | None = None
    fills: tuple[tuple[Series, float], ...] = ()  # then, in turn: where this holds, that number


Term = Series | Span | Rows | Pool


class LoopBody:
    """A body gives the term of each of its values, or raises NoBagError if there is none."""

    def __init__(self, graph: Graph, counters: dict[Value, int]) -> None:
        """`counters` are the inputs that hold i, with their ranks."""
        self._graph, self._inner = graph, set(graph.scopes())
        self._terms: dict[Value, Term] = dict.fromkeys(counters, Step(0))
        # Inference knows too little in a body. With its rank, a term tells the whole shape.
        self.ranks = dict(counters)
        self.trips: dims.Dim | None = None  # once it is known

    def term(self, value: Value) -> Term:
        if value not in self._terms:
            found = self._outer(value) if self._is_outer(value) else self._computed(value)
            self.ranks[value] = self._rank(value, found)
            need(self.ranks[value] in ((0, 1) if isinstance(found, Series) else (1, 2)))
            self._terms[value] = found
        return self._terms[value]

    def series(self, value: Value | None) -> Series:
        found = None if value is None else self.term(value)
        if not isinstance(found, Series):
            raise NoBagError
        return found

    def _is_outer(self, value: Value) -> bool:
        return value.const is not None or value.graph not in self._inner

    def _outer(self, value: Value) -> Series:
        need(value.shape in ((), (1,)))
        return Fixed(value) if (number := scalar(value)) is None else Number(number, value.dtype)

    def _rank(self, value: Value, term: Term) -> int:
        node = value.producer
        if node is None or self._is_outer(value):
            return len(value.shape or ())
        if isinstance(term, Rows):
            return 2
        if node.op in ("Shape", "Size", "Slice"):
            return int(node.op != "Size")
        if node.op in _MODES:
            return 1 + bool(node.get("keepdims", 1))
        if node.op == "Gather":
            return self.ranks[node.operand(1)]
        if node.op == "If":
            results = (branch.outputs[node.outputs.index(value)] for branch in node.subgraphs)
            first, second = (self.ranks.get(result, len(result.shape or ())) for result in results)
            need(first == second)
            return first
        if node.op in _RESHAPING:
            return _reshaped_rank(node, term, self.ranks[node.operand(0)])
        return max(self.ranks[operand] for operand in node.operands())

    def _computed(self, value: Value) -> Term:
        node = value.producer
        if node is None or node.frozen:
            raise NoBagError
        if node.op == "If":
            return self._choice(node, node.outputs.index(value))
        if node.op in ("Shape", "Size"):
            vector = node.operand(0)
            need(self._is_outer(vector) and rank(vector) == 1 and value.shape in ((), (1,)))
            return Fixed(vector, size=True)
        if node.op == "Slice":
            return self._slice(node)
        if node.op == "Gather":
            return self._gather(node)
        need(node.inputs)
        first = self.term(node.operand(0))
        if node.op == "Identity" or (node.op in _RESHAPING and not isinstance(first, Rows)):
            return first
        if isinstance(first, Series) and node.op in _ARITHMETIC:
            return self._arithmetic(node)
        if node.op == "Mul":
            return self._weighted(node)
        if node.op in _MODES and isinstance(first, Rows):
            return _pool(node, first)
        if node.op == "Div" and isinstance(first, Pool) and first.mode == "sum" and not first.fills:
            need(first.rows.weights is None)
            factor = Call("Div", (_count(first, value.dtype), self.series(node.operand(1))))
            return Pool(first.rows, "mean", factor)
        raise NoBagError

    def _arithmetic(self, node: Node) -> Series:
        need(set(node.attributes) <= {"to", "saturate"})
        op, operands = node.op, tuple(map(self.series, node.inputs))
        if op == "Greater":
            op, operands = "Less", operands[::-1]
        for a, b in either_order(node) if len(operands) == 2 else ():
            step, other = self.series(a), self.series(b)
            if isinstance(step, Step) and op == "Add" and isinstance(other, Number):
                return Step(step.shift + int(other.number))
            is_test = step == Step(0) and op == "Equal" and isinstance(other, Number | Fixed | Call)
            if is_test and self.trips is not None and single_item(b) == self.trips - 1:
                return Last()
        return Call(op, operands, node.get("to"))

    def _gather(self, node: Node) -> Term:
        data = node.operand(0)
        need(self._is_outer(data) and node.get("axis", 0) == 0)
        position = self.term(node.operand(1))
        if isinstance(position, Step):
            return self._entry(node, position)
        if not isinstance(position, Span) or self.ranks[node.operand(1)] != 1:
            raise NoBagError
        return _rows(data, position.vector, position.start, position.end)

    def _slice(self, node: Node) -> Term:
        data = node.operand(0)
        need(argument(node, "axes") in ((), [0]) and argument(node, "steps") in ((), [1]))
        need(self._is_outer(data) and data.shape)
        start, end = (self.series(operand_for(node, name)) for name in ("starts", "ends"))
        if rank(data) == 2:
            return _gathered_rows(data, start, end)
        need(rank(data) == 1)
        if isinstance(start, Step) and end == Step(start.shift + 1) and data.shape:
            # Past the end, a Slice is empty where a Gather fails.
            need(self.trips is not None and dims.at_most(self.trips + start.shift, data.shape[0]))
            return self._entry(node, start)
        return Span(data, start, end)

    def _entry(self, node: Node, position: Step) -> Entry:
        vector, shift = node.operand(0), position.shift
        # In a branch, it might be out of range on the trips that pass it by.
        need(node.graph is self._graph and rank(vector) == 1 and vector.dtype in INDICES)
        need(shift >= 0)
        while (cut := source(vector, "Slice")) and (cuts := constant_cuts(cut)):
            first, _, stride = cuts[0]
            if first < 0 or stride != 1:
                break
            vector, shift = cut.operand(0), shift + first
        return Entry(vector, shift)

    def _weighted(self, node: Node) -> Rows:
        for a, b in either_order(node):
            rows, column = self.term(a), self.term(b)
            if isinstance(rows, Rows) and isinstance(column, Span) and self.ranks[b] == 2:
                need(rows.weights is None and (rows.start, rows.end) == (column.start, column.end))
                need(column.vector.dtype == rows.table.dtype)
                sizes = (*(rows.indices.shape or ()), *(column.vector.shape or ()))
                need(not is_static(sizes) or len(set(sizes)) == 1)
                return replace(rows, weights=column.vector)
        raise NoBagError

    def _choice(self, node: Node, position: int) -> Term:
        condition = self.series(node.operand(0))
        then, otherwise = (node.subgraph(f"{n}_branch").outputs[position] for n in ("then", "else"))
        second = self.term(otherwise)
        if isinstance(second, Pool) and (number := uniform(then)) is not None:
            need(then.shape in _row_shapes(second))
            return _filled(second, condition, number, then.dtype)
        first = self.term(then)
        if isinstance(first, Series) and isinstance(second, Series):
            return Call("Where", (condition, first, second))
        if isinstance(first, Rows) and isinstance(second, Rows):
            need(replace(first, end=second.end) == second)
            return replace(first, end=Call("Where", (condition, first.end, second.end)))
        if not isinstance(first, Pool) or not isinstance(second, Pool):
            raise NoBagError
        need(first.rows == second.rows and not first.fills and not second.fills)
        factors = (_factor_of_mean(pool, then.dtype) for pool in (first, second))
        return Pool(first.rows, "mean", Call("Where", (condition, *factors)))


def _row_shapes(pool: Pool) -> tuple[dims.Shape, dims.Shape]:
    width = (pool.rows.table.shape or ())[1:]
    return width, (1, *width)


def _reshaped_rank(node: Node, term: Term, before: int) -> int:
    """Return the rank after a reshape, which may change a row's first axis or make a column."""
    given = argument(node, "shape" if node.op == "Reshape" else "axes", None)
    if node.op == "Reshape":
        need(given is not None)
        if isinstance(term, Pool):
            need(tuple(given) in (*_row_shapes(term), (-1,), (1, -1)))
        need(not isinstance(term, Span) or given == [-1, 1])
        return len(given)
    if node.op == "Squeeze":
        need(isinstance(term, Series) or (isinstance(term, Pool) and given == [0]))
        return before - 1 if given else 0
    need(given in ([[1], [-1]] if isinstance(term, Span) else [[0], [-1 - before]]))
    return before + 1


def _rows(table: Value, indices: Value, start: Series, end: Series) -> Rows:
    need(rank(table) == 2 and table.dtype in FLOATS)
    need(rank(indices) == 1 and indices.dtype in INDICES)
    return Rows(table, indices, start, end)


def _gathered_rows(matrix: Value, start: Series, end: Series) -> Rows:
    """Return the rows of a matrix that was gathered, weighted and widened before the Loop."""
    cast = source(matrix, "Cast")
    if cast and (cast.operand(0).dtype, matrix.dtype) == (FLOAT16, FLOAT):
        matrix = cast.operand(0)
    product = source(matrix, "Mul")
    for gathered, column in either_order(product) if product else [(matrix, None)]:
        if (gather := source(gathered, "Gather")) is None or gather.get("axis", 0):
            continue
        rows = _rows(gather.operand(0), gather.operand(1), start, end)
        if column is None:
            return rows
        need(column.shape and column.shape[1:] == (1,))
        reshape = source(column, *groups.RESHAPING)
        weights = reshape.operand(0) if reshape and rank(reshape.operand(0)) == 1 else column
        parallel = (column.shape or ())[:1] == rows.indices.shape
        if parallel and _is_all_ones(weights):
            return rows
        return replace(rows, weights=weights, broadcasts=not parallel)
    raise NoBagError


def _is_all_ones(value: Value) -> bool:
    cast = source(value, "Cast")
    return bool(uniform(cast.operand(0) if cast else value) == 1)


def _pool(node: Node, rows: Rows) -> Pool:
    mode = _MODES[node.op]
    need(argument(node, "axes") in ([0], [-2]) and (mode == "sum" or rows.weights is None))
    empty = Call("Equal", (Count(rows), Number(0, TensorProto.INT64)))
    return Pool(rows, mode, fills=((empty, float("-inf")),) * (mode == "max"))


def _filled(pool: Pool, condition: Series, number: Any, dtype: int) -> Pool:
    """Return the pool with `number` for empty bags. Any other bag could hold a failing index."""
    start, end = pool.rows.start, pool.rows.end
    ends = {end, end.arguments[2]} if isinstance(end, Call) and end.op == "Where" else {end}
    need(isinstance(condition, Call) and condition.op == "Equal")
    assert isinstance(condition, Call)
    need(any({start, one} == set(condition.arguments) for one in ends))
    need(number != 0 or math.copysign(1, number) > 0)  # onnxruntime's Where would make 0.0 of -0.0
    if number != 0 or pool.fills or len(ends) > 1:
        return replace(pool, fills=(*pool.fills, (condition, number)))
    return replace(
        pool, factor=pool.factor and Call("Where", (condition, Number(1, dtype), pool.factor))
    )


def _count(pool: Pool, dtype: int) -> Series:
    need(dtype != FLOAT16)  # which rounds a count above 2,048, and overflows on a long bag
    return Call("Cast", (Count(pool.rows),), dtype)


def _factor_of_mean(pool: Pool, dtype: int) -> Series:
    need(pool.mode != "max" and pool.rows.weights is None)
    return _count(pool, dtype) if pool.mode == "sum" else pool.factor or Number(1, dtype)

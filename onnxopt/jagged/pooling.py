"""Write EmbeddingBag in standard ops, which hold about a MiB of the table's rows at a time.

Many short bags are padded to one size and pooled a block at a time. All others are pooled one by
one, as an exported Loop does it, and a long one in chunks. A scatter is no way out in onnxruntime:
ScatterND loses updates when two threads add to one row, and ScatterElements is slower than a Loop.
"""

from collections.abc import Callable, Collection, Iterable
from functools import partial

from onnx import TensorProto

from onnxopt.jagged.schemas import LENIENT, MODES
from onnxopt.jagged.writing import END, INT64, Writer, tensor

BOOL, FLOAT, DOUBLE = TensorProto.BOOL, TensorProto.FLOAT, TensorProto.DOUBLE
CAST_LIKE_OPSET = 15

# These three count entries of the table, and stand for time and memory alike.
_ROW_COST = 32  # what a row costs beyond its own entries
_TRIP_COST = 2**13  # a bag that is padded beyond this is slower than a trip of its own
_BLOCK_COST = 2**18  # of the rows of one trip
FEWEST_BAGS = 8  # fewer are pooled faster one by one


class PoolingBody(Writer):
    """This writes the function's body or, given the table's `dtype`, the nodes for one call.

    A call's operands must have the right ranks, and the table of a maximum must hold no NaN.
    """

    def __init__(self, variant: Collection[str], opset: int, dtype: int | None = None) -> None:
        super().__init__(opset)
        self._mode = next((mode for mode in MODES if mode in variant), "sum")
        self._weighted, self._strict = "weights" in variant, LENIENT not in variant
        self._dtype, self._wide = dtype, DOUBLE if dtype == DOUBLE else FLOAT
        self._widens = dtype != self._wide if dtype else opset >= CAST_LIKE_OPSET

    def write(self) -> list[str]:
        """Write the nodes, and return the name of the output in a list."""
        if self._dtype is None:
            self._check_ranks(["table"])
        pooled = self._pool("offsets")
        if not self._widens:
            return [pooled]
        return [
            self.Cast(pooled, to=self._dtype) if self._dtype else self.CastLike(pooled, "table")
        ]

    def _columns(self) -> str:
        return self.size("table", 1)

    def _looked_up(self, indices: str) -> str:
        return self._widened(self.Gather("table", indices))

    def _check_ranks(self, tables: Iterable[str]) -> None:
        names = ("indices", "offsets", *["weights"] * self._weighted)
        self.refuse_ranks(dict.fromkeys(tables, (2, 2)) | dict.fromkeys(names, (1, 1)))
        self.refuse(self.Equal(self.Size("offsets"), 0), "offsets must not be empty")

    def _pool(self, offsets: str) -> str:
        starts, sizes = self._bags(offsets)
        bags, columns = self.Shape(sizes), self._columns()
        # onnxruntime is slow to reduce an axis of one, and misses a largest int64 just past 2^31.
        floats = self.Cast(self.Concat(sizes, [2], axis=0), to=FLOAT)
        width = self.Cast(self.ReduceMax(floats), to=INT64)
        row_cost = self.Add(columns, _ROW_COST)
        bag_cost = self.Mul(width, row_cost)
        pays = self.And(self.Less(bag_cost, _TRIP_COST), self.Greater(bags, FEWEST_BAGS - 1))
        pooled = self._choose(
            self.Or(pays, self.Equal(bags, 0)),  # a Scan needs a trip, and there is always a block
            lambda: self._in_blocks(starts, sizes, width, bag_cost),
            lambda: self._one_by_one(starts, sizes, row_cost),
        )
        pooled = self.Reshape(pooled, self.Concat(bags, columns, axis=0))  # for shape inference
        if self._mode == "mean":
            pooled = self.Div(pooled, self._column(self.Cast(self.larger(sizes, 1), to=self._wide)))
        if self._mode == "max":
            empty = self._column(self.Equal(sizes, 0))
            pooled = self.Where(empty, self.constant(0, self._wide), pooled)
        return pooled

    def _bags(self, offsets: str) -> tuple[str, str]:
        """Return where each bag starts, and its size."""
        count = self.size("indices")
        if self._weighted:
            unequal = self.differ(self.size("weights"), count)
            self.refuse(unequal, "weights must be as long as indices")
        offsets = self.Cast(offsets, to=INT64)
        if not self._strict:
            offsets = self.Where(self.Less(offsets, 0), self.Add(offsets, count), offsets)
            offsets = self.smaller(self.larger(offsets, 0), count)
        starts, ends = self.but_last(offsets), self.Slice(offsets, [1], [END])
        if not self._strict:
            return starts, self.after_guards(self.larger(self.Sub(ends, starts), 0))
        outside = self.Or(self.Less(starts, 0), self.Greater(ends, count))
        self.refuse(self.Or(outside, self.Less(ends, starts)), "offsets are out of range or order")
        read = self.Slice("indices", self.Slice(offsets, [0], [1]), self.last(offsets))
        # Gather refuses those that are too large.
        self.refuse(self.Less(self.Cast(read, to=INT64), 0), "an entry of indices is out of range")
        return starts, self.after_guards(self.Sub(ends, starts))

    def _in_blocks(self, starts: str, sizes: str, width: str, bag_cost: str) -> str:
        """Pool the bags in equal blocks, the last of which is filled up with empty bags."""
        bags = self.Shape(sizes)
        blocks = self.Add(self.Div(self.Mul(bags, bag_cost), _BLOCK_COST), 1)
        block_size = self.Add(self.Div(bags, blocks), 1)
        pads = self.Concat([0], self.Sub(self.Mul(blocks, block_size), bags), axis=0)
        # Each reduction gets the axis along which onnxruntime is fastest at it.
        axis, layout = (1, (block_size, [1])) if self._mode == "max" else (0, ([1], block_size))
        shape = self.Concat(blocks, *layout, axis=0)
        places = self.Unsqueeze(self.Range(0, self.scalar(width), 1), axes=[1 - axis])
        neutral = self._neutral_row()

        def block(starts: str, sizes: str) -> str:
            live = self.Less(places, sizes)
            flat = self.Reshape(live, [-1])
            positions = self.Compress(self.Add(starts, places), flat)
            rows = self.Concat(neutral, self._rows(lambda x: self.Gather(x, positions)), axis=0)
            # Row 0 pads. A weight of 0 would make NaN of an infinity.
            ones = self.Cast(flat, to=INT64)
            slots = self.Reshape(self.Mul(self.CumSum(ones, 0), ones), self.Shape(live))
            return self._reduced(self.Gather(rows, slots), axis, keepdims=0)

        scanned = [self.Reshape(self.Pad(x, pads), shape) for x in (starts, sizes)]
        body = self.subgraph(block, [INT64, INT64], self._wide)
        pooled = self.Scan(*scanned, body=body, num_scan_inputs=2)
        return self.Slice(self.Flatten(pooled, axis=2), [0], bags)

    def _one_by_one(self, starts: str, sizes: str, row_cost: str) -> str:
        """Pool one bag in each trip of a Scan, and a long one in chunks."""
        chunk_size = self.Add(self.Div(_BLOCK_COST, row_cost), 1)

        def bag(start: str, end: str, is_long: str) -> str:
            chunked = partial(self._in_chunks, start, end, chunk_size)
            return self._choose(is_long, chunked, partial(self._at_once, start, end))

        bounds = map(self._column, (starts, self.Add(starts, sizes)))
        body = self.subgraph(bag, [INT64, INT64, BOOL], self._wide)
        pooled = self.Scan(*bounds, self.Greater(sizes, chunk_size), body=body, num_scan_inputs=3)
        return self.Flatten(pooled, axis=2)

    def _in_chunks(self, start: str, end: str, chunk_size: str) -> str:
        def chunk(before: str, first: str) -> str:
            part = self._at_once(first, self.smaller(self.Add(first, chunk_size), end))
            return self._reduced(self.Concat(before, part, axis=0))

        firsts = self._column(self.Range(*map(self.scalar, (start, end, chunk_size))))
        body = self.subgraph(chunk, [self._wide, INT64], self._wide)
        return self.Scan(self._neutral_row(), firsts, body=body, num_scan_inputs=1)

    def _at_once(self, start: str, end: str) -> str:
        return self._reduced(self._rows(lambda x: self.Slice(x, start, end)))

    def _rows(self, select: Callable[[str], str]) -> str:
        """Return the weighted rows for the entries that `select` takes from a vector."""
        rows = self._looked_up(select("indices"))
        if not self._weighted:
            return rows
        return self.Mul(rows, self._column(self._widened(select("weights"))))

    def _reduced(self, rows: str, axis: int = 0, keepdims: int = 1) -> str:
        if self._mode != "max":
            return self.ReduceSum(rows, axes=[axis], keepdims=keepdims)
        largest = self.ReduceMax(rows, axes=[axis], keepdims=keepdims)
        if self._dtype is not None:
            return largest
        # ReduceMax passes over some NaNs in onnxruntime. A sum of magnitudes shows them all.
        norm = self.ReduceSum(self.Abs(rows), axes=[axis], keepdims=keepdims)
        return self.Where(self.IsNaN(norm), norm, largest)

    def _neutral_row(self) -> str:
        number = float("-inf") if self._mode == "max" else 0
        shape = self.Concat([1], self._columns(), axis=0)
        return self.ConstantOfShape(shape, value=tensor([number], self._wide))

    def _choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        return self.If(
            condition,
            then_branch=self.subgraph(then, [], self._wide),
            else_branch=self.subgraph(otherwise, [], self._wide),
        )

    def _column(self, vector: str) -> str:
        return self.Unsqueeze(vector, axes=[1])

    def _widened(self, value: str) -> str:
        return self.Cast(value, to=self._wide) if self._widens else value

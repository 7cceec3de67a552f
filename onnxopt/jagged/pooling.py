"""EmbeddingBag in standard ops, without a Loop.

Each bag is cut into chunks of one width. The chunks are pooled, and then each bag's chunks are.
Padding whole bags instead would take bags * longest rows. A scatter is no way out in onnxruntime:
ScatterND loses updates when two threads add to one row, and ScatterElements is slower than a Loop.
"""

from collections.abc import Collection

from onnx import TensorProto

from onnxopt.jagged.schemas import LENIENT, MODES
from onnxopt.jagged.writing import END, INT64, Writer, tensor

FLOAT, DOUBLE = TensorProto.FLOAT, TensorProto.DOUBLE
CAST_LIKE_OPSET = 15

# A short chunk is padded with its first row, at a weight that rounding then swallows. A weight of
# 0 would make NaN of an infinity.
_PADDING_WEIGHT = {FLOAT: 2.0**-60, DOUBLE: 2.0**-120}
_WIDTH = 2.0  # of a chunk, times the root of the longest bag's size


class PoolingBody(Writer):
    """With `dtype`, it stands in for one node whose operands are known to have the right shapes."""

    def __init__(self, variant: Collection[str], opset: int, dtype: int | None = None) -> None:
        super().__init__(opset)
        self._mode = next((mode for mode in MODES if mode in variant), "sum")
        self._weighted, self._strict = "weights" in variant, LENIENT not in variant
        self._dtype, self._wide = dtype, DOUBLE if dtype == DOUBLE else FLOAT
        self._widens = dtype != self._wide if dtype else opset >= CAST_LIKE_OPSET

    def write(self) -> list[str]:
        starts, sizes = self._bags()
        width = self._chunk_width(sizes)
        counts = self.Div(self.Add(sizes, self.Sub(width, 1)), width)
        places = self.Range(0, self._longest(counts), 1)
        live = self.Less(places, self._column(counts))  # [bags, places], true for each chunk

        chunks = self.NonZero(live)
        bag, place = self.Gather(chunks, 0), self.Gather(chunks, 1)
        # Chunks end where their bag does, so the padding comes first.
        padding = self.Sub(self.Mul(counts, width), sizes)
        first = self.Add(self.Gather(self.Sub(starts, padding), bag), self.Mul(place, width))
        positions = self.Add(self._column(first), self.Range(0, width, 1))
        parts = self._pool_chunks(positions, self._column(self.Gather(starts, bag)))

        pooled = self._pool_bags(parts, counts, places, live)
        if self._mode == "mean":
            pooled = self.Div(pooled, self._column(self.Cast(self.larger(sizes, 1), to=self._wide)))
        if not self._widens:
            return [pooled]
        return [
            self.Cast(pooled, to=self._dtype) if self._dtype else self.CastLike(pooled, "table")
        ]

    def _bags(self) -> tuple[str, str]:
        """Where each bag starts, and its size."""
        count = self.size("indices")
        if self._dtype is None:
            names = ("indices", "offsets", *["weights"] * self._weighted)
            self.refuse_ranks({"table": (2, 2), **dict.fromkeys(names, (1, 1))})
            self.refuse(self.Equal(self.Size("offsets"), 0), "offsets must not be empty")
            if self._weighted:
                unequal = self.differ(self.size("weights"), count)
                self.refuse(unequal, "weights must be as long as indices")
        offsets = self.Cast("offsets", to=INT64)
        if not self._strict:
            offsets = self.Where(self.Less(offsets, 0), self.Add(offsets, count), offsets)
            offsets = self.smaller(self.larger(offsets, 0), count)
        starts, ends = self.but_last(offsets), self.Slice(offsets, [1], [END])
        if not self._strict:
            return starts, self.after_guards(self.larger(self.Sub(ends, starts), 0))
        outside = self.Or(self.Less(starts, 0), self.Greater(ends, count))
        self.refuse(self.Or(outside, self.Less(ends, starts)), "offsets are out of range or order")
        return starts, self.after_guards(self.Sub(ends, starts))

    def _chunk_width(self, sizes: str) -> str:
        longest = self._longest(sizes)
        root = self.Mul(self.Sqrt(self.Cast(longest, to=FLOAT)), self.constant(_WIDTH, FLOAT))
        return self.smaller(self.Cast(root, to=INT64), longest)

    def _pool_chunks(self, positions: str, starts: str) -> str:
        """Returns [chunks, 1, columns]."""
        inside = self.larger(positions, starts)
        indices = self.Gather("indices", inside)
        if self._strict:  # Gather refuses those that are too large
            indices = self.Cast(indices, to=INT64)
            self.refuse(self.Less(indices, 0), "an entry of indices is out of range")
            indices = self.after_guards(indices)
        rows = self._widened(self.Gather("table", indices))
        if self._mode == "max":
            return self._maximum(rows, axes=[1], keepdims=1)
        faint, full = (self.constant(w, self._wide) for w in (_PADDING_WEIGHT[self._wide], 1.0))
        weights = self.Where(self.Less(positions, starts), faint, full)
        if self._weighted:
            weights = self.Mul(weights, self._widened(self.Gather("weights", inside)))
        return self.MatMul(self.Unsqueeze(weights, axes=[1]), rows)

    def _pool_bags(self, parts: str, counts: str, places: str, live: str) -> str:
        shape = self.Concat([1, 1], self.size("table", 1), axis=0)
        zeros = self.ConstantOfShape(shape, value=tensor([0], self._wide))
        parts = self.Concat(parts, zeros, axis=0)  # so that -1 is a row of zeros
        first = self._column(self.CumSum(counts, 0, exclusive=1))
        if self._mode == "max":
            filler = self.Where(self._column(self.Greater(counts, 0)), first, -1)
        else:
            filler = self.constant(-1)
        grid = self.Gather(parts, self.Where(live, self.Add(first, places), filler))
        reduce = self._maximum if self._mode == "max" else self.ReduceSum
        return reduce(grid, axes=[1, 2], keepdims=0)

    def _maximum(self, rows: str, axes: list[int], keepdims: int) -> str:
        """ReduceMax passes over some NaNs in onnxruntime. A sum of magnitudes shows them all."""
        norm = self.ReduceL1(rows, axes=axes, keepdims=keepdims)
        return self.Where(
            self.IsNaN(norm), norm, self.ReduceMax(rows, axes=axes, keepdims=keepdims)
        )

    def _longest(self, sizes: str) -> str:
        """A scalar, and at least 1."""
        return self.ReduceMax(self.Concat(sizes, [1], axis=0), keepdims=0)

    def _column(self, vector: str) -> str:
        return self.Unsqueeze(vector, axes=[1])

    def _widened(self, value: str) -> str:
        return self.Cast(value, to=self._wide) if self._widens else value

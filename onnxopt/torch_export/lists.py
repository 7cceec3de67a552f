"""Translate FBGEMM's sums and ranges over lists, and its conversions between jagged and dense."""

from collections.abc import Sequence

from onnxscript import ir

from onnxopt.common.errors import InputError
from onnxopt.jagged.writing import END, INT64
from onnxopt.torch_export.emitting import Size, Tensor, op, translates, vector


@translates("fbgemm.asynchronous_complete_cumsum.default")
def _complete_cumsum(t_in: Tensor) -> Tensor:
    """Return the cumulative sums along the last axis, with a 0 in front."""
    rank = len(t_in.shape)
    return op.CumSum(op.Pad(t_in, [0] * (rank - 1) + [1] + [0] * rank), rank - 1)


@translates("fbgemm.asynchronous_exclusive_cumsum.default")
def _exclusive_cumsum(t_in: Tensor) -> Tensor:
    return op.Reshape(op.CumSum(op.Reshape(t_in, [-1]), 0, exclusive=1), op.Shape(t_in))


@translates("fbgemm.asynchronous_inclusive_cumsum.default")
def _inclusive_cumsum(t_in: Tensor) -> Tensor:
    return op.Reshape(op.CumSum(op.Reshape(t_in, [-1]), 0), op.Shape(t_in))


def _range(count: Size) -> Tensor:
    return op.Range(op.Constant(value_int=0), op.Squeeze(vector(count)), op.Constant(value_int=1))


def _places(offsets: Tensor, count: Size) -> tuple[Tensor, Tensor]:
    """Return the list that each of `count` rows lies in, and the row's position in that list.

    Each offset starts a list, and the last list ends at `count`.
    """
    starts = op.Cast(offsets, to=INT64)
    ends = op.Slice(op.Concat(starts, vector(count), axis=0), [1], [END])
    filled = op.Squeeze(op.NonZero(op.Less(starts, ends)), [0])
    # Lists that are not empty start at different rows, so marking those needs no atomic sums.
    zeros = op.Expand(op.Constant(value_int=0), vector(count))
    ones = op.Expand(op.Constant(value_int=1), op.Shape(filled))
    marks = op.ScatterElements(zeros, op.Gather(starts, filled), ones)
    owners = op.Gather(op.Pad(filled, [1, 0]), op.CumSum(marks, 0))
    return owners, op.Sub(_range(count), op.Gather(starts, owners))


@translates("fbgemm.offsets_range.default")
def _positions(offsets: Tensor, range_size: Size) -> Tensor:
    return op.CastLike(_places(offsets, range_size)[1], offsets)


@translates("fbgemm.lengths_range.default")
def _positions_by_lengths(t_in: Tensor, shape: Sequence[Size] | None = None) -> Tensor:
    offsets = op.CumSum(op.Pad(op.Cast(t_in, to=INT64), [1, 0]), 0)
    return op.CastLike(_places(offsets, op.Gather(offsets, -1))[1], t_in)


def _gather_or_fill(rows: Tensor, rank: int, indices: Tensor, fill: Tensor) -> Tensor:
    """Gather from `rows`, where the index -1 stands for a row of `fill`."""
    shape = op.Concat(vector(1), op.Shape(rows, start=1), axis=0) if rank > 1 else vector(1)
    return op.Gather(op.Concat(rows, op.Expand(op.CastLike(fill, rows), shape), axis=0), indices)


@translates(
    "fbgemm.jagged_to_padded_dense.default", "fbgemm.jagged_to_padded_dense_forward.default"
)
def _to_dense(
    values: Tensor,
    offsets: Sequence[Tensor],
    max_lengths: Sequence[Size],
    padding_value: float = 0.0,
) -> Tensor:
    """Pad or cut the lists of each level. Padding has the index -1, whose list comes out empty."""
    rows = None
    for level, length in zip(offsets, max_lengths, strict=True):
        bounds = op.Cast(level, to=INT64)
        if rows is None:
            starts, ends = op.Slice(bounds, [0], [-1]), op.Slice(bounds, [1], [END])
        else:
            starts, ends = op.Gather(bounds, rows), op.Gather(bounds, op.Add(rows, 1))
        rows = op.Add(op.Unsqueeze(starts, [-1]), _range(length))
        rows = op.Where(op.Less(rows, op.Unsqueeze(ends, [-1])), rows, -1)
    dtype = ir.DataType.INT64 if isinstance(padding_value, int) else ir.DataType.DOUBLE
    fill = op.Constant(value=ir.tensor(padding_value, dtype))
    return _gather_or_fill(values, len(values.shape), rows, fill)


@translates("fbgemm.jagged_1d_to_dense.default", "fbgemm.jagged_2d_to_dense.default")
def _one_level_to_dense(
    values: Tensor, offsets: Tensor, max_sequence_length: Size, padding_value: int = 0
) -> Tensor:
    return _to_dense(values, [offsets], [max_sequence_length], padding_value)


@translates("fbgemm.dense_to_jagged_forward.default")
def _to_jagged(dense: Tensor, x_offsets: Sequence[Tensor], total_L: Size = None) -> Tensor:
    """Take each list's rows from the padded tensor. Rows that do not fit in it are zeros."""
    rows = _range(op.Shape(dense, end=1))
    for axis, offsets in enumerate(x_offsets, 1):
        given = total_L is not None and axis == len(x_offsets)
        count = total_L if given else op.Cast(op.Gather(offsets, -1), to=INT64)
        owners, positions = _places(offsets, count)
        outer = op.Gather(op.Concat(rows, vector(-1), axis=0), owners)
        length = op.Shape(dense, start=axis, end=axis + 1)
        fits = op.And(op.GreaterOrEqual(outer, 0), op.Less(positions, length))
        rows = op.Where(fits, op.Add(op.Mul(outer, length), positions), -1)
    flat = op.Flatten(dense, axis=len(x_offsets) + 1)
    return _gather_or_fill(flat, 2, rows, op.Constant(value_int=0))


@translates("fbgemm.dense_to_jagged.default")
def _to_jagged_with_offsets(
    dense: Tensor, x_offsets: Sequence[Tensor], total_L: Size = None
) -> Sequence[Tensor]:
    return [_to_jagged(dense, x_offsets, total_L), op.SequenceConstruct(*x_offsets)]


@translates("fbgemm.segment_sum_csr.default")
def _segment_sums(batch_size: Size, csr_seg: Tensor, values: Tensor) -> Tensor:
    """Sum each segment. TorchRec counts the ids of each key with it, in a large variable batch."""
    if not values.dtype.is_integer():  # differences of running sums would lose digits
        raise InputError("the op fbgemm.segment_sum_csr is translated only for integers")
    bounds = op.Mul(op.Cast(csr_seg, to=INT64), vector(batch_size))
    sums = op.Gather(op.CumSum(op.Pad(op.Cast(values, to=INT64), [1, 0]), 0), bounds)
    return op.CastLike(op.Sub(op.Slice(sums, [1], [END]), op.Slice(sums, [0], [-1])), values)


@translates("aten.split.Tensor")
def _split_evenly(x: Tensor, split_size: Size, dim: int = 0) -> Tensor:
    """Spell out the parts of a size that is not fixed, on which onnxscript's optimizer crashes.

    TorchRec splits its lengths by the batch size.
    """
    if not isinstance(split_size, int):
        count, step = op.Gather(op.Shape(x), dim), op.Squeeze(split_size)
        split_size = op.Min(step, op.Range(count, op.Constant(value_int=0), op.Neg(step)))
    return op.SplitToSequence(x, split_size, axis=dim)

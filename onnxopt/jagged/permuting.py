"""Write JaggedPermute and KeyedJaggedIndexSelect in standard ops."""

from collections.abc import Collection

from onnxopt.jagged.schemas import INDEX_SELECT, MOVED, Permuting
from onnxopt.jagged.writing import INT64, Writer, tensor


class PermutingBody(Writer):
    """This writes the body of either op, for the optional inputs that `options` names."""

    def __init__(self, op: Permuting, options: Collection[str], opset: int) -> None:
        super().__init__(opset)
        self._op, self._options = op, options

    def write(self) -> list[str]:
        """Write the nodes, and return the names of the outputs."""
        op, variable = self._op, "batch_sizes" in self._options
        self._check_shapes()
        row_count = self.size("values")
        lengths = self.Reshape(self.Cast("lengths", to=INT64), [-1])
        row_starts = self._checked_offsets(lengths, row_count, "lengths", "values")
        if variable:
            batch_sizes, count = self.Cast("batch_sizes", to=INT64), self.size("lengths")
            sample_starts = self._checked_offsets(batch_sizes, count, "batch_sizes", "lengths")
        choices = self.size("batch_sizes" if variable else "lengths", op.axis)
        indices = self.Cast(op.inputs[0], to=INT64)
        outside = self.Or(self.Less(indices, 0), self.Not(self.Less(indices, choices)))
        self.refuse(outside, f"an entry of {op.inputs[0]} is out of range")
        indices = self.after_guards(indices)

        # Each output segment comes from lengths[first:end].
        if variable:
            first, end = (self.Gather(sample_starts, i) for i in (indices, self.Add(indices, 1)))
            new_lengths = self.Gather("lengths", self._positions(first, end, "total_samples"))
        else:
            first, end = self._fixed_batch(indices)
            new_lengths = self.Gather("lengths", indices, axis=op.axis)
        rows = self._positions(
            self.Gather(row_starts, first), self.Gather(row_starts, end), "total"
        )
        others = MOVED[1 : 2 + ("weights" in self._options)]
        return [new_lengths, *(self.Gather(name, rows) for name in others)]

    def _fixed_batch(self, indices: str) -> tuple[str, str]:
        """Return where each chosen segment starts and ends in the flattened `lengths`."""
        batch = self.Gather(self.Concat(self.Shape("lengths"), [1], axis=0), 1)
        if self._op is not INDEX_SELECT:
            first = self.Mul(indices, batch)
            return first, self.Add(first, batch)
        keys = self.Range(0, self.Gather(self.Shape("lengths"), 0), 1)
        first = self.Reshape(self.Add(self.Reshape(self.Mul(keys, batch), [-1, 1]), indices), [-1])
        return first, self.Add(first, 1)

    def _positions(self, starts: str, ends: str, total: str) -> str:
        """Join the ranges starts[j]:ends[j], as a sum of steps of 1 that jumps at each range."""
        sizes = self.Sub(ends, starts)
        offsets = self.offsets(sizes)
        count = self.last(offsets)
        if total in self._options:
            self.refuse(self.differ(count, self.Reshape(total, [1])), f"{total} is wrong")
        filled = self.Greater(sizes, 0)
        begins, starts, ends = (
            self.Compress(x, filled, axis=0) for x in (self.but_last(offsets), starts, ends)
        )
        earlier_ends = self.but_last(self.Concat([1], ends, axis=0))
        jumps = self.Add(self.Sub(starts, earlier_ends), 1)
        steps = self.ConstantOfShape(self.after_guards(count), value=tensor([1]))
        return self.CumSum(self.ScatterElements(steps, begins, jumps), 0)

    def _check_shapes(self) -> None:
        ranks = {self._op.inputs[0]: (1, 1), "lengths": (1 + self._op.axis, 2)}
        if "batch_sizes" in self._options:
            ranks |= {"lengths": (1, 1), "batch_sizes": (1, 1)}
        self.refuse_ranks(ranks)
        if "weights" in self._options:
            unequal = self.differ(self.size("weights"), self.size("values"))
            self.refuse(unequal, "weights must be as long as values")

    def _checked_offsets(self, sizes: str, total: str, name: str, of: str) -> str:
        """Return the prefix sums of `sizes`, and fail the run unless they end at `total`."""
        self.refuse(self.Less(sizes, 0), f"an entry of {name} is negative")
        offsets = self.offsets(sizes)
        # A sum that wraps around is negative on its way.
        wrong = self.Or(self.Less(offsets, 0), self.differ(self.last(offsets), total))
        self.refuse(wrong, f"{name} do not sum to the number of {of}")
        return offsets

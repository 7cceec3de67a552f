"""Our ops written in standard ones, for a runtime that lacks the library.

A body cannot ask whether an optional input is there, so each set of them has its own overload.
Only ops whose form is the same in every opset from 11 on are used. Sizes are 1-D int64 tensors.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from onnx import FunctionProto, NodeProto, TensorProto, helper

from onnxopt.jagged.schemas import DOMAIN, INDEX_SELECT, MOVED, Op

FIRST_OPSET = 11  # of CumSum and Range
IR_VERSION = 10  # the first with overloads

_INT64, _END = TensorProto.INT64, 2**63 - 1
_Operand = str | int | list[int]


def overload(options: Sequence[str]) -> str:
    return ",".join(options)


def function(op: Op, options: Sequence[str], opset: int) -> FunctionProto:
    body = _Body(op, options)
    outputs = body.write()
    return FunctionProto(
        domain=DOMAIN,
        name=op.name,
        overload=overload(options) or None,
        # No more than it reads, so that it cannot take a call that was meant for another overload.
        input=op.inputs[: op.inputs.index(options[-1] if options else "values") + 1],
        output=outputs,
        node=body.nodes,
        opset_import=[helper.make_opsetid("", opset)],
    )


class _Nodes:
    """`self.Add(x, [1])` writes a node and returns the name of its result."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self._constants: dict[str, str] = {}

    def __getattr__(self, op: str) -> Callable[..., str]:
        return partial(self._add, op)

    def _add(self, op: str, *operands: _Operand, **attributes: Any) -> str:
        inputs = [name if isinstance(name, str) else self._constant(name) for name in operands]
        result = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def _constant(self, value: int | list[int]) -> str:
        if str(value) not in self._constants:
            self._constants[str(value)] = self.Constant(value=_tensor(value))
        return self._constants[str(value)]


def _tensor(value: int | list[int]) -> TensorProto:
    if isinstance(value, int):
        return helper.make_tensor("", _INT64, [], [value])
    return helper.make_tensor("", _INT64, [len(value)], value)


class _Body(_Nodes):
    def __init__(self, op: Op, options: Sequence[str]) -> None:
        super().__init__()
        self._op, self._options = op, options
        self._guard: str | None = None  # a [0] that exists only if the checks so far pass

    def write(self) -> list[str]:
        """Returns the names of the outputs."""
        op, variable = self._op, "batch_sizes" in self._options
        self._check_shapes()
        row_count = self._size("values")
        lengths = self.Reshape(self.Cast("lengths", to=_INT64), [-1])
        row_starts = self._checked_offsets(lengths, row_count, "lengths", "values")
        if variable:
            batch_sizes, count = self.Cast("batch_sizes", to=_INT64), self._size("lengths")
            sample_starts = self._checked_offsets(batch_sizes, count, "batch_sizes", "lengths")
        choices = self._size("batch_sizes" if variable else "lengths", op.axis)
        indices = self.Cast(op.inputs[0], to=_INT64)
        outside = self.Or(self.Less(indices, 0), self.Not(self.Less(indices, choices)))
        self._refuse(outside, f"an entry of {op.inputs[0]} is out of range")
        indices = self._after_guards(indices)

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
        batch = self.Gather(self.Concat(self.Shape("lengths"), [1], axis=0), 1)
        if self._op is not INDEX_SELECT:
            first = self.Mul(indices, batch)
            return first, self.Add(first, batch)
        keys = self.Range(0, self.Gather(self.Shape("lengths"), 0), 1)
        first = self.Reshape(self.Add(self.Reshape(self.Mul(keys, batch), [-1, 1]), indices), [-1])
        return first, self.Add(first, 1)

    def _positions(self, starts: str, ends: str, total: str) -> str:
        """The ranges starts[j]:ends[j], joined: steps of 1, with a jump where a range begins."""
        sizes = self.Sub(ends, starts)
        offsets = self._offsets(sizes)
        count = self._last(offsets)
        if total in self._options:
            self._refuse(self._differ(count, self.Reshape(total, [1])), f"{total} is wrong")
        filled = self.Greater(sizes, 0)
        begins, starts, ends = (
            self.Compress(x, filled, axis=0) for x in (self._but_last(offsets), starts, ends)
        )
        earlier_ends = self._but_last(self.Concat([1], ends, axis=0))
        jumps = self.Add(self.Sub(starts, earlier_ends), 1)
        steps = self.ConstantOfShape(self._after_guards(count), value=_tensor([1]))
        return self.CumSum(self.ScatterElements(steps, begins, jumps), 0)

    def _check_shapes(self) -> None:
        ranks = {self._op.inputs[0]: (1, 1), "lengths": (1 + self._op.axis, 2)}
        if "batch_sizes" in self._options:
            ranks |= {"lengths": (1, 1), "batch_sizes": (1, 1)}
        found = self.Concat(*(self.Shape(self.Shape(name)) for name in ranks), axis=0)
        least, most = map(list, zip(*ranks.values(), strict=True))
        wrong = self.Or(self.Less(found, least), self.Greater(found, most))
        self._refuse(wrong, "an input has the wrong rank")
        if "weights" in self._options:
            unequal = self._differ(self._size("weights"), self._size("values"))
            self._refuse(unequal, "weights must be as long as values")

    def _checked_offsets(self, sizes: str, total: str, name: str, of: str) -> str:
        self._refuse(self.Less(sizes, 0), f"an entry of {name} is negative")
        offsets = self._offsets(sizes)
        # A sum that wraps around is negative on its way.
        wrong = self.Or(self.Less(offsets, 0), self._differ(self._last(offsets), total))
        self._refuse(wrong, f"{name} do not sum to the number of {of}")
        return offsets

    def _refuse(self, faults: str, message: str) -> None:
        """ONNX has no assertion. This is a Reshape that fails, and its name says why."""
        size = self.Add(self.Size(self.NonZero(faults)), [1])
        self._guard = self.Reshape(self._guard or [0], size, name=message)

    def _after_guards(self, value: str) -> str:
        guard, self._guard = self._guard, None
        return self.Add(value, guard) if guard else value

    def _size(self, name: str, axis: int = 0) -> str:
        return self.Gather(self.Shape(name), [axis])

    def _offsets(self, sizes: str) -> str:
        return self.CumSum(self.Concat([0], sizes, axis=0), 0)

    def _last(self, vector: str) -> str:
        return self.Slice(vector, [-1], [_END])

    def _but_last(self, vector: str) -> str:
        return self.Slice(vector, [0], [-1])

    def _differ(self, a: str, b: str) -> str:
        return self.Not(self.Equal(a, b))

"""Write the nodes of a function body, for any opset from 11 on. Sizes are 1-D int64 tensors."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import count
from typing import Any

from onnx import GraphProto, NodeProto, TensorProto, helper

from onnxopt.ir.arguments import operand_names

INT64 = TensorProto.INT64
END = 2**63 - 1  # of a Slice that takes all the rest
Operand = str | int | list[int]


def tensor(value: float | Sequence[float], dtype: int = INT64) -> TensorProto:
    if isinstance(value, Sequence):
        return helper.make_tensor("", dtype, [len(value)], value)
    return helper.make_tensor("", dtype, [], [value])


class Writer:
    """A call like `self.Add(x, [1])` writes a node and returns the name of its result.

    `axes` is a keyword in every opset.
    """

    def __init__(self, opset: int) -> None:
        self.opset = opset
        self.nodes: list[NodeProto] = []
        self._names = (f"t{number}" for number in count())
        self._constants: dict[str, str] = {}
        self._guard: str | None = None  # a [0] that exists only if the checks so far pass

    def __getattr__(self, op: str) -> Callable[..., str]:
        return partial(self._add, op)

    def _add(self, op: str, *operands: Operand, **attributes: Any) -> str:
        if "axes" in attributes and operand_names(op, self.opset):
            operands = (*operands, attributes.pop("axes"))
        inputs = [name if isinstance(name, str) else self.constant(name) for name in operands]
        result = next(self._names)
        self.nodes.append(helper.make_node(op, inputs, [result], **attributes))
        return result

    def constant(self, value: float | list[int], dtype: int = INT64) -> str:
        if (key := f"{value} {dtype}") not in self._constants:
            self._constants[key] = self.Constant(value=tensor(value, dtype))
        return self._constants[key]

    def subgraph(self, write: Callable[..., str], inputs: Iterable[int], output: int) -> GraphProto:
        """Return a graph with inputs of these dtypes, from whose names `write` makes a matrix."""
        outer = self.nodes, self._constants
        self.nodes, self._constants = [], {}
        infos = [helper.make_tensor_value_info(next(self._names), dtype, None) for dtype in inputs]
        result = write(*(info.name for info in infos))
        nodes, (self.nodes, self._constants) = self.nodes, outer
        # onnxruntime's Scan fails unless it knows the rank of a result.
        matrix = helper.make_tensor_value_info(result, output, [None, None])
        return helper.make_graph(nodes, result, infos, [matrix])

    def refuse(self, faults: str, message: str) -> None:
        """Fail the run if any of `faults` is true, in a Reshape whose name is the message."""
        size = self.Add(self.Size(self.NonZero(faults)), [1])  # ONNX has no assertion
        self._guard = self.Reshape(self._guard or [0], size, name=message)

    def refuse_ranks(self, ranks: dict[str, tuple[int, int]]) -> None:
        """Fail the run unless each named input has a rank within its inclusive bounds."""
        found = self.Concat(*(self.Shape(self.Shape(name)) for name in ranks), axis=0)
        lowest, highest = map(list, zip(*ranks.values(), strict=True))
        wrong = self.Or(self.Less(found, lowest), self.Greater(found, highest))
        self.refuse(wrong, "an input has the wrong rank")

    def after_guards(self, value: str) -> str:
        """Return a copy of an int64 value that is computed only after all refusals so far."""
        guard, self._guard = self._guard, None
        return self.Add(value, guard) if guard else value

    def size(self, name: str, axis: int = 0) -> str:
        return self.Gather(self.Shape(name), [axis])

    def scalar(self, size: str) -> str:
        return self.Squeeze(size, axes=[0])

    def offsets(self, sizes: str) -> str:
        """Return the prefix sums of a vector, from 0 up to its total."""
        return self.CumSum(self.Concat([0], sizes, axis=0), 0)

    def last(self, vector: str) -> str:
        return self.Slice(vector, [-1], [END])

    def but_last(self, vector: str) -> str:
        return self.Slice(vector, [0], [-1])

    def differ(self, a: str, b: str) -> str:
        return self.Not(self.Equal(a, b))

    # onnxruntime's Max and Min take an int64 between 2^31 and 2^32 for negative.
    def larger(self, a: Operand, b: Operand) -> str:
        return self.Where(self.Less(a, b), b, a)

    def smaller(self, a: Operand, b: Operand) -> str:
        return self.Where(self.Less(a, b), a, b)

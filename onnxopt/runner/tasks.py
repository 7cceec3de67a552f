"""Describe a graph's nodes as tasks, and tell which of their operands are weights."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from onnx import TensorProto

from onnxopt.ir import Graph, Node, Tensor, Value
from onnxopt.ir.tensor import LARGE

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


@dataclass(frozen=True, eq=False, slots=True)
class Task:
    """A task is one node, with the values that it reads, also in subgraphs, and writes."""

    node: Node
    reads: tuple[Value, ...]  # each once
    writes: tuple[Value, ...]
    # The operands of a product that are transposed weights, and are read from before the Transpose.
    transposed: tuple[int, ...] = ()

    def operands(self) -> list[Value | None]:
        return _operands(self.node, self.transposed)


def task_of(node: Node, transposed: tuple[int, ...] = ()) -> Task:
    reads = dict.fromkeys(value for value in _operands(node, transposed) if value is not None)
    if node.subgraphs:
        reads.update(dict.fromkeys(node.reads()))
    return Task(node, tuple(reads), tuple(node.results()), transposed)


def _operands(node: Node, transposed: tuple[int, ...]) -> list[Value | None]:
    if not transposed:
        return node.inputs
    return [
        value.producer.operand(0) if value and value.producer and position in transposed else value
        for position, value in enumerate(node.inputs)
    ]


def tasks_of(graph: Graph) -> tuple[list[Task], set[Task]]:
    """Return all tasks of a graph, and those that depend on nothing but what the model stores."""
    stored = set(graph.initializers)
    tasks, derived = [], set()
    for node in graph.nodes():
        task = task_of(node, _transposed_weights(node, stored))
        tasks.append(task)
        if not node.subgraphs and stored.issuperset(task.reads):
            derived.add(task)
            stored.update(task.writes)
    return tasks, derived


def _transposed_weights(node: Node, stored: Collection[Value]) -> tuple[int, ...]:
    """Return the positions of a product's operands that are a Transpose of something stored."""
    if node.op not in ("MatMul", "Gemm"):
        return ()
    left, right = (value in stored and _swaps_matrix(value) for value in node.operands()[:2])
    # A vector on the right takes another form, so that operand's rank must be known.
    left &= node.op == "Gemm" or bool(node.operand(1).shape)
    return (0,) * left + (1,) * right


def _swaps_matrix(value: Value) -> bool:
    """Return whether the value is made by a Transpose of the last two axes."""
    node = value.producer
    if node is None or node.op != "Transpose" or value.dtype not in _FLOATS:
        return False
    axes = list(range(len(value.shape or ())))
    return len(axes) >= 2 and node.get("perm", axes[::-1]) == [*axes[:-2], axes[-1], axes[-2]]


def stored_tensor(value: Value) -> Tensor | None:
    """Return a constant, or the default of an input. A sparse one gives None."""
    tensor = value.const or value.stored
    return tensor if isinstance(tensor, Tensor) else None


def weight_of(value: Value) -> Tensor | None:
    """Return a stored tensor that is large enough to be mapped instead of compiled in."""
    tensor = stored_tensor(value)
    if tensor is None or tensor.nbytes < LARGE or tensor.dtype == TensorProto.STRING:
        return None
    return tensor


def last_uses(tasks: Sequence[Task], kept: Collection[Value]) -> Iterator[tuple[Value, ...]]:
    """Yield for each task, from the last to the first, the values that no later task reads."""
    seen = set(kept)
    for task in reversed(tasks):
        last = tuple([value for value in (*task.reads, *task.writes) if value not in seen])
        seen.update(last)
        yield last

"""Find the first tensor at which two models part. The runner can return any without a rebuild."""

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.runner.plan import make_plan
from onnxopt.runner.program import Program
from onnxopt.verification import model_spec
from onnxopt.verification.compare import Tolerance, difference
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.tensor_store import size_of

_MOST_TENSORS, _MOST_BYTES = 256, 64 * MIB  # at once


def first_difference(
    a: ModelSpec,
    b: ModelSpec,
    outputs: Sequence[str],
    feed: Mapping[str, Any],
    tolerance: Tolerance,
) -> tuple[str, str] | None:
    """The tensor's name, and the node of `b` that makes it. Tensors are matched by name."""
    model_spec.load(None)
    runners = [model_spec.runner_for(a), model_spec.runner_for(b)]
    first, second = (runner._program for runner in runners)
    makers = _makers(second, outputs, b.seeded)
    shared = [name for name in makers if name in first.values]
    # The first batch guesses that a tensor is as large as the inputs.
    largest = 1 + sum(map(size_of, feed.values()))
    while shared:
        # A second run would draw other numbers, and perhaps not as many in both models.
        step = len(shared) if b.seeded else min(1 + _MOST_BYTES // largest, _MOST_TENSORS)
        batch, shared = shared[:step], shared[step:]
        results = (model_spec.run_in(runner, batch, feed) for runner in runners)
        for name, expected, found in zip(batch, *results, strict=True):
            if difference(*comparable(expected, found), tolerance):
                return name, makers[name]
            largest = max(largest, size_of(expected))
    return None


def comparable(expected: Any, found: Any) -> tuple[Any, Any]:
    """A tensor keeps its name in float16."""
    if (getattr(expected, "dtype", None), getattr(found, "dtype", None)) != ("f4", "f2"):
        return expected, found
    return expected, found.astype("f4")


def _maker(node: Node) -> Node:
    """An output of a float16 model comes from a Cast, which is not what went wrong."""
    widens = node.op == "Cast" and node.operand(0).dtype == onnx.TensorProto.FLOAT16
    return (widens and not node.proto.name and node.operand(0).producer) or node


def _makers(program: Program, outputs: Sequence[str], seeded: bool) -> dict[str, str]:
    """In order, the tensors behind the outputs that are not random, with their nodes."""
    fetched = frozenset(program.values[name] for name in outputs)
    random: set[Value] = set()
    makers: dict[str, str] = {}
    for step in make_plan(program, fetched, frozenset()).steps():
        task = step.task
        draws = not seeded and task.node in program.impure and not domain_of(task.node)
        if draws or not random.isdisjoint(task.reads):
            random.update(task.writes)
        else:
            names = (program.names.get(value) for value in task.writes)
            makers.update((name, repr(_maker(task.node))) for name in names if name)
    return makers

"""Find the first tensor at which two models differ. The runner can fetch any tensor."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.ir.tensor import bits
from onnxopt.runner.plan import make_plan
from onnxopt.runner.program import Program
from onnxopt.verification import model_spec
from onnxopt.verification.compare import Tolerance, difference, is_float
from onnxopt.verification.inputs.dataflow import FLOATS
from onnxopt.verification.model_spec import ModelSpec
from onnxopt.verification.tensor_store import size_of

_MOST_TENSORS, _MOST_BYTES = 256, 64 * MIB  # at once


def first_mismatch(
    a: ModelSpec,
    b: ModelSpec,
    output: str,
    feed: Mapping[str, Any],
    tolerance: Tolerance,
) -> tuple[str, str] | None:
    """Return the first tensor that differs, matched by name, and the node of `b` that makes it."""
    model_spec.unload()
    runners = [model_spec.runner_for(a), model_spec.runner_for(b)]
    first, second = (runner._program for runner in runners)
    makers = _makers(second, output, b.seeded)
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
    """Widen `found` if it is a narrower float, since a narrowed tensor keeps its name."""
    floats = all(isinstance(x, np.ndarray) and is_float(x.dtype) for x in (expected, found))
    is_narrower = floats and found.itemsize < expected.itemsize
    return expected, found.astype(expected.dtype) if is_narrower else found


def _maker(node: Node) -> Node:
    """Return the node to blame. An unnamed Cast that only widens a float is never at fault."""
    if node.op != "Cast" or node.proto.name or (source := node.operand(0)).dtype not in FLOATS:
        return node
    widens = node.get("to") in FLOATS and bits(source.dtype) < bits(node.get("to"))
    return (widens and source.producer) or node


def _makers(program: Program, output: str, seeded: bool) -> dict[str, str]:
    """Return the tensors that lead to `output` and are not random, in order, with their nodes."""
    fetched = frozenset([program.values[output]])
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

"""Find the first tensor at which two models part. The runner can return any without a rebuild."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxopt.ir import Value
from onnxopt.runner.plan import make_plan
from onnxopt.runner.runner import Runner
from onnxopt.verification import subject
from onnxopt.verification.compare import Tolerance, difference
from onnxopt.verification.subject import Subject

_AT_ONCE = 128  # tensors


def first_difference(
    a: Subject, b: Subject, outputs: Sequence[str], feed: Mapping[str, Any], tolerance: Tolerance
) -> tuple[str, str] | None:
    """The tensor's name, and the node of `b` that makes it. Tensors are matched by name."""
    subject.load(None)
    runners = [Runner(each.source, op_library=each.op_libraries, cache_size=1) for each in (a, b)]
    first, second = (runner._program for runner in runners)
    fetched = frozenset(second.values[name] for name in outputs)
    random: set[Value] = set()
    makers: dict[str, str] = {}
    for step in make_plan(second, fetched, frozenset()).steps():
        task = step.task
        if (task.node in second.impure and "::" not in task.node.op) or random.intersection(
            task.reads
        ):
            random.update(task.writes)
        else:
            names = (second.names.get(value) for value in task.writes)
            makers.update((name, repr(task.node)) for name in names if name in first.values)
    shared = list(makers)
    feeds = [{n: x for n, x in feed.items() if _is_input(n, runner)} for runner in runners]
    for start in range(0, len(shared), _AT_ONCE):
        batch = shared[start : start + _AT_ONCE]
        results = (runner.run(batch, own) for runner, own in zip(runners, feeds, strict=True))
        for name, expected, found in zip(batch, *results, strict=True):
            if difference(expected, found, tolerance):
                return name, makers[name]
    return None


def _is_input(name: str, runner: Runner) -> bool:
    return runner._program.values.get(name) in runner._program.inputs

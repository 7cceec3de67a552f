"""Run two models side by side, once each, and pair the tensors that they share by name."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from onnxopt.analysis.effects import Effects
from onnxopt.common.errors import RunError
from onnxopt.ir import Graph, Node, Value
from onnxopt.ir.tensor import bits
from onnxopt.ops import groups
from onnxopt.runner.runner import Runner
from onnxopt.runner.tracing import Trace
from onnxopt.verification.inputs.dataflow import FLOATS
from onnxopt.verification.tensor_store import StoredTensors, TensorStore


class Pair(NamedTuple):
    name: str
    value: Value  # of the second model
    expected: Any
    found: Any


class Link(NamedTuple):
    """A link says what a node that has run has read and written."""

    node: Node
    reads: tuple[Value, ...]
    writes: tuple[Value, ...]


class Side:
    """A side is the run of one model towards its `outputs`, as a stream of named tensors."""

    def __init__(
        self,
        runner: Runner,
        outputs: Sequence[str],
        feed: Mapping[str, Any],
        seeded: bool,
        label: str,
    ) -> None:
        self._trace = trace = Trace(runner, outputs, feed)
        self._outputs, self._seeded, self._label = outputs, seeded, label
        self._effects, self._names = Effects(), defaultdict[Value, list[str]](list)
        for name, value in trace.program.values.items():
            self._names[value].append(name)
        self.names = set(outputs)  # of all that it may yield
        for value in (value for node in trace.nodes() for value in node.results()):
            if value.graph.owner is not None and value.name not in trace.program.values:
                self._names[value].append(value.name)
            self.names.update(self._names[value])
        self.links: list[Link] = []
        self.branches: set[Graph] = set()  # those that have run
        self.random: set[str] = set()  # the names that were left out, since chance decides them

    def __iter__(self) -> Iterator[tuple[str, Value, Any]]:
        trace, random = self._trace, set[Value]()
        given = set(trace.held)
        try:
            for step in trace:
                self.links.append(Link(step.node, step.reads, step.writes))
                self.branches.update([] if step.branch is None else [step.branch])
                # The steps of an If's branch tell for themselves.
                draws = step.branch is None and self._draws(step.node)
                if draws or not random.isdisjoint(step.reads):
                    random.update(step.writes)
                    self.random.update(name for value in step.writes for name in self._names[value])
                    continue
                for value in (value for value in step.writes if value in step.held):
                    yield from ((name, value, step.content(value)) for name in self._names[value])
        except RunError as error:
            raise RunError(f"in the {self._label} model, {error}") from None
        for name, value in zip(self._outputs, trace.fetched, strict=True):
            if value.producer is None or value in given:
                yield name, value, trace.result(value)

    def _draws(self, node: Node) -> bool:
        if self._effects.is_pure(node):
            return False
        if node.op in groups.RANDOM:
            return not self._seeded
        inner = (inner for graph in node.subgraphs for inner in graph.nodes())
        is_call = node.graph.model.callee(node) is not None
        return is_call or node.op == "Dropout" or any(map(self._draws, inner))


def pairs(first: Side, second: Side) -> Iterator[Pair]:
    """Yield the shared tensors in the second model's order.

    The first model runs only as far as the next pair needs. What it makes out of turn waits in a
    store, which is on disk but for a few MiB.
    """
    wanted, store = first.names & second.names, TensorStore()
    waiting: dict[str, StoredTensors] = {}
    ahead = iter(first)
    for name, value, found in second:
        if name in waiting:
            yield Pair(name, value, waiting.pop(name)[name], found)
        while name in wanted and name not in first.random and (made := next(ahead, None)):
            if made[0] in wanted:
                wanted.remove(made[0])
                if made[0] == name:
                    yield Pair(name, value, made[2], found)
                else:
                    waiting[made[0]] = store.put({made[0]: made[2]})
            del made
        del found


def maker(value: Value) -> Node | None:
    """Return the node to blame. An unnamed Cast that only widens a float is never at fault."""
    if (node := value.producer) is None or node.op != "Cast" or node.proto.name:
        return node
    source, to = node.operand(0), node.get("to")
    widens = source.dtype in FLOATS and to in FLOATS and bits(source.dtype) < bits(to)
    return (widens and source.producer) or node

"""Apply rules off a worklist, which always takes the node that comes first in the graph."""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from onnx import TensorProto

from onnxopt.analysis.discontinuities import in_front_of_steps
from onnxopt.analysis.refinement import refine
from onnxopt.common.errors import OnnxoptError, RuleError
from onnxopt.ir import Model, Node, Value
from onnxopt.ops import groups
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Replacement, Rule, Stage, explain
from onnxopt.rewrite.target import Target
from onnxopt.rewrite.trace import Trace

FIRST_OPSET = 7  # before it, broadcasting and many ops worked differently
_CARRIERS = groups.RESHAPING | {"Cast", "DequantizeLinear", "Transpose"}


class Driver:
    """One run of one stage.

    Each node meets the stage's rules for its op. A node that a rewrite has touched is inferred
    again, and first meets the `follow_ups`, which are for any op, and the earlier stages' rules.
    So where each link of a chain opens up the next, the whole chain takes a single run.
    """

    def __init__(
        self,
        rules: Iterable[Rule],
        stage: Stage,
        follow_ups: Sequence[Rule],
        target: Target,
        trace: Trace,
    ) -> None:
        self._target, self._trace = target, trace
        self._at_first: defaultdict[str, list[Rule]] = defaultdict(list)
        self._when_touched = defaultdict[str, list[Rule]](lambda: list(follow_ups))
        for rule in sorted((r for r in rules if r.stage <= stage), key=lambda r: r.stage):
            for op in rule.ops:
                self._when_touched[op].append(rule)
                self._at_first[op] += [rule] * (rule.stage == stage)
        self._heap: list[tuple[tuple[float, ...], int, Node]] = []
        self._is_touched: dict[Node, bool] = {}  # for each node in the heap
        self._tickets = itertools.count()
        self._brittle: set[Node] = set()  # where only exact rules apply

    def run(self, model: Model) -> int:
        """Returns the number of rewrites. Raises RuleError."""
        nodes = [node for node in model.all_nodes() if node.graph.opset >= FIRST_OPSET]
        self._push((node for node in nodes if self._at_first.get(node.op)), touched=False)
        if not self._heap:
            return 0
        self._brittle, start = in_front_of_steps(nodes), len(self._trace.steps)
        with _frozen(self._protected(nodes)):
            while self._heap and not self._trace.is_stopped:
                node = heapq.heappop(self._heap)[-1]
                touched = self._is_touched.pop(node)
                if node.is_removed or not node.is_used:
                    continue
                if touched:
                    self._push(reader for value in refine(node) for reader, _ in value.uses)
                if not node.frozen:
                    self._rewrite(
                        node, (self._when_touched if touched else self._at_first)[node.op]
                    )
        return len(self._trace.steps) - start

    def _push(self, nodes: Iterable[Node], touched: bool = True) -> None:
        for node in nodes:
            if node is node.graph.sink:
                self._push(filter(None, [node.graph.owner]))
                continue
            if node not in self._is_touched:
                heapq.heappush(self._heap, (_place(node), next(self._tickets), node))
            self._is_touched[node] = touched

    def _rewrite(self, node: Node, rules: list[Rule]) -> None:
        """Apply the first rule that matches."""
        builder, brittle = Builder(node, self._target), node in self._brittle
        for rule in (rule for rule in rules if rule.exact) if brittle else rules:
            start, tally = time.perf_counter(), self._trace.tallies[rule.name]
            try:
                matched = self._apply(rule, builder)
            except OnnxoptError:
                raise
            except Exception as error:
                cause = explain(error, rule.file)
                raise RuleError(
                    f"the rule {rule.name} fails on {node}: {cause}; --skip {rule.name} leaves "
                    "it out",
                    [rule.name],
                ) from error
            tally.seconds += time.perf_counter() - start
            if matched:
                tally.changes += 1
                self._trace.steps.append(rule.name)
                self._trace.refusals.pop((rule.name, node), None)
                self._brittle.update(builder.nodes if brittle else ())
                return
            if not builder.is_untouched:
                if builder.refusal is not None:
                    self._trace.refusals[rule.name, node] = builder.refusal
                builder.discard()
                builder = Builder(node, self._target)

    def _apply(self, rule: Rule, builder: Builder) -> bool:
        found = rule.apply(builder.root, builder)
        if found is None or not builder.is_allowed:
            return False
        replacements = _as_mapping(builder.root, found)
        if not any(old.uses for old in replacements):  # nothing would change
            return False
        readers = [reader for old in replacements for reader, _ in old.uses]
        relieved = builder.commit(replacements, rule.name)
        # A value that is down to one reader may now be absorbed by it.
        last = [next(iter(value.uses))[0] for value in relieved if 0 < len(value.uses) <= 2]
        self._push([*builder.nodes, *builder.moved, *readers, *last])
        return True

    def _protected(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that no rule may touch or match."""
        protected: dict[Node, None] = {}
        for node in nodes:
            # Runtimes fuse an op with the dequantization of its operands and what follows it.
            if node.op in groups.QUANTIZATION or (node in protected and node.op in _CARRIERS):
                protected[node] = None
                if node.op != "QuantizeLinear":
                    protected.update(dict.fromkeys(node.output.users()))
            if node.is_barrier:
                protected[node] = None
            # onnxruntime computes float16 in float32, and rounds wherever a node makes it do so.
            if self._target.exact and any(
                value.dtype == TensorProto.FLOAT16 for value in (*node.operands(), *node.results())
            ):
                protected[node] = None
        return [node for node in protected if not node.frozen]


def _place(node: Node) -> tuple[float, ...]:
    """Return a key that orders all nodes, with those of a subgraph just before its owner."""
    place: tuple[float, ...] = node.position, math.inf
    while (owner := node.graph.owner) is not None:
        node, place = owner, (owner.position, *place)
    return place


def _as_mapping(node: Node, found: Replacement) -> dict[Value, Value]:
    if isinstance(found, Value):
        found = {node.output: found}
    elif isinstance(found, list) and len(found) == len(node.outputs):
        found = {old: new for old, new in zip(node.outputs, found, strict=True) if old is not None}
    if not isinstance(found, dict) or not all(
        isinstance(value, Value) for pair in found.items() for value in pair
    ):
        raise TypeError(
            "a rule returns None, a value, a list with a value for each result, or a dict of "
            f"old and new values, and not {found!r}"
        )
    return found


@contextmanager
def _frozen(nodes: list[Node]) -> Iterator[None]:
    for node in nodes:
        node.frozen = True
    try:
        yield
    finally:
        for node in nodes:
            node.frozen = False

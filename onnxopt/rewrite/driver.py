"""Apply rules off a worklist, which always takes the node that comes first in the graph."""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum
from functools import cache
from operator import attrgetter

from onnx import TensorProto

from onnxopt.analysis.discontinuities import brittle_nodes
from onnxopt.analysis.inference import Inference
from onnxopt.analysis.refinement import refine
from onnxopt.common.errors import OutputError, RuleError
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ops import groups
from onnxopt.ops.facts import fact_key, fact_of
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Replacement, Rule, Stage, explain
from onnxopt.rewrite.target import Target
from onnxopt.rewrite.trace import Trace

_LONGEST_PATTERN = 5  # in nodes, from the root of a recomposition to its result
_WIDE = 32  # operands or results
_CARRIERS = groups.RESHAPING | {"Cast", "DequantizeLinear", "Transpose"}


class _Visit(IntEnum):
    """This says why a node is on the worklist. Each reason includes those before it."""

    FIRST = 0
    TOUCHED = 1  # by a rewrite
    STALE = 2  # and more may be known of its operands than when it was inferred


class Driver:
    """A driver makes one run of one stage.

    Each node meets the stage's rules for its op. A node that a rewrite has touched first meets
    the `follow_ups`, which are for any op, and the earlier stages' rules, with its facts up to
    date. So where each link of a chain opens up the next, the whole chain takes a single run.

    A wide node costs time at each visit. Where rewrites could ask for a visit for each of its
    operands, it waits until all other nodes have had their turn.
    """

    def __init__(
        self,
        rules: Iterable[Rule],
        stage: Stage,
        follow_ups: Sequence[Rule],
        target: Target,
        trace: Trace,
    ) -> None:
        self._stage, self._target, self._trace = stage, target, trace
        self._at_first: defaultdict[str, list[Rule]] = defaultdict(list)
        self._when_touched = defaultdict[str, list[Rule]](lambda: list(follow_ups))
        for rule in sorted((r for r in rules if r.stage <= stage), key=lambda r: r.stage):
            for op in rule.ops:
                self._when_touched[op].append(rule)
                self._at_first[op] += [rule] * (rule.stage == stage)
        self._heap: list[tuple[tuple[float, ...], int, Node]] = []
        self._visits: dict[Node, _Visit] = {}  # for each node on the worklist
        self._first_rules: dict[Node, list[Rule]] = {}
        self._waiting: set[Node] = set()
        self._inference = Inference(supposing=True)
        self._tickets = itertools.count()
        self._brittle: set[Node] = set()  # where only exact rules apply

    def run(self, model: Model, touches_all: bool = False) -> int:
        """Apply the rules, and return the number of rewrites. Raises RuleError."""
        roots = [root for root in model.roots() if root.opset >= BROADCASTING_OPSET]
        nodes = [node for root in roots for node in root.all_nodes()]
        self._first_rules = self._match_up(nodes)
        if not (chosen := nodes if touches_all else self._first_rules):
            return 0
        self._visits = dict.fromkeys(chosen, _Visit.TOUCHED if touches_all else _Visit.FIRST)
        # These would make the heap as large as the graph, and each step on it slower.
        ahead = sorted(chosen, key=attrgetter("place"), reverse=True)
        self._brittle, start = brittle_nodes(nodes), len(self._trace.steps)
        with _frozen(self._protected(nodes)):
            while self._visits and not self._trace.is_stopped:
                if ahead and not (self._heap and self._heap[0][0] < ahead[-1].place):
                    node, has_waited = ahead.pop(), False
                else:
                    place, _, node = heapq.heappop(self._heap)
                    has_waited = place[0] == math.inf
                visit = self._visits.pop(node)
                if not node.is_removed and node.is_used:
                    self._visit(node, visit, has_waited)
        return len(self._trace.steps) - start

    def _match_up(self, nodes: list[Node]) -> dict[Node, list[Rule]]:
        """Return the stage's rules for each node that has any, given the ops in front of it."""

        @cache
        def rules_for(op: str, *sources: str) -> list[Rule]:
            rules = self._at_first[op]
            return [r for r in rules if not r.behind or any(op in r.behind for op in sources)]

        ops = {op for op, rules in self._at_first.items() if rules}
        found = {}
        for node in (node for node in nodes if node.op in ops):
            sources = [value.producer.op for value in node.inputs if value and value.producer]
            if rules := rules_for(node.op, *sources):
                found[node] = rules
        return found

    def _visit(self, node: Node, visit: _Visit, has_waited: bool) -> None:
        if visit is _Visit.STALE:
            for value in refine(node, self._inference):
                self._push(value.users(), _Visit.STALE)
        if visit and not has_waited and self._extends_wide_node(node):
            self._waiting.add(node)
            self._push([node], _Visit.TOUCHED, waits=True)
        elif not node.frozen:
            self._waiting.discard(node)
            self._rewrite(node, self._when_touched[node.op] if visit else self._first_rules[node])

    def _push(self, nodes: Iterable[Node], visit: _Visit, waits: bool = False) -> None:
        for node in nodes:
            if node is node.graph.sink:
                self._push(filter(None, [node.graph.owner]), visit, waits)
            elif node in self._visits:
                self._visits[node] = max(self._visits[node], visit)
            else:
                self._visits[node] = visit
                place = (math.inf, *node.place) if waits else node.place
                heapq.heappush(self._heap, (place, next(self._tickets), node))

    def _extends_wide_node(self, node: Node) -> bool:
        """Return whether a rule might copy all operands of a wide node, to add this node's."""
        if node.op != "Concat":
            return False
        sources = (value.producer for value in node.operands() if len(value.uses) == 1)
        return any(
            source and source.op == node.op and (_is_wide(source) or source in self._waiting)
            for source in sources
        )

    def _rewrite(self, node: Node, rules: list[Rule]) -> None:
        """Apply the first rule that matches."""
        builder, brittle = Builder(node, self._target), node in self._brittle
        tallies, start = self._trace.tallies, time.perf_counter()
        for rule in [rule for rule in rules if rule.exact] if brittle else rules:
            try:
                found = rule.apply(node, builder)
                matched = found is not None and self._commit(found, builder, rule.name)
            except (RuleError, OutputError):
                raise
            except Exception as error:
                cause = explain(error, rule.file)
                raise RuleError(
                    f"the rule {rule.name} fails on {node}: {cause}; --skip {rule.name} leaves "
                    "it out",
                    [rule.name],
                ) from error
            tally, end = tallies[rule.name], time.perf_counter()
            tally.seconds, start = tally.seconds + end - start, end
            if matched:
                tally.changes += 1
                self._trace.steps.append(rule.name)
                self._trace.built[rule.name].update(new.op for new in builder.nodes)
                self._trace.refusals.pop((rule.name, node), None)
                self._brittle.update(builder.nodes if brittle else ())
                return
            if not builder.is_untouched:
                if builder.refusal is not None:
                    self._trace.refusals[rule.name, node] = builder.refusal
                builder.discard()
                builder = Builder(node, self._target)

    def _commit(self, found: Replacement, builder: Builder, name: str) -> bool:
        if not builder.is_allowed:
            return False
        replacements = as_mapping(builder.root, found)
        if not any(old.uses for old in replacements):  # nothing would change
            return False
        readers = {old: old.users() for old in replacements}
        relieved = builder.commit(replacements, name)
        self._push(builder.nodes, _Visit.STALE)
        # Of a branch's nodes, only those that read a result from outside have new neighbours.
        inside = {None, *builder.moved}
        edge = (n for n in builder.moved if any(v.producer not in inside for v in n.operands()))
        self._push(edge, _Visit.TOUCHED)
        for old, new in replacements.items():
            is_alike = new.const is None and fact_key(fact_of(new)) == fact_key(fact_of(old))
            self._push(readers[old], _Visit.TOUCHED if is_alike else _Visit.STALE)
            if self._stage > Stage.SIMPLIFY:
                self._push(_feeding_only(readers[old]), _Visit.TOUCHED)
        for value in relieved:
            if 0 < len(value.uses) <= 2:  # its last reader may now absorb it
                reader = next(iter(value.uses))[0]
                self._push([reader], _Visit.TOUCHED, _is_wide(reader) or bool(reader.subgraphs))
        return True

    def _protected(self, nodes: list[Node]) -> list[Node]:
        """Return the nodes that no rule may touch or match."""
        protected: dict[Node, None] = {}
        for node in nodes:
            # Runtimes fuse an op with the dequantization of its operands and what follows it.
            if node.op in groups.QUANTIZATION or (node in protected and node.op in _CARRIERS):
                protected[node] = None
                if node.op not in groups.QUANTIZING:
                    protected.update((user, None) for x in node.results() for user in x.users())
            if node.op == "Reshape" and node.is_barrier:
                protected[node] = None
            # onnxruntime computes float16 in float32, and rounds wherever a node makes it do so.
            if self._target.exact and any(
                value.dtype == TensorProto.FLOAT16 for value in (*node.operands(), *node.results())
            ):
                protected[node] = None
        return [node for node in protected if not node.frozen]


def _feeding_only(nodes: list[Node]) -> list[Node]:
    """Return the nearby nodes that feed little but these, since a pattern may start at one."""
    found: list[Node] = []
    for _ in range(_LONGEST_PATTERN):
        operands = (value for node in nodes if len(node.inputs) <= 3 for value in node.operands())
        sources = (value.producer for value in operands if len(value.uses) <= 2)
        nodes = [n for n in dict.fromkeys(sources) if n and not _is_wide(n) and not n.subgraphs]
        found += nodes
    return found


def _is_wide(node: Node) -> bool:
    return len(node.inputs) + len(node.outputs) > _WIDE


def as_mapping(node: Node, found: Replacement) -> dict[Value, Value]:
    """Return the new value for each old one, from what a rule has returned for the node."""
    if isinstance(found, Value):
        found = {node.output: found}
    elif isinstance(found, list) and len(found) == len(node.outputs):
        found = {old: new for old, new in zip(node.outputs, found, strict=True) if old is not None}
    elif isinstance(found, list) and len(found) == len(node.results()):
        found = dict(zip(node.results(), found, strict=True))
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

"""Give every value its dtype, its shape and, if it is small, its items, in one walk.

Only what onnxruntime enforces is trusted: the ranks and fixed dims of the main graph's inputs. All
else is derived, since exporters leave stale `value_info` behind and reuse the names of dims. A fact
holds for every input on which the model runs at all.
"""

from collections.abc import Sequence
from functools import reduce

from onnxopt.analysis.calls import Calls
from onnxopt.analysis.input_dims import InputDims
from onnxopt.common.text import one_line
from onnxopt.ir import Graph, Model, Node, Tensor, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Dim
from onnxopt.ir.schemas import NEWEST_OPSET
from onnxopt.ops.facts import (
    CannotRunError,
    Fact,
    fact_of,
    is_static,
    record,
    record_constant,
    single_item,
)
from onnxopt.ops.standard import fact_from_type, facts_from_onnx, fixed_sizes, without_dims
from onnxopt.ops.table import op_info

_DTYPES = range(2**31)
_HIGHEST_RANK = 64  # as in numpy; a chain of Gathers can double the rank with each node
_MOST_RESTARTS = 6
_MOST_PASSES = 4  # through a loop, before all its carried sizes count as changing
_RANK = -1  # stands among the axes that change, if the rank does
_LOOKAHEAD = 100  # nodes


class _LearnedError(Exception):
    """More is known of an input dim now, which may simplify what came before."""


def infer_model(
    model: Model, inputs: InputDims | None = None, *, for_rewriting: bool = False
) -> "Inference":
    """Give every value its facts.

    `inputs` keeps what is known of the input dims from one walk to the next, since a rewrite may
    remove the node that showed it. Facts `for_rewriting` also hold where an input that is
    declared a scalar is fed as [1], which onnxruntime allows and no declared type could express.
    """
    inference = Inference(inputs)
    inference.main_graph(model.graph, for_rewriting and not model.trusts_dim_names)
    for function in model.functions.values():
        inference.body(function, [])
    return inference


def infer_each_part(model: Model) -> None:
    """Infer facts that rest on no later node, and so hold for any cut of the main graph."""
    Inference(supposing=True).parts_of(model.graph)


class Inference:
    """An inference records the facts of a graph's values, or those of one node's results.

    It may rule out a branch of an If because the nodes behind the If would fail on its results,
    unless it is only `supposing`.
    """

    def __init__(self, inputs: InputDims | None = None, *, supposing: bool = False) -> None:
        self.taken: dict[Node, Graph] = {}  # the Ifs that can only ever take that one branch
        self.errors: dict[str, str] = {}  # by op, what a faulty shape rule has raised
        self.failing: set[Node] = set()  # on every input
        self._certain = False  # whether the current node runs whenever the model does
        self._supposing = supposing
        self._inputs = inputs or InputDims()
        self._restarts = _MOST_RESTARTS
        self._shallow: Node | None = None
        self._calls = Calls()
        # The state of the outermost Loop: the number of the current pass through it, the axes of
        # carried values that change, and how often a pass has supposed too much.
        self._pass = self._surprises = 0
        self._changing: dict[Value, set[int]] = {}

    def main_graph(self, graph: Graph, doubts_scalars: bool) -> None:
        """Infer the main graph, and start again when a node shows more about an input dim."""
        while True:
            self._certain, facts = True, self._inputs.facts(graph)
            if doubts_scalars:
                facts = [Fact(f.dtype, single=True) if f.shape == [] else f for f in facts]
            try:
                self._graph(graph, facts)
            except _LearnedError:
                continue
            self._certain = False
            return

    def parts_of(self, graph: Graph) -> None:
        """Infer the main graph, without concluding anything about its inputs from its nodes."""
        self._graph(graph, self._inputs.facts(graph))

    def require(self, dim: Dim, lower_bound: int) -> None:
        if self._certain:
            self._restart_if(self._inputs.raise_bound(dim, lower_bound))

    def require_equal(self, a: Dim, b: Dim) -> None:
        if self._certain and a != b:
            self._restart_if(self._inputs.equate(a, b))

    def _restart_if(self, learned: bool) -> None:
        if learned and self._restarts:
            self._restarts -= 1
            raise _LearnedError

    def body(self, graph: Graph, inputs: Sequence[Fact]) -> bool:
        """Infer a graph that may or may not run. Returns whether it can."""
        certain, self._certain = self._certain, False
        runs = self._graph(graph, inputs)
        self._certain = certain
        return runs

    def _graph(self, graph: Graph, inputs: Sequence[Fact]) -> bool:
        for value in graph.initializers:
            if value.const is not None:
                record_constant(value)
            else:
                dense = value.stored if isinstance(value.stored, Tensor) else None
                record(value, Fact(dense.dtype, dense.shape) if dense else Fact())
        for position, value in enumerate(graph.inputs):
            record(value, inputs[position] if position < len(inputs) else _declared(value))
        return all([self.node(node) for node in graph.nodes()])  # noqa: C419 (visit them all)

    def again(self, node: Node) -> None:
        """Infer a node whose branches, if it is an If, have been kept up to date."""
        self._shallow = node
        self.node(node)
        self._shallow = None

    def node(self, node: Node) -> bool:
        """Record facts for the node's results. Returns False if it fails on every input."""
        runs = True
        try:
            found = self._facts(node)
        except CannotRunError:
            found, runs = [], False
        except (IndexError, ValueError, OverflowError):
            found = []  # an invalid node is onnxruntime's to report
        except TypeError as error:  # knowing less is still right, so the run goes on
            found, self.errors[node.op] = [], f"{node}: {one_line(error)}"
        if not runs:
            self.failing.add(node)
        elif self.failing:
            self.failing.discard(node)
        facts = [found] if isinstance(found, Fact) else found
        for position, value in enumerate(node.outputs):
            if value is not None:
                fact = facts[position] if position < len(facts) else Fact()
                if fact.dtype not in _DTYPES:  # from an attribute, which is wider than a dtype
                    fact = Fact()
                if fact.shape and not _is_possible(fact.shape):
                    fact = Fact(fact.dtype)
                if not fact.dtype and fact.container is None and fact.shape is None:
                    fact = _declared(value)
                record(value, fact)
        return runs

    def _facts(self, node: Node) -> Fact | list[Fact]:
        if node.frozen and not _is_understood(node):
            for subgraph in node.subgraphs:
                self.body(subgraph, [])
            return []
        if rule := op_info(node).infer:
            found = rule(node, self)
            return facts_from_onnx(node) if found is None else found
        if node.op == "If" and len(node.subgraphs) == 2:
            return self._if(node)
        if node.op == "Loop" and node.subgraphs and len(node.inputs) >= 2:
            return self._loop(node)
        if node.op == "Scan" and node.subgraphs and node.graph.opset >= 9:
            return self._scan(node)
        for subgraph in node.subgraphs:
            self.body(subgraph, [])
        if (function := node.graph.model.callee(node)) is not None:
            return self._call(node, function)
        return [] if node.subgraphs else facts_from_onnx(node)

    def _if(self, node: Node) -> list[Fact]:
        branches = [node.subgraph("else_branch"), node.subgraph("then_branch")]
        if node is self._shallow:
            possible = [branch for branch in branches if self.failing.isdisjoint(branch.nodes())]
        else:
            possible = [branch for branch in branches if self.body(branch, [])]
        possible = [branch for branch in open_branches(node) if branch in possible]
        self.taken.pop(node, None)
        if not possible:
            raise CannotRunError
        if len(possible) == 2 and not self._supposing and _ranks_differ(*possible):
            # TorchScript writes squeeze(x, axis) so. What follows often accepts only one rank.
            possible = [x for x in possible if self._could_follow(node, x)] or possible
        if len(possible) == 1:
            self.taken[node] = possible[0]
        outputs = zip(*(branch.outputs for branch in possible), strict=True)
        return [_either([*map(fact_of, values)]) for values in outputs]

    def _could_follow(self, node: Node, branch: Graph) -> bool:
        """Return whether the next nodes can run on this branch's results, by inferring them."""
        for value, result in zip(node.outputs, branch.outputs, strict=True):
            if value is not None:
                record(value, fact_of(result))
        certain, self._certain, self._supposing = self._certain, False, True
        runs, left = True, _LOOKAHEAD
        try:
            while runs and left and (node := node.next) is not node.graph.sink:
                runs, left = self.node(node), left - 1
        finally:
            self._certain, self._supposing = certain, False
        return runs

    def _loop(self, node: Node) -> list[Fact]:
        """Weaken what is supposed of the carried values until a pass through the body keeps it.

        Only the outermost Loop repeats, and it does so for all the loops in it at once.
        """
        if self._pass:
            return self._loop_once(node)
        try:
            while True:
                self._pass, surprises = self._pass + 1, self._surprises
                facts = self._loop_once(node)
                if self._surprises == surprises:
                    return facts
        finally:
            self._pass, self._changing = 0, {}

    def _loop_once(self, node: Node) -> list[Fact]:
        body, starts = node.subgraphs[0], [node.operand(i) for i in range(2, len(node.inputs))]
        formals, outputs = body.inputs[2 : 2 + len(starts)], body.outputs[1:]
        carried = [self._carried(*pair) for pair in zip(starts, formals, strict=True)]
        self.body(body, [*map(_control, body.inputs[:2]), *carried])
        facts = []
        for before, formal, after in zip(carried, formals, outputs[: len(starts)], strict=True):
            facts.append(fact := _common(before, _stateless(fact_of(after))))
            if fact.shape != before.shape:
                axes = (axis for axis, size in enumerate(fact.shape or ()) if size is None)
                self._changing.setdefault(formal, set()).update(axes if fact.shape else [_RANK])
                self._surprises += 1
        trips = trip_count(node)
        return [*facts, *(_stacked(value, trips) for value in outputs[len(starts) :])]

    def _carried(self, start: Value, formal: Value) -> Fact:
        """Return what is supposed of a carried value on every trip."""
        fact, changing = _stateless(fact_of(start)), self._changing.get(formal, ())
        # Values that pass a change on to each other would take a pass for each.
        if fact.shape is None or _RANK in changing or self._pass > 2 * _MOST_PASSES:
            return fact._replace(shape=None)
        kept = (self._pass <= _MOST_PASSES and i not in changing for i in range(len(fact.shape)))
        sizes = zip(fact.shape, kept, strict=True)
        return fact._replace(shape=tuple(size if is_kept else None for size, is_kept in sizes))

    def _scan(self, node: Node) -> list[Fact]:
        body, operands = node.subgraphs[0], node.operands()
        count = len(operands) - node.get("num_scan_inputs")
        states = [_stateless(fact_of(value)) for value in operands[:count]]
        axes = node.get("scan_input_axes") or [0] * (len(operands) - count)
        slices, trips = [], None
        for value, axis in zip(operands[count:], axes, strict=True):
            shape = None if value.shape is None else list(value.shape)
            if shape is not None:
                trips = shape.pop(axis)
            slices.append(Fact(value.dtype, shape))
        self.body(body, states + slices)
        axes = node.get("scan_output_axes") or [0] * (len(body.outputs) - count)
        scanned = zip(body.outputs[count:], axes, strict=True)
        return [*states, *(_stacked(value, trips, axis) for value, axis in scanned)]

    def _call(self, node: Node, function: Graph) -> list[Fact]:
        def infer(inputs: Sequence[Fact]) -> bool:
            # What fails in one call, or is its only branch, need not be so in the others.
            surprises, failing, taken = self._surprises, self.failing, self.taken
            self.failing, self.taken = set(), {}
            try:
                self.body(function, inputs)
            finally:
                self.failing, self.taken = failing, taken
            return self._surprises == surprises

        return self._calls.facts(node, function, infer, self._supposing)


def _is_possible(shape: Sequence[Dim | None]) -> bool:
    for dim in shape:
        if isinstance(dim, int) and not 0 <= dim < 2**63:
            return False
    return len(shape) <= _HIGHEST_RANK


def open_branches(node: Node) -> list[Graph]:
    """Return the branches that an If's condition allows, the else branch first."""
    branches = [node.subgraph("else_branch"), node.subgraph("then_branch")]
    condition = single_item(node.operand(0))
    return [branches[condition]] if isinstance(condition, int) else branches


def _is_understood(node: Node) -> bool:
    """Return whether a frozen node's op is known, and its attributes are bound for this call."""
    if node.graph.opset > NEWEST_OPSET or not node.outputs:
        return False
    return not any(attribute.ref_attr_name for attribute in node.attributes.values())


def _declared(value: Value) -> Fact:
    """Return a value's declared dtype, which unlike a declared shape does not go stale."""
    if value.info is None or value.graph.lineage()[-1] is not value.graph.model.graph:
        return Fact()
    return _stateless(fact_from_type(value.info.type, lambda _: None))._replace(shape=None)


def _control(value: Value) -> Fact:
    """Return the facts of a Loop's counter or condition, which has its declared shape."""
    declared = fixed_sizes(value.info)
    return _declared(value)._replace(shape=declared if declared in ([], [1]) else None)


def trip_count(loop: Node) -> Dim | None:
    """Return a Loop's number of trips, if it is known and nothing else ends the Loop."""
    body, limit = loop.subgraphs[0], loop.input(0)
    again = body.outputs[0]
    if again.producer is not None and again.producer.op == "Identity":
        again = again.producer.operand(0)
    conditions = filter(None, (loop.input(1), None if again is body.inputs[1] else again))
    return single_item(limit) if all(single_item(x) == 1 for x in conditions) else None


def _stacked(value: Value, trips: Dim | None, axis: int = 0) -> Fact:
    """Return the facts of a scan output. With no trip at all, its shape is up to the runtime."""
    if not isinstance(trips, int) or trips <= 0 or not is_static(value.shape):
        return Fact(value.dtype)
    axis = from_front(axis, len(value.shape) + 1)
    return Fact(value.dtype, (*value.shape[:axis], trips, *value.shape[axis:]))


def _stateless(fact: Fact) -> Fact:
    """Return the part of a fact that holds for a value which changes from trip to trip."""
    container = fact.container and without_dims(fact.container)
    return Fact(fact.dtype, fact.shape, None, container)


def _ranks_differ(first: Graph, second: Graph) -> bool:
    return any(
        a.shape is not None and b.shape is not None and len(a.shape) != len(b.shape)
        for a, b in zip(first.outputs, second.outputs, strict=True)
    )


def _either(branches: list[Fact]) -> Fact:
    """Return the fact of an If's result. A size that differs is at most the larger of the two."""
    fact = reduce(_common, branches)
    if fact.shape is None:
        return fact
    shape = list(fact.shape)
    for axis, sizes in enumerate(zip(*(branch.shape or () for branch in branches), strict=True)):
        if shape[axis] is None:
            highs = (dims.MOST if size is None else dims.bounds(size)[1] for size in sizes)
            shape[axis] = dims.symbol(high=min(max(highs), dims.MOST))
    return fact._replace(shape=tuple(shape))


def _common(first: Fact, second: Fact) -> Fact:
    """Return what two alternative facts have in common."""
    shape = items = container = None
    if first.shape is not None and second.shape is not None:
        if len(first.shape) == len(second.shape):
            shape = tuple(
                a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)
            )
        if first.items is not None and second.items is not None and first.shape == second.shape:
            items = first.items if first.items.tolist() == second.items.tolist() else None
    if first.container is not None and second.container is not None:
        a, b = without_dims(first.container), without_dims(second.container)
        container = a if a == b else None
    # An optional in one branch may be a plain tensor in the other.
    dtype = 0 if first.container or second.container else first.dtype or second.dtype
    return Fact(dtype, shape, items, container)

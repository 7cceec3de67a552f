"""Count a whole model's multiply-adds at given input shapes.

Where a size depends on the data and no run has shown it, a count is a range.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from onnxopt.analysis.calls import attributes_of
from onnxopt.analysis.costs import multiply_adds
from onnxopt.analysis.inference import Inference, trip_count
from onnxopt.analysis.input_dims import InputDims
from onnxopt.ir import Graph, Model, Node, Value, dims
from onnxopt.ir.constants import constant_of
from onnxopt.ir.dims import Atom, Bound, Dim
from onnxopt.ops import groups
from onnxopt.ops.costs import no_product, second_factor
from onnxopt.ops.facts import Fact, fact_key, fact_of, items_of, record, record_constant
from onnxopt.ops.table import op_info
from onnxopt.runner.sizes import Sizes, own_symbols

Shapes = Mapping[str, Sequence[int]]
# It runs the model, and returns those of the named tensors that it could compute.
Observer = Callable[[list[str]], Mapping[str, Any]]

_NO_BOUND = 2**50  # a bound beyond this stems only from the range of int64
_MOST_VISITS = 200_000  # of nodes in the bodies of functions, whose calls may nest exponentially


class Amount(NamedTuple):
    """An amount is the least and the most multiply-adds of some nodes, and the first one's name."""

    low: int = 0
    high: Bound = 0
    nodes: int = 0
    first: str = ""

    def plus(self, other: "Amount") -> "Amount":
        sums = self.low + other.low, self.high + other.high, self.nodes + other.nodes
        return Amount(*sums, self.first or other.first)


class Kind(NamedTuple):
    """Nodes are alike if they have the same op, and factors of the same shapes."""

    op: str
    shapes: str


Amounts = dict[Kind, Amount]


class Arithmetic(NamedTuple):
    amounts: Amounts
    runs: bool = True  # false if a node cannot take the shapes that reach it
    is_observed: bool = False  # whether a run had to show some sizes


def total(amounts: Iterable[Amount]) -> Amount:
    found = Amount()
    for amount in amounts:
        found = found.plus(amount)
    return found


def may_multiply(model: Model) -> bool:
    """Return whether any node has a product, or is of an op that may have one."""
    others = (node for node in model.all_nodes() if op_info(node).cost is not no_product)
    return any(op_info(node).cost or model.callee(node) is None for node in others)


def count_arithmetic(model: Model, shapes: Shapes, observe: Observer | None = None) -> Arithmetic:
    """Count the model for inputs of these shapes, and leave it as it was."""
    if not may_multiply(model):
        return Arithmetic({})
    graph, inference, sizes = model.graph, _Inference(), Sizes()
    declared = zip(graph.inputs, InputDims().facts(graph), strict=True)
    inputs = [f._replace(shape=shapes.get(v.name, f.shape)) if f.dtype else f for v, f in declared]
    with _on_loan(model):
        runs = inference.body(graph, inputs)
        amounts = (counter := _Counter(inference, sizes)).graph(graph)
        if observe is not None and (sources := _sources(graph, counter.wanted)):
            for name, content in observe(list(sources)).items():
                sizes.learn(sources[name], content)
            amounts = _Counter(inference, sizes).graph(graph)
    return Arithmetic(amounts, runs, bool(sizes.symbols))


@contextmanager
def _on_loan(model: Model) -> Iterator[None]:
    """Let inference read the Constant nodes, and afterwards give each value its old facts."""
    values = [value for graph in model.scopes() for value in graph.values()]
    known = {v: fact_of(v) for v in values if v.dtype or v.container or v.shape is not None}
    made = [value for value in values if value.producer and value.producer.op == "Constant"]
    for value in made:
        value.const = constant_of(value)
    try:
        yield
    finally:
        for value in made:
            value.const = None
        for value in values:
            record(value, known.get(value, Fact()))


def _sources(graph: Graph, wanted: set[Atom]) -> dict[str, Value]:
    """Return the first tensors of the main graph that show the wanted symbols, by name."""
    left, sources = set(wanted), {}
    results = (value for node in graph.nodes() for value in node.results())
    for value in (*graph.inputs, *results) if left else ():
        if shown := left.intersection(own_symbols(value)):
            sources[value.name], left = value, left - shown
    return sources


class _Inference(Inference):
    def node(self, node: Node) -> bool:
        """Infer a node, and note that it selects no more elements than its first operand has."""
        if node.op == "Constant" and node.output.const is not None:
            record_constant(node.output)
            return True
        serial, runs = dims.next_serial(), super().node(node)
        if node.op in groups.SELECTING and (shape := node.operand(0).shape) is not None:
            most = max(1, dims.bounds(dims.product(shape))[1])
            for atom in (atom for value in node.results() for atom in own_symbols(value)):
                atom.high = min(atom.high, most) if atom.serial > serial else atom.high
        return runs


class _Counter:
    def __init__(self, inference: Inference, sizes: Sizes) -> None:
        self._inference, self._sizes = inference, sizes
        self._calls: dict[Hashable, Amounts] = {}
        self._visits = 0
        self._atoms: dict[Atom, int | None] = {}
        self.wanted: set[Atom] = set()  # the symbols that the count lacks

    def graph(self, graph: Graph) -> Amounts:
        amounts: Amounts = {}
        for node in graph.nodes():
            for kind, amount in self._node(node).items():
                amounts[kind] = amounts.get(kind, Amount()).plus(amount)
        return amounts

    def _node(self, node: Node) -> Amounts:
        if node.op == "If" and len(node.subgraphs) == 2:
            return self._if(node)
        function = None if op_info(node).cost else node.graph.model.callee(node)
        if function is not None and self._visits < _MOST_VISITS and not node.subgraphs:
            return self._call(node, function)
        if node.op in ("Loop", "Scan", "SequenceMap") and node.subgraphs:
            body = self.graph(node.subgraphs[0])
            return _repeated(body, *self._trips(node)) if body else {}
        if not node.subgraphs and (cost := multiply_adds(node)) == 0:
            return {}
        low, high = self._range(None if node.subgraphs else cost)
        name = node.proto.name or next((value.name for value in node.results()), "")
        shapes = " x ".join(
            map(self._shape_text, filter(None, [node.input(0), second_factor(node)]))
        )
        return {Kind(node.op, shapes): Amount(low, high, 1, str(name))}

    def _if(self, node: Node) -> Amounts:
        """Count the branch that runs, or else the heavier one as an upper bound."""
        if (branch := self._inference.taken.get(node)) is not None:
            return self.graph(branch)
        branches = [self.graph(node.subgraph(name)) for name in ("else_branch", "then_branch")]
        if not any(branches):
            return {}
        low, high = self._range(_only_item(node.input(0)))
        if low == high:
            return branches[bool(low)]
        return _repeated(max(branches, key=lambda amounts: total(amounts.values()).high), 0, 1)

    def _trips(self, node: Node) -> tuple[int, Bound]:
        if node.op == "Scan" and node.graph.opset >= 9:
            scanned = node.input(max(len(node.inputs) - node.get("num_scan_inputs", 0), 0))
            axis = (node.get("scan_input_axes") or [0])[0]
            return self._range(next(iter(((scanned and scanned.shape) or ())[axis:]), None))
        if node.op != "Loop" or len(node.inputs) < 2:
            return 0, math.inf
        low, high = self._range(_only_item(node.input(0)))
        if trip_count(node) is not None:
            return low, high
        starts = node.input(1) is None or self._range(_only_item(node.input(1)))[0]
        return int(bool(starts and (low or node.input(0) is None))), high

    def _call(self, call: Node, function: Graph) -> Amounts:
        given = attributes_of(call, function)
        inputs = [Fact() if value is None else fact_of(value) for value in call.inputs]
        attributes = ((name, a.SerializeToString()) for name, a in given.items())
        if (key := (function, *attributes, *map(fact_key, inputs))) not in self._calls:
            self._visits += len(nodes := function.all_nodes())
            for node in (referring := [node for node in nodes if node.frozen]):
                node.bind_attributes(given)
            self._inference.body(function, inputs)
            self._calls[key] = self.graph(function)
            for node in referring:
                node.bind_attributes(None)
        return self._calls[key]

    def _range(self, dim: Dim | None) -> tuple[int, Bound]:
        if dim is None:
            return 0, math.inf
        size = dims.evaluate(dim, self._symbol, self._atoms)
        if size is not None:
            return max(size, 0), max(size, 0)
        low, high = dims.bounds(dim)
        return int(max(low, 0)), max(high, 0) if high < _NO_BOUND else math.inf

    def _symbol(self, atom: Atom) -> int | None:
        self.wanted.add(atom)
        return self._sizes.symbols.get(atom)

    def _shape_text(self, value: Value) -> str:
        sizes = (dims.evaluate(dim, self._sizes.symbols.get, {}) for dim in value.shape or ())
        text = ",".join("?" if size is None else str(size) for size in sizes)
        return "[...]" if value.shape is None else f"[{text}]"


def _only_item(value: Value | None) -> Dim | None:
    items = None if value is None else items_of(value)
    return items.item() if items is not None and items.size == 1 else None


def _repeated(amounts: Amounts, least: int, most: Bound) -> Amounts:
    return {
        kind: amount._replace(low=amount.low * least, high=amount.high and amount.high * most)
        for kind, amount in (amounts.items() if most else ())
    }

"""Rewrite all nodes that have a tensor of too many axes, and find those that still may."""

import math
from collections.abc import Callable, Iterator

from onnxopt.common.errors import TargetError
from onnxopt.common.text import unmet
from onnxopt.fitting.rank.nodes import REBUILDS, shape_of
from onnxopt.fitting.rank.views import SizeSources, StandIn, Views
from onnxopt.ir import Graph, Model, Node, Value
from onnxopt.ir.arguments import argument
from onnxopt.ops import groups
from onnxopt.ops.forms import NoFormError
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.replacing import prune
from onnxopt.rewrite.target import Target

_LOWEST_OPSET = 7  # before which ops broadcast in another way
# No result of these has more axes than one of their operands.
_NOT_RISING = {*REBUILDS, *groups.POOLS, *groups.PRODUCTS, "ConvTranspose", "Resize"} - {
    *("ConstantOfShape", "Expand", "Flatten", "Gather", "GatherND", "Reshape", "Unsqueeze")
}


def limit_rank(model: Model, context: Context) -> int:
    """Merge neighbouring axes until no tensor has more than --max-rank, or raise TargetError."""
    limiter = _Limiter(context.target)
    limiter.walk(model.graph)
    if limiter.offenders:
        reason = unmet("--max-rank", limiter.offenders)
        raise TargetError(f"nothing was written: {reason}", limiter.offenders)
    prune([*limiter.stand_ins, *limiter.stand_ins.values()])
    for builder in reversed(limiter.builders):
        builder.discard()
    return len(limiter.builders)


class _Limiter:
    """A limiter rebuilds the nodes in order, and lists those that it cannot as `offenders`."""

    def __init__(self, target: Target) -> None:
        assert target.max_rank is not None
        self._target, self._limit, self._sources = target, target.max_rank, SizeSources()
        self.stand_ins: dict[Value, Value] = {}
        self.offenders: list[str] = []
        self.builders: list[Builder] = []

    def _is_high(self, value: Value) -> bool:
        return len(value.shape or ()) > self._limit

    def walk(self, graph: Graph) -> None:
        for role, values in (("input", graph.inputs), ("output", graph.outputs)):
            self.offenders += [
                f"{role} {value.name!r} of {len(shape_of(value))} axes"
                for value in values
                if self._is_high(value)
            ]
        self._note(graph.inputs)
        for node in graph.nodes():
            for subgraph in node.subgraphs:
                self.walk(subgraph)
            results = node.results()
            if any(map(self._is_high, (*node.operands(), *results))):
                try:
                    results = self._rebuild(node)
                except NoFormError as error:
                    self.offenders.append(f"{node} (it {error})")
            self._note(results)

    def _note(self, values: list[Value]) -> None:
        for value in values:
            if not self._is_high(value):
                self._sources.add(value)

    def _rebuild(self, node: Node) -> list[Value]:
        """Return the results that take the place of the node's own."""
        if node.frozen or node.op not in REBUILDS:
            raise NoFormError("cannot do with fewer axes")
        if node.graph.opset < _LOWEST_OPSET:
            raise NoFormError(f"needs --opset {_LOWEST_OPSET}")
        views = Views(Builder(node, self._target), self._limit, self._sources)
        operands = [self._flat(value, node, views) for value in node.operands()]
        built = REBUILDS[node.op](node, operands, views)
        self.builders.append(views.graph)
        # The node stays until its readers have been rebuilt, since they go by its shapes.
        found = []
        for old, new in zip(node.outputs, built, strict=True):
            if old is not None and self._is_high(old):
                found.append(self.stand_ins.setdefault(old, new))
            elif old is not None:
                found.append(new := views.reshaped(new, shape_of(old)))
                self._replace(old, new, views.graph)
        return found

    def _replace(self, old: Value, new: Value, graph: Builder) -> None:
        if new.producer in graph.nodes:
            new.name, new.info, new.shape, new.items = old.name, old.info, old.shape, old.items
        graph.graph.replace(old, new)
        self.stand_ins[old] = new

    def _flat(self, value: Value, node: Node, views: Views) -> StandIn:
        if value.const is not None and self._is_high(value):
            return StandIn(views.reshaped(value, (value.const.size,)), shape_of(value))
        if node.op in groups.RESHAPING and not self._is_high(value):
            return StandIn(value, ())  # its shape plays no part, and may be unknown
        return StandIn(self.stand_ins.get(value, value), shape_of(value))


def high_places(graph: Graph, limit: int) -> Iterator[str]:
    """Describe each place where a rank passes the limit, or where nothing bounds it any longer."""
    bounds: dict[Value, float] = {}

    def bound(value: Value) -> float:
        return bounds.get(value, math.inf) if value.shape is None else len(value.shape)

    def text(value: Value) -> str:
        rank = "unknown rank" if value.shape is None else f"{bound(value)} axes"
        return f"{value.name!r} of {rank}"

    for value in (*graph.inputs, *graph.initializers):
        if bound(value) > limit and not value.container:
            yield f"the tensor {text(value)}"
    for node in graph.execution_order():
        found = _bound_of_results(node, [bound(value) for value in node.operands()], bound)
        bounds.update(dict.fromkeys(node.results(), found))
        high = [value for value in node.results() if bound(value) > limit and not value.container]
        if high and all(bound(value) <= limit or value.container for value in node.operands()):
            yield f"{node}, which makes {text(high[0])}"


def _bound_of_results(node: Node, operands: list[float], bound: Callable[[Value], float]) -> float:
    if node.op == "If":
        return max(bound(value) for branch in node.subgraphs for value in branch.outputs)
    if node.op == "Unsqueeze" and (axes := argument(node, "axes")) is not None:
        return operands[0] + len(axes)
    if node.op == "Gather":
        return sum(operands) - 1
    return max(operands) if node.op in _NOT_RISING else math.inf

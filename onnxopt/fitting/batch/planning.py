"""Follow the batch through a graph, and choose a way for it through each node.

A batch of 1 fits in several places after a Reshape, and only later nodes show which is meant. So
one walk collects all possible places, one goes back and adds up what each would cost later, and a
third chooses. Where two readers disagree, the batch is moved between them.
"""

from collections.abc import Mapping

from onnxopt.analysis.shape_errors import shape_text
from onnxopt.common.text import listed
from onnxopt.fitting.batch.lanes import is_described
from onnxopt.fitting.batch.places import BatchError, Place
from onnxopt.fitting.batch.ways import MOVED, Way, Ways
from onnxopt.ir import Graph, Node, Value
from onnxopt.ops import groups

MEASURING = ("Shape", "Size")
_UNKNOWN = "is not known to keep the samples apart"
_Costs = dict[Value, dict[Place, int]]  # the possible places, and what each costs the later nodes


def plan(
    graph: Graph, inputs: Mapping[Value, Place], batch: int
) -> tuple[dict[Node, Way], dict[Value, Place]]:
    """Return the way through each node that reads samples, and the place in each such tensor."""
    places = {value: {place: 0} for value, place in inputs.items()}
    options = _options(graph, places, batch)

    def cost(node: Node, way: Way) -> int:
        return way.cost + sum(places[_result(node, i)][own] for i, own in way.results.items())

    for node, ways in reversed(options.items()):
        # Only differences count, or the costs would double at each residual connection.
        least = min(cost(node, way) for way in ways)
        for position, value in enumerate(node.inputs):
            for place in places.get(value, ()) if value else ():
                extras = (cost(node, w) - least for w in ways if w.operands[position] == place)
                places[node.operand(position)][place] += min([MOVED, *extras])

    chosen, taken = dict(inputs), dict[Node, Way]()
    for node, ways in options.items():
        moves = (
            sum(chosen.get(node.operand(p), own) != own for p, own in way.operands.items())
            for way in ways
        )
        costs = [cost(node, way) + MOVED * count for way, count in zip(ways, moves, strict=True)]
        taken[node] = ways[costs.index(min(costs))]
        chosen |= {_result(node, index): place for index, place in taken[node].results.items()}
    return taken, chosen


def _options(graph: Graph, places: _Costs, batch: int) -> dict[Node, list[Way]]:
    """Return all ways through each node, and add the places that they lead to."""
    finder, options = Ways(places, batch), {}
    for node in graph.nodes():
        nested = (inner for subgraph in node.subgraphs for inner in subgraph.all_nodes())
        if any(inner.op in groups.RANDOM for inner in (node, *nested)):
            raise BatchError(f"{node} draws random numbers, which the samples would share")
        if node.op in MEASURING or not any(value in places for value in node.reads()):
            continue
        options[node] = ways = _ways(node, finder)
        if not ways:
            raise BatchError(_objection(node, finder.blocker, places))
        for index, place in (result for way in ways for result in way.results.items()):
            places.setdefault(_result(node, index), {})[place] = 0
    return options


def _result(node: Node, index: int) -> Value:
    value = node.outputs[index]
    assert value is not None
    return value


def _ways(node: Node, finder: Ways) -> list[Way]:
    if node.subgraphs or node.frozen or not node.is_used:
        raise BatchError(f"{node} {_UNKNOWN}")
    for value in (*node.operands(), *node.results()):
        if value.shape is None:
            raise BatchError(f"{node} {_UNKNOWN}, since the shape of {value.name!r} is not known")
    try:
        return finder.through(node)
    except (IndexError, ValueError):
        raise BatchError(f"{node} is not valid") from None


def _objection(node: Node, blocker: Value | None, places: _Costs) -> str:
    if blocker is not None:
        hint = "; if it has the batch too, give it to --input-shape"
        return (
            f"{node} reads {blocker.name!r} {shape_text(blocker)}, which may hold something else "
            f"for each sample{hint * (blocker in node.graph.inputs)}"
        )
    batched = [f"{v.name!r} {shape_text(v)}" for v in dict.fromkeys(node.operands()) if v in places]
    is_known = node.op in ("Flatten", "Reshape") or is_described(node)
    if is_known and not any("?" in shape_text(value) for value in node.results()):
        return f"{node} mixes the samples of {listed(batched)}"
    return f"{node} {_UNKNOWN}"

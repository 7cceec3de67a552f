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


def plan(
    graph: Graph, inputs: Mapping[Value, Place], batch: int
) -> tuple[dict[Node, Way], dict[Value, Place]]:
    """Return the way through each node that reads samples, and the place in each such tensor."""
    places = {value: {place: 0} for value, place in inputs.items()}  # with their later costs
    finder, options = Ways(places, batch), dict[Node, list[Way]]()
    for node in graph.nodes():
        if any(inner.op in groups.RANDOM for inner in (node, *_nodes_in(node))):
            raise BatchError(f"{node} draws random numbers, which the samples would share")
        if node.op not in MEASURING and any(value in places for value in node.reads()):
            options[node] = _ways(node, finder, places)
            for way in options[node]:
                for index, place in way.results.items():
                    places.setdefault(_result(node, index), {})[place] = 0

    def cost(node: Node, way: Way) -> int:
        return way.cost + sum(places[_result(node, i)][own] for i, own in way.results.items())

    for node, ways in reversed(options.items()):
        costs = [cost(node, way) for way in ways]
        for position, value in enumerate(node.inputs):
            for place in places.get(value, ()) if value else ():
                fitting = (
                    c for c, w in zip(costs, ways, strict=True) if w.operands[position] == place
                )
                # Only differences count, or the costs would double at each residual connection.
                places[node.operand(position)][place] += min([min(costs) + MOVED, *fitting]) - min(
                    costs
                )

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


def _nodes_in(node: Node) -> list[Node]:
    return [inner for graph in node.subgraphs for inner in graph.all_nodes()]


def _result(node: Node, index: int) -> Value:
    value = node.outputs[index]
    assert value is not None
    return value


def _ways(node: Node, finder: Ways, places: Mapping[Value, object]) -> list[Way]:
    """Return at least one way through the node, or raise BatchError."""
    unknown = f"{node} is not known to keep the samples apart"
    if node.subgraphs or node.frozen or not node.is_used:
        raise BatchError(unknown)
    for value in (*node.operands(), *node.results()):
        if value.shape is None:
            raise BatchError(f"{unknown}, since the shape of {value.name!r} is not known")
    try:
        ways = finder.through(node)
        is_known = node.op in groups.RESHAPING or is_described(node)
    except (IndexError, ValueError):
        raise BatchError(f"{node} is not valid") from None
    if ways:
        return ways
    if (other := finder.obstacle) is not None:
        is_input = other in node.graph.inputs
        hint = "; if it has the batch too, give it to --input-shape" if is_input else ""
        raise BatchError(
            f"{node} reads {other.name!r} {shape_text(other)}, which may hold something else "
            f"for each sample{hint}"
        )
    if not is_known:
        raise BatchError(unknown)
    batched = [f"{v.name!r} {shape_text(v)}" for v in dict.fromkeys(node.operands()) if v in places]
    raise BatchError(f"{node} mixes the samples of {listed(batched)}")

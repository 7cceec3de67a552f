"""The order of nodes, and `Graph.check`."""

import random

import pytest

from onnxopt.storage.reader import read_model
from onnxopt.testing import parse

BRANCHES = """(float[2] x, bool c) => (y) { a = Sin(x)  b = Cos(a)
    y = If<then_branch = t () => (p) { p = Neg(b) }, else_branch = e () => (q) { q = Abs(a) }>(c) }"""


def graph_of(text):
    return read_model(parse(text))[0].graph


@pytest.mark.parametrize(
    "place", [lambda nodes: nodes[-1], lambda nodes: nodes[1], random.Random(0).choice]
)
def test_positions_follow_the_order_however_crowded_a_place_gets(place):
    graph = graph_of(BRANCHES)
    nodes = graph.nodes()[:2]
    for _ in range(3000):
        nodes.append(graph.add_node("Neg", graph.inputs[:1], ["n"], place(nodes)))
    graph.check()
    positions = [node.position for node in graph.nodes()]
    assert positions == sorted(set(positions)) and positions[-1] < 2**48


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda g, sin, cos, neg: g.set_input(sin, 0, cos.output), "not there yet"),
        (lambda g, sin, cos, neg: g.set_input(g.sink, 0, neg.output), "not there yet"),
        (lambda g, sin, cos, neg: g.set_input(neg, 0, g.outputs[0]), "not there yet"),
        (lambda g, sin, cos, neg: g.remove(sin), "not there yet"),
        (
            lambda g, sin, cos, neg: cos.inputs.__setitem__(0, g.inputs[0]),
            "does not know of its use",
        ),
        (lambda g, sin, cos, neg: sin.output.add_use((neg, 0)), "use that is gone"),
        (lambda g, sin, cos, neg: setattr(cos, "position", 1), "out of place"),
    ],
)
def test_check_finds_a_broken_order_link_or_scope(damage, message):
    graph = graph_of(BRANCHES)
    graph.check()
    sin, cos, _, neg, _ = graph.all_nodes()
    damage(graph, sin, cos, neg)
    with pytest.raises(ValueError, match=message):
        graph.check()

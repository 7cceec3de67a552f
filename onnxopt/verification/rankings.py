"""Find the outputs that only say where another output is largest or smallest."""

from collections.abc import Iterator
from typing import NamedTuple

from onnxopt.ir import Graph
from onnxopt.verification.inputs.dataflow import source_of

_RESHAPING = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
_KEEPING_ORDER = ("Identity", "LogSoftmax", "Sigmoid", "Softmax")


class Ranking(NamedTuple):
    """A ranking names an output of indices, the output of their scores, and how they are picked."""

    indices: str
    scores: str
    way: tuple[object, ...]


def find_rankings(graph: Graph) -> Iterator[Ranking]:
    outputs = [(info.name, v) for info, v in zip(graph.declared, graph.outputs, strict=True)]
    scores = {source_of(value, _KEEPING_ORDER): name for name, value in outputs}
    for name, value in outputs:
        indices = source_of(value, _RESHAPING)
        node = indices.producer
        if node is None or node.op not in ("ArgMax", "ArgMin", "TopK"):
            continue
        ranked = scores.get(source_of(node.operand(0), _KEEPING_ORDER))
        if ranked is not None and indices is node.outputs[-1]:
            axis = node.get("axis", -1 if node.op == "TopK" else 0)
            yield Ranking(name, ranked, (node.op, axis, node.get("largest", 1)))

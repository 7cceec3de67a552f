"""Find the categories of each column, for an encoder that fails on any other value."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from onnxopt.ir import Model, Node, Value
from onnxopt.ops import groups
from onnxopt.ops.standard import declared_dims
from onnxopt.verification.inputs.dataflow import constant_array

_PASSING = groups.RELABELING | {"ai.onnx.ml::Imputer"}
_PICKING = ("Gather", "ai.onnx.ml::ArrayFeatureExtractor")


class Column(NamedTuple):
    name: str  # of the input
    position: int | None  # along its last axis; None for all
    categories: Sequence[Any]


def find_columns(model: Model, nodes: Sequence[Node]) -> Iterator[Column]:
    for node in nodes:
        if node.op == "ai.onnx.ml::OneHotEncoder" and not node.get("zeros", 1):
            words = [word.decode(errors="replace") for word in node.get("cats_strings", ())]
            value, position = _source(node.operand(0))
            if value in model.graph.inputs and (categories := words or node.get("cats_int64s")):
                yield Column(value.name, position, categories)


def _source(value: Value) -> tuple[Value, int | None]:
    """Return the tensor that an encoder reads, and which of its columns."""
    position = None
    while (node := value.producer) is not None:
        if node.op in _PICKING and (picked := _picked(node)):
            value, position = node.operand(0), picked[(position or 0) % len(picked)]
        elif node.op == "Concat" and position is not None:
            for value in node.operands():
                if position < (width := _width(value)):
                    break
                position -= width
        elif node.op in _PASSING or node.op == "Where":  # which is how strings are imputed
            value = node.operand(2 * (node.op == "Where"))
        else:
            break
    return value, position


def _picked(node: Node) -> list[int]:
    indices = constant_array(node.operand(1))
    return [] if indices is None else indices.reshape(-1).tolist()


def _width(value: Value) -> int:
    if value.producer is not None and value.producer.op in _PICKING:
        return len(_picked(value.producer))
    dims = list(declared_dims(value.info.type)) if value.info else []
    return max(1, dims[-1].dim_value) if len(dims) > 1 else 1

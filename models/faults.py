"""Make small changes to a model that alter its results, for a check to catch.

Each function in `FAULTS` returns whether the model had a place for its change.
"""

from collections.abc import Callable, Iterator

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

_LAYERS = ("MatMul", "Gemm", "Conv", "MatMulInteger")


def _graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for attribute in (a for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from _graphs(attribute.g)


def _nodes(model: ModelProto, *ops: str) -> list[NodeProto]:
    return [node for graph in _graphs(model.graph) for node in graph.node if node.op_type in ops]


def _tensors(model: ModelProto) -> dict[str, TensorProto]:
    stored = {tensor.name: tensor for graph in _graphs(model.graph) for tensor in graph.initializer}
    constants = (node for node in _nodes(model, "Constant") if node.attribute[0].HasField("t"))
    return stored | {node.output[0]: node.attribute[0].t for node in constants}


def _change_row(tensor: TensorProto) -> None:
    """Change the heaviest row. A pruned row would not matter, nor would a sign alone."""
    array = numpy_helper.to_array(tensor).copy()
    row = np.abs(array.astype(np.float32)).reshape(len(array), -1).sum(axis=1).argmax()
    array[row] = ~array[row] if array.dtype.kind in "iu" else array[row] / -2
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def weight_row(model: ModelProto) -> bool:
    """Change a row of the weight of the layer in the middle."""
    tensors = _tensors(model)
    for node in _nodes(model, "Transpose"):
        if node.input[0] in tensors:
            tensors[node.output[0]] = tensors[node.input[0]]
    weights = [
        tensors[node.input[1]] for node in _nodes(model, *_LAYERS) if node.input[1] in tensors
    ]
    if weights:
        _change_row(weights[len(weights) // 2])
    return bool(weights)


def embedding_row(model: ModelProto) -> bool:
    """Change a row of the longest table."""
    tensors = _tensors(model)
    tables = [
        tensors[node.input[0]] for node in _nodes(model, "Gather") if node.input[0] in tensors
    ]
    if tables := [table for table in tables if len(table.dims) == 2]:
        _change_row(max(tables, key=lambda table: table.dims[0]))
    return bool(tables)


def axis(model: ModelProto) -> bool:
    """Change the axis of the Softmax in the middle."""
    if nodes := _nodes(model, "Softmax"):
        del nodes[len(nodes) // 2].attribute[:]
        nodes[len(nodes) // 2].attribute.append(helper.make_attribute("axis", -2))
    return bool(nodes)


def epsilon(model: ModelProto) -> bool:
    """Set the epsilon of the first normalization to 0.01."""
    nodes = _nodes(model, "LayerNormalization", "BatchNormalization")
    for node in nodes[:1]:
        others = [attribute for attribute in node.attribute if attribute.name != "epsilon"]
        del node.attribute[:]
        node.attribute.extend([*others, helper.make_attribute("epsilon", 0.01)])
    return bool(nodes)


FAULTS: list[Callable[[ModelProto], bool]] = [weight_row, embedding_row, axis, epsilon]

"""Generated models that find what is quadratic or holds all weights in memory."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

WIDTH = 4096


def constants(count: int, target: Path) -> None:
    """`count` small Constant nodes of one dtype and shape, half of them repeats."""
    nodes, last = [], "x"
    for i in range(count):
        value = numpy_helper.from_array(np.array([3, 5, 7, i % (count // 2) + 2], np.int64))
        nodes.append(helper.make_node("Constant", [], [f"c{i}"], value=value))
        nodes.append(helper.make_node(("Add", "BitwiseXor")[i % 2], [last, f"c{i}"], [f"t{i}"]))
        last = f"t{i}"
    _save(nodes, TensorProto.INT64, 4, target)


def twins(count: int, target: Path) -> None:
    """Two equal chains of `count` / 2 nodes, which merge only link by link."""
    length = count // 2
    nodes = [
        helper.make_node(("Sin", "Tanh")[i % 2], [f"{side}{i - 1}" if i else "x"], [f"{side}{i}"])
        for side in "ab"
        for i in range(length)
    ]
    nodes.append(helper.make_node("Add", [f"a{length - 1}", f"b{length - 1}"], ["sum"]))
    _save(nodes, TensorProto.FLOAT, 4, target)


def external(count: int, target: Path) -> None:
    """`count` layers of 64 MiB in one external data file; every fourth weight is the same."""
    data, nodes, weights, last = Path(f"{target}.data"), [], [], "x"
    with data.open("wb") as file:
        for i in range(count):
            random = np.random.default_rng(i if i % 4 else 0)
            array = random.standard_normal((WIDTH, WIDTH), np.float32) / np.float32(64)
            weight = TensorProto(name=f"w{i}", data_type=TensorProto.FLOAT, dims=array.shape)
            weight.data_location = TensorProto.EXTERNAL
            place = {"location": data.name, "offset": file.tell(), "length": array.nbytes}
            for key, value in place.items():
                weight.external_data.add(key=key, value=str(value))
            array.tofile(file)
            weights.append(weight)
            nodes.append(helper.make_node("MatMul", [last, weight.name], [f"m{i}"]))
            nodes.append(helper.make_node("Tanh", [f"m{i}"], [last := f"t{i}"]))
    _save(nodes, TensorProto.FLOAT, WIDTH, target, weights)


def _save(
    nodes: list[NodeProto],
    dtype: int,
    width: int,
    target: Path,
    weights: Sequence[TensorProto] = (),
) -> None:
    nodes.append(helper.make_node("Identity", nodes[-1].output, ["y"]))
    x, y = (helper.make_tensor_value_info(name, dtype, ["n", width]) for name in "xy")
    graph = helper.make_graph(nodes, "stress", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    target.write_bytes(model.SerializeToString())


GENERATORS: dict[str, Callable[[int, Path], None]] = {
    generator.__name__: generator for generator in (constants, twins, external)
}

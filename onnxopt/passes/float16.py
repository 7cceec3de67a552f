"""Convert a model to float16 inside. Its inputs and outputs, and those of subgraphs, stay."""

from collections.abc import Collection

from onnx import helper

from onnxopt.errors import InputError, suggestion
from onnxopt.ir import Graph, Model, Node, Tensor, Value, traits
from onnxopt.ir.payload import Halved
from onnxopt.passes.builder import prune
from onnxopt.passes.context import Context
from onnxopt.passes.precision import FLOAT, FLOAT16, Precision, fill_of, names_of

# They take either dtype, and their result is the same.
_INDIFFERENT = ("Cast", "Shape", "Size")


def convert_to_float16(model: Model, context: Context, known: Collection[str]) -> int:
    """Facts must be fresh. `known` are the names that nodes had before any pass."""
    keep = {name.removesuffix("/float16") for name in context.target.keep_float32}
    nodes = list(_in_order(model.graph))
    present = {name for node in nodes for name in names_of(node)}
    for name in (n for n in keep if n not in present and n not in traits.standard_ops()):
        if name not in known:
            hint = suggestion(name, present)
            raise InputError(f"--keep-float32: no op, node or tensor is named {name!r}{hint}")
        context.notes.append(
            f"--keep-float32 {name} had no effect: it was inlined or optimized away"
        )
    precision = Precision(keep, context.target.clamps)
    chosen, converter = precision.plan(nodes), _Converter(precision)
    for node, positions in chosen.items():
        converter.convert(node, positions)
    converter.finish()
    context.clamped += converter.clamped
    if not chosen:
        context.notes.append("--float16 found nothing that it could convert")
    return len(chosen)


def _in_order(graph: Graph) -> list[Node]:
    """A subgraph's nodes come where it runs, after all that they can read."""
    nodes = []
    for node in graph.nodes():
        nodes += [inner for subgraph in node.subgraphs for inner in _in_order(subgraph)]
        nodes.append(node)
    return nodes


class _Converter:
    """Each converted result gets a Cast back, which goes again if no reader is left for it."""

    def __init__(self, precision: Precision) -> None:
        self._precision = precision
        self.clamped: list[str] = []
        self._halves: dict[Value, Value] = {}
        self._old: list[Value] = []

    def convert(self, node: Node, positions: list[int]) -> None:
        graph = node.graph
        for position in positions:
            graph.set_input(node, position, self._half(node.operand(position)))
        if node.op == "Cast":
            node.attributes["to"].i = FLOAT16
        elif node.op == "ConstantOfShape":
            half = self._halved(fill_of(node), node.output.name)
            node.set_attribute(helper.make_attribute("value", half.to_proto("")))
        for value in [value for value in node.results() if value.dtype == FLOAT]:
            needless = node.op == "Cast" and node.operand(0).dtype == FLOAT16
            self._give_back(value, node.operand(0) if needless else value, node)

    def _give_back(self, result: Value, half: Value, node: Node) -> None:
        """`half` now holds the node's `result`, whose readers get a Cast of it."""
        graph = node.graph
        wide = _cast(graph, [], f"{result.name}/float32", node.next, FLOAT)
        graph.replace(result, wide)
        assert wide.producer is not None
        graph.set_inputs(wide.producer, [half])
        if wide.is_output:  # the name is the output's
            wide.name, result.name = result.name, graph.model.fresh_name(f"{result.name}/float16")
        result.dtype, result.info = FLOAT16, None
        for reader, position in list(wide.uses):
            if reader.op in _INDIFFERENT and not reader.frozen:
                graph.set_input(reader, position, half)
        self._halves[wide] = half
        self._old += [result, wide]

    def _half(self, value: Value) -> Value:
        if value.dtype == FLOAT16:
            return value
        if value not in self._halves:
            graph, name = value.graph, f"{value.name}/float16"
            if value.const is not None:
                self._halves[value] = graph.add_constant(
                    self._halved(value.const, value.name), name
                )
                self._old.append(value)
            else:
                self._halves[value] = _cast(
                    graph, [value], name, graph.first_reader(value), FLOAT16
                )
        return self._halves[value]

    def _halved(self, tensor: Tensor, name: str) -> Tensor:
        if self._precision.excess(tensor) is not None:
            self.clamped.append(name)
        return Tensor(FLOAT16, tensor.shape, Halved(tensor.payload))

    def finish(self) -> None:
        for value in self._old:
            if value.const is not None and not value.uses:  # its successor takes its name
                self._halves[value].name = value.name
        prune(self._old)


def _cast(graph: Graph, operands: list[Value], name: str, before: Node, dtype: int) -> Value:
    value = graph.add_node(
        "Cast", operands, [name], before, [helper.make_attribute("to", dtype)]
    ).output
    value.dtype = dtype
    return value

"""Convert a model to float16. Its inputs and outputs keep their types, but for --float16-io."""

from collections.abc import Iterator

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError
from onnxopt.fitting.float16.choosing import Choice, choose
from onnxopt.fitting.float16.exactness import Exactness
from onnxopt.fitting.float16.ports import branch_results, float32_ports, kept_ports, notes_on
from onnxopt.fitting.float16.ranges import FLOAT, FLOAT16, Ranges
from onnxopt.fitting.kept import OriginalNames, best_name, kept_names, names_of
from onnxopt.fitting.tables import NarrowTable, is_only_pooled, repoint
from onnxopt.ir import Array, Graph, Model, Node, Tensor, Value
from onnxopt.ir.payload import Mapped
from onnxopt.passes.context import Context, Layer
from onnxopt.rewrite.replacing import prune
from onnxopt.rewrite.target import Target

# These take either dtype, and give the same result.
_INDIFFERENT = ("Cast", "Shape", "Size")
_FIRST_OPSET = 6  # before it, Cast names its dtype with a text, and onnxruntime has no kernel


def convert_to_float16(model: Model, context: Context, original: OriginalNames) -> int:
    """Convert what is safe to convert, and return the number of such nodes, weights and ports.

    Inference must be up to date. `original` has the names that nodes had before any pass.
    """
    if 0 < model.graph.opset < _FIRST_OPSET:
        raise InputError(f"--float16 needs opset {_FIRST_OPSET} or later; raise it with --opset")
    if sum(graph.bind_outputs() for graph in model.scopes()):  # the measurement goes by names
        infer_model(model, context.facts.input_dims)
    nodes = model.graph.execution_order()
    keep = kept_names("--keep-float32", context.target.keep_float32, model, context, original)
    quantized = frozenset(layer.name for layer in context.layers)
    if (key := ("ranges", quantized)) not in context.memo:
        context.memo[key] = context.measure(model) if context.measure else []
    ranges = Ranges(model, runs := context.memo[key])
    exact, graph, converter = Exactness(nodes, ranges), model.graph, _Converter()
    ports, caches = set[Value](), context.measure.caches if context.measure else {}
    if context.target.float16_io:
        kept = kept_ports(graph, nodes, ranges, exact, keep, caches)
        ports = {value for name, value in float32_ports(graph).items() if name not in kept}
        context.notes += notes_on(kept)
        # A port's name means only the port, or `logits` would keep a whole table in float32.
        keep -= kept.keys()
    choice = choose(nodes, ranges, exact, keep, ports, {v for v in ports if v.name in caches})
    # The nodes that --quantize has made are others in a run that keeps other weights.
    context.layers += [x for x in _layers(choice, original) if x.name in original or not quantized]
    outputs = [position for position, value in enumerate(graph.outputs) if value in ports]
    for value in (value for value in graph.inputs if value in ports):
        converter.convert_input(value)
    for node, positions in choice.nodes.items():
        converter.convert(node, positions)
    converter.store(choice.weights, context.target)
    for position in outputs:
        converter.convert_output(graph, position)
    converter.finish()
    if not runs:
        context.notes.append(
            "--float16 could not run the model to measure its tensors, so the arithmetic stays "
            "in float32; --feed or --op-library may help"
        )
    elif not (choice.nodes or choice.weights or ports or quantized):
        context.notes.append("--float16 found nothing that it could convert")
    return len(choice.nodes) + len(choice.weights) + len(ports)


def _layers(choice: Choice, original: OriginalNames) -> Iterator[Layer]:
    for node in choice.nodes:
        if not (name := node.proto.name) or name not in original:
            name = best_name([name, node.results()[0].name], original)
        size = sum(value.const.nbytes for value in node.operands() if value.const)
        yield Layer(name, {*names_of(node)}, size)
    for weight in choice.weights:
        assert weight.const is not None
        names = {name for node in weight.users() for name in names_of(node)}
        yield Layer(weight.name, {weight.name, *names}, weight.const.nbytes)


class _Converter:
    """A converter gives each result a Cast back, which is dropped if nothing reads it."""

    def __init__(self) -> None:
        self._halves: dict[Value, Value] = {}
        self._old: list[Value] = []

    def convert(self, node: Node, positions: list[int]) -> None:
        graph = node.graph
        for position in positions:
            graph.set_input(node, position, self._half(node.operand(position)))
        if node.op == "Cast":
            node.attributes["to"].i = FLOAT16
        elif node.op == "ConstantOfShape":
            fill = node.get("value")
            number = np.zeros(1) if fill is None else numpy_helper.to_array(fill)
            half = numpy_helper.from_array(number.astype(np.float16))
            node.set_attribute(helper.make_attribute("value", half))
        for value in [value for value in node.results() if value.dtype == FLOAT]:
            needless = node.op == "Cast" and node.operand(0).dtype == FLOAT16
            self._cast_back(value, node.operand(0) if needless else value, node)

    def convert_input(self, value: Value) -> None:
        assert value.info is not None
        graph = value.graph
        wide = _cast(graph, [], f"{value.name}/float32", graph.first_reader(value), FLOAT)
        if value.uses:
            _place(wide, *next(iter(value.uses)))
        self._widen(value, value, wide)
        value.dtype = value.info.type.tensor_type.elem_type = FLOAT16

    def convert_output(self, graph: Graph, position: int) -> None:
        value = graph.outputs[position]
        graph.declared[position].type.tensor_type.elem_type = FLOAT16
        if branches := branch_results(value):
            value.dtype, value.info = FLOAT16, None
            for branch, index in branches:
                self.convert_output(branch, index)
        else:
            graph.set_input(graph.sink, position, self._half(value))

    def store(self, weights: list[Value], target: Target) -> None:
        """Store the weights in float16, and give the readers that stay in float32 a Cast."""
        tables = {}
        for weight in weights:
            if is_only_pooled(weight, target):
                tables[weight] = NarrowTable(self._half(weight), 16)
                continue
            graph, first = weight.graph, weight.graph.first_reader(weight)
            wide = _cast(graph, [self._half(weight)], f"{weight.name}/float32", first, FLOAT)
            _place(wide, *next(iter(weight.uses)))
            graph.replace(weight, wide)
        repoint(tables, target)

    def _cast_back(self, result: Value, half: Value, node: Node) -> None:
        """Make the readers of the node's `result` read a Cast of `half`, which now holds it."""
        graph = node.graph
        wide = _cast(graph, [], f"{result.name}/float32", node.next, FLOAT)
        _place(wide, node, len(node.proto.input) + node.outputs.index(result))
        self._widen(result, half, wide)
        if wide.is_output:  # the name is the output's
            wide.name, result.name = result.name, graph.model.fresh_name(f"{result.name}/float16")
        result.dtype, result.info = FLOAT16, None

    def _widen(self, old: Value, half: Value, wide: Value) -> None:
        """Put `wide`, whose Cast has no operand yet, in place of `old`."""
        graph = wide.graph
        graph.replace(old, wide)
        assert wide.producer is not None
        graph.set_inputs(wide.producer, [half])
        for reader, position in list(wide.uses):
            if reader.op in _INDIFFERENT and not reader.frozen:
                graph.set_input(reader, position, half)
        self._halves[wide] = half
        self._old += [old, wide]

    def _half(self, value: Value) -> Value:
        if value.dtype == FLOAT16:
            return value
        if value not in self._halves:
            graph, name = value.graph, f"{value.name}/float16"
            if value.const is not None:
                self._halves[value] = graph.add_constant(halved(value.const), name)
                self._old.append(value)
            else:
                half = _cast(graph, [value], name, graph.first_reader(value), FLOAT16)
                self._halves[value] = half
                _place(half, *next(iter(value.uses)))
        return self._halves[value]

    def finish(self) -> None:
        for value in self._old:
            if value.const is not None and not value.uses:  # its successor takes its name and notes
                half = self._halves[value]
                half.name, half.info = value.name, value.info
        prune(self._old)


def _cast(graph: Graph, operands: list[Value], name: str, before: Node, dtype: int) -> Value:
    to = helper.make_attribute("to", dtype)
    value = graph.add_node("Cast", operands, [name], before, [to]).output
    value.dtype = dtype
    return value


def _rounded(data: Array) -> Array:
    return data.view(np.float32).astype(np.float16)


def halved(tensor: Tensor) -> Tensor:
    """Return the tensor in float16, with its doc string and its metadata."""
    payload, proto = Mapped(tensor.payload, 4, 2, _rounded), None
    if tensor.proto is not None and (tensor.proto.doc_string or tensor.proto.metadata_props):
        proto = TensorProto(data_type=FLOAT16, dims=tensor.shape, raw_data=b"in the payload")
        proto.doc_string = tensor.proto.doc_string
        proto.metadata_props.extend(tensor.proto.metadata_props)
    return Tensor(FLOAT16, tensor.shape, payload, proto)


def _place(cast: Value, neighbour: Node, position: int) -> None:
    """Put a new Cast on the devices of a node, sharded like one of the node's tensors.

    `position` counts through the neighbour's operands, and then through its results.
    """
    assert cast.producer is not None
    proto = cast.producer.proto
    name = [*neighbour.proto.input, *neighbour.proto.output][position : position + 1]
    for given in neighbour.proto.device_configurations:
        own = proto.device_configurations.add()
        own.CopyFrom(given)
        del own.sharding_spec[:]
        proto.input[:], proto.output[:] = ["input"], ["output"]  # the exporter renames these
        for spec in (spec for spec in given.sharding_spec if spec.tensor_name in name):
            for side in (*proto.input, *proto.output):
                own.sharding_spec.append(spec)
                own.sharding_spec[-1].tensor_name = side

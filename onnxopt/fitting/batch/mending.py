"""Change each node that the batch passes through, so that it takes any number of samples."""

from collections.abc import Mapping

from onnx import TensorShapeProto

from onnxopt.analysis.inference import infer_model
from onnxopt.fitting.batch.indexing import index_by_sample
from onnxopt.fitting.batch.lanes import broadcasts, has_sizes, kept_axes, resized_axes
from onnxopt.fitting.batch.layout import Layout, Size
from onnxopt.fitting.batch.lifting import lift
from onnxopt.fitting.batch.places import NEW_AXIS, BatchError, Place, shape_of
from onnxopt.fitting.batch.planning import MEASURING, plan
from onnxopt.fitting.batch.request import Batch, Port
from onnxopt.fitting.batch.ways import Kind, Way
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.arguments import argument, from_front
from onnxopt.ops import groups
from onnxopt.ops.facts import fact_of, is_static, record
from onnxopt.ops.indexing import OPEN_ENDS, slice_arguments, slice_bounds
from onnxopt.ops.sizes import product, vector
from onnxopt.ops.standard import type_of


def change_batch(model: Model, batch: Batch) -> dict[str, Port]:
    """Give a model with the old batch the new one. Return where each output has it.

    Raise BatchError if a node may mix the samples.
    """
    graph = model.graph
    if 0 < graph.opset < 7:
        raise BatchError(f"opset {graph.opset} is too old; raise it with --opset first")
    infer_model(model)
    inputs = {v: Place(batch.inputs[v.name].axis) for v in graph.inputs if v.name in batch.inputs}
    if not inputs:
        return {}
    index_by_sample(graph, inputs, batch.old)
    ways, places = plan(graph, inputs, batch.old)
    mender = _Mender(inputs, places, batch.old)
    outputs = mender.declare_outputs(model, batch)
    for node in graph.nodes():
        if node in ways:
            mender.mend(node, ways[node])
        elif node.op in MEASURING and node.operand(0) in places:
            mender.restore_measure(node)
    mender.return_outputs(model)
    for value in places.keys() - inputs.keys():
        value.info = None
    for value, place in inputs.items():
        assert value.info is not None
        batch.declare(value.info.type.tensor_type.shape.dim[place.axis], 1)
    return outputs


def _stays_flatten(node: Node, way: Way) -> bool:
    """Return whether the node is a Flatten that leaves the batch on its side of the cut."""
    if node.op != "Flatten" or way.kind is not Kind.RESHAPED or way.operands[0] == NEW_AXIS:
        return False
    axis = node.get("axis", 1)
    cut = axis + len(shape_of(node.operand(0))) * (axis < 0)
    return bool(way.results[0].axis == (way.operands[0].axis >= cut))


def _copies_zeros(node: Node) -> bool:
    """Return whether the node is a Reshape for which a 0 means the operand's size on that axis."""
    return node.op == "Reshape" and not node.get("allowzero", 0)


def _copies_behind_new_axis(node: Node, way: Way) -> bool:
    """Return whether a Reshape must keep the new axis, or a 0 would copy another axis's size."""
    return _copies_zeros(node) and way.operands[0] == NEW_AXIS and not is_static(node.output.shape)


class _Mender:
    """A mender changes the nodes in order. The old values keep the original's shapes."""

    def __init__(
        self, inputs: Mapping[Value, Place], places: Mapping[Value, Place], batch: int
    ) -> None:
        self._source, self._places, self._batch = next(iter(inputs.items())), places, batch
        # What stands for each tensor with a batch. It is moved only when a reader wants that.
        self._held = {value: (value, place) for value, place in inputs.items()}

    def _layout(self, node: Node) -> Layout:
        return Layout(node, self._batch, self._source[0], self._source[1].axis)

    def _at(self, value: Value, place: Place, layout: Layout) -> Value:
        held, own = self._held[value]
        return layout.moved(held, shape_of(value), own, place)

    def _sizes(self, value: Value, layout: Layout) -> list[Size]:
        held, place = self._held.get(value, (value, None))
        return layout.sizes(held, shape_of(value), place)

    def restore_measure(self, node: Node) -> None:
        """Make a Shape or a Size give what it does in the original."""
        if node.operand(0).shape is None:
            raise BatchError(f"the shape that {node} reads is not known")
        layout = self._layout(node)
        graph, sizes = layout.graph, self._sizes(node.operand(0), layout)
        if node.op == "Shape":
            found = vector(graph, *sizes[node.get("start", 0) : node.get("end")])
        else:
            found = graph.Squeeze(vector(graph, product(graph, *sizes)), axes=[0])
        record(found, fact_of(node.output))
        node.graph.replace(node.output, found)

    def mend(self, node: Node, way: Way) -> None:
        layout, new = self._layout(node), None
        wanted, places = way.operands, way.results
        if way.kind is Kind.LIFTED or _copies_behind_new_axis(node, way):
            wanted, places = dict.fromkeys(wanted, NEW_AXIS), dict.fromkeys(places, NEW_AXIS)
        if node.op in ("Flatten", "Reshape"):
            new = self._reshaped(node, way, wanted[0], places[0], layout)
            assert new.producer is not None
            new.producer.inherit_notes(node)
        elif way.kind is Kind.LIFTED:
            given = {p: self._at(node.operand(p), place, layout) for p, place in wanted.items()}
            new = lift(node, given, layout)
        else:
            operands = {p: self._operand(node, way, p, layout) for p in way.operands}
            self._mend_arguments(node, way, layout)
            for position, value in operands.items():
                node.graph.set_input(node, position, value)
        for index, result in enumerate(node.outputs):
            if result is not None and index in places:
                self._held[result] = new or result, places[index]
                if new is not None and new.producer is not None and new not in self._held:
                    new.name, result.name = result.name, new.name

    def _operand(self, node: Node, way: Way, position: int, layout: Layout) -> Value:
        """Return an operand with all samples, at the size that the results have along the way."""
        value, place = node.operand(position), way.operands[position]
        shape, has_batch = shape_of(value), value in self._held
        x = self._at(value, place, layout) if has_batch else value
        index, after = next(iter(way.results.items()))
        dim = shape_of(node.outputs[index] or node.output)[after.axis]
        if way.kind is Kind.STACKED or dim == shape[place.axis]:
            if has_batch:
                return x
            if node.op in groups.ELEMENTWISE and broadcasts(node, position) and dim == self._batch:
                return layout.first_sample(x, place.axis)
            return layout.repeated(x, shape, place)
        size: Size
        if isinstance(dim, int):
            size = dim
        elif node.op == "Expand":
            size = layout.entries(node.operand(1))[after.axis - len(shape_of(node.output))]
        else:
            wide = next(v for v in node.operands() if dim in shape_of(v))
            size = self._sizes(wide, layout)[shape_of(wide).index(dim)]
        return layout.widened(x, shape, has_batch, dim, size, place._replace(outer=after.outer))

    def _reshaped(self, node: Node, way: Way, old: Place, new: Place, layout: Layout) -> Value:
        """Return the result of a Reshape or a Flatten, which takes the batch to a `new` place."""
        x = self._at(node.operand(0), old, layout)
        if _stays_flatten(node, way):
            return layout.graph.Flatten(x, axis=node.get("axis", 1))
        sizes, counts = self._result_sizes(node, layout), not is_static(node.operand(0).shape)
        return layout.reshaped(x, sizes, new, _copies_zeros(node), counts)

    def _result_sizes(self, node: Node, layout: Layout) -> list[Size]:
        """Return the sizes that a Reshape or a Flatten gives in the original. One may be -1."""
        after, before = shape_of(node.output), self._sizes(node.operand(0), layout)
        if all(isinstance(dim, int) for dim in after):
            return [dim for dim in after if isinstance(dim, int)]
        if node.op == "Flatten":
            axis = node.get("axis", 1)
            return [product(layout.graph, *part) for part in (before[:axis], before[axis:])]
        entries = layout.entries(node.operand(1))
        return [
            dim if isinstance(dim, int) else before[axis] if entry == 0 else entry
            for axis, (dim, entry) in enumerate(zip(after, entries, strict=True))
        ]

    def _mend_arguments(self, node: Node, way: Way, layout: Layout) -> None:
        """Take the old batch out of the node's sizes and bounds."""
        axis, rank = next(iter(way.results.values())).axis, len(shape_of(node.operand(0)))
        if node.op == "Expand":
            sizes, from_back = layout.entries(node.operand(1)), axis - len(shape_of(node.output))
            if -from_back <= len(sizes):
                sizes[from_back] = 1  # which keeps the operand's size
                layout.set_argument("shape", sizes)
        elif node.op == "Resize" and has_sizes(node) and axis in (axes := resized_axes(node)):
            sizes, index = layout.entries(node.operand(3)), axes.index(axis)
            sizes[index] = layout.scaled(sizes[index])
            node.graph.set_input(node, 3, vector(layout.graph, *sizes))
        elif node.op == "Slice":
            size = shape_of(node.operand(0))[axis]
            for index, (own, start, end, step) in enumerate(slice_arguments(node) or ()):
                if from_front(own, rank) == axis:
                    first, count = slice_bounds(size, start, end, step)
                    cuts = layout.cuts()
                    cuts["starts"][index], cuts["ends"][index] = 0, OPEN_ENDS[1]
                    if count != size:
                        assert isinstance(first, int) and isinstance(count, int)
                        cuts["starts"][index] = first and layout.scaled(first)
                        cuts["ends"][index] = layout.scaled(first + count)
                    layout.set_arguments(cuts)
        elif node.op == "Squeeze" and not argument(node, "axes"):
            if axes := sorted(set(range(rank)) - set(kept_axes(node))):
                layout.set_argument("axes", axes)
            else:  # it would drop the batch whenever that is 1
                node.op = node.proto.op_type = "Identity"
                node.graph.set_inputs(node, node.inputs[:1])
        elif node.op == "Split" and way.kind is Kind.STACKED:
            parts = [shape_of(value)[axis] for value in node.results()]
            if argument(node, "split") != () or len(set(parts)) > 1:
                if "num_outputs" in node.attributes:
                    raise BatchError(f"{node} cuts its batches into unequal parts")
                sizes = [layout.scaled(size) for size in parts if isinstance(size, int)]
                layout.set_argument("split", sizes)

    def declare_outputs(self, model: Model, batch: Batch) -> dict[str, Port]:
        ports = {}
        for info, value in zip(model.graph.declared, model.graph.outputs, strict=True):
            if (place := self._places.get(value)) is None:
                continue
            shape, old = shape_of(value), info.type.tensor_type.shape.dim
            kind = type_of(value, lambda _: None)
            assert kind is not None
            dims = kind.tensor_type.shape.dim
            for dim, declared in zip(dims, old, strict=False) if len(dims) == len(old) else ():
                if declared.dim_param and not dim.HasField("dim_value"):
                    dim.dim_param = declared.dim_param
            if place == NEW_AXIS:
                dims.insert(0, TensorShapeProto.Dimension())
                ports[info.name] = Port(0, is_new=True)
                batch.declare(dims[0], 1)
            elif isinstance(place.outer, int):
                ports[info.name], size = Port(place.axis, place.outer), shape[place.axis]
                factor = size // batch.old if isinstance(size, int) else None
                batch.declare(dims[place.axis], factor)
            else:
                raise BatchError(
                    f"output {info.name!r} has the batch behind a dynamic size in one axis"
                )
            info.type.CopyFrom(kind)
        return ports

    def return_outputs(self, model: Model) -> None:
        graph = model.graph
        for position, value in enumerate(graph.outputs):
            if value in self._places:
                held, _ = self._held[value]
                anchor = graph.add_node("Identity", [held], [value.name], graph.sink)
                result = self._at(value, self._places[value], self._layout(anchor))
                graph.set_input(graph.sink, position, result)

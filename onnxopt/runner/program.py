"""Read a model and do the part of the planning that all requests share."""

import math
from collections.abc import Callable, Iterable

from onnx import SparseTensorProto, TensorProto, TypeProto, helper

from onnxopt.analysis.effects import Effects
from onnxopt.analysis.inference import infer_each_part
from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.ir import Graph, Model, Value
from onnxopt.ir.collector import collector_paused
from onnxopt.ir.constants import densified
from onnxopt.ir.exporter import export_function
from onnxopt.ir.tensor import bits, is_foreign_dtype
from onnxopt.jagged import linking
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context
from onnxopt.passes.inlining import inline_calls
from onnxopt.runner.order import choose_order
from onnxopt.runner.partition import partition
from onnxopt.runner.piecewise import large_weight
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, tasks_of, weight_of
from onnxopt.storage.files import SpillingVault, hold_all
from onnxopt.storage.reader import ModelSource, read_model
from onnxopt.storage.temporary import temporary_folder


class Program:
    """A program is a model whose nodes are ordered and cut into segments.

    With `stop_at_data`, a segment ends where data decides later sizes, so that a budget can learn
    them. A program never changes, so threads share it freely.
    """

    def __init__(self, source: ModelSource, *, stop_at_data: bool, on_cpu: bool = True) -> None:
        with collector_paused():
            self.temporary = temporary_folder()
            self.model, origin = read_model(source, self.temporary.path)
            vault = self.model.vault
            assert isinstance(vault, SpillingVault)
            hold_all(origin, vault)
            graph = self.model.graph
            self.inputs = list(graph.inputs)
            self.outputs = [(info.name, info.type) for info in graph.declared]
            self.output_names = [info.name for info in graph.declared]
            self.values = _flatten(self.model)  # by their names in the file
            self.names = {value: name for name, value in reversed(self.values.items())}
            self.functions = {body: export_function(body) for body in self.model.functions.values()}
            infer_each_part(self.model)

            sizes, (tasks, derived) = Sizes.nominal(graph.inputs), tasks_of(graph)
            self.tasks = tuple(choose_order(tasks, derived, graph.outputs, sizes))
            self._on_cpu = on_cpu
            self.piecewise = self.piecewise_among(tasks)
            self.can_pass = can_pass = _passing_test(self.model, on_cpu)
            self.segments = tuple(
                partition(self.tasks, self.piecewise, self.inputs, sizes, can_pass, stop_at_data)
            )
            effects = Effects()
            self.impure = frozenset(task.node for task in tasks if not effects.is_pure(task.node))
            spilled = 0 if self.temporary.on_disk else vault.spilled_bytes
            self.copied_bytes = vault.held_bytes + spilled  # weights that are memory for good

    def piecewise_among(self, tasks: Iterable[Task]) -> frozenset[Task]:
        """Return the tasks that read a large weight a piece at a time."""
        # On a device, a product is better done there than in pieces from the host.
        eligible = (task for task in tasks if self._on_cpu or task.node.op == "Gather")
        return frozenset(filter(large_weight, eligible))

    def value(self, name: str, verb: str) -> Value:
        """Return the tensor of this name. An error says that the caller wanted to `verb` it."""
        if (value := self.values.get(name)) is None:
            hint = suggestion(str(name), self.values)
            raise InputError(f"cannot {verb} {name!r}: the main graph has no such tensor{hint}")
        return value

    def name(self, value: Value) -> str:
        return self.names.get(value, value.name)


def _flatten(model: Model) -> dict[str, Value]:
    """Move all weights and functions' nodes into the main graph, and return its values by name."""
    graph = model.graph
    linking.take_bodies(model)
    values = {value.name: value for value in graph.values()}
    # As uses by the sink, the results of calls follow what inlining puts in their place.
    results = [v for node in graph.nodes() if model.callee(node) for v in node.results()]
    own = graph.sink.operands()
    graph.set_inputs(graph.sink, own + results)
    inline_calls(model)
    replaced = graph.sink.operands()
    values.update(zip([value.name for value in results], replaced[len(own) :], strict=True))
    graph.set_inputs(graph.sink, replaced[: len(own)])
    lift_constants(model, Context())
    _densify(graph)
    for inner in list(graph.scopes())[1:]:
        for value in [v for v in inner.initializers if v.const and weight_of(v)]:
            graph.adopt(value)
        inner.bind_outputs()
    return values


def _densify(graph: Graph) -> None:
    """Make sparse constants dense, as onnxruntime does, since it cannot return a sparse tensor."""
    for node in graph.nodes():
        sparse = node.get("sparse_value") if node.op == "Constant" else None
        if sparse is not None and (tensor := densified(sparse, graph.model.vault, math.inf)):
            graph.make_constant(node.output, tensor)
            graph.remove(node)
    for value in graph.initializers:
        if isinstance(value.stored, SparseTensorProto):
            value.stored = densified(value.stored, graph.model.vault, math.inf) or value.stored


def _passing_test(model: Model, on_cpu: bool) -> Callable[[Value], bool]:
    """Return a test of whether a value can go from one session to the next.

    Sequences and strings pass as Python objects. A session that is given those cannot also return
    a dtype that numpy lacks, nor leave its results on a device.
    """
    dtypes = {value.dtype for node in model.graph.nodes() for value in node.results()}
    as_objects = on_cpu and not any(map(is_foreign_dtype, dtypes))

    ports = (*model.graph.inputs, *model.graph.outputs)
    meets_objects = any(v.container or v.dtype == TensorProto.STRING for v in ports)

    def can_pass(value: Value) -> bool:
        if is_foreign_dtype(value.dtype):
            return not meets_objects
        if value.container is None:
            return as_objects or value.dtype != TensorProto.STRING
        dtype = value.container.sequence_type.elem_type.tensor_type.elem_type
        return as_objects and bool(bits(dtype)) and not is_foreign_dtype(dtype)

    return can_pass


def known_type(value: Value) -> TypeProto | None:
    """Return a value's type without its shape, or None if the type was not inferred."""
    if value.dtype:
        return helper.make_tensor_type_proto(value.dtype, None)
    return value.container

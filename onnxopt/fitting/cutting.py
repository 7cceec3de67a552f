"""Cut the main graph at other inputs and outputs."""

from collections.abc import Sequence

from onnx import GraphProto, ValueInfoProto

from onnxopt.analysis.annotate import DimNames
from onnxopt.analysis.inference import infer_model
from onnxopt.common.errors import InputError
from onnxopt.common.options import split_tensor_names
from onnxopt.common.text import suggestion
from onnxopt.ir import Graph, Model, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.ir.importer import annotated_names
from onnxopt.ops.standard import type_of
from onnxopt.passes.cleanup import sweep
from onnxopt.passes.constants import lift_constants
from onnxopt.passes.context import Context


def tensor_names(model: Model, texts: Sequence[str], flag: str) -> list[str]:
    """Split lists with commas into names, and raise InputError for one that the graph lacks."""
    known = {value.name for value in model.graph.values()}
    names = split_tensor_names(texts, known, flag)
    for name in (name for name in names if name not in known):
        made = (n.results() for n in model.graph.nodes() if n.proto.name == name and n.results())
        hint = next((f"; the node of that name makes {found[0].name!r}" for found in made), None)
        raise InputError(f"the main graph has no tensor {name!r}{hint or suggestion(name, known)}")
    if model.proto.training_info:
        raise InputError(f"{flag} cannot cut a model that has training graphs")
    return names


def cut(model: Model, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    """Keep what `outputs` need, back to `inputs`. The model's own inputs stay only if needed."""
    graph = model.graph
    values = {value.name: value for value in graph.values()}
    declared = {info.name: info for info in graph.declared}
    if inputs:
        lift_constants(model, Context())  # so that inference can read them all
        infer_model(model)
        names = DimNames(graph)
        values |= {name: _as_input(values[name], names) for name in inputs}
    results = [values[name] for name in outputs]
    graph.declared = [declared.get(value.name) or _declaration(value) for value in results]
    graph.annotated = _prune_annotations(graph, results, values)
    graph.set_inputs(graph.sink, results + [values[name] for name in graph.annotated])
    graph.inputs = list(dict.fromkeys([*(values[name] for name in inputs), *graph.inputs]))
    sweep(graph, lambda _: True)
    drop_unused_inputs(model, inputs)


def drop_unused_inputs(model: Model, keep: Sequence[str]) -> None:
    graph = model.graph
    graph.inputs = [value for value in graph.inputs if value.uses or value.name in keep]
    sweep(graph, lambda _: False)


def _as_input(old: Value, names: DimNames) -> Value:
    """Return an input that takes the place of the tensor, with its name and type."""
    graph = old.graph
    if old in graph.inputs:
        return old
    kind = type_of(old, lambda dim: _declared_name(dim) or names.of(dim))
    if old.shape is None and old.info is not None and old.info.HasField("type"):
        kind = old.info.type  # as behind a custom op, where only the exporter knows
    if kind is None:
        raise InputError(f"{old.name!r} cannot be an input, since its type is not known")
    new = Value(old.name, graph)
    new.info = ValueInfoProto(name=old.name, type=kind)
    graph.replace(old, new)
    old.name = graph.model.fresh_name(old.name)  # its node may stay, for another of its results
    return new


def _declared_name(dim: Dim) -> str:
    """Return the name that the model's own inputs have for the dim, which --dim expects."""
    atoms = map(dims.atom_of, dims.arguments_of(dim, "broadcast") or [dim])
    name, *others = {atom.name if atom else "" for atom in atoms}
    return "" if others else name


def _prune_annotations(graph: Graph, outputs: list[Value], values: dict[str, Value]) -> list[str]:
    """Drop the annotations of tensors that are cut away, and return the names in the others."""
    assert isinstance(graph.proto, GraphProto)
    notes, needed = graph.proto.quantization_annotation, set(outputs)
    for node in reversed(graph.nodes()):
        if not needed.isdisjoint(node.outputs):
            needed.update(node.reads())
    kept = [note for note in notes if values.get(note.tensor_name) in needed]
    del notes[:]
    notes.extend(kept)
    return [name for name in annotated_names(graph.proto) if name in values]


def _declaration(value: Value) -> ValueInfoProto:
    info = ValueInfoProto(name=value.name)
    if value.producer is None and value.const is None and value.info is not None:
        info.type.CopyFrom(value.info.type)
    return info

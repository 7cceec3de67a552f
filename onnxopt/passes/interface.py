"""The changes to inputs and outputs that the user asks for. No other pass makes any."""

from collections.abc import Mapping, Sequence

from onnx import GraphProto, TensorShapeProto, ValueInfoProto

from onnxopt.errors import InputError, suggestion
from onnxopt.ir import Graph, Model, Tensor, Value
from onnxopt.ir.importer import annotated_names
from onnxopt.passes.cleanup import sweep
from onnxopt.shapes.inference import ANONYMOUS
from onnxopt.shapes.standard import declared_dims

Shape = Sequence[int | str | None]


def change(
    model: Model,
    shapes: Mapping[str, Shape],
    dims: Mapping[str, int],
    outputs: Sequence[str] | None,
    freeze: bool,
) -> list[Value]:
    """Returns the inputs that were cut away."""
    if freeze:
        _freeze_inputs(model)
    if shapes or dims:
        _set_shapes(model, shapes, dims)
    return [] if outputs is None else _cut_at_outputs(model, outputs)


def overridable_inputs(model: Model) -> list[Value]:
    graph = model.graph
    pinned = set(graph.pinned)
    return [v for v in graph.inputs if isinstance(v.stored, Tensor) and v.name not in pinned]


def _freeze_inputs(model: Model) -> None:
    """Inputs that have an initializer become constants."""
    graph = model.graph
    for value in overridable_inputs(model):
        assert isinstance(value.stored, Tensor)
        graph.make_constant(value, value.stored)
    graph.inputs = [value for value in graph.inputs if value.const is None]


def _cut_at_outputs(model: Model, names: Sequence[str]) -> list[Value]:
    """Keep only what `names` depend on. Returns the inputs that this has made needless."""
    graph = model.graph
    values = {value.name: value for value in graph.values()}
    # A name with a comma in it is taken whole.
    names = [n for text in names for n in ([text] if text in values else text.split(",")) if n]
    names = list(dict.fromkeys(name if name in values else name.strip() for name in names))
    if not names:
        raise InputError("--outputs needs at least one tensor name")
    for name in names:
        if name not in values:
            raise InputError(f"the main graph has no tensor {name!r}{suggestion(name, values)}")
    if model.proto.training_info:
        raise InputError("--outputs cannot cut a model that has training graphs")
    declared = {info.name: info for info in graph.declared}
    outputs = [values[name] for name in names]
    graph.declared = [declared.get(value.name) or _declaration(value) for value in outputs]
    graph.pinned = _prune_annotations(graph, outputs, values)
    graph.set_inputs(graph.sink, outputs + [values[name] for name in graph.pinned])
    sweep(graph, lambda _: True)
    needless = [value for value in graph.inputs if not value.uses]
    graph.inputs = [value for value in graph.inputs if value.uses]
    sweep(graph, lambda _: True)
    return needless


def _prune_annotations(graph: Graph, outputs: list[Value], values: dict[str, Value]) -> list[str]:
    """Drop the annotations of tensors that are cut away. Returns the names in those that stay."""
    assert isinstance(graph.proto, GraphProto)
    notes, needed = graph.proto.quantization_annotation, set(outputs)
    for node in reversed(graph.nodes()):
        if not needed.isdisjoint(node.outputs):
            inner = (n for scope in node.nested() for n in (*scope.nodes(), scope.sink))
            needed.update(value for reader in (node, *inner) for value in reader.operands())
    kept = [note for note in notes if values.get(note.tensor_name) in needed]
    del notes[:]
    notes.extend(kept)
    return [name for name in annotated_names(graph.proto) if name in values]


def _declaration(value: Value) -> ValueInfoProto:
    info = ValueInfoProto(name=value.name)
    if value.producer is None and value.const is None and value.info is not None:
        info.type.CopyFrom(value.info.type)
    return info


def _set_shapes(model: Model, shapes: Mapping[str, Shape], dims: Mapping[str, int]) -> None:
    """Give inputs new shapes, and fix the named dims wherever they occur."""
    graph = model.graph
    infos = {value.name: value.info for value in graph.inputs if value.info is not None}
    named = {
        dim.dim_param
        for info in infos.values()
        for dim in declared_dims(info.type)
        if dim.dim_param
    }
    for name in dims:
        if name not in named:
            known = f"its inputs have {', '.join(sorted(named))}" if named else "use --input-shape"
            raise InputError(f"the model has no input dim named {name!r}; {known}")
    implied: dict[str, set[int | str | None]] = {}
    overruled = False
    for name, shape in shapes.items():
        if name not in infos:
            raise InputError(f"the model has no input {name!r}; its inputs are {', '.join(infos)}")
        if any(value.name == name and value.stored is not None for value in graph.inputs):
            raise InputError(f"input {name!r} has an initializer, whose shape cannot be changed")
        for old, size in _reshape(infos[name], shape):
            if old.dim_param not in ANONYMOUS:
                implied.setdefault(old.dim_param, set()).add(size)
            overruled |= old.dim_value > 0 and old.dim_value != size
    # Equal names promise equal sizes, unless the user has just said otherwise.
    sizes = {name: size for name, (size, *others) in implied.items() if not others and size}
    for name, size in dims.items():
        if any(isinstance(other, int) and other != size for other in implied.get(name, ())):
            raise InputError(f"--dim and --input-shape disagree on the size of {name!r}")
    for info in (*infos.values(), *graph.declared):
        for dim in declared_dims(info.type):
            if (fixed := {**sizes, **dims}.get(dim.dim_param)) is not None:
                _set_dim(dim, fixed)
    if overruled:
        _forget_shapes(graph)


def _reshape(
    info: ValueInfoProto, shape: Shape
) -> list[tuple[TensorShapeProto.Dimension, int | str | None]]:
    """Returns each dim as it was, with its new size."""
    if not info.type.HasField("tensor_type"):
        raise InputError(f"input {info.name!r} is not a tensor, so it has no shape to set")
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        tensor.shape.dim.extend(TensorShapeProto.Dimension() for _ in shape)
        tensor.shape.SetInParent()
    if len(tensor.shape.dim) != len(shape):
        raise InputError(f"input {info.name!r} has {len(tensor.shape.dim)} dims, not {len(shape)}")
    before = TensorShapeProto(dim=tensor.shape.dim).dim
    changes = []
    for dim, old, size in zip(tensor.shape.dim, before, shape, strict=True):
        if size is not None or not dim.dim_param:  # a dim that is to stay dynamic keeps its name
            _set_dim(dim, size)
            changes.append((old, size))
    return changes


def _set_dim(dim: TensorShapeProto.Dimension, size: int | str | None) -> None:
    dim.ClearField("value")
    if isinstance(size, int):
        dim.dim_value = size
    elif size is not None:
        dim.dim_param = size


def _forget_shapes(root: Graph) -> None:
    """Sizes that were derived from a fixed input size are wrong once that is overruled."""
    for graph in root.scopes():
        inner = [v for v in graph.values() if v.producer or (graph.owner and v in graph.inputs)]
        for info in (*graph.declared, *(value.info for value in inner if value.info)):
            for dim in declared_dims(info.type):
                dim.ClearField("value")

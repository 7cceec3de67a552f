"""Write the inferred facts into the model, as `value_info` and on its outputs."""

from collections import Counter
from collections.abc import Collection, Sequence

from onnx import TypeProto, ValueInfoProto

from onnxopt.ir import Graph, Model, Value, dims
from onnxopt.ir.dims import Dim, Shape
from onnxopt.ops.facts import is_static
from onnxopt.ops.standard import ANONYMOUS, declared_dims, fixed_sizes, type_of


def annotate_values(model: Model, unstated: Collection[Value]) -> None:
    """Declare each result's type from fresh facts, except in functions, whose types vary."""
    names = DimNames(model.graph)
    # Values of one type share a proto, which the exporter names as it writes each.
    shared: dict[object, ValueInfoProto] = {}
    results = (value for node in model.graph.all_nodes() for value in node.outputs)
    for value in (v for v in results if v and v.dtype and v not in unstated):
        key = value.dtype, value.shape
        if (info := shared.get(key)) is None:
            info = shared[key] = ValueInfoProto(type=type_of(value, names.of))
        if value.info is None:
            value.info = info
        elif value.shape is not None:  # else, as behind a custom op, the exporter may know more
            value.info.type.CopyFrom(info.type)
        else:
            _forget_negative_sizes(value.info)


def annotate_outputs(model: Model) -> None:
    """Add what is known to the declared outputs, and drop a subgraph's shapes that are wrong."""
    names = _unambiguous_names(model.graph)
    inputs = set(model.graph.inputs)
    for info, value in zip(model.graph.declared, model.graph.outputs, strict=True):
        if value not in inputs or not info.HasField("type"):
            _sharpen(info, type_of(value, names.get))
            _forget_negative_sizes(info)
    for graph in model.graph.scopes()[1:]:
        for info, value in zip(graph.declared, graph.outputs, strict=True):
            if _contradicts(fixed_sizes(info), value.shape):
                info.type.tensor_type.ClearField("shape")
            _forget_negative_sizes(info)


def _contradicts(declared: Sequence[Dim | None] | None, shape: Shape | None) -> bool:
    if declared is None or shape is None:
        return False
    pairs = zip(declared, shape, strict=False)
    return len(declared) != len(shape) or any(is_static(p) and p[0] != p[1] for p in pairs)


def _forget_negative_sizes(info: ValueInfoProto) -> None:
    """Clear each size of -1, by which exporters mean "any" and at which ONNX's inference fails."""
    for dim in (dim for dim in declared_dims(info.type) if dim.dim_value < 0):
        dim.ClearField("dim_value")


def _sharpen(info: ValueInfoProto, inferred: TypeProto | None) -> None:
    """Add inferred sizes to an output's type. A dim keeps its name unless it turns out fixed."""
    if inferred is None:
        return
    declared, found = info.type.tensor_type, inferred.tensor_type
    if not info.HasField("type") or (
        info.type.HasField("tensor_type") and not declared.HasField("shape")
    ):
        info.type.MergeFrom(inferred)
    elif found.HasField("shape") and len(declared.shape.dim) == len(found.shape.dim):
        for dim, size in zip(declared.shape.dim, found.shape.dim, strict=True):
            if size.HasField("dim_value"):
                dim.dim_value = size.dim_value
            elif size.dim_param and dim.dim_param in ANONYMOUS and dim.dim_value <= 0:
                dim.dim_param = size.dim_param
    elif found.HasField("shape") and info.type.HasField("tensor_type"):  # the rank was wrong
        declared.shape.CopyFrom(found.shape)


def _named_input_dims(root: Graph) -> dict[Dim, str]:
    sizes = (dim for value in root.inputs for dim in value.shape or ())
    return {dim: atom.name for dim in sizes if (atom := dims.atom_of(dim)) and atom.name}


def _unambiguous_names(root: Graph) -> dict[Dim, str]:
    """Return the names of the input dims that share their name with no other."""
    named = _named_input_dims(root)
    counts = Counter(named.values())
    return {dim: name for dim, name in named.items() if counts[name] == 1}


class DimNames:
    """Equal dims get equal names, and no others do: runtimes share buffers by those names.

    Input dims that share the name `batch`, and so may differ, become `batch_1` and `batch_2`.
    """

    def __init__(self, root: Graph) -> None:
        scopes = root.scopes()
        inputs = [value.info for graph in scopes for value in graph.inputs]
        outputs = [info for graph in scopes for info in graph.declared]
        kept = [v.info for graph in scopes for v in graph.values() if v.shape is None]
        infos = (info for info in (*inputs, *outputs, *kept) if info is not None)
        self._taken = {dim.dim_param for info in infos for dim in declared_dims(info.type)}
        self._names, self._counts = _unambiguous_names(root), Counter[str]()
        for dim, name in _named_input_dims(root).items():
            if dim not in self._names:
                self._add(dim, name, name)
        self._symbols = {dims.atom_of(dim): name for dim, name in self._names.items()}

    def of(self, dim: Dim) -> str:
        if dim not in self._names:
            assert not isinstance(dim, int)
            labels = (self._symbols.get(atom, "") for atom in dims.atoms_in(dim))
            readable = all(label.isidentifier() for label in labels)
            self._add(dim, dim.spelled(self._symbols.__getitem__) if readable else "", "dim")
        return self._names[dim]

    def _add(self, dim: Dim, name: str, stem: str) -> None:
        while not name or name in self._taken:
            self._counts[stem] += 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        self._names[dim] = name

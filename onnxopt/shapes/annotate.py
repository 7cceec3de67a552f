"""Write the inferred facts into the model, as `value_info` and on its outputs."""

import copy

from onnx import ValueInfoProto

from onnxopt.ir import Graph, Model, Node, Value, dims
from onnxopt.ir.dims import Dim
from onnxopt.shapes.facts import is_static
from onnxopt.shapes.inference import ANONYMOUS
from onnxopt.shapes.standard import declared_dims, type_of


def annotate_values(model: Model) -> None:
    """The facts must be fresh. Function bodies are left out, since their types vary by call."""
    names = DimNames(model.graph)
    # Values of one type share a proto, which the exporter names as it writes each.
    shared: dict[object, ValueInfoProto] = {}
    nodes = [node for graph in model.graph.scopes() for node in graph.nodes()]
    branches = [branch for node in nodes if node.op == "Add" and (branch := _new_residual(node))]
    for value in (value for node in nodes for value in node.outputs if value and value.dtype):
        key = value.dtype, value.shape
        if key not in shared:
            shared[key] = ValueInfoProto(type=type_of(value, names.of))
        if value.info is None:
            value.info = shared[key]
        elif value.shape is not None:  # else, as behind a custom op, the exporter may know more
            value.info.type.CopyFrom(shared[key].type)
    for value in branches:
        value.info = copy.deepcopy(value.info)
        assert value.info is not None
        dim = next(dim for dim in declared_dims(value.info.type) if dim.dim_param)
        dim.dim_param = f"1*({dim.dim_param})"


def _new_residual(add: Node) -> Value | None:
    """One operand of an Add in front of a layer normalization, unless both were declared alike.

    Once it sees that the two have the same shape, onnxruntime fuses them into a
    SkipLayerNormalization, whose CPU kernel is about four times slower than the nodes that it
    replaces. So one dim of this operand is spelled differently.
    """
    a, b = add.operands()
    if a.shape is None or a.shape != b.shape or len(a.shape) != 3 or is_static(a.shape):
        return None
    if not any(user.op in ("LayerNormalization", "ReduceMean") for user, _ in add.output.uses):
        return None
    first, second = ([*declared_dims(v.info.type)] if v.info else [] for v in (a, b))
    if first and first == second and all(dim.dim_param or dim.dim_value for dim in first):
        return None
    return next((v for v in (a, b) if v.producer and v.dtype and len(v.uses) == 1), None)


def annotate_outputs(model: Model) -> None:
    for info, value in zip(model.graph.declared, model.graph.outputs, strict=True):
        if value not in model.graph.inputs or not info.HasField("type"):
            _sharpen(info, value)


def _sharpen(info: ValueInfoProto, value: Value) -> None:
    """An output keeps the names of its dims, unless a dim turns out to be fixed."""
    inferred = type_of(value, _input_name)
    if inferred is None:
        return
    declared = info.type.tensor_type
    if not info.HasField("type") or (
        info.type.HasField("tensor_type") and not declared.HasField("shape")
    ):
        info.type.MergeFrom(inferred)
    elif value.shape is not None and len(declared.shape.dim) == len(value.shape):
        for dim, found in zip(declared.shape.dim, declared_dims(inferred), strict=False):
            if found.HasField("dim_value"):
                dim.dim_value = found.dim_value
            elif found.dim_param and dim.dim_param in ANONYMOUS and dim.dim_value <= 0:
                dim.dim_param = found.dim_param


def _input_name(dim: Dim) -> str | None:
    atom = dims.atom_of(dim)
    return (atom and atom.name) or None


class DimNames:
    """Equal dims get equal names, and no others do: runtimes share buffers by those names."""

    def __init__(self, root: Graph) -> None:
        inputs = [value.info for graph in root.scopes() for value in graph.inputs]
        outputs = [info for graph in root.scopes() for info in graph.declared]
        kept = [v.info for graph in root.scopes() for v in graph.values() if v.shape is None]
        infos = (info for info in (*inputs, *outputs, *kept) if info is not None)
        self._taken = {dim.dim_param for info in infos for dim in declared_dims(info.type)}
        self._names: dict[Dim, str] = {}
        self._count = 0

    def of(self, dim: Dim) -> str:
        if dim not in self._names:
            self._names[dim] = _input_name(dim) or self._new(dim)
        return self._names[dim]

    def _new(self, dim: Dim) -> str:
        assert not isinstance(dim, int)
        readable = all(atom.name.isidentifier() for atoms in dim.terms for atom in atoms)
        name = repr(dim) if readable else ""
        while not name or name in self._taken:
            self._count += 1
            name = f"dim_{self._count}"
        self._taken.add(name)
        return name

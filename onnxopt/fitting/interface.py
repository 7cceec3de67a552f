"""Change a model's inputs and outputs as the user asks. No other step changes them."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnx import TensorShapeProto, ValueInfoProto

from onnxopt.analysis.shape_errors import describe_shape_error, shape_errors
from onnxopt.common.errors import InputError
from onnxopt.common.indices import Index
from onnxopt.common.text import no_such_port
from onnxopt.fitting.cutting import cut, tensor_names
from onnxopt.fitting.output_slices import slice_outputs
from onnxopt.fitting.pinning import pin, pinned_arrays
from onnxopt.ir import Array, Graph, Model, Node, Tensor, Value
from onnxopt.ops.standard import ANONYMOUS, declared_dims, fixed_sizes

CANNOT_RUN = "the model cannot run with these inputs"

Shape = Sequence[int | str | None]


@dataclass(frozen=True)
class InterfaceOptions:
    """These options change a model's inputs and outputs."""

    shapes: Mapping[str, Shape] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)  # of --set-input
    inputs: Sequence[str] | None = None
    outputs: Sequence[str] | None = None
    freeze: bool = False
    trust_dim_names: bool = False
    slices: Mapping[str, Index] = field(default_factory=dict)  # of outputs

    @property
    def cuts(self) -> bool:
        return self.inputs is not None or self.outputs is not None

    @property
    def sets_sizes(self) -> bool:
        return bool(self.shapes or self.dims or self.values)


@dataclass
class InterfaceChange:
    """This record says what `change_interface` has done to a model."""

    original_inputs: list[Value]  # less those that are constants now
    feed_order: list[str]  # the names of all inputs that the original must be fed
    pinned: dict[str, Array]
    cut_inputs: list[str]  # the tensors that --inputs names
    fixed_dims: dict[str, int]  # the size of each named dim that is fixed now
    freed_dims: list[tuple[str, int, int]]  # each as an input, an axis and its former size
    had_shape_errors: bool
    notes: list[str] = field(default_factory=list)  # for the report


def change_interface(model: Model, wanted: InterfaceOptions) -> InterfaceChange:
    """Apply the options. Raise InputError for a bad one, or if a node can no longer run."""
    graph, model.trusts_dim_names = model.graph, wanted.trust_dim_names
    inputs = [] if wanted.inputs is None else tensor_names(model, wanted.inputs, "--inputs")
    outputs = [info.name for info in graph.declared]
    if wanted.outputs is not None:
        outputs = tensor_names(model, wanted.outputs, "--outputs")
    if both := sorted(wanted.values.keys() & set(inputs)):
        raise InputError(f"{both[0]!r} has a value from --set-input, so it is no input any more")
    # A node that seems unable to run in the model as it came is no fault of the user's.
    excused = set(shape_errors(model)) if wanted.sets_sizes else set()
    inner = set(inputs) - {value.name for value in graph.inputs}
    shapes = {name: shape for name, shape in wanted.shapes.items() if name not in inner}
    freed = list(_freed_dims(graph, shapes))
    sizes = _set_shapes(model, shapes, wanted.dims) if shapes or wanted.dims else {}
    pinned = pinned_arrays(model, wanted.values)
    stored = {value.name for value in graph.inputs if value.stored is not None}
    if shapes := {name: array.shape for name, array in pinned.items() if name not in stored}:
        sizes |= _set_shapes(model, shapes, {})
    order = [value.name for value in graph.inputs if value.stored is None]
    pin(model, pinned)
    if wanted.freeze:
        _freeze_inputs(model, inputs)
    before = list(graph.inputs)
    if wanted.cuts:
        cut(model, inputs, outputs)
    if shapes := {name: shape for name, shape in wanted.shapes.items() if name in inner}:
        sizes |= _set_shapes(model, shapes, {})
    if wanted.sets_sizes:
        refuse_shape_errors(model, excused)
    if wanted.slices:
        slice_outputs(model, wanted.slices)
    return InterfaceChange(before, order, pinned, inputs, sizes, freed, bool(excused))


def _freed_dims(graph: Graph, shapes: Mapping[str, Shape]) -> Iterator[tuple[str, int, int]]:
    """Yield the input, the axis and the size of each fixed dim that the shapes make dynamic."""
    for value in graph.inputs:
        pairs = zip(fixed_sizes(value.info) or (), shapes.get(value.name, ()), strict=False)
        for axis, (old, new) in enumerate(pairs):
            if isinstance(old, int) and not isinstance(new, int):
                yield value.name, axis, old


def refuse_shape_errors(model: Model, excused: Collection[Node] = ()) -> None:
    for node in shape_errors(model):
        if node not in excused:
            raise InputError(f"{CANNOT_RUN}: {describe_shape_error(node)}")


def overridable_inputs(model: Model) -> list[Value]:
    """Return the inputs that have an initializer and may become constants."""
    graph = model.graph
    annotated = set(graph.annotated)
    return [v for v in graph.inputs if isinstance(v.stored, Tensor) and v.name not in annotated]


def _freeze_inputs(model: Model, keep: Sequence[str]) -> None:
    """Turn the inputs that have an initializer into constants, except those in `keep`."""
    graph = model.graph
    for value in (value for value in overridable_inputs(model) if value.name not in keep):
        assert isinstance(value.stored, Tensor)
        graph.make_constant(value, value.stored)
    graph.inputs = [value for value in graph.inputs if value.const is None]


def _set_shapes(
    model: Model, shapes: Mapping[str, Shape], dims: Mapping[str, int]
) -> dict[str, int]:
    """Give inputs new shapes, fix named dims wherever they occur, and return the fixed dims."""
    graph = model.graph
    infos = {value.name: value.info for value in graph.inputs if value.info is not None}
    named = {dim.dim_param for info in infos.values() for dim in declared_dims(info.type)} - {""}
    for name in dims:
        if name not in named:
            known = f"its inputs have {', '.join(sorted(named))}" if named else "use --input-shape"
            raise InputError(f"the model has no input dim named {name!r}; {known}")
    implied: dict[str, set[int | str | None]] = {}
    overruled = False
    for name, shape in shapes.items():
        if name not in infos:
            raise InputError(no_such_port("input", name, infos))
        value = next(value for value in graph.inputs if value.name == name)
        if value.stored is not None:
            raise InputError(f"input {name!r} has an initializer, whose shape cannot be changed")
        _check_rank(value, len(shape))
        for old, size in _declare_shape(infos[name], shape):
            if old.dim_param not in ANONYMOUS:
                implied.setdefault(old.dim_param, set()).add(size)
            overruled |= old.dim_value > 0 and old.dim_value != size
    # Equal names promise equal sizes, unless the user has just said otherwise.
    sizes = {name: size for name, (size, *others) in implied.items() if not others and size}
    for name, size in dims.items():
        if any(isinstance(other, int) and other != size for other in implied.get(name, ())):
            raise InputError(f"--dim and --input-shape disagree on the size of {name!r}")
    sizes |= dims
    for info in (*infos.values(), *_inner_declarations(graph)):
        for dim in declared_dims(info.type):
            if (fixed := sizes.get(dim.dim_param)) is not None:
                _set_dim(dim, fixed)
    if overruled:  # sizes that were derived from the input's old size are wrong now
        for info in _inner_declarations(graph):
            for dim in declared_dims(info.type):
                dim.ClearField("value")
    return {name: size for name, size in sizes.items() if isinstance(size, int)}


def _check_rank(value: Value, rank: int) -> None:
    assert value.info is not None
    tensor = value.info.type.tensor_type
    if tensor.HasField("shape") and len(tensor.shape.dim) != rank:
        readers = [user for user in value.users() if user.op]
        reader = next((user for user in readers if user.op != "Shape"), readers and readers[0])
        why = f", as {reader} expects" if reader else ""
        raise InputError(f"input {value.name!r} has {len(tensor.shape.dim)} dims{why}, not {rank}")


def _declare_shape(
    info: ValueInfoProto, shape: Shape
) -> list[tuple[TensorShapeProto.Dimension, int | str | None]]:
    """Declare the new shape, and return each dim as it was, with its new size."""
    if not info.type.HasField("tensor_type"):
        raise InputError(f"input {info.name!r} is not a tensor, so it has no shape to set")
    tensor = info.type.tensor_type
    if not tensor.HasField("shape"):
        tensor.shape.dim.extend(TensorShapeProto.Dimension() for _ in shape)
        tensor.shape.SetInParent()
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


def _inner_declarations(root: Graph) -> Iterator[ValueInfoProto]:
    """Yield every declared type but those of the model's inputs and initializers."""
    for graph in root.scopes():
        inner = [v for v in graph.values() if v.producer or (graph.owner and v in graph.inputs)]
        yield from (*graph.declared, *(value.info for value in inner if value.info))

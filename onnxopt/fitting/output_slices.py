"""Cut outputs down as numpy would, for --slice-output. `move_slices` does the rest."""

from collections.abc import Mapping

from onnx import TensorShapeProto, ValueInfoProto

from onnxopt.analysis.inference import infer_each_part
from onnxopt.common.errors import InputError
from onnxopt.common.indices import Index, Item
from onnxopt.common.text import no_such_port
from onnxopt.ir import Model, Value
from onnxopt.ops.indexing import OPEN_ENDS
from onnxopt.ops.standard import fixed_sizes
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.target import Target

_END = OPEN_ENDS[-1]


def slice_outputs(model: Model, indices: Mapping[str, Index]) -> None:
    """Raise InputError for an index that does not fit its output."""
    graph = model.graph
    names = [info.name for info in graph.declared]
    infer_each_part(model)
    for name in sorted(indices.keys() - set(names)):
        raise InputError(f"--slice-output: {no_such_port('output', name, names)}")
    sliced: dict[str, Value] = {}
    for position, (info, value) in enumerate(zip(graph.declared, graph.outputs, strict=True)):
        if info.name in indices:
            items = _by_axis(value, info, indices[info.name])
            if info.name not in sliced:
                sliced[info.name] = _indexed(value, items)
            graph.set_input(graph.sink, position, sliced[info.name])
            _declare(info, items)
    graph.bind_outputs()


def _by_axis(value: Value, info: ValueInfoProto, index: Index) -> dict[int, Item]:
    """Return what the index takes along each axis that it cuts, from the last axis to the first."""
    lead = f"--slice-output cannot cut {info.name!r}"
    if (
        value.producer is None
        or value.container
        or (value.producer.frozen and value.name in value.graph.annotated)
    ):
        raise InputError(f"{lead}, which is no tensor that a node computes")
    shape = fixed_sizes(info) if value.shape is None else value.shape
    items = [item for item in index if item is not Ellipsis]
    if shape is None and len(items) < len(index):
        raise InputError(f"{lead} with '...', since its rank is not known")
    spare = 0 if shape is None else len(shape) - len(items)
    if spare < 0:
        raise InputError(f"{lead} on {len(items)} axes, since it has {len(items) + spare}")
    gap = index.index(Ellipsis) if Ellipsis in index else len(items)
    found = {axis + spare * (axis >= gap): item for axis, item in enumerate(items)}
    for axis, item in found.items():
        size = None if shape is None else shape[axis]
        picks = [] if isinstance(item, slice) else [item] if isinstance(item, int) else item
        if isinstance(size, int) and (wrong := [i for i in picks if not -size <= i < size]):
            raise InputError(f"{lead} at index {wrong[0]}, since axis {axis} has {size} entries")
        if isinstance(item, slice) and item.step not in (None, 1) and value.graph.opset < 10:
            raise InputError(f"{lead} in steps before opset 10; raise it with --opset first")
    return {axis: item for axis, item in reversed(found.items()) if item != slice(None)}


def _indexed(value: Value, items: Mapping[int, Item]) -> Value:
    assert value.producer is not None
    graph = Builder(value.producer, Target())
    graph.before, value.info = value.graph.sink, None
    for axis, item in items.items():
        if not isinstance(item, slice):
            value = graph.Gather(value, graph.integers(item), axis=axis)
            continue
        start, stop, step = item.start, item.stop, item.step or 1
        if step < 0:  # ONNX clamps such a start otherwise than numpy, so the axis is turned first
            value = graph.Slice(value, starts=[-1], ends=[-_END], axes=[axis], steps=[-1])
            start, stop = (None if end is None else -1 - end for end in (start, stop))
        ends, steps = [_END if stop is None else stop], None if abs(step) == 1 else [abs(step)]
        value = graph.Slice(value, starts=[start or 0], ends=ends, axes=[axis], steps=steps)
    return value


def _declare(info: ValueInfoProto, items: Mapping[int, Item]) -> None:
    """Forget the sizes of the axes that are cut. Inference states them again."""
    sizes = info.type.tensor_type.shape.dim
    for axis, item in items.items():
        if axis < len(sizes) and isinstance(item, int):
            del sizes[axis]
        elif axis < len(sizes):
            sizes[axis].CopyFrom(TensorShapeProto.Dimension())

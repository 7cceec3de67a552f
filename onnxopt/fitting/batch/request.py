"""Tell from --input-shape whether the user asks for another batch, and on which axes."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from onnx import TensorShapeProto

from onnxopt.common.errors import InputError
from onnxopt.fitting.interface import InterfaceOptions
from onnxopt.ir import Model
from onnxopt.ops.standard import declared_dims, fixed_sizes

Size = int | str | None


class Port(NamedTuple):
    """An input or output has the batch as a factor of `axis`, behind a factor of `outer`."""

    axis: int
    outer: int = 1
    is_new: bool = False  # whether the original lacks that axis


class _Change(NamedTuple):
    """The options give another size to one axis of an input."""

    name: str
    axis: int
    old: int
    new: Size


@dataclass(frozen=True)
class Batch:
    """A batch is to change from the size `old` to `new`, on these axes of the ports."""

    old: int
    new: Size
    inputs: Mapping[str, Port]
    is_certain: bool  # whether its name says that it is a batch, and no sequence
    outputs: Mapping[str, Port] = field(default_factory=dict)

    def declare(self, dim: TensorShapeProto.Dimension, factor: int | None) -> None:
        """Declare a size that is `factor` times the new batch, or an unknown multiple."""
        dim.ClearField("value")
        if factor is not None and isinstance(self.new, int):
            dim.dim_value = self.new * factor
        elif factor is not None and isinstance(self.new, str):
            dim.dim_param = self.new if factor == 1 else f"{factor}*{self.new}"

    def sized(self, wanted: InterfaceOptions, size: int) -> InterfaceOptions:
        """Return the options with another size for the batch."""
        shapes = {name: list(shape) for name, shape in wanted.shapes.items()}
        for name in self.inputs.keys() & shapes.keys():
            shapes[name][self.inputs[name].axis] = size
        dims = {name: given for name, given in wanted.dims.items() if name != self.new}
        if isinstance(self.new, str) and self.inputs.keys() - shapes.keys():
            dims[self.new] = size
        return replace(wanted, shapes=shapes, dims=dims)


def requested_batch(model: Model, wanted: InterfaceOptions) -> Batch | None:
    """Return the batch that the options change, if any. `model` has the inputs of the result."""
    declared = {v.name: v.info for v in model.graph.inputs if v.info and v.stored is None}
    changes = [
        _Change(name, axis, old, new)
        for name, shape in wanted.shapes.items()
        if len(sizes := fixed_sizes(declared.get(name)) or ()) == len(shape)
        for axis, (old, new) in enumerate(zip(sizes, shape, strict=True))
        if isinstance(old, int) and old > 0 and old != new and new != 0
    ]
    named = [x for x in changes if _is_batch_name(x.new, x.axis)]
    found = named or [x for x in changes if x.axis == 0] or [x for x in changes if x.old == 1]
    if not found:
        return None
    first, inputs = found[0], dict[str, Port]()
    for change in changes:
        if (change.old, change.new) == (first.old, first.new):
            if named and change.name in inputs:
                raise InputError(f"input {change.name!r} can have {first.new!r} on only one axis")
            inputs.setdefault(change.name, Port(change.axis))
        elif named and (change in named or change.new == first.new):
            raise InputError(
                f"only one batch can be changed at a time, but {first.name!r} has one of "
                f"{first.old} as {first.new!r}, and {change.name!r} one of {change.old} as "
                f"{change.new!r}"
            )
    for name, info in declared.items():
        shape = wanted.shapes.get(name) or [dim.dim_param for dim in declared_dims(info.type)]
        pairs = zip(shape, fixed_sizes(info) or (), strict=False)
        for axis, (new, old) in enumerate(pairs):  # the exporter may have left this batch open
            is_like = isinstance(new, str) or (name in wanted.shapes and axis == first.axis)
            if old is None and new == first.new and is_like:
                inputs.setdefault(name, Port(axis))
    return Batch(first.old, first.new, inputs, bool(named))


def _is_batch_name(size: Size, axis: int) -> bool:
    name = size.lower() if isinstance(size, str) else ""
    return "batch" in name or (axis == 0 and name in ("b", "bs", "n"))

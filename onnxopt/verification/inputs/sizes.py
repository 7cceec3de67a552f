"""The shapes of generated inputs: small ones, realistic ones, and those that defy dim names."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from types import MappingProxyType
from typing import NamedTuple

from onnx import TensorShapeProto, ValueInfoProto

from onnxopt.ops.standard import ANONYMOUS, declared_dims, fixed_sizes
from onnxopt.verification.inputs.jagged import fixed_batch, with_fitting_dims
from onnxopt.verification.inputs.signature import Hints

Shapes = dict[str, tuple[int, ...]]
Asked = Mapping[str, Sequence[int | None]]
_Dims = Sequence[TensorShapeProto.Dimension]


class Plan(NamedTuple):
    """Sizes: the first for an input's batch axis, and the others for the other dims in turn."""

    sizes: tuple[int, ...]
    cache: int = 3  # tokens in a cache of keys and values
    tied: bool = False  # whether a cache and its mask keep to the names of their dims
    asked: Asked = MappingProxyType({})  # settled shapes, which the other inputs follow


# From distinct small sizes to those that suit tied dims, strides and audio windows.
PLANS = (
    Plan((2, 5, 7, 3)),
    Plan((3, 9, 4, 6), 2),
    Plan((1, 64, 96)),
    Plan((2, 6), 0),
    Plan((3, 8), 0),
    Plan((2, 96, 32)),
    Plan((3, 32)),
    Plan((1, 256)),
    Plan((2, 512)),
    Plan((3, 288)),
    Plan((4, 4), 0),
    Plan((1, 224)),
    Plan((1, 640)),
    Plan((2, 1), 4),
    Plan((1, 1), 0),
)
# Realistic sizes, and after them those for a model that has a limit or runs out of time.
_TOKENS = (
    Plan((1, 131, 139, 137), 117),
    Plan((1, 131), 117),
    Plan((1, 160), 0),
    Plan((1, 128), 0),
    Plan((1, 1), 127),
    *(Plan((1, size), 0) for size in (100, 77, 64, 32, 16)),
)
_IMAGES = (Plan((1, 256, 320)), *(Plan((1, size)) for size in (256, 224, 512, 128, 64, 32, 16)))
_SOUNDS = (Plan((1, 16000)), Plan((1, 4096)))
_ROWS = tuple(Plan((size, size), 0) for size in (131, 64, 16))
_MOST_REALISTIC, _MOST_IN_ROWS = 1 << 23, 1 << 20  # elements
_TREE_ROWS = 64


class Layout(NamedTuple):
    shapes: Shapes
    tokens: int | None  # the length of the sequence, if there seems to be one

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def lay_out(inputs: Sequence[ValueInfoProto], hints: Hints, plan: Plan) -> Layout:
    if hints.jagged:
        inputs = _with_asked_dims(inputs, plan.asked)
        batch = fixed_batch(inputs, hints.jagged) or plan.sizes[0]
        plan = plan._replace(sizes=(batch, *plan.sizes[1:]))
        inputs = with_fitting_dims(inputs, hints.jagged, batch)
    sizer = _Sizer({info.name: _dims(info, hints, plan.asked) for info in inputs}, hints, plan)
    return Layout({info.name: sizer.shapes[info.name] for info in inputs}, sizer.tokens)


def following(inputs: Sequence[ValueInfoProto], hints: Hints, asked: Asked) -> list[Plan]:
    """Plans with the asked shapes. In the first, dims that have no name take their sizes too."""
    plans = list(PLANS)
    for info in (info for info in inputs if info.name in asked):
        dims, shape = _dims(info, hints, asked), asked[info.name]
        batch = _batch_axis(dims)
        free = {i: n for i, n in enumerate(shape[: len(dims)]) if n and not _is_fixed(dims[i])}
        if free and hints.roles.of.get(info.name) != "cache":
            first = free.pop(batch, 1) if batch is not None else 1
            sizes = (first, *(free.values() or PLANS[0].sizes[1:]))
            plans[:0] = Plan(sizes), Plan(sizes, 0)
            break
    return [plan._replace(asked=asked) for plan in plans]


def realistic(inputs: Sequence[ValueInfoProto], hints: Hints) -> Iterator[Plan]:
    """From the most realistic on. One sample of a fixed size, such as a photo, needs none."""
    small, longer = (lay_out(inputs, hints, Plan((1, n), n)).shapes for n in (2, 3))
    grown = [
        (shape, sum(a != b for a, b in zip(shape, longer[name], strict=True)))
        for name, shape in small.items()
        if shape != longer[name] and hints.roles.of.get(name) not in ("cache", "mask")
    ]
    plans: Sequence[Plan] = _TOKENS if small != longer else _ROWS
    if any(count > 1 and len(shape) > 3 - hints.convolves for shape, count in grown):
        plans = _IMAGES
    elif any(math.prod(shape) == 2 for shape, _ in grown) and hints.convolves:
        plans = _TOKENS if hints.roles.lookups else (*_SOUNDS, *_TOKENS)
    most = _MOST_IN_ROWS if plans is _ROWS else _MOST_REALISTIC
    return (plan for plan in plans if lay_out(inputs, hints, plan).elements <= most)


def longer(hints: Hints, shapes: Shapes) -> list[Plan]:
    """Beyond the realistic `shapes`, for a model that takes them at next to no cost."""
    # Either axis of a matrix may be the one that is long in use.
    matrices = not hints.roles.lookups and all(len(shape) <= 2 for shape in shapes.values())
    return [Plan(sizes, 0) for sizes in [(131, 520)] * matrices + [(1, 520), (1, 512), (520, 520)]]


def untied(inputs: Sequence[ValueInfoProto], hints: Hints, shapes: Shapes) -> Iterator[Shapes]:
    """Copies of `shapes` in which one or two dims part from the others of their name."""
    jagged = {name for entry in hints.jagged for name in entry.fed.values()}
    named: dict[str, dict[tuple[str, int], list[tuple[str, int]]]] = {}
    for name, axis, label in _named_dims([info for info in inputs if info.name not in jagged]):
        # The caches of all layers change as one.
        group = "" if hints.roles.of.get(name) == "cache" else name, axis
        named.setdefault(label, {}).setdefault(group, []).append((name, axis))
    shared = [list(groups.values()) for groups in named.values() if len(groups) > 1]
    # The ends of a list, so that a model with many inputs gets to all of its names.
    singles = [group for groups in shared for group in (*groups[:2], *groups[2:][-2:])]
    pairs = [a + b for groups in shared if len(groups) > 3 for a, b in combinations(groups[:4], 2)]
    for places, factor in ((singles, 2.0), (singles, 0.5), (singles, 0.0), (pairs, 2.0)):
        for place in places:
            changed = {name: list(shape) for name, shape in shapes.items()}
            for name, axis in place:
                changed[name][axis] = max(1, int(shapes[name][axis] * factor))
            yield {name: tuple(shape) for name, shape in changed.items()}


def unscalared(inputs: Sequence[ValueInfoProto], shapes: Shapes) -> Iterator[Shapes]:
    """Copies of `shapes` with [1] for every scalar, and then for each on its own."""
    scalars = [i.name for i in inputs if shapes[i.name] == () and i.type.HasField("tensor_type")]
    for names in (scalars, *([name] for name in scalars)):
        yield shapes | dict.fromkeys(names, (1,))


def defies_declaration(inputs: Sequence[ValueInfoProto], shapes: Shapes) -> bool:
    """Whether dims of one name differ, or a scalar has an axis. onnxruntime lets both pass."""
    sizes: dict[str, int] = {}
    named = ((label, shapes[name][axis]) for name, axis, label in _named_dims(inputs))
    if any(sizes.setdefault(label, size) != size for label, size in named):
        return True
    return any(shapes[info.name] and fixed_sizes(info) == () for info in inputs)


def _named_dims(inputs: Sequence[ValueInfoProto]) -> Iterator[tuple[str, int, str]]:
    for info in inputs:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param not in ANONYMOUS:
                yield info.name, axis, dim.dim_param


def _is_fixed(dim: TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _dims(info: ValueInfoProto, hints: Hints, asked: Asked) -> _Dims:
    """Those of the tensor, or of the tensors in a container; made up if the rank is open."""
    kind = info.type
    while kind.HasField("sequence_type") or kind.HasField("optional_type"):
        kind = getattr(kind, kind.WhichOneof("value") or "").elem_type
    if kind.tensor_type.HasField("shape"):
        return kind.tensor_type.shape.dim
    rank = len(asked[info.name]) if info.name in asked else hints.ranks.get(info.name, 2)
    return [TensorShapeProto.Dimension()] * rank


def _batch_axis(dims: _Dims) -> int | None:
    dynamic = [(axis, dim.dim_param) for axis, dim in enumerate(dims[:2]) if not _is_fixed(dim)]
    by_name = [axis for axis, label in dynamic if "batch" in label.lower()]
    by_place = [axis for axis, label in dynamic[:1] if axis == 0 or label in ANONYMOUS]
    return next(iter(by_name + by_place), None)


def _with_asked_dims(inputs: Sequence[ValueInfoProto], asked: Asked) -> list[ValueInfoProto]:
    """A copy in which the asked sizes are fixed, and so are the other dims of their names."""
    named = {
        label: asked[name][axis]
        for name, axis, label in _named_dims(inputs)
        if name in asked and asked[name][axis] is not None
    }
    copies = [ValueInfoProto(name=info.name, type=info.type) for info in inputs]
    for info in copies:
        for axis, dim in enumerate(declared_dims(info.type)):
            own = asked[info.name][axis] if info.name in asked else None
            if (size := named.get(dim.dim_param) if own is None else own) is not None:
                dim.dim_value = size
    return copies


class _Sizer:
    def __init__(self, inputs: Mapping[str, _Dims], hints: Hints, plan: Plan) -> None:
        self._inputs, self._hints, self._plan, self._roles = inputs, hints, plan, hints.roles.of
        self._cache, self._count = plan.cache, 0
        self._labels: dict[str, int] = {}
        self._shared = set[str]()  # the labels of the tokens and the cache
        self.shapes: Shapes = {}
        self.tokens: int | None = None
        self._batch = {name: _batch_axis(dims) for name, dims in inputs.items()}
        self._spans = {
            (name, axis): span
            for name, dims in inputs.items()
            for axis, dim in enumerate(dims)
            if not _is_fixed(dim) and (span := self._span(name, axis))
        }
        if "cache" not in {*self._spans.values(), *self._roles.values()}:
            self._spans = {}
        order = sorted(inputs, key=self._rank)
        for name in reversed([name for name in order if name in plan.asked]):
            for axis, (dim, size) in enumerate(zip(inputs[name], plan.asked[name], strict=False)):
                if size is not None and self._spans.get((name, axis)) == "cache":
                    self._cache = size
                if size is not None and dim.dim_param not in ANONYMOUS:
                    self._labels[dim.dim_param] = size
        for name in order:
            self._lay_out(name)

    def _rank(self, name: str) -> tuple[bool, bool, bool, bool]:
        """Sequences of ids lead. Caches, masks and lengths follow from the sizes of the others."""
        role, is_flat = self._roles.get(name), len(self._inputs[name]) < 2
        follows = role in ("mask", "length")
        return follows, role == "cache", is_flat, name not in self._hints.roles.lookups

    def _span(self, name: str, axis: int) -> str | None:
        """Whether an axis runs over the cache, or over the cache and the new tokens together."""
        dims, role = self._inputs[name], self._roles.get(name)
        label = dims[axis].dim_param.lower()
        if axis == self._batch[name]:
            return None
        if role == "mask":
            return "total" if axis == len(dims) - 1 else None
        is_cache = role == "cache" or label.startswith(("past", "cache"))
        return "cache" if is_cache and "encoder" not in name.lower() + label else None

    def _lay_out(self, name: str) -> None:
        dims, shape = self._inputs[name], list[int]()
        asked = self._plan.asked.get(name, [None] * len(dims))
        for axis, size in enumerate(asked):
            shape.append(self._size(name, axis) if size is None else size)
        self.shapes[name] = tuple(shape)
        if self.tokens is None and len(dims) > 1 and self._roles.get(name) != "cache":
            others = (i for i in range(len(dims)) if i != self._batch[name])
            axis = next((i for i in others if not _is_fixed(dims[i])), 1)
            self.tokens = shape[axis]
            self._shared.add(dims[axis].dim_param)
            for (other, place), span in self._spans.items():
                total = self._plan.asked[other][place] if other in self._plan.asked else None
                if span == "total" and total is not None and total >= self.tokens:
                    self._cache = total - self.tokens

    def _size(self, name: str, axis: int) -> int:
        dims, sizes = self._inputs[name], self._plan.sizes
        if _is_fixed(dims[axis]):
            return dims[axis].dim_value
        label, span, batch = dims[axis].dim_param, self._spans.get((name, axis)), self._batch[name]
        named, (wide_axis, width) = label not in ANONYMOUS, self._hints.widths.get(name, (0, 0))
        if width and axis == wide_axis % len(dims):
            size = width
        elif "num_channels" in label:
            size = 3
        elif axis == 0 and self._hints.thresholds:  # each row meets only one leaf of a tree
            size = max(sizes[0], _TREE_ROWS * min(sizes[0], 4))
        elif axis == batch:
            size = sizes[0]
        elif span:
            size = self._cache + (self.tokens or 1) * (span == "total")
            # Exporters give the tokens, the cache and the mask one name, though they differ.
            if label in self._shared and not self._plan.tied:
                return size
            self._shared |= {label} if span == "cache" else set()
        else:
            earlier = sum(not _is_fixed(dim) for dim in dims[:axis])
            new = named and label not in self._labels
            size = sizes[1 + (self._count if new else max(earlier - 1, 0)) % (len(sizes) - 1)]
            self._count += new
        return self._labels.setdefault(label, size) if named else size

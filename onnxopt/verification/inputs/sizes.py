"""Choose the shapes of generated inputs: small, realistic, or in defiance of the declared ones."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import combinations
from types import MappingProxyType
from typing import NamedTuple

from onnx import TensorShapeProto, ValueInfoProto

from onnxopt.ops.standard import ANONYMOUS, declared_dims, fixed_sizes
from onnxopt.verification.inputs.jagged import fixed_batch
from onnxopt.verification.inputs.signature import Hints

Shapes = dict[str, tuple[int, ...]]
PartialShapes = Mapping[str, Sequence[int | None]]
_Dims = Sequence[TensorShapeProto.Dimension]


class Sizing(NamedTuple):
    """A sizing gives its first size to the batch axis, and the rest to the other dims in turn."""

    sizes: tuple[int, ...]
    cache: int = 3  # tokens in a cache of keys and values
    tied: bool = False  # whether a cache and its mask keep to the names of their dims
    requested: PartialShapes = MappingProxyType({})  # which the other inputs follow


# From distinct small sizes to those that suit tied dims, strides and audio windows.
SIZINGS = (
    Sizing((2, 5, 7, 3)),
    Sizing((3, 9, 4, 6), 2),
    Sizing((1, 64, 96)),
    Sizing((2, 6), 0),
    Sizing((3, 8), 0),
    Sizing((2, 96, 32)),
    Sizing((3, 32)),
    Sizing((1, 256)),
    Sizing((2, 512)),
    Sizing((3, 288)),
    Sizing((4, 4), 0),
    Sizing((1, 224)),
    Sizing((1, 640)),
    Sizing((2, 1), 4),
    Sizing((1, 1), 0),
)
# For the first step of a decoder, whose cache is empty.
PROMPTS, LONG_PROMPTS = (Sizing((2, 5, 11), 0), Sizing((1, 1, 11), 0)), (Sizing((1, 131, 139), 0),)
# Realistic sizes, and after them those for a model that has a limit or runs out of time.
_TOKENS = (
    Sizing((1, 131, 139, 137), 117),
    Sizing((1, 131), 117),
    Sizing((1, 160), 0),
    Sizing((1, 128), 0),
    Sizing((1, 1), 127),
    *(Sizing((1, size), 0) for size in (100, 77, 64, 32, 16)),
)
_IMAGES = (Sizing((1, 256, 320)), *(Sizing((1, size)) for size in (256, 224, 512, 128, 64, 32, 16)))
_SOUNDS = (Sizing((1, 16000)), Sizing((1, 4096)))
_ROWS = tuple(Sizing((size, size), 0) for size in (131, 64, 16))
_MOST_REALISTIC, _MOST_IN_ROWS = 1 << 23, 1 << 20  # elements
_TREE_ROWS = 64


class Layout(NamedTuple):
    shapes: Shapes
    tokens: int | None  # the length of the sequence, if there seems to be one
    cached: int = 0  # the tokens that come before it

    @property
    def elements(self) -> int:
        return sum(map(math.prod, self.shapes.values()))


def lay_out(inputs: Sequence[ValueInfoProto], hints: Hints, sizing: Sizing) -> Layout:
    if hints.jagged:
        inputs = [ValueInfoProto(name=info.name, type=info.type) for info in inputs]
        requested = sizing.requested.items()
        fix_dims(inputs, (((n, i), x) for n, shape in requested for i, x in enumerate(shape)))
        batch = fixed_batch(inputs, hints.jagged) or sizing.sizes[0]
        sizing = sizing._replace(sizes=(batch, *sizing.sizes[1:]))
        ranks = {info.name: len(info.type.tensor_type.shape.dim) for info in inputs}
        fitting = (x.leading_sizes(ranks.get(x.counter, 0), batch) for x in hints.jagged)
        fix_dims(inputs, (item for sizes in fitting for item in sizes.items()), tied=True)
    sizer = _Sizer(
        {info.name: _dims(info, hints, sizing.requested) for info in inputs}, hints, sizing
    )
    return Layout(
        {info.name: sizer.shapes[info.name] for info in inputs}, sizer.tokens, sizer.cached
    )


def fix_dims(
    inputs: Sequence[ValueInfoProto],
    sizes: Iterable[tuple[tuple[str, int], int | None]],
    tied: bool = False,
) -> None:
    """Make dynamic dims static, by input and axis, and with them the other dims of their names.

    If `tied`, the first size for a name also overrides later sizes for dims of that name.
    """
    dims = {(i.name, axis): dim for i in inputs for axis, dim in enumerate(declared_dims(i.type))}
    named: dict[str, int] = {}
    for place, size in sizes:
        if size is not None and place in dims and not _is_fixed(dim := dims[place]):
            first = size if dim.dim_param in ANONYMOUS else named.setdefault(dim.dim_param, size)
            dim.dim_value = first if tied else size
    for dim in (dim for dim in dims.values() if dim.dim_param in named):
        dim.dim_value = named[dim.dim_param]


def small(hints: Hints) -> list[Sizing]:
    """Return the small sizings, and after them those for a model that takes only one length."""
    return [*SIZINGS, *(Sizing((batch, hints.length)) for batch in (2, 1) if hints.length)]


def following(
    inputs: Sequence[ValueInfoProto], hints: Hints, requested: PartialShapes
) -> list[Sizing]:
    """Return sizings with the requested shapes. In the first, unnamed dims take those sizes too."""
    sizings = small(hints)
    for info in (info for info in inputs if info.name in requested):
        dims, shape = _dims(info, hints, requested), requested[info.name]
        batch = _batch_axis(dims)
        free = {i: n for i, n in enumerate(shape[: len(dims)]) if n and not _is_fixed(dims[i])}
        if free and hints.roles.of.get(info.name) != "cache":
            first = free.pop(batch, 1) if batch is not None else 1
            sizes = (first, *(free.values() or SIZINGS[0].sizes[1:]))
            sizings[:0] = Sizing(sizes), Sizing(sizes, 0)
            break
    return [sizing._replace(requested=requested) for sizing in sizings]


def realistic(inputs: Sequence[ValueInfoProto], hints: Hints) -> Iterator[Sizing]:
    """Return sizings from the most realistic on, as far as the inputs stay small enough."""
    small, longer = (lay_out(inputs, hints, Sizing((1, n), n)).shapes for n in (2, 3))
    grown = [
        (shape, sum(a != b for a, b in zip(shape, longer[name], strict=True)))
        for name, shape in small.items()
        if shape != longer[name] and hints.roles.of.get(name) not in ("cache", "mask")
    ]
    sizings: Sequence[Sizing] = _TOKENS if small != longer else _ROWS
    if any(count > 1 and len(shape) > 3 - hints.convolves for shape, count in grown):
        sizings = _IMAGES
    elif any(math.prod(shape) == 2 for shape, _ in grown) and hints.convolves:
        sizings = _TOKENS if hints.roles.lookups else (*_SOUNDS, *_TOKENS)
    most = _MOST_IN_ROWS if sizings is _ROWS else _MOST_REALISTIC
    return (sizing for sizing in sizings if lay_out(inputs, hints, sizing).elements <= most)


def longer(hints: Hints, shapes: Shapes) -> list[Sizing]:
    """Return sizings beyond the realistic `shapes`, for a model that takes them cheaply."""
    # Either axis of a matrix may be the one that is long in use.
    matrices = not hints.roles.lookups and all(len(shape) <= 2 for shape in shapes.values())
    return [
        Sizing(sizes, 0) for sizes in [(131, 520)] * matrices + [(1, 520), (1, 512), (520, 520)]
    ]


def unequal_named_dims(
    inputs: Sequence[ValueInfoProto], hints: Hints, shapes: Shapes
) -> Iterator[Shapes]:
    """Yield copies of `shapes` in which one or two dims differ from the others of their name."""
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


def scalars_as_vectors(inputs: Sequence[ValueInfoProto], shapes: Shapes) -> Iterator[Shapes]:
    """Yield copies of `shapes` with [1] for every scalar, and then for each on its own."""
    scalars = [i.name for i in inputs if shapes[i.name] == () and i.type.HasField("tensor_type")]
    for names in (scalars, *([name] for name in scalars)):
        yield shapes | dict.fromkeys(names, (1,))


def defies_declaration(inputs: Sequence[ValueInfoProto], shapes: Shapes) -> bool:
    """Return whether dims of one name differ or a scalar has an axis, as onnxruntime allows."""
    sizes: dict[str, int] = {}
    named = ((label, shapes[name][axis]) for name, axis, label in _named_dims(inputs))
    if any(sizes.setdefault(label, size) != size for label, size in named):
        return True
    return any(shapes[info.name] and fixed_sizes(info) == [] for info in inputs)


def _named_dims(inputs: Sequence[ValueInfoProto]) -> Iterator[tuple[str, int, str]]:
    for info in inputs:
        for axis, dim in enumerate(info.type.tensor_type.shape.dim):
            if dim.dim_param not in ANONYMOUS:
                yield info.name, axis, dim.dim_param


def _is_fixed(dim: TensorShapeProto.Dimension) -> bool:
    return dim.HasField("dim_value") and dim.dim_value >= 0


def _dims(info: ValueInfoProto, hints: Hints, requested: PartialShapes) -> _Dims:
    """Return the dims of a tensor or of a container's tensors, made up if the rank is open."""
    kind = info.type
    while kind.HasField("sequence_type") or kind.HasField("optional_type"):
        kind = getattr(kind, kind.WhichOneof("value") or "").elem_type
    if kind.tensor_type.HasField("shape"):
        return kind.tensor_type.shape.dim
    rank = len(requested[info.name]) if info.name in requested else hints.ranks.get(info.name, 2)
    return [TensorShapeProto.Dimension()] * rank


def _batch_axis(dims: _Dims) -> int | None:
    dynamic = [(axis, dim.dim_param) for axis, dim in enumerate(dims[:2]) if not _is_fixed(dim)]
    by_name = [axis for axis, label in dynamic if "batch" in label.lower()]
    by_place = [axis for axis, label in dynamic[:1] if axis == 0 or label in ANONYMOUS]
    return next(iter(by_name + by_place), None)


class _Sizer:
    def __init__(self, inputs: Mapping[str, _Dims], hints: Hints, sizing: Sizing) -> None:
        self._inputs, self._hints, self._sizing, self._roles = inputs, hints, sizing, hints.roles.of
        self._cache, self._count = sizing.cache, 0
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
        for name in reversed([name for name in order if name in sizing.requested]):
            for axis, (dim, size) in enumerate(
                zip(inputs[name], sizing.requested[name], strict=False)
            ):
                if size is not None and self._spans.get((name, axis)) == "cache":
                    self._cache = size
                if size is not None and dim.dim_param not in ANONYMOUS:
                    self._labels[dim.dim_param] = size
        for name in order:
            self._lay_out(name)

    @property
    def cached(self) -> int:
        return self._cache if "cache" in self._roles.values() else 0

    def _rank(self, name: str) -> tuple[bool, bool, bool, bool]:
        """Order the inputs: ids lead, and caches, masks and lengths follow their sizes."""
        role, is_flat = self._roles.get(name), len(self._inputs[name]) < 2
        follows = role in ("mask", "length")
        return follows, role == "cache", is_flat, name not in self._hints.roles.lookups

    def _span(self, name: str, axis: int) -> str | None:
        """Return whether an axis runs over the cache, or over the cache and the new tokens."""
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
        requested = self._sizing.requested.get(name, [None] * len(dims))
        for axis, size in enumerate(requested):
            shape.append(self._size(name, axis) if size is None else size)
        self.shapes[name] = tuple(shape)
        if self.tokens is None and len(dims) > 1 and self._roles.get(name) != "cache":
            others = (i for i in range(len(dims)) if i != self._batch[name])
            axis = next((i for i in others if not _is_fixed(dims[i])), 1)
            self.tokens = shape[axis]
            self._shared.add(dims[axis].dim_param)
            for (other, place), span in self._spans.items():
                total = (
                    self._sizing.requested[other][place]
                    if other in self._sizing.requested
                    else None
                )
                if span == "total" and total is not None and total >= self.tokens:
                    self._cache = total - self.tokens

    def _size(self, name: str, axis: int) -> int:
        dims, sizes = self._inputs[name], self._sizing.sizes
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
            if label in self._shared and not self._sizing.tied:
                return size
            self._shared |= {label} if span == "cache" else set()
        else:
            earlier = sum(not _is_fixed(dim) for dim in dims[:axis])
            new = named and label not in self._labels
            size = sizes[1 + (self._count if new else max(earlier - 1, 0)) % (len(sizes) - 1)]
            self._count += new
        return self._labels.setdefault(label, size) if named else size

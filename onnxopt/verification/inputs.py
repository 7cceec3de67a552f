"""Inputs for a model that we know only by its signature and a few hints."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TensorShapeProto, TypeProto, ValueInfoProto

from onnxopt.errors import OnnxoptError
from onnxopt.ir.tensor import Array, bits, dtype_name, numpy_dtype
from onnxopt.shapes.inference import ANONYMOUS
from onnxopt.verification.jagged_inputs import fixed_batch, with_fitting_dims
from onnxopt.verification.signature import Hints

Feed = dict[str, Any]


class Plan(NamedTuple):
    """Sizes: the first for an input's first axis, and the others for the other dims in turn."""

    sizes: tuple[int, ...]
    cache: int = 3  # tokens in a cache of keys and values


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
    Plan((1, 1), 0),
)
# From the most telling to the most likely to be accepted.
LEVELS = ("varied", "binary", "plain", "zero indices")
# Each trial has its own turn. Faint numbers show an epsilon, patches wake up an image model,
# and where there is no image, that turn has large numbers, which show a clip.
TURNS = ("right", "left and faint", "patches", "right")

_MOST_ELEMENTS = 1 << 26
_PATCH = 4
_TREE_ROWS = 64
_CACHE = re.compile("past|cache", re.IGNORECASE)


class NoInputError(OnnxoptError):
    """No value can be made for an input."""


class Recipe(NamedTuple):
    plan: Plan
    level: str
    turn: int


def make_feed(
    inputs: Sequence[ValueInfoProto], hints: Hints, recipe: Recipe, given: Mapping[str, Any]
) -> Feed:
    """What is `given` stays, and its sizes hold for the dims of the same name."""
    if batch := fixed_batch(inputs, hints.jagged):
        recipe = recipe._replace(plan=recipe.plan._replace(sizes=(batch, *recipe.plan.sizes[1:])))
    infos = list(inputs) if given else with_fitting_dims(inputs, hints.jagged, recipe.plan.sizes[0])
    maker = _Maker(hints, recipe, any(_CACHE.search(info.name) for info in infos))
    for info in infos:
        if isinstance(given.get(info.name), np.ndarray):
            maker.learn(info.type.tensor_type.shape.dim, given[info.name].shape)
    # Masks and lengths follow from the sizes of the others.
    ordered = sorted(infos, key=lambda info: _is_mask(info.name) or _is_length(info.name))
    feed = {i.name: maker.value(i.name, i.type) for i in ordered if i.name not in given}
    for name, position, categories in hints.columns:
        with suppress(IndexError, KeyError, TypeError, ValueError):
            column = feed[name][...] if position is None else feed[name][..., position]
            column[...] = maker.random.choice(np.array(categories, object), column.shape)
    feed, filled = {**feed, **given}, set(given)
    for entry in hints.jagged:
        # Where the sizes cannot be made to fit, the original says why.
        with suppress(IndexError, KeyError, TypeError, ValueError):
            entry.fill(feed, filled, {other.counter for other in hints.jagged}, maker.random)
    return feed


def _is_mask(name: str) -> bool:
    return "mask" in name.lower()


def _is_length(name: str) -> bool:
    return re.search(r"len(s|gths?)?$", name.lower()) is not None


class _Maker:
    def __init__(self, hints: Hints, recipe: Recipe, has_cache: bool) -> None:
        self._hints, self._has_cache = hints, has_cache
        self._plan, self._level, self._turn = recipe
        self.random = np.random.default_rng(
            [*self._plan.sizes, LEVELS.index(self._level), self._turn]
        )
        self._sizes: dict[str, int] = {}
        self._tokens: int | None = None  # the second dim of the first input that has one
        self._named = self._flags = 0

    def learn(self, dims: Sequence[TensorShapeProto.Dimension], shape: Sequence[int]) -> None:
        self._sizes.update(
            (d.dim_param, n)
            for d, n in zip(dims, shape, strict=False)
            if d.dim_param not in ANONYMOUS
        )
        if self._tokens is None and len(shape) > 1:
            self._tokens = shape[1]

    def value(self, name: str, kind: TypeProto) -> Any:
        which = kind.WhichOneof("value")
        if which == "optional_type":
            return self.value(name, kind.optional_type.elem_type)
        if which == "sequence_type":
            return [self.value(name, kind.sequence_type.elem_type) for _ in range(2)]
        if which == "map_type":
            keys = self._content(name, numpy_dtype(kind.map_type.key_type), [8]).tolist()
            dtype = numpy_dtype(kind.map_type.value_type.tensor_type.elem_type)
            return dict(zip(keys, self._content("", dtype, [8]).tolist(), strict=True))
        element = kind.tensor_type.elem_type
        if which != "tensor_type" or not (bits(element) or element == TensorProto.STRING):
            described = dtype_name(element) if which == "tensor_type" else which
            raise NoInputError(f"no value can be generated for input {name!r} ({described})")
        shape = self._shape(name, kind.tensor_type)
        if math.prod(shape) > _MOST_ELEMENTS:
            raise NoInputError(f"input {name!r} would be too large at {shape}")
        if not _CACHE.search(name):
            self.learn((), shape)
        return np.asarray(self._content(name, numpy_dtype(element), shape))

    def _shape(self, name: str, tensor: TypeProto.Tensor) -> list[int]:
        sizes = self._plan.sizes
        rank, (wide_axis, width) = (
            self._hints.ranks.get(name, 2),
            self._hints.widths.get(name, (0, 0)),
        )
        dims = (
            list(tensor.shape.dim)
            if tensor.HasField("shape")
            else [TensorShapeProto.Dimension()] * rank
        )
        shape, dynamic = [], 0
        for axis, dim in enumerate(dims):
            label = dim.dim_param
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                shape.append(dim.dim_value)
                continue
            named = label not in ANONYMOUS
            if width and axis == wide_axis % len(dims):
                size = width
            elif "num_channels" in label:
                size = 3
            elif axis == 0 and self._hints.thresholds:  # each row meets only one leaf of a tree
                size = _TREE_ROWS * sizes[0]
            elif not dynamic and (axis == 0 or not named or "batch" in label.lower()) and axis < 2:
                size = sizes[0]
            elif _is_mask(name) and self._has_cache and axis == len(dims) - 1:
                size = self._plan.cache + (self._tokens or 1)
            elif _CACHE.search(name + label) and "encoder" not in (name + label).lower():
                size = self._plan.cache
            else:
                new = named and label not in self._sizes
                size = sizes[1 + (self._named if new else max(dynamic - 1, 0)) % (len(sizes) - 1)]
                self._named += new
            shape.append(self._sizes.setdefault(label, size) if named else size)
            dynamic += 1
        return shape

    def _content(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> Array:
        random, level, turn = self.random, self._level, TURNS[self._turn]
        if dtype.kind == "O":
            words = [
                *self._hints.words,
                *(("a", "b", "the", "1") if level == "varied" or not self._hints.words else ()),
            ]
            return np.array(random.choice(words, shape), object)
        if "int" in dtype.name or dtype.kind == "b":
            return np.asarray(self._integers(name, dtype, shape)).astype(dtype)
        if level == "plain":
            return np.ones(shape, dtype) if self._turn % 2 else np.zeros(shape, dtype)
        if _is_mask(name) and len(shape) == 2:
            return self._mask(shape).astype(dtype)
        if level == "binary":
            return np.asarray(random.random(shape)).astype(dtype)
        if turn == "patches" and len(shape) >= 4:
            signs = random.choice(
                [-1.0, 1.0],
                [shape[0], *[1] * (len(shape) - 3), *(-(-n // _PATCH) for n in shape[-2:])],
            )
            patches = signs.repeat(_PATCH, -2).repeat(_PATCH, -1)[..., : shape[-2], : shape[-1]]
            return np.asarray(patches + 0.1 * random.standard_normal(shape)).astype(dtype)
        loud = turn == "patches" and dtype.itemsize >= 4 and self._hints.takes_large_numbers
        if loud and len(shape) == 2 and self._hints.thresholds:
            splits = self._hints.thresholds
            columns = [random.choice(splits.get(i, [0.0]), shape[0]) for i in range(shape[1])]
            near = np.reshape(columns, shape[::-1]).T
            return np.asarray(near + (1 + 0.2 * abs(near)) * random.standard_normal(shape), dtype)
        # A few numbers on their own are settings, which a large value could make costly.
        scale = 0.01 if "faint" in turn else 10 if loud and math.prod(shape) > 8 else 1
        return np.asarray(scale * random.standard_normal(shape)).astype(dtype)

    def _integers(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> Any:
        random, hints, size = self.random, self._hints, math.prod(shape)
        if self._level == "plain":
            return np.ones(shape)
        if _is_mask(name) and shape:
            return self._mask(shape)
        if dtype.kind == "b" and size == 1:  # two flags go through all four combinations
            self._flags += 1
            return np.full(shape, not (self._turn >> (self._flags + 1) % 2) & 1)
        if size == 1 and name in hints.choices and self._level == "varied":
            options = [*dict.fromkeys(hints.choices[name]), max(hints.choices[name]) // 2 + 1]
            return np.full(shape, options[self._turn % len(options)])
        if _is_length(name) and len(shape) <= 1 and self._tokens and not hints.jagged:
            short = np.arange(size) + (size == 1 and TURNS[self._turn] == "right")
            return np.maximum(self._tokens - short, 1).reshape(shape)
        if self._level == "zero indices":
            return np.zeros(shape)
        if self._level == "binary" or dtype.kind == "b":
            return random.integers(0, 2, shape)
        unknown = 2 if "type" in name.lower() else 256 if dtype == np.uint8 else 32
        limit = min(
            hints.limits.get(name, unknown),
            2 ** min(8 * dtype.itemsize - 1, 62) + 128 * (dtype == np.uint8),
        )
        drawn = np.asarray(random.integers(0, max(limit, 1), shape))
        if rows := [row for row in hints.rows.get(name, ()) if row < limit]:
            # In the first row of the batch, which a mask pads least.
            drawn.flat[: len(rows)] = np.roll(rows, -self._turn * size)[:size]
        return drawn

    def _mask(self, shape: list[int]) -> Array:
        """Each later row of the batch is padded more, and none wholly. A lone row is padded too."""
        mask, turn = np.ones(shape), TURNS[self._turn]
        if len(shape) > 1 and turn != "patches" and self._level == "varied":
            for row in range(shape[0] > 1, shape[0]):
                padding = min(row + 1, shape[-1] - 1)
                mask[
                    row, ..., slice(padding) if "left" in turn else slice(shape[-1] - padding, None)
                ] = 0
        return mask

"""Generate inputs for a model that we know only by its signature and a few hints."""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto, TypeProto, ValueInfoProto

from onnxopt.common.errors import OnnxoptError
from onnxopt.ir.tensor import Array, bits, dtype_name, numpy_dtype
from onnxopt.verification.inputs.ids import Probe, assumed_reaches, draw_ids, probed_reaches
from onnxopt.verification.inputs.landmarks import Landmark, place
from onnxopt.verification.inputs.signature import Hints
from onnxopt.verification.inputs.sizes import SIZINGS, Layout, Sizing, lay_out

Feed = dict[str, Any]

# From the most revealing to the most likely to be accepted.
LEVELS = ("varied", "binary", "plain", "zero indices")
# Each trial has its own turn. Faint numbers show an epsilon, patches wake up an image model,
# and where there is no image, that turn has large numbers, which show a clip.
TURNS = ("right", "left and faint", "patches", "right", "left")

_MOST_ELEMENTS, _MOST_REQUESTED = 1 << 26, 1 << 29
_PATCH, _TILE, _LONG_ROW = 4, 32, 100
_STATES = 0.2  # the size of an encoder's states; louder noise saturates the attention over them
_PERIOD = 1_048_573  # a prime: a larger input repeats its noise, in step with none of its axes


class NoInputError(OnnxoptError):
    """No value can be made for an input."""


class Recipe(NamedTuple):
    """A recipe holds all that decides one generated feed."""

    sizing: Sizing = SIZINGS[0]
    level: str = LEVELS[0]
    turn: int = 0
    redrawn: bool = False  # with other random numbers, and all else the same
    landmarks: Sequence[Landmark] = ()  # which overwrite the usual contents


def make_feed(
    inputs: Sequence[ValueInfoProto],
    hints: Hints,
    recipe: Recipe,
    user_feed: Mapping[str, Any],
    probe: Probe | None = None,
) -> Feed:
    """Complete `user_feed` to a whole feed. A `probe` finds out which table each id goes to."""
    maker = _Maker(hints, recipe, lay_out(inputs, hints, recipe.sizing))
    feed = {i.name: maker.value(i.name, i.type) for i in inputs if i.name not in user_feed}
    for name, position, categories in hints.columns:
        with suppress(IndexError, KeyError, TypeError, ValueError):
            column = feed[name][...] if position is None else feed[name][..., position]
            column[...] = maker.random.choice(np.array(categories, object), column.shape)
    feed, filled = {**user_feed, **feed}, set(user_feed)  # a report names the first few
    for entry in hints.jagged:
        # Where the sizes cannot be made to fit, the original says why.
        with suppress(IndexError, KeyError, TypeError, ValueError):
            entry.fill(feed, filled, {other.counter for other in hints.jagged}, maker.random)
    for name in hints.roles.lookups if recipe.level == "varied" else ():
        if name not in filled and isinstance(feed.get(name), np.ndarray):
            maker.spread_ids(name, feed, probe)
    for name, content in feed.items():
        own = [landmark for landmark in recipe.landmarks if landmark.name == name]
        if own and isinstance(content, np.ndarray) and content.dtype.kind in "iuf":
            place(own, content, maker.random)
    return feed


class _Maker:
    def __init__(self, hints: Hints, recipe: Recipe, layout: Layout) -> None:
        self._hints, self._flags = hints, 0
        self._sizing, self._level, self._turn, self._redrawn, _ = recipe
        self._shapes, self._tokens, self._cached = layout
        self.random = np.random.default_rng(
            [*self._sizing.sizes, LEVELS.index(self._level), self._turn, self._redrawn]
        )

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
        element, shape = kind.tensor_type.elem_type, list(self._shapes[name])
        if which != "tensor_type" or not (bits(element) or element == TensorProto.STRING):
            described = dtype_name(element) if which == "tensor_type" else which
            raise NoInputError(f"no value can be generated for input {name!r} ({described})")
        if math.prod(n or 1 for n in shape) > (
            _MOST_REQUESTED if self._sizing.requested else _MOST_ELEMENTS
        ):
            raise NoInputError(f"input {name!r} would be too large at {shape}")
        return np.asarray(self._content(name, numpy_dtype(element), shape), order="C")

    def spread_ids(self, name: str, feed: Feed, probe: Probe | None) -> None:
        hints, ids, lookups = self._hints, feed[name], self._hints.roles.lookups[name]
        if ids.dtype.kind not in "iuf" or (ids.size == 1 and self._modes(name)):
            return
        wanted = None if self._redrawn or hints.is_ordinary else hints.rows
        reaches = assumed_reaches(lookups, ids.size, self._shapes)
        # Features may share an input with ids, which are then the only elements to change.
        mixed = ids.dtype.kind == "f" and name in hints.roles.numbers
        if not mixed:
            draw_ids(ids, reaches, wanted, self._turn, self.random)
        several = mixed or len({lookup.table for lookup in lookups}) > 1
        if probe and any(look.shift is None or (look.partial and several) for look in lookups):
            reaches = probed_reaches(name, reaches, feed, probe)
            draw_ids(ids, reaches, wanted, self._turn, self.random)

    def _modes(self, name: str) -> list[int]:
        """Return the whole numbers that an input is compared with for equality."""
        own = (x.center for x in self._hints.landmarks if (x.name, x.kind) == (name, "equal"))
        return [int(x.item()) for x in own if x.size == 1 and abs(x) < 2**62 and x == x.round()]

    def _is_mask(self, name: str) -> bool:
        """Return whether to draw a mask. An unsure one gets other numbers in one turn."""
        roles = self._hints.roles
        in_doubt = name in roles.unsure_masks and TURNS[self._turn] == "patches"
        return roles.of.get(name) == "mask" and not in_doubt

    def _content(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> Array:
        random, level, turn = self.random, self._level, TURNS[self._turn]
        if (
            name == self._hints.unpadded
            and level == "varied"
            and name not in self._hints.roles.lookups
        ):
            return self._ragged(*shape).astype(dtype)
        if dtype.kind == "O":
            words = [
                *self._hints.words,
                *(("a", "b", "the", "1") if level == "varied" or not self._hints.words else ()),
            ]
            return np.array(random.choice(words, shape), object)
        if "int" in dtype.name or dtype.kind == "b":
            return np.asarray(self._integers(name, dtype, shape)).astype(dtype, copy=False)
        if level == "plain":
            return np.full(shape, self._turn % 2, dtype)
        if self._is_mask(name) and (len(shape) == 2 or name not in self._hints.roles.unsure_masks):
            return self._mask(shape, dtype)
        count = min(math.prod(shape), _PERIOD)
        if level == "binary":
            return _repeated(random.random(count).astype(dtype), shape)
        if turn == "patches" and len(shape) >= 4 and count:
            return self._image(shape, dtype)
        loud = turn == "patches" and dtype.itemsize >= 4 and self._hints.takes_large_numbers
        if loud and len(shape) == 2 and self._hints.thresholds:
            splits = self._hints.thresholds
            columns = [random.choice(splits.get(i, [0.0]), shape[0]) for i in range(shape[1])]
            near = np.reshape(columns, shape[::-1]).T
            return np.asarray(near + (1 + 0.2 * abs(near)) * random.standard_normal(shape), dtype)
        # A few numbers on their own are settings, which a large value could make costly.
        scale = 0.01 if "faint" in turn else 10 if loud and count > 8 else 1
        if self._hints.is_ordinary and count > 8:
            scale = _STATES
        return _repeated((scale * random.standard_normal(count)).astype(dtype), shape)

    def _image(self, shape: list[int], dtype: np.dtype[Any]) -> Array:
        """Draw patches of high contrast, and in a large image tiles of one colour, as a photo has.

        Rounding errors cancel in a sum over noise, but add up in a sum over equal numbers.
        """
        random, count = self.random, min(math.prod(shape), _PERIOD)
        image = _repeated((0.1 * random.standard_normal(count)).astype(dtype), shape)
        channels_last = shape[-1] <= 4 < shape[-3]
        for sample in np.moveaxis(image, -1, 1) if channels_last else image:
            height, width = sample.shape[-2:]
            sample += self._cells(height, width, _PATCH).astype(dtype)
            if min(height, width) >= 4 * _TILE:
                colours = random.uniform(0.6, 0.9, (*sample.shape[:-2], 1, 1)).astype(dtype)
                np.copyto(sample, colours, where=self._cells(height, width, _TILE) > 0)
        return image

    def _cells(self, height: int, width: int, side: int) -> Array:
        """Draw squares of -1 and 1."""
        signs = self.random.choice(
            np.array([-1, 1], np.int8), (-(-height // side), -(-width // side))
        )
        return np.asarray(signs.repeat(side, 0).repeat(side, 1)[:height, :width])

    def _integers(self, name: str, dtype: np.dtype[Any], shape: list[int]) -> Any:
        random, hints, size = self.random, self._hints, math.prod(shape)
        role = hints.roles.of.get(name)
        if name in hints.roles.totals and self._tokens:
            return np.full(shape, self._cached + self._tokens - hints.roles.totals[name])
        if self._level == "plain":
            return np.ones(shape, dtype)
        if self._is_mask(name) and shape:
            return self._mask(shape, dtype)
        if dtype.kind == "b" and size == 1:  # two flags go through all four combinations
            self._flags += 1
            return np.full(shape, not (self._turn >> (self._flags + 1) % 2) & 1)
        if size == 1 and self._level == "varied" and (modes := self._modes(name)):
            options = [*dict.fromkeys(modes), max(modes) // 2 + 1]
            return np.full(shape, options[self._turn % len(options)])
        if role == "length" and self._tokens and not hints.jagged:
            short = np.arange(size) + (size == 1 and TURNS[self._turn] == "right")
            return np.maximum(self._tokens - short, 1).reshape(shape)
        if self._level == "zero indices":
            return np.zeros(shape, dtype)
        if role == "position" and hints.is_ordinary and shape and "type" not in name.lower():
            return np.broadcast_to(np.arange(shape[-1]), shape).copy()
        if self._level == "binary" or dtype.kind == "b" or "type" in name.lower():
            limit = 2
        elif dtype == np.uint8:
            limit = 256
        else:
            reach = self._tokens or 0 if role == "position" else 0
            limit = min(max(32, reach), 2 ** (8 * dtype.itemsize - 1))
        return _repeated(random.integers(0, limit, min(size, _PERIOD)).astype(dtype), shape)

    def _ragged(self, rows: int, length: int) -> Array:
        """Draw a mask that is about half padding: on either side or in holes, and in whole rows."""
        turn = TURNS[self._turn]
        # The one long row is also timed, so it is padded as texts usually are.
        if turn == "patches" and (rows > 1 or length < _LONG_ROW):
            mask = self.random.random((rows, length)) < 0.5
            mask[:1, :1], mask[1:2] = True, False
            return mask
        shares = np.linspace(1, 0, max(rows, 3))[:rows] if rows > 1 else np.full(rows, 0.5)
        # In a timed input the cache is full, or it would take up the real half of the row.
        past = self._cached if _LONG_ROW <= (self._tokens or 0) == length - self._cached else 0
        mask = np.arange(length) < past + shares[:, None] * (length - past)
        return mask[:, ::-1] if "left" in turn else mask

    def _mask(self, shape: list[int], dtype: np.dtype[Any]) -> Array:
        """Draw a mask that pads each later row more, and none wholly. A lone row is padded too."""
        mask, turn = np.ones(shape, dtype), TURNS[self._turn]
        if len(shape) > 1 and turn != "patches" and self._level == "varied":
            for row in range(shape[0] > 1, shape[0]):
                padding = min(row + 1, shape[-1] - 1)
                mask[
                    row, ..., slice(padding) if "left" in turn else slice(shape[-1] - padding, None)
                ] = 0
        return mask


def _repeated(numbers: Array, shape: list[int]) -> Array:
    return np.resize(numbers, shape) if numbers.size else numbers.reshape(shape)

"""Round a weight to integer codes and their scales, a few rows at a time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.ir.payload import Joined, Mapped, Payload, Vault, regrouped
from onnxopt.ir.tensor import Array, Tensor, numpy_dtype
from onnxopt.jagged.schemas import ROW_HEADER

BLOCK = 32
_BAND = 2**20  # elements that are read and stored at once
_PART = 2**15  # elements that are searched at once, in the processor's cache
# A vocabulary has at least so many rows, and so many for each column, which few layers have.
_VOCABULARY, _TALL = 1024, 7.5
_LARGE_OFFSET = 0.02  # as a share of the sum of squares
_UNEVEN, _SMALLEST_GAIN = 1.5, 1e-3
_CHANCE = 6  # over the root of the rows, how far the log spreads of like features lie apart


def _pairs(groups: Array) -> Array:
    return groups[: len(groups) // 2 * 2].reshape(-1, 2, groups.shape[1])


def _peak(groups: Array) -> Array:
    """Return the number of the largest magnitude, with its sign."""
    high, low = groups.max(axis=0), groups.min(axis=0)
    return np.asarray(np.where(high > -low, high, low))


def _magnitude(groups: Array) -> Array:
    return np.asarray(np.abs(_peak(groups)))


def _magnitude_of_pairs(groups: Array) -> Array:
    return np.maximum(_magnitude(groups), _magnitude(_pairs(groups).sum(axis=1)))


def _round_to_int8(steps: Array) -> None:
    np.rint(steps.clip(-127, 127, out=steps), out=steps)


def _round_to_int8_pairs(steps: Array) -> None:
    """Round so that no two neighbours add up to more than 128.

    Without VNNI, x86 adds two products of a uint8 and an int8 in 16 bits, and saturates beyond
    that. Bounding only the pairs costs less than the usual remedy, codes of 7 bits.
    """
    pairs = _pairs(steps.clip(-127, 127, out=steps))
    sums = pairs[:, :1] + pairs[:, 1:]
    pairs -= (sums - sums.clip(-127, 127)) / 2
    np.rint(steps, out=steps)


def _round_to_int4(steps: Array) -> None:
    np.rint(steps.clip(-8, 7, out=steps), out=steps)


class Grid(NamedTuple):
    """A grid is a set of codes, and the ways to lay it over columns of numbers."""

    round: Callable[[Array], None]  # in place
    peak: Callable[[Array], Array]
    places: tuple[float, ...]  # that are tried for the peak
    block: int = 0  # how many numbers share a scale, or 0 for a whole row


INT8 = Grid(_round_to_int8, _magnitude, (127, 130, 135))
INT8_PAIRS = Grid(_round_to_int8_pairs, _magnitude_of_pairs, (127, 130, 135))
# The peak goes to the negative side, which has one code more.
INT4 = Grid(_round_to_int4, _peak, (-8, -7.1, -7.4, -7.7, -8.3, -8.6, -8.9), BLOCK)
INT4_ROWS = INT4._replace(block=0)


class Profile(NamedTuple):
    """A profile describes a matrix with a row for each channel and a column for each feature."""

    peaks: Array  # the largest magnitude of each feature, or NaN
    means: Array
    squares: Array  # their means
    has_zero_row: bool


@dataclass(frozen=True)
class Codes:
    """The codes of a weight stand for the matrix `values * scales * gains + means`."""

    values: Tensor  # int8
    scales: Tensor  # with a column for each block
    gains: Array | None  # for each feature
    means: Array | None


def profile_of(matrix: Tensor) -> Profile:
    rows, width = matrix.shape
    peaks, sums, squares = np.zeros((3, width))
    has_zero_row = False
    with np.errstate(all="ignore"):
        for band in _bands(matrix):
            peaks = np.maximum(peaks, np.abs(band).max(axis=0))
            sums, squares = sums + band.sum(axis=0), squares + _dot(band, band)
            has_zero_row |= not band.any(axis=1).all()
    return Profile(peaks, sums / rows, squares / rows, has_zero_row)


def encode(matrix: Tensor, profile: Profile, grid: Grid, vault: Vault) -> Codes:
    """Round a finite matrix. The result depends only on its numbers, so models can share it."""
    (rows, width), (gains, means) = matrix.shape, _balance(profile, matrix.shape[0], grid)
    group = grid.block or width
    values, scales, step = list[Payload](), list[Payload](), max(1, _PART // group)
    for band in _bands(matrix):
        band = band if means is None else band - means
        band = band if gains is None else band / gains
        groups = np.pad(band, ((0, 0), (0, -width % group))).reshape(-1, group)
        found = [_search(groups[i : i + step], grid) for i in range(0, len(groups), step)]
        codes, steps = (np.concatenate(parts) for parts in zip(*found, strict=True))
        values.append(vault.keep(codes.reshape(len(band), -1)[:, :width].tobytes()))
        scales.append(vault.keep(steps.tobytes()))
    return Codes(
        Tensor(TensorProto.INT8, matrix.shape, Joined(values)),
        Tensor(TensorProto.FLOAT, (rows, math.ceil(width / group)), Joined(scales)),
        gains,
        means,
    )


def _balance(profile: Profile, rows: int, grid: Grid) -> tuple[Array | None, Array | None]:
    """Return the gains and the means that are worth taking out of a matrix before it is rounded.

    A network learns small weights for its large features, so those need finer steps than the
    others. And all rows of a vocabulary share a large offset, which would use up the codes. A row
    of zeros is padding, and must stay exact.
    """
    offset = np.sum(profile.means**2) > _LARGE_OFFSET * np.sum(profile.squares)
    is_tall = rows >= max(_VOCABULARY, _TALL * len(profile.means))
    is_vocabulary = is_tall and grid in (INT8_PAIRS, INT4)
    is_centered = offset and is_vocabulary and not profile.has_zero_row
    spreads = np.sqrt(np.maximum(profile.squares - is_centered * profile.means**2, 0))
    gains = np.maximum(spreads / (spreads.mean() or 1), _SMALLEST_GAIN).astype(np.float32)
    # With 8 bits the gains bring less, and each costs a pass over the activations.
    uneven = max(_UNEVEN, math.exp(_CHANCE / math.sqrt(rows)))
    is_uneven = (is_centered or grid.block) and gains.max() > uneven * gains.min()
    return gains if is_uneven else None, profile.means.astype(np.float32) if is_centered else None


def _bands(matrix: Tensor) -> Iterator[Array]:
    """Go through a matrix in float32, some rows at a time."""
    dtype, width = numpy_dtype(matrix.dtype), matrix.shape[1]
    for data in regrouped(matrix.payload.chunks(), max(1, _BAND // width) * width * dtype.itemsize):
        yield np.frombuffer(data, dtype).astype(np.float32, copy=False).reshape(-1, width)


def _search(groups: Array, grid: Grid) -> tuple[Array, Array]:
    """Return the codes and the scale of each row, with the least squared error that is found."""
    numbers = np.array(groups.T, order="C")
    peak = grid.peak(numbers)
    numbers /= np.where(peak == 0, 1, peak)
    errors, scales, codes, rest = [], [], np.empty_like(numbers), np.empty_like(numbers)
    for place in grid.places:
        grid.round(np.multiply(numbers, place, out=codes))
        # Given the codes, least squares has the best scale.
        scales.append(_dot(numbers, codes) / np.maximum(_dot(codes, codes), 1))
        np.subtract(numbers, np.multiply(codes, scales[-1], out=rest), out=rest)
        errors.append(_dot(rest, rest))
    best = np.argmin(errors, axis=0)
    grid.round(np.multiply(numbers, np.array(grid.places, np.float32)[best], out=codes))
    return codes.T.astype(np.int8), np.choose(best, scales) * peak


def _dot(a: Array, b: Array) -> Array:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def packed(codes: Tensor, offset: int = 0, block: int = 0) -> Payload:
    """Return 4-bit codes two to a byte, the first in the low half, each raised by `offset`.

    With a `block`, each row is first padded to whole blocks.
    """
    unit = codes.shape[1] if block else 2
    padding = -unit % (block or 2)

    def pack(data: Array) -> Array:
        rows = np.pad(data, (0, -len(data) % unit)).reshape(-1, unit)
        halves = (np.pad(rows, ((0, 0), (0, padding))).reshape(-1) + offset) & 15
        return np.asarray(halves[::2] | halves[1::2] << 4)

    return Mapped(codes.payload, unit, (unit + padding) // 2, pack)


def with_row_headers(codes: Codes, bits: int, vault: Vault) -> Tensor:
    """Return the table of a BatchedEmbeddingBag: a row is a scale, a bias and unsigned codes."""
    (rows, width), zero, parts = codes.values.shape, 2 ** (bits - 1), list[Payload]()
    step = max(1, _BAND // width)
    for values, scales in zip(
        regrouped(codes.values.payload.chunks(), step * width),
        regrouped(codes.scales.payload.chunks(), step * 4),
        strict=True,
    ):
        band: Array = np.frombuffer(values, np.uint8).reshape(-1, width) + np.uint8(zero)
        band = band if bits == 8 else band[:, ::2] | band[:, 1::2] << 4
        scale = np.frombuffer(scales, np.float32).astype("<f2")
        header = np.stack([scale, -zero * scale], 1).astype("<f2").view(np.uint8)
        parts.append(vault.keep(np.hstack([header, band]).tobytes()))
    return Tensor(TensorProto.UINT8, (rows, ROW_HEADER + width * bits // 8), Joined(parts))

"""Draw ids that reach all of every table behind an input, and no row outside any of them."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from onnxopt.common.errors import OnnxoptError
from onnxopt.ir import Array
from onnxopt.verification.inputs.roles import Lookup

# Computes the named tensors of the original from a feed.
Probe = Callable[[Sequence[str], Mapping[str, Any]], list[Any]]


class Reach(NamedTuple):
    """A reach lists the elements that one lookup reads, and for each the id of the first row."""

    lookup: Lookup
    elements: Array
    first: Array
    rows: int


def assumed_reaches(
    lookups: Sequence[Lookup], size: int, shapes: Mapping[str, Sequence[int]]
) -> list[Reach]:
    """Return the reaches on the assumption that every element goes to every table."""
    reaches, elements = [], np.arange(size)
    for lookup in lookups:
        with suppress(IndexError, KeyError):
            rows = shapes[lookup.table][lookup.axis] if lookup.rows is None else lookup.rows
            first = np.broadcast_to(-float(lookup.shift or 0), size)
            reaches.append(Reach(lookup, elements, first, rows))
    return reaches


def probed_reaches(
    name: str, assumed: Sequence[Reach], feed: Mapping[str, Any], probe: Probe
) -> list[Reach]:
    """Return where the elements really go, since each column or key may have its own table.

    The original computes its indices from zeros, which shows what it adds, and from ids that count
    up, which then shows where each index came from. Returns nothing if that cannot be done.
    """
    exact, ids = [reach for reach in assumed if not reach.lookup.guarded], feed[name]
    if not exact or ids.size >= _limits(ids.dtype)[1]:
        return []
    names, reaches = [reach.lookup.indices for reach in exact], []
    marks = np.arange(1, ids.size + 1).astype(ids.dtype).reshape(ids.shape)
    with suppress(OnnxoptError, TypeError, ValueError):
        shifts, marked = (probe(names, {**feed, name: x}) for x in (np.zeros_like(ids), marks))
        for reach, shift, found in zip(exact, shifts, marked, strict=True):
            shift = np.asarray(shift, np.int64).reshape(-1)
            elements = np.asarray(found, np.int64).reshape(-1) - shift - 1
            own = (elements >= 0) & (elements < ids.size)
            reaches.append(reach._replace(elements=elements[own], first=-shift[own].astype(float)))
        return reaches
    return []


def draw_ids(
    ids: Array,
    reaches: Sequence[Reach],
    wanted: Mapping[str, Sequence[int]] | None,
    turn: int,
    random: np.random.Generator,
) -> None:
    """Overwrite the elements that are looked up with ids spread evenly over their tables.

    `wanted` has rows by table. Unless it is None, they come first, and then each table's ends.
    """
    low, high = _ranges(reaches, ids.size)
    smallest, end = _limits(ids.dtype)
    low = np.clip(low, smallest, end - 1)
    high = np.clip(high, low + 1, end)
    flat, taken = ids.reshape(-1), np.zeros(ids.size, bool)
    for reach in reaches:
        at, count = reach.elements, len(reach.elements)
        shares = (random.permutation(count) + random.random(count)) / max(count, 1)
        flat[at] = np.floor(low[at] + shares * (high[at] - low[at]))
    for ends in (False, True) if wanted is not None else ():
        for reach in reaches:
            # The earliest elements are in the first row of the batch, which a mask pads least.
            free = np.flatnonzero(~taken[reach.elements])
            rows = list((wanted or {}).get(reach.lookup.table, ()))
            if ends:
                rows = [reach.rows - 1, 0] * (3 < len(free) < reach.rows or turn == 3)
            for row, place in zip(np.roll(rows, -turn * len(free)), free, strict=False):
                at, chosen = reach.elements[place], reach.first[place] + row
                if low[at] <= chosen < high[at]:
                    flat[at], taken[at] = chosen, True


def _ranges(reaches: Sequence[Reach], size: int) -> tuple[Array, Array]:
    """Return each element's range of ids: those in all its tables, or in any behind a guard."""
    low, high = np.full(size, -np.inf), np.full(size, np.inf)
    lowest, highest = -low, -high
    for reach in reaches:
        np.minimum.at(lowest, reach.elements, reach.first)
        np.maximum.at(highest, reach.elements, reach.first + reach.rows)
        if not reach.lookup.guarded:
            np.maximum.at(low, reach.elements, reach.first)
            np.minimum.at(high, reach.elements, reach.first + reach.rows)
    # Tables that share no id divide the ids among them, as a Where does with a vocabulary.
    apart = np.isinf(low) | (low >= high)
    return np.where(apart, lowest, low), np.where(apart, highest, high)


def _limits(dtype: np.dtype[Any]) -> tuple[int, int]:
    """Return the range of the whole numbers that both the dtype and a float64 hold."""
    if dtype.kind in "iu":
        return max(np.iinfo(dtype).min, -(2**52)), min(np.iinfo(dtype).max + 1, 2**52)
    return 0, 2 ** np.finfo(dtype).nmant if dtype.kind == "f" else 2

"""Random indices would never meet the one row in which two embedding tables differ."""

from collections.abc import Iterator

import numpy as np

from onnxopt.ir import Tensor
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.units import MIB
from onnxopt.verification.signature import Hints

_MOST_ROWS = 8


def rows_that_differ(a: Hints, b: Hints) -> dict[str, list[int]]:
    """For each input, the rows that differ most between the tables that it looks up."""
    found = {}
    for name, tables in a.tables.items():
        pairs = zip(tables, b.tables.get(name, ()), strict=False)
        gaps = [gap for pair in pairs for gap in _largest_gaps(*pair)]
        found[name] = [row for _, row in sorted(gaps, reverse=True)[:_MOST_ROWS]]
    return found


def _largest_gaps(a: Tensor, b: Tensor) -> Iterator[tuple[float, int]]:
    if a.shape != b.shape or not (a.is_numeric and b.is_numeric and a.size):
        return
    count = a.shape[0]
    step = max(1, MIB * count // a.nbytes)
    for first in range(0, count, step):
        rows = min(step, count - first)
        ours, theirs = (
            t.payload.read(first * t.nbytes // count, rows * t.nbytes // count) for t in (a, b)
        )
        if bytes(ours) != bytes(theirs):
            x, y = (
                np.frombuffer(data, numpy_dtype(t.dtype)).reshape(rows, -1)
                for t, data in ((a, ours), (b, theirs))
            )
            with np.errstate(all="ignore"):
                gaps = np.nan_to_num(np.abs(x.astype(float) - y), nan=np.inf)
            gaps = np.where((x == y) | ((x != x) & (y != y)), 0, gaps).max(axis=1)
            yield from (
                (float(gaps[i]), first + int(i)) for i in np.argsort(gaps)[-_MOST_ROWS:] if gaps[i]
            )

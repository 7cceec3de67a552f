"""Find the rows in which two embedding tables differ, which random ids would never meet."""

from collections.abc import Iterator

import numpy as np

from onnxopt.common.units import MIB
from onnxopt.ir import Tensor
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.verification.inputs.roles import Roles

_MOST_ROWS = 8


def rows_that_differ(a: Roles, b: Roles) -> dict[str, list[int]]:
    """Return the rows of each of the first model's tables that differ most from the second's."""
    found = {}
    for name, lookups in a.lookups.items():
        ours, theirs = (
            {lookup.table: lookup.content for lookup in each if lookup.content is not None}
            for each in (lookups, b.lookups.get(name, ()))
        )
        # Tables that have other names there are paired by their shapes and their order.
        spare = [table for label, table in theirs.items() if label not in ours]
        for label, table in ours.items():
            other = theirs.get(label) or next((t for t in spare if t.shape == table.shape), None)
            spare = [t for t in spare if t is not other]
            if other is not None and label not in found:
                gaps = sorted(_largest_gaps(table, other), reverse=True)
                found[label] = [row for _, row in gaps[:_MOST_ROWS]]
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

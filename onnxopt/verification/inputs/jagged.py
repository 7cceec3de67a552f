"""Generate valid jagged tensors. Random lengths would never sum to the number of values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from onnxopt.ir import Array
from onnxopt.ops.standard import declared_dims
from onnxopt.verification.inputs.dataflow import FLOATS

_ROWS, _ROWS_PER_LIST = 97, 4
_EMPTY = 0.25  # the share of lists


@dataclass(frozen=True)
class JaggedInput:
    """These inputs of the model form a jagged tensor: values, and lengths or offsets."""

    fed: Mapping[str, str]  # the model's input for each role that has one
    axis: int = 0  # of the lengths, along which a permuting op chooses
    constants: Mapping[str, Array] = field(default_factory=dict)
    layout: Sequence[int] | None = None  # what a Reshape makes of the lengths on their way
    lower_bounds: tuple[int, int] = (1, 0)  # of keys and samples, to cover all constant indices
    closed: bool = True  # whether offsets include the end of the last list
    longest: int | None = None  # the most ids in a list, if positions are looked up in a table

    @property
    def counter(self) -> str:
        return self.fed.get("lengths") or self.fed["offsets"]

    def leading_sizes(self, rank: int, batch: int) -> dict[tuple[str, int], int]:
        """Return sizes by input and axis. `rank` is that of the lengths or offsets."""
        batch_sizes, (keys, samples) = self.constants.get("batch_sizes"), self.lower_bounds
        batch = max(batch, samples)
        sizes = {("batch_sizes", 0): keys}
        if batch_sizes is not None:
            sizes["lengths", 0] = int(batch_sizes.sum())
        elif "batch_sizes" in self.fed:
            sizes["lengths", 0] = keys * batch
        elif self.layout is None:
            sizes |= {("lengths", 0): keys, ("lengths", 1): batch}
        elif rank == 1:
            free = zip(self.layout, (keys, batch), strict=False)
            sizes["lengths", 0] = math.prod(size if size > 0 else other for size, other in free)
        lists = sizes.get(("lengths", 0), 1)
        # A constant total is right at least where every key is taken once.
        total = self.constants.get("total")
        rows = max(_ROWS, _ROWS_PER_LIST * lists) if total is None else int(total.sum())
        if self.longest is not None and total is None:
            rows = min(rows, max(1, lists * self.longest // 2))
        sizes |= {("values", 0): rows, ("weights", 0): rows, ("offsets", 0): lists + self.closed}
        return {(self.fed[r], axis): size for (r, axis), size in sizes.items() if r in self.fed}

    def fill(
        self,
        feed: dict[str, Any],
        filled: set[str],
        counters: set[str],
        random: "np.random.Generator",
    ) -> None:
        """Overwrite the feed with a valid tensor, but for inputs that are `filled` already."""

        def put(role: str, content: Any) -> None:
            if (name := self.fed.get(role)) is not None and name not in filled:
                filled.add(name)
                feed[name] = np.asarray(content, feed[name].dtype).reshape(feed[name].shape)

        def get(role: str) -> Any:
            return feed[self.fed[role]] if role in self.fed else self.constants.get(role)

        def shares(total: int, count: int, each: int = 0) -> Array:
            odds = random.dirichlet(np.ones(count))
            odds[(random.random(count) < _EMPTY) & (odds < odds.max())] = 0
            odds[odds.argmin()] *= count < 3
            return each + random.multinomial(total - each * count, odds / odds.sum())

        def list_lengths(count: int, each: int = 0) -> Array:
            lengths = shares(rows, count, each)
            if self.longest is None or rows > count * self.longest:
                return lengths
            lengths = np.minimum(lengths, self.longest)
            room = self.longest - lengths
            return lengths + random.multivariate_hypergeometric(room, rows - lengths.sum())

        rows = len(get("values"))
        if "offsets" in self.fed:
            count = get("offsets").size
            put("offsets", np.cumsum([0, *list_lengths(count - self.closed)])[:count])
            return
        # Lengths of lengths are batch sizes, and indices such as 0 and 1 may choose among those.
        count = get("lengths").size
        put(
            "lengths", list_lengths(count, min(2, rows // count) * (self.fed["values"] in counters))
        )
        lengths = get("lengths").reshape(self.layout or get("lengths").shape)
        if "batch_sizes" in self.fed:
            put("batch_sizes", shares(lengths.size, get("batch_sizes").size))
        if (batch_sizes := get("batch_sizes")) is None:
            groups = list(np.moveaxis(lengths, self.axis, 0))
        else:
            groups = np.split(lengths, np.cumsum(batch_sizes)[:-1])
        if "indices" in self.fed:
            put("indices", random.integers(0, len(groups), get("indices").size))
        if (order := get("indices")) is not None:
            put("total", sum(groups[index].sum() for index in order))
            put("total_samples", sum(groups[index].size for index in order))


def fixed_batch(inputs: Sequence[ValueInfoProto], jagged: Sequence[JaggedInput]) -> int | None:
    """Return the batch size that the lengths or a dense input fix, if one of them does."""
    shapes = {info.name: [dim.dim_value for dim in declared_dims(info.type)] for info in inputs}
    for entry in jagged:
        keys = entry.layout[0] if entry.layout and entry.layout[0] > 0 else entry.lower_bounds[0]
        if entry.layout and min(shapes.get(entry.counter) or [0]) > 0:
            lists = math.prod(shapes[entry.counter]) - ("offsets" in entry.fed and entry.closed)
            return max(1, lists // keys)
    fed = {name for entry in jagged for name in entry.fed.values()}
    dense = (i for i in inputs if i.name not in fed and i.type.tensor_type.elem_type in FLOATS)
    return next(
        (shapes[i.name][0] for i in dense if jagged and min(shapes[i.name][:1] or [0]) > 0), None
    )

"""Feed a batch of any size to an original that takes only its own, in as many runs as it needs."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.fitting.batch.request import Batch, Port


def count_samples(batch: Batch, feed: Mapping[str, Any]) -> int:
    """Return the number of samples. Raise RunError unless all inputs agree on one."""
    counts = {np.shape(feed[n])[port.axis] for n, port in batch.inputs.items() if n in feed}
    if len(counts) > 1 or 0 in counts:
        raise RunError(f"the inputs have batches of {' and '.join(map(str, sorted(counts)))}")
    return counts.pop() if counts else batch.old


def split_feed(batch: Batch, feed: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the feed of each run. The first samples fill up the last one."""
    count = count_samples(batch, feed)
    for start in range(0, count, batch.old):
        picks = np.arange(start, start + batch.old) % count
        ports = ((name, port) for name, port in batch.inputs.items() if name in feed)
        yield {**feed, **{name: np.take(feed[name], picks, port.axis) for name, port in ports}}


def first_run(batch: Batch | None, feed: Mapping[str, Any]) -> dict[str, Any]:
    return dict(feed) if batch is None else next(split_feed(batch, feed))


def join_runs(batch: Batch, runs: Sequence[Mapping[str, Any]], count: int) -> dict[str, Any]:
    """Return the outputs for `count` samples. One without a batch is the same in all runs."""
    joined = dict(runs[0])
    for name in joined.keys() & batch.outputs.keys():
        joined[name] = _joined([run[name] for run in runs], batch.outputs[name], batch.old, count)
    return joined


def _joined(parts: Sequence[Any], port: Port, old: int, count: int) -> Any:
    if port.is_new:
        return np.stack(parts)
    if len({part.shape for part in parts}) > 1:
        raise RunError("the runs of one batch give outputs of different shapes")
    shape, axis = parts[0].shape, port.axis
    inner = shape[axis] // (port.outer * old)
    split = (*shape[:axis], port.outer, old, inner, *shape[axis + 1 :])
    whole = np.concatenate([part.reshape(split) for part in parts], axis + 1)
    merged = (*shape[:axis], port.outer * count * inner, *shape[axis + 1 :])
    return whole.take(range(count), axis + 1).reshape(merged)

"""Tell from the errors of the shared tensors, and the graph between them, where the error jumps."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnxopt.ir import Value
from onnxopt.verification.lockstep import Link

FACTOR = 4
MOST = 2.0  # the error of opposite tensors, which also stands for a new NaN or an output's shape


@dataclass(eq=False)
class Measured:
    """This is a shared tensor. Its `error` is None if the two cannot be compared."""

    order: int
    error: float | None
    has_other_shape: bool
    inherited: float = 0.0  # the largest error before it, counting only rounding and what lasts
    lasts: bool = False  # whether it is beyond rounding, and so are those on some way to an output
    is_jump: bool = False


class _Upstream(NamedTuple):
    error: float = 0.0
    reshaped: Measured | None = None  # the first with another shape since the last comparison


def find_jumps(
    links: Sequence[Link],
    tensors: Mapping[Value, Measured],
    ends: Collection[Value],
    rounding: float,
) -> None:
    """Fill in the tensors of a run that has ended with the values in `ends`.

    A tool may keep a name for a tensor of another meaning. So an error counts only if it lasts,
    and another shape counts only if the error jumps right behind it.
    """
    # An error in the numbers does not pass through these.
    links = [
        link._replace(reads=()) if link.node.op in ("Shape", "Size") else link for link in links
    ]
    harmful = set(ends)

    def passes_on(value: Value) -> bool:
        if (tensor := tensors.get(value)) is None or tensor.error is None:
            return value in harmful
        tensor.lasts = value in harmful and tensor.error > rounding
        return tensor.lasts

    for link in reversed(links):
        passed = [passes_on(value) for value in link.writes]  # which marks each of them
        if any(passed):
            harmful.update(link.reads)

    upstream: dict[Value, _Upstream] = {}
    for link in links:
        known = [upstream[value] for value in link.reads if value in upstream]
        reshaped = (each.reshaped for each in known if each.reshaped)
        before = _Upstream(
            max((each.error for each in known), default=0.0),
            min(reshaped, key=lambda tensor: tensor.order, default=None),
        )
        upstream.update(
            (value, _judge(tensors.get(value), before, rounding)) for value in link.writes
        )
    for value in ends:
        if value not in upstream:  # it is stored
            passes_on(value)
            _judge(tensors.get(value), _Upstream(), rounding)


def _judge(tensor: Measured | None, before: _Upstream, rounding: float) -> _Upstream:
    """Mark a jump at the tensor, and return what the nodes that read it inherit."""
    if tensor is None:
        return before
    tensor.inherited = before.error
    if tensor.error is None:
        return _Upstream(
            before.error, before.reshaped or (tensor if tensor.has_other_shape else None)
        )
    if not tensor.lasts:  # rounding that has grown slowly is still passed on
        return _Upstream(max(before.error, min(tensor.error, rounding)))
    if tensor.error > FACTOR * before.error or before.error < tensor.error == MOST:
        (before.reshaped or tensor).is_jump = True
    return _Upstream(max(before.error, tensor.error))

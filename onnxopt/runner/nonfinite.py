"""Find the node at which a NaN or an infinity arises, and follow it to see whether it does harm.

Attention masks hold infinities on purpose, so those are told from faults. An infinity counts as a
mask's if it is stored or is a lowest float that has overflowed, is only moved or added, and ends in
an op such as Softmax. Anything else is a fault, which is harmless only if a Where or a slice
discards it.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from onnx import TensorProto

from onnxopt.common.errors import RunError
from onnxopt.ir import Array, Node, Value
from onnxopt.ir.tensor import bits, dtype_name
from onnxopt.ops import groups
from onnxopt.runner.reading import content_of, mapped
from onnxopt.runner.runner import Runner
from onnxopt.runner.tasks import stored_tensor, weight_of
from onnxopt.runner.tracing import Trace, TraceStep

Data = dict[str, Any]

_CHUNK = 1 << 16
_SELECTING = groups.MOVING | groups.ops("""
    Compress GatherElements GatherND If Pad ScatterElements ScatterND SequenceAt Trilu Where""")
_INSPECTING = groups.ops("Equal IsInf IsNaN Shape Size")
_EXTREMES = groups.ops("Clip GlobalMaxPool Max MaxPool Min ReduceMax ReduceMin TopK")
_ARITHMETIC = groups.ops("Add Cast CastLike Div Mul Neg Sub Sum")
_PASSES_MASKS = (
    _SELECTING
    | _EXTREMES
    | _ARITHMETIC
    | groups.ops("""
    Constant ConstantOfShape CumSum LogSoftmax ReduceLogSumExp SequenceConstruct SequenceInsert""")
)
_ABSORBS_MASKS = (
    _EXTREMES
    | groups.COMPARISONS
    | groups.ops("""
    ArgMax ArgMin Exp Hardmax Loop ReduceLogSumExp Relu Scan""")
)
_NEARLY = 0.99
_CUSTOMARY = -1e9  # for a mask in float32, and far beyond any score


class _Counts(NamedTuple):
    """These are the numbers of NaNs and of infinities of each sign in a tensor."""

    nan: int = 0
    positive: int = 0
    negative: int = 0

    @property
    def infinite(self) -> int:
        return self.positive + self.negative


@dataclass(eq=False)
class _Origin:
    """An origin is a place where numbers that are not finite arise, and what becomes of them."""

    order: int
    value: Value
    counts: _Counts
    cause: str
    is_mask: bool
    operands: list[Data] = field(default_factory=list)
    node: Node | None = None  # that makes the value, or is the first to read a weight
    reaches: list[str] = field(default_factory=list)  # the results that it spoils
    absorbed_by: Node | None = None  # which has made finite numbers of it, and is no guard


class _Taint(NamedTuple):
    """A taint says what is not finite in a tensor, with its first origin of each kind."""

    counts: _Counts
    fault: _Origin | None
    mask: _Origin | None


def run_watched(
    runner: Runner, names: Sequence[str], feeds: Mapping[str, Any]
) -> tuple[list[Any], Data]:
    """Return the results of a run, and the data that `--find-nonfinite` reports."""
    watch = _Watch(trace := Trace(runner, names, feeds))
    for value, content in trace.held.items():
        watch.add_source(value, _count_nonfinite(content), "feed")
    try:
        for step in trace:
            watch.follow(step)
    except RunError as error:  # a NaN that has become an index or a size may be the reason
        if (fault := next((x for x in watch.origins if not x.is_mask), None)) is None:
            raise
        name = trace.program.name(fault.value)
        raise RunError(f"{error}; before that, {name!r} was not finite") from None
    results = [trace.result(value) for value in trace.fetched]
    for name, value, content in zip(names, trace.fetched, results, strict=True):
        if value.producer is None and value not in trace.held:
            watch.add_source(value, _count_nonfinite(content), "weight")
        for origin in filter(None, watch.taints.get(value, ())[1:]):
            origin.reaches.append(name)
    return results, watch.report()


class _Watch:
    """A watch follows the steps of a trace, and keeps the taint of each tensor that has one."""

    def __init__(self, trace: Trace) -> None:
        self._name = trace.program.name
        self.origins: list[_Origin] = []
        self.taints: dict[Value, _Taint] = {}
        self._read: set[Value] = set()  # the weights that have been looked at

    def add_source(self, value: Value, counts: _Counts, kind: str) -> None:
        """Record a feed or a weight. Only a constant may be a mask of +inf, as for a minimum."""
        if any(counts):
            is_mask = not counts.nan and (kind == "weight" or not counts.positive)
            origin = self._origin(value, counts, kind, is_mask)
            self.taints[value] = _Taint(counts, *((None, origin) if is_mask else (origin, None)))

    def follow(self, step: TraceStep) -> None:
        """Taint a step's results, and note whether the step has absorbed its operands' taints."""
        node = step.node
        found = {v: c for v in step.writes if any(c := _count_nonfinite(step.content(v)))}
        # A weight matters only if it shows in a result, so a clean run reads none twice.
        for value in step.reads if found else ():
            if value not in step.held and value not in self._read:
                self._read.add(value)
                self.add_source(value, _count_nonfinite(_pieces(value)), "weight")
                for origin in filter(None, self.taints.get(value, ())[1:]):
                    origin.node = origin.node or node
        for value, counts in found.items():
            self.taints[value] = self._taint(step, value, counts)
        if node.op in _SELECTING or node.op in _INSPECTING:
            return
        for taint in (self.taints[value] for value in step.reads if value in self.taints):
            if taint.fault and not any(self.taints[value].fault for value in found):
                taint.fault.absorbed_by = taint.fault.absorbed_by or node
            if taint.mask and not found and not _absorbs_masks(node):
                taint.mask.absorbed_by = taint.mask.absorbed_by or node

    def _taint(self, step: TraceStep, value: Value, counts: _Counts) -> _Taint:
        node = step.node
        carried, is_new, is_lowest = self._sources(step, value)
        taints = [self.taints[source] for source in carried]
        faults = [t.fault for t in taints if t.fault and (counts.nan or t.counts.infinite)]
        masks = [taint.mask for taint in taints if taint.mask]
        if masks and not (counts.nan or node.op in _PASSES_MASKS or node.subgraphs):
            faults += masks  # no mask goes into a product, so these never were any
            for origin in masks:
                origin.is_mask = False
            masks = []
        fault, mask = (min(x, key=lambda o: o.order, default=None) for x in (faults, masks))
        if fault is None and (is_new or counts.nan or mask is None):
            is_mask = not counts.nan and is_lowest
            cause = "mask" if is_mask or (counts.nan and mask) else "node"
            origin = self._origin(value, counts, cause, is_mask)
            origin.node, origin.operands = node, [self._operand(step, v) for v in step.reads]
            fault, mask = (None, mask or origin) if is_mask else (origin, mask)
        return _Taint(counts, fault, mask if counts.infinite else None)

    def _sources(self, step: TraceStep, value: Value) -> tuple[list[Value], bool, bool]:
        """Explain a result that is not finite.

        Return the operands that have passed such elements on, whether there are others, and whether
        those arise as a mask does.
        """
        node, result = step.node, step.content(value)
        tainted = [read for read in step.reads if read in self.taints]
        operands = node.operands()[: 1 if node.op == "CastLike" else None]
        is_elementwise = node.op in groups.ELEMENTWISE or node.op in _ARITHMETIC
        arrays = [content_of(v, step.held) for v in operands] if is_elementwise else [None]
        if not all(isinstance(array, np.ndarray) for array in arrays):
            # The body of a loop may hold a mask as a constant, which is not seen from here.
            is_fill = node.op in ("Constant", "ConstantOfShape") or (
                node.subgraphs and not _count_nonfinite(result).positive
            )
            return tainted, not tainted, bool(is_fill)
        carried, is_new, is_lowest = set[Value](), False, True
        flags: Any = ["external_loop", "buffered", "zerosize_ok"]
        for y, *xs in np.nditer([result, *arrays], flags, buffersize=_CHUNK):
            new = bad = ~np.isfinite(y)
            for position, (operand, x) in enumerate(zip(operands, xs, strict=True)):
                if operand in tainted:
                    passed = bad & ~np.isfinite(x)
                    if node.op == "Where":
                        passed &= xs[0] == (position == 1)
                    carried.update([operand] * bool(passed.any()))
                    new = new & ~passed
            if new.any():
                is_new = True
                is_lowest &= _is_made_as_mask(node, y[new], [x[new] for x in xs], arrays[0])
        return [read for read in tainted if read in carried], is_new, is_lowest

    def _origin(self, value: Value, counts: _Counts, cause: str, is_mask: bool) -> _Origin:
        self.origins.append(origin := _Origin(len(self.origins), value, counts, cause, is_mask))
        return origin

    def _operand(self, step: TraceStep, value: Value) -> Data:
        content = step.content(value)
        low, high = np.inf, -np.inf
        for chunk in _chunks(_pieces(value) if content is None else content):
            if (finite := chunk[np.isfinite(chunk)]).size:
                low, high = min(low, float(finite.min())), max(high, float(finite.max()))
        counts = self.taints[value].counts if value in self.taints else _Counts()
        span = {"min": low, "max": high} if low <= high else {"min": None, "max": None}
        return self._tensor(value, counts) | span

    def _tensor(self, value: Value, counts: _Counts) -> Data:
        named = dict(zip(("nan", "posinf", "neginf"), counts, strict=True))
        return {
            "tensor": self._name(value),
            "dtype": dtype_name(value.dtype) if value.dtype else None,
            **named,
        }

    def report(self) -> Data:
        """Return the first harmful origin, preferring one that spoils a result, and all others."""
        harmful = [x for x in self.origins if x.reaches or x.absorbed_by]
        first = min(harmful, key=lambda x: (not x.reaches, x.is_mask), default=None)
        others = (
            x
            for x in self.origins
            if x is not first and (x.reaches or x.absorbed_by or not x.is_mask)
        )
        return {
            "first": first and self._described(first),
            "others": list(map(self._described, others)),
            "masks": sum(x.is_mask and not (x.reaches or x.absorbed_by) for x in self.origins),
        }

    def _described(self, origin: _Origin) -> Data:
        node = origin.node
        owner = node and node.graph.owner
        return self._tensor(origin.value, origin.counts) | {
            "cause": origin.cause,
            "node": node and repr(node),
            "inside": owner and repr(owner),
            "in_body": bool(node and node.subgraphs and origin.value.producer is node),
            "operands": origin.operands,
            "reaches": origin.reaches,
            "absorbed_by": origin.absorbed_by and repr(origin.absorbed_by),
        }


def _absorbs_masks(node: Node) -> bool:
    is_test = node.op == "Cast" and node.get("to") == TensorProto.BOOL
    return is_test or node.op in _ABSORBS_MASKS or node.op.endswith(("Attention", "Softmax"))


def _is_made_as_mask(node: Node, result: Array, operands: Sequence[Array], first: Any) -> bool:
    """Return whether these infinities are lowest floats that overflow, or the log of a 0/1 mask."""
    if node.op == "Log":
        return all(((chunk == 0) | (chunk == 1)).all() for chunk in _chunks(first))
    if node.op not in _ARITHMETIC or not (result < 0).all():
        return False
    floats = [x.astype(np.float64) for x in operands if _is_float(x)]
    if node.op in ("Cast", "CastLike"):
        return bool(floats and (floats[0] <= _CUSTOMARY).all())
    # Scores may come near the lowest float, but only a mask is that value itself.
    lowest = float(ml_dtypes.finfo(result.dtype).max)  # type: ignore[no-untyped-call]
    return bool(floats and np.any([np.abs(x) >= _NEARLY * lowest for x in floats], axis=0).all())


def _pieces(value: Value) -> Iterator[Array]:
    """Yield a stored tensor in pieces, so that a large table is never in memory."""
    if (tensor := stored_tensor(value)) is None or bits(tensor.dtype) < 8:
        return
    if weight_of(value) is None:
        yield tensor.numpy()
        return
    rows = tensor.shape[0]
    step = max(1, 16 * _CHUNK * rows // tensor.nbytes)
    for start in range(0, rows, step):
        yield mapped(tensor, range(start, min(start + step, rows)))


def _is_float(content: Any) -> bool:
    return isinstance(content, np.ndarray) and "float" in content.dtype.name


def _chunks(content: Any) -> Iterator[Array]:
    """Yield the floats of a tensor, a sequence or a map, in parts of a small size."""
    if isinstance(content, dict):
        content = np.array(list(content.values()))
    if isinstance(content, list | Iterator):
        for item in content:
            yield from _chunks(item)
    elif _is_float(content):
        flat = content.reshape(-1)
        for start in range(0, flat.size, _CHUNK):
            yield flat[start : start + _CHUNK]


def _count_nonfinite(content: Any) -> _Counts:
    total = np.zeros(3, np.int64)
    for x in _chunks(content):
        if not np.isfinite(x).all():
            total += [np.count_nonzero(m) for m in (np.isnan(x), x == np.inf, x == -np.inf)]
    return _Counts(*total.tolist())

"""Measure the error of each tensor that two models share. This runs in the worker."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.text import listed
from onnxopt.ir import Array, Graph, Value
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.runner.runner import Runner
from onnxopt.verification import lockstep, model_spec
from onnxopt.verification.accuracy import Meter
from onnxopt.verification.compare import CHUNK, describe, is_float, is_integral, is_unmasked
from onnxopt.verification.jumps import MOST, Measured, find_jumps
from onnxopt.verification.lockstep import Link, Side
from onnxopt.verification.model_spec import ModelSpec

Data = dict[str, Any]

# The relative RMS error that rounding explains, by the narrowest float in either model.
_ROUNDING: dict[int, float] = {
    TensorProto.FLOAT: 1e-4,
    TensorProto.FLOAT16: 4e-3,
    TensorProto.BFLOAT16: 3e-2,
}
_LOWEST = -1e30


class _Shared(NamedTuple):
    """This is what one shared tensor is on one feed."""

    figures: Data
    has_other_shape: bool

    @property
    def badness(self) -> tuple[float, bool]:
        """Return a key by which the worst feed comes last, and one with no floats first."""
        error = self.figures["error"]
        return math.inf if error is None else error, self.figures["cosine"] is not None


def _compared(pair: lockstep.Pair, is_output: bool) -> _Shared:
    expected, found = pair.expected, pair.found
    has_other_shape, has_other_type = False, type(expected) is not type(found)
    if isinstance(expected, np.ndarray) and isinstance(found, np.ndarray):
        has_other_shape = expected.shape != found.shape
        if is_integral(expected) and is_integral(found) and expected.dtype != found.dtype:
            expected, found = expected.astype(np.int64), found.astype(np.int64)
        if not (is_float(expected.dtype) and is_float(found.dtype)):
            has_other_type = expected.dtype != found.dtype
        elif not has_other_shape:
            found = _with_masks_of(expected, found)
    accuracy, node = Meter().add(expected, found).accuracy(), lockstep.maker(pair.value)
    error: float | None = math.sqrt(max(0.0, 2 * (1 - accuracy.strict_cosine)))
    if accuracy.mismatch is not None:
        error = None if (has_other_shape or has_other_type) and not is_output else MOST
    elif accuracy.cosine is None:
        error = 1 - accuracy.strict_cosine  # the share of integers or strings that differ
    figures = {
        "name": pair.name,
        "op": node and node.op,
        "node": node and repr(node),
        "type": _type(pair.expected),
        "type_in_b": _type(pair.found),
        "is_output": is_output,
        "error": error,
        "largest_error": accuracy.largest_error,
        "cosine": accuracy.cosine,
        "worst_row": accuracy.worst_row,
        "mismatch": accuracy.mismatch,
    }
    return _Shared(figures, has_other_shape)


def measure(a: ModelSpec, b: ModelSpec, feeds: Sequence[Mapping[str, Any]]) -> Data:
    """Return the shared `tensors`, the error of `rounding`, `notes`, and any `failure` of a run."""
    model_spec.unload()
    first, second = runners = model_spec.runner_for(a), model_spec.runner_for(b)
    outputs = [list(dict.fromkeys(runner._program.output_names)) for runner in runners]
    both = set(outputs[0]).intersection(outputs[1])
    # The branches of an If may use one name for two tensors, and one tensor may have two names.
    shared: dict[tuple[Value, str], _Shared] = {}
    links: list[Link] = []
    notes: list[str] = []
    random, branches, failure = set[str](), set[Graph](), None
    for feed in feeds:
        own = {name: x for name, x in feed.items() if _takes(first, name)}
        ours = Side(first, outputs[0], own, a.seeded, "first")
        theirs = Side(second, outputs[1], _feed_for(second, first, feed, notes), b.seeded, "second")
        try:
            for pair in lockstep.pairs(ours, theirs):
                key, new = (pair.value, pair.name), _compared(pair, pair.name in both)
                shared[key] = max(shared.get(key, new), new, key=lambda each: each.badness)
                del pair
        except RunError as error:
            if not shared:
                raise
            failure = str(error)
        links = _merged(links, theirs.links)
        branches |= theirs.branches
        random |= (ours.random | theirs.random) & ours.names & theirs.names
        if failure:
            break
    ends = {second._program.values[name] for name in outputs[1]}
    if failure:  # so all that was still to be read may have done harm
        read = {value for link in links for value in link.reads}
        ends.update(value for link in links for value in link.writes if value not in read)
    rounding = max(map(_rounding, runners))
    bodies = {link.node: link.node.subgraphs for link in links}
    unseen = {node: [g for g in graphs if g not in branches] for node, graphs in bodies.items()}
    topics = {
        "not compared because they are random": sorted(random),
        "tensors inside a body are not seen": [
            repr(node) for node, graphs in bodies.items() if graphs and unseen[node] == [*graphs]
        ],
        "only one branch has run": [
            repr(node) for node, graphs in bodies.items() if 0 < len(unseen[node]) < len(graphs)
        ],
        "outputs of only one model": sorted({*outputs[0], *outputs[1]} - both),
    }
    notes += [f"{topic}: {listed(names)}" for topic, names in topics.items() if names]
    return {
        "tensors": _rows(shared, links, ends, rounding),
        "rounding": rounding,
        "notes": list(dict.fromkeys(notes)),
        "failure": failure,
    }


def _rounding(runner: Runner) -> float:
    dtypes = {value.dtype for graph in runner._program.model.scopes() for value in graph.values()}
    return max(_ROUNDING.get(dtype, 0.0) for dtype in (*dtypes, TensorProto.FLOAT))


def _merged(old: Sequence[Link], new: Sequence[Link]) -> list[Link]:
    """Join the links of two runs in one order. They differ where an If took another branch."""
    places = {(link.node, link.writes): place for place, link in enumerate(old)}
    runs, pending = [[link] for link in old], list[Link]()
    for link in new:
        if (place := places.get((link.node, link.writes))) is None:
            pending.append(link)
        else:
            reads = tuple(dict.fromkeys(old[place].reads + link.reads))
            runs[place], pending = [*pending, link._replace(reads=reads)], []
    return [link for run in (*runs, pending) for link in run]


def _rows(
    shared: Mapping[tuple[Value, str], _Shared],
    links: Sequence[Link],
    ends: Collection[Value],
    rounding: float,
) -> list[Data]:
    """Describe the shared tensors in the order of the links, and mark the jumps among them."""
    places = {value: place for place, link in enumerate(links) for value in link.writes}
    keys = sorted(shared, key=lambda key: places.get(key[0], len(links)))
    measured = [
        Measured(order, shared[key].figures["error"], shared[key].has_other_shape)
        for order, key in enumerate(keys)
    ]
    # Of several names for one value, the worst speaks for it.
    rising = sorted(measured, key=lambda tensor: tensor.error or 0)
    find_jumps(links, {keys[tensor.order][0]: tensor for tensor in rising}, ends, rounding)
    return [
        shared[key].figures | {"inherited": m.inherited, "lasts": m.lasts, "is_jump": m.is_jump}
        for key, m in zip(keys, measured, strict=True)
    ]


def _takes(runner: Runner, name: str) -> bool:
    value = runner._program.values.get(name)
    return value is not None and value.producer is None and value in runner._program.inputs


def _feed_for(second: Runner, first: Runner, feed: Mapping[str, Any], notes: list[str]) -> Data:
    """Return the feed in the second model's dtypes, with the first's tensors where it is cut."""
    own = {name: x for name, x in feed.items() if _takes(second, name)}
    ports = (port for port in second.get_inputs() if not port.type.startswith("optional"))
    if cut := [port.name for port in ports if port.name not in own]:
        if lacking := [name for name in cut if name not in first._program.values]:
            raise InputError(
                f"only the second model has the input {lacking[0]!r}; --feed can give it"
            )
        own.update(zip(cut, model_spec.run_in(first, cut, feed), strict=True))
        notes.append(f"the second model is fed the first one's {listed(cut)}")
    converted = []
    for name, x in own.items():
        dtype = second._program.values[name].dtype
        if isinstance(x, np.ndarray) and bits(dtype) and (wanted := numpy_dtype(dtype)) != x.dtype:
            if is_float(wanted) != is_float(x.dtype) or x.dtype == object:
                raise InputError(
                    f"the second model takes {name!r} as {wanted}, and the first as {x.dtype}"
                )
            with np.errstate(over="ignore"):
                own[name] = x.astype(wanted)
            converted.append(name)
    if converted:
        notes.append(f"converted to the second model's dtype: {listed(converted)}")
    return own


def _with_masks_of(expected: Array, found: Array) -> Array:
    """Return `found`, with the first model's value wherever each has a mask of its own."""
    x, y, result = expected.reshape(-1), found.reshape(-1), found
    if not (x.size and any(float(np.fmin.reduce(z)) <= _LOWEST for z in (x, y))):
        return found
    for part in (slice(start, start + CHUNK) for start in range(0, x.size, CHUNK)):
        ours, theirs = x[part].astype(np.float64), y[part].astype(np.float64)
        lowest, higher = np.minimum(ours, theirs) <= _LOWEST, np.maximum(ours, theirs)
        if (is_mask := lowest & (higher < 0) & ~is_unmasked(higher) & (ours != theirs)).any():
            if result is found:
                result = found.astype("f8" if 8 in (x.itemsize, y.itemsize) else "f4", order="C")
            result.reshape(-1)[part][is_mask] = ours[is_mask]
    return result


def _type(content: Any) -> str:
    return describe(content) if isinstance(content, np.ndarray) else type(content).__name__

"""Time the CPU's permute and index select beside FBGEMM, memcpy and standard ops."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

import onnxopt
from benchmarks.scoreboard import Scoreboard, Spread, on_threads
from benchmarks.turns import cpu_session, milliseconds
from onnxopt.ir import Array

Feed = dict[str, Array]

# The grid: each form, at each number of keys and batch size, with each mean length of a list.
_FORMS = ("1-D permute", "2-D permute", "index select")
_KEYS_AND_BATCHES = ((26, 500), (4, 8192), (150, 1000), (26, 16384))
_MEAN_LENGTHS = (1, 2, 6, 20, 100)
_MOST_VALUES = 10_000_000  # larger cases are left out, to save time
_JUDGED_FROM = 1e6  # bytes of output

# The shape of `lengths`, and the mean length of a list under each key.
_WORKLOADS: dict[str, tuple[tuple[int, ...], Sequence[int]]] = {
    "26 keys": ((26, 4096), [20]),
    "8 skewed keys": ((8, 4096), [3000, 600, 200, 70, 20, 10, 4, 1]),
    "a million segments": ((1_000_000,), [4]),
}

# Ones with a jump at each segment's start, summed to an index. Unlike our body, it checks nothing.
_GENERAL = """
    sizes = Cast<to=7>(key_sizes)  starts = CumSum<exclusive=1>(sizes, axis)
    new_sizes = Gather(sizes, permute)  begins = CumSum<exclusive=1>(new_sizes, axis)
    sources = Gather(starts, permute)  shifts = Sub(sources, begins)
    earlier = Slice(shifts, zero, minus_one)  padded = Concat<axis=0>(one, earlier)
    jumps = Sub(shifts, padded)  total = Shape(values)  last = Sub(total, one)
    inside = Min(begins, last)  within = Less(begins, total)  kept = Where(within, jumps, zero)
    ones = ConstantOfShape<value=int64[1]{1}>(total)
    steps = ScatterElements<reduction="add">(ones, inside, kept)  rows = CumSum(steps, axis)
    new_values = Gather(values, rows)"""


def bench(board: Scoreboard) -> None:
    onnxopt.library_path()  # or else the bodies would be measured
    _bench_grid(board)
    _bench_standard_ops(board)


def _bench_grid(board: Scoreboard) -> None:
    """Time every point of the grid beside FBGEMM, and judge the large and the small apart."""
    ratios = defaultdict[tuple[int, bool], dict[tuple[str, str], float]](dict)
    for form, (keys, batch), mean in itertools.product(_FORMS, _KEYS_AND_BATCHES, _MEAN_LENGTHS):
        if keys * batch * mean > _MOST_VALUES:
            continue
        op, feed, their_feed = _grid_point(form, keys, batch, mean)
        is_large = feed["lengths"].nbytes + feed["values"].nbytes >= _JUDGED_FROM
        for threads in board.threads:
            point = f"{keys} x {batch} lists of {mean}"
            session = cpu_session(_ours(op, feed).SerializeToString(), threads, kernels=True)
            calls: dict[str, Callable[[], Any]] = {
                "FBGEMM": _fbgemm(their_feed, threads),
                "onnxopt": partial(session.run, None, feed),
            }
            _agreed_outputs(f"{form}, {point}", calls)
            times = milliseconds(calls, rounds=5, burst=0.04, settles=threads > 1)
            ratios[threads, is_large][form, point] = times["onnxopt"] / times["FBGEMM"]
    for (threads, is_large), found in sorted(ratios.items()):
        _report_grid(board, threads, is_large, found)


def _report_grid(
    board: Scoreboard, threads: int, is_large: bool, ratios: dict[tuple[str, str], float]
) -> None:
    table = f"Time over FBGEMM's, {on_threads(threads)}"
    size = "1 MB or more" if is_large else "under 1 MB"
    for form in _FORMS:
        if own := {point: x for (kind, point), x in ratios.items() if kind == form}:
            spread, worst = Spread.of(own.values()), max(own, key=own.__getitem__)
            cells = {"Cases": len(own), "Geometric mean": spread.mean, "Worst": spread.worst}
            board.note(f"{form}, {size}", table, {**cells, "The worst case": worst})
    spread, what = Spread.of(ratios.values()), f"{len(ratios)} permutes and selects of {size}"
    if threads == 1:
        board.headline(f"Time of {what}", spread, "FBGEMM", 1)
    if is_large:
        board.at_most(f"{table}: geometric mean of {what}", spread.mean, 0.7)
        board.at_most(f"{table}: the worst of those", spread.worst, 1.05)


def _grid_point(form: str, keys: int, batch: int, mean: int) -> tuple[str, Feed, Feed]:
    """Return our op, our inputs and FBGEMM's.

    FBGEMM has no keyed index select for the CPU. Its 1-D permute stands in, and is given the
    indices of all keys ready made.
    """
    feed = _workload((keys * batch,) if form == "1-D permute" else (keys, batch), [mean])
    if form != "index select":
        return "JaggedPermute", feed, feed
    samples = np.random.default_rng(1).permutation(batch).astype(np.int32)
    lists = (np.arange(keys, dtype=np.int32)[:, None] * batch + samples).ravel()
    flat = {**feed, "permute": lists, "lengths": feed["lengths"].ravel()}
    return "KeyedJaggedIndexSelect", {**feed, "permute": samples}, flat


def _bench_standard_ops(board: Scoreboard) -> None:
    """Time a few permutes beside memcpy and the graphs that need no library."""
    for name, (shape, means) in _WORKLOADS.items():
        feed = _workload(shape, means)
        for threads in board.threads:
            label = f"{name}, {on_threads(threads)}"
            graphs = _graphs(feed, threads)
            calls = {"FBGEMM": _fbgemm(feed, threads), **graphs}
            wanted = _agreed_outputs(label, calls)
            calls["memcpy"] = partial(_copy, wanted, [array.copy() for array in wanted])
            times = milliseconds(calls, settles=threads > 1)
            board.note(label, "Milliseconds", times)
            ours, standard = times["onnxopt"], min(times[g] for g in graphs if g != "onnxopt")
            board.at_most(f"{label}: time over FBGEMM's", ours / times["FBGEMM"], 1)
            board.at_most(f"{label}: time over the best standard graph's", ours / standard, 1 / 1.7)
            if len(shape) == 2:
                board.at_most(f"{label}: time over memcpy's", ours / times["memcpy"], 1.2)


def _fbgemm(feed: Feed, threads: int) -> Callable[[], Any]:
    """Return FBGEMM's permute of these inputs, and set torch's number of threads."""
    import fbgemm_gpu  # noqa: F401 (it registers its ops)
    import torch

    torch.set_num_threads(threads)
    op = getattr(torch.ops.fbgemm, f"permute_{feed['lengths'].ndim}D_sparse_data")
    return partial(op, *map(torch.from_numpy, feed.values()))


def _agreed_outputs(label: str, calls: dict[str, Callable[[], Any]]) -> list[Array]:
    """Return FBGEMM's lengths and values, and raise unless every call gives the same."""
    wanted = [tensor.numpy().ravel() for tensor in calls["FBGEMM"]()[:2]]
    for name, call in calls.items():
        found = [np.asarray(output).ravel() for output in call()[:2]]
        if not all(map(np.array_equal, found, wanted)):
            raise RuntimeError(f"{label}: {name} does not agree with FBGEMM")
    return wanted


def _workload(shape: tuple[int, ...], means: Sequence[int]) -> Feed:
    random = np.random.default_rng(0)
    lengths = random.integers(0, 2 * np.array(means) + 1, shape[::-1], np.int32).T.copy()
    permute = random.permutation(shape[0]).astype(np.int32)
    return {
        "permute": permute,
        "lengths": lengths,
        "values": random.integers(0, 2**40, lengths.sum()),
    }


def _graphs(feed: Feed, threads: int) -> dict[str, Callable[[], Any]]:
    rank = feed["lengths"].ndim
    ours = _ours("JaggedPermute", feed)
    common = "new_lengths = Gather(lengths, permute)  key_sizes = "
    common += "Identity(lengths)" if rank == 1 else "ReduceSum<keepdims=0>(lengths, one)"
    models = {"onnxopt": ours, "its body": ours, "Scatter+Gather": _model(common + _GENERAL, rank)}
    if rank == 2:  # it needs a constant permutation, and a tensor for each key
        keys, moved = (
            ", ".join(f"key{k}" for k in order)
            for order in (sorted(feed["permute"]), feed["permute"])
        )
        nodes = f"sizes = Cast<to=7>(key_sizes)  {keys} = Split(values, sizes)"
        models["Split+Concat"] = _model(
            f"{common} {nodes} new_values = Concat<axis=0>({moved})", rank
        )
    calls: dict[str, Callable[[], Any]] = {}
    for name, model in models.items():
        session = cpu_session(model.SerializeToString(), threads, kernels=name == "onnxopt")
        calls[name] = partial(session.run, None, feed)
    return calls


def _ours(op: str, feed: Feed) -> ModelProto:
    node = f"new_lengths, new_values = ai.onnxopt.{op}(permute, lengths, values)"
    model = _model(node, feed["lengths"].ndim)
    onnxopt.jagged.add_bodies(model)
    return model


def _model(nodes: str, rank: int) -> ModelProto:
    lengths = "int32[K]" if rank == 1 else "int32[K,B]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (int32[P] permute, {lengths} lengths, '
        f"int64[N] values) => ({lengths} new_lengths, int64[N] new_values) {{ {nodes} }}"
    )
    for name, value in {"axis": 0, "zero": [0], "one": [1], "minus_one": [-1]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
    return model


def _copy(sources: list[Array], targets: list[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        np.copyto(target, source)

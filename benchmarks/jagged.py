"""The CPU's JaggedPermute beside memcpy, FBGEMM and the same permute in standard ops."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import ModelProto, numpy_helper

import onnxopt
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session, milliseconds
from onnxopt.ir import Array

Feed = dict[str, Array]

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
    import fbgemm_gpu  # noqa: F401 (it registers its ops)
    import torch

    onnxopt.library_path()  # or else the bodies would be measured
    for name, (shape, means) in _WORKLOADS.items():
        feed = _workload(shape, means)
        fbgemm = getattr(torch.ops.fbgemm, f"permute_{len(shape)}D_sparse_data")
        tensors = [torch.from_numpy(array) for array in feed.values()]
        for threads in (1, 2):
            torch.set_num_threads(threads)
            graphs = _graphs(feed, threads)
            calls: dict[str, Callable[[], Any]] = {"FBGEMM": partial(fbgemm, *tensors), **graphs}
            wanted = [tensor.numpy() for tensor in calls["FBGEMM"]()[:2]]
            for graph, call in graphs.items():
                if not all(map(np.array_equal, call(), wanted)):
                    raise SystemExit(f"{name}: {graph} does not agree with FBGEMM")
            calls["memcpy"] = partial(_copy, wanted, [array.copy() for array in wanted])
            times = milliseconds(calls)
            label = f"{name}, {threads} thread{'s' * (threads > 1)}"
            board.note(label, "ms", times)
            ours, standard = times["onnxopt"], min(times[g] for g in graphs if g != "onnxopt")
            board.at_most(f"{label}: time over FBGEMM's", ours / times["FBGEMM"], 1)
            board.at_most(f"{label}: time over the best standard graph's", ours / standard, 1 / 1.7)
            if len(shape) == 2:
                board.at_most(f"{label}: time over memcpy's", ours / times["memcpy"], 1.2)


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
    ours = _model(
        "new_lengths, new_values = ai.onnxopt.JaggedPermute(permute, lengths, values)", rank
    )
    onnxopt.jagged.add_bodies(ours)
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


def _model(nodes: str, rank: int) -> ModelProto:
    lengths = "int32[K]" if rank == 1 else "int32[K,B]"
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 18]> g (int32[K] permute, {lengths} lengths, '
        f"int64[N] values) => ({lengths} new_lengths, int64[N] new_values) {{ {nodes} }}"
    )
    for name, value in {"axis": 0, "zero": [0], "one": [1], "minus_one": [-1]}.items():
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, np.int64), name))
    return model


def _copy(sources: list[Array], targets: list[Array]) -> None:
    for source, target in zip(sources, targets, strict=True):
        np.copyto(target, source)

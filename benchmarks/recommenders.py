"""Time TorchRec models and EmbeddingBag in onnxruntime, beside PyTorch and its plain export."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxopt
from benchmarks.run_memory import run_mebibytes
from benchmarks.scoreboard import Scoreboard, on_threads
from benchmarks.turns import cpu_session, milliseconds
from models.feeds import Feed

_BATCH, _MEAN_LENGTH, _WIDTH = 512, 20, 64
_LEVEL = 1.05  # two runs of one contestant differ by this much
_LENGTHS = {
    "short lists": [*range(2 * _MEAN_LENGTH + 1)] * 100,
    "long lists": [1000] * 1024,
    "skewed lists": [100_000] + [1] * 4095,
    "one list": [_MEAN_LENGTH],
}


def bench(board: Scoreboard) -> None:
    onnxopt.library_path()  # or else the bodies would be measured
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rows in (10_000, 1_000_000):
            _bag(board, folder, rows)
        for dynamo in (False, True):
            _standard_ops(board, folder, dynamo)
        _dlrm(board, folder)
        _variable_batch(board, folder)


def _bag(board: Scoreboard, folder: Path, rows: int) -> None:
    import torch

    random = np.random.default_rng(0)
    offsets = np.cumsum([0, *random.integers(0, 2 * _MEAN_LENGTH + 1, _BATCH)])
    feed = {"input": random.integers(0, rows, offsets[-1]), "offsets": offsets}
    tensors = tuple(map(torch.from_numpy, feed.values()))
    bag = torch.nn.EmbeddingBag(rows, _WIDTH, mode="sum", include_last_offset=True).eval()
    loop, dynamic = folder / "loop.onnx", {name: {0: f"{name}_size"} for name in feed}
    torch.onnx.export(bag, tensors, loop, dynamic_shapes=dynamic, verbose=False)
    files = {
        "onnxopt": _optimized(loop, folder / "ours.onnx", custom_ops=True),
        "portable": _optimized(loop, folder / "portable.onnx"),
        "dynamo Loop": loop,
    }
    pool = partial(torch.nn.functional.embedding_bag, mode="sum", include_last_offset=True)
    eager = partial(pool, tensors[0], bag.weight.detach(), tensors[1])
    for label, times in _race(board, f"a bag of {rows:,} rows", eager, files, feed).items():
        board.at_most(
            f"{label}: kernel's time over torch's", times["onnxopt"] / times["PyTorch"], _LEVEL
        )
        ratio = times["portable"] / times["dynamo Loop"]
        board.at_most(f"{label}: portable form over the Loop", ratio, 1 / 2)


def _standard_ops(board: Scoreboard, folder: Path, dynamo: bool) -> None:
    """Measure an exported Loop, and the standard ops in its place, at one thread."""
    import torch

    rows, names, loop = 10_000, ["input", "offsets"], folder / "loop.onnx"
    bag = torch.nn.EmbeddingBag(rows, _WIDTH, mode="sum", include_last_offset=True).eval()
    example = torch.arange(9), torch.tensor([0, 2, 5, 9])
    axes = {name: {0: f"{name}_size"} for name in names}
    dynamic: dict[str, Any] = {"dynamic_shapes" if dynamo else "dynamic_axes": axes}
    torch.onnx.export(
        bag, example, loop, input_names=names, dynamo=dynamo, verbose=False, **dynamic
    )
    files = {"Loop": loop, "standard ops": _optimized(loop, folder / "portable.onnx")}
    sessions = {name: cpu_session(str(path), 1, kernels=False) for name, path in files.items()}
    for kind, lengths in _LENGTHS.items():
        offsets, label = (
            np.cumsum([0, *lengths]),
            f"{kind}, {'dynamo' if dynamo else 'TorchScript'}",
        )
        feed = {
            "input": np.random.default_rng(0).integers(0, rows, offsets[-1]),
            "offsets": offsets,
        }
        calls = {name: partial(s.run, None, feed) for name, s in sessions.items()}
        times = milliseconds(calls, settles=False)
        peaks = {name: run_mebibytes(onnx.load(path), feed) for name, path in files.items()}
        board.note(label, "One bag, 1 thread", {f"{name}, ms": x for name, x in times.items()})
        board.note(label, "One bag, 1 thread", {f"{name}, MiB": x for name, x in peaks.items()})
        if len(lengths) > 1:  # a single list shows the fixed cost
            ratio = times["standard ops"] / times["Loop"]
            board.at_most(f"{label}: standard ops' time over the Loop's", ratio, 1.25)
        board.at_most(f"{label}: MiB beyond the Loop's", peaks["standard ops"] - peaks["Loop"], 4)


def _dlrm(board: Scoreboard, folder: Path) -> None:
    from models.recommenders import Dlrm

    model = Dlrm()
    ours = _optimized(model.export(folder / "dlrm.onnx"), folder / "ours.onnx")
    model.permutes = False
    plain = model.export(folder / "plain.onnx", translated=False)
    model.permutes = True
    files, feed = {"onnxopt": ours, "its bodies": ours, "plain export": plain}, model.feed(_BATCH)
    for label, times in _race(board, "DLRM", partial(model.predict, feed), files, feed).items():
        ratio = times["onnxopt"] / times["plain export"]
        board.at_most(f"{label}: time over the plain export's", ratio, 1 / 20)
        board.at_most(f"{label}: time over PyTorch's", times["onnxopt"] / times["PyTorch"], 1 / 1.5)
    _quantized_tables(board, ours, feed)


def _quantized_tables(board: Scoreboard, dlrm: Path, feed: Feed) -> None:
    """The layers stay in float32, so that the figures are those of the tables alone."""
    calls = dict[str, Callable[[], Any]]()
    calls["float"] = partial(cpu_session(str(dlrm), 1, kernels=True).run, None, feed)
    for kind in ("int8", "int4"):
        path = dlrm.with_name(f"{kind}.onnx")
        report = onnxopt.optimize(dlrm, path, quantize=kind, keep_float32="Gemm", feed=feed).report
        calls[kind] = partial(cpu_session(str(path), 1, kernels=True).run, None, feed)
        size = report["output"]["bytes"] / report["input"]["bytes"]
        error = report["verification"]["error"]
        board.note(kind, "The DLRM's tables", {"Size": size, "Largest error": error})
        if kind == "int8":
            board.at_most("DLRM, int8 tables: size over the original's", size, 0.30)
    for kind, taken in milliseconds(calls, rounds=21, burst=0.03, settles=False).items():
        board.note(kind, "The DLRM's tables", {"Milliseconds, 1 thread": taken})


def _variable_batch(board: Scoreboard, folder: Path) -> None:
    from models.recommenders import VariableBatch

    model = VariableBatch()
    ours = _optimized(model.export(folder / "variable.onnx"), folder / "ours.onnx")
    files, feed = {"onnxopt": ours, "its bodies": ours}, model.feed(_BATCH)
    _race(board, "variable batch", partial(model.predict, feed), files, feed)


def _optimized(source: Path, target: Path, custom_ops: bool = False) -> Path:
    onnxopt.optimize(source, target, custom_ops=custom_ops, require_verified=True)
    return target


def _race(
    board: Scoreboard,
    name: str,
    eager: Callable[[], Any],
    files: dict[str, Path],
    feed: Feed,
) -> dict[str, dict[str, float]]:
    """Return the times of plain `session.run`. Only the file named onnxopt gets our op library."""
    import torch

    found = {}
    for threads in board.threads:
        torch.set_num_threads(threads)
        calls: dict[str, Callable[[], Any]] = {"PyTorch": eager}
        for contestant, path in files.items():
            session = cpu_session(str(path), threads, kernels=contestant == "onnxopt")
            calls[contestant] = partial(session.run, None, feed)
            if not np.allclose(calls[contestant]()[0], np.asarray(eager()), 1e-3, 1e-4):
                raise RuntimeError(f"{name}: {contestant} does not agree with PyTorch")
        label = f"{name}, {on_threads(threads)}"
        found[label] = milliseconds(calls, rounds=21, burst=0.03, settles=threads > 1)
        board.note(label, "Milliseconds", found[label])
    return found

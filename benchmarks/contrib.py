"""Models that onnxruntime's own tools have quantized or fused."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import onnx

import onnxopt
from benchmarks import soundness, tools
from benchmarks.latency import comparable, ratios_of
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session
from models import feeds
from models.catalogue import CONTRIB_MODELS

_NO_SLOWER, _SESSIONS = 1.03, 2
_RECOMPOSED = {"Attention": 30, "RotaryEmbedding": 60, "RMSNormalization": 61}


def bench(board: Scoreboard) -> None:
    for workload in (_int4, _fused):
        with tools.scratch() as folder:
            workload(board, folder / "result.onnx")


def _int4(board: Scoreboard, result: Path) -> None:
    name, prompt = "smollm_int4", feeds.SMOLLM.step(128)
    ops = _checked(board, name, result, "--opset 23", opset=23)["output"]["ops"]
    for op, count in _RECOMPOSED.items():
        board.at_most(f"{name}, --opset 23: {op} nodes missing", count - ops.get(op, 0), 0)
    steps = {f"cache of {past:,}": feeds.SMOLLM.step(1, past) for past in (128, 1024)}
    _time(board, name, result, ("--opset", "23"), {**steps, "prompt of 128": prompt}, _NO_SLOWER)
    flags = "--slice-output", "logits[:, -1:]"
    onnxopt.optimize(CONTRIB_MODELS[name].path(), result, slice_output=flags[1], verify=False)
    _time(board, name, result, flags, {"prompt of 128": prompt}, 0.85)


def _fused(board: Scoreboard, result: Path) -> None:
    name, sizes = "minilm_fused", {"batch_size": 2, "sequence_length": 128}
    _checked(board, name, result, "--require-static", dim=sizes, require_static=True)
    _checked(board, name, result, "--unpad", unpad="attention_mask")
    _time(board, name, result, ("--unpad", "attention_mask"), {"padded": feeds.texts()}, 0.70)


def _checked(board: Scoreboard, name: str, result: Path, flag: str, **options: Any) -> Any:
    report = onnxopt.optimize(CONTRIB_MODELS[name].path(), result, **options).report
    faults = len(report["warnings"]) + (report["verification"]["verdict"] != "agree")
    board.at_most(f"{name}, {flag}: warnings, or not verified", faults, 0)
    return report


def _time(
    board: Scoreboard,
    name: str,
    result: Path,
    flags: tuple[str, ...],
    inputs: Mapping[str, feeds.Feed],
    at_most: float,
) -> None:
    entry, ratios = CONTRIB_MODELS[name], defaultdict[str, list[float]](list)
    paths = entry.path(), result
    outputs = [_unrounded_outputs(path, inputs.values()) for path in paths]
    for _ in range(_SESSIONS):
        sessions = [cpu_session(str(path), 1, kernels=False) for path in paths]
        for label, feed in inputs.items():
            before, after = (partial(session.run, None, feed) for session in sessions)
            ratios[label] += ratios_of(before, {"onnxopt": after}, rounds=3).values()
    for (label, feed), expected, found in zip(inputs.items(), *outputs, strict=True):
        what = f"{name}, {' '.join(flags)}, {label}"
        if fault := soundness.disagreement(entry, *comparable(expected, found, feed, flags)):
            print(f"{what}: the result is wrong: {fault}")
        board.at_most(f"latency: {what}", inf if fault else geometric_mean(ratios[label]), at_most)


def _unrounded_outputs(path: Path, inputs: Iterable[feeds.Feed]) -> list[Any]:
    """Run a model without rounding to int8, which makes much of the last bit of a float."""
    model = onnx.load(path)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    session = cpu_session(model.SerializeToString(), 1, kernels=False)
    return [session.run(None, feed) for feed in inputs]

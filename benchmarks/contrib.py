"""Optimize models that onnxruntime's own tools have quantized or fused."""

import sys
from collections.abc import Iterable, Mapping
from math import inf
from pathlib import Path
from typing import Any

import onnx

import onnxopt
from benchmarks import soundness, tools
from benchmarks.latency import NO_SLOWER
from benchmarks.ratios import LAST_POSITION, UNPAD, Contestant, comparable, over_the_original
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session
from models import feeds
from models.catalogue import CONTRIB_MODELS

_RECOMPOSED = {"Attention": 30, "RotaryEmbedding": 60, "RMSNormalization": 61}


def bench(board: Scoreboard) -> None:
    workloads = {"smollm_int4": _int4, "minilm_fused": _fused}
    for name in board.chosen(workloads):
        with tools.scratch() as folder:
            workloads[name](board, folder / "result.onnx")


def _int4(board: Scoreboard, result: Path) -> None:
    name, prompt = "smollm_int4", feeds.SMOLLM.step(128)
    ops = _checked(board, name, result, "--opset 23", opset=23)["output"]["ops"]
    for op, count in _RECOMPOSED.items():
        board.at_most(f"{name}, --opset 23: {op} nodes missing", count - ops.get(op, 0), 0)
    steps = {f"cache of {past:,}": feeds.SMOLLM.step(1, past) for past in (128, 1024)}
    _time(board, name, result, ("--opset", "23"), {**steps, "prompt of 128": prompt}, NO_SLOWER)
    flags = LAST_POSITION
    onnxopt.optimize(CONTRIB_MODELS[name].path(), result, slice_output=flags[1], verify=False)
    _time(board, name, result, flags, {"prompt of 128": prompt}, 0.85)


def _fused(board: Scoreboard, result: Path) -> None:
    name, sizes = "minilm_fused", {"batch_size": 2, "sequence_length": 128}
    _checked(board, name, result, "--require-static", dim=sizes, require_static=True)
    _checked(board, name, result, "--unpad", unpad="attention_mask")
    _time(board, name, result, UNPAD, {"padded": feeds.texts()}, 0.70)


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
    entry, contestant = CONTRIB_MODELS[name], {tools.OURS: Contestant(result, must_agree=False)}
    outputs = [_unrounded_outputs(path, inputs.values()) for path in (entry.path(), result)]
    ratios = over_the_original(entry, contestant, inputs, rounds=3)
    for (label, feed), expected, found in zip(inputs.items(), *outputs, strict=True):
        what = f"{name}, `{flags[0]}`, {label}"
        if fault := soundness.disagreement(entry, *comparable(expected, found, feed, flags)):
            print(f"{what}: the result is wrong: {fault}", file=sys.stderr)
        ratio = inf if fault else ratios[label][tools.OURS]
        board.at_most(f"Time over the original's: {what}", ratio, at_most)


def _unrounded_outputs(path: Path, inputs: Iterable[feeds.Feed]) -> list[Any]:
    """Run a model without rounding to int8, which makes much of the last bit of a float."""
    model = onnx.load(path)
    for attribute in (attribute for node in model.graph.node for attribute in node.attribute):
        if attribute.name == "accuracy_level":
            attribute.i = 0
    session = cpu_session(model.SerializeToString(), 1, kernels=False)
    return [session.run(None, feed) for feed in inputs]

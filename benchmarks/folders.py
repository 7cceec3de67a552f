"""Optimize folders of models that repeat their weights, and decode with them in optimum."""

import hashlib
import json
import math
import subprocess
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from models.catalogue import ALL_MODELS, FOLDERS, folder
from models.sources import OPTIMUM_BIN
from onnxopt.common.units import MIB

_EXPORTS = ("gpt2_ts", "gpt2_dynamo", "gpt2_cached")


def bench(board: Scoreboard) -> None:
    for name in FOLDERS:
        with tools.scratch() as scratch:
            _from_optimum(board, name, scratch / name)
    with tools.scratch() as scratch:
        _three_exports(board, scratch / "in", scratch / "out")


def _from_optimum(board: Scoreboard, name: str, output: Path) -> None:
    source = folder(name)
    report = onnxopt.optimize(source, output, require_verified=True).report
    sizes = {"input": _size(source), "output": _size(output), "distinct": _distinct_bytes(source)}
    board.note(name, "MiB", {kind: size / MIB for kind, size in sizes.items()})
    board.at_most(
        f"{name}: size over the distinct weights", sizes["output"] / sizes["distinct"], 1.05
    )
    board.at_most(f"{name}: warnings", len(report["warnings"]), 0)
    command = [OPTIMUM_BIN / "python", "-P", Path(__file__).with_name("greedy.py"), source, output]
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{name} does not decode in optimum:\n{done.stderr}")
    for way, before, after in zip(("merged", "unmerged"), *json.loads(done.stdout), strict=True):
        wrong = (
            np.not_equal(before, after).sum() if np.shape(before) == np.shape(after) else math.inf
        )
        board.at_most(f"{name}, {way} decoders: other tokens, of {np.size(before)}", wrong, 0)


def _three_exports(board: Scoreboard, source: Path, output: Path) -> None:
    source.mkdir()
    for name in _EXPORTS:
        (source / f"{name}.onnx").symlink_to(ALL_MODELS[name].path().absolute())
    run, lead = tools.measure(tools.OURS, source, output), "three exports of distilgpt2"
    size = _size(output) / MIB if run.outcome == "ok" else math.inf
    board.note(lead, "MiB", {"input": _size(source) / MIB, "output": size})
    board.at_most(f"{lead}: MiB", size, 330)
    board.at_most(f"{lead}: peak MiB", run.peak / MIB, 300)


def _size(models: Path) -> int:
    """Return the bytes of the models and their data files, without the tokenizer and the like."""
    return sum(
        path.stat().st_size for path in models.iterdir() if path.suffix in (".onnx", ".data")
    )


def _distinct_bytes(models: Path) -> int:
    """Return the bytes of the initializers, where equal or transposed ones count once."""
    sizes = {}
    for path in models.glob("*.onnx"):
        for array in map(numpy_helper.to_array, onnx.load(path).graph.initializer):
            sizes[min(hashlib.sha256(x.tobytes()).digest() for x in (array, array.T))] = (
                array.nbytes
            )
    return sum(sizes.values())

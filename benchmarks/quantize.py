"""The speed, size and accuracy of --quantize, beside onnxruntime's quantizers."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from typing import Any

import numpy as np
from onnxruntime.quantization import quantize_dynamic

import onnxopt
from benchmarks import tools, true_float16
from benchmarks.latency import ratios_of
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session
from models import feeds, stress, texts
from models.catalogue import ALL_MODELS, SMOLLM
from onnxopt.common.units import MIB

_LIMIT, _SESSIONS, _MOST_MIB = 900, 2, 300
_OURS = "onnxopt"
# Its default, and the settings that its manual gives for accuracy on a CPU without VNNI.
_DYNAMIC: dict[str, dict[str, bool]] = {
    "quantize_dynamic": {},
    "per channel": {"per_channel": True, "reduce_range": True},
}
_TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert_ts": "distilbert/distilbert-base-uncased",
}


def bench(board: Scoreboard) -> None:
    logging.disable(logging.WARNING)  # the peer advises at length
    for workload in (_cross_encoder, _decoder, _encoders, _float16, _piper, _weighty):
        with tools.scratch() as folder:
            workload(board, folder)
    true_float16.bench(board)


def _quantized(board: Scoreboard, name: str, folder: Path, *flags: str) -> Path:
    """Return the result of `--quantize FLAGS --no-verify`, and hold its memory to the target."""
    path = folder / f"{len(board.runs)}.onnx"
    run = tools.run(_OURS, ALL_MODELS[name].path(), path, _LIMIT, ("--quantize", *flags))
    board.record(name, _OURS, run, " ".join(flags))
    board.at_most(f"peak MiB: {name}, {' '.join(flags)}", run.peak / MIB, _MOST_MIB)
    return path


def _with_peers(board: Scoreboard, name: str, folder: Path) -> dict[str, Path]:
    paths = {_OURS: _quantized(board, name, folder, "int8")}
    for tool, options in _DYNAMIC.items():
        paths[tool] = folder / f"{name} {tool}.onnx"
        quantize_dynamic(ALL_MODELS[name].path(), paths[tool], **options)
    return paths


def _ratios(
    name: str, paths: Mapping[str, Path], feed: feeds.Feed, rounds: int
) -> dict[str, float]:
    """Return each result's time over that of the original, on one thread."""
    found = []
    for _ in range(_SESSIONS):
        calls = {tool: partial(_session(path).run, None, feed) for tool, path in paths.items()}
        original = partial(_session(ALL_MODELS[name].path()).run, None, feed)
        found.append(ratios_of(original, calls, rounds))
    return {tool: geometric_mean(ratios[tool] for ratios in found) for tool in paths}


def _session(path: Path) -> Any:
    return cpu_session(str(path), 1, kernels=False)


def _cross_encoder(board: Scoreboard, folder: Path) -> None:
    name, unpad = "reranker", ("--unpad", "attention_mask")
    paths = _with_peers(board, name, folder)
    paths["--opset 23"] = _quantized(board, name, folder, "int8", "--opset", "23")
    paths["--unpad"] = _quantized(board, name, folder, "int8", *unpad)
    ratios = _ratios(name, paths, feeds.texts(), rounds=4)
    board.note(f"{name}, int8, 32 texts", "over the original", ratios)
    board.at_most(f"latency: {name}, int8", ratios[_OURS], 0.60)
    best = min(ratios[tool] for tool in _DYNAMIC)
    board.at_most(f"latency over quantize_dynamic's: {name}, int8", ratios[_OURS] / best, 1)


def _decoder(board: Scoreboard, folder: Path) -> None:
    name, peer = "smollm_cached", "onnxruntime's int4"
    paths = {
        "int4": _quantized(board, name, folder, "int4"),
        "table in int8": _quantized(board, name, folder, "int4", "--keep-int8", "*embed_tokens*"),
        "int8": _quantized(board, name, folder, "int8"),
        peer: ALL_MODELS["smollm_int4"].path(),
    }
    sizes = {tool: tools.contents(path)[2] / MIB for tool, path in paths.items()}
    board.note(f"{name}, size", "MiB", sizes)
    board.at_most(f"MiB: {name}, int4", sizes["int4"], 95)
    ratios = _ratios(name, paths, feeds.SMOLLM.step(1, 128), rounds=7)
    board.note(f"{name}, a token after 128", "over the original", ratios)
    board.at_most(f"latency: {name}, int4, a token after 128", ratios["int4"], 0.40)
    prompts = _ratios(name, paths, feeds.SMOLLM.step(128), rounds=1)
    board.note(f"{name}, a prompt of 128", "over the original", prompts)
    windows = texts.windows(SMOLLM, 12, 256)
    found = {
        tool: perplexity(_session(path), feeds.SMOLLM, windows)
        for tool, path in {"original": ALL_MODELS[name].path(), **paths}.items()
    }
    board.note(f"{name}, 12 texts of 256 tokens", "perplexity", found)
    board.at_most(f"perplexity over that of {peer}: {name}", found["int4"] / found[peer], 1)


def perplexity(session: Any, decoder: feeds.Decoder, windows: list[feeds.Feed]) -> float:
    losses = []
    for window in windows:
        (ids,) = window["input_ids"]
        logits = session.run(["logits"], decoder.step(len(ids)) | window)[0][0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[1:]])
    return float(np.exp(np.mean(losses)))


def _encoders(board: Scoreboard, folder: Path) -> None:
    for name, tokenizer in _TOKENIZERS.items():
        original, paths = _session(ALL_MODELS[name].path()), _with_peers(board, name, folder)
        tokens = texts.tokenized(tokenizer, texts.sentences(48))
        feed = {port.name: tokens[port.name] for port in original.get_inputs()}
        expected = original.run(None, feed)[0]
        cosines = {
            tool: cosine(expected, _session(path).run(None, feed)[0], feed["attention_mask"])
            for tool, path in paths.items()
        }
        board.note(f"{name}, int8, the real tokens of 48 sentences", "cosine", cosines)
        board.note(f"{name}, int8", "over the original", _ratios(name, paths, feed, rounds=2))
        loss, best = 1 - cosines[_OURS], 1 - max(cosines[tool] for tool in _DYNAMIC)
        board.at_most(f"1 - cosine: {name}, int8", loss, 0.02)
        board.at_most(f"1 - cosine, over quantize_dynamic's: {name}, int8", loss / best, 1)


def cosine(expected: Any, actual: Any, mask: Any) -> float:
    x, y = (array[mask != 0].astype(np.float64).ravel() for array in (expected, actual))
    return float(x @ y / np.sqrt((x @ x) * (y @ y)))


def _float16(board: Scoreboard, folder: Path) -> None:
    inputs = {name: ALL_MODELS[name].feed(1) for name in ("minilm", "resnet50_dynamo")}
    for name, feed in {**inputs, "smollm_cached": feeds.SMOLLM.step(1, 128)}.items():
        path = _quantized(board, name, folder, "float16")
        size = tools.contents(path)[2] / tools.contents(ALL_MODELS[name].path())[2]
        board.at_most(f"size over the original's: {name}, --quantize float16", size, 0.52)
        ratio = _ratios(name, {_OURS: path}, feed, rounds=7)[_OURS]
        board.at_most(f"latency: {name}, --quantize float16", ratio, 1.05)


def _piper(board: Scoreboard, folder: Path) -> None:
    report = onnxopt.optimize(ALL_MODELS["piper"].path(), folder / "out.onnx", float16=True).report
    check, size = report["verification"], report["output"]["bytes"] / report["input"]["bytes"]
    figures = {"size": size, "seconds": report["seconds"], "patterns": len(check["keep_float32"])}
    board.note("piper, --float16", "checked", figures)
    board.at_most("piper, --float16: not verified", check["verdict"] != "agree", 0)


def _weighty(board: Scoreboard, folder: Path) -> None:
    stress.external(48, model := folder / "in.onnx")
    for kind in ("int8", "int4", "float16"):
        run = tools.run(_OURS, model, folder / "out.onnx", _LIMIT, ("--quantize", kind))
        board.record("external 48", _OURS, run, kind)
        peak = run.peak / MIB if run.outcome == "ok" else np.inf
        board.at_most(f"peak MiB: external 48 (3 GiB), {kind}", peak, _MOST_MIB)

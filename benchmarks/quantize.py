"""Measure the speed, size and accuracy of --quantize, beside onnxruntime's quantizers."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnxruntime.quantization import quantize_dynamic

import onnxopt
from benchmarks import tools, true_float16
from benchmarks.ratios import UNPAD, Contestant, over_the_original
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import OURS, Job
from benchmarks.turns import cpu_session
from models import feeds, texts
from models.catalogue import ALL_MODELS, SMOLLM
from onnxopt.common.units import MIB

_MOST_MIB = 300
# Its default, and the settings that its manual gives for accuracy on a CPU without VNNI.
_DYNAMIC: dict[str, dict[str, bool]] = {
    "`quantize_dynamic`": {},
    "`quantize_dynamic` per channel": {"per_channel": True, "reduce_range": True},
}
_TOKENIZERS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert_ts": "distilbert/distilbert-base-uncased",
}


def bench(board: Scoreboard) -> None:
    if board.chosen(["reranker"]):
        _cross_encoder(board)
    if board.chosen(["smollm_cached"]):
        _decoder(board)


def bench_rounding(board: Scoreboard) -> None:
    """Measure the accuracy of int8 on encoders, all of float16, and the memory on a large model."""
    for name in board.chosen(_TOKENIZERS):
        _encoder(board, name)
    for name in board.chosen(("minilm", "resnet50_dynamo", "smollm_cached")):
        _float16(board, name)
    if board.chosen(["piper"]):
        _piper(board)
    if not board.models:
        _weighty(board)
        true_float16.bench(board)


def _quantized(
    board: Scoreboard, name: str, ways: Mapping[str, tuple[str, ...]]
) -> dict[str, Path]:
    """Return the results of `--quantize FLAGS --no-verify`, and hold their memory to the target."""
    jobs = {label: Job(OURS, name, ("--quantize", *flags)) for label, flags in ways.items()}
    tools.make_all(jobs.values())
    peak = max(tools.made(job).run.peak_mib for job in jobs.values())
    kinds = " and ".join(dict.fromkeys(flags[0] for flags in ways.values()))
    board.at_most(f"Peak MiB without the check: {name} to {kinds}", peak, _MOST_MIB)
    return {label: tools.made(job).path for label, job in jobs.items()}


def _by_the_peer(name: str, folder: Path) -> dict[str, Path]:
    logging.disable(logging.WARNING)  # the peer advises at length
    paths = {tool: folder / f"{number}.onnx" for number, tool in enumerate(_DYNAMIC)}
    for tool, options in _DYNAMIC.items():
        quantize_dynamic(ALL_MODELS[name].path(), paths[tool], **options)
    return paths


def _ratios(
    name: str, paths: Mapping[str, Path], inputs: Mapping[str, feeds.Feed], rounds: int
) -> dict[str, dict[str, float]]:
    contestants = {tool: Contestant(path, must_agree=False) for tool, path in paths.items()}
    return over_the_original(ALL_MODELS[name], contestants, inputs, rounds)


def _session(path: Path) -> Any:
    return cpu_session(str(path), 1, kernels=False)


def _cross_encoder(board: Scoreboard) -> None:
    name, what = "reranker", "reranker in int8, 32 padded texts"
    ways = {OURS: (), "With `--opset 23`": ("--opset", "23"), "With `--unpad`": UNPAD}
    paths = _quantized(board, name, {label: ("int8", *flags) for label, flags in ways.items()})
    with tools.scratch() as folder:
        ratios = _ratios(name, paths | _by_the_peer(name, folder), {what: feeds.texts()}, 2)[what]
    board.note(what, "Time over the original's", ratios)
    peer = min(_DYNAMIC, key=ratios.__getitem__)
    board.headline(f"Latency over the original's: {what}", ratios[OURS], peer, ratios[peer])
    board.at_most(f"Time over the original's: {what}", ratios[OURS], 0.60)
    board.at_most("The same over the peer's", ratios[OURS] / ratios[peer], 1)


def _decoder(board: Scoreboard) -> None:
    name, peer = "smollm_cached", "onnxruntime's int4"
    ways = {
        "int4": ("int4",),
        "int4, with the table in int8": ("int4", "--keep-int8", "*embed_tokens*"),
        "int8": ("int8",),
    }
    paths = _quantized(board, name, ways) | {peer: ALL_MODELS["smollm_int4"].path()}
    every, windows = (
        {"The original": ALL_MODELS[name].path(), **paths},
        texts.windows(SMOLLM, 12, 256),
    )
    token, prompt = "A token after 128", "A prompt of 128"
    found = {"MiB": {tool: tools.contents(path)[2] / MIB for tool, path in every.items()}}
    found |= _ratios(
        name, paths, {token: feeds.SMOLLM.step(1, 128), prompt: feeds.SMOLLM.step(128)}, 3
    )
    perplexities = tools.side_by_side(
        lambda path: perplexity(_session(path), feeds.SMOLLM, windows), every.values()
    )
    found["Perplexity"] = dict(zip(every, perplexities, strict=True))
    for tool in every:
        board.note(tool, name, {column: figures.get(tool, 1) for column, figures in found.items()})
    for column, what, limit in (
        ("MiB", "MiB", 95),
        (token, "latency of a token after 128, over the original's", 0.40),
        ("Perplexity", "perplexity", found["Perplexity"][peer]),
    ):
        ours = found[column]["int4"]
        board.headline(f"{name} in int4: {what}", ours, peer, found[column][peer])
        board.at_most(f"{name} in int4: {what}", ours, limit)


def perplexity(session: Any, decoder: feeds.Decoder, windows: list[feeds.Feed]) -> float:
    losses = []
    for window in windows:
        (ids,) = window["input_ids"]
        logits = session.run(["logits"], decoder.step(len(ids)) | window)[0][0, :-1]
        logits -= logits.max(axis=1, keepdims=True)
        losses.append(np.log(np.exp(logits).sum(axis=1)) - logits[range(len(logits)), ids[1:]])
    return float(np.exp(np.mean(losses)))


def _encoder(board: Scoreboard, name: str) -> None:
    original = _session(ALL_MODELS[name].path())
    tokens = texts.tokenized(_TOKENIZERS[name], texts.sentences(48))
    feed = {port.name: tokens[port.name] for port in original.get_inputs()}
    expected = original.run(None, feed)[0]
    with tools.scratch() as folder:
        paths = _quantized(board, name, {OURS: ("int8",)}) | _by_the_peer(name, folder)
        cosines = {
            tool: cosine(expected, _session(path).run(None, feed)[0], feed["attention_mask"])
            for tool, path in paths.items()
        }
        ratios = _ratios(name, paths, {name: feed}, rounds=2)[name]
    board.note(f"{name}: cosine", "int8 on 48 sentences", cosines)
    board.note(f"{name}: time over the original's", "int8 on 48 sentences", ratios)
    loss, best = 1 - cosines[OURS], 1 - max(cosines[tool] for tool in _DYNAMIC)
    board.at_most(f"1 less the cosine: {name} in int8", loss, 0.02)
    board.at_most("The same over the peer's", loss / best, 1)


def cosine(expected: Any, actual: Any, mask: Any) -> float:
    x, y = (array[mask != 0].astype(np.float64).ravel() for array in (expected, actual))
    return float(x @ y / np.sqrt((x @ x) * (y @ y)))


def _float16(board: Scoreboard, name: str) -> None:
    entry, paths = ALL_MODELS[name], _quantized(board, name, {OURS: ("float16",)})
    feed = feeds.SMOLLM.step(1, 128) if name == "smollm_cached" else entry.feed(1)
    size = tools.contents(paths[OURS])[2] / tools.contents(entry.path())[2]
    board.at_most(f"Size over the original's: {name}, `--quantize float16`", size, 0.52)
    ratio = _ratios(name, paths, {name: feed}, rounds=7)[name][OURS]
    board.at_most(f"Time over the original's: {name}, `--quantize float16`", ratio, 1.05)


def _piper(board: Scoreboard) -> None:
    with tools.scratch() as folder:
        report = onnxopt.optimize(
            ALL_MODELS["piper"].path(), folder / "out.onnx", float16=True
        ).report
    size = report["output"]["bytes"] / report["input"]["bytes"]
    board.note("piper", "`--float16`", {"Size over the original's": size})
    board.at_most(
        "piper, `--float16`: not verified", report["verification"]["verdict"] != "agree", 0
    )


def _weighty(board: Scoreboard) -> None:
    model, kinds = tools.weighty_model(), ("int8", "int4", "float16")
    runs = tools.side_by_side(
        lambda kind: tools.run_and_discard(OURS, model, flags=("--quantize", kind)), kinds
    )
    peak = max(run.peak_mib for run in runs)
    board.at_most("Peak MiB without the check: `external 48` (3 GiB), any kind", peak, _MOST_MIB)

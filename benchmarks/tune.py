"""Measure what --tune gains on convolutional models, at the size it was given and at another."""

import filecmp
import json
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks import soundness, tools
from benchmarks.ratios import Contestant, over_the_original
from benchmarks.scoreboard import Scoreboard, on_threads
from benchmarks.tools import OURS
from models import feeds
from models.catalogue import TUNED_MODELS, Entry

_GIVEN, _OTHER = "given", "other"
_OVER_ORIGINAL, _OVER_UNTUNED = "Over the original", "Over untuned"
_ELSEWHERE = "Over untuned, at the other size"
_ROUNDS, _LIMIT = 6, 600


def bench(board: Scoreboard) -> None:
    for threads in board.threads:
        table, gains = f"`--tune` on {on_threads(threads)}", f"Saved by form, {on_threads(threads)}"
        seconds = [
            _measure(board, TUNED_MODELS[name], threads, table, gains)
            for name in board.chosen(TUNED_MODELS)
        ]
        if spreads := board.summarize(table, (_OVER_ORIGINAL, _OVER_UNTUNED, _ELSEWHERE)):
            worst = max(spreads[_OVER_UNTUNED].worst, spreads[_ELSEWHERE].worst)
            board.at_most(f"{table}, over the original", spreads[_OVER_ORIGINAL].mean, 0.82)
            board.at_most(f"{table}, over untuned", spreads[_OVER_UNTUNED].mean, 0.90)
            board.at_most(f"{table}, the worst over untuned at either size", worst, 1.03)
            board.at_most(f"{table}, the longest run in seconds", max(seconds), 120)


def _measure(board: Scoreboard, entry: Entry, threads: int, table: str, gains: str) -> float:
    """Note one model's rows, and return the seconds of the whole command."""
    given = feeds.page_of(1, 640, 640) if entry.name == "ocr_det" else entry.feed(1)
    with tools.scratch() as folder:
        untuned, tuned, feed, report = (
            folder / name for name in ("untuned.onnx", "tuned.onnx", "feed.npz", "report.json")
        )
        np.savez(feed, allow_pickle=False, **given)
        flags = ["--tune", "--threads", str(threads), "--feed", str(feed), "--json", str(report)]
        tools.measure(OURS, entry.path(), untuned)
        run = tools.measure(OURS, entry.path(), tuned, _LIMIT, flags)
        # Kokoro's waveform drifts with the rounding of onnxruntime's rewrites, so those are off.
        outputs = (soundness.outputs(entry, path, literal=True) for path in (entry.path(), tuned))
        if fault := soundness.disagreement(entry, *outputs):
            raise AssertionError(f"the tuned {entry.name} is wrong: {fault}")
        paths = {"tuned": tuned}
        if not filecmp.cmp(tuned, untuned, shallow=False):
            paths["untuned"] = untuned
        contestants = {name: Contestant(path, must_agree=False) for name, path in paths.items()}
        inputs = {_GIVEN: given, _OTHER: entry.feed(0)}
        found = over_the_original(entry, contestants, inputs, _ROUNDS, threads)
        board.note(entry.name, gains, _saved(report))
    over_untuned = {size: x["tuned"] / x.get("untuned", x["tuned"]) for size, x in found.items()}
    figures = {
        _OVER_ORIGINAL: found[_GIVEN]["tuned"],
        _OVER_UNTUNED: over_untuned[_GIVEN],
        _ELSEWHERE: over_untuned[_OTHER],
        "Seconds": run.if_ok(run.seconds),
    }
    board.note(entry.name, table, figures)
    return run.if_ok(run.seconds)


def _saved(report: Path) -> dict[str, str]:
    """Return the share of the untuned time that each form has saved in its regions."""
    tuning, shares = json.loads(report.read_text())["tuning"], Counter[str]()
    for choice in tuning["choices"]:
        shares[choice["form"]] += (choice["before"] - choice["after"]) / tuning["before"]
    return {"Forms": ", ".join(f"{form} {share:.1%}" for form, share in shares.most_common())}

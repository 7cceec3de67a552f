"""The ten models, through every tool."""

import filecmp
from collections.abc import Sequence

from benchmarks import soundness, tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.catalogue import MODELS, Entry
from onnxopt.units import MIB

_LIMIT = 300
_MOST_MIB = {"gpt2_ts": 315, "smollm_ts": 517}


def bench(board: Scoreboard, names: Sequence[str], peers: Sequence[str]) -> None:
    ours: dict[str, Run] = {}
    theirs: dict[str, dict[str, Run]] = {peer: {} for peer in peers}
    faults = 0
    for name in names:
        path = MODELS[name].path()
        ours[name], fault = _run_ours(MODELS[name])
        board.record(name, "onnxopt", ours[name], fault or f"from {tools.contents(path)[0]} nodes")
        faults += fault is not None
        for peer in peers:
            theirs[peer][name] = board.record(name, peer, tools.run_and_discard(peer, path, _LIMIT))
    board.at_most("models that fail the checker, differ, or change on a second run", faults, 0)
    board.at_most("peak MiB on any model", max(run.peak for run in ours.values()) / MIB, 300)
    for name in _MOST_MIB.keys() & ours.keys():
        board.at_most(f"MiB of {name}", ours[name].size / MIB, _MOST_MIB[name])
    if "onnxslim" in theirs:
        mine, slim = (sum(r.seconds for r in runs.values()) for runs in (ours, theirs["onnxslim"]))
        board.at_most(f"time over onnxslim's, {len(names)} models together", mine / slim, 0.2)


def _run_ours(entry: Entry) -> tuple[Run, str | None]:
    """The measured run, and what is wrong with its result."""
    with tools.scratch() as folder:
        first, second = folder / "first.onnx", folder / "second.onnx"
        run = tools.run("onnxopt", entry.path(), first, _LIMIT)
        if run.outcome != "ok":
            return run, run.outcome
        again = tools.run("onnxopt", first, second, _LIMIT)
        if again.outcome != "ok" or not filecmp.cmp(first, second, shallow=False):
            return run, "a second run changes it"
        return run, soundness.fault(entry, first, soundness.outputs(entry, entry.path()))

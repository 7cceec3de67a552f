"""The ten models, through every tool."""

import filecmp
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from statistics import geometric_mean

from benchmarks import latency, soundness, tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import Run
from models.catalogue import MODELS, Entry
from onnxopt.common.units import MIB

_LIMIT = 300
_MOST_MIB = {"gpt2_ts": 315, "smollm_ts": 517}
_TRANSFORMERS = {"minilm", "minilm_int8", "distilbert_ts", "gpt2_ts", "gpt2_dynamo", "smollm_ts"}
_OPSETS = {"piper": 21}  # onnxruntime has no RandomNormalLike beyond it; the others get 23


@dataclass
class _Judged:
    run: Run
    fault: str | None
    latency: float = inf


def bench(board: Scoreboard, names: Sequence[str], peers: Sequence[str]) -> None:
    plain: dict[str, _Judged] = {}
    raised: dict[str, _Judged] = {}
    theirs: dict[str, dict[str, Run]] = {}
    inexact = 0
    for name in names:
        entry = MODELS[name]
        print(f"{name}: {tools.contents(entry.path())[0]} nodes", flush=True)
        plain[name] = _judge(board, entry, [])
        raised[name] = _judge(board, entry, ["--opset", str(_OPSETS.get(name, 23))])
        inexact += not _is_exact(board, entry)
        theirs[name] = {
            peer: board.record(name, peer, tools.run_and_discard(peer, entry.path(), _LIMIT))
            for peer in peers
        }
    every = [*plain.values(), *raised.values()]
    faults = sum(judged.fault is not None for judged in every)
    board.at_most("results that fail the checker, differ, or change on a second run", faults, 0)
    board.at_most("results of --exact that are not bit for bit the same", inexact, 0)
    board.at_most("peak MiB on any model", max(judged.run.peak for judged in every) / MIB, 300)
    for name in sorted(_MOST_MIB.keys() & plain.keys()):
        board.at_most(f"MiB of {name}", plain[name].run.size / MIB, _MOST_MIB[name])
    for label, results in (("", plain), (", with --opset", raised)):
        slowest = max(judged.latency for judged in results.values())
        board.at_most(f"latency over the original's, worst model{label}", slowest, 1.05)
    if peers:
        _compare(board, plain, raised, theirs)


def _compare(
    board: Scoreboard,
    plain: dict[str, _Judged],
    raised: dict[str, _Judged],
    theirs: dict[str, dict[str, Run]],
) -> None:
    def shares(results: dict[str, _Judged], names: set[str]) -> list[float]:
        """Our nodes over the best peer's, wherever any peer finished."""
        done = {name: [r.nodes for r in theirs[name].values() if r.nodes] for name in names}
        return [(results[name].run.nodes or inf) / min(done[name]) for name in names if done[name]]

    if ratios := shares(plain, set(plain)):
        board.at_most("nodes over the best peer's, worst model", max(ratios), 1)
        board.at_most("nodes over the best peer's, geometric mean", geometric_mean(ratios), 0.72)
    if ratios := shares(raised, _TRANSFORMERS & plain.keys()):
        board.at_most("the same with --opset 23, transformers", geometric_mean(ratios), 0.5)
    if slim := sum(runs["onnxslim"].seconds for runs in theirs.values() if "onnxslim" in runs):
        ours = sum(judged.run.seconds for judged in plain.values())
        board.at_most(f"time over onnxslim's, {len(plain)} models together", ours / slim, 0.2)


def _judge(board: Scoreboard, entry: Entry, flags: list[str]) -> _Judged:
    with tools.scratch() as folder:
        first, second = folder / "first.onnx", folder / "second.onnx"
        run = tools.run("onnxopt", entry.path(), first, _LIMIT, flags)
        if run.outcome != "ok":
            fault: str | None = run.outcome
        elif tools.run("onnxopt", first, second, _LIMIT, flags).outcome != "ok":
            fault = "a second run fails"
        elif not filecmp.cmp(first, second, shallow=False):
            fault = "a second run changes it"
        else:
            fault = soundness.fault(entry, first, soundness.outputs(entry, entry.path()))
        judged = _Judged(run, fault, inf if fault else latency.ratio(entry, first))
    remark = fault or f"latency {judged.latency:.3f}"
    board.record(entry.name, " ".join(["onnxopt", *flags]), run, remark)
    return judged


def _is_exact(board: Scoreboard, entry: Entry) -> bool:
    with tools.scratch() as folder:
        run = tools.run("onnxopt", entry.path(), folder / "exact.onnx", _LIMIT, ["--exact"])
        same = run.outcome == "ok" and soundness.is_bit_equal(entry, folder / "exact.onnx")
    board.record(entry.name, "onnxopt --exact", run, "same bits" if same else "other bits")
    return same

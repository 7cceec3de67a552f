"""Show that every result is sound, and no slower or larger in onnxruntime than its original."""

import filecmp
import sys
from functools import partial

from benchmarks import contestants, soundness, tools
from benchmarks.latency import NO_SLOWER
from benchmarks.ratios import UNPAD, over_the_original, result_of
from benchmarks.scoreboard import Scoreboard, on_threads
from benchmarks.tools import OURS, SLIM, Job
from models import feeds
from models.catalogue import ALL_MODELS, CONTRIB_MODELS, MODELS
from onnxopt.common.units import MIB

_RAISED = "With `--opset`"
_OPSETS = {"piper": 21}  # onnxruntime has no RandomNormalLike beyond it; the others get 23
_TIED = {"gpt2_cached": feeds.GPT2, "smollm_cached": feeds.SMOLLM}
# On these workloads, what speeds up others has nothing to gain and may cost something.
_UNKIND = {
    "minilm": ("`--unpad` without padding", UNPAD, partial(feeds.texts, padded=False)),
    "reranker": ("`--unpad` without padding", UNPAD, partial(feeds.texts, padded=False)),
    "smollm_cached": ("a prompt of 256", (), partial(feeds.SMOLLM.step, 256)),
}


def bench(board: Scoreboard) -> None:
    names = board.chosen(name for name in ALL_MODELS if name not in CONTRIB_MODELS)
    jobs = {name: _jobs(board, name) for name in names}
    tools.make_all(job for own in jobs.values() for job in own.values())
    for threads in board.threads:
        _latency(board, jobs, threads)
    for name in board.chosen(_UNKIND):
        label, flags, make_feed = _UNKIND[name]
        result = {OURS: result_of(Job(OURS, name, flags))}
        found = over_the_original(ALL_MODELS[name], result, {label: make_feed()}, rounds=2)
        board.at_most(f"Time over the original's: {name}, {label}", found[label][OURS], NO_SLOWER)
    for name in board.chosen(_TIED):
        _session_memory(board, name)
    if ours := [jobs[name][who] for name in board.chosen(MODELS) for who in (OURS, _RAISED)]:
        faults = sum(tools.side_by_side(_is_unsound, ours))
        board.at_most("Results that fail the checker, differ, or change on a second run", faults, 0)
        inexact = sum(tools.side_by_side(_is_inexact, board.chosen(MODELS)))
        board.at_most("Results of `--exact` that are not the same bit for bit", inexact, 0)
        peak = max(tools.made(job).run.peak_mib for job in ours)
        board.at_most("Peak MiB without the check, `--opset` included", peak, 300)


def _jobs(board: Scoreboard, name: str) -> dict[str, Job]:
    jobs = {OURS: Job(OURS, name)}
    if name in MODELS:
        jobs[_RAISED] = Job(OURS, name, ("--opset", str(_OPSETS.get(name, 23))))
    return jobs | ({SLIM: Job(SLIM, name)} if SLIM in board.peers else {})


def _latency(board: Scoreboard, jobs: dict[str, dict[str, Job]], threads: int) -> None:
    table = f"Time over the original's, {on_threads(threads)}"
    for name, own in jobs.items():
        entry, results = ALL_MODELS[name], {label: result_of(job) for label, job in own.items()}
        found = over_the_original(entry, results, {name: entry.feed(1)}, 5, threads)
        board.note(name, table, found[name])
    spreads = board.summarize(table)
    for who, limit in ((OURS, NO_SLOWER), (_RAISED, 1.05)):
        if threads == 1 and who in spreads:
            what = f"Time over the original's{', with `--opset`' * (who != OURS)}: worst model"
            board.at_most(what, spreads[who].worst, limit)


def _session_memory(board: Scoreboard, name: str) -> None:
    feed, paths = (
        _TIED[name].step(1, 16),
        (ALL_MODELS[name].path(), tools.made(Job(OURS, name)).path),
    )
    before, after = (contestants.memory("A", path, feed) for path in paths)
    for kind, old, new in zip(("Resident", "Peak"), before, after, strict=True):
        figures = {f"{kind}, original": old / MIB, f"{kind}, result": new / MIB}
        board.note(name, "MiB of a session", figures)
    board.at_most(f"Peak memory of a session over the original's: {name}", after[1] / before[1], 1)


def _is_unsound(job: Job) -> bool:
    entry, (run, first) = MODELS[job.model], tools.made(job)
    with tools.scratch() as folder:
        if run.outcome != "ok":
            fault: str | None = run.outcome
        elif tools.run(OURS, first, second := folder / "out.onnx", flags=job.flags).outcome != "ok":
            fault = "a second run fails"
        elif not filecmp.cmp(first, second, shallow=False):
            fault = "a second run changes it"
        else:
            fault = soundness.fault(entry, first, soundness.outputs(entry, entry.path()))
    if fault:
        print(f"{' '.join([job.model, *job.flags])}: {fault}", file=sys.stderr)
    return fault is not None


def _is_inexact(name: str) -> bool:
    with tools.scratch() as folder:
        run = tools.run(OURS, MODELS[name].path(), path := folder / "out.onnx", flags=["--exact"])
        is_same = run.outcome == "ok" and soundness.is_bit_equal(MODELS[name], path)
    if not is_same:
        print(f"{name} --exact: other bits", file=sys.stderr)
    return not is_same

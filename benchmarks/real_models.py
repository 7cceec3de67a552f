"""Put the ten models through every tool, and count the nodes, the seconds and the memory."""

from functools import cache
from math import inf

from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import CHECKED, OURS, SLIM, Job, Run
from models.catalogue import MODELS
from onnxopt.common.units import MIB

TRANSFORMERS = ("minilm", "minilm_int8", "distilbert_ts", "gpt2_ts", "gpt2_dynamo", "smollm_ts")
_MOST_MIB = {"gpt2_ts": 315, "smollm_ts": 517}
_TURNS, _SHORT_SECONDS = 3, 3
_LABELS = {OURS: "`--no-verify`", CHECKED: "Checked", SLIM: SLIM}
_OVER_BEST = "Over the best peer"


def bench(board: Scoreboard) -> None:
    names = board.chosen(MODELS)
    timed = [tool for tool in _LABELS if tool != SLIM or SLIM in board.peers]
    runs = {name: _in_turns(name, timed) for name in names}
    if not runs:
        return
    _nodes(board, names)
    _seconds(board, runs)
    _memory(board, runs)
    alarms = sum(x[CHECKED].outcome != "ok" or x[CHECKED].warns for x in runs.values())
    board.at_most("Models that end in a false alarm, or unchecked", alarms, 0)


def _in_turns(name: str, timed: list[str]) -> dict[str, Run]:
    """Return each tool's run of median time. A short run is repeated, since it is the noisiest."""
    path = MODELS[name].path()
    runs = {
        tool: [
            tools.run_and_discard(tool, path)
            if tool == CHECKED
            else tools.made(Job(tool, name)).run
        ]
        for tool in timed
    }
    for tool in timed * (_TURNS - 1):
        if runs[tool][0].seconds < _SHORT_SECONDS:
            runs[tool].append(tools.run_and_discard(tool, path))
    return {
        tool: sorted(found, key=lambda run: run.seconds)[len(found) // 2]
        for tool, found in runs.items()
    }


@cache
def _count(job: Job) -> float:
    """Return the nodes of a result. Only the files that other sections run are kept."""
    if job.tool in (OURS, SLIM):
        run = tools.made(job).run
    else:
        run = tools.run_and_discard(job.tool, MODELS[job.model].path(), flags=job.flags)
    return run.if_ok(run.nodes)


def _count_all(jobs: list[Job]) -> None:
    largest_first = sorted(jobs, key=lambda job: -MODELS[job.model].path().stat().st_size)
    tools.side_by_side(_count, largest_first)


def _nodes(board: Scoreboard, names: list[str]) -> None:
    _count_all([Job(peer, name) for name in names for peer in board.peers])
    for name in names:
        counts = {tool: _count(Job(tool, name)) for tool in (*board.peers, OURS)}
        board.note(name, "Nodes", {"Original": tools.contents(MODELS[name].path())[0], **counts})
        if (best := min((counts[peer] for peer in board.peers), default=inf)) < inf:
            board.note(name, "Nodes", {_OVER_BEST: counts[OURS] / best})
        if name in _MOST_MIB:
            run = tools.made(Job(OURS, name)).run
            board.at_most(f"MiB of {name}", run.if_ok(run.size / MIB), _MOST_MIB[name])
    for spread in board.summarize("Nodes", [_OVER_BEST]).values():
        board.headline(f"Nodes, {len(names)} models", spread, "The best on each model", 1)
        board.at_most("Nodes over the best peer's: geometric mean", spread.mean, 0.72)
        board.at_most("Nodes over the best peer's: worst model", spread.worst, 1)


def _seconds(board: Scoreboard, runs: dict[str, dict[str, Run]]) -> None:
    ratios = {tool: f"{_LABELS[tool]} over {SLIM}" for tool in (OURS, CHECKED)}
    for name, own in runs.items():
        seconds = {tool: run.if_ok(run.seconds) for tool, run in own.items()}
        board.note(name, "Seconds", {_LABELS[tool]: x for tool, x in seconds.items()})
        if seconds.get(SLIM, inf) < inf:
            board.note(name, "Seconds", {x: seconds[t] / seconds[SLIM] for t, x in ratios.items()})
    spreads = board.summarize("Seconds", ratios.values())
    for tool, limit in ((OURS, 0.10), (CHECKED, 0.60)) if spreads else ():
        spread, how = spreads[ratios[tool]], "with" if tool == CHECKED else "without"
        board.headline(f"Time to optimize, {how} the check", spread, f"{SLIM}, unchecked", 1)
        board.at_most(f"Time {how} the check over {SLIM}'s: geometric mean", spread.mean, limit)


def _memory(board: Scoreboard, runs: dict[str, dict[str, Run]]) -> None:
    for name, own in runs.items():
        board.note(name, "Peak MiB", {_LABELS[tool]: run.peak_mib for tool, run in own.items()})
    spreads = board.summarize("Peak MiB")
    for tool in (OURS, CHECKED) if SLIM in spreads else ():
        what = f"Peak MiB to optimize, {'with' if tool == CHECKED else 'without'} the check"
        board.headline(what, spreads[_LABELS[tool]], SLIM, spreads[SLIM])
    board.at_most("Peak MiB without the check: worst model", spreads[_LABELS[OURS]].worst, 300)


def bench_opset(board: Scoreboard) -> None:
    """Set --opset 23 beside the peers, which count at that opset or the model's, whichever wins."""
    table, names = "Nodes at opset 23", board.chosen(TRANSFORMERS)
    able = [tool for tool in (*board.peers, OURS) if tool in tools.OPSET_FLAGS]
    raised = {n: [Job(tool, n, (tools.OPSET_FLAGS[tool], "23")) for tool in able] for n in names}
    plain = {name: [Job(peer, name) for peer in board.peers] for name in names}
    _count_all([job for name in names for job in (*raised[name], *plain[name])])
    for name in names:
        counts = {job.tool: _count(job) for job in raised[name]}
        before = min(map(_count, plain[name]), default=inf)
        board.note(name, table, {"Best peer at the model's opset": before, **counts})
        if (best := min([before, *(counts[tool] for tool in able if tool != OURS)])) < inf:
            board.note(name, table, {_OVER_BEST: counts[OURS] / best})
    for spread in board.summarize(table, [_OVER_BEST]).values():
        board.at_most("Nodes over the best peer's: geometric mean", spread.mean, 0.5)

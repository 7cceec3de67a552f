"""Time the workloads that onnxopt claims to speed up, beside the results of its peers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from benchmarks import tools
from benchmarks.ratios import LAST_POSITION, UNPAD, over_the_original, result_of
from benchmarks.scoreboard import Scoreboard, on_threads
from benchmarks.tools import OURS, SLIM, TRANSFORMERS, Job
from models import feeds
from models.catalogue import ALL_MODELS

NO_SLOWER = 1.03
_FLAGGED = "With the flag"


@dataclass(frozen=True)
class _Case:
    """A case is a model with its workloads, and the most that each may take on one thread."""

    feeds: Mapping[str, Callable[[], feeds.Feed]]
    rounds: int
    flags: tuple[str, ...] = ()
    at_most: Mapping[tuple[str, str], float] = field(default_factory=dict)
    kind: str | None = None  # as onnxruntime's transformer optimizer names it, if it takes it


_PADDED, _PROMPT = "32 padded texts", "a prompt of 256"
_SHORT, _LONG = "a token after 1,024", "a token after 4,096"
_CASES = {
    "smollm_cached": _Case(
        {
            _SHORT: partial(feeds.SMOLLM.step, 1, 1024),
            _LONG: partial(feeds.SMOLLM.step, 1, 4096),
        },
        rounds=7,
        at_most={(_SHORT, OURS): 0.80, (_LONG, OURS): 0.50},
    ),
    "gpt2_cached": _Case(
        {_PROMPT: partial(feeds.GPT2.step, 256)},
        rounds=3,
        flags=LAST_POSITION,
        at_most={(_PROMPT, _FLAGGED): 0.52},
        kind="gpt2",
    ),
    "minilm": _Case({_PADDED: feeds.texts}, 2, UNPAD, {(_PADDED, _FLAGGED): 0.55}, "bert"),
    "reranker": _Case(
        {_PADDED: feeds.texts}, 2, UNPAD, {(_PADDED, OURS): 0.90, (_PADDED, _FLAGGED): 0.52}, "bert"
    ),
}


def bench(board: Scoreboard) -> None:
    jobs = {name: _jobs(board, name) for name in board.chosen(_CASES)}
    tools.make_all(job for own in jobs.values() for job in own.values())
    for name, own in jobs.items():
        case, contestants = _CASES[name], {label: result_of(job) for label, job in own.items()}
        inputs = {label: make() for label, make in case.feeds.items()}
        for threads in board.threads:
            found = over_the_original(ALL_MODELS[name], contestants, inputs, case.rounds, threads)
            for label, ratios in found.items():
                _report(board, name, label, threads, ratios)


def _jobs(board: Scoreboard, name: str) -> dict[str, Job]:
    case, jobs = _CASES[name], {OURS: Job(OURS, name)}
    if case.flags:
        jobs[_FLAGGED] = Job(OURS, name, case.flags)
    if SLIM in board.peers:
        jobs[SLIM] = Job(SLIM, name)
    if case.kind:
        jobs[TRANSFORMERS] = Job(TRANSFORMERS, name, (case.kind,))
    return jobs


def _report(
    board: Scoreboard, name: str, label: str, threads: int, ratios: dict[str, float]
) -> None:
    case, row = _CASES[name], f"{name}, {label}"
    flag = f"`{case.flags[0]}`" if case.flags else ""
    cells: dict[str, float | str] = {OURS: ratios[OURS], "Flag": flag, _FLAGGED: ""}
    board.note(row, f"Time over the original's, {on_threads(threads)}", {**cells, **ratios})
    if threads > 1:
        return
    peer = min(ratios.keys() & {SLIM, TRANSFORMERS}, key=ratios.__getitem__, default=None)
    for who in (who for feed, who in case.at_most if feed == label):
        what = f"{row}, {flag}" if who == _FLAGGED else row
        board.at_most(what, ratios[who], case.at_most[label, who])
        if peer:
            board.headline(f"Latency over the original's: {what}", ratios[who], peer, ratios[peer])

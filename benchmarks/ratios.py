"""Time results in plain onnxruntime, over the time of their original."""

import sys
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any, NamedTuple

from benchmarks import soundness, tools, turns
from benchmarks.tools import Job
from models.catalogue import Entry
from models.feeds import Feed

UNPAD, LAST_POSITION = ("--unpad", "attention_mask"), ("--slice-output", "logits[:, -1:]")
_ORIGINAL = "the original"
# Where a session's weights happen to lie in memory is worth a few percent, so several are tried.
_SESSIONS = 2


class Contestant(NamedTuple):
    path: Path
    flags: tuple[str, ...] = ()  # that it was made with
    must_agree: bool = True  # or else its accuracy is measured elsewhere


def result_of(job: Job) -> Contestant:
    return Contestant(tools.made(job).path, job.flags)


def over_the_original(
    entry: Entry,
    contestants: Mapping[str, Contestant],
    feeds: Mapping[str, Feed],
    rounds: int,
    threads: int = 1,
) -> dict[str, dict[str, float]]:
    """Return the ratios by feed and by contestant. A result that is missing or wrong has inf."""
    found = {label: defaultdict[str, list[float]](list) for label in feeds}
    for _ in range(_SESSIONS):
        original = turns.cpu_session(str(entry.path()), threads, kernels=False)
        sessions = {name: _loaded(name, x.path, threads) for name, x in contestants.items()}
        for label, feed in feeds.items():
            calls, expected = (
                {_ORIGINAL: partial(original.run, None, feed)},
                original.run(None, feed),
            )
            for name in filter(sessions.get, sessions):
                if fault := _fault(entry, contestants[name], sessions[name], feed, expected):
                    print(f"{entry.name}, {label}: {name} is wrong: {fault}", file=sys.stderr)
                else:
                    calls[name] = partial(sessions[name].run, None, feed)
            times = turns.milliseconds(calls, rounds, settles=threads > 1)
            for name in contestants:
                found[label][name].append(times.get(name, inf) / times[_ORIGINAL])
            calls.clear()
        del original, sessions  # before the next set is loaded
    return {
        label: {name: geometric_mean(ratios) for name, ratios in by_name.items()}
        for label, by_name in found.items()
    }


def _loaded(name: str, path: Path, threads: int) -> Any:
    try:
        return turns.cpu_session(str(path), threads, kernels=False)
    except Exception as error:  # onnxruntime's errors share no narrower base
        print(f"the result of {name} does not load: {str(error)[:200]}", file=sys.stderr)
        return None


def _fault(
    entry: Entry, contestant: Contestant, session: Any, feed: Feed, expected: list[Any]
) -> str | None:
    try:
        pair = comparable(expected, session.run(None, feed), feed, contestant.flags)
        return soundness.disagreement(entry, *pair) if contestant.must_agree else None
    except Exception as error:  # as above
        return str(error)[:200]


def comparable(
    expected: list[Any], found: list[Any], feed: Feed, flags: tuple[str, ...]
) -> tuple[list[Any], list[Any]]:
    """Return what of the outputs must agree under these flags."""
    if flags == LAST_POSITION:
        return [expected[0][:, -1:], *expected[1:]], found
    if flags != UNPAD:
        return expected, found
    is_real = feed["attention_mask"] != 0

    def real(arrays: list[Any]) -> list[Any]:
        return [x[is_real] if x.shape[:2] == is_real.shape else x for x in arrays]

    return real(expected), real(found)

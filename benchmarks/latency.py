"""How long onnxruntime takes to run a result, over how long it takes to run the original."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from math import inf
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from benchmarks import contestants, soundness, tools, turns
from benchmarks.scoreboard import Scoreboard
from models import feeds
from models.catalogue import ALL_MODELS, CONTRIB_MODELS, Entry
from onnxopt.common.units import MIB

_LIMIT, _NO_SLOWER = 300, 1.03
# Where a session's weights happen to lie in memory is worth a few percent, so several are tried.
_SESSIONS = 2
_Call = Callable[[], Any]
_Key = tuple[str, tuple[str, ...]]  # a tool with its flags
_ORIGINAL, _OURS = ("original", ()), "onnxopt"
_UNPAD, _LAST_POSITION = ("--unpad", "attention_mask"), ("--slice-output", "logits[:, -1:]")
# The models that also go through onnxruntime's transformer optimizer, with their types.
_TRANSFORMER_TYPES = {
    **dict.fromkeys(("minilm", "reranker", "distilbert_ts"), "bert"),
    "gpt2_cached": "gpt2",
}
_TIED = {"gpt2_cached": feeds.GPT2, "smollm_cached": feeds.SMOLLM}


@dataclass(frozen=True)
class _Workload:
    label: str
    feed: Callable[[], feeds.Feed]
    at_most: float = _NO_SLOWER  # on one thread
    flags: tuple[str, ...] = ()
    rounds: int = 3  # with each set of sessions


_FULL_BATCH = _Workload("--unpad, no padding", partial(feeds.texts, padded=False), flags=_UNPAD)
_WORKLOADS = {
    "minilm": [_Workload("--unpad, padded", feeds.texts, 0.55, _UNPAD), _FULL_BATCH],
    "reranker": [
        _Workload("--unpad, padded", feeds.texts, 0.52, _UNPAD),
        _FULL_BATCH,
        _Workload("no flag, padded", feeds.texts, 0.90),
    ],
    "gpt2_cached": [
        _Workload("last position of 256", partial(feeds.GPT2.step, 256), 0.52, _LAST_POSITION)
    ],
    "smollm_cached": [
        _Workload("no flag, cache of 1,024", partial(feeds.SMOLLM.step, 1, 1024), 0.80, rounds=7),
        _Workload("no flag, cache of 4,096", partial(feeds.SMOLLM.step, 1, 4096), 0.50, rounds=7),
        _Workload("no flag, prompt of 256", partial(feeds.SMOLLM.step, 256)),
    ],
}


def bench(board: Scoreboard, names: Collection[str] = ALL_MODELS) -> None:
    for entry in (ALL_MODELS[name] for name in names if name not in CONTRIB_MODELS):
        usual = _Workload("no flag", partial(entry.feed, 1), rounds=5)
        workloads = [usual, *_WORKLOADS.get(entry.name, ())]
        tried = [(_OURS, workload.flags) for workload in workloads] + [("onnxslim", ())]
        if entry.name in _TRANSFORMER_TYPES:
            tried.append((tools.TRANSFORMERS, (_TRANSFORMER_TYPES[entry.name],)))
        with tools.scratch() as folder:
            paths = {key: folder / f"{n}.onnx" for n, key in enumerate(dict.fromkeys(tried))}
            for (tool, flags), path in paths.items():
                tools.run(tool, entry.path(), path, _LIMIT, flags)
            _measure(board, entry, workloads, {_ORIGINAL: entry.path(), **paths})
            if entry.name in _TIED and paths[_OURS, ()].exists():
                _measure_memory(board, entry, paths[_OURS, ()], folder)


def _measure(
    board: Scoreboard, entry: Entry, workloads: list[_Workload], paths: dict[_Key, Path]
) -> None:
    found = defaultdict[tuple[_Workload, int], list[dict[str, float]]](list)
    with_targets = {key: path for key, path in paths.items() if key == _ORIGINAL or key[0] == _OURS}
    for threads, files in ((1, paths), *[(1, with_targets)] * (_SESSIONS - 1), (2, paths)):
        sessions = {key: _loaded(path, threads) for key, path in files.items()}
        for workload in workloads:
            found[workload, threads].append(_time(entry, workload, sessions))
        del sessions  # before the next set is loaded
    for (workload, threads), sets in found.items():
        what = f"{entry.name}, {workload.label}"
        figures = {tool: geometric_mean(s[tool] for s in sets if tool in s) for tool in sets[0]}
        board.note(f"{what}, {threads} thread{'s' * (threads > 1)}", "over the original", figures)
        if threads == 1:
            board.at_most(f"latency: {what}", figures[_OURS], workload.at_most)


def _loaded(path: Path, threads: int) -> Any:
    try:
        return turns.cpu_session(str(path), threads, kernels=False)
    except Exception as error:  # onnxruntime's errors share no narrower base
        print(f"a result does not load: {str(error)[:200]}")
        return None


def _time(entry: Entry, workload: _Workload, sessions: dict[_Key, Any]) -> dict[str, float]:
    """Return each tool's time over the original's, or inf if its result is missing or wrong."""
    feed, calls = workload.feed(), {}
    rivals = [key for key in sessions if key[0] != _OURS or key[1] == workload.flags]
    expected = sessions[_ORIGINAL].run(None, feed)
    for tool, flags in (key for key in rivals[1:] if sessions[key] is not None):
        call = partial(sessions[tool, flags].run, None, feed)
        try:
            fault = soundness.disagreement(entry, *comparable(expected, call(), feed, flags))
        except Exception as error:  # as above
            fault = str(error)[:200]
        if fault is None:
            calls[tool] = call
        else:
            print(f"{entry.name}, {workload.label}: the result of {tool} is wrong: {fault}")
    ratios = ratios_of(partial(sessions[_ORIGINAL].run, None, feed), calls, workload.rounds)
    return {tool: ratios.get(tool, inf) for tool, _ in rivals[1:]}


def ratios_of(original: _Call, others: Mapping[str, _Call], rounds: int) -> dict[str, float]:
    times = turns.milliseconds({"original": original, **others}, rounds)
    return {name: times[name] / times["original"] for name in others}


def ratio(entry: Entry, result: Path) -> float:
    """Return the result's time over the original's, at the larger input size, on one thread."""
    feed, found = entry.feed(1), []
    for _ in range(_SESSIONS):
        before, after = (partial(_loaded(p, 1).run, None, feed) for p in (entry.path(), result))
        found.append(ratios_of(before, {_OURS: after}, rounds=15)[_OURS])
    return geometric_mean(found)


def comparable(
    expected: list[Any], found: list[Any], feed: feeds.Feed, flags: tuple[str, ...]
) -> tuple[list[Any], list[Any]]:
    """Return what of the outputs must agree under these flags."""
    if flags == _LAST_POSITION:
        return [expected[0][:, -1:], *expected[1:]], found
    if flags != _UNPAD:
        return expected, found
    is_real = feed["attention_mask"] != 0

    def real(arrays: list[Any]) -> list[Any]:
        return [x[is_real] if x.shape[:2] == is_real.shape else x for x in arrays]

    return real(expected), real(found)


def _measure_memory(board: Scoreboard, entry: Entry, result: Path, folder: Path) -> None:
    feed = _TIED[entry.name].step(1, 16)
    before, after = (contestants.memory("A", path, feed, folder) for path in (entry.path(), result))
    for kind, old, new in zip(("resident", "peak"), before, after, strict=True):
        figures = {"original": old / MIB, _OURS: new / MIB}
        board.note(f"{entry.name}, {kind} memory of a session", "MiB", figures)
    board.at_most(f"peak memory over the original's: {entry.name}", after[1] / before[1], 1)

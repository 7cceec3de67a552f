"""Parse the options of --tune."""

import math
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from onnxopt.common.errors import InputError
from onnxopt.rewrite.rules import Rule, Stage

_SECONDS = 100
_MOST_THREADS = 1024


class Request(NamedTuple):
    seconds: float
    threads: int  # or 0, for as many as the runtime takes by default


def tuning_request(given: Mapping[str, Any], chosen: Iterable[Rule]) -> Request | None:
    """Return what the keywords of `optimize` ask of --tune, if anything. Raises InputError."""
    if not given.get("tune"):
        for name in given.keys() & {"tune_seconds", "threads", "save_decisions"}:
            raise InputError(f"--{name.replace('_', '-')} needs --tune")
        return None
    if "decisions" in given:
        raise InputError("--decisions applies earlier choices, so it leaves --tune nothing to do")
    if not any(rule.stage is Stage.TUNE for rule in chosen):
        cause = (
            "--exact rules them all out" if given.get("exact") else "--skip or --only leaves none"
        )
        raise InputError(f"--tune needs alternatives to choose from, and {cause}")
    seconds, threads = given.get("tune_seconds", _SECONDS), given.get("threads")
    if not (isinstance(seconds, int | float) and 0 < seconds < math.inf):
        raise InputError(f"--tune-seconds must be a number above 0, not {seconds!r}")
    if threads is not None and not (isinstance(threads, int) and 0 < threads <= _MOST_THREADS):
        raise InputError(f"--threads must be from 1 to {_MOST_THREADS}, not {threads!r}")
    return Request(seconds, threads or 0)

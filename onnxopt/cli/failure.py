"""Describe a failure for `--json`, and find that flag in a command line that cannot be parsed."""

import json
import os
from collections.abc import Sequence
from itertools import pairwise, takewhile
from pathlib import Path

from onnxopt.common import errors
from onnxopt.report import Data

_KINDS = (  # a class stands before its base
    (errors.BudgetError, "budget"),
    (errors.RuleError, "rule"),
    (errors.InputError, "input"),
    (errors.TargetError, "target"),
    (errors.VerificationError, "verification"),
    (errors.RunError, "run"),
    (errors.OutputError, "output"),
)
# Some errors have these attributes, with which a script can try again.
_DETAILS = {
    "model": "model",
    "least": "least_budget",
    "lowest": "lowest_opset",
    "highest": "highest_opset",
}


def describe_error(error: BaseException) -> Data:
    """Return the `error` of a report."""
    kind = next((kind for base, kind in _KINDS if isinstance(error, base)), None)
    if kind is not None:
        offenders = getattr(error, "offenders", None) or getattr(error, "rules", [])
        details = {key: x for name, key in _DETAILS.items() if (x := getattr(error, name, None))}
        return {"kind": kind, "message": str(error), "offenders": offenders, **details}
    if hasattr(error, "format_message"):  # typer keeps the class of its usage errors private
        kind, message = "usage", error.format_message()
    elif isinstance(error, KeyboardInterrupt | SystemExit):
        kind, message = "interrupted", "the command was stopped before it had finished"
    else:
        kind, message = "internal", f"{type(error).__name__}: {error}"
    return {"kind": kind, "message": message, "offenders": []}


def unchecked_json_path(words: Sequence[str]) -> str | None:
    """Return what follows `--json`, if a report may go there whatever the other words mean.

    In `onnxopt inspect --json model.onnx`, it may not.
    """
    parts = [
        part
        for word in takewhile(lambda word: word != "--", words)
        for part in (word.split("=", 1) if word.startswith("--") else [word])
    ]
    name = next((b for a, b in reversed([*pairwise(parts)]) if a == "--json"), None)
    if name is None or name in ("-", "/dev/stdout"):
        return name
    if name.startswith("-") or parts.count(name) > 1:
        return None
    is_free = _is_report(Path(name)) if os.path.lexists(name) else name.endswith(".json")
    return name if is_free else None


def _is_report(path: Path) -> bool:
    """Return whether a file holds an earlier report, or is empty as `mktemp` leaves it."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            start = file.read(1)
            return not start or (start == b"{" and "versions" in json.loads(start + file.read()))
    except (OSError, ValueError):
        return False

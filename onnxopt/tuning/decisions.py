"""Hold what tuning has chosen as plain data, and read and write its file."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxopt.common.errors import InputError
from onnxopt.common.text import suggestion
from onnxopt.rewrite.rules import RuleSet, Stage

FORMAT = 1
WITHOUT = "no_"  # in front of a recomposition's name, this is the form that leaves it out
DecisionSource = str | os.PathLike[str] | Mapping[str, Any]


@dataclass(frozen=True)
class Choice:
    """A choice says that an alternative is to replace the node that makes a tensor."""

    form: str
    tensor: str | None = None  # without one, it applies wherever the alternative matches
    model: str | None = None  # of a folder; without one, it applies to all


def as_choices(entries: Iterable[Mapping[str, Any]]) -> tuple[Choice, ...]:
    return tuple(Choice(x["form"], x.get("tensor"), x.get("model")) for x in entries)


def read_decisions(source: DecisionSource, rules: RuleSet) -> tuple[Choice, ...]:
    """Return the choices of a file, or of its parsed content. Raises InputError."""
    origin, data = "decisions", source
    if isinstance(source, str | os.PathLike):
        origin = os.fspath(source)
        try:
            data = json.loads(Path(source).read_bytes())
        except OSError as error:
            raise InputError(f"cannot read {origin}: {error.strerror}") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{origin} is not the JSON of --save-decisions: {error}") from None
    if not isinstance(data, Mapping) or not isinstance(entries := data.get("choices"), list):
        raise InputError(f'{origin} has no list of "choices", as --save-decisions writes it')
    if data.get("format", FORMAT) != FORMAT:
        raise InputError(f"{origin} has format {data['format']!r}, which needs a newer onnxopt")
    forms = [rule.name for rule in rules if rule.stage is Stage.TUNE]
    forms += [WITHOUT + rule.name for rule in rules if rule.stage is Stage.RECOMPOSE]
    for number, entry in enumerate(entries, 1):
        _check_choice(entry, f"{origin}, choice {number}", forms)
    return as_choices(entries)


def _check_choice(entry: object, place: str, forms: list[str]) -> None:
    if not isinstance(entry, Mapping) or not isinstance(form := entry.get("form"), str):
        raise InputError(f'{place} needs a "form", which is the name of an alternative')
    if form not in forms:
        hint = suggestion(form, forms) or "; give --rules if it is one of your own"
        raise InputError(f"{place}: there is no alternative named {form!r}{hint}")
    # A misspelt key would make the choice apply everywhere.
    if unknown := entry.keys() - {"form", "tensor", "model", "node", "before", "after"}:
        raise InputError(f"{place} has an unknown key, {min(map(repr, unknown))}")
    if not all(isinstance(entry.get(key), str | None) for key in ("tensor", "model")):
        raise InputError(f'{place} must have names as its "tensor" and "model"')
    if form.startswith(WITHOUT) and entry.get("tensor") is not None:
        raise InputError(f'{place}: {form} is for the whole model, so it takes no "tensor"')


def decisions_text(report: Mapping[str, Any]) -> str:
    """Return the file for the report of a tuned model or folder, with one line for each choice."""
    head: dict[str, Any] = {"format": FORMAT}
    choices = []
    for each in report.get("models", [report]):
        model, tuning = each.get("name"), each["tuning"]
        head |= {key: tuning[key] for key in ("cpu", "runtime", "threads") if tuning[key]}
        choices += [({"model": model} if model else {}) | choice for choice in tuning["choices"]]
    lines = [f"  {json.dumps(key)}: {json.dumps(value)},\n" for key, value in head.items()]
    rows = ",\n".join(f"    {json.dumps(choice)}" for choice in choices)
    return f'{{\n{"".join(lines)}  "choices": [\n{rows}\n  ]\n}}\n'

"""Spare a command line the import of pydantic, if it has only names and switches.

From 0.29 on, typer converts every value with pydantic, also those that were not given. That import
is a fifth of an unchecked run on a small model. Numbers and lists still go through typer.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any


def taking_plain_values(parameter: Any) -> Any:
    """Let one of typer's parameters pass a missing value, a string or a path on by itself."""
    if hasattr(parameter, "type_descriptor") and "process_value" not in vars(parameter):
        parameter.process_value = partial(_processed, parameter, parameter.process_value)
    return parameter


def _processed(parameter: Any, process: Callable[[Any, Any], Any], ctx: Any, value: Any) -> Any:
    kind, info = parameter.type_descriptor.annotation, parameter.type_descriptor.parameter_info
    is_text = kind is str or (kind is Path and not (info.readable or info.exists))
    if value is None and not parameter.required:
        value = () if parameter.multiple else None
    elif isinstance(value, str) and is_text and info.parser is None:
        value = kind(value)
    else:
        return process(ctx, value)
    return parameter.callback(ctx, parameter, value) if parameter.callback else value

"""Describe what a command has found: as plain data, in words, and as an HTML page."""

from typing import Any

Data = dict[str, Any]  # a report or a part of one, as `--json` writes it

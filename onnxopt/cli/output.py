"""Where a command's results and progress go."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxopt.cli.console import is_terminal, write
from onnxopt.common.errors import InputError

Data = dict[str, Any]
Page = tuple[Path, Callable[[Data], str]]  # where it goes, and what renders it

_STDOUT = Path("-")


def check_json_path(path: Path | None, *kept: Path) -> None:
    if path != _STDOUT:
        check_side_file(path, "the JSON report", *kept)


def check_report_paths(json_path: Path | None, page_path: Path | None, *kept: Path) -> None:
    check_json_path(json_path, *kept)
    if page_path == _STDOUT == json_path:
        raise InputError("--json and --report cannot both go to stdout; give one a file name")
    if page_path != _STDOUT:
        others = [] if json_path is None or json_path == _STDOUT else [json_path]
        check_side_file(page_path, "the HTML report", *kept, *others)


def check_side_file(path: Path | None, what: str, *kept: Path) -> None:
    """Before any work is done. `kept` are the files that the command reads or also writes."""
    from onnxopt.storage.staging import check_destination, data_files, is_data_of

    if path is None:
        return
    target = Path(os.path.realpath(check_destination(path)))
    for other in kept:
        if target == Path(os.path.realpath(other)):
            raise InputError(f"{path}: {what} would overwrite {other}")
        weights = map(os.path.realpath, data_files(other).values() if path.exists() else ())
        if str(target) in weights or any(is_data_of(other, p.name) for p in (path, target)):
            raise InputError(f"{path}: {what} would overwrite the weights of {other}")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot write in the folder {target.parent}")


def deliver(
    data: Data, json_path: Path | None, show: Callable[[Data], None], page: Page | None = None
) -> None:
    """Shows the tables, unless a report takes their place on stdout."""
    reports = [] if json_path is None else [(json_path, json.dumps(data, indent=2) + "\n")]
    if page is not None:
        reports.append((page[0], page[1](data)))
    piped = [text for path, text in reports if path == _STDOUT]
    try:  # files first, since a pager may hold up stdout for as long as it likes
        for path, text in reports:
            if path != _STDOUT:
                _write_whole(path, text)
    finally:  # the work is done, so it is told even if a report could not be stored
        if piped:
            write(piped[0], sys.stdout)
        else:
            show(data)


def _write_whole(path: Path, text: str) -> None:
    from onnxopt.storage.workspace import replacing

    with replacing(path) as staged:
        staged.write_text(text, encoding="utf-8")


@contextmanager
def progress() -> Iterator[Callable[[str], None] | None]:
    """A spinner with the current step. It would draw over a pager, so stdout counts too."""
    if not (is_terminal(sys.stderr) and is_terminal(sys.stdout)):
        yield None
        return
    from rich.console import Console

    with Console(stderr=True).status("starting") as status:
        yield status.update

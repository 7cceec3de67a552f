"""Send a command's results to the terminal and to report files, without overwriting its inputs."""

import json
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from onnxopt.cli.console import write
from onnxopt.common.errors import InputError

Data = dict[str, Any]
Page = tuple[Path, Callable[[Data], str]]  # where it goes, and what renders it

_STDOUT = Path("-")


def check_report_paths(
    protected: Sequence[Path], json_path: Path | None, page_path: Path | None = None
) -> None:
    """Raise unless both reports can be written, beside each other and the protected files."""
    if page_path == _STDOUT == json_path:
        raise InputError("--json and --report cannot both go to stdout; give one a file name")
    for path, what in ((json_path, "the JSON report"), (page_path, "the HTML report")):
        if path and path != _STDOUT:
            check_writable(path, what, protected)
            protected = [*protected, path]


def check_writable(path: Path, what: str, protected: Sequence[Path]) -> None:
    """Raise if `path` cannot be written, or is a protected file or holds the weights of one."""
    from onnxopt.storage.staging import check_destination, data_files, is_data_of

    target = Path(os.path.realpath(check_destination(path)))
    for other in protected:
        if target == Path(os.path.realpath(other)):
            raise InputError(f"{path}: {what} would overwrite {other}")
        weights = map(os.path.realpath, data_files(other).values() if path.exists() else ())
        if str(target) in weights or any(is_data_of(other, p.name) for p in (path, target)):
            raise InputError(f"{path}: {what} would overwrite the weights of {other}")
    if not os.access(target.parent, os.W_OK | os.X_OK):
        raise InputError(f"{path}: cannot write in the folder {target.parent}")


def publish(
    data: Data, json_path: Path | None, show: Callable[[Data], None], page: Page | None = None
) -> None:
    """Write the reports, and `show` the data unless a report takes its place on stdout."""
    from onnxopt.storage.workspace import replacing

    reports = [] if json_path is None else [(json_path, json.dumps(data, indent=2) + "\n")]
    if page is not None:
        reports.append((page[0], page[1](data)))
    piped = [text for path, text in reports if path == _STDOUT]
    try:  # files first, since a pager may hold up stdout for as long as it likes
        for path, text in reports:
            if path != _STDOUT:
                with replacing(path) as staged:
                    staged.write_text(text, encoding="utf-8")
    finally:  # the work is done, so it is told even if a report could not be stored
        if piped:
            write(piped[0], sys.stdout)
        else:
            show(data)

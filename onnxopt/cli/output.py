"""Where a command's results and progress go."""

import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from onnxopt.errors import InputError, OutputError

# The commands check their files themselves, so that the errors are those of the Python API.
FILE = click.Path(path_type=Path, readable=False)

json_option = click.option(
    "--json", "json_path", type=FILE, metavar="FILE", help="Write the report as JSON; - is stdout."
)


op_library_option = click.option(
    "--op-library", multiple=True, metavar="FILE", help="A library of custom ops for onnxruntime."
)


def check_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that `optimize` and `verify` have in common."""
    option = click.option
    for add in (
        option("--timeout", type=float, metavar="SECONDS", help="For each load or run of a check."),
        op_library_option,
        option("--atol", type=float, metavar="X", help="The check's absolute tolerance."),
        option("--rtol", type=float, metavar="X", help="The check's relative tolerance."),
        option(
            "--feed",
            multiple=True,
            metavar="FILE",
            help="Check on these inputs: in.npz, NAME=file.npy or a test_data_set folder.",
        ),
    ):
        command = add(command)
    return command


def feed_files(sources: tuple[str, ...]) -> list[Path]:
    if not sources:
        return []
    from onnxopt.storage.arrays import split_source

    return [split_source(source)[1] for source in sources]


def check_json_path(path: Path | None, *models: Path) -> None:
    if str(path) != "-":
        check_side_file(path, "the JSON report", *models)


def check_side_file(path: Path | None, what: str, *models: Path) -> None:
    """Before any work is done."""
    from onnxopt.storage.staging import check_destination, data_files, is_data_of

    if path is None:
        return
    target = os.path.realpath(check_destination(path))
    for model in models:
        files = [model, *(data_files(model).values() if path.exists() else ())]
        if target in map(os.path.realpath, files) or is_data_of(model, path.name):
            raise InputError(f"{path}: {what} would overwrite {model} or its weights")


def deliver(
    data: dict[str, Any], json_path: Path | None, show: Callable[[dict[str, Any]], None]
) -> None:
    text = json.dumps(data, indent=2) + "\n"
    if str(json_path) == "-":
        sys.stdout.write(text)
        return
    show(data)
    if json_path is not None:
        try:
            json_path.write_text(text)
        except OSError as error:
            raise OutputError(f"cannot write {json_path}: {error.strerror}") from None


@contextmanager
def progress() -> Iterator[Callable[[str], None] | None]:
    """A spinner with the current step, on a terminal only."""
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console

    with Console(stderr=True).status("starting") as status:
        yield status.update

"""The options that several commands take."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from onnxopt.cli.helptext import Decorator, under
from onnxopt.common.errors import InputError

# The commands check their files themselves, so that the errors are those of the Python API.
FILE = click.Path(path_type=Path, readable=False)
# Completes as a file, and stays as it was typed: with a final slash, or as NAME=file.
FILE_TEXT = click.Path(readable=False)


class _SideFile(click.Path):
    """One that is written beside the main result."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        if os.fspath(value).endswith(("/", os.sep)):
            raise InputError(f"{value}: a folder; give a file name")
        return Path("-" if value == "/dev/stdout" else value)


SIDE_FILE = _SideFile()

checking, reports = under("Checking"), under("Reports")

json_option = reports(
    "--json",
    "json_path",
    type=SIDE_FILE,
    metavar="FILE",
    help="Write the report as JSON; - is stdout.",
)
report_option = reports(
    "--report",
    "page_path",
    type=SIDE_FILE,
    metavar="FILE",
    help="Write it as one HTML page, with charts.",
)


def files_option(option: Callable[..., Decorator], flag: str, text: str) -> Decorator:
    return option(flag, type=FILE_TEXT, multiple=True, metavar="FILE", help=text)


def op_library_option(option: Callable[..., Decorator]) -> Decorator:
    return files_option(option, "--op-library", "A library of custom ops for onnxruntime.")


def trust_option(option: Callable[..., Decorator]) -> Decorator:
    return option(
        "--trust-dim-names", is_flag=True, help="Take input dims of one name to be equal."
    )


def check_options(command: Callable[..., None]) -> Callable[..., None]:
    """Those that `optimize` and `verify` have in common."""
    for add in (
        checking(
            "--timeout", type=float, metavar="SECONDS", help="For each load or run of a check."
        ),
        op_library_option(checking),
        checking("--atol", type=float, metavar="X", help="The check's absolute tolerance."),
        checking("--rtol", type=float, metavar="X", help="The check's relative tolerance."),
        checking(
            "--check-shape", multiple=True, metavar="NAME:SIZES", help="Check at a size: x:1,512."
        ),
        files_option(
            checking, "--feed", "Check on in.npz, NAME=file.npy or a test_data_set folder."
        ),
    ):
        command = add(command)
    return command

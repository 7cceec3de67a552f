"""The command line: one thin file a command. Each imports what it needs only when it runs."""

import gc
import sys
from typing import Annotated

import typer

from onnxopt import __version__
from onnxopt.cli.inspect import inspect
from onnxopt.cli.optimize import optimize
from onnxopt.cli.rules import rules
from onnxopt.errors import InputError, OnnxoptError, printable

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (optimize, inspect, rules):
    app.command()(command)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"onnxopt {__version__}")
        raise typer.Exit


@app.callback()
def _common(
    _version: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Make ONNX models smaller, and check that they compute the same."""


def main() -> None:
    """Exit status: 0 done, 1 the models differ or a run failed, 2 bad usage or bad input."""
    gc.disable()  # a command is short, and nearly all that it allocates lives to its end
    try:
        app(prog_name="onnxopt")
    except OnnxoptError as error:
        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # spares the collection at exit

"""The command line has one file a command, which imports what it needs only when it runs."""

import gc
import io
import signal
import sys
from typing import Annotated

from typer import Exit, Option, Typer

from onnxopt import __version__
from onnxopt.cli.commands import Command, Group
from onnxopt.cli.console import is_terminal, print_line, print_problem
from onnxopt.cli.diff import diff
from onnxopt.cli.doctor import doctor
from onnxopt.cli.inspect import inspect
from onnxopt.cli.optimize import optimize
from onnxopt.cli.plan import plan
from onnxopt.cli.rules import rules
from onnxopt.cli.run import run
from onnxopt.cli.verify import verify
from onnxopt.common.errors import InputError, OnnxoptError

app = Typer(
    cls=Group,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    rich_markup_mode=None,  # rich would read `[batch, 3]` as a style, and draw boxes into a pipe
    pretty_exceptions_enable=False,
)
for command in (optimize, verify, diff, inspect, rules, plan, run, doctor):
    app.command(cls=Command)(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print_line(f"onnxopt {__version__}")
        raise Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Make ONNX models smaller, and check that they compute the same.

    \b
    Examples:
      onnxopt optimize in.onnx out.onnx
      onnxopt optimize --help
    """


def main() -> None:
    """Run a command, and exit with 0 if it succeeds, 2 on bad usage or bad input, and else 1."""
    gc.disable()  # a command is short, and nearly all that it allocates lives to its end
    # So that a polite kill removes what was staged, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if isinstance(sys.stdout, io.TextIOWrapper):  # it is None if the shell has closed it
        sys.stdout.reconfigure(errors="backslashreplace")
    # A pipe gets each option of --help on one line, so that grep finds all of it.
    width = None if is_terminal(sys.stdout) else 10_000
    try:
        app(prog_name="onnxopt", terminal_width=width, max_content_width=110)
    except OnnxoptError as error:
        print_problem("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # spares the collection at exit

"""The command line: one thin file a command. Each imports what it needs only when it runs."""

import gc
import signal
import sys

import click

from onnxopt import __version__
from onnxopt.cli.console import complain
from onnxopt.cli.doctor import doctor
from onnxopt.cli.helptext import Group, layout, printing
from onnxopt.cli.inspect import inspect
from onnxopt.cli.optimize import optimize
from onnxopt.cli.plan import plan
from onnxopt.cli.rules import rules
from onnxopt.cli.run import run
from onnxopt.cli.verify import verify
from onnxopt.common.errors import InputError, OnnxoptError


@click.group(
    cls=Group,
    examples=["onnxopt optimize in.onnx out.onnx", "onnxopt optimize --help"],
    commands=[optimize, verify, inspect, rules, plan, run, doctor],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.option(
    "--version",
    is_flag=True,
    expose_value=False,
    is_eager=True,
    callback=printing(lambda _: f"onnxopt {__version__}"),
    help="Show the version and exit.",
)
def commands() -> None:
    """Make ONNX models smaller, and check that they compute the same."""


def main() -> None:
    """Exit status: 0 done, 1 the models differ or a run failed, 2 bad usage or bad input."""
    gc.disable()  # a command is short, and nearly all that it allocates lives to its end
    # So that a polite kill removes what was staged, as Ctrl-C does.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        commands(prog_name="onnxopt", **layout())
    except OnnxoptError as error:
        complain("error", str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
    finally:
        gc.freeze()  # spares the collection at exit

from pathlib import Path
from typing import Annotated

from typer import Context

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.output import output_of


def diff(
    ctx: Context,
    a: Annotated[Path, flags.model_argument(metavar="A")],
    b: Annotated[Path, flags.model_argument(metavar="B")],
    feed: flags.Feed = None,
    check_shape: flags.CheckShape = None,
    op_library: flags.CheckLibrary = None,
    timeout: flags.Timeout = None,
    json_path: flags.JsonPath = None,
    report: flags.PagePath = None,
    quiet: flags.Quiet = False,
) -> None:
    """Show the error of each tensor that A and B share, and where it first jumps.

    \b
    Example:
      onnxopt diff float.onnx int8.onnx --feed in.npz --report diff.html
    """
    from onnxopt.cli.debugging import show_diff
    from onnxopt.report import rendering

    output = output_of(ctx)
    data = onnxopt.diff(**output.options)
    output.publish(data, show_diff, rendering.diff_page, failed=data["verdict"] != "agree")

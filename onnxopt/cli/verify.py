from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Context

import onnxopt
from onnxopt.cli import flags
from onnxopt.cli.output import output_of


def verify(
    ctx: Context,
    a: Annotated[Path, flags.model_argument(metavar="A")],
    b: Annotated[Path, flags.model_argument(metavar="B")],
    feed: flags.Feed = None,
    check_shape: flags.CheckShape = None,
    rtol: flags.Rtol = None,
    atol: flags.Atol = None,
    min_cosine: Annotated[
        float | None, flags.checking(metavar="X", help="Judge by each output's cosine alone: 0.99.")
    ] = None,
    op_library: flags.CheckLibrary = None,
    timeout: flags.Timeout = None,
    trust_dim_names: Annotated[bool, flags.trust_option(rich_help_panel=flags.CHECK)] = False,
    runtime: Annotated[str | None, flags.runtime_option(rich_help_panel=flags.CHECK)] = None,
    json_path: flags.JsonPath = None,
    quiet: flags.Quiet = False,
) -> None:
    """Tell whether B computes what A does. The exit status is 0 only if they agree.

    \b
    Example:
      onnxopt verify original.onnx converted.onnx --feed in.npz
    """
    from onnxopt.cli.terminal import show_verdict

    output = output_of(ctx)
    verdict = onnxopt.verify(**output.options)
    output.publish(asdict(verdict), show_verdict, failed=not verdict)

import sys
from pathlib import Path
from typing import Any

from click import argument, command, option

import onnxopt
from onnxopt.cli.output import (
    FILE,
    check_json_path,
    check_options,
    deliver,
    feed_files,
    json_option,
    progress,
)
from onnxopt.errors import printable


@command()
@argument("model", metavar="IN", type=FILE)
@argument("output", metavar="OUT")
@option("--verify/--no-verify", default=True, help="Compare with the original first (default).")
@option("--require-verified", is_flag=True, help="Write nothing that could not be checked.")
@check_options
@option("--opset", type=int, metavar="N", help="Raise the opset first, to use its newer ops.")
@option("--custom-ops", is_flag=True, help="Use onnxopt's own ops for bags and jagged permutes.")
@option("--avoid-ops", multiple=True, metavar="OPS", help="Leave none of these: Gemm,HardSwish.")
@option("--require-static", is_flag=True, help="Write nothing unless every shape is fixed.")
@option("--float16", is_flag=True, help="Convert weights and arithmetic to float16.")
@option(
    "--keep-float32", multiple=True, metavar="NAMES", help="Ops or nodes that --float16 leaves."
)
@option("--exact", is_flag=True, help="Use only rules that keep results bit for bit.")
@option("--input-shape", multiple=True, metavar="NAME:SIZES", help="Set a shape: x:1,3,224,224.")
@option("--dim", multiple=True, metavar="NAME=SIZE", help="Fix a named dim: batch=1.")
@option("--set-input", multiple=True, metavar="NAME=VALUE", help="Pin an input: sr=16000, x=x.npy.")
@option("--inputs", multiple=True, metavar="NAMES", help="Start at these tensors.")
@option("--outputs", multiple=True, metavar="NAMES", help="Return these tensors, cut the rest.")
@option("--freeze-inputs", is_flag=True, help="Make constants of inputs that have an initializer.")
@option(
    "--inline-functions", is_flag=True, help="Replace calls of local functions by their bodies."
)
@option("--max-growth", metavar="SIZE", help="How much folding may add to the file: 0, 10MB.")
@option(
    "--external-data/--no-external-data",
    default=None,
    help="Put the weights in OUT.data. Default: if IN has external data, or past 2 GB.",
)
@option("--skip", multiple=True, metavar="NAME", help="Leave out a pass or rule.")
@option("--only", multiple=True, metavar="NAME", help="Run only this pass or rule.")
@json_option
def optimize(model: Path, output: str, json_path: Path | None, **keywords: Any) -> None:
    """Write a smaller model that computes the same. OUT may be IN.

    Example: onnxopt optimize in.onnx out.onnx --dim batch=1
    """
    from onnxopt.report.terminal import show_optimization

    check_json_path(json_path, model, Path(output), *feed_files(keywords["feed"]))
    given = {name: value for name, value in keywords.items() if value != ()}
    with progress() as tell:
        report = onnxopt.optimize(model, output, progress=tell, **given).report
    deliver(report, json_path, show_optimization)
    for warning in report["warnings"]:
        print(f"warning: {printable(warning)}", file=sys.stderr)

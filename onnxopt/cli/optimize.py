import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxopt
from onnxopt.cli.output import JsonOption, check_json_path, deliver, progress

Repeated = list[str] | None


def optimize(
    model: Annotated[Path, Argument(metavar="IN", help="The model to read.")],
    output: Annotated[Path, Argument(metavar="OUT", help="Where to write it; may be IN.")],
    verify: Annotated[
        bool, Option(help="Run original and result in onnxruntime, and compare, before writing.")
    ] = True,
    input_shape: Annotated[
        Repeated, Option(metavar="NAME:SIZES", help="Set an input's shape: x:1,3,224,224.")
    ] = None,
    dim: Annotated[Repeated, Option(metavar="NAME=SIZE", help="Fix a named dim: batch=1.")] = None,
    outputs: Annotated[
        Repeated, Option(metavar="NAMES", help="Return these tensors and cut away the rest: a,b.")
    ] = None,
    freeze_inputs: Annotated[
        bool, Option("--freeze-inputs", help="Make constants of inputs that have an initializer.")
    ] = False,
    inline_functions: Annotated[
        bool, Option("--inline-functions", help="Replace calls of local functions by their bodies.")
    ] = False,
    max_growth: Annotated[
        str | None, Option(metavar="SIZE", help="How much folding may add in all: 0, 10MB.")
    ] = None,
    external_data: Annotated[
        bool | None,
        Option(help="Put the weights in OUT.data. Default: if IN has external data, or past 2 GB."),
    ] = None,
    skip: Annotated[Repeated, Option(metavar="NAME", help="Leave out a pass or rule.")] = None,
    only: Annotated[Repeated, Option(metavar="NAME", help="Run only this pass or rule.")] = None,
    json: JsonOption = None,
) -> None:
    """Write a smaller model that computes the same.

    Example: onnxopt optimize in.onnx out.onnx --dim batch=1
    """
    from onnxopt.report.terminal import show_optimization

    check_json_path(json, model, output)
    with progress() as tell:
        report = onnxopt.optimize(
            model,
            output,
            verify=verify,
            input_shape=input_shape,
            dim=dim,
            outputs=outputs,
            freeze_inputs=freeze_inputs,
            inline_functions=inline_functions,
            max_growth=max_growth,
            external_data=external_data,
            skip=skip,
            only=only,
            progress=tell,
        ).report
    deliver(report, json, show_optimization)
    if report["verification"]["verdict"] == "not_checked":
        print("warning: the result could not be checked against the original", file=sys.stderr)

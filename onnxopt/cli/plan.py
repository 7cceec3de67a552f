from typing import Annotated

from typer import Context, Option

from onnxopt.cli.flags import InputShape, JsonPath, ModelPath, PagePath, Quiet, Repeated
from onnxopt.cli.output import output_of


def plan(
    ctx: Context,
    model: ModelPath,
    dim: Annotated[Repeated, Option(metavar="NAME=SIZE", help="Size a dim; 1 by default.")] = None,
    input_shape: InputShape = None,
    fetch: Annotated[
        Repeated, Option(metavar="NAMES", help="Plan for these tensors, not the outputs.")
    ] = None,
    json_path: JsonPath = None,
    report: PagePath = None,
    quiet: Quiet = False,
) -> None:
    """Show the runner's order and peak memory, without running.

    \b
    Examples:
      onnxopt plan model.onnx --dim batch=8
      onnxopt plan model.onnx --input-shape x:1,3,224,224 --report plan.html
    """
    from onnxopt.cli.terminal import show_plan
    from onnxopt.common.options import parse_dims, parse_shapes
    from onnxopt.report import rendering
    from onnxopt.report.plan import describe_plan

    data = describe_plan(model, fetch or (), parse_shapes(input_shape), parse_dims(dim))
    output_of(ctx).publish(data, show_plan, rendering.plan_page)

from typing import Annotated, Any

from typer import Option

from onnxopt.cli.flags import InputShape, JsonPath, ModelPath, PagePath, Repeated
from onnxopt.cli.output import check_report_paths, publish


def plan(
    model: ModelPath,
    dim: Annotated[Repeated, Option(metavar="NAME=SIZE", help="Size a dim; 1 by default.")] = None,
    input_shape: InputShape = None,
    fetch: Annotated[
        Repeated, Option(metavar="NAME", help="Plan for this tensor, not the outputs.")
    ] = None,
    json_path: JsonPath = None,
    page_path: PagePath = None,
) -> None:
    """Show the runner's order and peak memory, without running.

    \b
    Examples:
      onnxopt plan model.onnx --dim batch=8
      onnxopt plan model.onnx --input-shape x:1,3,224,224 --report plan.html
    """
    from onnxopt.cli.terminal import show_plan
    from onnxopt.common.options import parse_dims, parse_shapes
    from onnxopt.report.plan import describe_plan

    check_report_paths([model], json_path, page_path)
    data = describe_plan(model, fetch or (), parse_shapes(input_shape), parse_dims(dim))
    publish(data, json_path, show_plan, (page_path, _page) if page_path else None)


def _page(data: dict[str, Any]) -> str:
    from onnxopt.report.pages.plan import plan_page

    return plan_page(data)

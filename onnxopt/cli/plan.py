from pathlib import Path
from typing import Any

from click import argument, option

from onnxopt.cli.flags import FILE, json_option, report_option
from onnxopt.cli.helptext import command
from onnxopt.cli.output import check_report_paths, deliver


@command(
    "onnxopt plan model.onnx --dim batch=8",
    "onnxopt plan model.onnx --input-shape x:1,3,224,224 --report plan.html",
)
@argument("model", type=FILE)
@option("--dim", multiple=True, metavar="NAME=SIZE", help="The size of a named dim; 1 by default.")
@option("--input-shape", multiple=True, metavar="NAME:SIZES", help="Sizes by input: x:1,3,224,224.")
@option("--fetch", multiple=True, metavar="NAME", help="Plan for this tensor, not the outputs.")
@json_option
@report_option
def plan(
    model: Path,
    dim: tuple[str, ...],
    input_shape: tuple[str, ...],
    fetch: tuple[str, ...],
    json_path: Path | None,
    page_path: Path | None,
) -> None:
    """Show the runner's order, its releases and its peak memory, without running."""
    from onnxopt.cli.terminal import show_plan
    from onnxopt.common.options import parse_dims, parse_shapes
    from onnxopt.report.plan import describe_plan

    check_report_paths(json_path, page_path, model)
    data = describe_plan(model, fetch, parse_shapes(input_shape), parse_dims(dim))
    deliver(data, json_path, show_plan, (page_path, _page) if page_path else None)


def _page(data: dict[str, Any]) -> str:
    from onnxopt.report.pages.plan import plan_page

    return plan_page(data)

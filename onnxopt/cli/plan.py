from pathlib import Path

from click import argument, command, option

from onnxopt.cli.output import FILE, check_json_path, deliver, json_option


@command()
@argument("model", type=FILE)
@option("--dim", multiple=True, metavar="NAME=SIZE", help="The size of a named dim; 1 by default.")
@option("--input-shape", multiple=True, metavar="NAME:SIZES", help="Sizes by input: x:1,3,224,224.")
@option("--fetch", multiple=True, metavar="NAME", help="Plan for this tensor, not the outputs.")
@json_option
def plan(
    model: Path,
    dim: tuple[str, ...],
    input_shape: tuple[str, ...],
    fetch: tuple[str, ...],
    json_path: Path | None,
) -> None:
    """Show the runner's order, its releases and its peak memory, without running.

    Example: onnxopt plan model.onnx --dim batch=8
    """
    from onnxopt.options import parse_dims, parse_shapes
    from onnxopt.report.plan import describe_plan
    from onnxopt.report.terminal import show_plan

    check_json_path(json_path, model)
    data = describe_plan(model, fetch, parse_shapes(input_shape), parse_dims(dim))
    deliver(data, json_path, show_plan)

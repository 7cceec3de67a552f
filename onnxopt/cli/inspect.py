from typing import Annotated

from typer import Option

from onnxopt.cli.flags import InputShape, JsonPath, ModelPath, Repeated
from onnxopt.cli.output import check_report_paths, publish


def inspect(
    model: ModelPath,
    dim: Annotated[Repeated, Option(metavar="NAME=SIZE", help="Size a dim: batch=8.")] = None,
    input_shape: InputShape = None,
    json_path: JsonPath = None,
) -> None:
    """Show a model's interface, ops, weights, duplicates and arithmetic.

    \b
    Examples:
      onnxopt inspect model.onnx
      onnxopt inspect model.onnx --dim batch=8
    """
    from onnxopt.cli import terminal
    from onnxopt.common.options import parse_dims, parse_shapes
    from onnxopt.fitting.interface import InterfaceOptions
    from onnxopt.report import summary
    from onnxopt.storage.reader import read_model

    check_report_paths([model], json_path)
    sizes = InterfaceOptions(parse_shapes(input_shape), parse_dims(dim))
    publish(summary.inspect(*read_model(model), sizes), json_path, terminal.show_model)

from typing import Annotated

from typer import Context, Option

from onnxopt.cli.flags import InputShape, JsonPath, ModelPath, Quiet, Repeated
from onnxopt.cli.output import output_of


def inspect(
    ctx: Context,
    model: ModelPath,
    dim: Annotated[Repeated, Option(metavar="NAME=SIZE", help="Size a dim: batch=8.")] = None,
    input_shape: InputShape = None,
    json_path: JsonPath = None,
    quiet: Quiet = False,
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

    sizes = InterfaceOptions(parse_shapes(input_shape), parse_dims(dim))
    output_of(ctx).publish(summary.inspect(*read_model(model), sizes), terminal.show_model)

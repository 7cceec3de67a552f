from pathlib import Path
from typing import Annotated

from typer import Argument

from onnxopt.cli.output import JsonOption, check_json_path, deliver


def inspect(
    model: Annotated[Path, Argument(metavar="MODEL", help="The model to read.")],
    json: JsonOption = None,
) -> None:
    """Show a model's interface, ops, weights and duplicates.

    Example: onnxopt inspect model.onnx
    """
    from onnxopt.report import summary, terminal
    from onnxopt.storage.reader import read_model

    check_json_path(json, model)
    deliver(summary.inspect(*read_model(model)), json, terminal.show_model)

from pathlib import Path

from click import argument

from onnxopt.cli.flags import FILE, json_option
from onnxopt.cli.helptext import command
from onnxopt.cli.output import check_json_path, deliver


@command("onnxopt inspect model.onnx")
@argument("model", type=FILE)
@json_option
def inspect(model: Path, json_path: Path | None) -> None:
    """Show a model's interface, ops, weights and duplicates."""
    from onnxopt.cli import terminal
    from onnxopt.report import summary
    from onnxopt.storage.reader import read_model

    check_json_path(json_path, model)
    deliver(summary.inspect(*read_model(model)), json_path, terminal.show_model)

from pathlib import Path

from click import argument, command

from onnxopt.cli.output import FILE, check_json_path, deliver, json_option


@command()
@argument("model", type=FILE)
@json_option
def inspect(model: Path, json_path: Path | None) -> None:
    """Show a model's interface, ops, weights and duplicates.

    Example: onnxopt inspect model.onnx
    """
    from onnxopt.report import summary, terminal
    from onnxopt.storage.reader import read_model

    check_json_path(json_path, model)
    deliver(summary.inspect(*read_model(model)), json_path, terminal.show_model)

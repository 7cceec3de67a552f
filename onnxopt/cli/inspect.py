from onnxopt.cli.flags import JsonPath, ModelPath
from onnxopt.cli.output import check_report_paths, publish


def inspect(model: ModelPath, json_path: JsonPath = None) -> None:
    """Show a model's interface, ops, weights and duplicates.

    Example: onnxopt inspect model.onnx
    """
    from onnxopt.cli import terminal
    from onnxopt.report import summary
    from onnxopt.storage.reader import read_model

    check_report_paths([model], json_path)
    publish(summary.inspect(*read_model(model)), json_path, terminal.show_model)

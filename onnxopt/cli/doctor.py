from typer import Exit

from onnxopt.cli.flags import JsonPath
from onnxopt.cli.output import check_report_paths, publish


def doctor(json_path: JsonPath = None) -> None:
    """Show and try this install's runtime, providers and kernels.

    Example: onnxopt doctor
    """
    from onnxopt.cli.terminal import show_install
    from onnxopt.report.doctor import examine

    check_report_paths([], json_path)
    data = examine()
    publish(data, json_path, show_install)
    if any(state.startswith("failed") for state in data["jagged_ops"].values()):
        raise Exit(1)

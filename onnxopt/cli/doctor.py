import sys
from pathlib import Path

from click import command

from onnxopt.cli.output import check_json_path, deliver, json_option


@command()
@json_option
def doctor(json_path: Path | None) -> None:
    """Show which runtime, providers and kernels this install has, and try them.

    Example: onnxopt doctor
    """
    from onnxopt.report.doctor import examine
    from onnxopt.report.terminal import show_install

    check_json_path(json_path)
    data = examine()
    deliver(data, json_path, show_install)
    if any(state.startswith("failed") for state in data["jagged_ops"].values()):
        sys.exit(1)

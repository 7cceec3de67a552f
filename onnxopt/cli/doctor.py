import sys
from pathlib import Path

from onnxopt.cli.flags import json_option
from onnxopt.cli.helptext import command
from onnxopt.cli.output import check_json_path, deliver


@command("onnxopt doctor")
@json_option
def doctor(json_path: Path | None) -> None:
    """Show which runtime, providers and kernels this install has, and try them."""
    from onnxopt.cli.terminal import show_install
    from onnxopt.report.doctor import examine

    check_json_path(json_path)
    data = examine()
    deliver(data, json_path, show_install)
    if any(state.startswith("failed") for state in data["jagged_ops"].values()):
        sys.exit(1)

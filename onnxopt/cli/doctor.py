from typer import Context

from onnxopt.cli.flags import JsonPath, Quiet
from onnxopt.cli.output import output_of


def doctor(ctx: Context, json_path: JsonPath = None, quiet: Quiet = False) -> None:
    """Show and try this install's runtime, providers and kernels.

    Example: onnxopt doctor
    """
    from onnxopt.cli.terminal import show_install
    from onnxopt.report.doctor import examine

    data = examine()
    failed = any(state.startswith("failed") for state in data["jagged_ops"].values())
    output_of(ctx).publish(data, show_install, failed=failed)

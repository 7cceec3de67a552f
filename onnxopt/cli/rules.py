from typing import Annotated

from typer import Option

from onnxopt.cli.flags import Repeated


def rules(
    rules: Annotated[Repeated, Option(metavar="FILE", help="Add a Python file's rules.")] = None,
) -> None:
    """List the passes and rules that --skip and --only take.

    Example: onnxopt rules
    """
    from onnxopt.cli.terminal import show_rules
    from onnxopt.optimizer.schedule import all_rules, describe

    show_rules(describe(all_rules(rules)))

from click import option

from onnxopt.cli.flags import files_option
from onnxopt.cli.helptext import command


@command("onnxopt rules")
@files_option(option, "--rules", "List the rules of this Python file too.")
def rules(rules: tuple[str, ...]) -> None:
    """List every pass and rule by the name that --skip and --only take."""
    from onnxopt.cli.terminal import show_rules
    from onnxopt.optimizer.schedule import all_rules, describe

    show_rules(describe(all_rules(rules)))

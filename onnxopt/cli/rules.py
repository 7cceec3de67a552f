from onnxopt.cli.helptext import command


@command("onnxopt rules")
def rules() -> None:
    """List every pass and rule by the name that --skip and --only take."""
    from onnxopt.cli.terminal import show_rules
    from onnxopt.optimizer.schedule import describe

    show_rules(describe())

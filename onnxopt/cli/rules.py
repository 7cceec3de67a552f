from onnxopt.cli.helptext import command


@command("onnxopt rules")
def rules() -> None:
    """List every pass and rule by the name that --skip and --only take."""
    from onnxopt.report.terminal import show_rules
    from onnxopt.schedule import describe

    show_rules(describe())

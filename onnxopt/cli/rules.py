from click import command


@command()
def rules() -> None:
    """List every pass and rule by the name that --skip and --only take.

    Example: onnxopt rules
    """
    from onnxopt.report.terminal import show_rules
    from onnxopt.schedule import describe

    show_rules(describe())

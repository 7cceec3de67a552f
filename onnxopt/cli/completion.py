"""What shell completion needs beyond click's own."""

import click
from click.shell_completion import CompletionItem, FishComplete, add_completion_class


def rule_names(_: click.Context, __: click.Parameter, typed: str) -> list[CompletionItem]:
    """For --skip and --only, which also take lists with commas, and dashes for underscores."""
    from onnxopt.optimizer.schedule import describe

    earlier, comma, last = typed.rpartition(",")
    taken, start = earlier.replace("-", "_").split(","), last.replace("-", "_")
    return [
        CompletionItem(f"{earlier}{comma}{last}{entry.name[len(start) :]}", help=entry.summary)
        for entry in describe()
        if entry.name.startswith(start) and entry.name not in taken
    ]


class _Fish(FishComplete):
    # click's script cuts a candidate or its description at the first comma in it.
    source_template = FishComplete.source_template.replace('split ","', 'split -m 1 ","')


add_completion_class(_Fish)

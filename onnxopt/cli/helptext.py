"""Two changes to typer's plain `--help`: it has headings, and a closed pipe is no error."""

import sys
from typing import Any

from typer import Context, Exit
from typer.core import TyperCommand, TyperGroup

from onnxopt.cli.console import write


def _show_help(ctx: Context, _option: object, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        write(f"{ctx.get_help()}\n", sys.stdout)
        raise Exit


class _PipeSafeHelp:
    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.callback = _show_help
        return option


class Group(_PipeSafeHelp, TyperGroup):
    pass


class Command(_PipeSafeHelp, TyperCommand):
    def format_options(self, ctx: Any, formatter: Any) -> None:
        """List each option under its `rich_help_panel`, which typer itself does only with rich."""
        sections: dict[str, list[object]] = {}
        for option in self.get_params(ctx):
            if option.param_type_name == "option":
                heading = getattr(option, "rich_help_panel", None) or "Options"
                sections.setdefault(heading, []).append(option.get_help_record(ctx))
        for heading, rows in sections.items():
            with formatter.section(heading):
                formatter.write_dl(rows, col_max=40)  # a longer flag would take a line of its own

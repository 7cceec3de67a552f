"""Extend typer's commands by what all of ours share: the reports, and headings in `--help`."""

import sys
from typing import Any

from typer import Context, Exit
from typer.core import TyperCommand, TyperGroup

from onnxopt.cli.console import write
from onnxopt.cli.output import Output, output_of
from onnxopt.cli.plain_values import taking_plain_values


def _show_help(ctx: Context, _option: object, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        write(f"{ctx.get_help()}\n", sys.stdout)
        raise Exit


class _Parameters:
    """These parameters are quick to parse, and to `--help` a pipe closed early is no error."""

    def get_help_option(self, ctx: Any) -> Any:
        option = super().get_help_option(ctx)  # type: ignore[misc]
        option.callback = _show_help
        return option

    def get_params(self, ctx: Any) -> Any:
        return [*map(taking_plain_values, super().get_params(ctx))]  # type: ignore[misc]


class Group(_Parameters, TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.obj = Output(args)
        with output_of(ctx).reporting_failure():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with output_of(ctx).reporting_failure():
            return super().invoke(ctx)


class Command(_Parameters, TyperCommand):
    def invoke(self, ctx: Any) -> Any:
        defaults = {option.name or "": option.default for option in self.params}
        output_of(ctx).prepare({name: ctx.params[name] for name in defaults}, defaults)
        return super().invoke(ctx)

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

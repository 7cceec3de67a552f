"""The layout of `--help`: options under headings, and examples that are never wrapped."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

from onnxopt.cli.console import is_terminal, write

Decorator = Callable[[Callable[..., None]], Callable[..., None]]

_WIDEST_FLAG = 26  # a longer one has its help on the next line


def layout() -> dict[str, Any]:
    """Context settings. A pipe gets each option on one line, so that grep finds all of it."""
    return {"max_content_width": 110} if is_terminal(sys.stdout) else {"terminal_width": 10_000}


class Option(click.Option):
    def __init__(self, *arguments: Any, heading: str, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.heading = heading


def under(heading: str) -> Callable[..., Decorator]:
    """Like `click.option`, for options that are listed under that heading."""
    return partial(click.option, cls=Option, heading=heading)


def printing(text: Callable[[click.Context], str]) -> Callable[..., None]:
    """The callback of a flag such as --help. click's own would fail on a closed pipe."""

    def show(ctx: click.Context, _option: click.Parameter, given: bool) -> None:
        if given and not ctx.resilient_parsing:
            write(f"{text(ctx)}\n", sys.stdout)
            ctx.exit()

    return show


class WithExamples(click.Command):
    def __init__(self, *arguments: Any, examples: Sequence[str], **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.examples = examples
        # click would cut a summary that it derives itself, where it could wrap it.
        self.short_help = (self.help or "").partition("\n")[0]

    def get_help_option(self, ctx: click.Context) -> click.Option | None:
        if (option := super().get_help_option(ctx)) is not None:
            option.callback = printing(click.Context.get_help)
        return option

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            for example in self.examples:
                formatter.write(f"  {example}\n")


class Group(WithExamples, click.Group):
    """The list of commands."""


class Command(WithExamples):
    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        for option in self.get_params(ctx):
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                heading = option.heading if isinstance(option, Option) else "Options"
                sections.setdefault(heading, []).append(record)
        lengths = (len(flag) for records in sections.values() for flag, _ in records)
        width = max(length for length in lengths if length <= _WIDEST_FLAG)
        column = width if is_terminal(sys.stdout) else formatter.width
        for heading, records in sections.items():
            with formatter.section(heading):
                # One row at a time, so that a long flag moves no other row's help.
                for flag, text in records:
                    formatter.write_dl([(flag.ljust(width), text)], col_max=column)


def command(*examples: str) -> Callable[[Callable[..., None]], Command]:
    return click.command(cls=Command, examples=examples)

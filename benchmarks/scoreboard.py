"""Collect the figures and the targets of each section, and lay them out as Markdown tables."""

import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from math import inf
from statistics import geometric_mean
from typing import NamedTuple

Cell = float | str
Table = dict[str, dict[str, Cell]]  # by row and then by column


class Spread(NamedTuple):
    """A spread sums up ratios of which the lower is the better."""

    mean: float
    worst: float

    @classmethod
    def of(cls, ratios: Iterable[float]) -> "Spread":
        found = list(ratios)
        return cls(geometric_mean(found), max(found))

    def __str__(self) -> str:
        return f"{shown(self.mean)} (worst {shown(self.worst)})"


@dataclass
class Target:
    what: str
    figure: float
    limit: float

    @property
    def is_met(self) -> bool:
        return self.figure <= self.limit


@dataclass
class Section:
    name: str
    seconds: float = 0.0
    tables: dict[str, Table] = field(default_factory=dict)
    targets: list[Target] = field(default_factory=list)


@dataclass
class Scoreboard:
    """A scoreboard holds what the user has asked to measure, and what has been measured."""

    peers: list[str]
    threads: list[int]
    models: list[str]  # to which the sections keep, if there are any
    sections: list[Section] = field(default_factory=list)
    headlines: list[list[str]] = field(default_factory=list)

    def chosen(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.models or not self.models]

    @contextmanager
    def section(self, name: str) -> Iterator[None]:
        """Collect a block's figures. If it fails, that is a missed target, and the run goes on."""
        self.sections.append(section := Section(name))
        start = time.monotonic()
        try:
            yield
        except Exception:
            traceback.print_exc()
            self.at_most("Errors that ended the section", 1, 0)
        section.seconds = time.monotonic() - start

    def note(self, row: str, table: str, figures: Mapping[str, Cell]) -> None:
        """Add cells to a row of one of the section's tables."""
        cells = {name: x if isinstance(x, str | int) else float(x) for name, x in figures.items()}
        self.sections[-1].tables.setdefault(table, {}).setdefault(row, {}).update(cells)
        listed = ", ".join(f"{name} {shown(cell)}" for name, cell in cells.items())
        print(f"{self.sections[-1].name}: {row} ({table}): {listed}", file=sys.stderr, flush=True)

    def summarize(self, table: str, columns: Iterable[str] | None = None) -> dict[str, Spread]:
        """End a table with the geometric mean and the worst of some columns, and return those."""
        rows = self.sections[-1].tables.get(table, {}).values()
        spreads = {}
        for column in _columns(rows) if columns is None else columns:
            if found := [float(row[column]) for row in rows if column in row]:
                spreads[column] = Spread.of(found)
        if spreads:
            self.note("Geometric mean", table, {name: x.mean for name, x in spreads.items()})
            self.note("Worst", table, {name: x.worst for name, x in spreads.items()})
        return spreads

    def at_most(self, what: str, figure: float, limit: float) -> None:
        self.sections[-1].targets.append(Target(what, float(figure), limit))

    def headline(self, what: str, ours: Cell | Spread, peer: str, theirs: Cell | Spread) -> None:
        self.headlines.append([what, shown(ours), f"{peer}: {shown(theirs)}"])

    @property
    def meets_targets(self) -> bool:
        return all(target.is_met for section in self.sections for target in section.targets)

    def markdown(self) -> str:
        parts = [part for section in self.sections for part in _blocks(section)]
        if self.headlines:
            parts += ["## Headlines", _markdown(["Figure", "onnxopt", "Peer"], self.headlines)]
        minutes = sum(section.seconds for section in self.sections) / 60
        missed = sum(not target.is_met for section in self.sections for target in section.targets)
        parts.append(f"This took {minutes:.1f} minutes. Targets missed, shown in bold: {missed}.")
        return "\n\n".join(parts) + "\n"


def on_threads(count: int) -> str:
    return f"{count} thread{'s' * (count > 1)}"


def shown(cell: Cell | Spread) -> str:
    if isinstance(cell, str | Spread):
        return str(cell)
    if cell == inf:
        return "failed"
    return f"{cell:.0f}" if abs(cell) >= 100 else f"{cell:.3g}"


def _blocks(section: Section) -> Iterator[str]:
    yield f"## {section.name} ({section.seconds / 60:.1f} minutes)"
    for title, table in section.tables.items():
        columns = _columns(table.values())
        rows = [[name, *(shown(row.get(c, "")) for c in columns)] for name, row in table.items()]
        yield _markdown([title, *columns], rows)
    if section.targets:
        yield _markdown(["Target", "At most", "Measured"], map(_target_row, section.targets))


def _target_row(target: Target) -> list[str]:
    figure = shown(target.figure) if target.is_met else f"**{shown(target.figure)}**"
    return [target.what, shown(target.limit), figure]


def _columns(rows: Iterable[Mapping[str, Cell]]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))


def _markdown(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, "|---" * len(header) + "|", *body])

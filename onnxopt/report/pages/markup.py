"""The parts of a page. Each escapes what it is given, unless that is `Html` already."""

import html
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from onnxopt import __version__
from onnxopt.common.text import printable

# Should a name ever get through unescaped, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_NAME = 240
_OPEN_ROWS, _MOST_ROWS = 25, 500

Row = Sequence[object]
Column = tuple[str, str]  # the header, and the class of its cells in style.css


class Html(str):
    """Markup, as opposed to text."""


def escape(content: object) -> Html:
    """Safe between tags and in a quoted attribute."""
    return content if isinstance(content, Html) else Html(html.escape(printable(str(content))))


def join(parts: Iterable[object], separator: str = "") -> Html:
    return Html(separator.join(map(escape, parts)))


def tag(element: str, /, *content: object, **attributes: object) -> Html:
    """`class_` is written as `class`, and `text_anchor` as `text-anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for key, value in attributes.items()
        if value != ""
    )
    return Html(f"<{element}{written}>{join(content)}</{element}>")


def short(name: str, longest: int = _LONGEST_NAME) -> str:
    """Names in one model tend to differ at either end, so the middle goes."""
    return name if len(name) <= longest else f"{name[: longest // 2]}…{name[-longest // 2 :]}"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def page(title: str, subtitle: object, *sections: Html) -> str:
    style = Path(__file__).with_name("style.css").read_text(encoding="utf-8")
    lines = (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        tag("title", title),
        f"<style>\n{style}</style>\n</head>\n<body>",
        tag("h1", title),
        tag("p", subtitle, class_="faint"),
        *filter(None, sections),
        tag("footer", f"Written by onnxopt {__version__}"),
        "</body>\n</html>\n",
    )
    return "\n".join(lines)


def section(title: str, *content: Html) -> Html:
    """Nothing, if it would be empty."""
    return tag("section", tag("h2", title), *content) if any(content) else Html()


def remark(*content: object) -> Html:
    return tag("p", *content, class_="faint")


def cards(*entries: tuple[str, object, object]) -> Html:
    """Each has a label, a figure and a line below it."""
    items = (
        tag("div", tag("dt", label), tag("dd", figure, class_="figure"), tag("dd", below))
        for label, figure, below in entries
    )
    return tag("dl", *items, class_="cards")


def box(lead: str, text: str, tone: str = "") -> Html:
    return tag("div", tag("p", tag("strong", lead), " ", text), class_=f"box {tone}".strip())


def fold(summary: str, *content: Html) -> Html:
    return tag("details", tag("summary", summary), *content)


def legend(second: str, main: str) -> Html:
    keys = (("key second", second), ("key", main))
    entries = (tag("span", tag("i", class_=kind), text) for kind, text in keys)
    return tag("p", *entries, class_="legend faint")


def bars(whole: int, *sizes: int) -> Html:
    """One that is not 0 stays visible, however small."""
    shares = (max(100 * size / whole, 0.4) if size else 0 for size in sizes)
    return join(tag("i", style=f"width:{share:.1f}%") for share in shares)


def table(columns: Sequence[Column], rows: Iterable[Row], marked: Collection[int] = ()) -> Html:
    head = tag("tr", *(tag("th", title, class_="n" * (kind == "n")) for title, kind in columns))
    body = []
    for index, row in enumerate(rows):
        cells = (tag("td", cell, class_=kind) for cell, (_, kind) in zip(row, columns, strict=True))
        body.append(tag("tr", *cells, class_="marked" * (index in marked)))
    whole = tag("table", tag("thead", head), tag("tbody", join(body, "\n")))
    return tag("div", whole, class_="scroll") if body else Html()


def long_table(columns: Sequence[Column], rows: Sequence[Row]) -> Html:
    """For rows in order of importance: the first are shown, more are folded, the rest are cut."""
    if len(rows) <= _OPEN_ROWS + 5:  # a fold is not worth a handful
        return table(columns, rows)
    folded, cut = rows[_OPEN_ROWS:_MOST_ROWS], len(rows) - _MOST_ROWS
    parts = [
        table(columns, rows[:_OPEN_ROWS]),
        fold(f"{len(folded):,} more", table(columns, folded)),
    ]
    if cut > 0:
        parts.append(remark(f"Left out: {cut:,} more, which --json lists."))
    return join(parts)

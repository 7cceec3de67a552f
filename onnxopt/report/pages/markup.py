"""Build the parts of a page. Each function escapes any content that is not `Markup` already."""

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from markupsafe import Markup, escape

from onnxopt import __version__
from onnxopt.common.text import printable

# Should a name ever get through unescaped, the browser still runs and fetches nothing.
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LONGEST_NAME, _LONGEST_SENTENCE = 240, 2000
_OPEN_ROWS, _MOST_ROWS = 25, 500

TONES = {"agree": "good", "differ": "bad", "not_checked": "warn", "skipped": "warn"}

Row = Sequence[object]
Column = tuple[str, str]  # the header, and the class of its cells in style.css


def join(parts: Iterable[object], separator: str = "") -> Markup:
    """Concatenate markup and text. Control characters in the text are shown as escapes."""
    return Markup(separator).join(p if isinstance(p, Markup) else printable(str(p)) for p in parts)


def tag(element: str, /, *content: object, **attributes: object) -> Markup:
    """Return an element. `class_` is written as `class`, and `text_anchor` as `text-anchor`."""
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{escape(printable(str(value)))}"'
        for key, value in attributes.items()
        if value != ""
    )
    return Markup(f"<{element}{written}>{join(content)}</{element}>")


def short(name: str, longest: int = _LONGEST_NAME) -> str:
    """Cut the middle out of a long name, since the names in a model differ at either end."""
    return name if len(name) <= longest else f"{name[: longest // 2]}…{name[-longest // 2 :]}"


def sentence(text: str) -> str:
    """Cut the middle out of a sentence that the names in it have made too long."""
    return short(text, _LONGEST_SENTENCE)


def page(title: str, subtitle: object, *sections: Markup) -> str:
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


def section(title: str, *content: Markup) -> Markup:
    """Return a titled section, or nothing if it has no content."""
    return tag("section", tag("h2", title), *content) if any(content) else Markup()


def remark(*content: object) -> Markup:
    return tag("p", *content, class_="faint")


def cards(*entries: Row) -> Markup:
    """Return a row of cards, each made of a label, a figure and the lines below the figure."""
    items = (
        tag(
            "div",
            tag("dt", label),
            tag("dd", figure, class_="figure"),
            *(tag("dd", x) for x in below),
        )
        for label, figure, *below in entries
    )
    return tag("dl", *items, class_="cards")


def box(lead: str, text: str, tone: str = "") -> Markup:
    line = tag("p", tag("strong", lead), " ", sentence(text))
    return tag("div", line, class_=f"box {tone}".strip())


def fold(summary: str, *content: Markup) -> Markup:
    return tag("details", tag("summary", summary), *content)


def legend(second: str, main: str) -> Markup:
    keys = (("key second", second), ("key", main))
    entries = (tag("span", tag("i", class_=kind), text) for kind, text in keys)
    return tag("p", *entries, class_="legend faint")


def bars(whole: int, *sizes: int) -> Markup:
    """Return a bar for each size, as a share of `whole`. Only a size of 0 is invisible."""
    shares = (max(100 * size / whole, 0.4) if size else 0 for size in sizes)
    return join(tag("i", style=f"width:{share:.1f}%") for share in shares)


def table(columns: Sequence[Column], rows: Iterable[Row], marked: Collection[int] = ()) -> Markup:
    head = tag("tr", *(tag("th", title, class_="n" * (kind == "n")) for title, kind in columns))
    body = []
    for index, row in enumerate(rows):
        cells = (tag("td", cell, class_=kind) for cell, (_, kind) in zip(row, columns, strict=True))
        body.append(tag("tr", *cells, class_="marked" * (index in marked)))
    whole = tag("table", tag("thead", head), tag("tbody", join(body, "\n")))
    return tag("div", whole, class_="scroll") if body else Markup()


def long_table(columns: Sequence[Column], rows: Sequence[Row]) -> Markup:
    """Return a table that shows the first rows, folds more of them and leaves out the rest."""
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

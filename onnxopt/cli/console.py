"""Print lines and tables, which are styled and fitted on a terminal and plain anywhere else.

Text from a model is shown as text, never as markup or terminal codes.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TextIO

from onnxopt.common.errors import OutputError
from onnxopt.common.text import printable

# In a pipe, one long name would otherwise pad every other row to its length.
_WIDEST_COLUMN = 80


def is_terminal(stream: TextIO | None) -> bool:
    return stream is not None and stream.isatty()


def write(text: str, stream: TextIO | None) -> None:
    """Write and flush the text. It is no error if the reader has left, as `head` does."""
    if stream is None:  # closed before we started
        return
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # What is still buffered would fail again when Python exits.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
        if stream is sys.stdout and not isinstance(error, BrokenPipeError):
            raise OutputError(f"cannot write to stdout: {error.strerror}") from None


def print_problem(kind: str, message: str) -> None:
    write(f"{kind}: {printable(message)}\n", sys.stderr)


def print_line(text: str, colour: str = "") -> None:
    if colour and is_terminal(sys.stdout):
        from rich.console import Console
        from rich.text import Text

        Console().print(Text(printable(text), colour), soft_wrap=True)
    else:
        write(f"{printable(text)}\n", sys.stdout)


def print_notes(notes: Iterable[str]) -> None:
    for note in notes:
        print_line(f"Note: {note}")


def print_verdict(verdict: str, text: str) -> None:
    print_line(text, {"agree": "green", "differ": "red"}.get(verdict, "yellow"))


def print_table(
    headers: Sequence[str], rows: Sequence[Sequence[object]], bold_rows: int = 0
) -> None:
    """Print a table whose last `bold_rows` are bold. A header with `>` aligns to the right."""
    right = [header.startswith(">") for header in headers]
    titles = [header.removeprefix(">") for header in headers]
    cells = [[printable(str(cell)) for cell in row] for row in (titles, *rows)]
    if is_terminal(sys.stdout):
        _print_fitted(cells, right, bold_rows)
    else:
        write(_plain(cells, right), sys.stdout)
    write("\n", sys.stdout)


def _plain(cells: list[list[str]], right: list[bool]) -> str:
    from rich.cells import cell_len

    columns = []
    for column, to_right in zip(zip(*cells, strict=True), right, strict=True):
        lengths = [*map(cell_len, column)]
        width = max((length for length in lengths if length <= _WIDEST_COLUMN), default=0)
        pads = (" " * (width - length) for length in lengths)
        columns.append([p + c if to_right else c + p for c, p in zip(column, pads, strict=True)])
    return "".join("  ".join(row).rstrip() + "\n" for row in zip(*columns, strict=True))


def _print_fitted(cells: list[list[str]], right: list[bool], bold_rows: int) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    (titles, *rows), fitted = cells, Table(box=None, pad_edge=False)
    for title, to_right in zip(titles, right, strict=True):
        fitted.add_column(Text(title), justify="right" if to_right else "left", overflow="fold")
    for index, row in enumerate(rows):
        fitted.add_row(*map(Text, row), style="bold" if index >= len(rows) - bold_rows else None)
    Console().print(fitted)


@contextmanager
def spinner(is_quiet: bool) -> Iterator[Callable[[str], None] | None]:
    """Show a spinner on a terminal, and yield the function that names the current step."""
    # If stdout is a pipe, the spinner would draw over a pager.
    if is_quiet or not (is_terminal(sys.stderr) and is_terminal(sys.stdout)):
        yield None
        return
    from rich.console import Console
    from rich.text import Text

    with Console(stderr=True).status("starting") as status:
        yield lambda step: status.update(Text(printable(step)))

"""Render the page of `onnxopt diff --report`."""

from collections.abc import Iterable
from pathlib import Path

from markupsafe import Markup

from onnxopt.report import Data
from onnxopt.report import diff_wording as words
from onnxopt.report.pages import markup
from onnxopt.report.pages.chart import error_chart
from onnxopt.report.pages.markup import Row, join, remark, section, short

_NEAR_JUMP = 5  # tensors on either side
_COLUMNS = (
    ("#", "n"),
    ("Tensor", "name node"),
    ("Op", "rule"),
    ("Type", "name"),
    ("Before it", "n"),
    *((title, "n") for title in words.FIGURES),
    ("", ""),
)


def diff_page(data: Data) -> str:
    tensors, first, worst = data["tensors"], data["first_jump"], words.worst_output(data)
    names = (Path(data[key] or f"model {key.upper()}").name for key in "ab")
    jumps = [index for index, tensor in enumerate(tensors) if tensor["is_jump"]]
    outputs = [index for index, tensor in enumerate(tensors) if tensor["is_output"]]

    def rows(indices: Iterable[int]) -> list[Row]:
        return [_row(index, tensors[index]) for index in indices]

    telling = {index: tensor for index, tensor in enumerate(tensors) if words.is_telling(tensor)}
    around = Markup()
    if first is not None:
        at = list(telling).index(first)
        near = list(telling)[max(0, at - _NEAR_JUMP) : at + _NEAR_JUMP + 1]
        around = markup.table(_COLUMNS, rows(near), marked=[near.index(first)])
    chart = error_chart(telling, data["rounding"], first) if telling else Markup()
    meaning = "The error is the RMS of the difference over that of the tensors, and is at most 2."
    meaning += " Equal integers, such as shapes, are left out." * (len(telling) < len(tensors))
    return markup.page(
        f"Diff of {' and '.join(names)}",
        markup.sentence(words.inputs_text(data)),
        markup.cards(
            ("Shared tensors", f"{len(tensors):,}", "matched by name"),
            ("Jumps", len(jumps), "" if first is None else f"the first at tensor {first}"),
            ("Worst output", f"{worst['error']:.2g}", short(worst["name"], 40))
            if worst
            else ("Worst output", "none"),
        ),
        markup.box(words.LEADS[data["verdict"]], data["detail"], markup.TONES[data["verdict"]]),
        markup.box("Stopped early:", data["failure"], "bad") if data["failure"] else Markup(),
        join(markup.box("Note:", note) for note in data["notes"]),
        section("Error over the graph", chart, remark(meaning) if chart else Markup()),
        section("Around the first jump", around),
        section("Jumps", markup.long_table(_COLUMNS, rows(jumps))),
        section("Steepest rises", markup.table(_COLUMNS, rows(words.steepest_rises(data)))),
        section("Outputs", markup.long_table(_COLUMNS, rows(outputs))),
        section("All shared tensors", markup.long_table(_COLUMNS, rows(range(len(tensors))))),
    )


def _row(index: int, tensor: Data) -> Row:
    op, kind = short((tensor["op"] or "").rpartition("::")[2], 40), short(tensor["type"])
    return (
        index,
        short(tensor["name"]),
        op,
        kind,
        f"{tensor['inherited']:.2g}",
        *words.figures(tensor),
        short(words.remarks(tensor)),
    )

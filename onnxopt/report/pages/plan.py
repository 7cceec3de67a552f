"""Render the page of `onnxopt plan --report`."""

from collections.abc import Sequence
from pathlib import Path

from markupsafe import Markup

from onnxopt.common.text import abridged, counted
from onnxopt.common.units import MIB, format_size
from onnxopt.report import Data
from onnxopt.report.pages import markup
from onnxopt.report.pages.chart import memory_chart
from onnxopt.report.pages.markup import join, remark, section, short, tag

_NEAR_PEAK = 5  # steps on either side
_FOLD, _MOST_FOLDS = 250, 12  # which keeps the page to about 1 MB
_MOST_NAMES = 6


def plan_page(data: Data) -> str:
    steps, peak = data["steps"], data["peak"]
    at, budget = peak["step"], f"{data['least_budget'] // MIB}MiB"
    segments = len({step["segment"] for step in steps})
    inputs = [short(f"{port['name']}: {port['type']}") for port in data["inputs"]]
    shown = ", ".join(abridged(inputs, _MOST_NAMES)) or "none"
    where = "nothing runs" if at is None else f"at step {at}, {short(steps[at]['op'], 40)}"
    return markup.page(
        f"Plan for {Path(data['path'] or 'a model').name}",
        join(["Inputs: ", tag("span", shown, class_="name")]),
        markup.cards(
            ("Peak of tensors", format_size(peak["bytes"]), where),
            ("Least --memory-budget", budget, "with the runner's own needs"),
            ("Steps", f"{len(steps):,}", f"in {counted(segments, 'segment')}"),
        ),
        join(markup.box("Note:", note) for note in data["notes"]),
        Markup() if at is None else section("Memory over the steps", memory_chart(steps, at)),
        section("Alive at the peak", *_alive(peak)),
        Markup() if at is None else _steps(steps, at),
    )


def _alive(peak: Data) -> list[Markup]:
    tensors, whole = peak["tensors"], peak["bytes"]
    columns = (
        ("Tensor", "name"),
        ("Kind", ""),
        ("Type", "name type"),
        ("Size", "n"),
        ("Share", "bars"),
    )
    rows = [
        (
            short(tensor["name"]),
            tensor["kind"],
            short(tensor["type"]),
            format_size(tensor["bytes"]),
            tag("div", markup.bars(whole, tensor["bytes"]), class_=tensor["kind"]),
        )
        for tensor in tensors
    ]
    parts = [markup.long_table(columns, rows)]
    if inside := whole - sum(tensor["bytes"] for tensor in tensors):
        parts.append(remark(f"Another {format_size(inside)} is inside the step's subgraphs."))
    return parts


def _steps(steps: Sequence[Data], peak: int) -> Markup:
    near = range(max(0, peak - _NEAR_PEAK), min(len(steps), peak + _NEAR_PEAK + 1))
    if len(steps) <= 6 * _NEAR_PEAK:
        return section("Steps", _step_table(steps, range(len(steps)), peak))
    runs = [range(start, min(start + _FOLD, len(steps))) for start in range(0, len(steps), _FOLD)]
    nearest = sorted(range(len(runs)), key=lambda number: abs(number - peak // _FOLD))
    kept = sorted([*dict.fromkeys([0, len(runs) - 1, *nearest])][:_MOST_FOLDS])
    parts, done = [], 0
    for run in (runs[number] for number in kept):
        if run.start > done:
            parts.append(remark(f"Left out: steps {done} to {run.start - 1}, which --json lists."))
        most = format_size(max(steps[index]["bytes"] for index in run))
        summary = f"Steps {run.start} to {run[-1]}: up to {most}{', the peak' * (peak in run)}"
        parts.append(markup.fold(summary, _step_table(steps, run, peak)))
        done = run.stop
    return join(
        [section("Steps around the peak", _step_table(steps, near, peak)), section("Steps", *parts)]
    )


def _step_table(steps: Sequence[Data], run: range, peak: int) -> Markup:
    columns = (
        ("Step", "n"),
        ("Segment", "n"),
        ("Alive", "n"),
        ("Op", "op"),
        ("Node", "name node"),
        ("Releases", "name"),
    )
    rows = (
        (
            index,
            step["segment"],
            format_size(step["bytes"]),
            short(step["op"]),
            short(step["node"]),
            join(tag("div", short(name)) for name in abridged(step["releases"], _MOST_NAMES)),
        )
        for index, step in enumerate(steps[run.start : run.stop], run.start)
    )
    return markup.table(columns, rows, marked=[peak - run.start])

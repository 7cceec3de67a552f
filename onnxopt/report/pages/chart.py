"""Draw the memory over the steps of a plan, as SVG.

Labels are placed in percent and only the areas are stretched, so text keeps its size at any width.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from markupsafe import Markup

from onnxopt.common.text import counted
from onnxopt.common.units import format_size
from onnxopt.report.pages.markup import join, legend, remark, short, tag

Step = dict[str, Any]

_COLUMNS = 400
_HEIGHT = 1000  # of the areas, in their own units


def memory_chart(steps: Sequence[Step], peak: int) -> Markup:
    """Return the chart and its legend, with a marker at the step whose index is `peak`."""
    columns = highest_steps([step["bytes"] for step in steps], _COLUMNS)
    shown, most = [steps[index] for index in columns], steps[peak]["bytes"]
    interval = next(2**power for power in itertools.count() if 5 * 2**power >= most)
    top = max(1, -(-most // interval)) * interval
    areas = tag(
        "svg",
        _area([step["bytes"] / top for step in shown], "total"),
        _area([step["weight_bytes"] / top for step in shown], "weights"),
        *(_hover(column, index, steps[index]) for column, index in enumerate(columns)),
        viewBox=f"0 0 {len(columns)} {_HEIGHT}",
        preserveAspectRatio="none",
    )
    label = f"Peak: {format_size(most)} at step {peak}"
    picture = tag(
        "svg",
        *_size_axis(top, interval),
        *_step_axis(len(steps)),
        areas,
        *_marker((columns.index(peak) + 0.5) / len(columns), 1 - most / top, label),
        role="img",
        aria_label=f"Memory over {counted(len(steps), 'step')}. {label}",
    )
    parts = [legend("Weights", "Feeds and results"), tag("figure", picture, class_="chart")]
    if len(columns) < len(steps):
        each = -(-len(steps) // len(columns))
        parts.append(remark(f"Each column shows the highest of up to {each:,} steps."))
    return join(parts)


def highest_steps(sizes: Sequence[int], most: int) -> list[int]:
    """Split the steps into `most` even runs, and return the index of the highest in each."""
    runs = min(most, len(sizes))
    edges = (run * len(sizes) // runs for run in range(runs + 1))
    return [max(range(*ends), key=sizes.__getitem__) for ends in itertools.pairwise(edges)]


def _area(shares: Sequence[float], kind: str) -> Markup:
    stairs = "".join(f"V{round(_HEIGHT * (1 - share))}h1" for share in shares)
    return tag("path", d=f"M0 {_HEIGHT}{stairs}V{_HEIGHT}z", class_=kind)


def _hover(column: int, index: int, step: Step) -> Markup:
    node = f"{short(step['op'], 40)} {short(step['node'], 80)}"
    title = tag("title", f"Step {index}: {format_size(step['bytes'])}, {node}")
    return tag("rect", title, x=column, width=1, height=_HEIGHT)


def _size_axis(top: int, interval: int) -> Iterator[Markup]:
    for size in range(0, top + 1, interval):
        y = f"{1 - size / top:.2%}"
        yield tag("line", x1=0, x2="100%", y1=y, y2=y)
        yield tag("text", format_size(size).replace(".0", ""), x=-8, y=y, dy=4, text_anchor="end")


def _step_axis(steps: int) -> Iterator[Markup]:
    round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    interval = next(number for number in round_numbers if 7 * number >= steps)
    for index in range(0, steps, interval):
        x = f"{(index + 0.5) / steps:.2%}"
        yield tag("text", index, x=x, y="100%", dy=18, text_anchor="middle")
    yield tag("text", "Step", x="50%", y="100%", dy=38, text_anchor="middle")


def _marker(across: float, down: float, label: str) -> Iterator[Markup]:
    x, y = f"{across:.2%}", f"{down:.2%}"
    anchor = "start" if across < 1 / 3 else "end" if across > 2 / 3 else "middle"
    yield tag("line", x1=x, x2=x, y1=-6, y2=y, class_="peak")
    yield tag("circle", cx=x, cy=y, r=4, class_="peak")
    yield tag("text", label, x=x, y=-12, text_anchor=anchor, class_="peak")

"""Draw the memory over the steps of a plan, or the error over the tensors of a diff, as SVG.

Labels are placed in percent and only the areas are stretched, so text keeps its size at any width.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from markupsafe import Markup

from onnxopt.common.text import counted
from onnxopt.common.units import format_size
from onnxopt.report import Data
from onnxopt.report.pages.markup import join, legend, remark, short, tag

_COLUMNS = 400
_HEIGHT = 1000  # of the areas, in their own units
_LOWEST_POWER = -8  # of ten, on a scale of errors


def memory_chart(steps: Sequence[Data], peak: int) -> Markup:
    """Return the chart and its legend, with a marker at the step whose index is `peak`."""
    columns = highest_steps([step["bytes"] for step in steps], _COLUMNS)
    shown, most = [steps[index] for index in columns], steps[peak]["bytes"]
    interval = next(2**power for power in itertools.count() if 5 * 2**power >= most)
    top = max(1, -(-most // interval)) * interval
    areas = _areas(
        [step["bytes"] / top for step in shown],
        [step["weight_bytes"] / top for step in shown],
        [_step_title(index, steps[index]) for index in columns],
    )
    label = f"Peak: {format_size(most)} at step {peak}"
    picture = tag(
        "svg",
        *_size_axis(top, interval),
        *_position_axis(range(len(steps)), "Step"),
        areas,
        *_marker((columns.index(peak) + 0.5) / len(columns), 1 - most / top, label),
        role="img",
        aria_label=f"Memory over {counted(len(steps), 'step')}. {label}",
    )
    return _figure(legend("Weights", "Feeds and results"), picture, len(steps), "steps")


def error_chart(tensors: Mapping[int, Data], rounding: float, jump: int | None) -> Markup:
    """Return the errors of numbered tensors on a log scale, with a marker at number `jump`."""
    numbers, errors = list(tensors), [tensor["error"] or 0.0 for tensor in tensors.values()]
    columns = highest_steps(errors, _COLUMNS)
    least = min(filter(None, [*errors, rounding]))
    low = max(_LOWEST_POWER, math.ceil(math.log10(least)) - 1)

    def height(error: float) -> float:
        # The least error that is not 0 still shows.
        return max(0.01, (math.log10(error) - low) / (math.log10(2) - low)) if error else 0.0

    areas = _areas(
        [height(errors[index]) for index in columns],
        [height(min(errors[index], rounding)) for index in columns],
        [_tensor_title(numbers[index], tensors[numbers[index]]) for index in columns],
    )
    parts = [
        x
        for power in range(low, 1)
        for x in _grid_line(height(10**power) * (power > low), f"{10**power:g}")
    ]
    parts += [*_position_axis(numbers, "Shared tensor, in the order in which B runs"), areas]
    label = f"Error over {counted(len(tensors), 'tensor')}"
    if jump is not None:
        at = numbers.index(jump)
        across, down = (at + 0.5) / len(tensors), 1 - height(errors[at])
        parts += _marker(across, down, f"First jump, at tensor {jump}")
        label += f". First jump at tensor {jump}"
    picture = tag("svg", *parts, role="img", aria_label=label)
    return _figure(legend("Within rounding", "Beyond it"), picture, len(tensors), "tensors")


def _figure(keys: Markup, picture: Markup, count: int, noun: str) -> Markup:
    parts = [keys, tag("figure", picture, class_="chart")]
    if count > _COLUMNS:
        each = -(-count // _COLUMNS)
        parts.append(remark(f"Each column shows the highest of up to {each:,} {noun}."))
    return join(parts)


def _areas(whole: Sequence[float], part: Sequence[float], titles: Sequence[str]) -> Markup:
    """Return two areas, one before the other, and the title of each column to hover over."""
    hovers = (
        tag("rect", tag("title", title), x=column, width=1, height=_HEIGHT)
        for column, title in enumerate(titles)
    )
    return tag(
        "svg",
        _area(whole, "total"),
        _area(part, "weights"),
        *hovers,
        viewBox=f"0 0 {len(titles)} {_HEIGHT}",
        preserveAspectRatio="none",
    )


def highest_steps(sizes: Sequence[float], most: int) -> list[int]:
    """Split the steps into `most` even runs, and return the index of the highest in each."""
    runs = min(most, len(sizes))
    edges = (run * len(sizes) // runs for run in range(runs + 1))
    return [max(range(*ends), key=sizes.__getitem__) for ends in itertools.pairwise(edges)]


def _area(shares: Sequence[float], kind: str) -> Markup:
    stairs = "".join(f"V{round(_HEIGHT * (1 - share))}h1" for share in shares)
    return tag("path", d=f"M0 {_HEIGHT}{stairs}V{_HEIGHT}z", class_=kind)


def _step_title(index: int, step: Data) -> str:
    node = f"{short(step['op'], 40)} {short(step['node'], 80)}"
    return f"Step {index}: {format_size(step['bytes'])}, {node}"


def _tensor_title(number: int, tensor: Data) -> str:
    error = "not compared" if tensor["error"] is None else f"error {tensor['error']:.2g}"
    return f"Tensor {number}: {error}, {short(tensor['name'], 80)}"


def _size_axis(top: int, interval: int) -> Iterator[Markup]:
    for size in range(0, top + 1, interval):
        yield from _grid_line(size / top, format_size(size).replace(".0", ""))


def _grid_line(height: float, label: str) -> Iterator[Markup]:
    y = f"{1 - height:.2%}"
    yield tag("line", x1=0, x2="100%", y1=y, y2=y)
    yield tag("text", label, x=-8, y=y, dy=4, text_anchor="end")


def _position_axis(numbers: Sequence[int], title: str) -> Iterator[Markup]:
    steps = len(numbers)
    round_numbers = (digit * 10**power for power in itertools.count() for digit in (1, 2, 5))
    interval = next(number for number in round_numbers if 7 * number >= steps)
    for index in range(0, steps, interval):
        x = f"{(index + 0.5) / steps:.2%}"
        yield tag("text", numbers[index], x=x, y="100%", dy=18, text_anchor="middle")
    yield tag("text", title, x="50%", y="100%", dy=38, text_anchor="middle")


def _marker(across: float, down: float, label: str) -> Iterator[Markup]:
    x, y = f"{across:.2%}", f"{down:.2%}"
    anchor = "start" if across < 1 / 3 else "end" if across > 2 / 3 else "middle"
    yield tag("line", x1=x, x2=x, y1=-6, y2=y, class_="peak")
    yield tag("circle", cx=x, cy=y, r=4, class_="peak")
    yield tag("text", label, x=x, y=-12, text_anchor=anchor, class_="peak")

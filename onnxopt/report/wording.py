"""Put the figures of a report into words, for the terminal and the page alike."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from onnxopt.common.text import cosine_text, listed
from onnxopt.common.units import format_size
from onnxopt.report import Data

_SOURCES = {
    "feed": "For --feed",
    "check_shape": "For --check-shape",
    "generated": "For the generated input",
    "fixed": "For the input",
    "assumed": "For the assumed input",
}
VERDICT_LEADS = {
    "agree": "Checked: original and result agree",
    "differ": "The models differ:",
    "not_checked": "Not checked:",
    "skipped": "Not checked:",
}
_BRIEF_SECONDS = 1e-3
ACCURACY_COLUMNS = ("Largest error", "Cosine", "Worst row", "Strict cosine", "Top-1")


def figures(report: Data) -> list[tuple[str, str, str, str]]:
    """Return the main figures of `optimize`, each as a label, before, after and the change."""
    rows = []
    for label, key, text in (
        ("Latency", "latency", seconds_text),
        ("Memory", "memory", format_size),
    ):
        if (found := report[key]) is not None:
            old, new = found["before"], found["after"]
            change = _change(old["median"], new["median"], digits=0)
            if found["change"] == "none":
                is_slight = abs(new["median"] - old["median"]) < found["least"]
                bound = f"under {text(found['least'])}" if is_slight else "within the noise"
                change = f"no difference ({bound})"
            rows.append((label, _with_noise(old, text), _with_noise(new, text), change))
    old, new = (report["arithmetic"][side] for side in ("before", "after"))
    exact = old["multiply_adds"], new["multiply_adds"]
    change = "" if None in exact else _change(*exact)
    rows.append(("Multiply-adds", count_text(old), count_text(new), change))
    for label, key, text in (("Nodes", "nodes", "{:,}".format), ("Size", "bytes", format_size)):
        old, new = report["input"][key], report["output"][key]
        rows.append((label, text(old), text(new), _change(old, new)))
    return rows


def op_counts(report: Data) -> dict[str, tuple[int, int]]:
    """Return how many nodes of each op there are before and after."""
    before, after = report["input"]["ops"], report["output"]["ops"]
    return {op: (before.get(op, 0), after.get(op, 0)) for op in sorted({*before, *after})}


def output_text(report: Data) -> str:
    """Return the files that the result was written to."""
    files = report["output"]["path"], report["output"]["data_path"]
    return " and ".join(filter(None, files)) or "memory"


def accuracy_rows(accuracy: Data) -> list[tuple[str, ...]]:
    """Return the cells under `ACCURACY_COLUMNS` for each output, with the worst first."""

    def cell(figure: float | None, text: Callable[[float], str] = cosine_text) -> str:
        return "" if figure is None else text(figure)

    return [
        (
            name,
            x["mismatch"] or cell(x["largest_error"], "{:.3g}".format),
            *(cell(x[key]) for key in ("cosine", "worst_row")),
            cell(None if x["mismatch"] else x["strict_cosine"]),
            cell(x["top1"], "{:.1%}".format),
        )
        for name, x in sorted(accuracy.items(), key=lambda item: item[1]["strict_cosine"])
    ]


def conditions(report: Data) -> list[str]:
    """Return sentences on what the figures of `optimize` hold for, and how to get better ones."""
    workload, arithmetic, latency = report["workload"], report["arithmetic"], report["latency"]
    words, source = [shapes_text(workload)], workload["source"]
    if latency is None:
        words.append(f"Latency and memory were not measured: {workload['not_timed']}.")
    else:
        runtime = latency["runtime"].replace("openvino", "OpenVINO")
        words.append(
            f"Medians of {latency['runs']} runs in {runtime} on one thread, ± their noise."
        )
        if latency["before"]["median"] < _BRIEF_SECONDS:
            words.append("Runs this short say little.")
    words += gaps([arithmetic["before"], arithmetic["after"]])
    if arithmetic["depends_on_values"] and source != "feed":
        words.append("The work depends on the input's values. To measure on yours, give --feed.")
    elif source == "generated":
        words.append("To measure at your own sizes, give --feed or --check-shape.")
    return [sentence for sentence in words if sentence]


def shapes_text(workload: Data) -> str:
    ports = [f"{name}[{','.join(map(str, shape))}]" for name, shape in workload["shapes"].items()]
    return f"{_SOURCES[workload['source']]} {listed(ports)}." if ports else ""


def gaps(counts: Iterable[Data]) -> list[str]:
    """Return a sentence on why some of these counts are only bounds, if any is."""
    inexact = [count for count in counts if count["multiply_adds"] is None]
    if ops := sorted({op for count in inexact for op in count["uncounted"]}):
        return [f"Not counted: nodes of {listed(ops)} whose work the input shapes do not tell."]
    return ["Sizes or branches that depend on the data count at their largest."] * bool(inexact)


def count_text(count: Data) -> str:
    """Return a count of multiply-adds, such as "1.47 G", "at most 12 M" or "unknown"."""
    if count["multiply_adds"] is not None:
        return _scaled(count["multiply_adds"])
    if count["at_most"] is not None:
        return f"at most {_scaled(count['at_most'])}"
    return f"at least {_scaled(count['at_least'])}" if count["at_least"] else "unknown"


def _scaled(number: int) -> str:
    for power, prefix in ((12, "T"), (9, "G"), (6, "M"), (3, "k")):
        if 2000 * number >= 1999 * 10**power:
            return f"{min(number, 10**300) / 10**power:.3g} {prefix}"
    return str(number)


def seconds_text(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1000 * seconds:.3g} ms"


def _with_noise(figure: Data, text: Callable[[Any], str]) -> str:
    """Return a median, and its distance to the farther quartile as a share of it."""
    median = figure["median"]
    noise = max(figure["high"] - median, median - figure["low"])
    return f"{text(median)} ±{math.ceil(100 * noise / median)}%" if median else text(median)


def _change(before: float, after: float, digits: int = 1) -> str:
    if before == after:
        return "unchanged"
    if before == 0:
        return "up"
    share = abs(after - before) / before
    if share < 0.001:
        return "about the same"
    return f"{'down' if after < before else 'up'} {share:.{digits}%}"

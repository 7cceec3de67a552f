"""Reports as tables. Text from a model is shown as text, never as markup or terminal codes."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from onnxopt.errors import printable
from onnxopt.units import MIB, format_size

if TYPE_CHECKING:
    from onnxopt.schedule import Description

_VERDICTS = {
    "agree": ("Checked: original and result agree", "green"),
    "differ": ("The models differ:", "red"),
    "not_checked": ("Not checked:", "yellow"),
    "skipped": ("Not checked:", "yellow"),
}


def show_optimization(report: dict[str, Any]) -> None:
    console = _console()
    before, after = report["input"], report["output"]
    rows = [
        (op, before["ops"].get(op, 0), after["ops"].get(op, 0))
        for op in sorted({*before["ops"], *after["ops"]})
    ]
    changed = [row for row in rows if row[1] != row[2]]
    if same := sum(row[1] for row in rows if row[1] == row[2]):
        changed.append(("(unchanged ops)", same, same))
    totals = [
        ("Nodes", before["nodes"], after["nodes"]),
        ("Size", format_size(before["bytes"]), format_size(after["bytes"])),
    ]
    _table(console, ("Op", ">Before", ">After"), changed + totals, bold_rows=len(totals))
    passes = [(p["name"], p["changes"], f"{p['seconds']:.3f}") for p in report["passes"]]
    if passes := [row for row in passes if row[1]]:
        _table(console, ("Pass", ">Changes", ">Seconds"), passes)
    for note in report["notes"]:
        console.print(Text(f"Note: {printable(note)}"), soft_wrap=True)
    show_verdict(report["verification"])
    files = " and ".join(filter(None, (after["path"], after["data_path"])))
    console.print(Text(f"Wrote {printable(files)} in {report['seconds']:.2f} s"), soft_wrap=True)


def show_verdict(verdict: dict[str, Any]) -> None:
    lead, colour = _VERDICTS[verdict["verdict"]]
    _console().print(Text(f"{lead} {printable(verdict['detail'])}", colour), soft_wrap=True)


def show_plan(data: dict[str, Any]) -> None:
    console, peak = _console(), data["peak"]
    rows = [
        (
            index,
            step["segment"],
            step["op"],
            step["node"],
            format_size(step["bytes"]),
            ", ".join(step["releases"]),
        )
        for index, step in enumerate(data["steps"])
    ]
    _table(console, (">Step", ">Segment", "Op", "Node", ">Alive", "Releases"), rows)
    alive = [(t["name"], t["kind"], t["type"], format_size(t["bytes"])) for t in peak["tensors"]]
    _table(console, ("Alive at the peak", "Kind", "Type", ">Size"), alive)
    where = "" if peak["step"] is None else f" at step {peak['step']}, {rows[peak['step']][3]}"
    lines = [
        *(f"Note: {note}" for note in data["notes"]),
        f"Peak: {format_size(peak['bytes'])} of tensors{where}",
        f"Least --memory-budget: {data['least_budget'] // MIB}MiB",
    ]
    for line in lines:
        console.print(Text(printable(line)), soft_wrap=True)


def show_run(data: dict[str, Any]) -> None:
    console = _console()
    _table(console, ("Tensor", "Type"), [(port["name"], port["type"]) for port in data["results"]])
    lines = [
        f"Loaded in {data['load_seconds']:.2f} s, compiled and ran in {data['run_seconds']:.2f} s"
    ]
    if data["peak_bytes"] is not None:
        above, imports = format_size(data["peak_bytes"]), format_size(data["import_bytes"])
        lines.append(f"Peak memory: {above}, above {imports} for Python and its imports")
    if data["out"]:
        lines.append(f"Wrote {data['out']}")
    for line in lines:
        console.print(Text(printable(line)), soft_wrap=True)


def show_install(data: dict[str, Any]) -> None:
    console, states = _console(), data["jagged_ops"]
    facts = [
        *data["versions"].items(),
        ("Providers", ", ".join(data["providers"])),
        ("Op library", data["library"] or "not built"),
        ("CPU instructions", data["cpu_variant"] or "none"),
        ("CUDA targets", " ".join(data["cuda_targets"]) or "none"),
        ("Jagged ops as functions", states["bodies"]),
        ("CPU kernels", states["cpu"]),
        ("CUDA kernels", states["cuda"]),
        *(("Note", note) for note in data["notes"]),
    ]
    for name, fact in facts:
        console.print(Text(f"{name:25}{printable(fact)}"), soft_wrap=True)


def show_model(data: dict[str, Any]) -> None:
    console = _console()

    def amount(key: str) -> str:
        return f"{data[key]['count']}, {format_size(data[key]['bytes'])}"

    files = len(data["external_data"])
    facts = [
        ("Size", format_size(data["bytes"]) + (f" in {files + 1} files" if files else "")),
        ("Producer", data["producer"] or "unknown"),
        ("IR version", data["ir_version"]),
        ("Opsets", ", ".join(f"{d or 'ai.onnx'} {v}" for d, v in data["opsets"].items())),
        ("Nodes", data["nodes"]),
        ("Functions", data["functions"]),
        ("Weights", amount("weights")),
        ("Duplicates", amount("duplicates")),
        ("Transposed duplicates", amount("transposed_duplicates")),
        ("Metadata", ", ".join(data["metadata"]) or "none"),
    ]
    _table(console, ("Model", data["path"]), facts)
    inputs = [
        (p["name"], p["type"] + " (has a default)" * p["has_default"]) for p in data["inputs"]
    ]
    _table(console, ("Input", "Type"), inputs)
    _table(console, ("Output", "Type"), [(port["name"], port["type"]) for port in data["outputs"]])
    _table(console, ("Op", ">Count"), sorted(data["ops"].items(), key=lambda item: -item[1]))
    weights = [
        (weight["name"], f"{weight['dtype']}{weight['shape']}", format_size(weight["bytes"]))
        for weight in data["largest_weights"]
    ]
    if weights:
        _table(console, ("Largest weights", "Type", ">Size"), weights)


def show_rules(entries: "Iterable[Description]") -> None:
    rows = [(entry.name, "yes" if entry.exact else "no", entry.summary) for entry in entries]
    _table(_console(), ("Name", "Exact", "What it does"), rows)


def _console() -> Console:
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = 10_000  # a pipe gets whole lines
    return console


def _table(
    console: Console, headers: Sequence[str], rows: Sequence[Sequence[object]], bold_rows: int = 0
) -> None:
    """A header that starts with `>` is aligned to the right."""
    table = Table(box=None, pad_edge=False)
    for header in headers:
        title = Text(printable(header.removeprefix(">")))
        table.add_column(title, justify="right" if header[0] == ">" else "left", overflow="fold")
    for index, row in enumerate(rows):
        style = "bold" if index >= len(rows) - bold_rows else None
        table.add_row(*(Text(printable(str(cell))) for cell in row), style=style)
    console.print(table)
    console.print()

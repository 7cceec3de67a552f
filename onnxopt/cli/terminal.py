"""Print each command's report as tables and lines."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from onnxopt.cli.console import print_line, print_notes, print_table, print_verdict
from onnxopt.cli.debugging import show_nonfinite
from onnxopt.common.text import counted
from onnxopt.common.units import MIB, format_size
from onnxopt.report import Data, folders, tuning, wording

if TYPE_CHECKING:
    from onnxopt.optimizer.schedule import Description

_MOST_OUTPUTS = 6  # of a table of accuracy, which has the worst first


def show_optimization(report: Data) -> None:
    _show_changes(report)
    print_notes(report["notes"])
    show_verdict(report["verification"])
    print_line(f"Wrote {wording.output_text(report)} in {report['seconds']:.2f} s")


def _show_changes(report: Data) -> None:
    figures = wording.figures(report)
    print_table(("", ">Before", ">After", "Change"), figures, bold_rows=len(figures))
    for line in (*wording.conditions(report), ""):
        print_line(line)
    rows = [(op, *counts) for op, counts in wording.op_counts(report).items()]
    changed = [row for row in rows if row[1] != row[2]]
    if same := sum(row[1] for row in rows if row[1] == row[2]):
        changed.append(("(unchanged ops)", same, same))
    print_table(("Op", ">Before", ">After"), changed)
    passes = [(p["name"], p["changes"], f"{p['seconds']:.3f}") for p in report["passes"]]
    if passes := [row for row in passes if row[1]]:
        print_table(("Pass", ">Changes", ">Seconds"), passes)
    if report["tuning"] is not None:
        if choices := tuning.choice_rows(report["tuning"]):
            print_table(("Node", "Form", *(f">{label}" for label in tuning.COLUMNS)), choices)
        print_line(tuning.summary(report["tuning"]))


def show_folder(report: Data) -> None:
    """Print a row for each model, or for a lone model all that its file would get."""
    first, *others = report["models"]
    if others:
        columns = ("Model", *(f">{label}" for label in folders.COLUMNS), "Check")
        print_table(columns, folders.model_rows(report))
        for line in (folders.size_text(report), *folders.rounding_texts(report)):
            print_line(line)
    else:
        _show_changes(first)
    print_notes(report["notes"])
    show_verdict((report if others else first)["verification"])
    copied = counted(len(report["copied"]), "other file")
    print_line(f"Wrote {report['output']['path']}, with {copied}, in {report['seconds']:.2f} s")


def show_verdict(verdict: Data) -> None:
    if rows := wording.accuracy_rows(verdict.get("accuracy", {})):
        columns = (
            f"Output, on {verdict['inputs']} inputs",
            *(f">{x}" for x in wording.ACCURACY_COLUMNS),
        )
        if len(rows) > _MOST_OUTPUTS + 1:
            rows[_MOST_OUTPUTS:] = [(f"and {len(rows) - _MOST_OUTPUTS:,} better ones", *[""] * 5)]
        print_table(columns, rows)
    lead = wording.VERDICT_LEADS[verdict["verdict"]]
    print_verdict(verdict["verdict"], f"{lead} {verdict['detail']}")


def show_plan(data: Data) -> None:
    peak = data["peak"]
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
    print_table((">Step", ">Segment", "Op", "Node", ">Alive", "Releases"), rows)
    alive = [(t["name"], t["kind"], t["type"], format_size(t["bytes"])) for t in peak["tensors"]]
    print_table(("Alive at the peak", "Kind", "Type", ">Size"), alive)
    where = "" if peak["step"] is None else f" at step {peak['step']}, {rows[peak['step']][3]}"
    print_notes(data["notes"])
    print_line(f"Peak: {format_size(peak['bytes'])} of tensors{where}")
    print_line(f"Least --memory-budget: {data['least_budget'] // MIB}MiB")


def show_run(data: Data) -> None:
    print_table(("Tensor", "Type"), [(port["name"], port["type"]) for port in data["results"]])
    load, run = data["load_seconds"], data["run_seconds"]
    print_line(f"Loaded in {load:.2f} s, compiled and ran in {run:.2f} s")
    if data["peak_bytes"] is not None:
        above, imports = format_size(data["peak_bytes"]), format_size(data["import_bytes"])
        print_line(f"Peak memory: {above}, above {imports} for Python and its imports")
    if data["out"]:
        print_line(f"Wrote {data['out']}")
    if data["nonfinite"]:
        show_nonfinite(data["nonfinite"])


def show_install(data: Data) -> None:
    states = data["jagged_ops"]
    facts = [
        *data["versions"].items(),
        ("Providers", ", ".join(data["providers"])),
        ("CUDA provider", data["cuda_provider"]),
        ("Op library", data["library"] or "not built"),
        ("CPU instructions", data["cpu_variant"] or "none"),
        ("CUDA targets", " ".join(data["cuda_targets"]) or "none"),
        ("Jagged ops as functions", states["bodies"]),
        ("CPU kernels", states["cpu"]),
        ("CUDA kernels", states["cuda"]),
        *(("Note", note) for note in data["notes"]),
    ]
    for name, fact in facts:
        print_line(f"{name:25}{fact}")


def show_model(data: Data) -> None:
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
    print_table(("Model", data["path"]), facts)
    inputs = [
        (p["name"], p["type"] + " (has a default)" * p["has_default"]) for p in data["inputs"]
    ]
    print_table(("Input", "Type"), inputs)
    print_table(("Output", "Type"), [(port["name"], port["type"]) for port in data["outputs"]])
    print_table(("Op", ">Count"), sorted(data["ops"].items(), key=lambda item: -item[1]))
    weights = [
        (weight["name"], f"{weight['dtype']}{weight['shape']}", format_size(weight["bytes"]))
        for weight in data["largest_weights"]
    ]
    if weights:
        print_table(("Largest weights", "Type", ">Size"), weights)
    _show_arithmetic(data["arithmetic"], data["workload"])


def _show_arithmetic(arithmetic: Data, workload: Data) -> None:
    def amount(part: Data) -> tuple[int, str, str]:
        share = "" if part["share"] is None else f"{part['share']:.1%}"
        return part["nodes"], wording.count_text(part), share

    if not arithmetic["ops"]:
        print_line("Multiply-adds: none, since the model has no products.")
        return
    columns = (">Nodes", ">Multiply-adds", ">Share")
    print_table(("Arithmetic by op", *columns), [(p["op"], *amount(p)) for p in arithmetic["ops"]])
    rows = [(f"{p['op']} {p['shapes']}", *amount(p), p["first"]) for p in arithmetic["heaviest"]]
    print_table(("Heaviest like nodes", *columns, "First of them"), rows)
    words = [f"Multiply-adds: {wording.count_text(arithmetic)}.", wording.shapes_text(workload)]
    words += ["--dim and --input-shape set sizes."] * (workload["source"] == "assumed")
    print_line(" ".join([*words, *wording.gaps([arithmetic])]))


def show_rules(entries: "Iterable[Description]") -> None:
    rows = [(entry.name, "yes" if entry.exact else "no", entry.summary) for entry in entries]
    print_table(("Name", "Exact", "What it does"), rows)

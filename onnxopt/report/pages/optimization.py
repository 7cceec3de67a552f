"""Render the page of `onnxopt optimize --report`."""

from pathlib import Path

from markupsafe import Markup

from onnxopt.common.text import counted
from onnxopt.report import Data, folders, tuning, wording
from onnxopt.report.pages import markup
from onnxopt.report.pages.markup import box, join, remark, section, sentence, short, tag


def optimization_page(report: Data) -> str:
    source, files = report["input"]["path"] or "a model", wording.output_text(report)
    subtitle = f"From {source} to {files} in {report['seconds']:.2f} s"
    return markup.page(f"Optimized {Path(source).name}", subtitle, *_model(report))


def folder_page(report: Data) -> str:
    source, output = report["input"]["path"], report["output"]["path"]
    title = f"Optimized {Path(source).name or source}"
    subtitle = f"From {source} to {output} in {report['seconds']:.2f} s"
    if len(report["models"]) == 1:
        return markup.page(title, subtitle, *_model(report["models"][0]))
    columns = (("Model", "name"), *((label, "n") for label in folders.COLUMNS), ("Check", "op"))
    return markup.page(
        title,
        subtitle,
        remark(folders.size_text(report)),
        join(box("Warning:", text, "warn") for text in report["warnings"]),
        section("Models", markup.table(columns, folders.model_rows(report))),
        join(markup.fold(short(model["name"]), *_model(model)) for model in report["models"]),
    )


def _model(report: Data) -> tuple[Markup, ...]:
    check = report["verification"]
    word, tone = check["verdict"].replace("_", " ").capitalize(), markup.TONES[check["verdict"]]
    error = "" if check["error"] is None else f"largest error {check['error']:.2g}"
    cards = [
        (label, _figure(new), f"from {old}", change)
        for label, old, new, change in wording.figures(report)
    ]
    return (
        markup.cards(*cards, ("Check", tag("span", word, class_=f"toned {tone}"), error)),
        remark(sentence(" ".join(wording.conditions(report)))),
        join(box("Warning:", text, "warn") for text in report["warnings"]),
        join(box("Note:", text) for text in report["notes"]),
        section("Check", *_check(check)),
        section("Tuning", *_tuning(report["tuning"])),
        section("Ops", *_ops(wording.op_counts(report))),
        section("Passes and rules", *_passes(report["passes"])),
    )


def _figure(text: str) -> Markup:
    number, sign, noise = text.partition("±")
    return join([number, tag("small", sign, noise) if sign else ""])


def _check(check: Data) -> list[Markup]:
    verdict = check["verdict"]
    parts = [box(wording.VERDICT_LEADS[verdict], check["detail"], markup.TONES[verdict])]
    if check["error"]:
        relative = check["relative_error"]
        scaled = "" if relative is None else f", and {relative:.3g} relative to its output's scale"
        parts.append(tag("p", f"The largest difference found is {check['error']:.3g}{scaled}."))
    faults = [
        (f["rule"], short(f["tensor"] or ""), short(f["node"] or ""), sentence(f["detail"]))
        for f in check["faults"]
    ]
    columns = (
        ("Rule at fault, left out", "rule"),
        ("First tensor to differ", "name"),
        ("Node", "name"),
        ("Difference", "text"),
    )
    unrun = [(short(branch),) for branch in check["unrun_branches"]]
    return [
        *parts,
        markup.long_table(
            (("Output", "name"), *((label, "n") for label in wording.ACCURACY_COLUMNS)),
            [(short(name), *cells) for name, *cells in wording.accuracy_rows(check["accuracy"])],
        ),
        markup.table(columns, faults),
        markup.long_table((("Branches that the check never ran", "name"),), unrun),
    ]


def _tuning(data: Data | None) -> list[Markup]:
    if data is None:
        return []
    columns = (("Node", "op"), ("Form", "rule"), *((label, "n") for label in tuning.COLUMNS))
    return [remark(tuning.summary(data)), markup.long_table(columns, tuning.choice_rows(data))]


def _ops(pairs: dict[str, tuple[int, int]]) -> list[Markup]:
    most = max(map(max, pairs.values()), default=0)
    order = sorted(pairs.items(), key=lambda e: (-abs(e[1][0] - e[1][1]), -e[1][0]))
    rows = [
        (
            short(op),
            f"{old:,}",
            f"{new:,}",
            f"{new - old:+,}" if new != old else "",
            markup.bars(most, old, new),
        )
        for op, (old, new) in order
    ]
    columns = (("Op", "op"), ("Before", "n"), ("After", "n"), ("Change", "n"), ("", "bars wide"))
    return [markup.legend("Before", "After"), markup.long_table(columns, rows)] if rows else []


def _passes(passes: list[Data]) -> list[Markup]:
    columns = (("Name", "rule"), ("Changes", "n"), ("Seconds", "n"), ("What it does", "text"))

    def table(entries: list[Data]) -> Markup:
        rows = (
            (p["name"], f"{p['changes']:,}", f"{p['seconds']:.3f}", p["summary"]) for p in entries
        )
        return markup.table(columns, rows)

    active = sorted((p for p in passes if p["changes"]), key=lambda p: -p["changes"])
    parts = [table(active) or remark("No pass or rule changed a node.")]
    if idle := [p for p in passes if not p["changes"]]:
        seconds = sum(p["seconds"] for p in idle)
        summary = f"{counted(len(idle), 'other')} changed no node, in {seconds:.3f} s"
        parts.append(markup.fold(summary, table(idle)))
    return parts

"""Join the reports of a folder's models into one, and word its figures."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnxopt.common.text import counted, listed
from onnxopt.common.units import format_size
from onnxopt.report import Data, wording

COLUMNS = ("Nodes", "Multiply-adds", "Latency")


def folder_report(
    reports: Mapping[Path, Data],
    before: Data,
    after: Data,
    copied: Sequence[Path],
    skipped: Sequence[Path],
) -> Data:
    """Return the plain data of `--json`. `before` and `after` hold the paths and the bytes."""
    models = [{"name": name.as_posix(), **report} for name, report in reports.items()]
    notes = _gathered(models, "notes")
    for model in models:
        data, own = model["output"]["data_path"], Path(model["output"]["path"]).parent
        if data and Path(data).parent != own:
            notes.append(f"{model['name']} reads its weights from {data}, in a folder below it")
    if skipped:
        notes.append(f"hidden folders were not copied: {listed(list(map(str, skipped)))}")
    unchecked = [m for m in models if m["verification"]["verdict"] != "agree"]
    verdict = unchecked[0]["verification"]["verdict"] if unchecked else "agree"
    detail = {
        "agree": f"for {counted(len(models), 'model')}",
        "not_checked": listed([model["name"] for model in unchecked]),
    }.get(verdict, models[0]["verification"]["detail"])
    return {
        "input": {**before, **_totals(models, "input")},
        "output": {**after, **_totals(models, "output")},
        "shared_bytes": max(sum(m["output"]["bytes"] for m in models) - after["bytes"], 0),
        "models": models,
        "copied": [name.as_posix() for name in copied],
        "verification": {"verdict": verdict, "detail": detail},
        "notes": notes,
        "warnings": _gathered(models, "warnings"),
    }


def _totals(models: list[Data], side: str) -> Data:
    ops = sum((Counter(model[side]["ops"]) for model in models), Counter[str]())
    return {"nodes": sum(model[side]["nodes"] for model in models), "ops": dict(ops)}


def _gathered(models: list[Data], key: str) -> list[str]:
    """Return each sentence once, led by the models that it is about."""
    names: dict[str, list[str]] = {}
    for model in models:
        for text in model[key]:
            names.setdefault(text, []).append(model["name"])
    return [f"{listed(about)}: {text}" for text, about in names.items()]


def model_rows(report: Data) -> list[tuple[str, ...]]:
    """Return each model's name, its figures under `COLUMNS`, and its verdict."""
    rows = []
    for model in report["models"]:
        figures = {label: f"{old} to {new}" for label, old, new, _ in wording.figures(model)}
        verdict = model["verification"]["verdict"].replace("_", " ")
        rows.append((model["name"], *(figures.get(label, "") for label in COLUMNS), verdict))
    return rows


def size_text(report: Data) -> str:
    before, after = (format_size(report[side]["bytes"]) for side in ("input", "output"))
    saved = format_size(report["shared_bytes"])
    return f"The models went from {before} to {after}. Sharing their weights saved {saved}."


def rounding_texts(report: Data) -> list[str]:
    """Return a sentence for each model that was held to a floor, since "agree" hides its loss."""
    checks = {model["name"]: model["verification"] for model in report["models"]}
    return [
        f"{name} and its original agree {check['detail']}"
        for name, check in checks.items()
        if check["verdict"] == "agree" and check["min_cosine"] is not None
    ]

"""Describe what --tune has measured, and which choices the result has."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from statistics import fmean

from onnxopt.alternatives import SPREADING
from onnxopt.common.text import counted, listed
from onnxopt.report import Data
from onnxopt.report.wording import seconds_text
from onnxopt.tuning.decisions import Choice

Applied = Collection[tuple[str, str | None]]  # the form and the tensor of each rewrite

COLUMNS = ("Places", "Before", "After")
_BAR = 20


@dataclass
class Measured:
    """This is all that one tuning has found."""

    threads: int
    cpu: str | None = None
    runtime: str | None = None  # with its version
    seconds: float = 0.0
    regions: int = 0  # that differ, and take enough time to matter
    timed: int = 0
    unaffordable: int = 0  # places where a faster form did not fit the growth budget
    whole: tuple[float, float] | None = None  # the seconds of the untuned and of the tuned model
    choices: list[Data] = field(default_factory=list)
    is_guessed: bool = False  # whether inputs have dynamic dims that the user has not sized
    obstacle: str | None = None


def progress_text(share: float) -> str:
    done = round(_BAR * share)
    return f"tuning [{'#' * done}{'-' * (_BAR - done)}] {share:.0%}"


def add_tuning(
    report: Data, measured: Measured | None, choices: Sequence[Choice], applied: Applied
) -> None:
    """Complete a model's report. Without a measurement, the choices have come from a file."""
    report["tuning"] = _tuning(measured, applied)
    report["notes"] += _notes(measured, applied)
    report["warnings"] += _warnings(measured, choices, applied)


def _tuning(measured: Measured | None, applied: Applied) -> Data:
    if measured is None:
        choices = [{"form": form, "tensor": tensor} for form, tensor in applied]
        measured = Measured(0, choices=choices)
    before, after = measured.whole or (None, None)
    kept = set(applied)
    keys = ("cpu", "runtime", "seconds", "regions", "timed", "obstacle")
    return {
        **{key: getattr(measured, key) for key in keys},
        "threads": measured.threads or None,
        "before": before,
        "after": after,
        "choices": [x for x in measured.choices if (x["form"], x["tensor"]) in kept],
    }


def _notes(measured: Measured | None, applied: Applied) -> list[str]:
    notes = []
    if spreading := sum(form in SPREADING for form, _ in applied):
        notes.append(
            f"in {counted(spreading, 'tuned convolution')}, a NaN or an infinity spreads to the "
            "other positions of its tile"
        )
    if measured and not measured.obstacle and measured.timed < measured.regions:
        notes.append(
            f"--tune timed {measured.timed} of {counted(measured.regions, 'region')}; the others "
            "failed to run alone, or need a longer --tune-seconds"
        )
    if measured and measured.unaffordable:
        places = counted(measured.unaffordable, "place")
        notes.append(f"a larger --max-growth may let --tune use a faster form in {places} more")
    return notes


def _warnings(measured: Measured | None, choices: Sequence[Choice], applied: Applied) -> list[str]:
    if measured is not None:
        if measured.obstacle:
            return [f"--tune stopped early: {measured.obstacle}"]
        guessed = (
            "--tune has guessed the sizes of the inputs; give yours by --feed or --check-shape"
        )
        return [guessed] * (measured.is_guessed and measured.regions > 0)
    done = {*applied, *((form, None) for form, _ in applied)}
    idle = [x for x in choices if (x.form, x.tensor) not in done]
    names = listed([f"{x.form} at {x.tensor!r}" if x.tensor else x.form for x in idle], 3)
    return [
        f"{len(idle)} of the {counted(len(choices), 'choice')} of --decisions did not apply, as "
        f"with another model or other flags: {names}"
    ] * bool(idle)


def choice_rows(tuning: Data) -> list[tuple[str, ...]]:
    """Return a row for each form of each kind of node, with the mean times of its regions."""
    groups = defaultdict[tuple[str, str], list[Data]](list)
    for choice in tuning["choices"]:
        groups[choice.get("node", ""), choice["form"]].append(choice)

    def mean(group: list[Data], key: str) -> str:
        return seconds_text(fmean(x[key] for x in group)) if key in group[0] else ""

    return [(*key, str(len(x)), mean(x, "before"), mean(x, "after")) for key, x in groups.items()]


def summary(tuning: Data) -> str:
    places = counted(len(tuning["choices"]), "place")
    if tuning["cpu"] is None or (tuning["obstacle"] and not tuning["choices"]):
        return f"Tuned in {places}." if tuning["choices"] else "Nothing was tuned."
    if not tuning["regions"]:
        return "Nothing was tuned, since no other form fits where the model spends its time."
    threads = counted(tuning["threads"], "thread") if tuning["threads"] else "its default threads"
    setting = f"on {tuning['cpu']}, in {tuning['runtime']} with {threads}"
    if not tuning["choices"]:
        return f"Nothing was tuned, since no other form gained {setting}."
    times = f"{seconds_text(tuning['before'])} untuned and {seconds_text(tuning['after'])} tuned"
    return f"Tuned in {places}: {times}, {setting}."

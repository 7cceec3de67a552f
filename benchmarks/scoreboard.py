"""Figures as they are measured, and each target beside its figure."""

from dataclasses import asdict, dataclass, field
from typing import Any

from benchmarks.tools import Run
from onnxopt.common.units import MIB


@dataclass
class Scoreboard:
    runs: list[dict[str, Any]] = field(default_factory=list)
    figures: list[dict[str, Any]] = field(default_factory=list)
    targets: list[dict[str, Any]] = field(default_factory=list)

    def record(self, model: str, tool: str, run: Run, remark: str = "") -> Run:
        if not self.runs:
            print(f"{'model':18}{'tool':20}{'nodes':>7}{'MiB':>9}{'seconds':>9}{'peak MiB':>10}")
        self.runs.append({"model": model, "tool": tool, **asdict(run), "remark": remark})
        made = (
            f"{run.nodes:7}{run.size / MIB:9.1f}" if run.outcome == "ok" else f"{run.outcome:>16}"
        )
        cost = f"{run.seconds:9.2f}{run.peak / MIB:10.0f}"
        print(f"{model:18}{tool:20}{made}{cost}  {remark}".rstrip(), flush=True)
        return run

    def note(self, workload: str, unit: str, figures: dict[str, float]) -> None:
        """Figures that are not those of a tool's run."""
        figures = {name: float(figure) for name, figure in figures.items()}  # as JSON takes them
        self.figures.append({"workload": workload, "unit": unit, **figures})
        listed = ", ".join(f"{name} {figure:.4g}" for name, figure in figures.items())
        print(f"{workload} ({unit}): {listed}", flush=True)

    def at_most(self, what: str, figure: float, limit: float) -> None:
        figure = float(figure)  # as JSON takes it
        self.targets.append(
            {"what": what, "figure": figure, "limit": limit, "met": figure <= limit}
        )

    def show_targets(self) -> bool:
        """Returns whether all are met."""
        print(f"\n{'target':72}{'measured':>10}{'at most':>10}")
        for target in self.targets:
            verdict = "" if target["met"] else "  MISSED"
            print(f"{target['what']:72}{target['figure']:10.3f}{target['limit']:10.2f}{verdict}")
        return all(target["met"] for target in self.targets)

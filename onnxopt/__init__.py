"""onnxopt is a fast, lean ONNX optimizer that checks its own work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxopt.common.errors import (
    BudgetError,
    InputError,
    OnnxoptError,
    OutputError,
    RuleError,
    RunError,
    TargetError,
    VerificationError,
)

if TYPE_CHECKING:
    from onnxopt import jagged
    from onnxopt.ir import Node, Value
    from onnxopt.optimizer.pipeline import optimize
    from onnxopt.optimizer.result import Result
    from onnxopt.report.diff import diff
    from onnxopt.rewrite import Builder, Rule, Stage, rule
    from onnxopt.runner.runner import Runner
    from onnxopt.runtime.library import library_path, session
    from onnxopt.verification.verdict import Verdict
    from onnxopt.verification.verify import verify

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "Builder",
    "InputError",
    "Node",
    "OnnxoptError",
    "OutputError",
    "Result",
    "Rule",
    "RuleError",
    "RunError",
    "Runner",
    "Stage",
    "TargetError",
    "Value",
    "Verdict",
    "VerificationError",
    "diff",
    "jagged",
    "library_path",
    "optimize",
    "rule",
    "session",
    "verify",
]

# Importing onnx takes longer than all of `onnxopt --help`, so these wait until they are needed.
_HOMES = {
    "Result": "optimizer.result",
    "optimize": "optimizer.pipeline",
    **dict.fromkeys(("Node", "Value"), "ir"),
    **dict.fromkeys(("Builder", "Rule", "Stage", "rule"), "rewrite"),
    "Runner": "runner.runner",
    "Verdict": "verification.verdict",
    "diff": "report.diff",
    "verify": "verification.verify",
    "library_path": "runtime.library",
    "session": "runtime.library",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("jagged", "rewrite", "testing", "torch_export"):
        return import_module(f"onnxopt.{name}")
    if name in _HOMES:
        return getattr(import_module(f"onnxopt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'onnxopt' has no attribute {name!r}")

"""A fast, lean ONNX optimizer that checks its own work."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from onnxopt.common.errors import (
    BudgetError,
    InputError,
    OnnxoptError,
    OutputError,
    RunError,
    TargetError,
    VerificationError,
)

if TYPE_CHECKING:
    from onnxopt import jagged
    from onnxopt.optimizer.pipeline import Result, optimize
    from onnxopt.runner.runner import Runner
    from onnxopt.runtime.library import library_path, session
    from onnxopt.verification.verdict import Verdict
    from onnxopt.verification.verify import verify

__version__ = "0.1.0"
__all__ = [
    "BudgetError",
    "InputError",
    "OnnxoptError",
    "OutputError",
    "Result",
    "RunError",
    "Runner",
    "TargetError",
    "Verdict",
    "VerificationError",
    "jagged",
    "library_path",
    "optimize",
    "session",
    "verify",
]

# Importing onnx takes longer than all of `onnxopt --help`, so these wait until they are needed.
_HOMES = {
    "Result": "optimizer.pipeline",
    "optimize": "optimizer.pipeline",
    "Runner": "runner.runner",
    "Verdict": "verification.verdict",
    "verify": "verification.verify",
    "library_path": "runtime.library",
    "session": "runtime.library",
}


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def __getattr__(name: str) -> Any:
    if name in ("jagged", "torch_export"):  # the latter is not in __all__, since it needs torch
        return import_module(f"onnxopt.{name}")
    if name in _HOMES:
        return getattr(import_module(f"onnxopt.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'onnxopt' has no attribute {name!r}")

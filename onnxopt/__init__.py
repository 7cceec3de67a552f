"""A fast, lean ONNX optimizer that checks its own work."""

from typing import TYPE_CHECKING, Any

from onnxopt.errors import InputError, OnnxoptError, OutputError, VerificationError

if TYPE_CHECKING:
    from onnxopt.pipeline import Result, optimize

__version__ = "0.1.0"
__all__ = ["InputError", "OnnxoptError", "OutputError", "Result", "VerificationError", "optimize"]


def __getattr__(name: str) -> Any:
    # Importing onnx takes longer than all of `onnxopt --help`, so it waits until it is needed.
    if name in ("Result", "optimize"):
        from onnxopt import pipeline

        return getattr(pipeline, name)
    raise AttributeError(f"module 'onnxopt' has no attribute {name!r}")

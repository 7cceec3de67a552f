"""Judge a result without onnxopt's own check: onnx's checker, and onnxruntime on real inputs."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from models.catalogue import Entry

# Of the output's largest magnitude. A quantized model's roundings flip at the slightest change.
_TOLERANCE, _QUANTIZED_TOLERANCE = 1e-3, 5e-2


def session(path: Path, literal: bool = False) -> Any:
    """`literal` turns onnxruntime's own optimizations and its prepacking off."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.intra_op_num_threads = 1
    if literal:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def outputs(entry: Entry, path: Path, literal: bool = False) -> list[Any]:
    """Return the outputs at both input sizes."""
    loaded = session(path, literal)
    return [array for size in (0, 1) for array in loaded.run(None, entry.feed(size))]


def fault(entry: Entry, result: Path, expected: list[Any]) -> str | None:
    try:
        onnx.checker.check_model(result, full_check=True)
        found = outputs(entry, result)
    except Exception as error:  # onnxruntime's errors share no narrower base
        return " ".join(str(error).split())[:200]
    return disagreement(entry, expected, found)


def disagreement(entry: Entry, expected: list[Any], found: list[Any]) -> str | None:
    tolerance = _QUANTIZED_TOLERANCE if entry.name.endswith("int8") else _TOLERANCE
    for want, got in zip(expected, found, strict=True):
        if want.shape != got.shape:
            return f"shape {got.shape} instead of {want.shape}"
        error_size = np.abs(want - got).max() / np.abs(want).max()
        if not error_size <= tolerance:
            return f"relative error {error_size:.2g}"
    return None


def is_bit_equal(entry: Entry, result: Path) -> bool:
    before, after = (outputs(entry, path, literal=True) for path in (entry.path(), result))
    return [array.tobytes() for array in before] == [array.tobytes() for array in after]

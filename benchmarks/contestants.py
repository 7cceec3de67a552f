"""Load the runner or one of two InferenceSessions. As a program, print its memory:

python -m benchmarks.contestants WHO MODEL FEED.npz THREADS
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from models.feeds import Feed
from onnxopt.runner.runner import Runner
from onnxopt.runtime.library import session
from onnxopt.runtime.memory import resident_bytes

RUNNER = "Runner"


def load(who: str, model: Path | bytes, threads: int) -> Any:
    """`A` has the defaults and our ops. `B` is tuned for memory, on what `prepare_b` saved."""
    if who == RUNNER:
        return Runner(model, threads=threads)
    options = _options(threads)
    if who == "B":
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        options.enable_mem_pattern = False
        options.add_session_config_entry("session.disable_prepacking", "1")
    return session(model, options, providers=["CPUExecutionProvider"])


def prepare_b(model: Path, target: Path) -> None:
    """Save a model as onnxruntime optimizes it, with external data. This is not counted."""
    options = _options(1)
    options.optimized_model_filepath = str(target)
    key = "session.optimized_model_external_initializers_file_name"
    options.add_session_config_entry(key, f"{target.name}.data")
    options.add_session_config_entry("session.disable_prepacking", "1")
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def memory(who: str, model: Path, feed: Feed) -> list[int]:
    """Return the resident bytes after two runs and their peak, in a new process with one thread."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(file := Path(folder, "feed.npz"), allow_pickle=False, **feed)
        command = [sys.executable, "-m", "benchmarks.contestants", who, str(model), str(file), "1"]
        return list(map(int, subprocess.check_output(command).split()))


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    return options


if __name__ == "__main__":
    before = resident_bytes()
    feed = dict(np.load(sys.argv[3]))
    loaded = load(sys.argv[1], Path(sys.argv[2]), int(sys.argv[4]))
    for _ in range(2):  # onnxruntime lays out its memory pattern in the second run
        loaded.run(None, feed)
    after = resident_bytes()
    assert before and after, "peak memory is read from /proc"
    print(*(size - before[0] for size in after))

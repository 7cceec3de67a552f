"""What one run of a model adds to the peak memory of a fresh process, on Linux."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

from models.feeds import Feed
from onnxopt.common.units import MIB

# The peak is reset first, because loading leaves a higher one behind.
_PROGRAM = """
import pathlib, numpy, onnxruntime
from onnxopt.runtime.memory import resident_bytes, trim_heap
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession("model.onnx", options, ["CPUExecutionProvider"])
feed = dict(numpy.load("feed.npz"))
trim_heap()
pathlib.Path("/proc/self/clear_refs").write_text("5")
before = resident_bytes()[0]
session.run(None, feed)
print(resident_bytes()[1] - before)
"""


def run_mebibytes(model: onnx.ModelProto, feed: Feed) -> float:
    """Runs in onnxruntime at one thread, without our op library."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, Path(folder, "model.onnx"))
        np.savez(Path(folder, "feed.npz"), **feed)  # type: ignore[arg-type]
        return int(subprocess.check_output([sys.executable, "-c", _PROGRAM], cwd=folder)) / MIB

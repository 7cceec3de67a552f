"""Only this package imports onnxruntime, and not before it is first asked to run something."""

import os

# onnxruntime 1.32 starts a thread for telemetry when it is imported. A forked child lacks that
# thread, and would wait for it at its exit for ever.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

"""python run_in_python.py CASES.json: run each model in this Python's onnxruntime, and print JSON."""

import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime


def run(model, feed, **_):
    session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
    arrays = {n: np.array(x["items"], x["dtype"]).reshape(x["shape"]) for n, x in feed.items()}
    return [
        {"dtype": x.dtype.name, "shape": x.shape, "items": x.ravel().tolist()}
        for x in session.run(None, arrays)
    ]


outputs = {}
for name, case in json.loads(Path(sys.argv[1]).read_text()).items():
    try:
        outputs[name] = run(**case)
    except Exception as error:
        outputs[name] = str(error)
print(json.dumps({"version": onnxruntime.__version__, "outputs": outputs}))

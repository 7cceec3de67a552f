"""A run that is given the least budget that it asks for stays within that budget."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from tests.properties.effort import share_of
from tests.properties.heavy_graphs import random_heavy_graph

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

# It measures as `onnxopt run` does, but runs twice, since the first run may leave memory behind.
TWO_RUNS = """
import json, sys
import onnxruntime
from onnxopt import BudgetError, Runner
from onnxopt.runtime.memory import resident_bytes
from onnxopt.storage.arrays import read_arrays

before = resident_bytes()[0]
feed = read_arrays(["feed.npz"])
try:
    runner = Runner("model.onnx", memory_budget=int(sys.argv[1]), threads=int(sys.argv[2]))
    for _ in range(2):
        runner.run(None, feed)
except BudgetError as error:
    print(json.dumps({"least": error.least}))
else:
    print(json.dumps({"peak": resident_bytes()[1] - before}))
"""


def peak_at_least_budget(model, feed, threads):
    """Return the real peak, and each budget that the runner asked for."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        np.savez(Path(folder, "feed.npz"), **feed)
        with pytest.raises(onnxopt.BudgetError) as refusal:
            onnxopt.Runner(path, memory_budget=1, threads=threads).run(None, feed)
        budgets = [refusal.value.least]
        while len(budgets) < 12:
            command = [sys.executable, "-c", TWO_RUNS, str(budgets[-1]), str(threads)]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
            assert done.returncode == 0, done.stderr
            if "peak" in (outcome := json.loads(done.stdout)):
                return outcome["peak"], budgets
            assert outcome["least"] > budgets[-1]
            budgets.append(outcome["least"])
    pytest.fail(f"the runner keeps asking for more: {budgets}")


def test_the_least_budget_bounds_the_real_peak():
    def needs_no_second_try(choices):
        model, feed, calls = random_heavy_graph(choices)
        peak, budgets = peak_at_least_budget(model, feed, choices.choice((1, 2, 4)))
        assert peak <= budgets[-1], calls
        return len(budgets) == 1

    assert share_of(needs_no_second_try, 0.1) > 0.6

"""Show that the built-in check catches planted faults, and what memory it takes on large data."""

import subprocess
import sys

import onnx

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from models.catalogue import MODELS
from models.faults import FAULTS
from onnxopt.common.units import KIB

_FRAME = [1, 3, 2160, 3840]
_PLAIN_RUN = f"""
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {{"x": numpy.ones({_FRAME}, "f")}})
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def bench(board: Scoreboard) -> None:
    _planted(board)
    _one_large_frame(board)
    if not board.models:
        run = tools.run_and_discard(tools.CHECKED, tools.weighty_model())
        board.at_most("Peak MiB of both processes on `external 48` (3 GiB)", run.peak_mib, 1024)


def _planted(board: Scoreboard) -> None:
    tried, missed = 0, 0
    for name in board.chosen(MODELS):
        for fault in FAULTS:
            if fault(model := onnx.load(path := MODELS[name].path())):
                with tools.scratch() as folder:
                    onnx.save(model, folder / "changed.onnx")
                    found = onnxopt.verify(path, folder / "changed.onnx")
                print(f"{name}, {fault.__name__}: {found.verdict} at {found.node}", file=sys.stderr)
                tried, missed = tried + 1, missed + (found.verdict != "differ")
    board.at_most(f"Planted changes that `verify` misses, of {tried}", missed, 0)


def _one_large_frame(board: Scoreboard) -> None:
    """The tensors of a 4K frame outweigh all else, so any copy that the check holds shows."""
    text = f"g (float{_FRAME} x) => (float{_FRAME} y) {{ y = Relu(x) }}"
    with tools.scratch() as folder:
        header = '<ir_version: 10, opset_import: ["": 18]>'
        onnx.save(onnx.parser.parse_model(f"{header} {text}"), model := folder / "in.onnx")
        plain = int(subprocess.check_output([sys.executable, "-c", _PLAIN_RUN, model])) * KIB
        run = tools.run_and_discard(tools.CHECKED, model)
    what = "Memory of both processes over one plain run's, on a 4K frame"
    board.at_most(what, run.if_ok(run.peak / plain), 3)

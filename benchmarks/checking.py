"""What the built-in check costs, and that it raises the right alarms and no others."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import onnx

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from models import stress
from models.catalogue import MODELS
from models.faults import FAULTS
from onnxopt.common.units import KIB, MIB

_LIMIT = 300
_FRAME = [1, 3, 2160, 3840]
_PLAIN_RUN = f"""
import sys, numpy, onnxruntime
onnxruntime.InferenceSession(sys.argv[1]).run(None, {{"x": numpy.ones({_FRAME}, "f")}})
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""


def bench(board: Scoreboard, peers: Sequence[str]) -> None:
    ours = theirs = 0.0
    alarms = 0
    for name, entry in MODELS.items():
        with tools.scratch() as folder:
            flags = ["--json", str(report := folder / "report.json")]
            run = tools.run(tools.CHECKED, entry.path(), folder / "out.onnx", _LIMIT, flags)
            alarms += run.outcome != "ok" or bool(json.loads(report.read_text())["warnings"])
        ours += board.record(name, tools.CHECKED, run).seconds
        if "onnxslim" in peers:
            slim = tools.run_and_discard("onnxslim", entry.path(), _LIMIT)
            theirs += board.record(name, "onnxslim", slim).seconds * (slim.outcome != "failed")
    board.at_most("models that end in a false alarm, or unchecked", alarms, 0)
    if "onnxslim" in peers:
        board.at_most(
            "time with the check over onnxslim's without one",
            ours / theirs if theirs else math.inf,
            0.6,
        )
    planted(board)
    one_large_frame(board)
    larger_than_a_session(board)


def planted(board: Scoreboard) -> None:
    tried, missed = 0, 0
    for name, entry in MODELS.items():
        for fault in FAULTS:
            if fault(model := onnx.load(entry.path())):
                with tools.scratch() as folder:
                    onnx.save(model, folder / "changed.onnx")
                    verdict = onnxopt.verify(entry.path(), folder / "changed.onnx")
                print(f"{name}, {fault.__name__}: {verdict.verdict} at {verdict.node}", flush=True)
                tried, missed = tried + 1, missed + (verdict.verdict != "differ")
    board.at_most(f"planted changes that go unnoticed, of {tried}", missed, 0)


def one_large_frame(board: Scoreboard) -> None:
    """The tensors of a 4K frame outweigh all else, so any copy that the check holds shows."""
    text = f"g (float{_FRAME} x) => (float{_FRAME} y) {{ y = Relu(x) }}"
    with tools.scratch() as folder:
        header = '<ir_version: 10, opset_import: ["": 18]>'
        onnx.save(onnx.parser.parse_model(f"{header} {text}"), model := folder / "in.onnx")
        plain = int(subprocess.check_output([sys.executable, "-c", _PLAIN_RUN, model])) * KIB
        peaks = _peaks_of_check(model)
    for which, peak in (("the larger process", max(peaks)), ("both processes", sum(peaks))):
        board.at_most(f"memory of {which} over a plain run's, on a 4K frame", peak / plain, 3)


def larger_than_a_session(board: Scoreboard) -> None:
    with tools.scratch() as folder:
        stress.external(48, model := folder / "in.onnx")
        total = sum(_peaks_of_check(model)) / MIB
    board.at_most("peak MiB of both processes, checking external 48 (3 GiB)", total, 1024)


def _peaks_of_check(model: Path) -> list[float]:
    """In bytes, of each process of a checked run."""
    command = [sys.executable, *tools.COMMANDS[tools.CHECKED], model, model.with_name("out.onnx")]
    peaks: dict[int, int] = {}
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peaks |= _peaks(process.pid)
            time.sleep(0.02)
    return [*peaks.values()] if process.returncode == 0 and len(peaks) > 1 else [math.inf]


def _peaks(pid: int) -> dict[int, int]:
    """Of a process and its children, so far."""
    try:
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        lines = {int(p): Path(f"/proc/{p}/status").read_text() for p in (str(pid), *children)}
        return {p: int(text.split("VmHWM:")[1].split()[0]) * 1024 for p, text in lines.items()}
    except (OSError, IndexError):  # one has just ended
        return {}

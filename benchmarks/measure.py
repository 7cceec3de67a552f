"""Run a command, and print its wall time and peak memory as JSON: measure.py SECONDS COMMAND...

A child's peak counts its parent's memory at the fork, so this parent is a small process of its own.
"""

import json
import os
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path


def peaks_together(pid: int) -> int:
    """Return the sum of the peaks that a process and its children have had, or 0 if unknown."""
    with suppress(OSError, IndexError):  # one has just ended, or this is not Linux
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        texts = (Path(f"/proc/{each}/status").read_text() for each in (pid, *children))
        return sum(int(text.split("VmHWM:")[1].split()[0]) * 1024 for text in texts)
    return 0


def watch(child: "subprocess.Popen[bytes]", deadline: float, sums: list[int]) -> None:
    while time.perf_counter() < deadline:
        time.sleep(0.02)
        sums.append(peaks_together(child.pid))
    child.kill()


if __name__ == "__main__":
    limit, start, sums = float(sys.argv[1]), time.perf_counter(), list[int]()
    child = subprocess.Popen(sys.argv[2:], stdout=subprocess.DEVNULL)
    threading.Thread(target=watch, args=(child, start + limit, sums), daemon=True).start()
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    peak = max([usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), *sums])
    outcome = "timeout" if seconds >= limit else "failed" if status else "ok"
    print(json.dumps({"outcome": outcome, "seconds": seconds, "peak": peak}))

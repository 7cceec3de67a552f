"""Run a command, and print its wall time and peak memory as JSON: measure.py SECONDS COMMAND...

A child's peak counts its parent's memory at the fork, so this parent is a small process of its own.
"""

import json
import os
import subprocess
import sys
import threading
import time

if __name__ == "__main__":
    limit, start = float(sys.argv[1]), time.perf_counter()
    child = subprocess.Popen(sys.argv[2:], stdout=subprocess.DEVNULL)
    timer = threading.Timer(limit, child.kill)
    timer.start()
    _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    timer.cancel()
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    outcome = "timeout" if seconds >= limit else "failed" if status else "ok"
    print(json.dumps({"outcome": outcome, "seconds": seconds, "peak": peak}))

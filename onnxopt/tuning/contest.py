"""Profile a model, and let models take turns on the same inputs. All this runs in the worker."""

import json
import platform
import re
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.common.options import ONNXRUNTIME, OPENVINO
from onnxopt.runtime.openvino import OpenVinoSession, import_openvino
from onnxopt.runtime.session import BaseSession, as_written, quiet_options

Feed = Mapping[str, Any]
Shape = tuple[int, ...]

FEWEST_ROUNDS, _MOST_ROUNDS = 5, 25
_HOPELESS = 1.25  # times the first contestant's time, in each of the first rounds


@dataclass(frozen=True)
class Runtime:
    """This says how the user will run the model. With 0 `threads`, the runtime decides."""

    threads: int
    openvino: bool = False
    op_libraries: Sequence[str] = ()

    def describe(self) -> tuple[str, str]:
        """Return the name of the CPU, and that of the runtime with its version."""
        name = OPENVINO if self.openvino else ONNXRUNTIME
        package = import_openvino() if self.openvino else import_module(name)
        return cpu_name(), f"{name} {package.__version__.partition('-')[0]}"

    def options(self) -> Any:
        options = quiet_options(our_ops=True, op_libraries=self.op_libraries)
        options.intra_op_num_threads = self.threads
        # The threads of one contestant would otherwise go on spinning in the next one's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        return options

    def load(self, model: Path | bytes) -> Callable[[Feed], float]:
        """Return a function that runs the model and gives the seconds that it took."""
        session: BaseSession | OpenVinoSession
        if self.openvino:
            session = OpenVinoSession(model, threads=self.threads)
        else:
            session = BaseSession(model, self.options())
        # With one thread, CPU time leaves out what other programs take.
        names, clock = [*session.types], _clock(self.threads)

        def run(feed: Feed) -> float:
            own, start = _own(feed, session.inputs), clock()
            session.run(names, own)
            return clock() - start

        return run


def cpu_name() -> str:
    with suppress(OSError):  # on Linux, `platform` tells only the architecture
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.processor() or platform.machine()


def _clock(threads: int) -> Callable[[], float]:
    is_fine = time.get_clock_info("process_time").resolution < 1e-6
    return time.process_time if threads == 1 and is_fine else time.perf_counter


def _own(feed: Feed, types: Mapping[str, str]) -> dict[str, Any]:
    return {
        name: feed[name].astype(np.float16) if kind == "tensor(float16)" else feed[name]
        for name, kind in types.items()
        if name in feed
    }


class Sighting(NamedTuple):
    """This is what a profile shows of one node. The shapes are those of its first run."""

    seconds: float
    inputs: list[Shape]
    outputs: list[Shape]


def profile(runtime: Runtime, model: Path, feed: Feed) -> dict[str, Sighting]:
    """Run a model once as it is written, and return a sighting for the name of each node."""
    found: dict[str, Sighting] = {}
    with tempfile.TemporaryDirectory() as folder:
        options = as_written(runtime.options())
        options.enable_profiling, options.profile_file_prefix = True, str(Path(folder, "profile"))
        session = BaseSession(model, options)
        session.run([*session.types], _own(feed, session.inputs))
        events = json.loads(session.end_profiling().read_bytes())
    for event in (event for event in events if event["name"].endswith("_kernel_time")):
        ports = (event["args"][f"{side}_type_shape"] for side in ("input", "output"))
        shapes = [[tuple(*port.values()) for port in side] for side in ports]
        name = event["name"].removesuffix("_kernel_time")
        first = found.get(name) or Sighting(0, *shapes)
        found[name] = first._replace(seconds=first.seconds + event["dur"] / 1e6)
    return found


class Outcome(NamedTuple):
    """An outcome compares one contestant with the first, on one feed."""

    before: float
    after: float
    is_steady: bool  # whether it was the faster in three rounds of four

    def gains(self, least: float) -> bool:
        """Return whether it saves more than this share of the time, beyond the noise."""
        return self.is_steady and self.after < (1 - least) * self.before

    def keeps_up(self, most: float) -> bool:
        """Return whether it loses at most this share of the time."""
        return self.after <= (1 + most) * self.before


def compete(
    runtime: Runtime, models: Sequence[Path | bytes], feeds: Sequence[Feed], seconds: float
) -> list[dict[int, Outcome]]:
    """Return, for each feed, the outcomes of the models after the first, by their position.

    The rounds on each feed fill about `seconds`. A model that fails or is far slower drops out for
    good. If the first model fails, that is a RunError, or on a later feed the end of the list.
    """
    runs = {0: runtime.load(models[0])}
    for position, model in enumerate(models[1:], 1):
        with suppress(RunError):
            runs[position] = runtime.load(model)
    outcomes: list[dict[int, Outcome]] = []
    for feed in feeds:
        try:
            times = _take_turns(runs, feed, seconds)
        except RunError:
            if outcomes:
                break
            raise
        outcomes.append({n: _outcome(times[0], times[n]) for n in runs if n})
    return outcomes


def _take_turns(
    runs: dict[int, Callable[[Feed], float]], feed: Feed, seconds: float
) -> dict[int, list[float]]:
    for position in [*runs]:  # the first run sets up buffers
        try:
            runs[position](feed)
        except RunError:
            if not position:
                raise
            del runs[position]
    times, end = {position: list[float]() for position in runs}, time.monotonic() + seconds
    for done in range(_MOST_ROUNDS):
        if len(runs) < 2 or (done >= FEWEST_ROUNDS and time.monotonic() > end):
            break
        for position in [*runs][:: -1 if done % 2 else 1]:
            times[position].append(runs[position](feed))
        if done == 2:
            for position in [n for n in runs if min(times[n]) > _HOPELESS * max(times[0][1:])]:
                del runs[position]
    return times


def _outcome(before: list[float], after: list[float]) -> Outcome:
    """Compare round by round, since what slows a machine down mostly lasts for several runs."""
    ratios = [new / max(old, 1e-9) for old, new in zip(before, after, strict=True)]
    _, median, high = statistics.quantiles(ratios, method="inclusive")
    return Outcome(typical := statistics.median(before), typical * median, high < 1)

"""Find out what an optimization has gained, in arithmetic, latency and memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxopt.common.errors import InputError, RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Model
from onnxopt.jagged.linking import has_kernels
from onnxopt.optimizer.transform import Input, Output, Transform
from onnxopt.report.arithmetic import Arithmetic, Observer, count_arithmetic, total
from onnxopt.report.workload import count_without_a_run, describe_total, workload
from onnxopt.runtime.library import find_library

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import ResultCheck

_FEWEST_BYTES, _FEWEST_PRODUCTS = MIB, 10**7
_MOST_BYTES = 200 * MIB  # beyond which timing would take about as long as all the rest


class Gains:
    """This gathers the report's keys `workload`, `arithmetic`, `latency` and `memory`."""

    def __init__(self, transform: Transform, tell: Callable[[str], None]) -> None:
        self._transform, self._tell = transform, tell
        self._workload, self._before = workload({}, "assumed"), Arithmetic({})
        self._after = self._before
        self._measured: dict[str, Any] = {"latency": None, "memory": None}
        self._not_timed: str | None = "the check was turned off"

    @property
    def report(self) -> dict[str, Any]:
        is_observed = self._before.is_observed or self._after.is_observed
        return {
            "workload": {**self._workload, "not_timed": self._not_timed},
            "arithmetic": {
                "before": describe_total(self._before),
                "after": describe_total(self._after),
                "depends_on_values": is_observed,
            },
            **self._measured,
        }

    def count_original(self, source: Input | None) -> None:
        """Count the original without a run. No step may have changed `source` yet."""
        interface = self._transform.interface
        is_whole = not (interface.cuts or interface.slices)
        ir = source.ir if source and is_whole else self._read_original()
        self._workload, self._before = count_without_a_run(ir)

    def count_result(self, output: Output, observe: Observer | None = None) -> None:
        self._after = count_arithmetic(output.source.ir, self._workload["shapes"], observe)

    def measure(self, check: "ResultCheck", output: Output, path: Path) -> None:
        """Count and time both models on the check's main input. `path` holds the result."""
        self._tell("measuring")
        reference = check.reference
        if (trial := reference.main_trial) is None:
            self.count_original(None)
            self.count_result(output)
            self._not_timed = "the check could not run the original"
            return
        shapes = {n: x.shape for n, x in trial.feed.items() if isinstance(x, np.ndarray)}
        source = "feed" if trial.is_user_feed else "check_shape" if reference.requested else None
        self._workload = workload(shapes, source or "generated")
        observe = partial(reference.fetch, self._transform.model, trial)
        self._before = count_arithmetic(self._read_original(), shapes, observe)
        self.count_result(output, partial(reference.fetch, path, trial))
        if not source and (reason := self._reason_to_skip_timing(reference.size, trial.size)):
            self._not_timed = reason
            return
        try:
            our_ops = has_kernels(output.source.ir) and find_library() is not None
            self._measured, self._not_timed = reference.time(path, trial, our_ops), None
        except RunError as error:
            self._not_timed = str(error)

    def _reason_to_skip_timing(self, model_bytes: int, tensor_bytes: int) -> str | None:
        """Return why an input that the user has not chosen is not worth timing, if it is not."""
        before, after = (total(x.amounts.values()) for x in (self._before, self._after))
        if model_bytes + tensor_bytes < _FEWEST_BYTES and before.low < _FEWEST_PRODUCTS:
            return "this is too little work to say much"
        if model_bytes > _MOST_BYTES and (before.low, before.high) == (after.low, after.high):
            return "the arithmetic is the same, and so large a model takes long to load again"
        return None

    def _read_original(self) -> Model:
        """Read the original with all its outputs. With --inputs, only the cut part compares."""
        interface = replace(self._transform.interface, slices={})
        if interface.inputs is None:
            interface = replace(interface, outputs=None)
        try:
            return replace(self._transform, interface=interface).read().ir
        except InputError:  # only the part that --outputs keeps can take the user's sizes
            return self._transform.read().ir

"""Find out what an optimization has gained, in arithmetic, latency and memory."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxopt.common.errors import RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Model
from onnxopt.jagged.linking import has_kernels
from onnxopt.optimizer.transform import Input, Output, Transform
from onnxopt.report.arithmetic import Arithmetic, Observer, count_arithmetic, total
from onnxopt.report.workload import count_without_a_run, describe_total, workload
from onnxopt.runtime.library import find_library

if TYPE_CHECKING:
    from onnxopt.optimizer.checking import ResultCheck

# Below both, a generated input is not timed: the bytes of the model, its inputs and its outputs,
# and the multiply-adds.
_FEWEST_BYTES, _FEWEST_PRODUCTS = MIB, 10**7


class Gains:
    """It gathers the report's keys `workload`, `arithmetic`, `latency` and `memory`."""

    def __init__(self, transform: Transform, tell: Callable[[str], None]) -> None:
        self._transform, self._tell = transform, tell
        self._workload, self._before = workload({}, "assumed"), Arithmetic({})
        self._after = self._before
        self._measured: dict[str, Any] = {"latency": None, "memory": None}
        self._obstacle: str | None = "the check was turned off"

    @property
    def report(self) -> dict[str, Any]:
        is_observed = self._before.is_observed or self._after.is_observed
        return {
            "workload": {**self._workload, "not_timed": self._obstacle},
            "arithmetic": {
                "before": describe_total(self._before),
                "after": describe_total(self._after),
                "depends_on_values": is_observed,
            },
            **self._measured,
        }

    def count_original(self, source: Input | None) -> None:
        """Count the original without a run. No step may have changed `source` yet."""
        is_whole = source is not None and not self._transform.interface.cuts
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
            self._obstacle = "the check could not run the original"
            return
        shapes = {n: x.shape for n, x in trial.feed.items() if isinstance(x, np.ndarray)}
        source = "feed" if trial.is_user_feed else "check_shape" if reference.requested else None
        self._workload = workload(shapes, source or "generated")
        observe = partial(reference.fetch, self._transform.model, trial)
        self._before = count_arithmetic(self._read_original(), shapes, observe)
        self.count_result(output, partial(reference.fetch, path, trial))
        is_small = reference.size + trial.size < _FEWEST_BYTES
        if not source and is_small and total(self._before.amounts.values()).low < _FEWEST_PRODUCTS:
            self._obstacle = "this is too little work to say much"
            return
        try:
            our_ops = has_kernels(output.source.ir) and find_library() is not None
            self._measured, self._obstacle = reference.time(path, trial, our_ops), None
        except RunError as error:
            self._obstacle = str(error)

    def _read_original(self) -> Model:
        """Read the original with all its outputs. With --inputs, only the cut part compares."""
        interface = self._transform.interface
        if interface.inputs is None:
            interface = replace(interface, outputs=None)
        return replace(self._transform, interface=interface).read().ir

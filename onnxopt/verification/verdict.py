"""Define the settings and the verdict of a check. An unchecked run imports only these."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

from onnxopt.common.errors import InputError
from onnxopt.common.options import ONNXRUNTIME, RUNTIMES, Feeds, Paths, Shapes
from onnxopt.common.units import MIB

_SMALL = 16 * MIB


@dataclass(frozen=True)
class Accuracy:
    """This says how close a tensor is to the original's. A figure that has no meaning is None."""

    largest_error: float | None = None
    cosine: float | None = None
    worst_row: float | None = None  # the lowest cosine of a row along the last axis
    top1: float | None = None  # the share of rows with the same largest element, or of equal labels
    # What a floor is held against. Unlike the cosine, it sees a wrong scale, and an offset that a
    # whole row shares cannot raise it. It is never above the cosine where that is positive.
    strict_cosine: float = 1.0
    mismatch: str | None = None  # why there are no figures: another shape, or a new NaN


@dataclass(frozen=True)
class Verdict:
    """A verdict is the outcome of a check, and is true only if the models agree."""

    verdict: Literal["agree", "differ", "not_checked", "skipped"]
    detail: str
    tensor: str | None = None  # the first at which they differ, where that could be found
    node: str | None = None  # that makes it in the second model
    unrun_branches: list[str] = field(default_factory=list)
    # The largest difference of a float, and the largest over its output's scale. Where the models
    # differ, these are of the input that shows it.
    error: float | None = None
    relative_error: float | None = None
    # Of each output, after a lossy step and from `verify`.
    accuracy: dict[str, Accuracy] = field(default_factory=dict)
    inputs: Literal["given", "generated"] | None = None  # on which the accuracy was measured
    min_cosine: float | None = None  # the floor that it was held against
    # How they differ with onnxruntime's own rewrites, where those do not count for the verdict.
    onnxruntime_fault: str | None = None

    def __bool__(self) -> bool:
        return self.verdict == "agree"

    def with_accuracy_of(self, other: "Verdict") -> "Verdict":
        return replace(
            self, accuracy=other.accuracy, inputs=other.inputs, min_cosine=other.min_cosine
        )


@dataclass(frozen=True)
class Settings:
    """These are the options of the check, which `optimize` and `verify` have in common."""

    feed: Feeds | None = None
    rtol: float | None = None
    atol: float | None = None
    op_library: Paths | None = None
    timeout: float | None = None
    check_shape: Shapes | None = None
    min_cosine: float | None = None
    search_time: float | None = None  # in seconds, for the layers to keep in float32
    runtime: str = ONNXRUNTIME

    def __post_init__(self) -> None:
        if self.runtime not in RUNTIMES:
            raise InputError(
                f"--runtime takes onnxruntime, openvino or portable, not {self.runtime!r}"
            )
        for name in ("rtol", "atol", "timeout", "min_cosine", "search_time"):
            number = getattr(self, name)
            if number is not None and not (
                isinstance(number, int | float) and 0 <= number < math.inf
            ):
                raise InputError(f"{name} must be a number from 0 on, not {number!r}")
        if self.min_cosine is not None and self.min_cosine > 1:
            raise InputError(f"min_cosine must be from 0 to 1, not {self.min_cosine!r}")
        if self.timeout == 0:
            raise InputError("timeout must be more than 0 seconds")
        if not isinstance(self.feed, str | os.PathLike | Mapping | list | tuple | None):
            kind = type(self.feed).__name__
            raise InputError(
                f"feed must be a path, a dict of arrays or a list of those, not a {kind}"
            )

    def is_light(self, size: int) -> bool:
        """Return whether a worker can be reused after checking a model of this size."""
        return size < _SMALL and not self.op_library

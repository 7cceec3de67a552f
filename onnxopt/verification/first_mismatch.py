"""Find the first tensor at which two models differ."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxopt.verification import lockstep, model_spec
from onnxopt.verification.compare import Tolerance, difference, is_float
from onnxopt.verification.model_spec import ModelSpec


def first_mismatch(
    a: ModelSpec,
    b: ModelSpec,
    output: str,
    feed: Mapping[str, Any],
    tolerance: Tolerance,
) -> tuple[str, str] | None:
    """Return the first tensor that differs, matched by name, and the node of `b` that makes it."""
    model_spec.unload()

    def side(spec: ModelSpec, label: str) -> lockstep.Side:
        runner = model_spec.runner_for(spec)
        return lockstep.Side(runner, [output], model_spec.feed_in(runner, feed), spec.seeded, label)

    for name, value, expected, found in lockstep.pairs(side(a, "first"), side(b, "second")):
        node = lockstep.maker(value)
        if node and difference(*comparable(expected, found), tolerance):
            return name, repr(node)
    return None


def comparable(expected: Any, found: Any) -> tuple[Any, Any]:
    """Widen `found` if it is a narrower float, since a narrowed tensor keeps its name."""
    floats = all(isinstance(x, np.ndarray) and is_float(x.dtype) for x in (expected, found))
    is_narrower = floats and found.itemsize < expected.itemsize
    return expected, found.astype(expected.dtype) if is_narrower else found

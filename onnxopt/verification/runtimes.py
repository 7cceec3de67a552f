"""Adapt a check to the runtime that will run the result, where that is not onnxruntime."""

from collections.abc import Callable
from dataclasses import replace

from onnxopt.common.options import ONNXRUNTIME, OPENVINO
from onnxopt.verification.openvino import Judge, check_in_openvino
from onnxopt.verification.reference import Candidate, Reference
from onnxopt.verification.verdict import Verdict


def for_runtime(
    reference: Reference,
    result: Candidate,
    in_onnxruntime: Callable[[Candidate], Verdict],
    judge: Judge,
) -> Verdict:
    """Return the verdict of onnxruntime, and then that of OpenVINO if the user has named it.

    Only a result for onnxruntime is kept clear of that runtime's wrong rewrites. Any other is right
    if it agrees once they are turned off.
    """
    verdict, runtime = in_onnxruntime(result), reference.settings.runtime
    if verdict.verdict == "differ" and runtime != ONNXRUNTIME:
        fault, verdict = verdict.detail, in_onnxruntime(result._replace(literal=True))
        if verdict.verdict != "differ":
            detail = f"{verdict.detail}; only with onnxruntime's graph optimizations turned off"
            verdict = replace(verdict, detail=detail, onnxruntime_fault=fault)
    if verdict.verdict == "differ" or runtime != OPENVINO:
        return verdict
    return check_in_openvino(reference, result, verdict, judge)

"""Shorten the exporter's errors, which bury their cause under pages of advice."""

import re
import traceback
from collections.abc import Iterator

import torch

from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.common.text import one_line

_ADVICE = "write it in other ops, or pass its translation in custom_translation_table"


def explain(error: BaseException) -> OnnxoptError | None:
    """Return a short error if one of ours or a single op is the cause of the exporter's."""
    causes = list(_causes(error))
    for cause in causes:
        if isinstance(cause, OnnxoptError):
            return type(cause)(*cause.args)
        if found := re.match(r"No ONNX function found for <\w+\(op='([\w.]+)'", str(cause)):
            return InputError(f"the op {found[1]} has no translation to ONNX; {_ADVICE}")
    for frame, _ in traceback.walk_tb(causes[-1].__traceback__):
        called = frame.f_locals.get("self")
        if isinstance(called, torch._ops.OpOverloadPacket) and not str(called).startswith("aten."):
            reason = one_line(causes[-1]).split(". ")[0]
            return InputError(f"PyTorch cannot trace the op {called}: {reason}")
    return None


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__

"""Refuse options of optimize() that contradict each other, or have nothing to work on."""

from onnxopt.common.errors import InputError
from onnxopt.common.options import ONNXRUNTIME
from onnxopt.optimizer import schedule
from onnxopt.report.provenance import Arguments


def check_conflicts(arguments: Arguments) -> None:
    """Raise InputError for the first such option among those that are not at their defaults."""
    option = arguments.get
    float16 = bool(option("float16") or option("float16_io"))
    if option("custom_ops") and (runtime := option("runtime", ONNXRUNTIME)) != ONNXRUNTIME:
        raise InputError(
            f"only onnxruntime has kernels for --custom-ops, and --runtime is {runtime}"
        )
    if not option("verify", True):
        runs_the_model = float16 or option("tune")
        if option("require_verified") or (option("feed") and not runs_the_model):
            raise InputError("--no-verify leaves nothing for --require-verified or --feed to do")
        if option("check_shape") and not runs_the_model:
            raise InputError("--no-verify leaves nothing for --check-shape to do")
    _check_precision(arguments, float16)
    if "unpad" in arguments and option("exact"):
        raise InputError("--unpad changes rounding, so --exact rules it out")
    if "unpad" in arguments and option("require_static"):
        raise InputError("--unpad makes sizes depend on the mask, so --require-static rules it out")


def _check_precision(arguments: Arguments, float16: bool) -> None:
    """Raise InputError for options of the lossy steps that have nothing to work on."""
    kind = arguments.get("quantize")
    if kind not in (None, *schedule.QUANTIZE):
        raise InputError(f"--quantize takes int8, int4 or float16, not {kind!r}")
    flag = "--quantize" if kind else "--float16" if float16 else None
    if flag and arguments.get("exact"):
        raise InputError(f"{flag} changes rounding, so --exact rules it out")
    if arguments.get("keep_int8") and kind != "int4":
        raise InputError("--keep-int8 needs --quantize int4")
    if arguments.get("keep_float32") and not flag:
        raise InputError("--keep-float32 needs --float16 or --quantize")
    for name in (name for name in ("min_cosine", "search_time") if name in arguments):
        option = f"--{name.replace('_', '-')}"
        if not flag:
            raise InputError(f"{option} needs --float16 or --quantize")
        if not arguments.get("verify", True):
            raise InputError(f"--no-verify leaves nothing for {option} to do")

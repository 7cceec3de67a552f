"""Check whether two models agree, whichever tools made them."""

from dataclasses import replace

from onnx import TensorProto

from onnxopt.common.errors import InputError
from onnxopt.common.options import ONNXRUNTIME, OPENVINO, Feeds, Paths, Shapes
from onnxopt.common.text import listed
from onnxopt.ir.collector import collector_paused
from onnxopt.jagged.linking import has_kernels, take_bodies
from onnxopt.runtime.openvino import require_openvino
from onnxopt.runtime.values import type_name
from onnxopt.storage.files import check_unchanged, suspecting_changes
from onnxopt.storage.reader import ModelSource, read_model
from onnxopt.verification.comparison import Comparison
from onnxopt.verification.floor import accuracy_after, against_floor
from onnxopt.verification.inputs.pairing import suit_both
from onnxopt.verification.inputs.signature import Signature, read_signature
from onnxopt.verification.isolation import worker
from onnxopt.verification.reference import Candidate, Reference
from onnxopt.verification.verdict import Settings, Verdict


def verify(
    a: ModelSource,
    b: ModelSource,
    *,
    feed: Feeds | None = None,
    check_shape: Shapes | None = None,
    trust_dim_names: bool = False,
    rtol: float | None = None,
    atol: float | None = None,
    min_cosine: float | None = None,
    op_library: Paths | None = None,
    timeout: float | None = None,
    runtime: str | None = None,
) -> Verdict:
    """Check whether `b` computes what the original `a` does. Each is a path or a ModelProto.

    The keywords are the flags of `onnxopt verify`. Raises InputError for a file that is no model.
    """
    runtime = ONNXRUNTIME if runtime is None else runtime
    settings = Settings(
        feed, rtol, atol, op_library, timeout, check_shape, min_cosine, runtime=runtime
    )
    if runtime == OPENVINO:
        require_openvino()
    if min_cosine is not None and (rtol, atol) != (None, None):
        raise InputError("--min-cosine judges by the cosine alone, so it takes no --rtol or --atol")
    with collector_paused():
        (first, origin), (second, other) = read_model(a), read_model(b)
        first.trusts_dim_names = trust_dim_names
        portable = all([take_bodies(first), take_bodies(second)])
        ours, theirs = read_signature(first), read_signature(second)
    _allow_float16_ports(ours, theirs)
    if mismatch := _interface_mismatch(ours, theirs):
        return Verdict("differ", mismatch)
    fixed = suit_both(ours, theirs)
    ours.hints.landmarks += theirs.hints.landmarks
    ours.roundings = {name: max(x, theirs.roundings[name]) for name, x in ours.roundings.items()}
    ours.rankings &= theirs.rankings
    size = max(origin.size, other.size)
    files = [*origin, *other]
    with suspecting_changes(files), worker(settings.is_light(size)) as remote:
        reference = Reference(remote, a, size, ours, settings, portable)
        result = Candidate(b, ours.draws == theirs.draws, has_kernels(second))
        if min_cosine is None:
            comparison = Comparison(reference, result)
            verdict, measured = comparison.located(), accuracy_after(reference, result, comparison)
            verdict = replace(verdict.with_accuracy_of(measured), min_cosine=None)
        else:
            verdict = against_floor(reference, result, min_cosine)
    check_unchanged(files)
    if verdict and ours.narrowed:
        remark = f"the second model has float16 in place of float32 at {listed([*ours.narrowed])}"
        verdict = replace(verdict, detail=f"{verdict.detail}; {remark}")
    if verdict and fixed:
        return replace(
            verdict, detail=f"{verdict.detail}; the second model fixes dims of {', '.join(fixed)}"
        )
    return verdict


def _allow_float16_ports(a: Signature, b: Signature) -> None:
    """Let `b` have float16 for float32 inputs and outputs, as after --float16-io."""
    halves = set(b.ports_of(TensorProto.FLOAT16))
    a.narrowed = [name for name in a.ports_of(TensorProto.FLOAT) if name in halves]
    a.hints.takes_large_numbers &= not a.narrowed


def _interface_mismatch(a: Signature, b: Signature) -> str | None:
    """Return how the inputs or outputs differ. The second model may do without an input."""
    types = {info.name: type_name(info.type) for info in a.inputs}
    for info in b.inputs:
        if info.name not in types:
            return f"only the second model needs the input {info.name!r}"
        if type_name(info.type) != types[info.name] and info.name not in a.narrowed:
            return (
                f"input {info.name!r} is a {type_name(info.type)} instead of a {types[info.name]}"
            )
    for name in (*a.outputs, *b.outputs):
        if (name in a.outputs) != (name in b.outputs):
            which = "first" if name in a.outputs else "second"
            return f"only the {which} model has the output {name!r}"
    # Callers such as optimum feed the first cache that comes out to the first that goes in.
    pairs = a.hints.decoder.presents if a.hints.decoder else {}
    for past, present in pairs.items():
        if past in b.dtypes and (past in a.narrowed) != (present in a.narrowed):
            return f"the second model returns {present!r} in another type than it takes {past!r}"
    if _in_step(a, pairs) and not _in_step(b, pairs):
        return "the second model returns its caches in another order than it takes them"
    return None


def _in_step(model: Signature, presents: dict[str, str]) -> bool:
    wanted = [presents[info.name] for info in model.inputs if info.name in presents]
    return wanted == [name for name in model.outputs if name in wanted]

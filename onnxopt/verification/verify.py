"""verify(): do two models, from whichever tools, agree?"""

from dataclasses import replace

from onnx import ValueInfoProto

from onnxopt.common.options import Feeds, Paths, Shapes
from onnxopt.ir.collector import collector_paused
from onnxopt.jagged.linking import has_kernels, take_bodies
from onnxopt.ops.standard import ANONYMOUS, declared_dims
from onnxopt.runtime.values import type_name
from onnxopt.storage.files import check_unchanged, suspecting_changes
from onnxopt.storage.reader import ModelSource, read_model
from onnxopt.verification.check import Checker
from onnxopt.verification.inputs.signature import Signature, read_signature
from onnxopt.verification.inputs.tables import rows_that_differ
from onnxopt.verification.isolation import worker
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
    op_library: Paths | None = None,
    timeout: float | None = None,
) -> Verdict:
    """Whether `b` computes what `a`, the original, does. Each is a path or a ModelProto.

    The keywords are the flags of `onnxopt verify`. Raises InputError for a file that is no model.
    """
    settings = Settings(feed, rtol, atol, op_library, timeout, check_shape)
    with collector_paused():
        (first, origin), (second, other) = read_model(a), read_model(b)
        first.trusts_dim_names = trust_dim_names
        portable = all([take_bodies(first), take_bodies(second)])
        ours, theirs = read_signature(first), read_signature(second)
    if mismatch := _mismatch(ours, theirs):
        return Verdict("differ", mismatch)
    fixed = _fix_dims(ours, theirs)
    ours.hints.rows = rows_that_differ(ours.hints.roles, theirs.hints.roles)
    signature = replace(ours, rounding=max(ours.rounding, theirs.rounding))
    size = max(origin.size, other.size)
    files = [*origin, *other]
    with suspecting_changes(files), worker(settings.is_light(size)) as remote:
        checker = Checker(remote, a, size, signature, settings, portable=portable)
        verdict = checker.judge(b, ours.draws == theirs.draws, has_kernels(second))
        verdict = checker.located(verdict, b)
    check_unchanged(files)
    if verdict and fixed:
        return replace(
            verdict, detail=f"{verdict.detail}; the second model fixes dims of {', '.join(fixed)}"
        )
    return verdict


def _mismatch(a: Signature, b: Signature) -> str | None:
    """An input that the second model does without is no difference."""
    types = {info.name: type_name(info.type) for info in a.inputs}
    for info in b.inputs:
        if info.name not in types:
            return f"only the second model needs the input {info.name!r}"
        if type_name(info.type) != types[info.name]:
            return (
                f"input {info.name!r} is a {type_name(info.type)} instead of a {types[info.name]}"
            )
    for name in (*a.outputs, *b.outputs):
        if (name in a.outputs) != (name in b.outputs):
            which = "first" if name in a.outputs else "second"
            return f"only the {which} model has the output {name!r}"
    return None


def _fix_dims(a: Signature, b: Signature) -> list[str]:
    """Take over the sizes that only the second model fixes. Returns the inputs that have such."""
    theirs, fixed, named = {info.name: info for info in b.inputs}, dict[str, None](), {}
    for info in a.inputs:
        other = theirs.get(info.name, ValueInfoProto()).type
        if not info.type.tensor_type.HasField("shape") and other.tensor_type.HasField("shape"):
            info.type.CopyFrom(other)
        for dim, size in zip(declared_dims(info.type), declared_dims(other), strict=False):
            if size.dim_value > 0 and dim.dim_value <= 0:
                named[dim.dim_param], fixed[info.name] = size.dim_value, None
                dim.dim_value = size.dim_value
    for dim in (dim for info in a.inputs for dim in declared_dims(info.type)):
        if dim.dim_param not in ANONYMOUS and dim.dim_param in named:
            dim.dim_value = named[dim.dim_param]
    return list(fixed)

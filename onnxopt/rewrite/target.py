"""Describe what the result must be fit for, as plain data."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from onnxopt.common.options import ONNXRUNTIME
from onnxopt.ir.schemas import MICROSOFT, NEWEST_OPSET, is_onnxruntimes_own


@dataclass(frozen=True)
class Target:
    """A target holds what the user wants of the result, beyond its inputs and outputs."""

    opset: int | None = None  # if the user has asked for one, and so for its ops
    custom_ops: bool = False  # whether rules may bring in our own ops
    avoid_ops: frozenset[str] = frozenset()
    require_static: bool = False
    float16: bool = False
    keep_float32: frozenset[str] = frozenset()
    exact: bool = False  # whether results must stay the same bit for bit
    # The ops that the runtime has for fewer dtypes than ONNX allows, with those that it has.
    kernel_dtypes: Mapping[str, Collection[int]] = field(default_factory=dict)
    # The ops that the runtime computes otherwise than their written-out forms in some corner.
    opt_in_ops: Collection[str] = ()
    unpad: str | None = None  # the name of the mask whose padding need not be computed
    float16_io: bool = False  # whether float32 inputs and outputs become float16
    quantize: str | None = None  # the kind of numbers that weights are stored in
    keep_int8: frozenset[str] = frozenset()
    max_rank: int | None = None
    runtime: str = ONNXRUNTIME  # that will run the result

    @property
    def is_for_onnxruntime(self) -> bool:
        """Return whether the result may take forms that serve only that runtime."""
        return self.runtime == ONNXRUNTIME

    @property
    def may_be_refused(self) -> bool:
        """Return whether more than the opset is asked for that a result may fail to meet."""
        limits = (self.avoid_ops, self.require_static, self.max_rank, self.quantize, self.unpad)
        return any(limits) or not self.is_for_onnxruntime

    def avoids(self, op: str, opset: int = NEWEST_OPSET) -> bool:
        """Return whether --avoid-ops names the op, with or without its domain, or that domain."""
        if not self.avoid_ops:
            return False
        domain, _, name = op.rpartition("::")
        owner = MICROSOFT if is_onnxruntimes_own(op, opset) else domain
        return not self.avoid_ops.isdisjoint((op, name, domain, owner))

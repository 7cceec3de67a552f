"""Translate PyTorch's pooled lookups."""

from collections.abc import Sequence
from importlib import import_module

from onnx import TensorProto

from onnxopt.jagged.schemas import EMBEDDING_BAG, MODES
from onnxopt.torch_export.emitting import INT64, Tensor, exporter_op, op, translates, unused


@translates(
    "aten.embedding_bag.default",
    "aten.embedding_bag.padding_idx",
    "aten._embedding_bag.default",
    "aten._embedding_bag_forward_only.default",
)
def _embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    sparse: bool = False,
    per_sample_weights: Tensor = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Sequence[Tensor]:
    weights = per_sample_weights
    if weight.dtype not in (TensorProto.FLOAT, TensorProto.FLOAT16):  # we have no kernel
        core = import_module("onnxscript.function_libs.torch_lib.ops.core")
        padding = None if padding_idx is None or padding_idx < 0 else padding_idx
        found: Sequence[Tensor] = core.aten_embedding_bag_padding_idx(
            weight, indices, offsets, False, mode, False, weights, include_last_offset, padding
        )
        return found
    weights = None if weights is None else op.CastLike(weights, weight)
    if not include_last_offset:
        offsets = op.Concat(offsets, op.CastLike(op.Shape(indices), offsets), axis=0)
    if padding_idx is not None and padding_idx >= 0:  # torch passes -1 for no padding
        kept = op.Not(op.Equal(indices, padding_idx))
        offsets = op.Gather(op.CumSum(op.Pad(op.Cast(kept, to=INT64), [1, 0]), 0), offsets)
        indices = op.Compress(indices, kept, axis=0)
        weights = None if weights is None else op.Compress(weights, kept, axis=0)
    pooled = exporter_op(EMBEDDING_BAG, 1)(weight, indices, offsets, weights, mode=MODES[mode])
    return [pooled, unused(), unused(), unused()]  # the others serve the backward pass

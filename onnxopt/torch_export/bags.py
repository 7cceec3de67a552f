"""Translate PyTorch's pooled lookups, and give PyTorch an op for BatchedEmbeddingBag."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from onnx import TensorProto

from onnxopt.jagged.schemas import (
    BATCHED_BAG,
    EMBEDDING_BAG,
    FIRST_TABLE,
    MODES,
    ROW_HEADER,
    Layout,
)
from onnxopt.jagged.writing import INT64
from onnxopt.torch_export.emitting import Tensor, exporter_op, op, translates, unused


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


# This op can only be traced, since it has no kernel in PyTorch.
torch.library.define(
    "onnxopt::batched_bag",
    "(Tensor indices, Tensor offsets, Tensor? weights, Tensor[] rows,"
    " int key_count, int[] keys, int[] tables, int[] modes, int[] bits) -> Tensor",
)


@torch.library.register_fake("onnxopt::batched_bag")  # type: ignore[untyped-decorator]
def _batched_bag_shape(
    indices: Any, offsets: Any, weights: Any, rows: Sequence[Any], *attributes: Any
) -> Any:
    layout = Layout(*attributes)
    widths = [
        table.shape[1] if bits > 8 else (table.shape[1] - ROW_HEADER) * 8 // bits
        for table, bits in zip(rows, layout.bits, strict=True)
    ]
    shape = (offsets.shape[0] - 1) // layout.key_count, sum(widths[i] for i in layout.tables)
    return indices.new_empty(shape, dtype=torch.float32)


@translates("onnxopt.batched_bag.default")
def _batched_bag(
    indices: Tensor, offsets: Tensor, weights: Tensor, rows: Sequence[Tensor], *attributes: Any
) -> Tensor:
    emit = exporter_op(BATCHED_BAG, 1)
    pooled = emit(indices, offsets, weights, **Layout(*attributes)._asdict())
    node = pooled.producer()  # the exporter mishandles variadic inputs that follow others
    node.resize_inputs(FIRST_TABLE + len(rows))
    for position, table in enumerate(rows, FIRST_TABLE):
        node.replace_input_with(position, table)
    return pooled

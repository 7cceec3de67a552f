"""Translate FBGEMM's ops that reorder lists, rows and columns."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from onnxscript import ir

from onnxopt.common.errors import InputError
from onnxopt.jagged.schemas import DOMAIN, INDEX_SELECT, PERMUTE, Op
from onnxopt.jagged.writing import END, INT64
from onnxopt.torch_export.emitting import Size, Tensor, exporter_op, op, translates, unused, vector


def _move(
    ours: Op, indices: Tensor, lengths: Tensor, values: Tensor, weights: Tensor, total: Size
) -> list[Tensor]:
    """Emit a permuting op, with FBGEMM's total if that is known without reading any data.

    TorchRec sums its total from the lengths. That waits for the device just as our op does, and
    takes two more nodes for each key.
    """
    inputs = {"weights": weights}
    if total is not None and _follows_from_shapes(total):
        inputs["total"] = vector(total)
    optional = [inputs.get(name) for name in ours.inputs[3:]]
    emit = exporter_op(ours, 2 + (weights is not None))
    return list(emit(indices, lengths, values, *optional))


def _follows_from_shapes(size: Size) -> bool:
    pending = [] if isinstance(size, int) else [size]
    seen = set()
    while pending:
        node = pending.pop().producer()
        if node is None:
            return False
        if node not in seen and node.op_type not in ("Shape", "Size"):
            seen.add(node)
            pending += [value for value in node.inputs if value is not None]
    return True


def add_totals(model: Any) -> None:
    """Give each permute that takes every key once the number of its values as `total`."""
    if model.opset_imports[""] < 15:  # Shape has no `end` yet
        return
    slot = PERMUTE.inputs.index("total")
    for node in list(ir.traversal.RecursiveGraphIterator(model.graph)):
        if (node.domain, node.op_type) != (DOMAIN, PERMUTE.name) or any(node.inputs[slot - 1 :]):
            continue
        permute, lengths, values = node.inputs[:3]
        order = ir.convenience.get_const_tensor(permute)
        if order is None or lengths.shape is None or lengths.shape[0] != order.size:
            continue
        if sorted(order.numpy().tolist()) == list(range(order.size)):
            count = ir.node("Shape", [values], {"end": 1}, name=f"{node.name}_total")
            count.outputs[0].name = f"{node.outputs[1].name}_total"
            node.prepend(count)
            node.resize_inputs(slot + 1)
            node.replace_input_with(slot, count.outputs[0])


@translates("fbgemm.permute_1D_sparse_data.default", "fbgemm.permute_2D_sparse_data.default")
def _permute(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor = None,
    permuted_lengths_sum: Size = None,
) -> Sequence[Tensor]:
    return [*_move(PERMUTE, permute, lengths, values, weights, permuted_lengths_sum), unused()][:3]


@translates("fbgemm.permute_2D_sparse_data_input1D.default")
def _permute_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: Size,
    weights: Tensor = None,
    permuted_lengths_sum: Size = None,
) -> Sequence[Tensor]:
    by_key = op.Reshape(lengths, vector(-1, stride))
    lengths, *others = _permute(permute, by_key, values, weights, permuted_lengths_sum)
    return [op.Reshape(lengths, [-1]), *others]


@translates("fbgemm.keyed_jagged_index_select_dim1.default")
def _select_samples(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: Size,
    weights: Tensor = None,
    selected_lengths_sum: Size = None,
) -> Sequence[Tensor]:
    by_key = op.Reshape(lengths, vector(-1, batch_size))
    moved = _move(INDEX_SELECT, indices, by_key, values, weights, selected_lengths_sum)
    return [moved[1], op.Reshape(moved[0], [-1]), *moved[2:]]


@translates("fbgemm.jagged_index_select.default")
def _select_lists(
    values: Tensor, lengths: Tensor, indices: Tensor, num_dense_output_rows: Size = None
) -> Sequence[Tensor]:
    return _move(PERMUTE, indices, lengths, values, None, num_dense_output_rows)[::-1]


@translates("fbgemm.jagged_index_select_2d_forward_v2.default")
def _select_lists_by_ends(
    values: Tensor,
    indices: Tensor,
    input_offsets: Tensor,
    output_offsets: Tensor,
    num_dense_output_rows: Size = None,
) -> Tensor:
    """Select lists whose offsets lack the leading 0."""
    starts = op.Slice(op.Pad(input_offsets, [1, 0]), [0], [-1])
    return _select_lists(values, op.Sub(input_offsets, starts), indices, num_dense_output_rows)[0]


@translates("fbgemm.group_index_select_dim0_gpu_impl.default")
def _select_in_each(inputs: Sequence[Tensor], group_size: int) -> Sequence[Tensor]:
    """Gather by a variable batch's `inverse_indices`. The last two results are for training."""
    pairs = zip(inputs[:group_size], inputs[group_size:], strict=True)
    return [*(op.Gather(x, indices) for indices, x in pairs), unused(), unused()]


@translates("fbgemm.permute_pooled_embs.default", "fbgemm.permute_pooled_embs_auto_grad.default")
def _permute_columns(
    pooled_embs: Tensor,
    offset_dim_list: Tensor,
    permute_list: Tensor,
    inv_offset_dim_list: Tensor,
    inv_permute_list: Tensor,
) -> Tensor:
    offsets = op.Cast(offset_dim_list, to=INT64)
    starts = op.Gather(offsets, permute_list)
    ends = op.Gather(op.Slice(offsets, [1], [END]), permute_list)
    return _blocks(pooled_embs, starts, ends, permute_list.shape[0])


def _blocks(x: Tensor, starts: Tensor, ends: Tensor, count: int) -> Tensor:
    """Join blocks of columns. TorchRec's bounds are constants, so their Gathers fold."""
    bounds = ((op.Gather(starts, [i]), op.Gather(ends, [i])) for i in range(count))
    return op.Concat(*(op.Slice(x, start, end, [1]) for start, end in bounds), axis=1)


@translates("fbgemm.kt_regroup_arguments.default")
def _regrouping_plan(
    embs: Tensor,
    keys: Sequence[Sequence[str]],
    lengths: Sequence[Sequence[int]],
    groups: Sequence[Sequence[str]],
) -> Sequence[Tensor]:
    """Let FBGEMM work out the plan for `permute_multi_embedding` now, and store it."""
    plan = torch.ops.fbgemm.kt_regroup_arguments(torch.empty(1, 1), keys, lengths, groups)
    stored = [op.Constant(value=ir.tensor(tensor.numpy())) for tensor in plan[:3]]
    return [*stored, op.SequenceConstruct(*(op.Constant(value_int=size) for size in plan[3]))]


@translates(
    "fbgemm.permute_multi_embedding.default", "fbgemm.permute_multi_embedding_function.default"
)
def _regroup(
    pooled_embs: Sequence[Tensor],
    permutes: Tensor,
    in_shapes: Tensor,
    out_shapes: Tensor,
    out_lengths: Sequence[int],
    reverse: bool = False,
) -> Sequence[Tensor]:
    """Follow a plan, which lists the blocks of columns in the order of the results.

    Its columns 0, 2 and 4 are a block's input, its start in that input, and its width.
    """
    if reverse:
        raise InputError("the op fbgemm.permute_multi_embedding is translated only forwards")
    plan = op.Cast(permutes, to=INT64)
    source, start, width = (op.Gather(plan, column, axis=1) for column in (0, 2, 4))
    bases = op.CumSum(op.Cast(in_shapes, to=INT64), 0, exclusive=1)
    starts = op.Add(op.Gather(bases, source), start)
    whole = op.Concat(*pooled_embs, axis=1)
    joined = _blocks(whole, starts, op.Add(starts, width), permutes.shape[0])
    bounds = pairwise(accumulate(out_lengths, initial=0))
    return [op.Slice(joined, [first], [last], [1]) for first, last in bounds]

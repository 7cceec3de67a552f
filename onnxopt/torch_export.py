"""Export PyTorch and TorchRec models to our ops. docs/torchrec.md is the guide.

No other module imports torch.
"""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any

from onnx import TensorProto, defs, helper

from onnxopt.common.errors import InputError, OnnxoptError
from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import (
    DOMAIN,
    EMBEDDING_BAG,
    INDEX_SELECT,
    MODES,
    MOVABLE,
    OPS,
    PERMUTE,
    VERSION,
    Op,
    is_ours,
)

__all__ = ["export", "translation_table"]

try:
    import onnxscript
    import torch
    from onnxscript import ir
    from onnxscript import opset18 as op  # the exporter converts it to the opset asked for
except ImportError as error:
    raise OnnxoptError(f"{error}; exporting needs `pip install 'onnxopt[torch]'`") from error

Tensor = Any  # the exporter's symbolic tensor
_INT64 = TensorProto.INT64
_DTYPES = [f"tensor({dtype_name(dtype)})" for dtype in MOVABLE]


def translation_table() -> dict[Any, Callable[..., Any]]:
    """Return the `custom_translation_table` for `torch.onnx.export(dynamo=True)`.

    That exporter drops all local functions, so its file needs our op library until
    `onnxopt.optimize` has added them. `export` writes them at once.
    """
    with suppress(ImportError):  # importing registers FBGEMM's ops, if it is installed
        import_module("fbgemm_gpu")
    table = {}
    for name, translate in _TRANSLATIONS.items():
        namespace, packet, overload = name.split(".")
        with suppress(AttributeError):
            table[getattr(getattr(getattr(torch.ops, namespace), packet), overload)] = translate
    return table


def export(
    model: Any,
    args: tuple[Any, ...],
    f: str | os.PathLike[str],
    *,
    external_data: bool = True,
    custom_translation_table: dict[Any, Callable[..., Any]] | None = None,
    **keywords: Any,
) -> None:
    """Call `torch.onnx.export` with our translations. The file also runs without our library."""
    saving = {
        "include_initializers": keywords.get("export_params", True),
        "keep_initializers_as_inputs": keywords.get("keep_initializers_as_inputs", False),
    }
    if not keywords.pop("dynamo", True):
        raise InputError("only the dynamo exporter takes translations; leave out dynamo=False")
    table = {**translation_table(), **(custom_translation_table or {})}
    program = torch.onnx.export(
        model, args, dynamo=True, custom_translation_table=table, **keywords
    )
    _add_bodies(program.model)
    program.save(f, external_data=external_data, **saving)


def _add_bodies(model: Any) -> None:
    """Do what `jagged.add_bodies` does in the exporter's IR, so that no weight is copied."""
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        if is_ours(node.domain, node.op_type):
            ours, proto = OPS[node.op_type], ir.serde.serialize_node(node)
            variant = ours.variant(proto, proto.input, proto.output, node.name)
            node.overload = bodies.overload(variant)
            if node.op_identifier() not in model.functions:
                function = bodies.function(ours, variant, model.opset_imports[""])
                model.functions[node.op_identifier()] = ir.serde.deserialize_function(function)
                model.ir_version = max(model.ir_version, bodies.IR_VERSION)


@cache
def _exporter_op(ours: Op, results: int) -> Any:
    """Return one of our ops as the exporter calls it, from a schema with `results` outputs."""
    formal = defs.OpSchema.FormalParameter
    optional = defs.OpSchema.FormalParameterOption.Optional
    outputs = [f"result{position}" for position in range(results)]
    schema = defs.OpSchema(
        ours.name,
        DOMAIN,
        VERSION,
        inputs=[formal(name, name.upper(), param_option=optional) for name in ours.inputs],
        outputs=[formal(name, name.upper()) for name in outputs],
        type_constraints=[(name.upper(), _DTYPES, "") for name in (*ours.inputs, *outputs)],
        attributes=[defs.OpSchema.Attribute("mode", helper.make_attribute("mode", "sum"))]
        * (ours is EMBEDDING_BAG),
    )
    return onnxscript.values.Op(onnxscript.values.Opset(DOMAIN, VERSION), ours.name, schema)


def _move(
    ours: Op, indices: Tensor, lengths: Tensor, values: Tensor, weights: Tensor
) -> list[Tensor]:
    """Emit a permuting op without FBGEMM's total, for which TorchRec waits just as our op does."""
    return list(_exporter_op(ours, 2 + (weights is not None))(indices, lengths, values, weights))


def _unused() -> Tensor:
    """Return a placeholder, since the exporter wants a tensor for every output of torch's op."""
    return op.Constant(value_floats=[0.0])


def _vector(*sizes: Any) -> Tensor:
    """Return a vector of these integers, each of which is a number or a scalar tensor."""
    parts = [
        op.Constant(value_ints=[size]) if isinstance(size, int) else op.Reshape(size, [1])
        for size in sizes
    ]
    return op.Concat(*parts, axis=0)


def _permute(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    weights: Tensor = None,
    permuted_lengths_sum: Any = None,
) -> Sequence[Tensor]:
    return [*_move(PERMUTE, permute, lengths, values, weights), _unused()][:3]


def _permute_flat(
    permute: Tensor,
    lengths: Tensor,
    values: Tensor,
    stride: Any,
    weights: Tensor = None,
    permuted_lengths_sum: Any = None,
) -> Sequence[Tensor]:
    lengths, *others = _permute(permute, op.Reshape(lengths, _vector(-1, stride)), values, weights)
    return [op.Reshape(lengths, [-1]), *others]


def _select_samples(
    values: Tensor,
    lengths: Tensor,
    offsets: Tensor,
    indices: Tensor,
    batch_size: Any,
    weights: Tensor = None,
    selected_lengths_sum: Any = None,
) -> Sequence[Tensor]:
    by_key = op.Reshape(lengths, _vector(-1, batch_size))
    lengths, values, *others = _move(INDEX_SELECT, indices, by_key, values, weights)
    return [values, op.Reshape(lengths, [-1]), *others]


def _complete_cumsum(t_in: Tensor) -> Tensor:
    """Return the cumulative sums along the last axis, with a 0 in front."""
    rank = len(t_in.shape)
    return op.CumSum(op.Pad(t_in, [0] * (rank - 1) + [1] + [0] * rank), rank - 1)


def _exclusive_cumsum(t_in: Tensor) -> Tensor:
    return op.Reshape(op.CumSum(op.Reshape(t_in, [-1]), 0, exclusive=1), op.Shape(t_in))


def _inclusive_cumsum(t_in: Tensor) -> Tensor:
    return op.Reshape(op.CumSum(op.Reshape(t_in, [-1]), 0), op.Shape(t_in))


def _select_in_each(inputs: Sequence[Tensor], group_size: int) -> Sequence[Tensor]:
    """Gather by a variable batch's `inverse_indices`. The last two results are for training."""
    pairs = zip(inputs[:group_size], inputs[group_size:], strict=True)
    return [*(op.Gather(x, indices) for indices, x in pairs), _unused(), _unused()]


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
        offsets = op.Gather(op.CumSum(op.Pad(op.Cast(kept, to=_INT64), [1, 0]), 0), offsets)
        indices = op.Compress(indices, kept, axis=0)
        weights = None if weights is None else op.Compress(weights, kept, axis=0)
    pooled = _exporter_op(EMBEDDING_BAG, 1)(weight, indices, offsets, weights, mode=MODES[mode])
    return [pooled, _unused(), _unused(), _unused()]  # the others serve the backward pass


_TRANSLATIONS: dict[str, Callable[..., Any]] = {
    "aten.embedding_bag.default": _embedding_bag,
    "aten.embedding_bag.padding_idx": _embedding_bag,
    "aten._embedding_bag.default": _embedding_bag,
    "aten._embedding_bag_forward_only.default": _embedding_bag,
    "fbgemm.permute_1D_sparse_data.default": _permute,
    "fbgemm.permute_2D_sparse_data.default": _permute,
    "fbgemm.permute_2D_sparse_data_input1D.default": _permute_flat,
    "fbgemm.keyed_jagged_index_select_dim1.default": _select_samples,
    "fbgemm.asynchronous_complete_cumsum.default": _complete_cumsum,
    "fbgemm.asynchronous_exclusive_cumsum.default": _exclusive_cumsum,
    "fbgemm.asynchronous_inclusive_cumsum.default": _inclusive_cumsum,
    "fbgemm.group_index_select_dim0_gpu_impl.default": _select_in_each,
}

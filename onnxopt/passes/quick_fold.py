"""Fold what needs no runtime: views of a tensor, and small shape arithmetic in numpy.

Only what numpy computes exactly as onnxruntime does belongs here. Anything doubtful returns None.
"""

import math
from collections.abc import Callable, Sequence

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Array, Node, Tensor
from onnxopt.ir.constants import SMALL_GROWTH
from onnxopt.ir.schemas import BROADCASTING_OPSET
from onnxopt.ir.tensor import LARGE, bits, numpy_dtype
from onnxopt.ops import groups

Operands = Sequence[Tensor | None]

_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
}


def quick_fold(node: Node, operands: Operands) -> Tensor | None:
    """Return the node's only result if that costs little. A large one is a lazy view."""
    if node.graph.opset < BROADCASTING_OPSET:
        return None
    if len(node.outputs) != 1 or not operands or operands[0] is None:
        return None
    try:
        if (view := _view(node, operands[0], operands)) is not None:
            return view
        if any(t is not None and (t.nbytes >= LARGE or not t.is_numeric) for t in operands):
            return None
        with np.errstate(all="ignore"):
            result = _compute(node, [None if t is None else t.numpy() for t in operands])
    except (IndexError, ValueError, TypeError):  # an invalid node is onnxruntime's to report
        return None
    if result is None or result.nbytes > SMALL_GROWTH:
        return None
    return Tensor.from_array(np.asarray(result), node.graph.model.vault)


def _view(node: Node, data: Tensor, operands: Operands) -> Tensor | None:
    vault = node.graph.model.vault
    if node.op == "Shape":
        dims = data.shape[node.get("start", 0) : node.get("end")]
        return Tensor.from_array(np.array(dims, np.int64), vault)
    if node.op == "Size":
        return Tensor.from_array(np.array(data.size, np.int64), vault)
    if node.op == "Cast" and node.get("to") == data.dtype:
        return data
    if node.op == "Transpose" and data.is_transposable and data.nbytes >= LARGE:
        return data.transposed() if node.get("perm", [1, 0]) == [1, 0] else None
    if node.op in groups.RESHAPING and bits(data.dtype):
        second = operands[1] if len(operands) > 1 else None
        if second is not None and second.dtype != TensorProto.INT64:
            return None
        given = node.get("axes") if second is None else second.numpy().tolist()
        return data.reshaped(_new_shape(node, data.shape, given))
    return None


def _new_shape(node: Node, shape: tuple[int, ...], given: list[int] | None) -> tuple[int, ...]:
    hollow = np.broadcast_to(np.False_, shape)  # numpy checks the arguments, and stores nothing
    if node.op == "Flatten":
        axis = node.get("axis", 1)
        if abs(axis) > len(shape):
            raise ValueError("axis out of range")
        return math.prod(shape[:axis]), math.prod(shape[axis:])
    if node.op == "Squeeze" and given is None:
        return hollow.squeeze().shape
    if given is None or (node.op == "Squeeze" and not given):  # runtimes differ on empty axes
        raise ValueError("no axes")
    if node.op == "Squeeze":
        return hollow.squeeze(tuple(given)).shape
    if node.op == "Unsqueeze":
        return np.expand_dims(hollow, tuple(given)).shape
    if min(given, default=0) < -1:
        raise ValueError("negative size")
    copies = not node.get("allowzero", 0)
    return hollow.reshape([shape[i] if n == 0 and copies else n for i, n in enumerate(given)]).shape


def _compute(node: Node, operands: list[Array | None]) -> Array | None:
    arrays = [array for array in operands if array is not None]
    op, first = node.op, arrays[0]
    if op in groups.BROADCASTING and np.broadcast(*arrays).size > SMALL_GROWTH:
        return None
    if op in _ARITHMETIC or op in ("Div", "Mod"):
        # onnxruntime keeps float32 precision between float16 nodes.
        if first.dtype == np.float16 or any(array.dtype != first.dtype for array in arrays):
            return None
        return _ARITHMETIC[op](*arrays) if op in _ARITHMETIC else _divide(node, *arrays)
    if op == "Cast":
        target = node.get("to")
        plain = (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT, TensorProto.BOOL)
        is_exact = target in plain and first.dtype.kind in "bi"
        return first.astype(numpy_dtype(target)) if is_exact else None
    if op == "Concat":
        return np.concatenate(arrays, node.get("axis"), casting="no")
    if op == "Gather":
        return np.asarray(np.take(first, arrays[1], node.get("axis", 0)))
    if op == "Where" and arrays[1].dtype.kind in "bi":  # onnxruntime's Where loses -0.0
        return np.where(*arrays)
    if op == "Transpose":
        return first.transpose(node.get("perm"))
    if op == "Expand":
        return np.broadcast_to(first, np.broadcast_shapes(first.shape, tuple(arrays[1])))
    if op == "ConstantOfShape":
        fill = node.get("value") or TensorProto(data_type=TensorProto.FLOAT, float_data=[0])
        scalar = Tensor.from_proto(fill, node.graph.model.vault).numpy().reshape(())
        return np.broadcast_to(scalar, tuple(first))
    return None


def _divide(node: Node, dividend: Array, divisor: Array) -> Array | None:
    if dividend.dtype.kind == "f":
        return np.divide(dividend, divisor) if node.op == "Div" else None
    if not divisor.all() or node.get("fmod", 0):
        return None
    if node.op == "Mod":
        return np.asarray(np.mod(dividend, divisor))
    return np.asarray((dividend - np.fmod(dividend, divisor)) // divisor)  # rounds toward zero

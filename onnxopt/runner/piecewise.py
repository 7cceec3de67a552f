"""Run a lookup or a product that reads one large weight, mapping it a piece at a time."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper

from onnxopt.common.errors import RunError
from onnxopt.common.units import MIB
from onnxopt.ir import Array, Tensor, Value
from onnxopt.ir.payload import Strided, Vault
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.runner.reading import content_of, mapped
from onnxopt.runner.sizes import Sizes, bytes_of
from onnxopt.runner.tasks import Task, weight_of
from onnxopt.runtime.memory import empty

_MIN_TABLE, _MIN_MATRIX = 8 * MIB, 32 * MIB
# Touching one byte of a mapping can bring in megabytes around it, so a table is never mapped whole.
_WINDOW = 2 * MIB
_PIECE = 16 * MIB
BAND = 8 * MIB  # of a packed matrix
_PANEL = 16  # columns, which the kernel packs together
_FLOAT = np.dtype(np.float32)
_PER_INDEX = 32  # bytes, to sort the indices

# This runs the `piece_model` on a feed, and writes the result into the array.
Gemm = Callable[[dict[str, Array], Array], None]


def large_weight(task: Task) -> Value | None:
    """Return a large table of a Gather on axis 0, or a product's large float32 right matrix."""
    node = task.node
    if node.op not in ("Gather", "Gemm", "MatMul"):
        return None
    value = task.operands()[node.op != "Gather"]
    if value is None or (tensor := weight_of(value)) is None:
        return None
    if node.op == "Gather":
        fits = node.get("axis", 0) in (0, -len(tensor.shape)) and bits(tensor.dtype) >= 8
        return value if fits and tensor.nbytes >= _MIN_TABLE else None
    fits = (
        tensor.dtype == TensorProto.FLOAT and len(tensor.shape) == 2 and not _is_transposed(task, 0)
    )
    once = task.operands().count(value) == 1
    return value if fits and once and tensor.nbytes >= _MIN_MATRIX else None


def large_tensor(task: Task) -> Tensor:
    """Return the data of the `large_weight`, for a task that has one."""
    value = large_weight(task)
    tensor = None if value is None else weight_of(value)
    assert tensor is not None
    return tensor


def footprint(task: Task, sizes: Sizes, contents: Mapping[Value, Any]) -> tuple[int, int]:
    """Return the bytes of a task's result, and the most that it takes beside that."""
    weight, lookup = large_tensor(task), task.node.op == "Gather"
    operand = task.operands()[lookup]
    assert operand is not None
    size = bytes_of(contents[operand]) if operand in contents else sizes(operand)
    if lookup:
        count, row = 8 * size // (bits(operand.dtype) or 32), weight.nbytes // weight.shape[0]
        return count * row, 2 * max(_WINDOW, row) + _PER_INDEX * count
    depth, columns = _depth_and_columns(task)
    result = size // depth * columns
    # A piece goes with its part of the result, or with a copy of its part of the operand.
    whole = weight.nbytes + (result if _is_transposed(task, 1) else size)
    return result, whole * len(_pieces(task, result)[0]) // weight.shape[0]


def look_up(task: Task, arrays: Mapping[Value, Array]) -> Array:
    """Compute a Gather, taking the rows in ascending order from one window at a time."""
    table, indices = large_tensor(task), content_of(task.node.operand(1), arrays)
    if indices.dtype not in (np.int32, np.int64):
        raise RunError(f"its indices are {indices.dtype}")
    count, wanted = table.shape[0], indices.reshape(-1).astype(np.int64)
    if (outside := wanted[(wanted < -count) | (wanted >= count)]).size:
        raise RunError(f"index {outside[0]} is out of range for {count} rows")
    wanted %= count
    rows = empty((wanted.size, *table.shape[1:]), numpy_dtype(table.dtype))
    order = np.argsort(wanted)
    ascending, step, start = wanted[order], max(1, _WINDOW * count // table.nbytes), 0
    while start < len(order):
        first = int(ascending[start])
        # Repeats are limited too, since they are gathered into a temporary array.
        stop = min(int(ascending.searchsorted(first + step)), start + step)
        window = range(first, int(ascending[stop - 1]) + 1)
        rows[order[start:stop]] = mapped(table, window)[ascending[start:stop] - first]
        start = stop
    return rows.reshape((*indices.shape, *table.shape[1:]))


def piece_model(task: Task) -> bytes:
    """Return a model of y = x @ w + c, which multiplies by one piece of a product's weight."""
    return _gemm(task, "xwc").SerializeToString()


def _gemm(task: Task, operands: str) -> ModelProto:
    alpha, transposed = task.node.get("alpha", 1.0), int(_is_transposed(task, 1))
    node = helper.make_node("Gemm", operands, "y", alpha=alpha, transB=transposed)
    *inputs, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in f"{operands}y")
    graph, opsets = helper.make_graph([node], "product", inputs, [y]), [helper.make_opsetid("", 13)]
    return helper.make_model(graph, ir_version=8, opset_imports=opsets)


def bands(task: Task) -> list[range]:
    """Return the runs of a product's columns that are packed together, if it can be packed."""
    if task.node.op == "Gather":
        return []
    depth, columns = _depth_and_columns(task)
    step = BAND // (4 * depth) // _PANEL * _PANEL
    return [range(at, min(at + step, columns)) for at in range(0, columns, step)] if step else []


def band_model(task: Task, columns: range, vault: Vault) -> ModelProto:
    """Return the skeleton of y = x @ w for some of the columns, whose weight is in `vault`."""
    whole, (depth, width) = large_tensor(task).payload, _depth_and_columns(task)
    if _is_transposed(task, 1):
        shape, line = (len(columns), depth), 4 * depth
        band = Strided(whole, columns.start * line, 1, len(columns) * line, 0)
    else:
        shape = depth, len(columns)
        band = Strided(whole, 4 * columns.start, depth, 4 * len(columns), 4 * width)
    model = _gemm(task, "xw")
    del model.graph.input[1]
    ticket = vault.deposit(band)
    model.graph.initializer.add(name="w", data_type=TensorProto.FLOAT, dims=shape, raw_data=ticket)
    return model


def multiply(
    task: Task, arrays: Mapping[Value, Array], fill: Callable[[Array, Array], None]
) -> Array:
    """Compute a product. `fill` takes the left operand as a matrix, and the result to write."""
    node, left = task.node, task.operands()[0]
    assert left is not None
    x = content_of(left, arrays)
    depth, columns = _depth_and_columns(task)
    if x.shape[-1:] != (depth,) or (node.op == "Gemm" and x.ndim != 2):
        raise RunError(f"cannot multiply {list(x.shape)} by {[depth, columns]}")
    matrix = x.reshape(-1, depth)
    result = empty((len(matrix), columns), _FLOAT)
    if result.size:
        fill(matrix, result)
    if (bias := node.input(2)) is not None and (beta := node.get("beta", 1.0)) != 0:
        summand = content_of(bias, arrays)
        with np.errstate(all="ignore"):
            result += summand if beta == 1 else beta * summand
    return result.reshape((*x.shape[:-1], columns))


def multiply_by_rows(task: Task, gemm: Gemm, matrix: Array, result: Array) -> None:
    """Multiply by runs of the weight's rows, which give summands or, if transposed, columns."""
    weight, zero = large_tensor(task), np.array(-0.0, np.float32)  # -0.0 changes no sum
    for rows in _pieces(task, result.nbytes):
        span = slice(rows.start, rows.stop)
        if _is_transposed(task, 1):
            part = empty((len(matrix), len(rows)), _FLOAT)
            gemm({"x": matrix, "w": mapped(weight, rows), "c": zero}, part)
            result[:, span] = part
        else:  # Gemm starts from a copy of c, so it may add to its own output
            so_far = result if rows.start else zero
            gemm({"x": matrix[:, span], "w": mapped(weight, rows), "c": so_far}, result)


def _depth_and_columns(task: Task) -> tuple[int, int]:
    rows, columns = large_tensor(task).shape
    return (columns, rows) if _is_transposed(task, 1) else (rows, columns)


def _pieces(task: Task, result_bytes: int) -> list[range]:
    """Return the runs of the weight's rows that are mapped together."""
    # Each summand costs a pass over the whole result.
    size = _PIECE if _is_transposed(task, 1) else max(_PIECE, 3 * result_bytes // 2)
    weight = large_tensor(task)
    rows = weight.shape[0]
    step = math.ceil(rows / math.ceil(weight.nbytes / size))
    return [range(first, min(first + step, rows)) for first in range(0, rows, step)]


def _is_transposed(task: Task, position: int) -> bool:
    """Return whether the product transposes the matrix that the task reads at this position."""
    return bool(task.node.get(("transA", "transB")[position])) != (position in task.transposed)

"""Write a node that an older opset cannot take as nodes that it can, still at the newer opset."""

from functools import partial, reduce
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxopt.fitting.lowering.calls import constant_array
from onnxopt.fitting.lowering.changes import WRAPPED
from onnxopt.ir.tensor import numpy_dtype
from onnxopt.jagged.writing import END, INT64, tensor
from onnxopt.ops import groups
from onnxopt.ops.forms import Body, NoFormError, expands
from onnxopt.ops.info import OpInfo
from onnxopt.ops.simpler.choices import ones_like
from onnxopt.ops.simpler.sizes import Size, counting, size_of, with_axes
from onnxopt.ops.sizes import product, reshaped_with_zeros, vector

_ANY = 7  # these forms are written at the opset that the node has


def _require(condition: object) -> None:
    if not condition:
        raise NoFormError("has no form for the older opset")


def _is_integer(body: Body, x: str) -> bool:
    return numpy_dtype(body.dtype(x)).kind in "iu"


def _constant(body: Body, x: str) -> list[Any]:
    array = constant_array(body.operands[x])
    _require(array is not None)
    return list(np.ravel(array).tolist())  # type: ignore[arg-type]


def _size(body: Body, x: str, axis: int) -> str:
    """Write the size of an axis as a vector."""
    if (shape := body.operands[x].shape) is None:
        return body.size(x, axis)
    return vector(body, size_of(body, x, shape, axis))


@expands("Shape", since=_ANY)
def shape(body: Body, x: str, *, start: int = 0, end: int = END) -> str:
    return body.part(body.Shape(x), 0, start, end)


@expands("CastLike", since=_ANY, passes=("saturate", "round_mode"))
def cast_like(body: Body, x: str, like: str, **attributes: Any) -> str:
    return body.Cast(x, to=body.dtype(like), **attributes)


@expands("Hardmax", "LogSoftmax", "Softmax", since=13)
def softmax(body: Body, x: str, *, axis: int = -1) -> str:
    """Swap the axis with the last one."""
    perm = list(range(body.rank(x)))
    _require(perm[axis] != perm[-1])
    perm[axis], perm[-1] = perm[-1], perm[axis]
    return body.Transpose(getattr(body, body.node.op)(body.Transpose(x, perm=perm)), perm=perm)


@expands("Reshape", since=14)
def reshape(body: Body, x: str, target: str, *, allowzero: int = 0) -> str:
    _require(allowzero)
    return reshaped_with_zeros(body, x, target)


@expands("Slice", since=10)
def strided_slice(
    body: Body, x: str, starts: str, ends: str, axes: str = "", steps: str = ""
) -> str:
    """Pick the elements of each axis that has a step by their indices."""
    _require(steps and {*_constant(body, steps)} != {1})
    bounds = [_constant(body, name) for name in (starts, ends, steps)]
    along, y = _constant(body, axes) if axes else range(len(bounds[0])), x
    for axis, start, end, step in zip(along, *bounds, strict=True):
        if step == 1:
            y = body.Slice(y, [start], [end], [axis])
        else:
            size = body.fixed(x, axis)
            _require(step > 0 or (start >= -size and end < 2**31 - 1))  # runtimes differ otherwise
            y = body.Gather(y, list(range(size)[start:end:step]), axis=axis)
    return y


@expands("Slice", since=10)
def fed_slice(body: Body, x: str, starts: str, ends: str, axes: str = "", steps: str = "") -> str:
    """Keep the positions between bounds that are only known at run time."""
    _require(body.opset == 10 and (not steps or {*_constant(body, steps)} == {1}))
    _require(any(constant_array(body.operands[name]) is None for name in (starts, ends)))
    along, y = _constant(body, axes) if axes else range(body.fixed(starts, 0)), x
    for position, axis in enumerate(along):
        places = counting(body, size_of(body, x, body.shape(x), axis))
        start, end = (
            body.Cast(body.Gather(_wrapped(body, x, name, axis), [position]), to=INT64)
            for name in (starts, ends)
        )
        inside = body.And(body.Not(body.Less(places, start)), body.Less(places, end))
        y = body.Compress(y, inside, axis=axis)
    return y


def _wrapped(body: Body, x: str, indices: str, axis: int) -> str:
    """Write indices that count from the front."""
    _require(body.opset <= 11 and body.node.proto.doc_string != WRAPPED)
    dtype = body.dtype(indices)
    size = body.Cast(body.scalar(_size(body, x, axis)), to=dtype)
    is_negative = body.Cast(body.Less(indices, body.constant(0, dtype)), to=dtype)
    return body.Add(indices, body.Mul(is_negative, size))


@expands("Gather", since=9)
def gather(body: Body, x: str, indices: str, *, axis: int = 0) -> str:
    return body.Gather(x, _wrapped(body, x, indices, axis), axis=axis, doc_string=WRAPPED)


@expands("ScatterElements", since=11)
def scatter(body: Body, x: str, indices: str, updates: str, *, axis: int = 0) -> str:
    return body.ScatterElements(
        x, _wrapped(body, x, indices, axis), updates, axis=axis, doc_string=WRAPPED
    )


@expands("GatherElements", since=11)
def gather_elements(body: Body, x: str, indices: str, *, axis: int = 0) -> str:
    """Gather from the flat data, at the flat position of each element."""
    rank, places = body.rank(x), []
    stride: Size = 1
    for each in reversed(range(rank)):
        if each == axis % rank:
            steps = body.Cast(_wrapped(body, x, indices, axis), to=INT64)
        else:
            steps = counting(body, size_of(body, indices, body.shape(indices), each))
            steps = with_axes(body, steps, 1, range(1, rank - each))
        places.append(body.Mul(steps, vector(body, stride)))
        stride = product(body, stride, size_of(body, x, body.shape(x), each))
    return body.Gather(body.Reshape(x, [-1]), body.plus(*places), doc_string=WRAPPED)


@expands("Trilu", since=14)
def trilu(body: Body, x: str, k: str = "", *, upper: int = 1) -> str:
    rows, columns = (body.indices(_size(body, x, axis)) for axis in (-2, -1))
    offsets = body.Sub(columns, body.Unsqueeze(rows, axes=[1]))
    outside = (body.Less if upper else body.Greater)(offsets, k or 0)
    if body.dtype(x) == TensorProto.BOOL:
        return body.And(x, body.Not(outside))
    return body.Where(outside, body.constant(0, body.dtype(x)), x)


@expands("Range", since=11)
def integer_range(body: Body, start: str, limit: str, delta: str) -> str:
    """Count with the positions of a vector of ones."""
    _require(_is_integer(body, start))
    dtype = body.dtype(start)
    start, limit, delta = (body.Cast(x, to=INT64) for x in (start, limit, delta))
    sign = body.Div(delta, body.Abs(delta))
    count = body.Div(body.Sub(body.Add(body.Sub(limit, start), delta), sign), delta)
    ones = body.ConstantOfShape(
        body.Reshape(body.larger(count, 0), [1]), value=tensor([True], TensorProto.BOOL)
    )
    steps = body.Squeeze(body.NonZero(ones), axes=[0])
    return body.Cast(body.Add(body.Mul(steps, delta), start), to=dtype)


@expands("ConstantOfShape", since=9)
def constant_of_shape(body: Body, sizes: str, *, value: TensorProto | None = None) -> str:
    fill = body.Constant(value=tensor([0.0], TensorProto.FLOAT) if value is None else value)
    return body.Expand(body.Squeeze(fill), sizes)


@expands("Max", "Min", since=9)
def integer_extreme(body: Body, first: str, *others: str) -> str:
    _require(_is_integer(body, first))
    for other in others:
        first = (body.larger if body.node.op == "Max" else body.smaller)(first, other)
    return first if others else body.Identity(first)


@expands("Max", "Mean", "Min", since=8)
def broadcast(body: Body, *operands: str) -> str:
    """Multiply each operand with ones of the result's shape."""
    _require(body.opset == 8 and len({body.shape(x) for x in operands}) > 1)
    body.working = body.dtype(operands[0])
    ones = reduce(body.Mul, (ones_like(body, x) for x in operands))
    return str(getattr(body, body.node.op)(*(body.Mul(x, ones) for x in operands)))


@expands("Sum", since=_ANY)
def total(body: Body, first: str, second: str, *others: str) -> str:
    return body.plus(first, second, *others)


@expands("Equal", since=11)
def equal_floats(body: Body, a: str, b: str) -> str:
    _require(numpy_dtype(body.dtype(a)).kind == "f")
    differ = body.Or(body.Less(a, b), body.Greater(a, b))
    return body.Not(body.Or(differ, body.Or(body.IsNaN(a), body.IsNaN(b))))


@expands("IsNaN", since=9)
def is_nan(body: Body, x: str) -> str:
    zero, one = (body.constant(number, body.dtype(x)) for number in (0.0, 1.0))
    return body.Not(body.Or(body.Greater(x, zero), body.Less(x, one)))


@expands("IsInf", since=10)
def is_inf(body: Body, x: str, *, detect_negative: int = 1, detect_positive: int = 1) -> str:
    most, dtype = float(np.finfo(numpy_dtype(body.dtype(x))).max), body.dtype(x)
    above = body.Greater(x, body.constant(most if detect_positive else np.inf, dtype))
    return body.Or(above, body.Less(x, body.constant(-most if detect_negative else -np.inf, dtype)))


@expands("Mod", since=10)
def integer_mod(body: Body, a: str, b: str, *, fmod: int = 0) -> str:
    _require(_is_integer(body, a))
    rest, zero = body.Sub(a, body.Mul(body.Div(a, b), b)), body.constant(0, body.dtype(a))
    if fmod or numpy_dtype(body.dtype(a)).kind == "u":
        return rest
    wrong_sign = body.Or(
        body.And(body.Less(rest, zero), body.Greater(b, zero)),
        body.And(body.Greater(rest, zero), body.Less(b, zero)),
    )
    return body.Add(rest, body.Mul(body.Cast(wrong_sign, to=body.dtype(a)), b))


@expands("Pow", since=12)
def mixed_power(body: Body, x: str, y: str) -> str:
    """Compute in the dtype of the base if that holds the exponent, and else in float64."""
    dtype, exponent = body.dtype(x), constant_array(body.operands[y])
    _require(dtype != INT64 and (dtype != body.dtype(y) or _is_integer(body, x)))
    fits = exponent is not None and (exponent.astype(numpy_dtype(dtype)) == exponent).all()
    common = dtype if fits and not _is_integer(body, x) else TensorProto.DOUBLE
    return body.Cast(body.Pow(body.Cast(x, to=common), body.Cast(y, to=common)), to=dtype)


@expands("ArgMax", "ArgMin", since=12)
def last_extreme(
    body: Body, x: str, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> str:
    """Count the steps from the back to the first extreme of the flipped axis.

    onnxruntime starts from the first element, which wins if it is NaN, and skips any later NaN.
    So a search among floats starts there too, and the ties with that element are found apart.
    """
    _require(select_last_index)
    search = partial(getattr(body, body.node.op), axis=axis, keepdims=keepdims)
    if _is_integer(body, x):
        steps = search(body.part(x, axis, -1, -END, -1))
    else:
        head, rest = body.part(x, axis, 0, 1), body.part(x, axis, -1, 0, -1)
        beyond = search(body.Concat(head, rest, axis=axis))
        ties = (body.Equal(rest, head), body.Not(body.Less(head, head)))
        tied = body.ArgMax(
            body.Concat(*map(body.floats, ties), axis=axis), axis=axis, keepdims=keepdims
        )
        is_beaten = body.Cast(beyond, to=TensorProto.BOOL)
        steps = body.Where(is_beaten, body.Sub(beyond, 1), tied)
    return body.Sub(body.Sub(body.scalar(_size(body, x, axis)), 1), steps)


@expands(*groups.REDUCTIONS, since=13, passes=("keepdims",))
def reduction(
    body: Body, x: str, axes: str = "", *, noop_with_empty_axes: int = 0, **attributes: int
) -> str:
    """Write a reduction over no axis as one over a new axis, and one of booleans as a count."""
    op, is_empty = body.node.op, not axes or body.operands[axes].shape == (0,)
    if noop_with_empty_axes and is_empty:
        return str(getattr(body, op)(body.Unsqueeze(x, axes=[0]), axes=[0], keepdims=0))
    _require(body.dtype(x) == TensorProto.BOOL)
    flip = body.Not if op == "ReduceMin" else body.Identity
    attributes["noop_with_empty_axes"] = noop_with_empty_axes
    count = body.ReduceSum(body.Cast(flip(x), to=INT64), *filter(None, [axes]), **attributes)
    return flip(body.Cast(count, to=TensorProto.BOOL))


@expands("DepthToSpace", since=11)
def depth_to_space(body: Body, x: str, *, blocksize: int, mode: str = "DCR") -> str:
    """Put the channels in the order that the older op expects."""
    _require(mode == "CRD")
    order = np.arange(body.fixed(x, 1)).reshape(-1, blocksize**2).T.reshape(-1)
    return body.DepthToSpace(body.Gather(x, order.tolist(), axis=1), blocksize=blocksize)


@expands("DequantizeLinear", since=13)
def dequantize_along_an_axis(
    body: Body, x: str, scale: str, zero: str = "", *, axis: int = 1
) -> str:
    _require(body.opset == 13 and body.rank(scale) == 1)
    column = [-1] + [1] * (body.rank(x) - 1 - axis % body.rank(x))
    codes = body.floats(x)
    if zero:
        codes = body.Sub(codes, body.Reshape(body.floats(zero), column))
    return body.Mul(codes, body.Reshape(scale, column))


FORMS = [form for form in list(globals().values()) if isinstance(form, OpInfo)]

"""Define the ops whose definitions in ONNX overflow, or lose digits beside a large mean."""

import math
from collections.abc import Callable
from functools import partial

from onnx import FunctionProto, TensorProto

from onnxopt.ir import Node
from onnxopt.ir.arguments import argument
from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged.writing import Writer
from onnxopt.ops.info import OpInfo

_FIRST_OPSET = 9  # of Where
_MVN_EPSILON = 1e-9


Form = Callable[[Node, Writer], list[str] | None]  # which returns the names of the results


def _expands(op: str) -> Callable[[Form], OpInfo]:
    """Make a function the definition of an op, whose operands it calls x, second and third."""

    def expand(form: Form, node: Node) -> FunctionProto | None:
        body = Writer(node.graph.opset)
        if body.opset < _FIRST_OPSET or not node.operand(0).dtype:
            return None
        if (outputs := form(node, body)) is None:
            return None
        inputs = ["x", "second", "third"]
        return FunctionProto(name=op, input=inputs, output=outputs, node=body.nodes)

    return lambda form: OpInfo([op], expand=partial(expand, form))


def _working_dtype(node: Node) -> int:
    """Return the dtype to sum in: float32 for narrow floats, and else float64."""
    dtype = node.operand(0).dtype
    narrow = dtype != TensorProto.DOUBLE and "float" in dtype_name(dtype).lower()
    return TensorProto.FLOAT if narrow else TensorProto.DOUBLE


@_expands("Softplus")
def softplus(node: Node, body: Writer) -> list[str]:
    """Write max(x, 0) + log(exp(-|x|) + 1)."""
    zero, one = (body.constant(number, node.operand(0).dtype) for number in (0.0, 1.0))
    rest = body.Log(body.Add(body.Exp(body.Neg(body.Abs("x"))), one))
    return [body.Add(body.Max("x", zero), rest)]


def _moments(node: Node, body: Writer, axes: list[int]) -> tuple[str, str, str]:
    """Write the mean, what is left of x without it, and the variance."""
    wide = body.Cast("x", to=_working_dtype(node))
    mean = body.ReduceMean(wide, axes=axes)
    centred = body.Sub(wide, mean)
    return mean, centred, body.ReduceMean(body.Mul(centred, centred), axes=axes)


@_expands("LayerNormalization")
def layer_normalization(node: Node, body: Writer) -> list[str] | None:
    x, axis = node.operand(0), node.get("axis", -1)
    if axis >= 0 and x.shape is None:
        return None
    axes = list(range(axis if axis < 0 else axis - len(x.shape or ()), 0))
    mean, centred, variance = _moments(node, body, axes)
    epsilon = body.constant(node.get("epsilon", 1e-5), _working_dtype(node))
    deviation = body.Sqrt(body.Add(variance, epsilon))
    y = body.Mul(body.Cast(body.Div(centred, deviation), to=x.dtype), "second")
    outputs = [body.Add(y, "third") if node.input(2) else y]
    if any(node.outputs[1:]):
        stash = node.get("stash_type", TensorProto.FLOAT)
        outputs += [body.Cast(value, to=stash) for value in (mean, body.Reciprocal(deviation))]
    return outputs


@_expands("MeanVarianceNormalization")
def mean_variance_normalization(node: Node, body: Writer) -> list[str] | None:
    if not (axes := node.get("axes", [0, 2, 3])):
        return None
    _, centred, variance = _moments(node, body, axes)
    deviation = body.Add(body.Sqrt(variance), body.constant(_MVN_EPSILON, _working_dtype(node)))
    return [body.Cast(body.Div(centred, deviation), to=node.operand(0).dtype)]


@_expands("ReduceLogSumExp")
def log_sum_exp(node: Node, body: Writer) -> list[str] | None:
    """Write m + log(sum(exp(x - m))), where m is the maximum, or 0 if that is not finite."""
    axes, keepdims = argument(node, "axes"), node.get("keepdims", 1)
    if node.get("noop_with_empty_axes", 0) and not axes:
        return None if axes is None else [body.Identity("x")]
    along = {"axes": axes or "second"} if axes or axes is None else {}
    dtype = _working_dtype(node)
    wide = body.Cast("x", to=dtype)
    most = body.ReduceMax(wide, **along)
    finite = body.Less(body.Abs(most), body.constant(math.inf, dtype))
    shift = body.Where(finite, most, body.constant(0.0, dtype))
    y = body.Add(shift, body.Log(body.ReduceSum(body.Exp(body.Sub(wide, shift)), **along)))
    if not keepdims:  # unlike Squeeze, this takes empty axes as the op does
        y = body.ReduceSum(y, keepdims=0, **along)
    return [body.Cast(y, to=node.operand(0).dtype)]

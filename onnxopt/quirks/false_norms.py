"""Find the nodes that onnxruntime takes for a normalization, and tell whether they are one."""

from typing import NamedTuple

from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import argument
from onnxopt.ops.facts import fits_into
from onnxopt.ops.indexing import reduced_axes
from onnxopt.rewrite.matching import scalar


def made_by(value: Value | None, *ops: str) -> Node | None:
    """Return the producer if it is one of `ops`, frozen or not, since runtimes do not care."""
    node = None if value is None else value.producer
    return node if node is not None and node.op in ops else None


class _Norm(NamedTuple):
    """This stands for x / Sqrt(mean + epsilon) * scale + bias, with the mean of a power of x."""

    x: Value
    power: Node
    mean: Node
    epsilon: Value
    affine: list[Value]  # the scale, and the bias if there is one


def looks_like_norm(node: Node) -> bool:
    return node.op == "Div" and _as_norm(node) is not None


def is_false_norm(division: Node, came_so: bool) -> bool:
    """Return whether onnxruntime may fuse the nodes wrongly, and would not have in the original.

    A form that `came_so` was fused there too, unless that takes a rank which only we have found.
    """
    if (norm := _as_norm(division)) is None or _is_true_norm(norm):
        return False
    axes = argument(norm.mean, "axes") or ()
    return not came_so or (norm.x.shape is not None and max(axes, default=-1) >= 0)


def _as_norm(division: Node) -> _Norm | None:
    """Match a normalization as onnxruntime does: by the ops, and few of their arguments."""
    root = made_by(division.operand(1), "Sqrt")
    total = root and made_by(root.operand(0), "Add")
    if total is None:
        return None
    inner, epsilon = sorted(total.operands(), key=lambda v: not made_by(v, "ReduceMean"))
    mean = made_by(inner, "ReduceMean")
    power = mean and made_by(mean.operand(0), "Pow")
    if mean is None or power is None:
        return None
    value, affine = division.output, []
    for op in ("Cast", "Mul", "Add"):
        if len(value.uses) == 1 and (reader := value.users()[0]).op == op:
            affine += [other for other in reader.operands() if other is not value]
            value = reader.output
    return _Norm(power.operand(0), power, mean, epsilon, affine) if affine else None


def _is_true_norm(norm: _Norm) -> bool:
    x, axes = norm.x, reduced_axes(norm.mean)
    if x.shape is None or not axes or axes != list(range(axes[0], len(x.shape))):
        return False
    if not all(map(dims.is_positive, x.shape[axes[0] :])):  # the fused kernel refuses a 0
        return False
    centring = made_by(x, "Sub")
    means = filter(None, (norm.mean, centring and made_by(centring.operand(1), "ReduceMean")))
    if not all(mean.get("keepdims", 1) and reduced_axes(mean) == axes for mean in means):
        return False
    exponent = norm.power.operand(1)
    if scalar(norm.epsilon) is None or scalar(exponent) != 2:
        return False
    return all(fits_into(value, x) for value in (norm.epsilon, exponent, *norm.affine))

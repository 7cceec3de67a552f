"""Simplify reductions over nothing, and reductions that a reshape or a reduction follows."""

from onnxopt.ir import Node, Value, dims
from onnxopt.ops import groups
from onnxopt.ops.indexing import reduced_axes
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import FLOATS, same_shape, single_use_producer
from onnxopt.rewrite.rules import rule

# The error of a sum grows with its length, which merging multiplies.
_LONGEST_MERGED = 256


def _unreduced(node: Node, graph: Builder) -> Value | None:
    x, axes = node.operand(0), reduced_axes(node)
    if x.shape is None or axes is None or any(x.shape[axis] != 1 for axis in axes):
        return None
    return x if node.get("keepdims", 1) or not axes else graph.Squeeze(x, axes=axes)


@rule("ReduceMax", "ReduceMin", exact=True)
def remove_single_extreme(node: Node, graph: Builder) -> Value | None:
    """ReduceMax(x) = x where the reduced axes have size 1; ReduceMin alike"""
    return _unreduced(node, graph)


@rule("ReduceMean", "ReduceProd", "ReduceSum", exact=False)
def remove_single_sum(node: Node, graph: Builder) -> Value | None:
    """The same for ReduceSum, Mean and Prod, whose kernels round large integers and lose -0.0"""
    return _unreduced(node, graph)


@rule(*sorted(groups.RESHAPING), exact=True)
def reduce_to_final_shape(node: Node, graph: Builder) -> Value | None:
    """Unsqueeze(Reduce(x)) = Reduce(x, keepdims=1), and Squeeze(Reduce(x)) the reverse"""
    inner = single_use_producer(node.operand(0), *groups.REDUCTIONS, "ArgMax", "ArgMin")
    if inner is None:
        return None
    keep = int(not inner.get("keepdims", 1))
    other = graph.node(inner.op, *inner.inputs, like=inner, keepdims=keep).output
    return other if same_shape(other, node.output) else None


@rule("ReduceMean", "ReduceSum", exact=False)
def merge_reductions(node: Node, graph: Builder) -> Value | None:
    """ReduceSum(ReduceSum(x, a), b) = ReduceSum(x, a and b) for short sums; ReduceMean alike"""
    inner = single_use_producer(node.operand(0), node.op)
    if inner is None or node.output.dtype not in FLOATS:
        return None
    first, second, shape = reduced_axes(inner), reduced_axes(node), inner.operand(0).shape
    keep = inner.get("keepdims", 1)
    if not first or not second or shape is None or keep != node.get("keepdims", 1):
        return None
    left = [axis for axis in range(len(shape)) if keep or axis not in first]
    axes = sorted({*first, *(left[axis] for axis in second)})
    if axes != [*range(axes[0], axes[-1] + 1)]:  # onnxruntime is fast only on adjoining axes
        return None
    count = dims.product(shape[axis] for axis in axes)
    if not isinstance(count, int) or not 0 < count <= _LONGEST_MERGED:
        return None
    return graph.node(node.op, inner.operand(0), axes=axes, keepdims=keep).output

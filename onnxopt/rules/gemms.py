"""Put a Gemm in place of the nodes around a product of matrices, and the reverse."""

from onnxopt.analysis.costs import usual_size
from onnxopt.analysis.demand import lanes
from onnxopt.common.options import OPENVINO
from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value, dims
from onnxopt.ops.facts import fits_into
from onnxopt.ops.info import Lane
from onnxopt.quirks.kernels import SLOW_GEMM_DTYPE
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import (
    either_order,
    permutation,
    rank,
    single_use_producer,
    source,
)
from onnxopt.rewrite.rules import Stage, rule
from onnxopt.rules.reshapes import has_literal_target, reshape_to, reshaped_from

# onnxruntime folds the Transpose at load, and holds one more copy of the weight meanwhile.
_SMALLEST_WORTH_A_GEMM = MIB


def _is_plain_product(node: Node, graph: Builder) -> bool:
    dtype, ranks = node.output.dtype, [rank(value) for value in node.operands()[:2]]
    return ranks == [2, 2] and dtype not in (0, SLOW_GEMM_DTYPE) and graph.can_emit("Gemm", dtype)


@rule("Add", exact=False, stage=Stage.FUSE, behind=("Gemm", "MatMul"))
def add_into_gemm(node: Node, graph: Builder) -> Value | None:
    """MatMul(a, b) + c = Gemm(a, b, c) for matrices, where c does not enlarge the result"""
    for product, addend in either_order(node):
        inner = single_use_producer(product, "MatMul", "Gemm")
        if inner is None or inner.input(2) is not None or not _is_plain_product(inner, graph):
            continue
        if addend is not product and addend.shape is not None and _suits_gemm(addend, product):
            return graph.Gemm(*inner.inputs[:2], addend, like=inner, beta=None)
    return None


def _suits_gemm(addend: Value, product: Value) -> bool:
    """Return whether Gemm can take the addend. Unlike Add, it broadcasts one way only."""
    sizes = zip((addend.shape or ())[::-1], (product.shape or ())[::-1], strict=False)
    return fits_into(addend, product) and all(size in (1, whole) for size, whole in sizes)


@rule("Gemm", "MatMul", exact=False, stage=Stage.FUSE)
def transpose_into_gemm(node: Node, graph: Builder) -> Value | None:
    """MatMul(Transpose(a), b) = Gemm(a, b, transA=1) for matrices; b alike"""
    if not _is_plain_product(node, graph) or (node.op == "MatMul" and graph.opset < 11):
        return None
    for position, flag in enumerate(("transA", "transB")):
        inner = source(node.operand(position), "Transpose")
        if inner is not None and permutation(inner) == [1, 0]:
            operands = list(node.inputs)
            operands[position] = inner.operand(0)
            return graph.Gemm(*operands, like=node, **{flag: int(not node.get(flag, 0))})
    return None


@rule("MatMul", exact=False, stage=Stage.FUSE, behind=["Transpose"])
def tied_weight_into_gemm(node: Node, graph: Builder) -> Value | None:
    """MatMul(x, Transpose(w)) = Reshape(Gemm(Flatten(x), w, transB=1)) for a large shared weight"""
    if not graph.target.is_for_onnxruntime:
        return None
    x, dtype = node.operand(0), node.output.dtype
    inner = source(node.operand(1), "Transpose")
    if inner is None or permutation(inner) != [1, 0] or x.shape is None or len(x.shape) < 3:
        return None
    weight = inner.operand(0)
    if weight.const is None or weight.const.nbytes < _SMALLEST_WORTH_A_GEMM or len(weight.uses) < 2:
        return None
    if dtype == SLOW_GEMM_DTYPE or graph.opset < 11 or not graph.can_emit("Gemm", dtype):
        return None
    last = len(x.shape) - 1
    product = graph.Gemm(graph.Flatten(x, axis=last), weight, like=node, transB=1)
    shaped = reshape_to(graph, product, (*x.shape[:last], weight.const.shape[0]))
    if shaped is not None or graph.opset < 14:
        return shaped
    leading = graph.Gather(graph.Shape(x), graph.integers(range(last)))
    target = graph.Concat(leading, graph.integers(weight.const.shape[:1]), axis=0)
    return graph.Reshape(product, target, allowzero=1)


@rule("Reshape", exact=False, stage=Stage.FUSE)
def gemm_without_reshapes(node: Node, graph: Builder) -> Value | None:
    """Reshape(Gemm(Reshape(x), w, b)) = MatMul(x, w) + b where only leading axes are merged"""
    # OpenVINO is a few percent faster on the matrix, but --unpad needs to see the sequence.
    if graph.target.runtime == OPENVINO and graph.target.unpad is None:
        return None
    inner = single_use_producer(node.operand(0), "Gemm", "MatMul")
    x = None if inner is None else reshaped_from(inner.operand(0))
    if inner is None or x is None or not x.shape or not inner.output.shape:
        return None
    flat, weight, bias = inner.operand(0), inner.operand(1), inner.input(2)
    plain = [inner.get(name, 1.0) for name in ("alpha", "beta")] == [1, 1]
    if not plain or inner.get("transA", 0) or rank(flat) != 2 or rank(weight) != 2:
        return None
    if flat.shape is None or flat.shape[1] != x.shape[-1] or len(x.shape) < 3:
        return None
    if node.output.shape != (*x.shape[:-1], inner.output.shape[1]):
        return None
    if bias is not None and rank(bias) not in (0, 1):
        return None
    if inner.get("transB", 0):
        if weight.const is None or len(weight.uses) > 1 or not weight.const.is_transposable:
            return None
        weight = graph.store(weight.const.transposed(), weight.name)
    product = graph.MatMul(x, weight, like=inner, alpha=None, beta=None, transA=None, transB=None)
    return product if bias is None else graph.Add(product, bias)


@rule("Gather", "Slice", exact=False, behind=["Reshape"])
def slice_before_tied_gemm(node: Node, graph: Builder) -> Value | None:
    """Slice(Reshape(Gemm(a, w, transB=1))) = MatMul(Slice(Reshape(a)), Transpose(w)) for rows"""
    reshape = single_use_producer(x := node.operand(0), "Reshape")
    gemm = None if reshape is None else single_use_producer(reshape.operand(0), "Gemm")
    if reshape is None or gemm is None or x in node.inputs[1:] or not has_literal_target(reshape):
        return None
    plain = [gemm.get(name, 0) for name in ("transA", "transB")] == [0, 1]
    weight, after = gemm.operand(1), node.output.shape
    if not plain or gemm.input(2) or gemm.get("alpha", 1.0) != 1 or len(weight.uses) < 2:
        return None
    if weight.const is None or not x.shape or not after or x.shape[-1] != weight.const.shape[0]:
        return None
    last = len(x.shape) - 1
    keeps_columns = Lane({0: last}, {0: len(after) - 1}) in lanes(node)
    rows = [usual_size(dims.product(shape)) for shape in (after, x.shape)]
    if not keeps_columns or not 0 < 2 * rows[0] <= rows[1]:
        return None
    leading = graph.Gather(reshape.operand(1), graph.integers(range(last)))
    target = graph.Concat(leading, graph.integers(weight.const.shape[1:]), axis=0)
    a = graph.Reshape(gemm.operand(0), target, like=reshape)
    return graph.MatMul(
        graph.node(node.op, a, *node.inputs[1:], like=node).output,
        graph.Transpose(weight, perm=[1, 0]),
    )

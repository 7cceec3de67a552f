"""List the kernels that onnxruntime's CPU provider lacks, or that depart from ONNX."""

from onnx import TensorProto

from onnxopt.ir import Node
from onnxopt.ir.tensor import bits, is_integer, numpy_dtype

_NO_DOUBLE = (TensorProto.FLOAT, TensorProto.FLOAT16)

# For `Target.kernel_dtypes`. Only ops that rules bring in need to be here.
KERNEL_DTYPES = {
    **dict.fromkeys(
        ("Attention", "Gelu", "HardSigmoid", "HardSwish", "RotaryEmbedding"), _NO_DOUBLE
    ),
    "Gemm": (*_NO_DOUBLE, TensorProto.DOUBLE),
}
# For `Target.opt_in_ops`. The kernel of Attention refuses an empty batch, for one.
OPT_IN_OPS = ("Attention",)
# A MatMul of this dtype is faster than the Gemm that does the same.
SLOW_GEMM_DTYPE = TensorProto.FLOAT16


def departs_from_definition(node: Node) -> bool:
    """Return whether the kernel rounds integers at other steps than the op's definition does."""
    if node.op not in ("ReduceL2", "ReduceLogSum", "ReduceLogSumExp"):
        return False
    return is_integer(node.operand(0).dtype)


def fails_in_float16(node: Node) -> bool:
    """Return whether onnxruntime would fail on the node once it is converted."""
    if node.op.startswith("Scatter"):  # the kernels refuse a reduction, and only once they run
        return bool(node.get("reduction", "none") != "none")
    # onnxruntime crashes as it fuses such a Transpose with the MatMul across a Cast from float16.
    return node.op == "Transpose" and _moves_a_products_batch(node)


def _moves_a_products_batch(transpose: Node) -> bool:
    """Return whether a Transpose takes the first axis to one of the last two, for a MatMul."""
    perm = transpose.get("perm", [])
    if len(perm) < 3 or 0 not in perm[-2:] or [a for a in perm if a] != [*range(1, len(perm))]:
        return False
    readers = transpose.output.users()
    readers += [far for near in readers if near.op in ("Div", "Mul") for far in near.output.users()]
    return any(reader.op == "MatMul" for reader in readers)


def can_move(dtype: int) -> bool:
    """Return whether Slice and Gather have kernels for a dtype."""
    return bits(dtype) >= 8 and not numpy_dtype(dtype).name.startswith(("float8", "complex"))

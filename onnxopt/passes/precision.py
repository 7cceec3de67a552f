"""Which nodes can compute in float16.

A value is wide if float16 may lack the range for it: a square, a long sum, a size, an epsilon.
Whatever reads a wide value stays in float32 too, up to the node that scales it back.
"""

from collections.abc import Collection

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Value, traits
from onnxopt.ir.tensor import LARGE
from onnxopt.jagged.pooling import CAST_LIKE_OPSET
from onnxopt.units import KIB

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16

_WIDENING = traits.ops("""
    Cosh CumProd CumSum Det DFT Exp Pow Range ReduceL1 ReduceL2 ReduceProd ReduceSum
    ReduceSumSquare Sinh STFT""")
_NARROWING = traits.ops("""
    Atan Cos Erf HardSigmoid InstanceNormalization LayerNormalization Log LogSoftmax
    LpNormalization RMSNormalization Sigmoid Sign Sin Softmax Tanh""")
_PRODUCTS = traits.ops("Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN")
# There is nothing to gain from a Cast in front of these.
_MOVING = traits.RESHAPING | traits.ops("Concat Expand Gather Identity Slice Split Tile Transpose")
_COUNTING = traits.ops("ArgMax ArgMin CumSum NonZero Range ReduceSum Shape Size")
# They read the bits, draw other numbers in another dtype, or take a container.
_UNFIT = traits.RANDOM | traits.QUANTIZATION | traits.ops("BitCast CastLike DynamicQuantizeLinear")
_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,)}  # operands that are no data
_HEAVY = 64 * KIB  # of a weight, from which its size counts for more than a wide operand
_TINY = float(np.finfo(np.float16).smallest_normal)


class Precision:
    """Ask `choose` about every node, in order."""

    def __init__(self, keep: Collection[str]) -> None:
        self._keep = keep  # op types, and names of nodes, their results or their constants
        self._wide: set[Value] = set()
        self._half: set[Value] = set()

    def choose(self, node: Node) -> list[int] | None:
        """The positions of the operands to convert. None if the node stays as it is."""
        floats = [value for value in node.operands() if value.dtype == FLOAT]
        wide = not self._wide.isdisjoint(floats) and not _has_heavy_weight(node)
        if _widens(node) or self._reads_kept_range(node) or (wide and not self._narrows(node)):
            self._wide.update(node.results())
            return None
        positions = None if wide or self._is_kept(node) else _convertible(node)
        computed = [value for value in floats if value.const is None]
        if positions is None or (
            node.op in _MOVING and computed and self._half.isdisjoint(computed)
        ):
            return None
        self._half.update(node.results())
        return positions

    def _reads_kept_range(self, node: Node) -> bool:
        """Whether it holds or reads a constant that the user does not want clamped."""
        own = node.results() if node.op == "ConstantOfShape" else []
        constants = (value for value in node.operands() if value.const)
        return any(value.name in self._keep for value in (*own, *constants))

    def _is_kept(self, node: Node) -> bool:
        if node.frozen or node.subgraphs or node.op in _UNFIT:
            return True
        if node.op.startswith("Scatter") and node.get("reduction", "none") != "none":
            return True  # onnxruntime's CPU kernels refuse that, and only once they run
        # Runtimes recognise a quantized op by the nodes on both sides of it.
        sources = (value.producer for value in node.operands() if value.producer)
        readers = (user for value in node.results() for user, _ in value.uses)
        if any(other.op in traits.QUANTIZATION for other in (*sources, *readers)):
            return True
        return any(name in self._keep for name in names_of(node))

    def _narrows(self, node: Node) -> bool:
        """Whether its result is of an ordinary size again, as that of a normalization is."""
        if node.op in _NARROWING or (node.op == "Div" and node.operand(1).const is None):
            return True
        if node.op == "Mul" or node.op in _PRODUCTS:
            return any(v.const is None and v not in self._wide for v in node.operands())
        return False


def names_of(node: Node) -> list[str]:
    """Those by which the user can keep it in float32."""
    constants = (value for value in node.operands() if value.const)
    return [
        node.proto.op_type,
        node.proto.name,
        *(value.name for value in (*constants, *node.results())),
    ]


def _widens(node: Node) -> bool:
    if node.op in _WIDENING or (node.op == "Mul" and node.inputs[0] is node.inputs[1]):
        return True
    if node.op == "Cast":
        return node.operand(0).dtype not in (FLOAT, FLOAT16) and _is_a_count(node.operand(0))
    return node.op not in _PRODUCTS and any(map(_is_tiny, node.operands()))


def _is_a_count(value: Value) -> bool:
    """float16 has no odd numbers above 2048."""
    for _ in range(16):
        node = value.producer
        if node is None or node.op not in (_MOVING | {"Add", "Cast", "Div", "Mul", "Sub"}):
            return node is not None and node.op in _COUNTING
        value = next((operand for operand in node.operands() if not operand.const), value)
    return True


def _is_tiny(value: Value) -> bool:
    """Whether it is a small constant that float16 would wipe out."""
    tensor = value.const
    if tensor is None or tensor.dtype != FLOAT or not 0 < tensor.nbytes < LARGE:
        return False
    return bool(0 < np.abs(tensor.numpy()).max() < _TINY)


def _has_heavy_weight(node: Node) -> bool:
    weights = (value.const for value in node.operands() if value.const)
    return node.op in _PRODUCTS and any(tensor.nbytes >= _HEAVY for tensor in weights)


def _convertible(node: Node) -> list[int] | None:
    """By the op's schema, under which all its float32 results must then turn into float16."""
    values = (*node.operands(), *node.results())
    if not all(value.dtype for value in values) or all(value.dtype != FLOAT for value in values):
        return None
    floats = [i for i, value in enumerate(node.inputs) if value and value.dtype == FLOAT]
    if node.op == traits.EMBEDDING_BAG and traits.is_jagged(node):
        return floats if node.graph.opset >= CAST_LIKE_OPSET else None
    schema = traits.schema(node)
    if schema is None or schema.domain:
        return None
    if node.op in ("Cast", "ConstantOfShape"):  # an attribute gives the dtype
        return [] if node.output.dtype == FLOAT and _is_plain(node.operand(0)) else None
    formals = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in floats}
    settings = _SETTINGS.get(node.op, ())
    data = {i: f for i, f in formals.items() if i not in settings and "tensor(float16)" in f.types}
    types = {formal.type_str for formal in data.values()}
    for i, value in enumerate(node.outputs):
        formal = schema.outputs[min(i, len(schema.outputs) - 1)]
        if value is not None and value.dtype == FLOAT and formal.type_str not in types:
            return None
    return [i for i, formal in formals.items() if formal.type_str in types] or None


def _is_plain(value: Value) -> bool:
    """Kernels for a Cast to float16 exist only from some dtypes."""
    return value.dtype not in (TensorProto.STRING, TensorProto.BFLOAT16) and value.dtype <= 13

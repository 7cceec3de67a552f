"""Tell a network's layers, which hold its weights, from the front end that precedes them.

A trained layer gives an estimate in any dtype, so both analyses treat layers more leniently than
other arithmetic.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from operator import or_

import numpy as np
from onnx import TensorProto

from onnxopt.ir import Node, Tensor, Value
from onnxopt.jagged.schemas import BATCHED_BAG_OP, EMBEDDING_BAG_OP, FIRST_TABLE
from onnxopt.ops import groups

LINEAR = groups.PRODUCTS | groups.ops("ConvTranspose DeformConv Einsum")
_RECURRENT = groups.ops("GRU LSTM RNN")
PRODUCTS = LINEAR | _RECURRENT
# These square their operand or take its exponential, and then scale the result back.
NORMALIZING = groups.ops("""
    GroupNormalization InstanceNormalization LayerNormalization LogSoftmax LpNormalization LRN
    RMSNormalization Softmax""")
# The results of these grow faster than their operands, or with the size of their operands.
GROWING = groups.ops("""
    Cosh CumProd CumSum Det DFT Exp Pow ReduceL1 ReduceL2 ReduceProd ReduceSum ReduceSumSquare Sinh
    STFT""")
# The results of these follow the scale of their operands.
PROPORTIONAL = (groups.MOVING | groups.BROADCASTING | groups.REDUCTIONS) | groups.ops("""
    Abs AveragePool Cast Clip GatherElements GatherND GlobalAveragePool MaxPool Neg Pad Range
    Reciprocal Relu Resize ScatterElements ScatterND Sqrt Trilu""")
# No digit of their operand matters to these.
BLIND = groups.ops("IsInf IsNaN Shape Size")

_RECTIFYING = groups.ops("Clip Max Relu Where")
_FRONT_END = (LINEAR | GROWING | PROPORTIONAL) - _RECTIFYING
_CARRYING = (groups.MOVING - {"Concat"}) | {"Cast", "DequantizeLinear"}
_LAYER_WIDTH = 8  # a narrower matrix is a table of frequencies, say, or a transform of points
_LARGEST_FILTER_BANK = 2**20  # a weight with more elements is learned, and is not read into memory
_CANCELLATION = 16  # a filter cancels an offset if its norm is this many times its sum


def source_of(value: Value, ops: Collection[str] = _CARRYING) -> Value:
    """Follow the value back through `ops`, which by default only reshape or convert it."""
    while (node := value.producer) is not None and node.op in ops:
        value = node.operand(-1 if node.op == "Where" else 0)
    return value


def factors_of(node: Node) -> list[Value]:
    """Return the operands that a product multiplies, or the table in which a lookup finds rows."""
    if node.op in PRODUCTS:
        return node.operands()[: 3 if node.op in _RECURRENT else 2]
    if node.op == BATCHED_BAG_OP:
        return [table for table in node.inputs[FIRST_TABLE:] if table]
    return node.operands()[:1] if node.op in ("Gather", EMBEDDING_BAG_OP) else []


def weights_of(node: Node) -> dict[Value, Tensor]:
    """Return the node's factors that the file stores, under whatever shape or dtype."""
    sources = map(source_of, factors_of(node))
    return {v: tensor for v in sources if isinstance(tensor := v.const or v.stored, Tensor)}


def is_layer(node: Node) -> bool:
    """Return whether the node has a weight that maps many features to many."""
    weights = weights_of(node).values()
    return any(weight.size >= _LAYER_WIDTH * max(weight.shape, default=1) for weight in weights)


def takes_differences(product: Node) -> bool:
    """Return whether at least half of the product's filters add up to next to nothing."""
    for value, weight in weights_of(product).items():
        if weight.dtype != TensorProto.FLOAT or not 1 < weight.size <= _LARGEST_FILTER_BANK:
            continue
        array = np.atleast_2d(weight.numpy()).astype(np.float64)
        is_left = value is source_of(product.operand(0))
        if is_left or "Conv" in product.op or product.get("transB") or len(weight.shape) == 1:
            filters = array.reshape(len(array), -1)
        else:
            filters = array.reshape(-1, array.shape[-1]).T
        with np.errstate(invalid="ignore"):
            sums, norms = np.abs(filters.sum(axis=1)), np.linalg.norm(filters, axis=1)
        if 2 * np.sum(_CANCELLATION * sums < norms) >= max(1, np.count_nonzero(norms)):
            return True
    return False


class Depth:
    """This analysis says how deep in the network each node lies.

    The front end reaches from the inputs to the first activation behind a layer. Its numbers keep
    the scale and the offset of the raw inputs, even behind a layer such as a filter bank. All that
    follows is deep.
    """

    def __init__(self, order: Sequence[Node]) -> None:
        self._behind_layer: set[Value] = set()
        self._deep: set[Value] = set()
        inputs = {v for node in order for v in node.operands() if not v.producer and not v.const}
        # The inputs that each value comes from, as a set of bits.
        self._inputs = {value: 1 << bit for bit, value in enumerate(inputs)}
        for node in (node for node in order if node.op not in BLIND):
            self._inputs.update(dict.fromkeys(node.results(), self._inputs_of(node.operands())))
            if is_layer(node) or self.is_behind_layer(node):
                self._behind_layer.update(node.results())
                if self.is_deep(node) or node.op not in _FRONT_END:
                    self._deep.update(node.results())

    def is_behind_layer(self, node: Node) -> bool:
        return not self._behind_layer.isdisjoint(node.operands())

    def is_deep(self, node: Node) -> bool:
        return not self._deep.isdisjoint(node.operands())

    def share_an_input(self, terms: Iterable[Iterable[Value]]) -> bool:
        """Return whether two of the terms, each given by its factors, come from one input."""
        seen = 0
        for term in terms:
            inputs = self._inputs_of(term)
            if seen & inputs:
                return True
            seen |= inputs
        return False

    def _inputs_of(self, values: Iterable[Value]) -> int:
        return reduce(or_, (self._inputs[value] for value in values if value in self._inputs), 0)

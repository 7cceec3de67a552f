"""The kinds of nodes that the analyses tell apart, above all the layers that hold the weights."""

from onnxopt.ir import Node, Tensor, Value
from onnxopt.jagged.schemas import EMBEDDING_BAG_OP
from onnxopt.ops import groups

_RECURRENT = groups.ops("GRU LSTM RNN")
PRODUCTS = _RECURRENT | groups.ops("Conv ConvTranspose DeformConv Einsum Gemm MatMul")
# They square their operand or take its exponential, and then scale the result back.
NORMALIZING = groups.ops("""
    GroupNormalization InstanceNormalization LayerNormalization LogSoftmax LpNormalization LRN
    RMSNormalization Softmax""")

_CARRYING = (groups.MOVING - {"Concat"}) | {"Cast", "DequantizeLinear"}
_LAYER_WIDTH = 8  # a narrower matrix is a table of frequencies, say, or a transform of points


def factors_of(node: Node) -> list[Value]:
    """The operands that a product multiplies, or the table in which a node looks up rows."""
    if node.op in PRODUCTS:
        return node.operands()[: 3 if node.op in _RECURRENT else 2]
    return node.operands()[:1] if node.op in ("Gather", EMBEDDING_BAG_OP) else []


def weights_of(node: Node) -> dict[Value, Tensor]:
    """Those of the node's factors that the file stores, under whatever shape or dtype."""
    found = {}
    for value in factors_of(node):
        while value.producer is not None and value.producer.op in _CARRYING:
            value = value.producer.operand(0)
        if isinstance(tensor := value.const or value.stored, Tensor):
            found[value] = tensor
    return found


def is_layer(node: Node) -> bool:
    """Whether the node has a weight that maps many features to many."""
    weights = weights_of(node).values()
    return any(weight.size >= _LAYER_WIDTH * max(weight.shape, default=1) for weight in weights)

"""Describe onnxruntime's normalizations and activations."""

from onnx import TensorProto

from onnxopt.ir import Node
from onnxopt.ir.schemas import SIMPLIFIED_NORM
from onnxopt.ops.costs import no_product
from onnxopt.ops.facts import Deduction, Fact
from onnxopt.ops.info import OpInfo
from onnxopt.ops.microsoft.signatures import describes, named

_GELUS = "BiasGelu", "FastGelu", "Gelu", "QuickGelu"
_SKIPPING = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
_EMBEDDING = "EmbedLayerNormalization", "QEmbedLayerNormalization"
_OTHERS = "GatherBlockQuantized", "QLinearSoftmax", "RotaryEmbedding"

FREE = OpInfo(named(*_GELUS, *_SKIPPING, *_EMBEDDING, *_OTHERS, SIMPLIFIED_NORM), cost=no_product)


@describes("infer", *_GELUS, "QLinearSoftmax", "RotaryEmbedding")
def same_shape(node: Node, _: Deduction) -> Fact:
    return Fact(node.operand(0).dtype, node.operand(0).shape)


@describes("infer", SIMPLIFIED_NORM)
def simplified(node: Node, _: Deduction) -> Fact:
    return Fact(node.operand(1).dtype, node.operand(0).shape)


@describes("infer", *_SKIPPING)
def skipping(node: Node, _: Deduction) -> list[Fact]:
    """The results are the normalized sum, two statistics for training, and the plain sum."""
    whole = Fact(node.operand(0).dtype, node.operand(0).shape)
    return [whole, Fact(), Fact(), whole]


@describes("infer", *_EMBEDDING)
def embedding(node: Node, deduction: Deduction) -> list[Fact]:
    """The results are the normalized sum, the count of each row's real tokens, and the sum."""
    ids, table = node.operand(0), node.operand(2)
    batch, steps = ids.shape or (None, None)
    for other in filter(None, (node.input(1), node.input(7))):  # the segments and the mask
        for sizes in zip(ids.shape or (), other.shape or (), strict=False):
            deduction.require_equal(*sizes)
    dtype = node.operand(8).dtype if node.op.endswith(_EMBEDDING[1]) else table.dtype
    whole = Fact(dtype, (batch, steps, table.shape[1] if table.shape else None))
    return [whole, Fact(TensorProto.INT32, [batch]), whole]

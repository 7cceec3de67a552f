"""Describe onnxruntime's normalizations and activations."""

from collections.abc import Iterator

from onnx import TensorProto

from onnxopt.ir import Node
from onnxopt.ir.arguments import from_front
from onnxopt.ir.schemas import SIMPLIFIED_NORM
from onnxopt.ops import axes, elementwise
from onnxopt.ops.costs import no_product
from onnxopt.ops.facts import Deduction, Fact
from onnxopt.ops.info import Flow, Lane, OpInfo
from onnxopt.ops.microsoft.analogues import rank_of, straight
from onnxopt.ops.microsoft.signatures import describes, named

_GELUS = "BiasGelu", "FastGelu", "Gelu", "QuickGelu"
_SKIPPING = "SkipLayerNormalization", "SkipSimplifiedLayerNormalization"
EMBEDDING = named("EmbedLayerNormalization", "QEmbedLayerNormalization")
_OTHERS = "GatherBlockQuantized", "QLinearSoftmax", "RotaryEmbedding"

FREE = OpInfo(named(*_GELUS, *_SKIPPING, *EMBEDDING, *_OTHERS, SIMPLIFIED_NORM), cost=no_product)
GELUS = OpInfo(named(*_GELUS), axes=axes.elementwise.axes)
SHAPE_KEEPING = OpInfo(
    named(*_GELUS, "QLinearSoftmax", "RotaryEmbedding"), infer=elementwise.same_as_first.infer
)
SIMPLIFIED = OpInfo(
    [SIMPLIFIED_NORM], infer=elementwise.rms_normalization.infer, axes=axes.layer_normalization.axes
)


@describes("axes", "QLinearSoftmax")
def softmax_axes(node: Node) -> Iterator[Lane]:
    rank = rank_of(node.output)
    first = from_front(node.get("axis", -1), rank)
    mixed = range(first, first + 1 if node.get("opset") >= 13 else rank)
    yield from straight(axis for axis in range(rank) if axis not in mixed)
    yield from straight(mixed, Flow.MIXED)


@describes("axes", "RotaryEmbedding")
def rotary_axes(node: Node) -> Iterator[Lane]:
    """The positions are one for each token, or else only that of the first."""
    steps = rank_of(node.output) - 2
    if node.get("is_packed_batching"):
        return
    if rank_of(node.operand(1)) == 2:
        yield from (Lane({0: own, 1: axis}, {0: own}) for axis, own in enumerate((0, steps)))
    else:
        yield from (*straight([0]), *straight([steps], Flow.MIXED))


@describes("infer", *_SKIPPING)
def skipping(node: Node, _: Deduction) -> list[Fact]:
    """The results are the normalized sum, two statistics for training, and the plain sum."""
    whole = Fact(node.operand(0).dtype, node.operand(0).shape)
    return [whole, Fact(), Fact(), whole]


@describes("axes", *_SKIPPING)
def skipping_axes(node: Node) -> Iterator[Lane]:
    rank, skip = rank_of(node.output), node.operand(1).shape or ()
    results = [index for index, value in enumerate(node.outputs) if value]
    steps = {0: rank - 2, 1: len(skip) - 2}
    if rank == 3 and (len(skip) == 2 or skip[0] == 1):
        yield Lane({0: 0}, dict.fromkeys(results, 0))
    elif rank == 3:  # the kernel repeats or cuts a skip of another batch size
        yield Lane({0: 0, 1: 0}, dict.fromkeys(results, 0), Flow.CROPPED)
    if min(steps.values()) >= 0:
        yield Lane(steps, dict.fromkeys(results, rank - 2), Flow.BROADCAST)


@describes("infer", *EMBEDDING)
def embedding(node: Node, deduction: Deduction) -> list[Fact]:
    """The results are the normalized sum, the count of each row's real tokens, and the sum."""
    ids, table = node.operand(0), node.operand(2)
    batch, steps = ids.shape or (None, None)
    for other in filter(None, (node.input(1), node.input(7))):  # the segments and the mask
        for sizes in zip(ids.shape or (), other.shape or (), strict=False):
            deduction.require_equal(*sizes)
    dtype = node.operand(8).dtype if node.op == EMBEDDING[1] else table.dtype
    whole = Fact(dtype, (batch, steps, table.shape[1] if table.shape else None))
    return [whole, Fact(TensorProto.INT32, [batch]), whole]


@describes("axes", *EMBEDDING)
def embedding_axes(node: Node) -> Iterator[Lane]:
    tokens = [i for i in (0, 1, 7, 8) if rank_of(node.input(i)) == 2]  # the last are positions
    results = [index for index, value in enumerate(node.outputs) if value]
    yield Lane(dict.fromkeys(tokens, 0), dict.fromkeys(results, 0), Flow.BROADCAST)
    yield Lane(dict.fromkeys(tokens, 1), {index: 1 for index in results if index != 1}, Flow.MIXED)

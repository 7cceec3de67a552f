"""List the operands and attributes that are known of each of onnxruntime's own ops.

ONNX has no schemas for these ops, and onnxruntime extends them without raising their version. So
nothing is said of a node that has more than is listed here, or that lacks something it needs.
"""

from collections.abc import Callable
from typing import NamedTuple

from onnx import AttributeProto

from onnxopt.ir import Node
from onnxopt.ir.schemas import MICROSOFT, SIMPLIFIED_NORM
from onnxopt.ops.info import OpInfo

_TYPES = {
    name: kind
    for kind, names in {
        AttributeProto.FLOAT: """
            activation_alpha activation_beta activation_gamma alpha beta clip epsilon scale softcap
            k_norm_epsilon mask_filter_value q_norm_epsilon qk_norm_epsilon""",
        AttributeProto.FLOATS: "activation_params",
        AttributeProto.INTS: "dilations kernel_shape pads qkv_hidden_sizes strides",
        AttributeProto.STRING: "activation auto_pad direction k_quant_type v_quant_type",
        AttributeProto.STRINGS: "activations",
    }.items()
    for name in names.split()
}  # all others are integers
_WINDOW = "auto_pad kernel_shape pads strides"
_SCORES = "mask_filter_value num_heads! scale unidirectional"


class Signature(NamedTuple):
    operands: str  # "!" for each that is required and "?" for the others; a last "*" repeats "!"
    attributes: str = ""  # a "!" follows each that is required


_SIGNATURES = {
    # The forms of Attention and MultiHeadAttention that write into their past take more operands.
    "Attention": Signature(
        "!!????",
        f"{_SCORES} do_rotary past_present_share_buffer qkv_hidden_sizes rotary_embedding_dim",
    ),
    "BiasGelu": Signature("!!"),
    "DequantizeLinear": Signature("!!?", "axis"),
    "DynamicQuantizeLSTM": Signature(
        "!!!?????!!!!", "activations clip direction hidden_size! input_forget"
    ),
    "DynamicQuantizeMatMul": Signature("!!!??"),
    "EmbedLayerNormalization": Signature("!?!!?!!??", "epsilon mask_index_type"),
    "FastGelu": Signature("!?"),
    "FusedConv": Signature("!!??", f"{_WINDOW} activation activation_params dilations group"),
    "FusedGemm": Signature(
        "!!?",
        "activation activation_alpha activation_beta activation_gamma alpha beta transA transB",
    ),
    "FusedMatMul": Signature("!!", "alpha transA transB transBatchA transBatchB"),
    "GatherBlockQuantized": Signature("!!!?", "bits block_size gather_axis quantize_axis"),
    "Gelu": Signature("!"),
    "GroupQueryAttention": Signature(
        "!????!!??????????",
        """causal do_rotary k_norm_epsilon k_quant_type kv_cache_bit_width kv_num_heads!
        local_window_size num_heads! q_norm_epsilon qk_norm_epsilon qk_output rotary_interleaved
        scale sliding_window_cache smooth_softmax softcap v_quant_type""",
    ),
    "MatMulBnb4": Signature("!!!", "K! N! block_size! quant_type!"),  # not its form for training
    "MatMulIntegerToFloat": Signature("!!!!???"),
    "MatMulNBits": Signature("!!!???", "K! N! accuracy_level bits block_size! weight_prepacked"),
    "MultiHeadAttention": Signature("!???????", _SCORES),
    "QAttention": Signature("!!!!!????", f"{_SCORES} do_rotary past_present_share_buffer"),
    "QEmbedLayerNormalization": Signature("!?!!?!!?!!?!!!!?!!", "epsilon"),
    "QGemm": Signature("!!!!!!???", "alpha transA transB"),
    "QLinearAdd": Signature("!!?!!?!?"),
    "QLinearAveragePool": Signature(
        "!!?!?", f"{_WINDOW} ceil_mode channels_last count_include_pad"
    ),
    "QLinearConcat": Signature("!!!!!*", "axis!"),
    "QLinearGlobalAveragePool": Signature("!!!!!", "channels_last"),
    "QLinearLeakyRelu": Signature("!!?!?", "alpha"),
    "QLinearMul": Signature("!!?!!?!?"),
    "QLinearSigmoid": Signature("!!?!?"),
    "QLinearSoftmax": Signature("!!?!!", "axis opset!"),
    "QLinearWhere": Signature("!!!!!!!!!"),
    "QuantizeLinear": Signature("!!?", "axis"),
    "QuickGelu": Signature("!", "alpha"),
    "RotaryEmbedding": Signature(
        "!!!!", "interleaved is_packed_batching num_heads rotary_embedding_dim scale"
    ),
    SIMPLIFIED_NORM: Signature("!!", "axis epsilon stash_type"),
    "SkipLayerNormalization": Signature("!!!??", "epsilon"),
    "SkipSimplifiedLayerNormalization": Signature("!!!?", "epsilon"),
}


def named(*op_types: str) -> tuple[str, ...]:
    """Return these ops with their domain."""
    return tuple(
        op if op == SIMPLIFIED_NORM or "::" in op else f"{MICROSOFT}::{op}" for op in op_types
    )


def describes(field: str, *op_types: str) -> Callable[[Callable[..., object]], OpInfo]:
    """Make a function one field of the record of these ops."""
    return lambda function: OpInfo(named(*op_types), **{field: function})  # type: ignore[arg-type]


def _fits_signature(node: Node) -> bool:
    operands, listed = _SIGNATURES[node.op.rpartition("::")[2]]
    if operands.endswith("*"):
        operands = operands[:-1].ljust(len(node.inputs), "!")
    attributes, given = listed.replace("!", "").split(), node.attributes
    return (
        node.graph.model.callee(node) is None
        and bool(node.outputs and node.outputs[0])
        and not any(node.inputs[len(operands) :])
        and all(node.input(position) for position, mark in enumerate(operands) if mark == "!")
        and all(name[:-1] in given for name in listed.split() if name.endswith("!"))
        and all(
            name in attributes and attribute.type == _TYPES.get(name, AttributeProto.INT)
            for name, attribute in given.items()
        )
    )


# A GroupQueryAttention may be given one buffer for its past and its present. It still is pure, as
# that changes where the results lie and not what they are.
KNOWN = OpInfo(named(*_SIGNATURES), applies=_fits_signature, pure=True)

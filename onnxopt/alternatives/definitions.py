"""Propose the definition of a fused op, for a runtime whose kernel of that op is the slower one."""

from onnxopt.fitting.legalization import definition
from onnxopt.ir import Node, Value
from onnxopt.ops.forms import NoFormError
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Stage, rule

_FUSED = ("Attention", "Gelu", "LayerNormalization", "RMSNormalization", "RotaryEmbedding")


@rule(*_FUSED, exact=False, stage=Stage.TUNE)
def write_out_fused_op(node: Node, graph: Builder) -> Value | None:
    """Attention, Gelu, a normalization or RotaryEmbedding becomes its definition in simpler ops"""
    if any(node.outputs[1:]):
        return None
    try:
        function = definition(node, graph.target.avoids)
    except NoFormError:
        return None
    del function.output[1:]
    return graph.expand(function, *node.inputs)

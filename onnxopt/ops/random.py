"""Describe the ops that draw random numbers."""

from onnxopt.ir import Node
from onnxopt.ops import groups
from onnxopt.ops.info import OpInfo


def is_training_dropout(node: Node) -> bool:
    """Return whether a Dropout may drop anything."""
    if node.graph.opset < 7:
        return not node.get("is_test", 0)
    mode = node.input(2)
    return mode is not None and (mode.const is None or bool(mode.const.numpy().any()))


DRAWING = OpInfo(groups.RANDOM, pure=False)
DROPOUT = OpInfo(["Dropout"], pure=lambda node: not is_training_dropout(node))

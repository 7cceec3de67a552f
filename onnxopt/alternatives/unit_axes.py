"""Keep the height of 1 that a 1-D convolution has got through the ops up to the next one."""

from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import argument
from onnxopt.ops import groups
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.matching import rank, source
from onnxopt.rewrite.rules import rule


def _before_squeeze(value: Value) -> Value | None:
    """Return the image with a height of 1 that the value is made of."""
    node = source(value, "Squeeze")
    if node is None or argument(node, "axes") != [2] or rank(node.operand(0)) != 4:
        return None
    return node.operand(0)


@rule("Unsqueeze", *sorted(groups.UNARY), "Add", "Div", "Mul", "Sub", exact=False)
def keep_unit_axis(node: Node, graph: Builder) -> Value | None:
    """f(Squeeze(x)) = Squeeze(f(x)) for an elementwise f, and Unsqueeze(Squeeze(x)) = x"""
    if node.op == "Unsqueeze":
        return _before_squeeze(node.operand(0)) if argument(node, "axes") == [2] else None
    images = [_before_squeeze(value) for value in node.operands()]
    operands = [
        image or (value if value.const and value.const.shape in ((), (1,)) else None)
        for image, value in zip(images, node.operands(), strict=True)
    ]
    if not any(images) or not all(operands):
        return None
    return graph.Squeeze(graph.node(node.op, *operands, like=node).output, axes=[2])

"""Count the arithmetic of a node."""

from onnxopt.ir import Node
from onnxopt.ir.dims import Dim
from onnxopt.ops.table import op_info


def multiply_adds(node: Node) -> Dim | None:
    """Return a node's multiply-adds from the inferred shapes, or None if they are not known.

    An op without a product has 0. Nothing is known of a foreign op, of the call of a function, or
    of a node that has a product in a subgraph, which may run any number of times.
    """
    if node.subgraphs:
        inner = (each for graph in node.subgraphs for each in graph.nodes())
        return 0 if all(multiply_adds(each) == 0 for each in inner) else None
    cost = op_info(node).cost
    return None if cost is None else cost(node)

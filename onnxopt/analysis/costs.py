"""Count the arithmetic of a node."""

from weakref import WeakKeyDictionary

from onnxopt.ir import Node
from onnxopt.ir.dims import Atom, Dim, evaluate
from onnxopt.ops.table import op_info

_USUAL_SIZE = 32
_usual_sizes = WeakKeyDictionary[Atom, int | None]()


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


def usual_size(dim: Dim | None) -> int:
    """Return a size or a count at a usual size of each dynamic dim, or 0 if it is not known."""

    def size(atom: Atom) -> int | None:
        return None if atom.low < 0 else int(min(max(atom.low, _USUAL_SIZE), atom.high))

    return 0 if dim is None else evaluate(dim, size, _usual_sizes) or 0

"""Find the places where the last bit of a float decides a result.

Sizes, counts and bucket edges are often computed in floats, and come out as whole numbers exactly.
In another order, 6 / 3 may give 1.9999999, of which Floor makes 1.
"""

from collections.abc import Collection, Iterable, Sequence

from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.ops import groups

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
_STEPS = groups.COMPARISONS | groups.ops("Ceil Floor Mod Range Round Sign")
# Arithmetic that keeps round numbers round. Behind any other, a tie is a coincidence.
_PLAIN = groups.MOVING | groups.ops("""
    Abs Add Cast Clip CumSum Div Max Min Mul Neg Pad ReduceMax ReduceMean ReduceMin ReduceSum Relu
    Sqrt Sub Sum Where""")


def brittle_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the nodes whose results must keep every bit, so that only exact rewrites apply."""
    return _in_front_of_steps(nodes) | _in_front_of_phases(nodes)


def _in_front_of_steps(nodes: Sequence[Node]) -> set[Node]:
    """Return the plain arithmetic between each discontinuous op and the nearest product."""
    pending = [value for node in nodes for value in _stepped(node)]
    found: set[Node] = set()
    while pending:
        value = pending.pop()
        node = value.producer
        if node is None or node in found or value.dtype not in _FLOATS:
            continue
        if node.op in _PLAIN or node.op in groups.PRODUCTS:
            found.add(node)
            pending += node.operands() if node.op in _PLAIN else ()
    return found


def _in_front_of_phases(nodes: Sequence[Node]) -> set[Node]:
    """Return all arithmetic in front of each angle that a running sum of floats leads to.

    A vocoder sums its pitch up to a phase of many thousand turns, where one bit is a wide angle.
    """
    angles = _float_ancestors((n for n in nodes if n.op in ("Cos", "Sin")), _PLAIN | {"Resize"})
    phases: set[Node] = set()
    for node in (node for node in nodes if node in angles):
        if node.op == "CumSum" or any(value.producer in phases for value in node.operands()):
            phases.add(node)
    return phases | _float_ancestors(phases)


def _float_ancestors(nodes: Iterable[Node], ops: Collection[str] | None = None) -> set[Node]:
    """Return the nodes whose floats reach these, through any ops or only through the given ones."""
    pending, found = [value for node in nodes for value in node.operands()], set[Node]()
    while pending:
        node = (value := pending.pop()).producer
        if node and node not in found and value.dtype in _FLOATS and (not ops or node.op in ops):
            found.add(node)
            pending += node.operands()
    return found


def _stepped(node: Node) -> list[Value]:
    if node.op in _STEPS or (node.op == "Cast" and node.output.dtype not in _FLOATS):
        return node.operands()
    if node.op in ("Resize", "Upsample"):  # its scales decide a size
        return node.operands()[1:]
    return node.operands() if node.op.startswith("ai.onnx.ml::TreeEnsemble") else []

"""Take the jagged ops' functions out before the passes, and write them anew afterwards."""

from onnx import ModelProto

from onnxopt.ir import Graph, Model, Node
from onnxopt.ir.calls import functions_running
from onnxopt.ir.tensor import bits
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import (
    BATCHED_BAG_OP,
    DOMAIN,
    VERSION,
    check_tables,
    is_jagged,
    is_ours,
    variant_of,
)


def our_nodes(model: Model) -> list[Node]:
    if all(DOMAIN not in root.opsets for root in model.roots()):
        return []
    return [node for node in model.all_nodes() if is_jagged(node)]


def has_kernels(model: Model) -> bool:
    """Return whether the model holds jagged ops, and the op library can run them all."""
    found = our_nodes(model)
    dtypes = {value.dtype for node in found for value in node.operands()}
    return bool(found) and all(not dtype or bits(dtype) >= 8 for dtype in dtypes)


def take_bodies(model: Model) -> bool:
    """Remove the jagged ops' functions, and return whether the model ran without the library.

    Raises InputError for a node that does not fit its op.
    """
    found = our_nodes(model)
    for node in found:
        variant_of(node)
        if node.op == BATCHED_BAG_OP:
            check_tables(node)
    portable = all(map(model.callee, found)) and not functions_to_inline(model)
    if _can_write_bodies(model):
        model.functions = {
            key: body for key, body in model.functions.items() if not is_ours(*key[:2])
        }
    return portable


def functions_to_inline(model: Model) -> set[Graph]:
    """Return the functions that run a jagged node with an overload, which onnxruntime loses."""
    return functions_running(model, lambda node: is_jagged(node) and bool(variant_of(node)))


def can_add_our_ops(graph: Graph) -> bool:
    """Return whether a rule may put a jagged op into this graph."""
    model = graph.model
    is_main = graph.lineage()[-1] is model.graph  # a function would lose the overloads
    # The bodies raise the IR version, and every weight of an older model would become an input.
    return is_main and model.proto.ir_version >= 4 and _can_write_bodies(model)


def write_bodies(model: Model, exported: ModelProto) -> None:
    """Add the jagged ops' functions to a proto that was exported from `model`."""
    if our_nodes(model) and _can_write_bodies(model):
        bodies.add_bodies(exported)


def _can_write_bodies(model: Model) -> bool:
    """Return whether the opset allows our functions, and our domain has the version we know."""
    versions = {root.opsets.get(DOMAIN, VERSION) for root in model.roots()}
    return versions == {VERSION} and model.graph.opset >= bodies.FIRST_OPSET

"""The passes see our ops as built in: the bodies are taken out first, and written anew last."""

from onnx import ModelProto

from onnxopt.ir import Graph, Model, Node
from onnxopt.ir.calls import functions_running
from onnxopt.ir.tensor import bits
from onnxopt.jagged import bodies, nodes
from onnxopt.jagged.schemas import DOMAIN, VERSION, is_jagged, is_ours, variant_of


def our_nodes(model: Model) -> list[Node]:
    if all(DOMAIN not in root.opsets for root in model.roots()):
        return []
    return [node for node in model.all_nodes() if is_jagged(node)]


def has_kernels(model: Model) -> bool:
    """Whether it holds our ops, and the op library can run them all."""
    found = our_nodes(model)
    dtypes = {value.dtype for node in found for value in node.operands()}
    return bool(found) and all(not dtype or bits(dtype) >= 8 for dtype in dtypes)


def take_bodies(model: Model) -> bool:
    """Returns whether the model could run without the op library.

    Raises InputError for a node that does not fit its op.
    """
    found = our_nodes(model)
    for node in found:
        variant_of(node)
    portable = all(map(model.callee, found)) and not functions_to_inline(model)
    if _can_write_bodies(model):
        model.functions = {
            key: body for key, body in model.functions.items() if not is_ours(*key[:2])
        }
    return portable


def functions_to_inline(model: Model) -> set[Graph]:
    """Those that run one of our nodes that has an overload, which onnxruntime loses there."""
    return functions_running(model, lambda node: is_jagged(node) and bool(variant_of(node)))


def can_add_our_ops(graph: Graph) -> bool:
    """Before IR 4, every weight would become an input once the version is raised for the bodies."""
    model = graph.model
    is_main = graph.lineage()[-1] is model.graph  # and not a function, which loses overloads
    return is_main and model.proto.ir_version >= 4 and _can_write_bodies(model)


def write_bodies(model: Model, exported: ModelProto) -> None:
    if our_nodes(model) and _can_write_bodies(model):
        nodes.add_bodies(exported)


def _can_write_bodies(model: Model) -> bool:
    """A later version of our domain is somebody else's to us, and its functions are left alone."""
    versions = {root.opsets.get(DOMAIN, VERSION) for root in model.roots()}
    return versions == {VERSION} and model.graph.opset >= bodies.FIRST_OPSET

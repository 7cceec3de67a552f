"""The passes see our ops as built in: the bodies are taken out first, and written anew last."""

from onnx import ModelProto

from onnxopt.ir import Model, Node
from onnxopt.jagged import bodies, nodes
from onnxopt.jagged.schemas import DOMAIN, OPS, VERSION, is_ours, op_of


def our_nodes(model: Model) -> list[Node]:
    if all(DOMAIN not in root.opsets for root in model.roots()):
        return []
    return [node for graph in model.scopes() for node in graph.nodes() if op_of(node)]


def take_bodies(model: Model) -> bool:
    """Returns whether the model could run without the op library.

    Raises InputError for a node that does not fit its op.
    """
    found = our_nodes(model)
    for node in found:
        OPS[node.proto.op_type].options(node.inputs, node.outputs, repr(node))
    portable = all(model.callee(node) for node in found)
    if _can_write_bodies(model):
        model.functions = {
            key: body for key, body in model.functions.items() if not is_ours(*key[:2])
        }
    return portable


def write_bodies(model: Model, exported: ModelProto) -> None:
    if our_nodes(model) and _can_write_bodies(model):
        nodes.add_bodies(exported)


def _can_write_bodies(model: Model) -> bool:
    """A later version of our domain is somebody else's to us, and its functions are left alone."""
    versions = {root.opsets.get(DOMAIN, VERSION) for root in model.roots()}
    return versions == {VERSION} and model.graph.opset >= bodies.FIRST_OPSET

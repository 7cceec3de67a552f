"""Build our nodes as protos, and give a model the functions that stand in for their kernels."""

from collections.abc import Iterable, Iterator, Sequence

from onnx import FunctionProto, ModelProto, NodeProto, helper

from onnxopt.errors import InputError
from onnxopt.ir.importer import graph_protos, read_opsets
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import DOMAIN, INDEX_SELECT, OPS, PERMUTE, VERSION, Op, is_ours


def permute_node(
    permute: str,
    lengths: str,
    values: str,
    outputs: Sequence[str],
    *,
    weights: str | None = None,
    batch_sizes: str | None = None,
    total: str | None = None,
    total_samples: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """A JaggedPermute. `outputs` name the new lengths, the values and, if any, the weights."""
    inputs = [permute, lengths, values, weights, batch_sizes, total, total_samples]
    return _node(PERMUTE, inputs, outputs, name)


def index_select_node(
    indices: str,
    lengths: str,
    values: str,
    outputs: Sequence[str],
    *,
    weights: str | None = None,
    total: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """A KeyedJaggedIndexSelect, with `outputs` as in `permute_node`."""
    return _node(INDEX_SELECT, [indices, lengths, values, weights, total], outputs, name)


def _node(op: Op, inputs: list[str | None], outputs: Sequence[str], name: str | None) -> NodeProto:
    names = [given or "" for given in inputs]
    while names and not names[-1]:
        names.pop()
    results = [outputs] if isinstance(outputs, str) else outputs
    node = helper.make_node(op.name, names, results, name, domain=DOMAIN)
    _link(node)
    return node


def add_bodies(model: ModelProto) -> None:
    """Make a model that has our nodes run with or without the op library, by changing it in place.

    It gains a local function for each kind of node, the import of our domain and, if its own is
    lower, IR version 10. Call it again after changing the nodes or the opset.
    """
    others = [
        function for function in model.functions if not is_ours(function.domain, function.name)
    ]
    roots: list[tuple[ModelProto | FunctionProto, list[NodeProto]]] = [
        (model, list(_our_nodes(model.graph.node))),
        *((function, list(_our_nodes(function.node))) for function in others),
    ]
    nodes = [node for _, found in roots for node in found]
    opset = read_opsets(model.opset_import).get("", 0)
    if nodes and opset < bodies.FIRST_OPSET:
        raise InputError(
            f"the jagged ops need opset {bodies.FIRST_OPSET} or newer; the model has {opset}"
        )
    for root, _ in roots:
        if (version := read_opsets(root.opset_import).get(DOMAIN, VERSION)) != VERSION:
            raise InputError(f"this onnxopt knows {DOMAIN} version {VERSION}, not {version}")
    for node in nodes:
        _options(node)  # nothing is changed until all are found sound

    kinds = sorted({(node.op_type, _link(node)) for node in nodes})
    for position, function in reversed(list(enumerate(model.functions))):
        if is_ours(function.domain, function.name):
            del model.functions[position]
    for position, (name, options) in enumerate(kinds):  # ahead of the functions that call them
        model.functions.insert(position, bodies.function(OPS[name], options, opset))
    for root, found in roots:
        if (found or (nodes and root is model)) and DOMAIN not in read_opsets(root.opset_import):
            root.opset_import.add(domain=DOMAIN, version=VERSION)
    if nodes:
        model.ir_version = max(model.ir_version, bodies.IR_VERSION)


def _our_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        if is_ours(node.domain, node.op_type):
            yield node
        for attribute in node.attribute:
            for graph in graph_protos(attribute):
                yield from _our_nodes(graph.node)


def _options(node: NodeProto) -> list[str]:
    described = f"{node.op_type} node {node.name or (node.output[0] if node.output else '')!r}"
    return OPS[node.op_type].options(node.input, node.output, described)


def _link(node: NodeProto) -> tuple[str, ...]:
    """Point a node at the overload for the optional inputs that it has, and return those."""
    options = _options(node)
    node.ClearField("overload")
    if options:
        node.overload = bodies.overload(options)
    while not node.output[-1]:
        node.output.pop()
    return tuple(options)

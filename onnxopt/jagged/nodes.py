"""Build our nodes as protos, and give a model the functions that stand in for their kernels."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from google.protobuf.message import EncodeError
from onnx import FunctionProto, ModelProto, NodeProto, helper, inliner

from onnxopt.common.errors import InputError
from onnxopt.common.text import one_line
from onnxopt.ir.importer import node_protos, read_opsets
from onnxopt.jagged import bodies
from onnxopt.jagged.schemas import (
    BATCHED_BAG,
    DOMAIN,
    EMBEDDING_BAG,
    INDEX_SELECT,
    MODES,
    OPS,
    PERMUTE,
    VERSION,
    Op,
    is_ours,
)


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
    """Make a JaggedPermute node. `outputs` name the new lengths, values and any weights."""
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
    """Make a KeyedJaggedIndexSelect node, with `outputs` as in `permute_node`."""
    return _node(INDEX_SELECT, [indices, lengths, values, weights, total], outputs, name)


def embedding_bag_node(
    table: str,
    indices: str,
    offsets: str,
    output: str,
    *,
    weights: str | None = None,
    mode: str = "sum",
    strict: bool = True,
    name: str | None = None,
) -> NodeProto:
    """Make an EmbeddingBag node. `offsets` has one entry more than there are bags."""
    inputs = [table, indices, offsets, weights]
    return _node(EMBEDDING_BAG, inputs, [output], name, mode=mode, strict=None if strict else 0)


def batched_bag_node(
    indices: str,
    offsets: str,
    tables: Sequence[str],
    output: str,
    *,
    key_count: int,
    bits: Sequence[int],
    keys: Sequence[int] | None = None,
    feature_tables: Sequence[int] | None = None,
    modes: Sequence[str] | None = None,
    weights: str | None = None,
    name: str | None = None,
) -> NodeProto:
    """Make a BatchedEmbeddingBag node. By default, feature `i` sums key `i` in table `i`."""
    feature_tables = range(len(tables)) if feature_tables is None else feature_tables
    modes = ["sum"] * len(feature_tables) if modes is None else modes
    if not (feature_tables and {*modes} <= {*MODES}):
        raise InputError("a BatchedEmbeddingBag needs features, whose modes are sum, mean or max")
    return _node(
        BATCHED_BAG,
        [indices, offsets, weights, *tables],
        [output],
        name,
        key_count=key_count,
        keys=range(len(feature_tables)) if keys is None else keys,
        tables=feature_tables,
        modes=[MODES.index(mode) for mode in modes],
        bits=bits,
    )


def _node(
    op: Op, inputs: list[str | None], outputs: Sequence[str], name: str | None, **attributes: Any
) -> NodeProto:
    names = [operand or "" for operand in inputs]
    results = [outputs] if isinstance(outputs, str) else outputs
    node = helper.make_node(op.name, names, results, name, domain=DOMAIN, **attributes)
    _link(node)
    return node


def add_bodies(model: ModelProto) -> None:
    """Make a model that has our nodes run with or without the op library, by changing it in place.

    It gains a local function for each kind of node, the import of our domain and, if its own is
    lower, IR version 10. Call it again after changing the nodes or the opset.

    onnxruntime loses the overload of a node in a local function, so functions that hold one of our
    nodes with an overload are inlined.
    """
    if not isinstance(model, ModelProto):
        raise InputError(f"add_bodies changes an onnx.ModelProto, not a {type(model).__name__}")
    others = [f for f in model.functions if not is_ours(f.domain, f.name)]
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
        _variant(node)  # nothing is changed until all are found sound
    if holders := _functions_to_inline(others):
        add_bodies(inlined := _inlined(model, holders))
        model.CopyFrom(inlined)
        return

    kinds = sorted({(node.op_type, _link(node)) for node in nodes})
    for position, function in reversed(list(enumerate(model.functions))):
        if is_ours(function.domain, function.name):
            del model.functions[position]
    for position, (name, variant) in enumerate(kinds):  # ahead of the functions that call them
        model.functions.insert(position, bodies.function(OPS[name], variant, opset))
    for root, found in roots:
        if (found or (nodes and root is model)) and DOMAIN not in read_opsets(root.opset_import):
            root.opset_import.add(domain=DOMAIN, version=VERSION)
    if nodes:
        model.ir_version = max(model.ir_version, bodies.IR_VERSION)


def _functions_to_inline(functions: list[FunctionProto]) -> list[tuple[str, str]]:
    """Return the functions that run a jagged node with an overload, also by way of others."""
    found = [f for f in functions if any(map(_variant, _our_nodes(f.node)))]
    for inner in found:
        key = inner.domain, inner.name
        callers = (
            f for f in functions if any((n.domain, n.op_type) == key for n in node_protos(f.node))
        )
        found += [caller for caller in callers if caller not in found]
    return [(function.domain, function.name) for function in found]


def _inlined(model: ModelProto, functions: list[tuple[str, str]]) -> ModelProto:
    try:
        inlined = inliner.inline_selected_functions(model, functions)
    except (RuntimeError, ValueError, EncodeError) as error:
        raise InputError(f"cannot inline {functions[0][1]}: {one_line(error)}") from None
    called = {(node.domain, node.op_type) for node in node_protos(inlined.graph.node)}
    if stuck := called.intersection(functions):
        raise InputError(
            f"function {min(stuck)[1]} holds a jagged op with an overload and must be inlined; "
            "give it the model's opset imports"
        )
    kept = [f for f in inlined.functions if (f.domain, f.name) not in functions]
    del inlined.functions[:]
    inlined.functions.extend(kept)
    return inlined


def _our_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    return (node for node in node_protos(nodes) if is_ours(node.domain, node.op_type))


def _variant(node: NodeProto) -> list[str]:
    described = f"{node.op_type} node {node.name or (node.output[0] if node.output else '')!r}"
    return OPS[node.op_type].variant(node, node.input, node.output, described)


def _link(node: NodeProto) -> tuple[str, ...]:
    """Point a node at the overload for its variant, and return the variant."""
    variant = _variant(node)
    node.ClearField("overload")
    if variant:
        node.overload = bodies.overload(variant)
    for names in (node.input, node.output):
        while not names[-1]:
            names.pop()
    return tuple(variant)

"""Express the jagged ops as local functions of standard ops, for a runtime without our library.

A body cannot ask whether an optional input is there, or branch on an attribute. So each variant
of an op has its own overload.
"""

from collections.abc import Iterable, Iterator, Sequence
from hashlib import sha256

from google.protobuf.message import EncodeError
from onnx import FunctionProto, ModelProto, NodeProto, helper, inliner

from onnxopt.common.errors import InputError
from onnxopt.common.text import one_line
from onnxopt.ir.importer import node_protos, read_opsets
from onnxopt.jagged.batching import BatchedBody
from onnxopt.jagged.permuting import PermutingBody
from onnxopt.jagged.pooling import PoolingBody
from onnxopt.jagged.schemas import BATCHED_BAG, DOMAIN, OPS, VERSION, Op, Permuting, is_ours

FIRST_OPSET = 11  # of CumSum and Range
IR_VERSION = 10  # the first with overloads


def overload(variant: Sequence[str]) -> str:
    """Return the name of a variant. One with a layout is too long to be spelled out."""
    name = ",".join(variant)
    return sha256(name.encode()).hexdigest()[:16] if "[" in name else name


def function(op: Op, variant: Sequence[str], opset: int, dtype: int | None = None) -> FunctionProto:
    """Return the function for one variant of an op. `PoolingBody` explains `dtype`."""
    body: PermutingBody | PoolingBody
    if isinstance(op, Permuting):
        body = PermutingBody(op, variant, opset)
    elif op is BATCHED_BAG:
        body = BatchedBody(variant, opset)
    else:
        body = PoolingBody(variant, opset, dtype)
    outputs = body.write()
    return FunctionProto(
        domain=DOMAIN,
        name=op.name,
        overload=overload(variant) or None,
        input=op.parameters(variant),
        attribute=op.attributes,
        output=outputs,
        node=body.nodes,
        opset_import=[helper.make_opsetid("", opset)],
    )


def link(node: NodeProto) -> tuple[str, ...]:
    """Point a node at the overload for its variant, and return the variant."""
    variant = _variant(node)
    node.ClearField("overload")
    if variant:
        node.overload = overload(variant)
    for names in (node.input, node.output):
        while not names[-1]:
            names.pop()
    return tuple(variant)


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
        *((other, list(_our_nodes(other.node))) for other in others),
    ]
    nodes = [node for _, found in roots for node in found]
    opset = read_opsets(model.opset_import).get("", 0)
    if nodes and opset < FIRST_OPSET:
        raise InputError(f"the jagged ops need opset {FIRST_OPSET} or newer; the model has {opset}")
    for root, _ in roots:
        if (version := read_opsets(root.opset_import).get(DOMAIN, VERSION)) != VERSION:
            raise InputError(f"this onnxopt knows {DOMAIN} version {VERSION}, not {version}")
    for node in nodes:
        _variant(node)  # nothing is changed until all are found sound
    if holders := _functions_to_inline(others):
        add_bodies(inlined := _inlined(model, holders))
        model.CopyFrom(inlined)
        return

    kinds = sorted({(node.op_type, link(node)) for node in nodes})
    for position, old in reversed(list(enumerate(model.functions))):
        if is_ours(old.domain, old.name):
            del model.functions[position]
    for position, (name, variant) in enumerate(kinds):  # ahead of the functions that call them
        model.functions.insert(position, function(OPS[name], variant, opset))
    for root, found in roots:
        if (found or (nodes and root is model)) and DOMAIN not in read_opsets(root.opset_import):
            root.opset_import.add(domain=DOMAIN, version=VERSION)
    if nodes:
        model.ir_version = max(model.ir_version, IR_VERSION)


def _functions_to_inline(functions: list[FunctionProto]) -> list[tuple[str, str]]:
    """Return the functions that run a jagged node with an overload, also by way of others."""
    found = [f for f in functions if any(map(_variant, _our_nodes(f.node)))]
    for inner in found:
        key = inner.domain, inner.name
        callers = (
            f for f in functions if any((n.domain, n.op_type) == key for n in node_protos(f.node))
        )
        found += [caller for caller in callers if caller not in found]
    return [(f.domain, f.name) for f in found]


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

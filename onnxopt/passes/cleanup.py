"""Remove what contributes nothing to the outputs."""

from collections.abc import Callable

from onnxopt.analysis.effects import Effects
from onnxopt.ir import Graph, Model, Node, Value
from onnxopt.ir.calls import functions_run_by
from onnxopt.ir.schemas import domain_of
from onnxopt.passes.context import Context
from onnxopt.rewrite.rules import Apply


def remove_dead_code(model: Model, _context: Context) -> int:
    """Nodes and initializers that no output depends on go."""
    effects = Effects()
    return sum(sweep(root, effects.is_removable) for root in model.roots())


def sweep(graph: Graph, is_removable: Callable[[Node], bool]) -> int:
    """Remove the unused nodes and initializers of a graph and its subgraphs, and count them."""
    removed = 0
    for node in reversed(graph.nodes()):
        if not node.is_used and is_removable(node):
            graph.remove(node)
            removed += 1
        else:
            for subgraph in node.subgraphs:
                removed += sweep(subgraph, is_removable)
    inputs = set(graph.inputs)
    for value in [v for v in graph.initializers if not v.uses and v not in inputs]:
        graph.drop_initializer(value)
        removed += 1
    return removed


def remove_identities(model: Model, _context: Context) -> int:
    """Identity nodes go, except where an output needs one to have a name of its own."""
    removed = 0
    for node in model.all_nodes():
        if (source := _behind_identity(node)) is not None:
            node.graph.replace(node.output, source)
            node.graph.remove(node)
            removed += 1
    return removed


def identity_remover(_context: Context) -> Apply:
    """Return the follow-up that does the work of `remove_identities` on one node."""
    return lambda node, _: _behind_identity(node)


def _behind_identity(node: Node) -> Value | None:
    if node.op != "Identity" or node.frozen:
        return None
    source = node.operand(0)
    return source if not node.output.is_output or node.graph.can_return(source) else None


def remove_unused_functions(model: Model, _context: Context) -> int:
    """Local functions that nothing calls go."""
    return drop_uncalled_functions(model)


def drop_uncalled_functions(model: Model) -> int:
    if not model.functions or _has_unindexed_nodes(model):
        return 0
    used = set(functions_run_by(model.graph.all_nodes()))
    before = len(model.functions)
    model.functions = {key: body for key, body in model.functions.items() if body in used}
    return before - len(model.functions)


def remove_unused_opsets(model: Model, _context: Context) -> int:
    """Imports of domains that no node uses go."""
    if _has_unindexed_nodes(model):
        return 0
    used = {root: {domain_of(node) for node in root.all_nodes()} for root in model.roots()}
    # onnxruntime inlines functions into the main graph, whose imports must then cover them.
    used[model.graph] = set().union(*used.values())
    unused = [(r, domain) for r in used for domain in r.opsets if domain and domain not in used[r]]
    if not used[model.graph] and "" not in model.graph.opsets:  # a model must import something
        return 0
    for root, domain in unused:
        del root.opsets[domain]
    return len(unused)


def _has_unindexed_nodes(model: Model) -> bool:
    """Return whether the model has a training graph, or a graph as a function's default."""
    defaults = (
        a for f in model.functions.values() for a in getattr(f.proto, "attribute_proto", ())
    )
    return bool(model.proto.training_info) or any(a.HasField("g") or a.graphs for a in defaults)

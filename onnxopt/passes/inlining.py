"""Put the body of a branch or a function in place of the node that runs it."""

from collections.abc import Callable, Collection, MutableSequence

from onnx import AttributeProto, FunctionProto, NodeProto

from onnxopt.ir import Graph, Model, Node, Value
from onnxopt.ir.exporter import export_function
from onnxopt.ir.importer import graph_protos, import_body
from onnxopt.ir.schemas import domain_of, find_schema, version_of
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.rules import Apply


def inline_ifs(model: Model, _context: Context) -> int:
    """An If whose condition is a constant becomes the branch that it takes."""
    return sum(_inline_ifs(root, _branch_taken) for root in model.roots())


def inline_only_branches(model: Model, context: Context) -> int:
    """An If becomes one branch where the other would make the model fail on every input."""
    known = context.facts.only_branches
    return sum(_inline_ifs(root, known.get) for root in model.roots()) if known else 0


def if_inliner(_context: Context) -> Apply:
    """Return the follow-up that does the work of `inline_ifs` on one node."""

    def inline(node: Node, graph: Builder) -> list[Value] | None:
        branch = _branch_to_inline(node, _branch_taken)
        return None if branch is None else graph.inline(branch)

    return inline


def _branch_to_inline(node: Node, choose: Callable[[Node], Graph | None]) -> Graph | None:
    branch = choose(node) if node.op == "If" and not node.frozen else None
    if branch is None or branch.inputs or branch.annotated:
        return None
    return branch if len(branch.outputs) == len(node.outputs) else None


def _inline_ifs(graph: Graph, choose: Callable[[Node], Graph | None]) -> int:
    inlined = 0
    for node in graph.nodes():
        branch = _branch_to_inline(node, choose)
        for subgraph in node.subgraphs if branch is None else [branch]:
            inlined += _inline_ifs(subgraph, choose)
        if branch is not None:
            graph.splice(branch, node)
            inlined += 1
    return inlined


def _branch_taken(node: Node) -> Graph | None:
    condition = node.operand(0).const
    if condition is None or condition.size != 1:
        return None
    return node.subgraph("then_branch" if condition.numpy().item() else "else_branch")


def inline_functions(model: Model, _context: Context) -> int:
    """Calls of local functions become their bodies (with --inline-functions)."""
    return inline_calls(model)


def inline_calls(model: Model, only: Collection[Graph] | None = None) -> int:
    """Inline the calls of all functions, or of `only` these. Returns the number of calls."""
    templates: dict[Graph, FunctionProto | None] = {}
    inlined, pending = 0, model.graph.nodes()[::-1]
    while pending:
        node = pending.pop()
        # A graph that is passed as an attribute may read the caller's values by name.
        function = None if node.frozen or node.subgraphs else model.callee(node)
        if function is not None and function not in templates:
            wanted = (only is None or function in only) and _fits(function)
            templates[function] = export_function(function) if wanted else None
        if function is None or (template := templates[function]) is None:
            pending += [inner for graph in node.subgraphs for inner in graph.nodes()][::-1]
            continue
        for domain, version in function.opsets.items():
            node.graph.opsets.setdefault(domain, version)
        body = import_body(instance(template, node), node)
        pending += body.nodes()[::-1]
        node.graph.splice(body, node)
        inlined += 1
    return inlined


def _fits(function: Graph) -> bool:
    """Return whether each op in the body means the same under the main graph's opsets."""
    opsets = function.model.graph.opsets
    name = function.proto.name
    if not getattr(function.proto, "domain", "") and find_schema(name, opsets.get("", 0)):
        return False  # named like a standard op: runtimes disagree on which of the two runs
    for node in function.all_nodes():
        theirs = version_of(node)
        ours = opsets.get(domain_of(node), theirs)
        if ours != theirs and function.model.callee(node) is None:
            old, new = (find_schema(node.op, version) for version in (theirs, ours))
            if old is None or new is None or old.since_version != new.since_version:
                return False
    return True


def instance(template: FunctionProto, call: Node) -> FunctionProto:
    """Return a copy of a function with one call's attributes, less the inputs that it omits."""
    body = FunctionProto()
    body.CopyFrom(template)
    body.ClearField("value_info")  # a function's types may differ from call to call
    given = {a.name: a for a in (*template.attribute_proto, *call.proto.attribute)}
    omitted = {name for position, name in enumerate(body.input) if call.input(position) is None}
    _bind(body.node, given, omitted)
    return body


def _bind(
    nodes: MutableSequence[NodeProto], given: dict[str, AttributeProto], omitted: set[str]
) -> None:
    for node in nodes:
        node.input[:] = ["" if name in omitted else name for name in node.input]
        for attribute in list(node.attribute):
            if not attribute.ref_attr_name:
                for graph in graph_protos(attribute):
                    _bind(graph.node, given, omitted)
            elif attribute.ref_attr_name in given:
                name = attribute.name
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)

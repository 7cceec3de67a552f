"""Changes to a model for the sake of a check.

They are made with protobuf alone, so that a fault in our IR cannot be on both sides.
"""

from collections.abc import Iterator, Mapping, Sequence

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from onnxopt.ir import traits
from onnxopt.ir.importer import graph_protos, node_protos, standard_domain

BRANCHES = "onnxopt.branches"  # the output that `trace_branches` adds


def _subgraphs(nodes: Sequence[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in (graph for attribute in node.attribute for graph in graph_protos(attribute)):
            yield graph
            yield from _subgraphs(graph.node)


def _is(node: NodeProto, *ops: str) -> bool:
    return node.op_type in ops and not standard_domain(node.domain)


def retarget(model: ModelProto, outputs: Sequence[str]) -> None:
    """So that the original takes the sizes and gives the outputs that the user has chosen."""
    for graph in (model.graph, *_subgraphs(model.graph.node)):
        for info in (*graph.input, *graph.output, *graph.value_info):
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
    present = {info.name for info in model.graph.output}
    model.graph.output.extend(ValueInfoProto(name=n) for n in outputs if n not in present)


def cut(
    model: ModelProto,
    inputs: Sequence[ValueInfoProto],
    pinned: Sequence[str],
    outputs: Sequence[str],
) -> None:
    """Keep what lies between `inputs`, beside which it is fed the `pinned` ones, and `outputs`."""
    graph, fed, needed = model.graph, {info.name for info in inputs}, set(outputs)
    for position in reversed(range(len(graph.node))):
        node = graph.node[position]
        node.output[:] = [f"{name}.unused" if name in fed else name for name in node.output]
        if needed.isdisjoint(node.output):
            del graph.node[position]
            continue
        needed.update(name for inner in node_protos([node]) for name in inner.input if name)
        needed.update(info.name for inner in _subgraphs([node]) for info in inner.output)
    stored = {tensor.name for tensor in graph.initializer} - fed
    kept = [info for info in graph.input if info.name in stored or info.name in pinned]
    del graph.input[:], graph.output[:]
    graph.input.extend([*inputs, *kept])


def relocate(model: ModelProto, locations: Mapping[str, str]) -> None:
    """Point external data at other files."""
    roots = (model.graph.node, *(function.node for function in model.functions))
    graphs = (model.graph, *(graph for nodes in roots for graph in _subgraphs(nodes)))
    stored = (tensor for graph in graphs for tensor in graph.initializer)
    attributes = (a for nodes in roots for node in node_protos(nodes) for a in node.attribute)
    for tensor in (*stored, *(attribute.t for attribute in attributes if attribute.HasField("t"))):
        for entry in (entry for entry in tensor.external_data if entry.key == "location"):
            entry.value = locations.get(entry.value, entry.value)


def seed(model: ModelProto) -> None:
    """One seed for every random node that has none, so that two models' nodes need no matching."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in node_protos(nodes):
            if _is(node, *traits.RANDOM) and all(a.name != "seed" for a in node.attribute):
                node.attribute.append(helper.make_attribute("seed", 1.0))


def trace_branches(model: ModelProto) -> list[str]:
    """Adds an output that counts the runs of each If's branches, and returns their names."""
    if any(_is(node, "If") for function in model.functions for node in node_protos(function.node)):
        model.CopyFrom(inliner.inline_local_functions(model))
    tracer = _Tracer(2 * sum(_is(node, "If") for node in node_protos(model.graph.node)))
    counts = tracer.graph(model.graph, [])
    model.graph.node.append(helper.make_node("Identity", [counts], [BRANCHES]))
    model.graph.output.append(tracer.info(BRANCHES))
    return tracer.labels


class _Tracer:
    def __init__(self, size: int) -> None:
        self.labels: list[str] = []
        self._size, self._names = size, 0

    def info(self, name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [self._size])

    def graph(self, graph: GraphProto, terms: list[str], own: int | None = None) -> str:
        """The name of the sum of `terms`, the counts of the graph's nodes, and its `own` run."""
        zeros, here = self._name(), self._name()
        for node in graph.node:
            if _is(node, "If"):
                terms.append(self._if(node))
            elif _is(node, "Loop", "Scan") and any(_is(n, "If") for n in node_protos([node])):
                terms.append(self._loop(node, zeros))
        for name, one in ((zeros, None), (here, own)):
            counts = [float(position == one) for position in range(self._size)]
            tensor = helper.make_tensor(name, TensorProto.FLOAT, [self._size], counts)
            graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        graph.node.append(helper.make_node("Sum", [here, *terms], [total := self._name()]))
        return total

    def _if(self, node: NodeProto) -> str:
        name = node.name or next(iter(node.output), "")
        for branch in (attribute for attribute in node.attribute if attribute.HasField("g")):
            self.labels.append(f"{branch.name} of If node {name!r}")
            branch.g.output.append(self.info(self.graph(branch.g, [], len(self.labels) - 1)))
        node.output.append(self._name())
        return node.output[-1]

    def _loop(self, node: NodeProto, zeros: str) -> str:
        """The counts become its first carried value."""
        (body,) = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
        before, after, lead = self._name(), self._name(), int(node.op_type == "Loop")
        node.input.extend([""] * (2 * lead - len(node.input)))
        node.input.insert(2 * lead, zeros)
        node.output.insert(0, after)
        body.input.insert(2 * lead, self.info(before))
        body.output.insert(lead, self.info(self.graph(body, [before])))
        return after

    def _name(self) -> str:
        self._names += 1
        return f"{BRANCHES}.{self._names}"

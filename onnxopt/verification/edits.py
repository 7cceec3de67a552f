"""Edit a model for the sake of a check.

The edits use protobuf alone, so that a fault in our IR cannot be on both sides.
"""

from collections.abc import Iterator, Mapping, MutableSequence, Sequence
from typing import Any

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, inliner

from onnxopt.ir.importer import graph_protos, node_protos, standard_domain
from onnxopt.ops import groups

BRANCHES = "onnxopt.branches"  # the output that `trace_branches` adds


def _subgraphs(nodes: Sequence[NodeProto]) -> Iterator[GraphProto]:
    for node in nodes:
        for graph in (graph for attribute in node.attribute for graph in graph_protos(attribute)):
            yield graph
            yield from _subgraphs(graph.node)


def _is(node: NodeProto, *ops: str) -> bool:
    return node.op_type in ops and not standard_domain(node.domain)


def _is_contrib(node: NodeProto, *ops: str) -> bool:
    return node.op_type in ops and node.domain == "com.microsoft"


def retarget(model: ModelProto, outputs: Sequence[str]) -> None:
    """Let the original take any sizes, and return the outputs that the user has chosen."""
    for graph in (model.graph, *_subgraphs(model.graph.node)):
        for info in (*graph.input, *graph.output, *graph.value_info):
            for dim in info.type.tensor_type.shape.dim:
                dim.Clear()
    present = {info.name for info in model.graph.output}
    model.graph.output.extend(ValueInfoProto(name=n) for n in outputs if n not in present)


def forget_declarations(model: ModelProto) -> None:
    """Keep onnxruntime from believing the names of dims, or that an input is a scalar."""
    for info in (*model.graph.input, *model.graph.output):
        for dim in (dim for dim in info.type.tensor_type.shape.dim if dim.dim_param):
            dim.Clear()
        if info.type.HasField("tensor_type") and not info.type.tensor_type.shape.dim:
            info.type.tensor_type.ClearField("shape")


def cut(
    model: ModelProto,
    inputs: Sequence[ValueInfoProto],
    pinned: Sequence[str],
    outputs: Sequence[str],
) -> None:
    """Keep only the nodes between `inputs` and `outputs`. The `pinned` inputs stay too."""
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
    """Give each unseeded random node the same seed, so that two models draw the same numbers."""
    for nodes in (model.graph.node, *(function.node for function in model.functions)):
        for node in node_protos(nodes):
            if _is(node, *groups.RANDOM) and all(a.name != "seed" for a in node.attribute):
                node.attribute.append(helper.make_attribute("seed", 1.0))


def perturb_lookups(model: ModelProto) -> None:
    """Move each float that is read from a table by about one step, unless it is a whole number.

    A model that is fed ids has no other floats that could show how it amplifies rounding.
    """
    graph, nodes = model.graph, []
    tables = {t.name for t in graph.initializer if t.data_type == TensorProto.FLOAT}
    has_where = any(not standard_domain(o.domain) and o.version >= 9 for o in model.opset_import)
    step = helper.make_tensor("", TensorProto.FLOAT, [], [1 + 2**-23])
    for node in graph.node:
        nodes.append(node)
        is_own = _is_contrib(node, "EmbedLayerNormalization", "GatherBlockQuantized")
        table = node.input[:1] if _is(node, "Gather") else node.input[2:3] if is_own else ()
        if has_where and tables.intersection(table):
            y = node.output[0]
            x, factor, moved, floor, is_part = (f"{y}.onnxopt.{index}" for index in range(5))
            node.output[0] = x
            nodes += [
                helper.make_node("Constant", [], [factor], value=step),
                helper.make_node("Mul", [x, factor], [moved]),
                helper.make_node("Floor", [x], [floor]),
                helper.make_node("Less", [floor, x], [is_part]),
                helper.make_node("Where", [is_part, moved, x], [y]),
            ]
    _set_nodes(graph, nodes)


def unround(model: ModelProto) -> None:
    """Let the products behind each DynamicQuantizeLinear take its input as it is, in floats.

    Such a node measures its range over the padding too, so --unpad changes all its roundings. A
    MatMulNBits loses its accuracy level, at which the last bit of an input may flip a rounding.
    """
    for body in (model.graph.node, *(function.node for function in model.functions)):
        for node in (node for node in node_protos(body) if _is_contrib(node, "MatMulNBits")):
            for attribute in (x for x in node.attribute if x.name == "accuracy_level"):
                attribute.i = 0
    graph, nodes, zeros = model.graph, list[NodeProto](), set[str]()

    def add(op: str, inputs: Sequence[str], name: str = "", **attributes: Any) -> str:
        name = name or f"onnxopt.unrounded.{len(nodes)}"
        nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def centered(x: str, zero: str) -> str:
        x, zero = (name and add("Cast", [name], to=TensorProto.FLOAT) for name in (x, zero))
        return add("Sub", [x, zero]) if zero else x

    def real(x: str, scale: str, zero: str) -> str:
        return add("Mul", [centered(x, zero), scale])

    def affine(a: str, b: str, bias: str, name: str) -> None:
        product = add("MatMul", [a, b])
        add("Add" if bias else "Identity", [product, bias] if bias else [product], name)

    for node in graph.node:
        x = [*node.input, *[""] * 9]
        if _is(node, "DynamicQuantizeLinear"):
            add("Identity", node.input, node.output[0])
            for name, number in zip(node.output[1:], (1, 0), strict=False):
                add(
                    "Constant",
                    [],
                    name,
                    value=helper.make_tensor("", TensorProto.FLOAT, [], [number]),
                )
            zeros.update(filter(None, node.output[2:]))
        elif _is_contrib(node, "DynamicQuantizeMatMul"):
            affine(x[0], real(x[1], x[2], x[3]), x[4], node.output[0])
        elif zeros.isdisjoint(node.input):
            nodes.append(node)
        elif _is_contrib(node, "MatMulIntegerToFloat"):
            affine(real(x[0], x[2], x[4]), real(x[1], x[3], x[5]), x[6], node.output[0])
        elif _is_contrib(node, "QAttention"):
            node.input[:] = real(x[0], x[3], x[6]), real(x[1], x[4], x[7]), x[2], x[5], x[8]
            node.op_type = "Attention"
            nodes.append(node)
        elif _is(node, "ConvInteger", "MatMulInteger"):
            a, b, a_zero, b_zero = [*node.input, ""][:4]
            add(
                node.op_type.removesuffix("Integer"),
                [centered(a, a_zero), centered(b, b_zero)],
                node.output[0],
            )
            nodes[-1].attribute.extend(node.attribute)
        else:
            nodes.append(
                helper.make_node("Mul", node.input[:2], node.output)
                if _is(node, "DequantizeLinear")
                else node
            )
    _set_nodes(graph, nodes)
    del graph.value_info[:]


def _set_nodes(graph: GraphProto, nodes: Sequence[NodeProto]) -> None:
    ordered = GraphProto(node=nodes)
    del graph.node[:]
    graph.node.extend(ordered.node)


def trace_branches(model: ModelProto) -> list[str]:
    """Add an output that counts the runs of each If branch, and return the branches' names."""
    if any(_is(node, "If") for function in model.functions for node in node_protos(function.node)):
        model.CopyFrom(inliner.inline_local_functions(model))
    tracer = _Tracer()
    model.graph.output.append(tracer.join(model.graph, tracer.graph(model.graph), BRANCHES))
    return tracer.labels


class _Tracer:
    """Each If and each loop returns the counts of only the branches inside it, in their order."""

    def __init__(self) -> None:
        self.labels: list[str] = []
        self._names = 0

    def graph(self, graph: GraphProto) -> list[str]:
        """Trace the nodes of a graph, and return the names of their counts."""
        parts, starts = [], list[NodeProto]()
        for node in graph.node:
            if _is(node, "If"):
                parts.append(self._if(node))
            elif _is(node, "Loop", "Scan") and any(_is(n, "If") for n in node_protos([node])):
                parts.append(self._loop(node, starts))
        for start in starts:
            graph.node.insert(0, start)
        return parts

    def join(self, graph: GraphProto, parts: list[str], name: str = "") -> ValueInfoProto:
        name, parts = name or self._name(), parts or [self._counts(graph.node, [])]
        graph.node.append(helper.make_node("Concat", parts, [name], axis=0))
        return self._info(name)

    def _if(self, node: NodeProto) -> str:
        name, first, traced = node.name or next(iter(node.output), ""), len(self.labels), []
        for branch in (attribute for attribute in node.attribute if attribute.HasField("g")):
            self.labels.append(f"{branch.name} of If node {name!r}")
            traced.append((branch.g, len(self.labels), self.graph(branch.g), len(self.labels)))
        for graph, start, parts, end in traced:
            head = self._counts(graph.node, [0] * (start - first - 1) + [1])
            rest = len(self.labels) - end
            tail = [self._counts(graph.node, [0] * rest)] if rest else []
            graph.output.append(self.join(graph, [head, *parts, *tail]))
        node.output.append(self._name())
        return node.output[-1]

    def _loop(self, node: NodeProto, starts: list[NodeProto]) -> str:
        """Carry the counts of a loop as its first value, and return the name of their total."""
        (body,) = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
        before, total, after = self._name(), self._name(), self._name()
        first, lead = len(self.labels), int(node.op_type == "Loop")
        counts = self.join(body, self.graph(body)).name
        body.node.append(helper.make_node("Sum", [before, counts], [total]))
        node.input.extend([""] * (2 * lead - len(node.input)))
        node.input.insert(2 * lead, self._counts(starts, [0] * (len(self.labels) - first)))
        node.output.insert(0, after)
        body.input.insert(2 * lead, self._info(before))
        body.output.insert(lead, self._info(total))
        return after

    def _counts(self, nodes: MutableSequence[NodeProto], counts: list[int]) -> str:
        tensor = helper.make_tensor("", TensorProto.FLOAT, [len(counts)], counts)
        nodes.append(helper.make_node("Constant", [], [name := self._name()], value=tensor))
        return name

    def _info(self, name: str) -> ValueInfoProto:
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, [None])

    def _name(self) -> str:
        self._names += 1
        return f"{BRANCHES}.{self._names}"

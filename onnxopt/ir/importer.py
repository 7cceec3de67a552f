"""Index a skeleton proto: resolve names, order the nodes, and refuse what is no graph."""

import sys
from collections.abc import Iterable, Iterator, Sequence

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    ValueInfoProto,
)

from onnxopt.common.errors import InputError
from onnxopt.ir.calls import functions_callees_first
from onnxopt.ir.graph import Graph, Model
from onnxopt.ir.node import ATTRIBUTES, Node, Value, present_fields
from onnxopt.ir.payload import Vault
from onnxopt.ir.schemas import NEWEST_OPSET, SIMPLIFIED_NORM, check_signature, find_schema
from onnxopt.ir.tensor import Tensor

_GRAPH, _GRAPHS = AttributeProto.GRAPH, AttributeProto.GRAPHS
_OP, _DOMAIN, _OVERLOAD, _NAME, _INPUT, _OUTPUT, _DEVICES = (
    NodeProto.DESCRIPTOR.fields_by_name[name]
    for name in (
        "op_type",
        "domain",
        "overload",
        "name",
        "input",
        "output",
        "device_configurations",
    )
)

MOST_NESTING = 30  # of subgraphs. Protobuf allows 100 levels of messages, and each takes three.
TOO_DEEP = f"subgraphs are nested more than {MOST_NESTING} deep"
# Passes recurse through calls and subgraphs alike, and runtimes inline every call.
_MOST_CALL_DEPTH, _MOST_EXPANDED_NODES = 64, 5_000_000


def import_model(proto: ModelProto, vault: Vault) -> Model:
    """Index a model. The result takes `proto` over, and empties it down to a shell."""
    model = Model(proto, vault)
    bodies = {(f.domain, f.name, f.overload): f for f in proto.functions}
    if len(bodies) < len(proto.functions):
        raise InputError("two local functions have the same domain, name and overload")
    for key, body in bodies.items():
        model.functions[key] = Graph(model, body, read_opsets(body.opset_import))
    model.graph = Graph(model, proto.graph, read_opsets(proto.opset_import))
    for root in model.roots():
        _Scope(root, None).fill()
    del proto.functions[:]
    if model.functions:
        _check_expansion(model)
    return model


def _check_expansion(model: Model) -> None:
    """Refuse functions that nest too deeply, or stand for more nodes than any memory holds."""
    counts: dict[Graph, int] = {}
    depths: dict[Graph, int] = {}
    for root in (*functions_callees_first(model), model.graph):
        counts[root] = depths[root] = 0
        for graph in root.scopes():
            level = len(graph.lineage()) - 1
            depths[root] = max(depths[root], level)
            for node in graph.nodes():
                function = model.callee(node)
                counts[root] += 1 if function is None else 1 + counts[function]
                if function is not None:
                    depths[root] = max(depths[root], level + 1 + depths[function])
        if depths[root] > _MOST_CALL_DEPTH:
            raise InputError(
                f"functions and subgraphs are nested more than {_MOST_CALL_DEPTH} deep"
            )
        if counts[root] > _MOST_EXPANDED_NODES:
            raise InputError(f"the functions expand to more than {_MOST_EXPANDED_NODES:,} nodes")


def import_body(function: FunctionProto, call: Node) -> Graph:
    """Index a copy of a function as a graph nested in `call`, ready to be spliced in."""
    graph = Graph(call.graph.model, function, call.graph.opsets, call)
    _Scope(graph, None).fill()
    # The body was written without knowing the names around the call.
    for scope in graph.scopes():
        for value in scope.values():
            value.name = graph.model.fresh_name(f"{function.name}/{value.name}")
    for formal, actual in zip(graph.inputs, call.inputs, strict=False):
        if actual is not None:
            graph.replace(formal, actual)
    return graph


def read_opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {standard_domain(entry.domain): entry.version for entry in imports}


def _check_text(*names: str) -> None:
    for name in names:
        if not isinstance(name, str):  # protobuf hands out bytes then
            raise InputError(f"the name {name!r} is not valid UTF-8")


def standard_domain(domain: str) -> str:
    _check_text(domain)
    return "" if domain == "ai.onnx" else domain


def graph_protos(attribute: AttributeProto) -> Sequence[GraphProto]:
    if attribute.ref_attr_name:
        return ()
    return (attribute.g,) if attribute.type == _GRAPH else attribute.graphs


def node_protos(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """Go through these nodes, each followed by those of its subgraphs."""
    for node in nodes:
        yield node
        for attribute in node.attribute:
            for graph in graph_protos(attribute):
                yield from node_protos(graph.node)


class _Scope:
    """A scope fills one graph, and knows the names that are visible in it."""

    def __init__(self, graph: Graph, outer: "_Scope | None") -> None:
        self.graph, self.outer, self.model = graph, outer, graph.model
        self.values: dict[str, Value] = {}
        # What the subgraphs of each node read from this scope, and the node being filled.
        self.captures: dict[Node, list[Value]] = {}
        self.current = graph.sink

    def fill(self) -> None:
        graph, proto = self.graph, self.graph.proto
        if isinstance(proto, FunctionProto):
            graph.inputs = [self._define(name) for name in proto.input]
            _check_text(*proto.output)
            graph.declared = [ValueInfoProto(name=name) for name in proto.output]
        else:
            self._read_inputs(proto)
            graph.declared = list(proto.output)
        self._connect(proto.node)
        for info in proto.value_info:
            if (value := self.values.get(info.name)) is not None and value.info is None:
                value.info = info
        if isinstance(proto, GraphProto):
            self._pin(proto)
            del proto.initializer[:], proto.sparse_initializer[:]
        names = [info.name for info in graph.declared] + graph.annotated
        graph.set_inputs(graph.sink, [self._resolve(name, graph.sink) for name in names])
        del proto.node[:], proto.input[:], proto.output[:], proto.value_info[:]
        self._rename_shadows()

    def _define(self, name: str, producer: Node | None = None) -> Value:
        if type(name) is not str or name in self.values:
            _check_text(name)
            raise InputError(f"{name!r} is defined twice in graph {self.graph.proto.name!r}")
        names = self.model.names
        names[name] = name in names
        value = self.values[name] = Value(name, self.graph, producer)
        return value

    def _read_inputs(self, proto: GraphProto) -> None:
        graph = self.graph
        for info in proto.input:
            graph.inputs.append(self._define(info.name))
            graph.inputs[-1].info = info
        # Before IR 4 every weight had to be listed as an input, and none could be overridden.
        overridable = self.model.proto.ir_version >= 4 or graph.owner is not None
        inputs = dict(self.values)
        for initializer in proto.initializer:
            tensor = Tensor.from_proto(initializer, self.model.vault)
            listed = inputs.pop(initializer.name, None)
            value = listed or self._define(initializer.name)
            graph.initializers[value] = None
            if listed and overridable:
                value.stored = tensor
            else:
                value.const = tensor
        for sparse in proto.sparse_initializer:
            listed = inputs.pop(sparse.values.name, None)
            value = listed or self._define(sparse.values.name)
            value.stored = sparse
            graph.initializers[value] = None
        graph.inputs = [value for value in graph.inputs if value.const is None]

    def _declare(self, proto: NodeProto) -> tuple[Node, Sequence[str], Sequence[AttributeProto]]:
        """Make a node and its results. Returns it with its operands' names and its attributes."""
        fields = present_fields(proto)
        op, domain, overload = (
            fields.get(_OP, ""),
            fields.get(_DOMAIN, ""),
            fields.get(_OVERLOAD, ""),
        )
        _check_text(op, fields.get(_NAME, ""), overload)
        if (domain and standard_domain(domain)) or (domain, op, overload) in self.model.functions:
            op = f"{standard_domain(domain)}::{op}"
        node = Node(sys.intern(op), proto, self.graph)
        node.frozen = _DEVICES in fields
        for name in fields.get(_OUTPUT, ())[:]:  # a slice is quicker to go through
            node.outputs.append(self._define(name, node) if name else None)
        return node, fields.get(_INPUT, ())[:], fields.get(ATTRIBUTES, ())[:]

    def _connect(self, protos: Iterable[NodeProto]) -> None:
        """Link each node to its operands, and into the graph in an order that can be run."""
        graph, values = self.graph, self.values
        too_new = (opset := graph.opset) > NEWEST_OPSET
        pending, ordered = [self._declare(proto) for proto in protos][::-1], True
        while pending:
            node, names, attributes = pending.pop()
            self.current, node.frozen = node, node.frozen or too_new
            for position, name in enumerate(names):
                value = (values.get(name) or self._resolve(name, node)) if name else None
                node.inputs.append(value)
                if value is not None:
                    value.add_use((node, position))
                    ordered = ordered and self._is_computed(value)
            for attribute in attributes:
                _check_text(attribute.name)
                if attribute.ref_attr_name:
                    node.frozen = True
                elif attribute.type in (_GRAPH, _GRAPHS):
                    self._read_subgraphs(node, attribute)
                    ordered = ordered and all(map(self._is_computed, self.captures.get(node, ())))
            if not too_new and "::" not in node.op and node.op != SIMPLIFIED_NORM:
                # Passes take a standard op's required operands and first result for granted.
                if find_schema(node.op, opset) and node.outputs and node.outputs[0]:
                    check_signature(node, attributes)
                else:
                    node.frozen = True
            graph.link(node, graph.sink)
        self.current = graph.sink
        if not ordered:
            graph.sort()

    def _is_computed(self, value: Value) -> bool:
        """Return whether a value is there by now, as far as this graph's own nodes go."""
        return (
            value.producer is None or value.graph is not self.graph or not value.producer.is_removed
        )

    def _read_subgraphs(self, node: Node, attribute: AttributeProto) -> None:
        if len(self.graph.lineage()) > MOST_NESTING:
            raise InputError(TOO_DEEP)
        for proto in graph_protos(attribute):
            subgraph = Graph(self.model, proto, self.graph.opsets, node)
            node.subgraphs += (subgraph,)
            _Scope(subgraph, self).fill()

    def _resolve(self, name: str, user: Node) -> Value:
        scope: _Scope | None = self
        while scope is not None:
            if (value := scope.values.get(name)) is not None:
                if scope is not self:
                    scope.captures.setdefault(scope.current, []).append(value)
                return value
            scope = scope.outer
        reader = repr(user) if user.op else f"graph {self.graph.proto.name!r}"
        raise InputError(f"{reader} needs {name!r}, which nothing defines")

    def _pin(self, proto: GraphProto) -> None:
        """Keep, by name and unchanged, the values that annotations and training graphs refer to."""
        names = annotated_names(proto)
        if self.graph is self.model.graph:
            for training in self.model.proto.training_info:
                names += [b.key for b in training.initialization_binding]
                names += [n for b in training.update_binding for n in (b.key, b.value)]
                names += _names_read(training.algorithm)
        for name in dict.fromkeys(names):
            if (value := self.values.get(name)) is not None:
                self.graph.annotated.append(name)
                if value.producer is not None:
                    value.producer.frozen = True
                elif value.const is not None:
                    value.stored, value.const = value.const, None

    def _rename_shadows(self) -> None:
        """Rename each value that hides an outer one, and would capture a use redirected there."""
        scope = self.outer
        while scope is not None:
            for name in [name for name in self.values if name in scope.values]:
                self.values[name].name = self.model.fresh_name(name)
            scope = scope.outer


def annotated_names(graph: GraphProto) -> list[str]:
    names = []
    for note in graph.quantization_annotation:
        names += [note.tensor_name, *(p.value for p in note.quant_parameter_tensor_names)]
    return list(dict.fromkeys(names))


def _names_read(graph: GraphProto) -> list[str]:
    names = [info.name for info in graph.output]
    for node in node_protos(graph.node):
        bodies = (body for attribute in node.attribute for body in graph_protos(attribute))
        names += [*node.input, *(info.name for body in bodies for info in body.output)]
    return names

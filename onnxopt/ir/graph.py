"""Define graphs and models, and every way to change them."""

import graphlib
import heapq
from collections.abc import Iterable, Iterator, Sequence

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    ValueInfoProto,
)

from onnxopt.common.errors import InputError
from onnxopt.ir.node import Node, Value
from onnxopt.ir.payload import Vault
from onnxopt.ir.tensor import Tensor

FunctionId = tuple[str, str, str]  # domain, name, overload
_GAP = 2**32  # between the positions of nodes


class Model:
    """A model holds the graph and the functions. `proto` has all else that the file said."""

    graph: "Graph"

    def __init__(self, proto: ModelProto, vault: Vault) -> None:
        self.proto, self.vault = proto, vault
        self.functions: dict[FunctionId, Graph] = {}
        # Every name that the model has ever had, and whether several scopes defined it. None is
        # given out again, so a name that survives still means the same value.
        self.names: dict[str, bool] = {}
        self._suffixes: dict[str, int] = {}
        # Whether the user promises that inputs are fed as declared. onnxruntime does not check
        # that dims of one name are equal, nor that a scalar is one.
        self.trusts_dim_names = False

    def roots(self) -> "list[Graph]":
        return [self.graph, *self.functions.values()]

    def scopes(self) -> "list[Graph]":
        """Return every graph, each before those nested in it."""
        return [graph for root in self.roots() for graph in root.scopes()]

    def all_nodes(self) -> list[Node]:
        return [node for root in self.roots() for node in root.all_nodes()]

    def callee(self, node: Node) -> "Graph | None":
        if "::" not in node.op:
            return None
        return self.functions.get((node.proto.domain, node.proto.op_type, node.proto.overload))

    def fresh_name(self, hint: str) -> str:
        name = hint
        while name in self.names:
            self._suffixes[hint] = self._suffixes.get(hint, 0) + 1
            name = f"{hint}_{self._suffixes[hint]}"
        self.names[name] = False
        return name


class Graph:
    """A graph is the main one, a subgraph or a function's body. Its nodes are always in order."""

    def __init__(
        self,
        model: Model,
        proto: GraphProto | FunctionProto,
        opsets: dict[str, int],
        owner: Node | None = None,
    ) -> None:
        self.model, self.proto, self.opsets, self.owner = model, proto, opsets, owner
        self.inputs: list[Value] = []
        self.initializers: dict[Value, None] = {}
        # The sink closes the ring of nodes and uses what the graph must keep: one value for each
        # of `declared`, then one for each of `annotated` (names that annotations refer to).
        self.sink = Node("", NodeProto(), self)
        self.sink.frozen = True
        self.declared: list[ValueInfoProto] = []
        self.annotated: list[str] = []
        self._walk: tuple[list[Node], list[Node]] | None = None  # kept until a node comes or goes

    @property
    def outputs(self) -> list[Value]:
        return self.sink.operands()[: len(self.declared)]

    @property
    def opset(self) -> int:
        return self.opsets.get("", 0)

    @property
    def parent(self) -> "Graph | None":
        return None if self.owner is None else self.owner.graph

    def lineage(self) -> "list[Graph]":
        """Return this graph and those around it, innermost first."""
        graphs = [self]
        while (parent := graphs[-1].parent) is not None:
            graphs.append(parent)
        return graphs

    def _walked(self) -> tuple[list[Node], list[Node]]:
        """Return all nodes, and those with subgraphs."""
        if self._walk is None:
            nodes, node = [], self.sink
            while (node := node.next) is not self.sink:
                nodes.append(node)
            self._walk = nodes, [node for node in nodes if node.subgraphs]
        return self._walk

    def nodes(self) -> list[Node]:
        """Return a snapshot of the nodes, so that the graph may be changed while it is walked."""
        return self._walked()[0].copy()

    def scopes(self) -> "list[Graph]":
        """Return this graph and all in it, each before those nested in it."""
        scopes = [self]
        for node in self._walked()[1]:
            scopes += node.nested()
        return scopes

    def all_nodes(self) -> list[Node]:
        """Return a snapshot of this graph's nodes, followed by those of its subgraphs."""
        nodes = []
        for graph in self.scopes():
            nodes += graph._walked()[0]
        return nodes

    def execution_order(self) -> list[Node]:
        """Return all nodes, with those of a subgraph in front of the node that owns it."""
        nodes = []
        for node in self.nodes():
            nodes += [inner for subgraph in node.subgraphs for inner in subgraph.execution_order()]
            nodes.append(node)
        return nodes

    def values(self) -> Iterator[Value]:
        """Go through the values that this graph itself defines."""
        yield from dict.fromkeys([*self.inputs, *self.initializers])
        yield from [value for node in self.nodes() for value in node.outputs if value is not None]

    def first_reader(self, value: Value) -> Node:
        """Return the first node here that uses a value of this graph, itself or in a subgraph."""
        return self.earliest(filter(None, (node.within(self) for node, _ in value.uses)))

    def earliest(self, nodes: Iterable[Node]) -> Node:
        inner = (node for node in nodes if node is not self.sink)
        return min(inner, key=lambda node: node.position, default=self.sink)

    def link(self, node: Node, before: Node) -> None:
        """Put a node in front of another, and give it a position between its neighbours."""
        node.graph, node.previous, node.next = self, before.previous, before
        before.previous.next = node
        before.previous, self._walk = node, None
        if before is self.sink:
            node.position = node.previous.position + _GAP
            return
        # Spread the node and as few of its successors as make room (Dietz and Sleator), which
        # takes logarithmic time on average. The sink is at 0, with endless room before it.
        start, crowded = node.previous.position, [node]
        while before is not self.sink and before.position - start <= len(crowded) ** 2:
            crowded.append(before)
            before = before.next
        step = _GAP if before is self.sink else (before.position - start) // (len(crowded) + 1)
        for index, moved in enumerate(crowded, 1):
            moved.position = start + index * step

    def unlink(self, node: Node) -> None:
        node.previous.next, node.next.previous = node.next, node.previous
        node.previous = node.next = node
        node.graph._walk = None

    def sort(self) -> None:
        """Put the nodes in the nearest topological order. Raises InputError for a cycle."""
        nodes, sorter = self.nodes(), graphlib.TopologicalSorter[int]()
        index = {node: position for position, node in enumerate(nodes)}
        for node, position in index.items():
            sorter.add(position, *(index[v.producer] for v in node.reads() if v.producer in index))
        try:
            sorter.prepare()
        except graphlib.CycleError as error:
            raise InputError(f"the graph has a cycle through {nodes[error.args[1][0]]}") from None
        ready: list[int] = []
        while sorter.is_active():
            for position in sorter.get_ready():
                heapq.heappush(ready, position)
            sorter.done(position := heapq.heappop(ready))
            self.unlink(nodes[position])
            self.link(nodes[position], self.sink)

    def add_node(
        self,
        op: str,
        inputs: Sequence[Value | None],
        names: Sequence[str],
        before: Node,
        attributes: Iterable[AttributeProto] = (),
    ) -> Node:
        """Add an op, standard or our own, with results named after `names`."""
        domain, _, op_type = op.rpartition("::")
        node = Node(
            op, NodeProto(op_type=op_type, domain=domain or None, attribute=attributes), self
        )
        node.outputs = [Value(self.model.fresh_name(name), self, node) for name in names]
        self.set_inputs(node, inputs)
        self.link(node, before)
        self.opsets.setdefault(domain, 1 if domain else self.model.graph.opset or 13)
        return node

    def set_inputs(self, node: Node, inputs: Sequence[Value | None]) -> None:
        for position, value in enumerate(node.inputs):
            if value is not None:
                value.remove_use((node, position))
        node.inputs = list(inputs)
        for position, value in enumerate(inputs):
            if value is not None:
                value.add_use((node, position))

    def set_input(self, node: Node, position: int, value: Value) -> None:
        node.operand(position).remove_use((node, position))
        node.inputs[position] = value
        value.add_use((node, position))

    def replace(self, old: Value, new: Value) -> None:
        """Make every use of `old` a use of `new`. `bind_outputs` restores output names later."""
        for node, position in tuple(old.uses):
            self.set_input(node, position, new)

    def remove(self, node: Node) -> None:
        """Take out a node whose results are no longer used."""
        self.unlink(node)
        self.set_inputs(node, ())
        for graph in node.nested():
            for inner in (*graph.nodes(), graph.sink):
                graph.set_inputs(inner, ())

    def add_constant(self, tensor: Tensor, hint: str) -> Value:
        return self._store(Value(self.model.fresh_name(hint), self), tensor)

    def make_constant(self, value: Value, tensor: Tensor) -> None:
        """Turn a result or an input into an initializer; the caller removes its old source."""
        value.producer = value.stored = None
        self._store(value, tensor)

    def _store(self, value: Value, tensor: Tensor) -> Value:
        value.const = tensor
        value.dtype, value.shape, value.items = tensor.dtype, tensor.shape, None
        value.single = False
        self.initializers[value] = None
        if self.owner is not None and self.model.proto.ir_version < 4:
            # An initializer must be an input there, and a subgraph's inputs are positional.
            self.lineage()[-1].adopt(value)
        return value

    def drop_initializer(self, value: Value) -> None:
        del self.initializers[value]

    def adopt(self, value: Value) -> None:
        """Move a value here from a nested graph, under a name that is free in the wider scope."""
        if value in value.graph.initializers:
            value.graph.drop_initializer(value)
            self.initializers[value] = None
        value.move_to(self)
        if self.model.names[value.name]:
            value.name = self.model.fresh_name(value.name)

    def hoist(self, body: "Graph", before: Node) -> list[Value]:
        """Move the content of `body`, whose inputs are bound already, here. Returns its outputs."""
        inputs = set(body.inputs)
        for value in [value for value in body.values() if value not in inputs]:
            self.adopt(value)
        for inner in body.nodes():
            body.unlink(inner)
            self.link(inner, before)
        return body.outputs

    def splice(self, body: "Graph", node: Node) -> None:
        """Put the content of `body`, whose inputs are bound already, in place of `node`."""
        moved = set(body.values()) - set(body.inputs)
        for old, new in zip(node.outputs, self.hoist(body, node), strict=False):
            if old is not None:
                self.replace(old, new)
                if new in moved:  # the name outside is the one that the user knows
                    moved.remove(new)
                    new.name = old.name
        body.set_inputs(body.sink, ())
        self.remove(node)

    def check(self) -> None:
        """Raise ValueError unless order, links and scopes are sound, here and in all subgraphs."""
        for node in (*self.nodes(), self.sink):
            is_ordered = node is self.sink or node.previous.position < node.position
            if node.graph is not self or node.previous.next is not node or not is_ordered:
                raise ValueError(f"{node} is out of place")
            if any(v.producer is not node or v.graph is not self for v in node.results()):
                raise ValueError(f"{node} has a result of another node or graph")
            for position, value in enumerate(node.inputs):
                if value is not None and (node, position) not in value.uses:
                    raise ValueError(f"{value} does not know of its use by {node}")
                if value is not None and not (node.can_read(value) and _is_defined(value)):
                    raise ValueError(f"{node} reads {value}, which is not there yet")
            for subgraph in node.subgraphs:
                subgraph.check()
        for value in self.values():
            if any(node.input(position) is not value for node, position in value.uses):
                raise ValueError(f"{value} knows of a use that is gone")

    def can_return(self, value: Value) -> bool:
        """Return whether `value` could become an output without an Identity in between."""
        return value.graph is self and not value.is_output and self._can_rename(value)

    def _can_rename(self, value: Value) -> bool:
        return value.producer is not None or value.const is not None

    @property
    def is_foreign(self) -> bool:
        """Return whether an op of another domain runs this graph, and may find ports by name."""
        return self.owner is not None and "::" in self.owner.op

    def _restore_inputs(self) -> int:
        """Give the inputs their declared names. Returns how many outer values those would hide."""
        assert self.owner is not None
        for value in self.inputs:
            value.name = value.info.name if value.info is not None else value.name
        ports = {*(value.name for value in self.inputs), *(info.name for info in self.declared)}
        inside, outer, copies = dict.fromkeys(self.scopes()), self.owner.graph, dict[Value, Value]()
        for node in (node for graph in inside for node in (*graph.nodes(), graph.sink)):
            for position, read in enumerate(node.inputs):
                if read is not None and read.name in ports and read.graph not in inside:
                    if read not in copies:
                        copy = outer.add_node("Identity", [read], [read.name], self.owner)
                        copies[read] = copy.output
                    self.set_input(node, position, copies[read])
        return len(copies)

    def bind_outputs(self) -> int:
        """Give each output a value of its own from this graph, under the name that it must have.

        Returns how many Identity nodes that took.
        """
        by_name = self is self.model.graph or self.is_foreign
        added = self._restore_inputs() if self.is_foreign else 0
        names = [info.name for info in self.declared] + self.annotated
        wanted = list(zip(self.sink.operands(), names, strict=True))
        bound = {
            name: value for value, name in wanted if value.name == name and value.graph is self
        }
        taken, free = set(bound.values()), set(names) - bound.keys()
        # A replaced result keeps its name for as long as its node lives on for another one.
        for value in self.values() if by_name and free else ():
            if value.name in free and self._can_rename(value):
                value.name = self.model.fresh_name(value.name)
        for position, (value, name) in enumerate(wanted):
            if name not in bound:
                if value.graph is not self or value in taken or not self._can_rename(value):
                    value = self.add_node("Identity", [value], [name], self.sink).output
                    added += 1
                if by_name:  # in ONNX's own subgraphs and in functions, outputs are positional
                    value.name = name
                taken.add(value)
                bound[name] = value
            self.set_input(self.sink, position, bound[name])
        for info, value in zip(self.declared, self.outputs, strict=True):
            info.name = value.name
            if value.const is not None and not info.type.tensor_type.elem_type:
                # ONNX's inference types an output from its node, and there is none any more.
                info.type.CopyFrom(value.const.type_proto())
        return added


def _is_defined(value: Value) -> bool:
    return (
        value.producer is not None
        or value in value.graph.initializers
        or value in value.graph.inputs
    )

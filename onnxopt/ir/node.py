"""Define nodes and values. Only `Graph` methods change how they are linked."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from onnx import AttributeProto, NodeProto, SparseTensorProto, TypeProto, ValueInfoProto, helper

from onnxopt.ir.dims import Shape
from onnxopt.ir.tensor import Array, Tensor

if TYPE_CHECKING:
    from onnxopt.ir.graph import Graph

BARRIER_NOTE = "Keeps onnxruntime from rewriting the nodes around it wrongly."
_FEW_USES = 4
ATTRIBUTES = NodeProto.DESCRIPTOR.fields_by_name["attribute"]
_NO_ATTRIBUTES: Mapping[str, AttributeProto] = MappingProxyType({})

Use = tuple["Node", int]  # a reader, and the position of the operand in it


def present_fields(proto: NodeProto) -> dict[Any, Any]:
    """Return the fields that are set, by descriptor. Reading an unset list costs 400 bytes."""
    return dict(proto.ListFields())


class Value:
    """A value is an input, an initializer or a node's result. It need not be a tensor."""

    __slots__ = (
        "_returns",
        "const",
        "container",
        "dtype",
        "graph",
        "info",
        "items",
        "name",
        "producer",
        "shape",
        "single",
        "stored",
        "uses",
    )

    def __init__(self, name: str, graph: "Graph", producer: "Node | None" = None) -> None:
        self.name, self.graph, self.producer = name, graph, producer
        # In any scope. A graph's outputs are uses by its `sink`. Most values have few uses, and a
        # tuple holds those in a fifth of the memory of a dict.
        self.uses: tuple[Use, ...] | dict[Use, None] = ()
        self._returns = 0  # how many of the uses are by its own graph's sink
        self.const: Tensor | None = None
        # An initializer that is no constant to us: overridable, sparse, or named by an annotation.
        self.stored: Tensor | SparseTensorProto | None = None
        self.info: ValueInfoProto | None = None  # as declared, and not to be trusted
        # What inference has found out; see `ops.facts.Fact`.
        self.dtype = 0
        self.shape: Shape | None = None
        self.items: Array | None = None
        self.container: TypeProto | None = None
        self.single = False

    def __repr__(self) -> str:
        return f"Value({self.name!r})"

    def add_use(self, use: Use) -> None:
        self._returns += use[0] is self.graph.sink
        if isinstance(self.uses, dict):
            self.uses[use] = None
        elif len(self.uses) < _FEW_USES:
            self.uses += (use,)
        else:
            self.uses = dict.fromkeys((*self.uses, use))

    def remove_use(self, use: Use) -> None:
        self._returns -= use[0] is self.graph.sink
        if isinstance(self.uses, dict):
            del self.uses[use]
        else:
            index = self.uses.index(use)
            self.uses = self.uses[:index] + self.uses[index + 1 :]

    def move_to(self, graph: "Graph") -> None:
        self.graph, self._returns = graph, sum(node is graph.sink for node, _ in self.uses)

    def users(self) -> "list[Node]":
        """Return the nodes that read this value, each once."""
        return list(dict.fromkeys(node for node, _ in self.uses))

    @property
    def is_output(self) -> bool:
        """Return whether the graph that defines this value also returns it."""
        return self._returns > 0


class Node:
    """A node is one call of an operator.

    `op` is the bare op type in the standard domain and `domain::OpType` anywhere else, so a
    comparison with a standard op's name can never match somebody else's op. `proto` carries the
    attributes and whatever else the file said; its input and output names are stale.
    """

    __slots__ = (
        "_attributes",
        "_used_at",
        "frozen",
        "graph",
        "history",
        "inputs",
        "memo",
        "next",
        "op",
        "outputs",
        "position",
        "previous",
        "proto",
        "subgraphs",
    )

    def __init__(self, op: str, proto: NodeProto, graph: "Graph") -> None:
        self.op, self.proto, self.graph = op, proto, graph
        self.inputs: list[Value | None] = []  # None is an omitted optional operand
        self.outputs: list[Value | None] = []
        self.subgraphs: tuple[Graph, ...] = ()  # in the order of the attributes that hold them
        # Not to be rewritten: its meaning is not known here, it is placed on a device, or its
        # result is named by an annotation.
        self.frozen = False
        self.previous = self.next = self
        self.position = 0  # which grows along its graph, in steps of any size
        self.history: tuple[str, ...] = ()  # the rewrites in a row that have led to it
        self.memo: Any = None  # what a rule has worked out about it, and stays true
        self._attributes: Mapping[str, AttributeProto] | None = None
        self._used_at = 0

    def __repr__(self) -> str:
        names = [value.name for value in self.outputs if value is not None]
        return f"{self.op} node {self.proto.name or (names[0] if names else '')!r}"

    @property
    def is_removed(self) -> bool:
        return self.next is self

    @property
    def is_used(self) -> bool:
        """Return whether anything reads a result."""
        # The search resumes where it ended, since a wide node is asked once for each result.
        if (outputs := self.outputs) and outputs[0] is not None and outputs[0].uses:
            return True
        for _ in outputs:
            if (value := outputs[self._used_at % len(outputs)]) is not None and value.uses:
                return True
            self._used_at += 1
        return False

    @property
    def place(self) -> tuple[float, ...]:
        """Return a key that orders all nodes, with those of a subgraph just before its owner."""
        place = self.position, math.inf
        return place if (owner := self.graph.owner) is None else (*owner.place[:-1], *place)

    def within(self, graph: "Graph") -> "Node | None":
        """Return the node of `graph` that is this one, or holds it in a subgraph."""
        node: Node | None = self
        while node is not None and node.graph is not graph:
            node = node.graph.owner
        return node

    def can_read(self, value: Value) -> bool:
        """Return whether `value` is in scope here, and is computed by the time this node runs."""
        node, source = self.within(value.graph), value.producer
        if node is None or source is None:
            return node is not None
        return not source.is_removed and (
            node is node.graph.sink or source.position < node.position
        )

    @property
    def output(self) -> Value:
        """Return the first result, for ops where it is not optional."""
        value = self.outputs[0]
        assert value is not None
        return value

    def input(self, position: int) -> Value | None:
        """Return an optional operand, or None if the node leaves it out."""
        return self.inputs[position] if position < len(self.inputs) else None

    def operand(self, position: int) -> Value:
        """Return an operand that the op requires."""
        value = self.inputs[position]
        assert value is not None
        return value

    def operands(self) -> list[Value]:
        return [value for value in self.inputs if value is not None]

    def reads(self) -> list[Value]:
        """Return the operands, and the values from outside that the subgraphs use."""
        inside = dict.fromkeys(self.nested())
        used = (v for graph in inside for n in (*graph.nodes(), graph.sink) for v in n.operands())
        return [*self.operands(), *(value for value in used if value.graph not in inside)]

    def results(self) -> list[Value]:
        return [value for value in self.outputs if value is not None]

    @property
    def attributes(self) -> Mapping[str, AttributeProto]:
        if self._attributes is None:
            found = present_fields(self.proto).get(ATTRIBUTES, ())
            self._attributes = {attribute.name: attribute for attribute in found} or _NO_ATTRIBUTES
        return self._attributes

    def set_attribute(self, attribute: AttributeProto) -> None:
        if attribute.name in self.attributes:
            self.attributes[attribute.name].CopyFrom(attribute)
        else:
            self.proto.attribute.append(attribute)
            self._attributes = None

    def bind_attributes(self, given: dict[str, AttributeProto] | None) -> None:
        """Make `attributes` show the values of one call of the enclosing function, or of none."""
        self._attributes = None
        if given is not None:
            own = self.proto.attribute
            found = {a.name: given.get(a.ref_attr_name) if a.ref_attr_name else a for a in own}
            self._attributes = {name: a for name, a in found.items() if a is not None}

    def get(self, name: str, default: Any = None) -> Any:
        """Return an attribute as a Python value. A single string is decoded."""
        attribute = self.attributes.get(name)
        if attribute is None:
            return default
        value = helper.get_attribute_value(attribute)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def inherit_notes(self, source: "Node") -> None:
        """Take the name and the metadata of the node that this one stands in for."""
        if source.proto.name:
            self.proto.name = source.proto.name
        if source.proto.doc_string:
            self.proto.doc_string = source.proto.doc_string
        if not self.proto.metadata_props:
            self.proto.metadata_props.extend(source.proto.metadata_props)

    @property
    def is_barrier(self) -> bool:
        """Return whether this is a Reshape that is there to stop a runtime's rewrite."""
        return self.op == "Reshape" and self.proto.doc_string == BARRIER_NOTE

    def subgraph(self, name: str) -> "Graph":
        holders = [a.name for a in self.proto.attribute if a.type == AttributeProto.GRAPH]
        return self.subgraphs[holders.index(name)]

    def nested(self) -> "list[Graph]":
        """Return this node's subgraphs, and all that are nested in those."""
        graphs = []
        for graph in self.subgraphs:
            graphs += graph.scopes()
        return graphs

"""Write a segment as a model of its own.

Values and nodes are numbered instead of named, so the layers of a network come out byte for byte
equal and share one session.
"""

import re
import secrets
from collections.abc import Collection, Mapping

from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TypeProto,
    ValueInfoProto,
    helper,
)

from onnxopt.ir import Graph, Node, Value
from onnxopt.ir.calls import functions_run_by
from onnxopt.ir.dims import Dim
from onnxopt.ir.importer import graph_protos
from onnxopt.jagged import linking
from onnxopt.jagged.schemas import is_jagged
from onnxopt.ops import groups
from onnxopt.runner.plan import SegmentSpec
from onnxopt.runner.program import Program, known_type
from onnxopt.runner.tasks import Task

_NUMBERED = re.compile(r"@([nv])(\d+)@")
_MICROSOFT = "com.microsoft"


class SegmentModel:
    """A segment's `skeleton` takes its inputs, typed by `types`, and the weights not `constant`.

    With `with_dims`, inputs declare their dims and not only their rank.
    """

    def __init__(
        self,
        program: Program,
        spec: SegmentSpec,
        types: Mapping[Value, TypeProto],
        constant: Collection[Value],
        with_dims: bool,
    ) -> None:
        self._program = program
        self._numbers: dict[Value, int] = {}
        self._nodes: list[Node] = []
        self._dims: dict[Dim, str] = {}
        source = program.model
        self.skeleton = ModelProto(ir_version=max(source.proto.ir_version, 4))
        graph = self.skeleton.graph
        graph.name = "segment"
        with_dims = with_dims or any(_needs_dims(task.node) for task in spec.tasks)
        for value in spec.inputs:
            kind = self._shaped(value, with_dims) if spec.shapes_hold else None
            graph.input.add(name=self.name(value), type=kind or types[value])
        for value in spec.weights:
            if value not in constant:
                kind = self._shaped(value, with_dims=True) or known_type(value)
                graph.input.add(name=self.name(value), type=kind)
        ports = set(self._numbers)
        for task in spec.tasks:
            for value in task.reads:
                if value not in self._numbers:
                    self._store(value, graph)
            self._write_task(task, graph.node.add(), ports)
        for value in spec.outputs:
            graph.output.add(name=self.name(value))

        opsets = dict(source.graph.opsets)
        if any(node.domain == _MICROSOFT for node in graph.node):
            opsets.setdefault(_MICROSOFT, 1)
        self.skeleton.opset_import.extend(helper.make_opsetid(*entry) for entry in opsets.items())
        called = functions_run_by(self._nodes)
        self.skeleton.functions.extend(program.functions[function] for function in called)
        inside = (node for function in called for node in function.all_nodes())
        self.has_our_ops = any(map(is_jagged, (*self._nodes, *inside)))
        if self.has_our_ops:
            linking.write_bodies(source, self.skeleton)
        self.errors = ErrorTranslator(program, list(self._numbers), self._nodes)

    def name(self, value: Value) -> str:
        """Return the name of a value in the skeleton, giving it a number if it has none yet."""
        number, graph = self._numbers.setdefault(value, len(self._numbers)), value.graph
        is_port = graph.is_foreign and (value in graph.inputs or value.is_output)
        return value.name if is_port else f"@v{number}@"

    def _shaped(self, value: Value, with_dims: bool) -> TypeProto | None:
        if not value.dtype or value.shape is None:
            return None
        shape = [self._dim(dim) if with_dims else None for dim in value.shape]
        return helper.make_tensor_type_proto(value.dtype, shape)

    def _dim(self, dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else self._dims.setdefault(dim, f"d{len(self._dims)}")

    def _store(self, value: Value, graph: GraphProto) -> None:
        data = value.const or value.stored
        if isinstance(data, SparseTensorProto):
            graph.sparse_initializer.append(data)
            graph.sparse_initializer[-1].values.name = self.name(value)
        elif data is not None:
            graph.initializer.append(data.to_proto(self.name(value), self._program.model.vault))

    def _write_task(self, task: Task, proto: NodeProto, ports: Collection[Value]) -> None:
        self._write_node(task.node, proto, task.operands())
        for position, value in enumerate(task.node.outputs):
            if value in ports:  # the node runs for another result, and the feed stands for this one
                proto.output[position] += "unused"
        if task.transposed and task.node.op == "MatMul":
            if 0 in task.transposed and len(task.node.operand(1).shape or ()) == 1:
                proto.input.reverse()  # FusedMatMul is wrong for a vector, and W.T @ v is v @ W
                return
            proto.domain, proto.op_type = _MICROSOFT, "FusedMatMul"
        for flag in (("transA", "transB")[position] for position in task.transposed):
            others = [attribute for attribute in proto.attribute if attribute.name != flag]
            del proto.attribute[:]
            flipped = helper.make_attribute(flag, int(not task.node.get(flag)))
            proto.attribute.extend([*others, flipped])

    def _write_node(self, node: Node, proto: NodeProto, operands: list[Value | None]) -> None:
        proto.name = f"@n{len(self._nodes)}@"
        proto.op_type, proto.domain = node.proto.op_type, node.proto.domain
        self._nodes.append(node)
        if node.proto.overload:
            proto.overload = node.proto.overload
        proto.attribute.extend(node.proto.attribute)
        # Left to itself, onnxruntime seeds by position, so two segments would draw the same.
        if node.op in groups.RANDOM and "seed" not in node.attributes:
            proto.attribute.append(helper.make_attribute("seed", float(secrets.randbits(24))))
        proto.input.extend(self.name(value) if value else "" for value in operands)
        if node.subgraphs:
            shells = [shell for attribute in proto.attribute for shell in graph_protos(attribute)]
            for subgraph, shell in zip(node.subgraphs, shells, strict=True):
                self._write_subgraph(subgraph, shell)
        proto.output.extend(self.name(value) if value else "" for value in node.outputs)

    def _write_subgraph(self, graph: Graph, proto: GraphProto) -> None:
        proto.Clear()
        proto.name = "body"
        for value in graph.inputs:
            proto.input.add(name=self.name(value), type=_declared_type(value.info))
        for value in graph.initializers:
            self._store(value, proto)
        for node in graph.nodes():
            self._write_node(node, proto.node.add(), node.inputs)
        for value, info in zip(graph.outputs, graph.declared, strict=True):
            proto.output.add(name=self.name(value), type=_declared_type(info))


def _declared_type(info: ValueInfoProto | None) -> TypeProto | None:
    return info.type if info is not None and info.HasField("type") else None


def _needs_dims(node: Node) -> bool:
    """Return whether onnxruntime may refuse the node if its operands have ranks but no dims.

    ONNX's inference takes a Resize's `sizes` of unknown length for empty, and the body of an op
    that has no kernel may be built from its operands' dims.
    """
    if any(_needs_dims(inner) for graph in node.subgraphs for inner in graph.nodes()):
        return True
    if node.op == "Resize":
        return node.input(3) is not None and node.operand(3).const is None
    return node.op == "CausalConvWithState"


class ErrorTranslator:
    """This puts the model's own names back into onnxruntime's messages."""

    def __init__(self, program: Program, values: list[Value], nodes: list[Node]) -> None:
        self._program, self._values, self._nodes = program, values, nodes

    def explain(self, message: str) -> str:
        first = _NUMBERED.search(message)
        node = None if first is None else self._node(first)
        if node is None and len(self._nodes) > 1:
            place = f"one of the nodes from {self._nodes[0]} to {self._nodes[-1]}"
        else:
            place = repr(node or self._nodes[0])
        return f"{place} failed: {_NUMBERED.sub(self._original, message)}"

    def _node(self, match: re.Match[str]) -> Node | None:
        """Return the node behind a numbered name. A fused node is named after what it replaced."""
        number = int(match[2])
        if match[1] == "n":
            return self._nodes[number] if number < len(self._nodes) else None
        producer = self._values[number].producer if number < len(self._values) else None
        return producer if producer in self._nodes else None

    def _original(self, match: re.Match[str]) -> str:
        if match[1] == "v" and int(match[2]) < len(self._values):
            return self._program.name(self._values[int(match[2])])
        node = self._node(match)
        return match[0] if node is None else node.proto.name

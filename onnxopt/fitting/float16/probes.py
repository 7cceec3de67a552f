"""Make a copy of a model return the range of every float32 tensor, those in subgraphs too.

Each tensor is reduced as soon as it is made, so one run measures them all, in little more memory
than a plain run. All readings are maxima, which a loop can carry from one trip to the next.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from onnxopt.analysis.measurement import Measurement, Range
from onnxopt.fitting.float16.ranges import FLOAT, floats, is_divisor
from onnxopt.ir import Array, Graph, Model, Node, Value
from onnxopt.ir.importer import graph_protos

READINGS = "onnxopt.readings"  # the output that the probes add

_Label = tuple[int, str, str]  # the key of a tensor in a Measurement, and a field of its Range
_Readings = dict[str, list[_Label]]  # the names of vectors, each with the labels of its elements


class Probes:
    """Probes are the nodes that measure a model. `read` makes ranges of what they return."""

    def __init__(self, model: Model, exported: ModelProto) -> None:
        """Add the probes to `exported`, whose nodes must be those of `model`."""
        self._scopes = {graph: number for number, graph in enumerate(model.graph.scopes())}
        self._names = 0
        self._flat, nodes = f"{READINGS}.flat", exported.graph.node
        readings, self._labels = self._probe_graph(model.graph, exported.graph)
        nodes.insert(0, _constant(self._flat, np.array([-1], np.int64)))
        nodes.append(helper.make_node("Identity", [readings], [READINGS]))
        exported.graph.output.append(_info(READINGS, self._labels))
        if not model.graph.opset:
            exported.opset_import.add(version=13)

    def read(self, readings: Array) -> Measurement:
        fields = defaultdict[tuple[int, str], dict[str, float]](lambda: {"smallest": np.inf})
        for (scope, name, field), number in zip(self._labels, readings.tolist(), strict=True):
            fields[scope, name][field] = number if field == "high" else -number
        ranges = {key: Range(**found) for key, found in fields.items() if key[1]}
        return {key: seen for key, seen in ranges.items() if seen.low <= seen.high}

    def _probe_graph(self, graph: Graph, proto: GraphProto) -> tuple[str, list[_Label]]:
        """Probe a graph, and return the name of its vector of readings and the label of each."""
        nodes: list[NodeProto] = []
        first = (self._scopes[graph], "", "high")  # so that no vector is empty
        parts = {self._blank(nodes, [first]): [first]}
        for value in floats(graph.inputs):
            parts |= self._probe_value(nodes, value)
        for node, written in zip(graph.nodes(), proto.node, strict=True):
            if node.op == "If":
                parts |= self._probe_if(node, written)
            elif node.op == "Loop" or (node.op == "Scan" and graph.opset >= 9):
                parts |= self._probe_loop(nodes, node, written)
            nodes.append(written)
            for value in floats(node.outputs):
                parts |= self._probe_value(nodes, value)
        readings = self._add(nodes, "Concat", *parts, axis=0)
        del proto.node[:]
        proto.node.extend(nodes)
        return readings, [label for labels in parts.values() for label in labels]

    def _probe_value(self, nodes: list[NodeProto], value: Value) -> _Readings:
        flat = self._add(nodes, "Reshape", value.name, self._flat)
        found = {"high": self._add(nodes, "ReduceMax", flat)}
        found["low"] = self._add(nodes, "Neg", self._add(nodes, "ReduceMin", flat))
        if is_divisor(value):
            smallest = self._add(nodes, "ReduceMin", self._add(nodes, "Abs", flat))
            found["smallest"] = self._add(nodes, "Neg", smallest)
        scope = self._scopes[value.graph]
        return {name: [(scope, value.name, field)] for field, name in found.items()}

    def _probe_if(self, node: Node, written: NodeProto) -> _Readings:
        """Probe an If. Each branch returns its own readings, and blanks for those of the other."""
        protos = [proto for attribute in written.attribute for proto in graph_protos(attribute)]
        found = [self._probe_graph(*pair) for pair in zip(node.subgraphs, protos, strict=True)]
        labels = [label for _, own in found for label in own]
        for proto, (readings, _) in zip(protos, found, strict=True):
            nodes: list[NodeProto] = []
            parts = [name if name == readings else self._blank(nodes, own) for name, own in found]
            proto.output.append(_info(self._add(nodes, "Concat", *parts, axis=0), labels))
            proto.node.extend(nodes)
        written.output.append(self._fresh_name())
        return {written.output[-1]: labels}

    def _probe_loop(self, nodes: list[NodeProto], node: Node, written: NodeProto) -> _Readings:
        """Probe a Loop or a Scan, whose first carried value then holds the readings."""
        (body,) = (proto for attribute in written.attribute for proto in graph_protos(attribute))
        readings, labels = self._probe_graph(node.subgraphs[0], body)
        before, after, lead = self._fresh_name(), self._fresh_name(), int(node.op == "Loop")
        body.input.insert(2 * lead, _info(before, labels))
        body.output.insert(lead, _info(self._add(body.node, "Max", before, readings), labels))
        written.input.extend([""] * (2 * lead - len(written.input)))
        written.input.insert(2 * lead, self._blank(nodes, labels))
        written.output.insert(0, after)
        return {after: labels}

    def _blank(self, nodes: list[NodeProto], labels: list[_Label]) -> str:
        name = self._fresh_name()
        nodes.append(_constant(name, np.full(len(labels), -np.inf, np.float32)))
        return name

    def _add(self, nodes: Any, op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [name := self._fresh_name()], **attributes))
        return name

    def _fresh_name(self) -> str:
        self._names += 1
        return f"{READINGS}.{self._names}"


def _constant(name: str, array: Array) -> NodeProto:
    return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(array))


def _info(name: str, labels: list[_Label]) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, FLOAT, [len(labels)])

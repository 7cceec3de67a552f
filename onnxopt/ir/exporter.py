"""Turn the index back into a skeleton proto, with tickets in place of the large payloads."""

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    ValueInfoProto,
    helper,
)

from onnxopt.ir.graph import Graph, Model
from onnxopt.ir.importer import graph_protos, standard_domain
from onnxopt.ir.node import Node, Value


def export_model(model: Model) -> ModelProto:
    proto = ModelProto()
    proto.CopyFrom(model.proto)
    for graph in model.graph.scopes():  # a subgraph may add a node to the graph around it
        graph.bind_outputs()
    _write_opsets(model.graph, proto)
    _write_graph(model.graph, proto.graph)
    proto.functions.extend(map(export_function, model.functions.values()))
    return proto


def export_function(graph: Graph) -> FunctionProto:
    assert isinstance(graph.proto, FunctionProto)
    proto = FunctionProto()
    proto.CopyFrom(graph.proto)
    for scope in graph.scopes():
        scope.bind_outputs()
    _write_opsets(graph, proto)
    proto.input.extend(value.name for value in graph.inputs)
    proto.output.extend(value.name for value in graph.outputs)
    for value in graph.initializers:  # a function has no initializers
        assert value.const is not None
        tensor = value.const.to_proto("", graph.model.vault)
        proto.node.append(helper.make_node("Constant", [], [value.name], value=tensor))
    _write_nodes(graph, proto)
    proto.value_info.extend(_info(value) for value in graph.values() if value.info is not None)
    return proto


def _write_opsets(graph: Graph, proto: ModelProto | FunctionProto) -> None:
    spelled = {standard_domain(entry.domain): entry.domain for entry in proto.opset_import}
    del proto.opset_import[:]
    for domain, version in graph.opsets.items():
        proto.opset_import.add(domain=spelled.get(domain, domain), version=version)


def _write_graph(graph: Graph, proto: GraphProto) -> None:
    """Fill `proto`, a copy of the graph's shell."""
    listed = dict.fromkeys(graph.inputs)
    if graph.model.proto.ir_version < 4 and graph.owner is None:
        listed.update(graph.initializers)
    proto.input.extend(map(_info, listed))
    for value in graph.initializers:
        data = value.const or value.stored
        if isinstance(data, SparseTensorProto):
            proto.sparse_initializer.append(data)
            proto.sparse_initializer[-1].values.name = value.name
        elif data is not None:
            data.write(proto.initializer.add(), value.name, graph.model.vault)
    _write_nodes(graph, proto)
    proto.output.extend(graph.declared)
    listed.update(dict.fromkeys(graph.outputs))
    append = proto.value_info.append
    for value in graph.values():
        if value.info is not None and value not in listed and _says_more(value):
            append(_info(value))


def _says_more(value: Value) -> bool:
    """Return whether a `value_info` is worth writing. An initializer states its own type."""
    assert value.info is not None
    return value.const is None or bool(value.info.doc_string or value.info.metadata_props)


def _info(value: Value) -> ValueInfoProto:
    if value.info is None:
        value.info = ValueInfoProto()
    if value.const is not None:
        value.info.type.CopyFrom(value.const.type_proto())
    value.info.name = value.name
    return value.info


def _write_nodes(graph: Graph, proto: GraphProto | FunctionProto) -> None:
    names, add = set[str](), proto.node.add
    for node in graph.nodes():
        (written := add()).CopyFrom(node.proto)
        if written.device_configurations:
            _rename_shards(node, written)
        written.input[:] = ["" if value is None else value.name for value in node.inputs]
        written.output[:] = ["" if value is None else value.name for value in node.outputs]
        if name := written.name:
            # Inlining brings equal names together, and onnxruntime refuses those.
            while name in names:
                name = written.name = f"{name}_{len(names)}"
            names.add(name)
        if node.subgraphs:
            shells = [shell for a in written.attribute for shell in graph_protos(a)]
            for subgraph, shell in zip(node.subgraphs, shells, strict=True):
                _write_graph(subgraph, shell)


def _rename_shards(node: Node, written: NodeProto) -> None:
    """Update a node's sharding specs, which refer to its operands and results by name."""
    old, new = (*written.input, *written.output), (*node.inputs, *node.outputs)
    names = {name: value.name for name, value in zip(old, new, strict=False) if value is not None}
    for configuration in written.device_configurations:
        for spec in configuration.sharding_spec:
            spec.tensor_name = names.get(spec.tensor_name, spec.tensor_name)

"""Compute nodes whose operands are constants, with the kernels that would have run them."""

from collections.abc import Mapping, Sequence

from onnx import ModelProto, helper

from onnxopt.ir import Node, Tensor, Value
from onnxopt.runtime.session import Session

# Any onnxruntime that we support loads this, and gates no op or dtype on it.
_IR_VERSION = 10


def evaluate(
    nodes: Sequence[Node], known: Mapping[Value, Tensor], wanted: Sequence[Value]
) -> list[Tensor]:
    """Run `nodes` in one session. Operands are constants, in `known`, or made by earlier nodes."""
    vault = nodes[0].graph.model.vault
    model = ModelProto(ir_version=_IR_VERSION)
    for domain, version in nodes[0].graph.opsets.items():
        model.opset_import.add(domain=domain, version=version)
    graph, feed = model.graph, {}
    names: dict[Value | None, str] = {None: ""}
    for node in nodes:
        for value in node.operands():
            if value not in names:
                name = names[value] = f"v{len(names)}"
                tensor = value.const or known[value]
                if tensor.is_numeric:  # onnxruntime reads a fed array in place
                    feed[name] = tensor.numpy()
                    info = helper.make_tensor_value_info(name, tensor.dtype, tensor.shape)
                    graph.input.append(info)
                else:
                    graph.initializer.append(tensor.to_proto(name))
        for value in node.results():
            names[value] = f"v{len(names)}"
        graph.node.add(
            op_type=node.proto.op_type,
            domain=node.proto.domain,
            attribute=node.proto.attribute,
            input=[names[value] for value in node.inputs],
            output=[names[value] for value in node.outputs],
        )
    for value in wanted:
        graph.output.add(name=names[value])
    session = Session(model.SerializeToString(), literal=True)
    arrays = session.run([names[value] for value in wanted], feed)
    return [Tensor.from_array(array, vault) for array in arrays]

"""Describe a model as plain data. The keys are those of `--json`."""

from collections import Counter

from onnx import TypeProto, ValueInfoProto

from onnxopt.fitting.interface import InterfaceOptions, change_interface
from onnxopt.ir import Model, Tensor, Value
from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged.linking import take_bodies
from onnxopt.jagged.schemas import is_ours
from onnxopt.passes import constants
from onnxopt.passes.context import Context
from onnxopt.report import Data
from onnxopt.report.workload import count_without_a_run, describe_in_detail
from onnxopt.storage.reader import Origin

_LARGEST = 5


def count_ops(model: Model) -> Data:
    """Count the nodes at every depth. A function's body counts once, unless it is onnxopt's."""
    functions = [body for key, body in model.functions.items() if not is_ours(*key[:2])]
    scopes = (graph for root in (model.graph, *functions) for graph in root.scopes())
    ops = Counter(node.op for graph in scopes for node in graph.nodes())
    for function in functions:  # its constants are written as nodes
        ops.update("Constant" for _ in function.initializers)
    return {"nodes": ops.total(), "ops": dict(sorted(ops.items()))}


def inspect(model: Model, origin: Origin, sizes: InterfaceOptions) -> Data:
    """Return the report of `onnxopt inspect`, with the arithmetic at these `sizes`.

    This changes the model, to set the sizes and to count its duplicates.
    """
    proto, graph = model.proto, model.graph
    data: Data = {
        "path": str(origin.path),
        "bytes": origin.size,
        "external_data": list(origin.data_files),
        "ir_version": proto.ir_version,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "opsets": dict(graph.opsets),
        "metadata": {str(entry.key): str(entry.value) for entry in proto.metadata_props},
        "inputs": [
            {**_port(value.info), "has_default": value.stored is not None}
            for value in graph.inputs
            if value.info is not None
        ],
        "outputs": [_port(info) for info in graph.declared],
        "functions": len(model.functions),
        **count_ops(model),
    }
    take_bodies(model)  # their constants are no weights
    context = Context()
    constants.lift_constants(model, context)
    change_interface(model, sizes)
    data["workload"], arithmetic = count_without_a_run(model)
    data["arithmetic"] = describe_in_detail(arithmetic)
    weights = _weights(model)
    data["weights"] = _total(weights)
    data["largest_weights"] = [
        {"name": v.name, "dtype": dtype_name(t.dtype), "shape": list(t.shape), "bytes": t.nbytes}
        for v, t in sorted(weights.items(), key=lambda item: -item[1].nbytes)[:_LARGEST]
    ]
    for key, remove in (
        ("duplicates", constants.pool_constants),
        ("transposed_duplicates", constants.tie_transposed_weights),
    ):
        remove(model, context)
        left = _weights(model)
        data[key] = _total({value: t for value, t in weights.items() if value not in left})
        weights = left
    return data


def _weights(model: Model) -> dict[Value, Tensor]:
    stored = ((v, v.const or v.stored) for graph in model.scopes() for v in graph.initializers)
    return {value: tensor for value, tensor in stored if isinstance(tensor, Tensor)}


def _total(weights: dict[Value, Tensor]) -> Data:
    return {"count": len(weights), "bytes": sum(tensor.nbytes for tensor in weights.values())}


def _port(info: ValueInfoProto) -> Data:
    return {"name": info.name, "type": _type_text(info.type)}


def _type_text(kind: TypeProto) -> str:
    which = kind.WhichOneof("value")
    if which is None:
        return "?"
    inner = getattr(kind, which)
    if which in ("tensor_type", "sparse_tensor_type"):
        dims = (
            str(d.dim_value) if d.HasField("dim_value") else d.dim_param for d in inner.shape.dim
        )
        shape = f"[{','.join(dim or '?' for dim in dims)}]" if inner.HasField("shape") else "[...]"
        return ("sparse " if which != "tensor_type" else "") + dtype_name(inner.elem_type) + shape
    if which == "map_type":
        return f"map({dtype_name(inner.key_type)}, {_type_text(inner.value_type)})"
    if which == "opaque_type":
        return f"opaque({inner.name})"
    return f"{which.removesuffix('_type')}({_type_text(inner.elem_type)})"

"""Find the dtypes that onnxruntime has no old kernel for, and compute in a wider one."""

from collections.abc import Set
from functools import lru_cache

import numpy as np
from onnx import FunctionProto, ModelProto, TensorProto

from onnxopt.fitting.lowering.calls import Call, InexpressibleError, constant_array
from onnxopt.fitting.lowering.schemas import older_call, ports
from onnxopt.fitting.node_conversion import call_model
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.schemas import schema_of
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.ops import groups
from onnxopt.ops.forms import Body
from onnxopt.runtime.session import loads

_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE)
# These only compare and pick numbers, so any dtype that holds them all gives the same result.
_PICKING = groups.MOVING | groups.PREDICATES | groups.ops("""
    ArgMax ArgMin Clip Compress DepthToSpace GatherElements GatherND Max MaxPool Min NonZero Pad
    ReduceMax ReduceMin Relu Sign SpaceToDepth TopK Trilu Where""")  # fmt: skip
# A wider integer gives the same low bits, which are what a Cast keeps.
_WRAPPING = groups.ops("Abs Add CumSum Div Mod Mul Neg Sub")


def has_kernel(call: Call, opset: int) -> bool:
    """Return whether onnxruntime loads the node at this opset, as far as that can be tried."""
    node = call.node
    is_typed = all(value.dtype or value.container for value in node.operands())
    if node.subgraphs or "::" in node.op or not is_typed:
        return True
    model = call_model(node, call.op, opset, call.inputs, call.outputs, call.attributes.values())
    return _loads(model.SerializeToString())


@lru_cache(maxsize=4096)
def _loads(model: bytes) -> bool:
    return loads(ModelProto.FromString(model))


def _holds(wide: int, narrow: int) -> bool:
    """Return whether `wide` is another dtype than `narrow`, and has all of its numbers."""
    if narrow == TensorProto.BFLOAT16:
        return wide in _FLOATS
    is_plain = wide != narrow and numpy_dtype(narrow).kind in "biuf" and bits(narrow) < 64
    return is_plain and np.can_cast(numpy_dtype(narrow), numpy_dtype(wide))


def _wider_dtypes(node: Node, dtype: int) -> list[int]:
    """Return the dtypes in which the node gives the same result."""
    if node.op in ("ReduceMax", "ReduceMin"):  # of nothing, they give the dtype's limit
        shape = node.operand(0).shape
        if shape is None or not all(map(dims.is_positive, shape)):
            return []
    if node.op in ("Greater", "Less") and dtype in _INTEGERS:
        # Rounding keeps the order against a number that is far from being rounded itself.
        bounds = (constant_array(value) for value in node.operands())
        if any(x is not None and (np.abs(x.astype(float)) < 2**23).all() for x in bounds):
            return [TensorProto.FLOAT]
    if node.op in _PICKING:
        return [wide for wide in (*_INTEGERS, *_FLOATS) if _holds(wide, dtype)]
    return [wide for wide in _INTEGERS if node.op in _WRAPPING and _holds(wide, dtype)]


def widened(node: Node, opset: int) -> FunctionProto | None:
    """Write the node between Casts, in the first wider dtype that it can have at `opset`."""
    schema, data = schema_of(node), node.input(int(node.op == "Where"))
    if schema is None or data is None or not data.dtype:
        return None
    variable = schema.inputs[int(node.op == "Where")].type_str
    formals = [formal.type_str for _, formal in ports(Call(node), schema)]
    values = [*node.operands(), *node.results()]
    changed = {value for value, formal in zip(values, formals, strict=True) if formal == variable}
    for wide in _wider_dtypes(node, data.dtype):
        if _fits(node, changed, wide, opset):
            return _between_casts(node, changed, wide)
    return None


def _fits(node: Node, changed: Set[Value], wide: int, opset: int) -> bool:
    """Return whether the opset would take the node, if these values had that dtype."""
    dtypes = {value: value.dtype for value in changed}
    try:
        for value in changed:
            value.dtype = wide
        return has_kernel(older_call(node, opset), opset)
    except InexpressibleError:
        return False
    finally:
        for value, dtype in dtypes.items():
            value.dtype = dtype


def _between_casts(node: Node, changed: Set[Value], wide: int) -> FunctionProto:
    body = Body(node, node.graph.opset)
    inputs = [f"i{position}" for position in range(len(node.inputs))]
    operands = [
        body.Cast(name, to=wide) if value in changed else name * bool(value)
        for name, value in zip(inputs, node.inputs, strict=True)
    ]
    results = body.several(node.op, len(node.outputs), *operands)
    body.nodes[-1].attribute.extend(node.proto.attribute)
    outputs = [
        body.Cast(name, to=value.dtype) if value and value in changed else name
        for name, value in zip(results, node.outputs, strict=True)
    ]
    return FunctionProto(name=node.op, input=inputs, output=outputs, node=body.nodes)

"""Read the tensor that a Constant node or a sparse initializer stands for."""

import numpy as np
from onnx import AttributeProto, SparseTensorProto, TensorProto, helper

from onnxopt.common.units import KIB
from onnxopt.ir.node import Node, Value
from onnxopt.ir.payload import Vault
from onnxopt.ir.tensor import Tensor, byte_size

# Unless the user sets a budget, no single fold may add more than this to the file. The total is
# then seldom reached, so what is folded depends on neither the order of the nodes nor the run.
SMALL_GROWTH = 4 * KIB

_ATTRIBUTE_DTYPES = {
    "value_float": TensorProto.FLOAT,
    "value_int": TensorProto.INT64,
    "value_string": TensorProto.STRING,
}


def constant_of(value: Value) -> Tensor | None:
    """Return the content of an initializer or of a Constant node's result, if it is either."""
    node = value.producer
    if node is not None and node.op == "Constant" and not node.frozen:
        return _constant_of(node)
    return value.const


def _constant_of(node: Node) -> Tensor | None:
    if len(attributes := node.proto.attribute) != 1:
        return None
    attribute, vault = attributes[0], node.graph.model.vault
    if attribute.type == AttributeProto.TENSOR:
        return Tensor.from_proto(attribute.t, vault)
    if attribute.type == AttributeProto.SPARSE_TENSOR:
        return densified(attribute.sparse_tensor, vault, SMALL_GROWTH)
    dtype = _ATTRIBUTE_DTYPES.get(attribute.name.removesuffix("s"))
    if dtype is None:
        return None
    content = helper.get_attribute_value(attribute)
    dims, items = ([len(content)], content) if isinstance(content, list) else ([], [content])
    proto = TensorProto(data_type=dtype, dims=dims)
    getattr(proto, helper.tensor_dtype_to_field(dtype)).extend(items)
    return Tensor.from_proto(proto, vault)


def densified(sparse: SparseTensorProto, vault: Vault, most_growth: float) -> Tensor | None:
    """Return the dense tensor, unless it is invalid or adds more than `most_growth` bytes."""
    values, indices = (Tensor.from_proto(part, vault) for part in (sparse.values, sparse.indices))
    shape = tuple(sparse.dims)
    growth = byte_size(values.dtype, shape) - values.nbytes - indices.nbytes
    if not values.is_numeric or growth > most_growth:
        return None
    try:
        dense, where = np.zeros(shape, values.numpy().dtype), indices.numpy()
        flat = np.ravel_multi_index(tuple(where.T), shape) if where.ndim == 2 else where
        dense.reshape(-1)[flat] = values.numpy()
    except (IndexError, ValueError):
        return None
    return Tensor.from_array(dense, vault)

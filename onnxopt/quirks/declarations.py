"""Find the true shapes that would make onnxruntime fail or slow down if they were declared."""

import copy
from collections.abc import Iterable, Sequence

from onnx import TensorProto

from onnxopt.ir import Node, Value
from onnxopt.ops.facts import is_static
from onnxopt.ops.standard import declared_dims


def misleading_values(nodes: Sequence[Node], reads_doubtful_rank: bool) -> set[Value]:
    """Return the values whose shapes must not be declared.

    In front of a barrier, the true shape may contradict ONNX's inference. And the Shape of a
    scalar that is fed as [1] is longer than onnxruntime believes, so it must not come to share a
    buffer with another list of sizes.
    """
    found = {node.operand(0) for node in nodes if node.is_barrier}
    if reads_doubtful_rank:
        found |= {v for node in nodes for v in node.results() if v.dtype == TensorProto.INT64}
    return found


def new_residuals(nodes: Sequence[Node]) -> list[Value]:
    """Return an operand of each Add that new declarations would let onnxruntime fuse.

    Once it sees that both operands have one shape, it fuses the Add and a layer normalization
    into a SkipLayerNormalization, whose CPU kernel is about four times slower than those nodes.
    """
    return [value for node in nodes if node.op == "Add" and (value := _new_residual(node))]


def respell(values: Iterable[Value]) -> None:
    """Give one dim of each value another name for the same size."""
    for value in values:
        value.info = copy.deepcopy(value.info)
        assert value.info is not None
        dim = next(dim for dim in declared_dims(value.info.type) if dim.dim_param)
        dim.dim_param = f"1*({dim.dim_param})"


def _new_residual(add: Node) -> Value | None:
    a, b = add.operands()
    if a.shape is None or a.shape != b.shape or len(a.shape) != 3 or is_static(a.shape):
        return None
    if not any(user.op in ("LayerNormalization", "ReduceMean") for user, _ in add.output.uses):
        return None
    first, second = ([*declared_dims(v.info.type)] if v.info else [] for v in (a, b))
    if first and first == second and all(dim.dim_param or dim.dim_value for dim in first):
        return None
    return next((v for v in (a, b) if v.producer and v.dtype and len(v.uses) == 1), None)

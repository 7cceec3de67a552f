"""Decide which nodes compute in float16, and which weights are only stored in it."""

from collections.abc import Collection, Mapping, Sequence, Set
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.fitting.float16.exactness import Exactness
from onnxopt.fitting.float16.layers import weights_of
from onnxopt.fitting.float16.overflow import is_unfit, overflowing_nodes
from onnxopt.fitting.float16.ranges import FLOAT, Ranges, floats
from onnxopt.fitting.kept import names_of
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import NEWEST_OPSET, schema_of
from onnxopt.ir.tensor import LARGE
from onnxopt.jagged.pooling import CAST_LIKE_OPSET
from onnxopt.jagged.schemas import EMBEDDING_BAG_OP, is_jagged
from onnxopt.ops import groups
from onnxopt.quirks.kernels import fails_in_float16

# These read the bits, draw other numbers in another dtype, or have a float32 definition.
_TYPE_BOUND = (
    groups.RANDOM | groups.QUANTIZATION | groups.ops("BitCast CastLike MeanVarianceNormalization")
)
_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,)}  # operands that are no data


class Choice(NamedTuple):
    """A choice lists the nodes that compute in float16, and the weights only stored in it."""

    nodes: dict[Node, list[int]]  # each with the positions of the operands that are converted
    weights: list[Value]  # of nodes that stay in float32, which read them through a Cast


def choose(
    order: Sequence[Node],
    ranges: Ranges,
    exact: Exactness,
    keep: Collection[str],
    ports: Set[Value],
    caches: Set[Value],
) -> Choice:
    """Decide what to convert. `keep` has op types, and names of nodes, results or constants.

    The `ports` become float16 in any case. The `caches` among them hold the model's own results.
    """
    overflowing = overflowing_nodes(order, ranges, caches)
    kept = {node for node in order if _is_kept(node, keep)}
    weights = {
        value: None
        for node in order
        for value, tensor in weights_of(node).items()
        if value.const and tensor.dtype == FLOAT and tensor.nbytes >= LARGE
        if value not in exact.values and not is_unfit(value, ranges) and not value.is_output
    }
    # A lookup makes no new number, and a Cast of its whole table might run every time.
    overflowing -= {node for node in order if node.op == "Gather" and node.operand(0) in weights}
    chosen, halves = {}, {value for value in ports if value.producer is None}
    for node in order:
        if node in kept or node in exact.nodes or node in overflowing:
            continue
        if _gains_nothing(node, halves):
            continue
        if (positions := _positions_to_convert(node)) is not None:
            chosen[node] = positions
            halves.update(node.results())
    idle = _idle_nodes(chosen, ports)
    return Choice(
        {node: positions for node, positions in chosen.items() if node not in idle},
        [
            value
            for value in weights
            if value.name not in keep and kept.isdisjoint(value.users())
            if any(user not in chosen for user in value.users())
        ],
    )


def _gains_nothing(node: Node, halves: Set[Value]) -> bool:
    """Return whether the node reads only float32 data, and a Cast behind it is as good."""
    computed = [value for value in floats(node.inputs) if value.const is None]
    if not computed or not halves.isdisjoint(computed):
        return False
    # A scale or a bias goes with the node before it, since runtimes fuse no pattern across a Cast.
    is_affine = node.op in ("Add", "Mul") and len(computed) == len(computed[0].uses) == 1
    return is_affine or node.op in groups.MOVING or not floats(node.outputs)


def _is_kept(node: Node, keep: Collection[str]) -> bool:
    """Return whether the node must be left as it is, whatever its numbers are."""
    if (node.frozen and not _is_only_placed(node)) or node.subgraphs or node.op in _TYPE_BOUND:
        return True
    if fails_in_float16(node):
        return True
    # Runtimes recognise a quantized op by the nodes on both sides of it.
    sources = (value.producer for value in node.operands() if value.producer)
    readers = (user for value in node.results() for user, _ in value.uses)
    if any(other.op in groups.QUANTIZATION for other in (*sources, *readers)):
        return True
    return any(name in keep for name in names_of(node))


def _is_only_placed(node: Node) -> bool:
    """Return whether only device configurations freeze the node, which hold in any dtype."""
    is_annotated = any(value.name in node.graph.annotated for value in node.results())
    is_known = node.graph.opset <= NEWEST_OPSET
    return bool(node.proto.device_configurations) and is_known and not is_annotated


def _idle_nodes(chosen: Mapping[Node, list[int]], ports: Set[Value]) -> set[Node]:
    """Return the chosen nodes of each connected group without arithmetic, weights and `ports`."""
    idle = {
        node
        for node, positions in chosen.items()
        if node.op in groups.MOVING | {"Cast"} and not any(node.operand(i).const for i in positions)
        if ports.isdisjoint([*node.operands(), *node.results()])
    }
    pending = [node for node in chosen if node not in idle]
    while pending:
        node = pending.pop()
        sources = [v.producer for v in node.operands() if v.dtype == FLOAT]
        readers = [user for v in node.results() if v.dtype == FLOAT for user, _ in v.uses]
        reached = idle.intersection([*sources, *readers])
        idle -= reached
        pending += reached
    return idle


def _positions_to_convert(node: Node) -> list[int] | None:
    """Return the positions of the operands to convert, or None if the op has no float16 form.

    The op's schema must then turn all of the node's float32 results into float16.
    """
    values = (*node.operands(), *node.results())
    if not all(value.dtype for value in values) or all(value.dtype != FLOAT for value in values):
        return None
    places = [i for i, value in enumerate(node.inputs) if value and value.dtype == FLOAT]
    if node.op == EMBEDDING_BAG_OP and is_jagged(node):
        return places if node.graph.opset >= CAST_LIKE_OPSET else None
    schema = schema_of(node)
    if schema is None or schema.domain:
        return None
    if node.op in ("Cast", "ConstantOfShape"):  # an attribute gives the dtype
        return [] if node.output.dtype == FLOAT and _casts_to_float16(node.operand(0)) else None
    formals = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in places}
    settings = _SETTINGS.get(node.op, ())
    data = {i: f for i, f in formals.items() if i not in settings and "tensor(float16)" in f.types}
    types = {formal.type_str for formal in data.values()}
    for i, value in enumerate(node.outputs):
        formal = schema.outputs[min(i, len(schema.outputs) - 1)]
        if value is not None and value.dtype == FLOAT and formal.type_str not in types:
            return None
    return [i for i, formal in formals.items() if formal.type_str in types] or None


def _casts_to_float16(value: Value) -> bool:
    """Return whether onnxruntime has a kernel for a Cast from the value's dtype to float16."""
    return value.dtype != TensorProto.STRING and value.dtype <= TensorProto.UINT64

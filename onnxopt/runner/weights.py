"""Decide which of a segment's weights onnxruntime gets as constants, and what they take then.

A weight that is fed costs nothing ahead of time. Only a constant can be folded, fused or packed.
"""

from collections import Counter
from collections.abc import Collection, Iterator

from onnx import TensorProto

from onnxopt.common.units import KIB, MIB
from onnxopt.ir import Node, Value
from onnxopt.ops import groups
from onnxopt.runner.plan import SegmentSpec
from onnxopt.runner.sizes import Sizes
from onnxopt.runner.tasks import Task, task_of, weight_of

# If their weights are constant, onnxruntime folds their neighbours in and picks a faster layout.
CONVOLUTIONS = groups.ops("Conv ConvTranspose")
# It leaves the weights of these as they are.
_AS_STORED = groups.ops("Gather Gemm MatMul MatMulInteger")
_N_BITS = "com.microsoft::MatMulNBits"
# Their kernels pack a constant operand once, and any other in each run.
_PACKING = groups.ops(f"""
    GRU Gemm LSTM MatMul MatMulInteger QLinearConv QLinearMatMul {_N_BITS}
    com.microsoft::Attention com.microsoft::DynamicQuantizeLSTM com.microsoft::DynamicQuantizeMatMul
    com.microsoft::FusedGemm com.microsoft::FusedMatMul com.microsoft::MatMulIntegerToFloat
    com.microsoft::QAttention com.microsoft::QGemm""")
_PREPARING = _PACKING | CONVOLUTIONS | groups.DEQUANTIZING | groups.RELABELING | {"Transpose"}
_MIN_TABLE, _MAX_FILLS = MIB, MIB // 4
# Below, packing gains nothing. Above, it would take several times the memory that a run does.
_WORTH_PACKING = range(256 * KIB, 40 * MIB)


def all_tasks(spec: SegmentSpec) -> Iterator[Task]:
    """Yield a segment's tasks, with those of each subgraph in place of the node that has it."""

    def inside(node: Node) -> Iterator[Task]:
        for inner in (inner for graph in node.subgraphs for inner in graph.nodes()):
            yield from inside(inner) if inner.subgraphs else [task_of(inner)]

    for task in spec.tasks:
        yield from inside(task.node) if task.node.subgraphs else [task]


def weight_bytes(weights: Collection[Value]) -> int:
    return sum(tensor.nbytes for value in weights if (tensor := weight_of(value)))


def convolves(spec: SegmentSpec) -> bool:
    return any(task.node.op in CONVOLUTIONS for task in spec.tasks)


def rewritten_weights(spec: SegmentSpec) -> set[Value]:
    """Return the weights that onnxruntime is given once, to save them in its own layout."""
    if not convolves(spec):
        return set()
    tasks = (t for t in spec.tasks if t.node.op not in _AS_STORED and not t.node.subgraphs)
    return {value for task in tasks for value in task.reads}.intersection(spec.weights)


def is_quantized(spec: SegmentSpec) -> bool:
    """Return whether onnxruntime computes other numbers if the weights are fed.

    Its kernels for constant quantized weights quantize the activations as well.
    """
    weights, dequantized = set(spec.weights), set[Value]()
    for task in all_tasks(spec) if weights else ():
        op, stored = task.node.op, not weights.isdisjoint(task.reads)
        behind = not dequantized.isdisjoint(task.reads)
        if (op == _N_BITS and stored) or (op in groups.PRODUCTS and behind):
            return True
        if (op in groups.DEQUANTIZING and stored) or (op in _PREPARING and behind):
            dequantized.update(task.writes)
    return False


def packed_weights(spec: SegmentSpec) -> set[Value]:
    """Return all weights but the large tables, of which a run reads only some rows."""
    prepared = {v for task in all_tasks(spec) if task.node.op in _PREPARING for v in task.reads}
    return {v for v in spec.weights if v in prepared or weight_bytes([v]) < _MIN_TABLE}


def is_worth_packing(spec: SegmentSpec) -> bool:
    """Return whether a segment runs faster if packed. The CPU widens float16 in every run."""
    constants = {*spec.weights, *_folded(spec, spec.weights)}
    operands = {v for task in all_tasks(spec) if task.node.op in _PACKING for v in task.reads}
    packed = sum(map(Sizes(), (v for v in operands & constants if v.dtype != TensorProto.FLOAT16)))
    return packed in _WORTH_PACKING and weight_bytes(packed_weights(spec)) in _WORTH_PACKING


def _folded(spec: SegmentSpec, weights: Collection[Value]) -> Iterator[Value]:
    """Yield the results that onnxruntime computes on loading, if these weights are constants."""
    varying = {*spec.inputs, *spec.weights}.difference(weights)
    for task in spec.tasks:
        if varying.isdisjoint(task.reads) and task.node.op not in groups.DEQUANTIZING:
            yield from task.writes
        else:
            varying.update(task.writes)


def may_fold(spec: SegmentSpec, weights: Collection[Value], holds_fills: bool) -> bool:
    """Return whether onnxruntime may fold constants on loading, if these weights are among them.

    It must be known what that takes. Unless the session `holds_fills`, a large mask or fill is
    better computed in each run.
    """
    sizes = Sizes()
    if any(sizes.known(value) is None for value in _folded(spec, weights)):
        return False
    return holds_fills or sum(map(sizes, _folded(spec, ()))) <= _MAX_FILLS


def loaded_bytes(spec: SegmentSpec, weights: Collection[Value]) -> int:
    """Return what a session holds if these weights are constants. Each kernel packs a copy."""
    sizes, copies, unpacked = Sizes(), Counter[Value](), set[Value]()
    for task in all_tasks(spec):
        (copies if task.node.op in _PACKING else unpacked).update(task.reads)
    stored = sum(sizes(value) * (copies[value] + (value in unpacked)) for value in weights)
    folded = sum(sizes(value) * max(copies[value], 1) for value in _folded(spec, weights))
    widened = sum(2 * sizes(value) for value in weights if value.dtype == TensorProto.FLOAT16)
    return stored + folded + widened

"""Which nodes can compute in float16.

A value is wide if float16 may lack the range for it: a square, a long sum, a size, an epsilon.
Whatever reads a wide value stays in float32 too, up to the node that scales it back.
"""

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxopt.ir import Node, Tensor, Value, traits
from onnxopt.ir.payload import Halved
from onnxopt.ir.tensor import LARGE, bits
from onnxopt.jagged.pooling import CAST_LIKE_OPSET
from onnxopt.units import KIB

FLOAT, FLOAT16 = TensorProto.FLOAT, TensorProto.FLOAT16

_WIDENING = traits.ops("""
    Cosh CumProd CumSum Det DFT DynamicQuantizeLinear Exp Pow Range ReduceL1 ReduceL2 ReduceProd
    ReduceSum ReduceSumSquare Sinh STFT""")
_NARROWING = traits.ops("""
    Atan Cos Erf HardSigmoid InstanceNormalization LayerNormalization Log LogSoftmax
    LpNormalization RMSNormalization Sigmoid Sign Sin Softmax Tanh""")
_PRODUCTS = traits.ops("Conv ConvTranspose Einsum Gemm GRU LSTM MatMul RNN")
# There is nothing to gain from a Cast in front of these.
_MOVING = traits.RESHAPING | traits.ops("Concat Expand Gather Identity Slice Split Tile Transpose")
# They read the bits, draw other numbers in another dtype, or have a float32 definition.
_UNFIT = (
    traits.RANDOM | traits.QUANTIZATION | traits.ops("BitCast CastLike MeanVarianceNormalization")
)
_MASKING = (
    _MOVING
    | traits.PREDICATES
    | traits.ops("Add Attention Clip ConstantOfShape Max Min Mul Pad Sub Trilu Where")
)
_AS_INFINITY = 1e8
_SETTINGS = {"Resize": (1, 2), "Upsample": (1,), "Dropout": (1,)}  # operands that are no data
_HEAVY = 64 * KIB  # of a weight, from which its size counts for more than a wide operand
_TINY = float(np.finfo(np.float16).smallest_normal)


class Precision:
    def __init__(self, keep: Collection[str], clamps: bool) -> None:
        self._keep = keep  # op types, and names of nodes, their results or their constants
        self._clamps = clamps
        self._wide: set[Value] = set()
        self._half: set[Value] = set()
        self._excess: dict[Tensor, float | None] = {}

    def plan(self, nodes: Sequence[Node]) -> dict[Node, list[int]]:
        """Of nodes in order, those to convert, each with the positions of its operands that are."""
        exact = _in_front_of_trees(nodes)
        found = {node: self._choose(node) for node in nodes if node not in exact}
        chosen = {node: positions for node, positions in found.items() if positions is not None}
        idle = _idle(chosen)
        return {node: positions for node, positions in chosen.items() if node not in idle}

    def excess(self, tensor: Tensor) -> float | None:
        """The least magnitude in it that float16 lacks the range for."""
        if tensor not in self._excess:
            self._excess[tensor] = Halved(tensor.payload).least_clamped()
        return self._excess[tensor]

    def _choose(self, node: Node) -> list[int] | None:
        floats = [value for value in node.operands() if value.dtype == FLOAT]
        wide = not self._wide.isdisjoint(floats) and not _has_heavy_weight(node)
        if _widens(node) or self._needs_its_range(node) or (wide and not self._narrows(node)):
            self._wide.update(node.results())
            return None
        positions = None if wide or self._is_kept(node) else _convertible(node)
        computed = [value for value in floats if value.const is None]
        passes_on = node.op in _MOVING or all(value.dtype != FLOAT for value in node.results())
        if positions is None or (passes_on and computed and self._half.isdisjoint(computed)):
            return None
        self._half.update(node.results())
        return positions

    def _needs_its_range(self, node: Node) -> bool:
        """Only a number that stands for infinity is clamped, and only if the user lets it be."""
        constants = {v.name: v.const for v in node.operands() if v.const and v.dtype == FLOAT}
        if node.op == "ConstantOfShape" and node.output.dtype == FLOAT:
            constants[node.output.name] = fill_of(node)
        clamps = self._clamps and node.op in _MASKING
        for name, tensor in constants.items():
            excess = self.excess(tensor)
            if excess is not None and (excess < _AS_INFINITY or not clamps):
                return True
            if name in self._keep:
                return True
        return False

    def _is_kept(self, node: Node) -> bool:
        if node.frozen or node.subgraphs or node.op in _UNFIT:
            return True
        if node.op.startswith("Scatter") and node.get("reduction", "none") != "none":
            return True  # onnxruntime's CPU kernels refuse that, and only once they run
        if node.op == "Transpose" and _moves_a_products_batch(node):
            return True  # onnxruntime crashes as it fuses that across a Cast from float16
        # Runtimes recognise a quantized op by the nodes on both sides of it.
        sources = (value.producer for value in node.operands() if value.producer)
        readers = (user for value in node.results() for user, _ in value.uses)
        if any(other.op in traits.QUANTIZATION for other in (*sources, *readers)):
            return True
        return any(name in self._keep for name in names_of(node))

    def _narrows(self, node: Node) -> bool:
        """Whether its result is of an ordinary size again, as that of a normalization is."""
        if node.op in _NARROWING or (node.op == "Div" and node.operand(1).const is None):
            return True
        if node.op == "Mul" or node.op in _PRODUCTS:
            return any(v.const is None and v not in self._wide for v in node.operands())
        return False


def names_of(node: Node) -> list[str]:
    """Those by which the user can keep it in float32."""
    constants = (value for value in node.operands() if value.const)
    return [
        node.proto.op_type,
        node.proto.name,
        *(value.name for value in (*constants, *node.results())),
    ]


def fill_of(node: Node) -> Tensor:
    """Of a ConstantOfShape."""
    fill = node.get("value")
    number = np.zeros(1, np.float32) if fill is None else numpy_helper.to_array(fill)
    return Tensor.from_array(number, node.graph.model.vault)


def _moves_a_products_batch(transpose: Node) -> bool:
    """Whether it takes the first axis to one of the last two, for a MatMul."""
    perm = transpose.get("perm", [])
    if len(perm) < 3 or 0 not in perm[-2:] or [a for a in perm if a] != [*range(1, len(perm))]:
        return False
    readers = transpose.output.users()
    readers += [far for near in readers if near.op in ("Div", "Mul") for far in near.output.users()]
    return any(reader.op == "MatMul" for reader in readers)


def _widens(node: Node) -> bool:
    if node.op in _WIDENING or (node.op == "Mul" and node.inputs[0] is node.inputs[1]):
        return True
    if node.op == "Cast":  # float16 has no odd numbers above 2048
        x = node.operand(0)
        return x.dtype != FLOAT and bits(x.dtype) not in (8, 16) and not _is_a_mask(x)
    return node.op not in _PRODUCTS and any(map(_is_tiny, node.operands()))


def _is_a_mask(value: Value) -> bool:
    while value.producer is not None and value.producer.op in (_MOVING | {"Cast"}) - {"Concat"}:
        value = value.producer.operand(0)
    is_input = value.producer is None and value.const is None
    return value.dtype == TensorProto.BOOL or (is_input and "mask" in value.name.lower())


def _in_front_of_trees(nodes: Sequence[Node]) -> set[Node]:
    """A rounded feature takes another branch."""
    found: set[Node] = set()
    for node in reversed(nodes):
        if node in found or node.op.startswith("ai.onnx.ml::TreeEnsemble"):
            found.update(value.producer for value in node.operands() if value.producer)
    return found


def _idle(chosen: Mapping[Node, list[int]]) -> set[Node]:
    """Those in a connected group that neither computes nor holds a weight."""
    idle = {
        node
        for node, positions in chosen.items()
        if node.op in _MOVING | {"Cast"} and not any(node.operand(i).const for i in positions)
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


def _is_tiny(value: Value) -> bool:
    """Whether it is a small constant that float16 would wipe out."""
    tensor = value.const
    if tensor is None or tensor.dtype != FLOAT or not 0 < tensor.nbytes < LARGE:
        return False
    return bool(0 < np.abs(tensor.numpy()).max() < _TINY)


def _has_heavy_weight(node: Node) -> bool:
    weights = (value.const for value in node.operands() if value.const)
    return node.op in _PRODUCTS and any(tensor.nbytes >= _HEAVY for tensor in weights)


def _convertible(node: Node) -> list[int] | None:
    """By the op's schema, under which all its float32 results must then turn into float16."""
    values = (*node.operands(), *node.results())
    if not all(value.dtype for value in values) or all(value.dtype != FLOAT for value in values):
        return None
    floats = [i for i, value in enumerate(node.inputs) if value and value.dtype == FLOAT]
    if node.op == traits.EMBEDDING_BAG and traits.is_jagged(node):
        return floats if node.graph.opset >= CAST_LIKE_OPSET else None
    schema = traits.schema(node)
    if schema is None or schema.domain:
        return None
    if node.op in ("Cast", "ConstantOfShape"):  # an attribute gives the dtype
        return [] if node.output.dtype == FLOAT and _is_plain(node.operand(0)) else None
    formals = {i: schema.inputs[min(i, len(schema.inputs) - 1)] for i in floats}
    settings = _SETTINGS.get(node.op, ())
    data = {i: f for i, f in formals.items() if i not in settings and "tensor(float16)" in f.types}
    types = {formal.type_str for formal in data.values()}
    for i, value in enumerate(node.outputs):
        formal = schema.outputs[min(i, len(schema.outputs) - 1)]
        if value is not None and value.dtype == FLOAT and formal.type_str not in types:
            return None
    return [i for i, formal in formals.items() if formal.type_str in types] or None


def _is_plain(value: Value) -> bool:
    """Kernels for a Cast to float16 exist only from some dtypes."""
    return value.dtype not in (TensorProto.STRING, TensorProto.BFLOAT16) and value.dtype <= 13

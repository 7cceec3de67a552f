"""Find the weights that can be quantized, and how each is read."""

import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, cast

import numpy as np
from onnx import TensorProto

from onnxopt.fitting.float16.exactness import Exactness, Reach
from onnxopt.fitting.float16.layers import PRODUCTS, Depth, source_of
from onnxopt.fitting.float16.ranges import FLOAT, FLOAT16, Ranges
from onnxopt.fitting.kept import names_of, naming_constants
from onnxopt.fitting.quantize.codes import Codes, Grid, Profile, encode, profile_of
from onnxopt.fitting.quantize.nans import may_meet_lone_nan
from onnxopt.ir import Array, Model, Node, Tensor, Value
from onnxopt.ir.tensor_index import digest
from onnxopt.jagged.schemas import BATCHED_BAG_OP, EMBEDDING_BAG_OP
from onnxopt.ops import groups
from onnxopt.rewrite.matching import permutation

_FEWEST_ELEMENTS = 1024  # below which the new nodes take about as much room as is saved
_SHORTEST_CHANNEL = 16  # in a shorter one the errors do not average out, and the scales add up
_LONGEST_INTEGER_SUM = 2**31 // (255 * 127)
_FUSED_LAYERS = {
    f"com.microsoft::{op}"
    for op in ("Attention", "EmbedLayerNormalization", "FusedConv", "FusedGemm", "FusedMatMul")
}
_LAYERS = PRODUCTS | _FUSED_LAYERS | {"Gather", EMBEDDING_BAG_OP, BATCHED_BAG_OP}
_WIDEST_SPREAD, _LARGEST_BIAS = 64, 8
_MASK = 9984  # -10,000 in bfloat16; no trained weight is so large, and it would drown its row
# These take a tiny number for what it is: next to nothing, beside the weight's other numbers.
_ADDING = _LAYERS | groups.MOVING | groups.ops("Add Sub")
_CODES = (TensorProto.INT8, TensorProto.UINT8)
_HALF = np.finfo(np.float16)


class Reader(NamedTuple):
    """A reader is a node that reads a weight, either itself or behind a Transpose."""

    node: Node
    axis: int | None  # of a matrix: the one whose channels a product makes, or a lookup picks


@dataclass
class Weight:
    """A weight is a stored tensor that layers multiply by, or look rows up in."""

    value: Value
    tensor: Tensor
    readers: list[Reader]
    axis: int  # 1 if the channels are the columns of a matrix, and else 0
    memo: dict[Hashable, Any]

    def __post_init__(self) -> None:
        # This is settled now, since the forms of other weights will change the nodes in front.
        self.exposed_products = {node for node in self.products if may_meet_lone_nan(node)}

    @cached_property
    def _key(self) -> Hashable:
        return digest(self.tensor), self.tensor.dtype, self.matrix.shape, self.axis

    @property
    def profile(self) -> Profile:
        if self._key not in self.memo:
            self.memo[self._key] = profile_of(self.matrix)
        return cast(Profile, self.memo[self._key])

    def codes(self, grid: Grid) -> Codes:
        if (key := (self._key, grid)) not in self.memo:
            self.memo[key] = encode(self.matrix, self.profile, grid, self.value.graph.model.vault)
        return cast(Codes, self.memo[key])

    @property
    def products(self) -> list[Node]:
        return [node for node, axis in self.readers if axis == self.axis and node.op != "Gather"]

    @property
    def lookups(self) -> list[Node]:
        return [node for node, axis in self.readers if axis == self.axis and node.op == "Gather"]

    @property
    def is_read_whole(self) -> bool:
        """Return whether some reader needs all of it in floats."""
        return any(axis != self.axis for _, axis in self.readers)

    @property
    def names(self) -> set[str]:
        """Return the names by which the user can keep it in a higher precision."""
        return {self.value.name, *(name for node, _ in self.readers for name in _own_names(node))}

    @property
    def channels(self) -> tuple[int, ...]:
        """Return the leading sizes that count its channels, where those are no columns."""
        is_filter = any("Conv" in node.op for node, _ in self.readers)
        return self.tensor.shape[: 1 if is_filter else -1]

    @property
    def matrix(self) -> Tensor:
        """Return its numbers with a row for each channel."""
        if self.axis:
            return self.tensor.transposed()
        rows = math.prod(self.channels)
        return self.tensor.reshaped((rows, self.tensor.size // rows))


def _own_names(node: Node) -> list[str]:
    """Return the node's names, less those of shared constants such as a bias of zeros."""
    shared = {value.name for value in naming_constants(node) if len(value.uses) > 1}
    return [name for name in names_of(node) if name not in shared]


def find_weights(
    model: Model, kind: str, kept: Collection[str], memo: dict[Hashable, Any]
) -> list[Weight]:
    """Return the weights that `kind` suits, in the order of their first use."""
    order = model.graph.execution_order()
    exact, depth = Exactness(order, Ranges(model, [])), Depth(order)
    found, scales = [], _scales_of_codes(order)
    for value in dict.fromkeys(value for node in order for value in node.operands()):
        if value.const is None or value.dtype not in (FLOAT, FLOAT16) or value in scales:
            continue
        if value.const.size < _FEWEST_ELEMENTS or not all(map(_may_change, value.users())):
            continue
        readers = list(_readers(value, value.const.shape))
        if any(_needs_digits(node, exact.values.get(value, set()), depth) for node, _ in readers):
            continue
        axes = (axis for node, axis in readers if axis is not None and node.op != "Gather")
        weight = Weight(value, value.const, readers, next(axes, 0), memo)
        if weight.names.isdisjoint(kept) and _suits(weight, kind, depth):
            found.append(weight)
    return found


def _scales_of_codes(order: Sequence[Node]) -> set[Value]:
    """Return the tensors that restore a quantized weight, whose errors would add to its own."""
    codes = {x for node in order for x in node.operands() if x.const and x.dtype in _CODES}
    scales = set[Value]()
    for node in (node for node in order if not codes.isdisjoint(node.operands())):
        if node.op in groups.MOVING or node.op == "Cast":
            codes.update(node.results())
        elif node.op in ("DequantizeLinear", "Mul"):
            scales.update(source_of(x) for x in node.operands() if x not in codes)
    return scales


def _may_change(node: Node) -> bool:
    """Return whether the node may read something else. A graph's sink is frozen too."""
    if node.op in groups.QUANTIZATION:  # the weight is on a grid of its own already
        return False
    return not node.frozen or (node.op in _FUSED_LAYERS and not node.proto.device_configurations)


def _needs_digits(reader: Node, reaches: set[Reach], depth: Depth) -> bool:
    """Return whether a weight makes a size, a phase or a spectrum, or is no layer's at all."""
    if reaches == {Reach.TO_LAYERS}:  # as for every operand of another domain's op
        return reader.op not in _FUSED_LAYERS
    if reaches == {Reach.THROUGH_FRONT_END} and reader.op in PRODUCTS:
        return not depth.is_behind_layer(reader)  # an embedding has no raw offset
    return bool(reaches)


def _readers(value: Value, shape: tuple[int, ...], flipped: bool = False) -> Iterator[Reader]:
    for node, position in value.uses:
        is_plain = len(shape) == 2 and not node.frozen and node.inputs.count(value) == 1
        if is_plain and node.op == "Transpose" and permutation(node) == [1, 0] and node.output.uses:
            yield from _readers(node.output, shape, not flipped)
        elif is_plain and node.op in ("Gemm", "MatMul") and position == 1:
            axis = int(flipped == bool(node.get("transB", 0)))
            yield Reader(node, axis if shape[1 - axis] <= _LONGEST_INTEGER_SUM else None)
        elif is_plain and node.op == "Gather" and node.get("axis", 0) in (0, -2) and not flipped:
            yield Reader(node, 0)
        else:
            yield Reader(node, None)


def _suits(weight: Weight, kind: str, depth: Depth) -> bool:
    """Return whether the weight's shape and numbers bear rounding."""
    layers = [node for node, _ in weight.readers if _is_factor(weight, node)]
    raw = [node for node in layers if node.op in PRODUCTS and not depth.is_behind_layer(node)]
    if kind == "float16":
        return weight.tensor.dtype == FLOAT and _fits_float16(weight, bool(raw))
    if not layers or len(weight.tensor.shape) < 2 or weight.matrix.shape[1] < _SHORTEST_CHANNEL:
        return False
    if not weight.profile.peaks.max() < _MASK:  # which NaN is not
        return False
    return not any(_has_units(weight.profile, node) for node in raw)


def _has_units(profile: Profile, layer: Node) -> bool:
    """Return whether a first layer expects features of unlike sizes, or far from 0.

    Rounding would drown those, and generated inputs would not tell.
    """
    peaks, norm = profile.peaks[profile.peaks > 0], math.sqrt(profile.squares.sum())
    sums = (node for node in layer.results()[0].users() if node.op == "Add")
    addends = (*layer.operands()[2:3], *(value for node in sums for value in node.operands()))
    biases = [x.const.numpy() for x in addends if x.const and x.const.size in x.const.shape]
    is_shifted = any(np.abs(bias).max(initial=0) > _LARGEST_BIAS * norm for bias in biases)
    return is_shifted or bool(peaks.size and peaks.max() > _WIDEST_SPREAD * peaks.min())


def _is_factor(weight: Weight, node: Node) -> bool:
    return node.op in _LAYERS and not (node.op == "Gemm" and node.input(2) is weight.value)


def _fits_float16(weight: Weight, is_first_layer: bool) -> bool:
    """Return whether no number overflows, and none that matters is so small that it loses digits.

    A tiny number matters where it scales a feature of its own, which may be as large in turn.
    """
    is_scale = any(node.op not in _ADDING for node, _ in weight.readers)
    peak = np.float32(0)
    for chunk in weight.tensor.payload.chunks():
        sizes = np.abs(np.frombuffer(chunk, np.float32))
        peak = np.maximum(peak, sizes.max())
        if is_scale and _has_tiny(sizes):
            return False
    if is_first_layer and _has_tiny(weight.profile.peaks):
        return False
    return bool(peak == 0 or 16 * _HALF.smallest_normal <= peak <= _HALF.max)


def _has_tiny(sizes: Array) -> bool:
    return bool(((sizes > 0) & (sizes < _HALF.smallest_normal)).any())

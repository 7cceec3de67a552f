"""Find the numbers that need more digits than float16 has.

Such a number is found where it is used, and followed back to where it comes from. The search
usually ends at a layer of the network, whose result is an estimate in any dtype.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import Enum, auto

from onnxopt.fitting.float16.layers import (
    BLIND,
    GROWING,
    LINEAR,
    NORMALIZING,
    PRODUCTS,
    PROPORTIONAL,
    Depth,
    factors_of,
    is_layer,
    source_of,
    takes_differences,
    weights_of,
)
from onnxopt.fitting.float16.ranges import DOUBLE, FLOAT, Ranges, divisor_of, floats
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged.schemas import is_jagged
from onnxopt.ops import groups

_STEPPED = groups.ops("Ceil Floor Hardmax Mod Round Sign")
_PERIODIC = groups.ops("Cos Sin Tan")
_SUMS = groups.ops("Add Sub Sum")
# These take an offset off their operand, whatever its size.
_CENTERING = groups.ops("GroupNormalization InstanceNormalization MeanVarianceNormalization Sub")
# These are as steep near 1 as a logarithm is near 0.
_STEEP_NEAR_ONE = groups.ops("Acos Acosh Asin Atanh")
# Where a result of these is tiny, that comes from the digits of their operands.
_ARITHMETIC = (LINEAR | GROWING | PROPORTIONAL) - {"Exp"}
# By position, the operands that are coordinates, indices or scales.
_COORDINATES = {
    "AffineGrid": 0,
    "DeformConv": 2,
    "DequantizeLinear": 1,
    "GridSample": 1,
    "MaxRoiPool": 1,
    "OneHot": 0,
    "RoiAlign": 1,
}
# By position, the operands that decide the size of a result.
_SIZES = {
    "ConstantOfShape": (0,),
    "Expand": (1,),
    "Loop": (0,),
    "OneHot": (1,),
    "Range": (0, 1, 2),
    "Reshape": (1,),
    "Resize": (1, 2, 3),
    "Tile": (1,),
    "Upsample": (1,),
}
_LARGE_PHASE = 32  # from where float16 is off by a hundredth of a radian
# A term is an offset if it is this many times larger than the sum. A layer deep in a network
# often ignores its largest feature, as a query ignores that of a key, so it takes more there.
_OFFSET, _DEEP_OFFSET = 8, 1024


class Reach(Enum):
    """The reach of a need says how far back its number is followed."""

    TO_LAYERS = auto()
    THROUGH_FRONT_END = auto()  # whose layers read a raw input
    THROUGH_LAYERS = auto()
    # Through the front end and through filter banks, up to and including the nearest activations.
    TO_ACTIVATIONS = auto()


class Exactness:
    """This analysis finds the `values` that must not be rounded, and the `nodes` around them."""

    def __init__(self, order: Sequence[Node], ranges: Ranges) -> None:
        self._ranges, self._depth, self._links = ranges, Depth(order), _links(order)
        self.nodes: set[Node] = set()
        self.values = defaultdict[Value, set[Reach]](set)
        for node in order:
            for value, reach in self._needs(node):
                if value.dtype == FLOAT and node.op not in ("Resize", "Upsample"):
                    self.nodes.add(node)
                self._follow(value, reach)

    def _follow(self, start: Value, reach: Reach) -> None:
        pending = [start]
        while pending:
            value = pending.pop()
            if reach in self.values[value]:
                continue
            self.values[value].add(reach)
            if value in self._links:
                pending += self._links[value]
            elif (node := value.producer) is not None and self._passes(node, value, reach):
                self.nodes.add(node)
                if reach is not Reach.TO_ACTIVATIONS or node.op in _ARITHMETIC:
                    pending += node.operands()

    def _passes(self, node: Node, result: Value, reach: Reach) -> bool:
        """Return whether the node that makes a needed result must keep its digits too."""
        if node.op != "Cast" and _is_integral(result) and floats(node.inputs):
            return False  # a shape, or a ranking or a comparison, which has its own need
        if reach is Reach.THROUGH_LAYERS or not is_layer(node):
            return node.op not in BLIND
        if reach is Reach.TO_ACTIVATIONS and self._has_no_negative_weight(node):
            return True  # no terms cancel, so even a tiny result is more than noise
        is_in_front = node.op in PRODUCTS and not self._depth.is_deep(node)
        return is_in_front and reach is not Reach.TO_LAYERS

    def _has_no_negative_weight(self, layer: Node) -> bool:
        seen = [seen for weight in weights_of(layer) for seen in self._ranges.of(weight)]
        return bool(seen) and all(weight.low >= 0 for weight in seen)

    def _needs(self, node: Node) -> Iterator[tuple[Value, Reach]]:
        """Yield the operands that the node needs with all their digits."""
        for position in _SIZES.get(node.op, ()):  # a size that is off by one is another result
            if size := node.input(position):
                yield size, Reach.THROUGH_LAYERS
        if node.op in _COORDINATES:
            yield node.operand(_COORDINATES[node.op]), Reach.TO_LAYERS
        # In log(1 - p), float16 would round p to 1. In log(p), it would flush p to 0.
        steep = node.operand(0) if node.op in _STEEP_NEAR_ONE else divisor_of(node)
        if steep is not None and steep.dtype in (FLOAT, DOUBLE) and steep.const is None:
            yield steep, Reach.TO_ACTIVATIONS
        operands = [value for value in node.operands() if value.dtype in (FLOAT, DOUBLE)]
        if operands and (reach := self._reach(node, operands)):
            yield from ((value, reach) for value in operands)
        # A table whose very numbers become indices or truth values is no layer.
        if _is_discrete(node) and not domain_of(node) and node.op not in groups.QUANTIZATION:
            yield from ((x, Reach.THROUGH_LAYERS) for x in operands if source_of(x).const)

    def _reach(self, node: Node, operands: list[Value]) -> Reach | None:
        """Return how far all the node's operands must be followed, if it needs their digits."""
        ranges = self._ranges
        if node.op.startswith("ai.onnx.ml::TreeEnsemble"):  # a rounded feature takes another branch
            return Reach.THROUGH_LAYERS
        if node.op in _PERIODIC:
            is_large = ranges.largest(operands[0]) > _LARGE_PHASE and not _is_summed(operands[0])
            return Reach.THROUGH_LAYERS if is_large else Reach.THROUGH_FRONT_END
        if self._may_cancel_an_offset(node, operands) or self._cancels_an_offset(node, operands):
            return Reach.THROUGH_FRONT_END
        constants = (value for value in operands if value.const and node.op in ("Div", "Mul"))
        if any(ranges.is_too_large(value) or ranges.is_too_small(value) for value in constants):
            return Reach.THROUGH_FRONT_END  # it may bring out numbers that float16 flushes
        return Reach.TO_LAYERS if _is_discrete(node) else None

    def _may_cancel_an_offset(self, node: Node, operands: list[Value]) -> bool:
        """Return whether the node would cancel an offset of a raw input, which may have any."""
        if self._depth.is_deep(node):
            return False
        if node.op in LINEAR and takes_differences(node):
            return True
        # Two terms from one input may cancel each other, as in |x|² - 2xc + |c|².
        return node.op in _CENTERING or self._depth.share_an_input(_terms(node, operands))

    def _cancels_an_offset(self, node: Node, operands: list[Value]) -> bool:
        """Return whether the ranges show that only the last digits of a term are left."""
        ranges, results, terms = self._ranges, floats(node.outputs), _terms(node, operands)
        if node.op in NORMALIZING:
            return any(0 < _OFFSET * (x.high - x.low) < x.largest for x in ranges.of(operands[0]))
        mixes = is_layer(node) or (node.op in PRODUCTS and not weights_of(node))
        ratio = _DEEP_OFFSET if mixes and self._depth.is_behind_layer(node) else _OFFSET
        for term in terms if results else ():
            for result, *factors in ranges.together(results[0], *term):
                if 0 < ratio * result.largest < math.prod(factor.largest for factor in factors):
                    return True
        # A constant that dwarfs the other terms expects inputs that are far from the measured ones.
        sizes = [math.prod(map(ranges.largest, term)) for term in terms]
        return len(terms) == 2 and any(
            term[-1].const and len(term) == 1 and not self._is_mask(term[0])
            for term, size, other in zip(terms, sizes, sizes[::-1], strict=True)
            if 0 < ratio * other < size
        )

    def _is_mask(self, constant: Value) -> bool:
        return any(seen.high == 0 for seen in self._ranges.of(constant))


def _terms(node: Node, operands: list[Value]) -> list[list[Value]]:
    """Return the factors of each term that the node adds up."""
    if node.op in groups.PRODUCTS:
        return [term for term in (factors_of(node), operands[2:]) if floats(term)]
    return [[value] for value in floats(operands)] if node.op in _SUMS else []


def _is_summed(phase: Value) -> bool:
    """Return whether the phase is a term too, as in x + sin(ax)², where x dwarfs the error."""
    scaled = phase.producer.operands() if phase.producer and phase.producer.op == "Mul" else []
    terms = (value for value in (phase, *scaled) if value.const is None)
    return any(node.op == "Add" for value in terms for node in value.users())


def _is_integral(value: Value) -> bool:
    return "int" in (name := dtype_name(value.dtype)) or name == "bool"


def _is_discrete(node: Node) -> bool:
    """Return whether the node makes an index, a bucket or a truth value, as any foreign op may."""
    if node.op in BLIND or node.subgraphs or is_jagged(node):
        return False
    if node.op in _STEPPED or domain_of(node):
        return True
    return any(_is_integral(value) for value in node.results() if value.uses)


def _links(order: Sequence[Node]) -> dict[Value, list[Value]]:
    """Return the values that flow into each input of a subgraph, and each result of its node."""
    links = defaultdict[Value, list[Value]](list)
    for node, body in ((owner, body) for owner in order for body in owner.subgraphs):
        if node.op not in ("If", "Loop", "Scan"):
            for value in (*body.inputs, *node.results()):
                links[value] += [*node.operands(), *body.outputs]
            continue
        lead = int(node.op == "Loop")  # its body takes a count first, and returns a condition first
        end = len(body.inputs) - node.get("num_scan_inputs", 0)  # of the inputs that are carried
        for target, source in (
            *zip(body.inputs[::-1], node.inputs[::-1], strict=False),
            *zip(body.inputs[lead:end], body.outputs, strict=False),
            *zip(node.outputs, body.outputs[lead:], strict=False),
            *zip(node.outputs, body.inputs[2 * lead : end], strict=False),
        ):
            if target and source:
                links[target].append(source)
    return links

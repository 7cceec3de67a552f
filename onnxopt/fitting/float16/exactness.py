"""The backward analysis: which numbers need more digits than float16 has.

Such a number is found where it is used, and followed back to where it comes from. The way usually
ends at a layer of the network, whose result is an estimate in any dtype.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from enum import IntEnum

from onnxopt.fitting.float16.layers import NORMALIZING, PRODUCTS, factors_of, is_layer
from onnxopt.fitting.float16.ranges import DOUBLE, FLOAT, Ranges, floats
from onnxopt.ir import Node, Value
from onnxopt.ir.schemas import domain_of
from onnxopt.ir.tensor import dtype_name
from onnxopt.jagged.schemas import is_jagged
from onnxopt.ops import groups

_STEPPED = groups.ops("Ceil Floor Hardmax Mod Round Sign")
_PERIODIC = groups.ops("Cos Sin Tan")
_BLIND = groups.ops("IsInf IsNaN Shape Size")  # no digit of their operand matters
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
# often ignores its largest feature, so it takes more there.
_OFFSET, _DEEP_OFFSET = 8, 1024


class _Reach(IntEnum):
    """How far back a number is followed."""

    NOWHERE = 0
    TO_LAYERS = 1
    THROUGH_FIRST_LAYERS = 2  # which may read a raw input
    THROUGH_LAYERS = 3


class Exactness:
    """`values` must not be rounded, and `nodes` make or use them. `order` has all the nodes."""

    def __init__(self, order: Sequence[Node], ranges: Ranges) -> None:
        self._ranges, self._links = ranges, _links(order)
        self._deep: set[Value] = set()  # with a layer somewhere in front of them
        for node in order:
            if is_layer(node) or self._is_deep(node):
                self._deep.update(node.results())
        self.nodes: set[Node] = set()
        self.values: dict[Value, _Reach] = {}
        for node in order:
            for value, reach in self._needs(node):
                if value.dtype == FLOAT and node.op not in ("Resize", "Upsample"):
                    self.nodes.add(node)
                self._follow(value, reach)

    def _is_deep(self, node: Node) -> bool:
        return node.op not in _BLIND and not self._deep.isdisjoint(node.operands())

    def _follow(self, start: Value, reach: _Reach) -> None:
        pending = [start]
        while pending:
            value = pending.pop()
            if self.values.get(value, _Reach.NOWHERE) >= reach:
                continue
            self.values[value], node = reach, value.producer
            if value in self._links:
                pending += self._links[value]
            elif node is not None and self._passes(node, value, reach):
                self.nodes.add(node)
                pending += node.operands()

    def _passes(self, node: Node, result: Value, reach: _Reach) -> bool:
        if node.op != "Cast" and _is_integral(result) and floats(node.inputs):
            return False  # a shape, or a ranking or a comparison, which has its own need
        if reach is _Reach.THROUGH_LAYERS or not is_layer(node):
            return node.op not in _BLIND
        is_first = node.op in PRODUCTS and not self._is_deep(node)
        return is_first and reach is _Reach.THROUGH_FIRST_LAYERS

    def _needs(self, node: Node) -> Iterator[tuple[Value, _Reach]]:
        """The operands that the node needs with all their digits."""
        for position in _SIZES.get(node.op, ()):  # a size that is off by one is another result
            if size := node.input(position):
                yield size, _Reach.THROUGH_LAYERS
        if node.op in _COORDINATES:
            yield node.operand(_COORDINATES[node.op]), _Reach.TO_LAYERS
        operands = [value for value in node.operands() if value.dtype in (FLOAT, DOUBLE)]
        if operands and (reach := self._reach(node, operands)):
            yield from ((value, reach) for value in operands)

    def _reach(self, node: Node, operands: list[Value]) -> _Reach:
        ranges = self._ranges
        if node.op.startswith("ai.onnx.ml::TreeEnsemble"):  # a rounded feature takes another branch
            return _Reach.THROUGH_LAYERS
        if node.op in _PERIODIC:
            is_large = ranges.largest(operands[0]) > _LARGE_PHASE and not _is_summed(operands[0])
            return _Reach.THROUGH_LAYERS if is_large else _Reach.TO_LAYERS
        if self._takes_off_an_offset(node, operands):
            return _Reach.THROUGH_FIRST_LAYERS
        if node.op == "Sub" and not self._is_deep(node):  # a raw input may have any offset
            return _Reach.TO_LAYERS
        constants = (value for value in operands if value.const and node.op in ("Div", "Mul"))
        if any(ranges.is_too_large(value) or ranges.is_too_small(value) for value in constants):
            return _Reach.THROUGH_FIRST_LAYERS  # it may bring out numbers that float16 flushes
        return _Reach.TO_LAYERS if _is_discrete(node) else _Reach.NOWHERE

    def _takes_off_an_offset(self, node: Node, operands: list[Value]) -> bool:
        """Whether only the last digits of a term are left in the node's result."""
        ranges, results = self._ranges, floats(node.outputs)
        if node.op in NORMALIZING:
            return any(0 < _OFFSET * (x.high - x.low) < x.largest for x in ranges.of(operands[0]))
        if node.op in ("Conv", "Gemm", "MatMul"):
            terms = [factors_of(node), operands[2:]]
        elif node.op in ("Add", "Sub", "Sum"):
            terms = [[value] for value in operands]
        else:
            return False
        is_deep_layer = is_layer(node) and self._is_deep(node)
        ratio, terms = _DEEP_OFFSET if is_deep_layer else _OFFSET, [t for t in terms if floats(t)]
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


def _is_summed(phase: Value) -> bool:
    """Whether it is a term as well, as in x + sin(ax)², where x then dwarfs the wave's error."""
    scaled = phase.producer.operands() if phase.producer and phase.producer.op == "Mul" else []
    terms = (value for value in (phase, *scaled) if value.const is None)
    return any(node.op == "Add" for value in terms for node in value.users())


def _is_integral(value: Value) -> bool:
    return "int" in (name := dtype_name(value.dtype)) or name == "bool"


def _is_discrete(node: Node) -> bool:
    """Whether the node makes an index, a bucket or a truth value, as any foreign op may."""
    if node.op in _BLIND or node.subgraphs or is_jagged(node):
        return False
    if node.op in _STEPPED or domain_of(node):
        return True
    return any(_is_integral(value) for value in node.results() if value.uses)


def _links(order: Sequence[Node]) -> dict[Value, list[Value]]:
    """The values that flow into the inputs of each subgraph, and into the results of its node."""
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

"""Find the nodes that mix tokens, and yet may leave the padding unread.

Whether they do is not proven here. Each one comes with a test that the result makes at run time, on
the very mask that the node is given. A token that the node does read is then computed after all.
"""

from math import inf
from typing import NamedTuple

from onnxopt.analysis.costs import usual_size
from onnxopt.analysis.demand import Crossing, Demand, Part, complete, exact_shape, is_whole_axis
from onnxopt.fitting.unpad.polarity import HIDDEN
from onnxopt.fitting.unpad.tokens import Tokens, masked_operand
from onnxopt.ir import Node, Value, dims
from onnxopt.ir.arguments import from_front
from onnxopt.ir.tensor import bits
from onnxopt.ops import groups
from onnxopt.ops.axes import hides_by_position, mixed_axes
from onnxopt.ops.indexing import slice_arguments
from onnxopt.ops.info import Flow
from onnxopt.ops.microsoft.attention import MULTI_HEAD, POSITIONS, PROJECTING
from onnxopt.rewrite.matching import FLOATS, scalar, source

_MASKING = groups.ops("Add Cast Clip Div Identity Max Min Mul Sub Tanh Where")
_KEEPING_ZEROS = (
    groups.REARRANGING | groups.QUANTIZATION | groups.ops("Cast DynamicQuantizeLinear Gather Slice")
)
_LONGEST_CHAIN = 32
_VARIADIC = groups.ops("Concat Max Mean Min Sum")  # which skip nothing, and are slow to ask


class Attending(NamedTuple):
    """An attention reads no key whose score the mask puts far below the highest."""

    frame: Value  # the masked scores, or the mask of an Attention node
    keys: Part  # in the frame
    steps: list[Node]  # that mask the scores, in order
    node: Node
    counts: Value | None = None  # of each sequence's keys, in place of a mask; they are the frame


class Weighting(NamedTuple):
    """A product or a Where reads no token at which another operand is `hiding`."""

    weights: Value
    part: Part  # in the weights
    hiding: bool
    node: Node


class Picking(NamedTuple):
    """A Gather or a Slice reads a few tokens, such as the first of each sequence."""

    node: Node
    part: Part  # in its first operand
    axes: list[int]  # all that it indexes


class Readers:
    """This analysis finds which tokens are read, and the run-time tests on which that rests."""

    def __init__(self, tokens: Tokens) -> None:
        self._tokens, graph = tokens, tokens.graph
        self.demand = Demand(graph, tokens.sizes.shape)
        self.attendings: dict[Node, Attending] = {}
        self.weightings: list[Weighting] = []
        self.pickings: list[Picking] = []
        self.outputs: dict[int, list[Part]] = {}  # whose padding is to become 0, by position
        # These carry a mask's scores of -inf or its weights of 0, which packing would lose.
        self.carriers: set[Node] = set()
        for position, output in enumerate(graph.outputs):
            for part in (x for x in tokens.parts.get(output, ()) if self._can_zero(output, x)):
                self.outputs.setdefault(position, []).append(part)
                self.demand.note((graph.sink, position), part)
        for node in (node for node in graph.nodes() if not (node.frozen or node.op in _VARIADIC)):
            for position, value in enumerate(node.inputs):
                for part in self._parts(value):
                    if node.op in ("Shape", "Size"):
                        self.demand.note((node, position), None)
                    elif self._skips_padding(node, position, part):
                        self.demand.note((node, position), part)
        self.steps = list(self.demand.walk(self._passes_on))
        # A node that only works for the needed tokens has nothing to hide.
        self.weightings = [x for x in self.weightings if not self._is_row_wise(x.node)]

    def _passes_on(self, node: Node, crossing: Crossing) -> bool:
        """Return whether a node works row by row, and look past an attention that projects.

        Its input is needed at the needed queries, and at the keys that its mask shows.
        """
        part = complete(crossing.operands.get(0))
        if node.op in PROJECTING and part and self._masks_fused(node, 0, crossing):
            self.demand.note((node, 0), part)
        return Flow.MIXED not in crossing.flows

    def _is_row_wise(self, node: Node) -> bool:
        parts = self._tokens.parts.get(node.output, [])
        demanded = {*self.demand.parts(node.output)}
        return node.op in groups.ELEMENTWISE and bool(demanded) and demanded.issuperset(parts)

    def _parts(self, value: Value | None) -> list[Part]:
        return self._tokens.parts.get(value, []) if value and value in self._tokens.late else []

    def _is_early_mask(self, value: Value | None) -> bool:
        return value in self._tokens.masks and value not in self._tokens.late

    def _skips_padding(self, node: Node, position: int, part: Part) -> bool:
        found = self._tokens.cross(node, position, part, from_result=False)
        if found is None:
            return position == 0 and self._picks(node, part)
        if _only_tests_for_nan(node):
            return True
        if node.op == "Softmax":
            return self._masks_scores(node, part)
        if node.op == "Attention":
            return position in (1, 2) and self._masks_keys(node, found)
        if node.op == MULTI_HEAD:
            return position in (1, 2) and self._masks_fused(node, position, found)
        others = {p: complete(x) for p, x in found.operands.items() if p != position}
        if node.op == "Where":
            others = {0: others.get(0)} if position else {}
        elif node.op != "Mul" and not (Flow.MIXED in found.flows and _sums(node, found)):
            return False
        for other, there in others.items():
            if not there:
                continue
            if self._is_early_mask(weights := node.operand(other)):
                is_plain = node.op in ("Einsum", "MatMul", "Mul", "Where")
                if is_plain and self._tokens.can_spread(weights, there):
                    is_else = node.op == "Where" and position == 2
                    self.weightings.append(Weighting(weights, there, is_else, node))
                    return True
            elif node.op != "Where" and self._is_masked_softmax(weights, there):
                return True
        return False

    def _masks_scores(self, softmax: Node, part: Part) -> bool:
        """Collect the nodes that apply a mask to the scores, each with one late operand."""
        tokens, frame, steps = self._tokens, softmax.operand(0), list[Node]()
        if [*mixed_axes(softmax)] != [part[-1].axis]:
            return False
        value, tensors, chain = frame, list[Value](), []
        while (node := value.producer) and not node.frozen and len(steps) < _LONGEST_CHAIN:
            late = [x for x in node.operands() if x in tokens.late]
            if node.op in groups.RESHAPING and not tensors:
                found = tokens.cross(node, 0, part, from_result=True)
                if found is None or (moved := complete(found.operands[0])) is None:
                    break
                frame, value, part = node.operand(0), node.operand(0), moved
            elif node.op in _MASKING and len(late) == 1 and _is_scored(node, late[0]):
                steps.insert(0, node)
                early = (x for x in node.operands() if x is not late[0])
                tensors += (x for x in early if x.shape not in ((), (1,)))
                value = late[0]
            else:
                break
            chain.append(node)
        is_masked = any(map(self._is_early_mask, tensors))
        if is_masked and self._can_test(frame, part):
            self.attendings[softmax] = Attending(frame, part, steps, softmax)
            self.carriers.update(chain)
        return softmax in self.attendings

    def _masks_keys(self, node: Node, crossing: Crossing) -> bool:
        """Return whether an Attention's mask hides keys, and its cache only goes out."""
        mask, part = node.input(3), complete(crossing.operands.get(3))
        if mask is None or part is None or not self._is_early_mask(mask):
            return False
        if crossing.flows[-1] is not Flow.MIXED or not self._can_test(mask, part):
            return False
        if hides_by_position(node) or node.get("softcap", 0):
            return False  # it may hide keys that the mask shows, or cap what the mask does
        readers = (user for cache in node.results()[1:] for user in cache.users() if user.op)
        if not all(map(_only_tests_for_nan, readers)):
            return False
        self.attendings[node] = Attending(mask, part, [], node)
        return True

    def _masks_fused(self, node: Node, position: int, crossing: Crossing) -> bool:
        """Return whether nothing but one mask hides keys in one of onnxruntime's attentions."""
        at, mask = POSITIONS[node.op], masked_operand(node)
        if mask is None or not self._is_early_mask(mask):
            return False
        if len([*filter(None, map(node.input, at))]) > 1 or any(node.outputs[1:]):
            return False  # a bias may undo the mask, and a cache is read later
        if node.get("unidirectional") or not node.get("mask_filter_value", -inf) < -HIDDEN:
            return False
        counts = mask if len(exact_shape(mask)) == 1 else None
        place = position if counts else node.inputs.index(mask)
        frame, part = node.operand(place), complete(crossing.operands.get(place))
        if crossing.flows[-1] is not Flow.MIXED or Flow.MIXED in crossing.flows[:-1]:
            return False
        if part is None or not self._can_test(frame, part):
            return False
        shape = self._tokens.sizes.shape(frame)
        if counts and len(part) == 2 and not is_whole_axis(part[0], shape):
            return False
        self.attendings[node] = Attending(frame, part, [], node, counts)
        return True

    def _can_zero(self, output: Value, part: Part) -> bool:
        tokens = self._tokens
        is_embedding = output.dtype in FLOATS and output.producer and output not in tokens.masks
        if not (bits(output.dtype) and (output in tokens.late or (tokens.late and is_embedding))):
            return False
        is_merged = len(part) == 2 and part[0].axis == part[1].axis
        return self._tokens.can_spread(output, part) if is_merged else self._can_test(output, part)

    def _can_test(self, frame: Value, keys: Part) -> bool:
        shape = self._tokens.sizes.shape(frame)
        return is_whole_axis(keys[-1], shape) and self._tokens.can_spread(frame, keys)

    def _is_masked_softmax(self, value: Value, part: Part) -> bool:
        """Return whether a value is 0 at the keys that an attention hides."""
        chain = list[Node]()
        while len(chain) < _LONGEST_CHAIN:
            if (node := value.producer) is None or value is not node.outputs[0]:
                break
            if node.op == "Softmax":
                is_masked = node in self.attendings and [*mixed_axes(node)] == [part[-1].axis]
                self.carriers.update(chain * is_masked)
                return is_masked
            chain.append(node)
            position = _factor(node, self._tokens.late)
            found = self._tokens.cross(node, 0, part, from_result=True)
            if position is None or not found:
                break
            if not (moved := complete(found.operands.get(position))):
                break
            value, part = node.operand(position), moved
        return False

    def _picks(self, node: Node, part: Part) -> bool:
        x, axes = node.operand(0), _indexed_axes(node)
        is_early = self._tokens.late.isdisjoint(node.inputs[1:])
        if axes is None or node.output.shape is None or not is_early:
            return False
        shape = self._tokens.sizes.shape(x)
        counts = [usual_size(dims.product(exact_shape(value))) for value in (node.output, x)]
        sizes = (shape[axis] for axis in {*axes} - {site.axis for site in part})
        is_known = all(map(self._tokens.has_size, sizes)) and self._tokens.can_spread(x, part)
        if is_few := is_known and 0 < 2 * counts[0] <= counts[1]:
            self.pickings.append(Picking(node, part, axes))
        return is_few


def _sums(node: Node, crossing: Crossing) -> bool:
    """Return whether a product sums over the sequence, and keeps the batch apart."""
    is_product = node.op in ("Einsum", "MatMul", "MatMulInteger", "QLinearMatMul")
    return is_product and crossing.flows.index(Flow.MIXED) == len(crossing.flows) - 1


def _only_tests_for_nan(node: Node) -> bool:
    """Return whether the node is x - x, which like x times 0 is the same for all finite x."""
    expands = (source(x, "Expand") for x in node.operands() if node.op == "Sub")
    sources = (n.operand(0) if n else x for n, x in zip(expands, node.inputs, strict=False))
    return len(set(sources)) == 1


def _is_scored(node: Node, late: Value) -> bool:
    """Return whether it makes sense to run a node on scores of 0."""
    is_first = node.inputs[0] is late
    return {"Div": is_first, "Where": not is_first}.get(node.op, True)


def _factor(node: Node, late: set[Value]) -> int | None:
    """Return the position of an operand whose zeros stay zeros in the result."""
    if node.op == "Where":
        return next((3 - side for side in (1, 2) if scalar(node.inputs[side]) == 0), None)
    if node.op == "Mul":
        return int(node.inputs[0] not in late)
    return 0 if node.op in _KEEPING_ZEROS else None


def _indexed_axes(node: Node) -> list[int] | None:
    rank = len(exact_shape(node.operand(0)))
    if node.op == "Gather":
        return [from_front(node.get("axis", 0), rank)]
    if node.op == "Slice" and (cuts := slice_arguments(node)) is not None:
        return [cut[0] % rank for cut in cuts]
    if node.op == "GatherND" and isinstance(depth := (node.operand(1).shape or [None])[-1], int):
        return [*range(node.get("batch_dims", 0) + depth)]
    return [*range(rank)] if node.op == "GatherElements" else None

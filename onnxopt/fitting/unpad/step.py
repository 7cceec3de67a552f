"""Unpadding and apply --unpad, and say what came of it."""

from dataclasses import dataclass, replace

from onnx import TensorProto

from onnxopt.analysis.costs import multiply_adds, usual_size
from onnxopt.analysis.demand import Crossing, Part, complete, lanes
from onnxopt.common.errors import InputError
from onnxopt.common.text import listed, no_such_port
from onnxopt.fitting.unpad.flags import Flags
from onnxopt.fitting.unpad.packing import Packer, packed_nodes
from onnxopt.fitting.unpad.polarity import check_polarity
from onnxopt.fitting.unpad.readers import Readers
from onnxopt.fitting.unpad.tokens import Tokens, masked_operand
from onnxopt.ir import Model, Node, Value
from onnxopt.ir.node import Use
from onnxopt.ir.tensor import bits
from onnxopt.ops.info import Flow
from onnxopt.ops.standard import fixed_sizes
from onnxopt.passes.context import Context
from onnxopt.rewrite.builder import Builder
from onnxopt.rewrite.replacing import prune

FIRST_OPSET = 11  # which has CumSum, Range and a Pad of computed sizes


def mask_input(model: Model, name: str) -> Value:
    """Return the input that --unpad names. Raise InputError unless it can be a mask."""
    inputs = {value.name: value for value in model.graph.inputs}
    if (mask := inputs.get(name)) is None:
        raise InputError(f"--unpad: {no_such_port('input', name, inputs)}")
    dtype = mask.info.type.tensor_type.elem_type if mask.info else 0
    if len(fixed_sizes(mask.info) or ()) != 2 or not bits(dtype):
        raise InputError(f"--unpad needs numbers of the shape [batch, length], unlike {name!r}")
    return mask


@dataclass
class Unpadding:
    """An unpadding holds all that is found out before the graph changes."""

    tokens: Tokens
    readers: Readers
    nodes: dict[Node, Crossing]  # to be packed

    @classmethod
    def of(cls, mask: Value) -> "Unpadding":
        """Raise InputError if 0 does not mark the padding in the mask."""
        tokens = Tokens(mask)
        check_polarity(tokens)
        readers = Readers(tokens)
        return cls(tokens, readers, packed_nodes(tokens, readers))

    @property
    def share(self) -> float:
        """Return how much of the arithmetic is packed, at usual sizes."""
        nodes, loose = self.tokens.graph.nodes(), self.tokens.sizes.of
        counts = {node: usual_size(loose(multiply_adds(node) or 0)) for node in nodes}
        share = sum(counts[node] for node in self.nodes) / max(sum(counts.values()), 1)
        return share if share == 1 else min(share, 0.99)  # so that it never rounds up to all

    def blocker(self) -> str | None:
        """Say why the last product that works on all of the padding has to."""
        tokens, demand = self.tokens, self.readers.demand
        products = (n.output for n in reversed(tokens.graph.nodes()) if multiply_adds(n) != 0)
        value = next((v for v in products if v in tokens.parts and not demand.parts(v)), None)
        while value is not None:
            uses = [use for use in value.uses if not demand.is_noted(use)]
            if not uses:
                break
            (node, position), parts = uses[0], tokens.parts.get(value, [])
            if node is tokens.graph.sink:
                return f"onnxopt cannot find the padding in {tokens.graph.declared[position].name}"
            if not any(self._is_row_wise(node, position, part) for part in parts):
                if not lanes(node):
                    return f"onnxopt cannot follow the tokens through {node}"
                return f"padding may reach real positions in {node}"
            value = next((x for x in node.results() if x.uses and not demand.parts(x)), None)
        return None

    def _is_row_wise(self, node: Node, position: int, part: Part) -> bool:
        found = self.tokens.cross(node, position, part, from_result=False)
        return found is not None and Flow.MIXED not in found.flows


def unpad(model: Model, context: Context) -> int:
    """Compute only the real tokens, and make the padded positions of the outputs 0."""
    assert context.target.unpad is not None
    graph, mask = model.graph, mask_input(model, context.target.unpad)
    if graph.opset < FIRST_OPSET:
        raise InputError(f"--unpad needs opset {FIRST_OPSET}; add --opset {FIRST_OPSET}")
    plan = Unpadding.of(mask)
    outputs = plan.readers.outputs
    context.padded_outputs.update({graph.declared[at].name: x for at, x in outputs.items()})
    _explain(plan, context)
    if plan.nodes or outputs:
        _Rewriter(plan, context).run(outputs)
    return len(plan.nodes) + len(outputs)


def _explain(plan: Unpadding, context: Context) -> None:
    """Tell the user what the plan gains, and what it changes."""
    tokens, blocker = plan.tokens, plan.blocker()
    if not plan.nodes:
        context.warnings.append(f"--unpad gains nothing: {_why_no_gain(tokens, blocker)}")
    else:
        share, rest = plan.share, f"; not in more, since {blocker}" * bool(blocker)
        context.notes.append(f"--unpad skips the padding in {share:.0%} of the arithmetic{rest}")
        if not tokens.masks_attention and any(map(masked_operand, tokens.graph.nodes())):
            context.warnings.append(
                f"--unpad takes each 0 in {tokens.mask.name!r} for padding, but no attention is "
                "masked by that input; is it the right one?"
            )
        if any(Flow.SCALED in found.flows for _, found in plan.readers.steps):
            context.notes.append(
                "dynamic quantization no longer measures its range over the padding, so real "
                "positions move by about the error of the quantization"
            )
    if context.padded_outputs:
        context.notes.append(f"padded positions are 0 in {listed(list(context.padded_outputs))}")


def _why_no_gain(tokens: Tokens, blocker: str | None) -> str:
    name = repr(tokens.mask.name)
    readers = [user for value in tokens.masks for user in value.users()]
    lists = (user for user in readers if user.op == "NonZero")
    if packing := next((x for x in lists if len(x.operand(0).shape or ()) == 1), None):
        return f"{packing} already picks the real tokens"
    if blocker is not None:
        return blocker
    if inner := next((user for user in readers if user.graph is not tokens.graph), None):
        owner = inner.within(tokens.graph)
        hint = "; --set-input can choose one branch" * (owner is not None and owner.op == "If")
        return f"{name} is used inside {owner}, where onnxopt does not follow it{hint}"
    products = (node for node in tokens.graph.nodes() if multiply_adds(node) != 0)
    if any(n.output in tokens.parts and any(x.const for x in n.operands()) for n in products):
        return "no product with weights has one row of a fixed size for each token"
    if tokens.masks_attention:
        return (
            f"onnxopt cannot follow the tokens from {name} to the products; --dim may help by "
            "fixing the sizes"
        )
    return f"no attention or product that onnxopt knows is masked by {name}"


class _Rewriter:
    """A rewriter applies an unpadding to its graph."""

    def __init__(self, plan: Unpadding, context: Context) -> None:
        self._plan, self._tokens = plan, plan.tokens
        nodes = plan.tokens.graph.nodes()
        first = next(node for node in nodes if not plan.tokens.late.isdisjoint(node.results()))
        self._graph = Builder(first, replace(context.target, max_rank=None))  # that step is later
        self._flags = Flags(self._graph, plan.tokens, plan.readers)
        self._packer = Packer(self._graph, plan.tokens, self._flags, plan.nodes)

    def run(self, outputs: dict[int, list[Part]]) -> None:
        graph, tokens, packer = self._graph, self._tokens, self._packer
        old, main = tokens.graph.nodes(), tokens.graph
        for node in old:
            if tokens.has_early_shape(node) and node.operand(0) in tokens.late:
                assert node.output.items is not None
                sizes = (self._flags.size(tokens.sizes.of(x)) for x in node.output.items.flat)
                main.replace(node.output, graph.Concat(*sizes, graph.integers([]), axis=0))
        for node, crossing in self._plan.nodes.items():
            graph.root = graph.before = node
            packer.rebuild(node, crossing)
        for position, parts in outputs.items():
            self._zero((main.sink, position), parts, self._flags.real)
        for value in packer.packed:
            assert value.producer is not None
            if uses := [use for use in value.uses if use[0] not in self._plan.nodes]:
                graph.root, graph.before = value.producer, value.producer.next
                whole = packer.unpacked(value, zeroed=False)
                for reader, position in uses:
                    main.set_input(reader, position, whole)
        if not graph.is_allowed and graph.refusal is not None:
            raise InputError(f"--unpad needs {graph.refusal.op}, which {graph.refusal.reason}")
        main.sort()
        prune([value for node in (*old, *graph.nodes) for value in node.results()])

    def _zero(self, use: Use, parts: list[Part], kept: Value) -> None:
        """Give a use its tensor with zeros wherever the flags `kept` have one."""
        graph, tokens, flags = self._graph, self._tokens, self._flags
        value = found = use[0].operand(use[1])
        assert value.producer is not None
        if (appended := self._appended(value, parts)) is not None:
            # The attention reads the cache too, so the tokens that it needs must stay.
            self._zero(appended[0], [appended[1]], flags.needed)
            return
        graph.root, graph.before = value.producer, use[0]
        if value in self._packer.packed and kept is flags.real:
            found = self._packer.unpacked(value, zeroed=True)
            parts = [part for part in parts if part != self._packer.packed[value].part]
        shape = tokens.sizes.shape(value)
        for part in parts:
            shown = flags.spread(flags.fitted(kept, part), part, shape)
            found = _where(graph, graph.Cast(shown, to=TensorProto.BOOL), found)
        tokens.graph.set_input(*use, found)

    def _appended(self, value: Value, parts: list[Part]) -> tuple[Use, Part] | None:
        """Return the new end of a cache, so that the past need not be read once more."""
        node, demand = value.producer, self._plan.readers.demand
        if node is None or node.op not in ("Attention", "Concat") or len(parts) != 1:
            return None
        index = node.outputs.index(value)
        found = self._tokens.cross(node, index, parts[0], from_result=True)
        position = index if node.op == "Attention" else len(node.inputs) - 1
        part = found and complete(found.operands.get(position))
        if not found or not part or found.flows[-1] not in (Flow.APPENDED, Flow.MIXED):
            return None
        if not self._tokens.can_spread(node.operand(position), part):
            return None
        is_unread = position and demand.is_noted((node, position))
        return ((node, position), part) if is_unread and node.operand(position).producer else None


def _where(graph: Builder, shown: Value, x: Value) -> Value:
    """Zero `x` where it is not shown. onnxruntime has no Where for narrow dtypes."""
    if bits(x.dtype) >= 32:
        return graph.Where(shown, x, graph.constant(0, x.dtype))
    return graph.Cast(_where(graph, shown, graph.Cast(x, to=TensorProto.FLOAT)), to=x.dtype)

"""Run a node on tensors that have a new first axis, where the original has dropped a batch of 1."""

from collections.abc import Collection

from onnx import TensorProto

from onnxopt.fitting.batch.lanes import broadcasts, kept_axes
from onnxopt.fitting.batch.layout import Layout
from onnxopt.fitting.batch.places import NEW_AXIS, shape_of
from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import from_front
from onnxopt.ops import groups
from onnxopt.ops.axes import mixed_axes
from onnxopt.ops.indexing import reduced_axes, slice_arguments

# Whatever these pick along a batch of 1 belongs to its one sample.
PICKING = groups.ops("Gather GatherND ScatterND Squeeze")
_ALIGNED = groups.ELEMENTWISE | groups.ops("Expand Identity MatMul PRelu")
_JOINED = groups.ops("Concat GatherElements ScatterElements")  # all operands need the new axis
_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "Split": 0, "TopK": -1, **dict.fromkeys(_JOINED, 0)}


def can_lift(node: Node, batched: Collection[int]) -> bool:
    """Return whether `lift` takes the node, with the batch in the operands at these positions."""
    ranks, is_first = [len(shape_of(v)) for v in node.operands()], set(batched) == {0}
    match node.op:
        case "MatMul":
            return min(ranks) > 1 or (is_first and ranks[1] <= 2)
        case "Clip" | "Expand" | "Squeeze" | "Transpose" | "Unsqueeze":
            return is_first
        case "Slice":
            return is_first and slice_arguments(node) is not None
        case "Gather":
            is_flat = from_front(node.get("axis", 0), ranks[0]) == 0
            return is_first or (is_flat and (0 not in batched or node.graph.opset >= 12))
        case "GatherND":
            return node.graph.opset >= 12 or is_first
        case "ScatterND":
            return 1 not in batched
        case op if op in groups.REDUCTIONS:
            return is_first and bool(reduced_axes(node))
        case op:
            has_axis = op in _DEFAULT_AXES or op in groups.AXIS_NORMALIZATIONS
            return op in _ALIGNED | _JOINED or (is_first and has_axis)


def lift(node: Node, lifted: dict[int, Value], layout: Layout) -> Value | None:
    """Change the node to read the `lifted` operands, or return a value that replaces its result."""
    graph, rank = layout.graph, len(shape_of(node.operand(0)))

    def whole(position: int) -> Value:
        value = node.operand(position)
        return lifted.get(position) or layout.repeated(value, shape_of(value), NEW_AXIS)

    match node.op:
        case "Gather" if len(lifted) == 2:
            indices = graph.Cast(lifted[1], to=TensorProto.INT64)
            last = len(shape_of(node.operand(1))) + 1
            return graph.GatherND(lifted[0], graph.Unsqueeze(indices, axes=[last]), batch_dims=1)
        case "Gather" if 0 in lifted:
            layout.set_argument("axis", from_front(node.get("axis", 0), rank) + 1)
        case "GatherND" if 1 in lifted or node.get("batch_dims", 0):
            return graph.GatherND(whole(0), whole(1), batch_dims=node.get("batch_dims", 0) + 1)
        case "GatherND" | "ScatterND":  # indices name the first axes, so the batch goes last
            operands = node.operands()
            for position in (0, 2)[: len(operands) - 1]:
                perm = [*range(1, len(shape_of(operands[position])) + 1), 0]
                operands[position] = graph.Transpose(whole(position), perm=perm)
            result = graph.node(node.op, *operands, like=node).output
            last = len(shape_of(node.output))
            return graph.Transpose(result, perm=[last, *range(last)])
        case "Transpose":
            layout.set_argument("perm", [0, *(a + 1 for a in node.get("perm", range(rank)[::-1]))])
        case "Squeeze" | "Unsqueeze":
            kept, wide = kept_axes(node), max(rank, len(shape_of(node.output)))
            if len(kept) == wide:
                return lifted[0]
            layout.set_argument("axes", [axis + 1 for axis in range(wide) if axis not in kept])
        case "Slice":
            axes = [from_front(cut[0], rank) + 1 for cut in slice_arguments(node) or ()]
            layout.set_arguments({**layout.cuts(), "axes": axes})
        case op if op in groups.REDUCTIONS:
            layout.set_argument("axes", [axis + 1 for axis in reduced_axes(node) or ()])
        case op if op in groups.AXIS_NORMALIZATIONS:
            layout.set_argument("axis", mixed_axes(node).start + 1)
        case op if op in _DEFAULT_AXES:
            lifted = {p: whole(p) for p in range(len(node.inputs))} if op in _JOINED else lifted
            layout.set_argument("axis", from_front(node.get("axis", _DEFAULT_AXES[op]), rank) + 1)
        case op if op in _ALIGNED:  # the new axis must be in front of the other operands' axes too
            if op != "Expand":
                lifted |= {
                    p: whole(p) for p, v in enumerate(node.inputs) if v and not broadcasts(node, p)
                }
            for position, value in lifted.items():
                missing = len(shape_of(node.output)) - len(shape_of(node.operand(position)))
                if missing > 0:
                    lifted[position] = graph.Unsqueeze(value, axes=list(range(1, missing + 1)))
    for position, value in lifted.items():
        node.graph.set_input(node, position, value)
    return None

"""Find the axes along which a node keeps the samples of a batch apart."""

from collections.abc import Iterator

from onnxopt.fitting.batch.places import shape_of
from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import from_front
from onnxopt.ops import groups
from onnxopt.ops.facts import static
from onnxopt.ops.indexing import slice_arguments, slice_bounds
from onnxopt.ops.info import Flow, Lane
from onnxopt.ops.table import op_info

_ML = groups.ops("""
    Binarizer Imputer LabelEncoder LinearClassifier LinearRegressor Normalizer Scaler SVMClassifier
    SVMRegressor TreeEnsemble TreeEnsembleClassifier TreeEnsembleRegressor""")
# For ops without an axis map: the operands whose first axis is the batch, and their least rank.
_BATCH_FIRST: dict[str, tuple[tuple[int, ...], int]] = {
    **dict.fromkeys(("ConvTranspose", "DepthToSpace", "LRN", "SpaceToDepth"), ((0,), 3)),
    **dict.fromkeys(("Col2Im", "QLinearConv", "Trilu"), ((0,), 3)),
    **dict.fromkeys((f"ai.onnx.ml::{op}" for op in _ML), ((0,), 2)),
    "DeformConv": ((0, 2, 4), 3),
    "GridSample": ((0, 1), 3),
    "STFT": ((0,), 2),
}
# For ops that broadcast: the position of the first operand that may be smaller than the result.
_FIRST_BROADCAST = {
    **dict.fromkeys(
        groups.ELEMENTWISE | groups.ops("Einsum MatMul MatMulInteger QLinearMatMul"), 0
    ),
    **dict.fromkeys(("DequantizeLinear", "LayerNormalization", "PRelu", "QuantizeLinear"), 1),
    "RMSNormalization": 1,
    "Gemm": 2,
}


def broadcasts(node: Node, position: int) -> bool:
    """Return whether an operand of size 1 serves all samples, along a lane that broadcasts."""
    if node.op in ("Max", "Mean", "Min", "Sum") and node.graph.opset < 8:
        return False
    return node.op in _FIRST_BROADCAST and position >= _FIRST_BROADCAST[node.op]


def lanes_of(node: Node) -> list[Lane]:
    """Return the lanes on which each index of the results reads only that of the operands."""
    if node.op == "Clip":  # a bound of the shape [1] stands for a scalar
        return [Lane({0: axis}, {0: axis}) for axis in range(len(shape_of(node.output)))]
    mapped = axes(node) if (axes := op_info(node).axes) else ()
    flows = Flow.ROWS, Flow.BROADCAST, Flow.CROPPED
    return [lane for lane in (*mapped, *_further_lanes(node)) if lane.flow in flows]


def is_described(node: Node) -> bool:
    """Return whether anything is known of how the node's axes run through it."""
    return op_info(node).axes is not None or any(_further_lanes(node))


def _further_lanes(node: Node) -> Iterator[Lane]:
    """Yield lanes that hold for a batch, though a slice could not be moved along all of them."""
    shape = shape_of(node.operand(0))

    def lane(operands: dict[int, int], axis: int) -> Lane:
        given = {position: own for position, own in operands.items() if node.input(position)}
        return Lane(given, dict.fromkeys(range(len(node.outputs)), axis))

    def straight(*others: int) -> Iterator[Lane]:
        return (lane({0: axis}, axis) for axis in range(len(shape)) if axis not in others)

    match node.op:
        case op if op in _BATCH_FIRST and len(shape) >= _BATCH_FIRST[op][1]:
            yield lane(dict.fromkeys(_BATCH_FIRST[op][0], 0), 0)
        case "GRU" | "LSTM" | "RNN":
            axis = 1 - node.get("layout", 0)
            operands = lane({0: axis, 4: 0, 5: axis, 6: axis}, axis).operands
            yield Lane(operands, {0: 2 * axis, 1: axis, 2: axis})
        case "Resize" | "Upsample":
            yield from (lane({0: axis}, axis) for axis in (0, 1) if _is_not_resized(node, axis))
        case "Slice":
            for axis, start, end, step in slice_arguments(node) or ():
                if step == 1 and slice_bounds(shape[axis], start, end, step) == (0, shape[axis]):
                    yield lane({0: from_front(axis, len(shape))}, from_front(axis, len(shape)))
        case "Dropout" if _is_off(node.input(2)):
            yield from straight()
        case "DFT" if node.input(2) is None and node.graph.opset < 20:
            yield from straight(from_front(node.get("axis", 1), len(shape)), len(shape) - 1)
        case op if op.startswith("com.microsoft::Skip") and op_info(node).axes:
            if len(shape) == len(shape_of(node.operand(1))) == 3:  # its map shares a skip of 1
                yield lane({0: 0, 1: 0}, 0)
        case "ReverseSequence":
            yield lane({0: node.get("batch_axis", 1), 1: 0}, node.get("batch_axis", 1))
        case "OneHot":
            new = from_front(node.get("axis", -1), len(shape) + 1)
            yield from (lane({0: axis}, axis + (axis >= new)) for axis in range(len(shape)))
        case "ScatterElements":
            picked = from_front(node.get("axis", 0), len(shape))
            others = (axis for axis in range(len(shape)) if axis != picked)
            yield from (lane(dict.fromkeys(range(3), axis), axis) for axis in others)
        case "ScatterND":
            *lead, depth = shape_of(node.operand(1))
            axes = range(depth, len(shape)) if isinstance(depth, int) else ()
            yield from (lane({0: axis, 2: own}, axis) for own, axis in enumerate(axes, len(lead)))
        case "GatherND":
            shared, rank = node.get("batch_dims", 0), len(shape_of(node.operand(1)))
            yield from (lane({0: axis, 1: axis}, axis) for axis in range(shared))
            yield from (lane({1: axis}, axis) for axis in range(shared, rank - 1))
            if isinstance(depth := shape_of(node.operand(1))[-1], int):
                rest = enumerate(range(shared + depth, len(shape)), rank - 1)
                yield from (lane({0: before}, after) for after, before in rest)
        case "Squeeze" | "Unsqueeze":
            for narrow, wide in enumerate(kept_axes(node)):
                yield lane({0: wide}, narrow) if node.op == "Squeeze" else lane({0: narrow}, wide)


def kept_axes(node: Node) -> list[int]:
    """Return the axes that a Squeeze keeps of its operand, or an Unsqueeze's result has from it."""
    wide = shape_of(node.operand(0) if node.op == "Squeeze" else node.output)
    named = {from_front(axis, len(wide)) for axis in static(node, "axes") or ()}
    return [a for a, size in enumerate(wide) if (a not in named if named else size != 1)]


def resized_axes(node: Node) -> list[int]:
    rank = len(shape_of(node.output))
    return [from_front(axis, rank) for axis in node.get("axes") or range(rank)]


def has_sizes(resize: Node) -> bool:
    return (sizes := resize.input(3)) is not None and sizes.shape != (0,)


def _is_not_resized(node: Node, axis: int) -> bool:
    if axis not in (axes := resized_axes(node)):
        return True
    if node.get("coordinate_transformation_mode") == "tf_crop_and_resize":
        return False
    if has_sizes(node):  # the caller compares the sizes
        return node.get("keep_aspect_ratio_policy") in (None, "stretch")
    given = node.input(1 if node.op == "Upsample" or node.graph.opset < 11 else 2)
    scales = given.const.numpy() if given and given.const else node.get("scales")
    return bool(scales is not None and scales[axes.index(axis)] == 1)


def _is_off(switch: Value | None) -> bool:
    return switch is None or (switch.const is not None and not switch.const.numpy().any())

"""Say how the axes of an op's operands run through to its results.

A map may rely on the shapes of all operands and results. An axis that it leaves out is read whole.
A Reshape has no map, since an axis may become part of another; `analysis.demand` follows those.
"""

from collections.abc import Callable, Iterable, Iterator

from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import from_front
from onnxopt.ir.dims import Shape
from onnxopt.ops import groups
from onnxopt.ops.equations import equation_of
from onnxopt.ops.facts import static
from onnxopt.ops.indexing import reduced_axes, slice_arguments
from onnxopt.ops.info import AxisMap, Flow, Lane, OpInfo

ONE_AXIS_SOFTMAX_OPSET = 13  # before it, Softmax and its kin work on an axis and all behind it
_SCORING = {
    *("kv_num_heads", "q_num_heads", "qk_matmul_output_mode"),
    *("scale", "softcap", "softmax_precision"),
}


def _maps(*ops: str) -> Callable[[AxisMap], OpInfo]:
    return lambda axes: OpInfo(ops, axes=axes)


def _shape(value: Value) -> Shape:
    assert value.shape is not None
    return value.shape


def _rank(node: Node, position: int = 0) -> int:
    return len(_shape(node.operand(position)))


def _axis(node: Node, default: int) -> int:
    return from_front(node.get("axis", default), _rank(node))


def _straight(node: Node, axes: Iterable[int], flow: Flow = Flow.ROWS) -> Iterator[Lane]:
    """Yield lanes from the first operand to the same axes of all results."""
    for axis in axes:
        yield Lane({0: axis}, dict.fromkeys(range(len(node.outputs)), axis), flow)


def _all_but(node: Node, *axes: int) -> Iterator[Lane]:
    return _straight(node, (axis for axis in range(_rank(node)) if axis not in axes))


def _aligned(node: Node, axis: int, positions: Iterable[int]) -> dict[int, int]:
    """Return the axis of each of these operands that broadcasts to `axis` of the result."""
    behind = len(_shape(node.output)) - axis
    ranks = {position: _rank(node, position) for position in positions if node.input(position)}
    return {position: rank - behind for position, rank in ranks.items() if rank >= behind}


@_maps(*groups.ELEMENTWISE, "Identity", "PRelu")
def elementwise(node: Node) -> Iterator[Lane]:
    for axis in range(len(_shape(node.output))):
        yield Lane(_aligned(node, axis, range(len(node.inputs))), {0: axis}, Flow.BROADCAST)


@_maps("Transpose")
def transpose(node: Node) -> Iterator[Lane]:
    for axis, before in enumerate(node.get("perm", range(_rank(node))[::-1])):
        yield Lane({0: before}, {0: axis})


@_maps("Expand")
def expand(node: Node) -> Iterator[Lane]:
    for axis in range(len(_shape(node.output))):
        yield Lane(_aligned(node, axis, [0]), {0: axis}, Flow.BROADCAST)


@_maps("Tile")
def tile(node: Node) -> Iterator[Lane]:
    repeats = static(node, "repeats") or ()
    return _straight(node, (axis for axis, count in enumerate(repeats) if count == 1))


@_maps("Pad")
def pad(node: Node) -> Iterator[Lane]:
    pads, axes = static(node, "pads"), static(node, "axes", range(_rank(node)))
    if pads is not None and axes is not None:
        padded = (a for i, a in enumerate(axes) if pads[i] or pads[len(axes) + i])
        yield from _all_but(node, *(from_front(axis, _rank(node)) for axis in padded))


@_maps("Slice")
def slice_of(node: Node) -> Iterator[Lane]:
    if (cuts := slice_arguments(node)) is not None:
        yield from _all_but(node, *(from_front(cut[0], _rank(node)) for cut in cuts))


@_maps("Split")
def split(node: Node) -> Iterator[Lane]:
    return _all_but(node, _axis(node, 0))


@_maps("TopK")
def top_k(node: Node) -> Iterator[Lane]:
    return _all_but(node, _axis(node, -1))


@_maps("Concat")
def concat(node: Node) -> Iterator[Lane]:
    joined, count = _axis(node, 1), len(node.inputs)
    yield Lane({count - 1: joined}, {0: joined}, Flow.APPENDED)
    for axis in (axis for axis in range(_rank(node)) if axis != joined):
        yield Lane(dict.fromkeys(range(count), axis), {0: axis})


@_maps("Gather")
def gather(node: Node) -> Iterator[Lane]:
    picked, count = _axis(node, 0), _rank(node, 1)
    yield from _straight(node, range(picked))
    yield from (Lane({1: axis}, {0: picked + axis}) for axis in range(count))
    yield from (Lane({0: axis}, {0: axis + count - 1}) for axis in range(picked + 1, _rank(node)))


@_maps("GatherElements")
def gather_elements(node: Node) -> Iterator[Lane]:
    picked = _axis(node, 0)
    yield Lane({1: picked}, {0: picked})
    for axis in (axis for axis in range(_rank(node)) if axis != picked):
        yield Lane({0: axis, 1: axis}, {0: axis}, Flow.CROPPED)


@_maps(*groups.REDUCTIONS, "ArgMax", "ArgMin")
def reduce(node: Node) -> Iterator[Lane]:
    if (reduced := reduced_axes(node)) is not None:
        kept = (axis for axis in range(_rank(node)) if axis not in reduced)
        for index, axis in enumerate(kept):
            yield Lane({0: axis}, {0: axis if node.get("keepdims", 1) else index})


def mixed_axes(node: Node) -> range:
    """Return the axes over which a Softmax or a normalization works."""
    is_new_softmax = node.op.endswith("max") and node.graph.opset >= ONE_AXIS_SOFTMAX_OPSET
    is_single = is_new_softmax or node.op == "LpNormalization"
    first = _axis(node, -1 if is_single or node.op.endswith("Normalization") else 1)
    return range(first, first + 1 if is_single else _rank(node))


@_maps("Hardmax", "LogSoftmax", "LpNormalization", "Softmax")
def softmax(node: Node) -> Iterator[Lane]:
    yield from _all_but(node, *mixed_axes(node))
    yield from _straight(node, mixed_axes(node), Flow.MIXED)


@_maps("LayerNormalization", "RMSNormalization")
def layer_normalization(node: Node) -> Iterator[Lane]:
    for lane in _all_but(node, *mixed_axes(node)):
        operands = _aligned(node, lane.operands[0], range(len(node.inputs)))
        yield Lane(operands, lane.results, Flow.BROADCAST)
    yield from (Lane({0: axis}, {0: axis}, Flow.MIXED) for axis in mixed_axes(node))


@_maps("CumSum")
def cumulative_sum(node: Node) -> Iterator[Lane]:
    if (given := node.operand(1).const) is not None:
        axis = from_front(given.numpy().item(), _rank(node))
        yield from _all_but(node, axis)
        yield from _straight(node, [axis], Flow.MIXED)


@_maps("BatchNormalization")
def batch_normalization(node: Node) -> Iterator[Lane]:
    if len(node.outputs) == 1 and node.get("spatial", 1) and not node.get("training_mode", 0):
        yield from _all_but(node, 1)
        yield Lane({0: 1, 1: 0, 2: 0, 3: 0, 4: 0}, {0: 1})


@_maps("GroupNormalization", "InstanceNormalization")
def instance_normalization(node: Node) -> Iterator[Lane]:
    yield from _straight(node, [0])
    yield from _straight(node, range(1, _rank(node)), Flow.MIXED)


def _windows(node: Node, kernel: Shape) -> Iterator[Lane]:
    """Yield the spatial axes that keep their size. A window of one element mixes nothing."""
    before, after, pads = _shape(node.operand(0)), _shape(node.output), node.get("pads", ())
    strides = node.get("strides") or [1] * len(kernel)
    for axis, (width, stride) in enumerate(zip(kernel, strides, strict=True), 2):
        if before[axis] == after[axis]:
            is_pointwise = width == stride == 1 and not any(pads[axis - 2 :: len(kernel)])
            yield Lane({0: axis}, {0: axis}, Flow.ROWS if is_pointwise else Flow.MIXED)


@_maps(*groups.POOLS, "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool")
def pool(node: Node) -> Iterator[Lane]:
    if len(node.outputs) == 1:  # a MaxPool's indices count through all axes
        yield from _straight(node, [0, 1])
        yield from _windows(node, node.get("kernel_shape", ()))


@_maps("Conv", "ConvInteger")
def conv(node: Node) -> Iterator[Lane]:
    yield from _straight(node, [0])
    yield from _windows(node, _shape(node.operand(1))[2:])
    if node.op == "Conv" and node.get("group", 1) == 1:
        yield Lane({position: 0 for position in (1, 2) if node.input(position)}, {0: 1})


@_maps("MatMul", "MatMulInteger", "QLinearMatMul")
def matmul(node: Node) -> Iterator[Lane]:
    second, rank = 3 if node.op == "QLinearMatMul" else 1, len(_shape(node.output))
    rows, columns = _rank(node) - 2, _rank(node, second) - 1
    is_scaled = {p for p, v in enumerate(node.inputs) if v and v.shape not in ((), (1,))}
    by_column = is_scaled - {0, second}  # scales and zero points
    if rows < 0 or not by_column <= ({4, 5} if second == 3 else {3}):
        return
    if any(_rank(node, position) != 1 for position in by_column):
        return
    if columns < 1:  # a vector, which takes the last axis away
        yield from _straight(node, range(rows + 1))
        return
    for axis in range(rank - 2):
        yield Lane(_aligned(node, axis, (0, second)), {0: axis}, Flow.BROADCAST)
    yield Lane({0: rows}, {0: rank - 2})
    yield Lane({second: columns, **dict.fromkeys(by_column, 0)}, {0: rank - 1})
    yield Lane({0: rows + 1, second: columns - 1}, {}, Flow.MIXED)


@_maps("Gemm")
def gemm(node: Node) -> Iterator[Lane]:
    sides = int(bool(node.get("transA", 0))), int(not node.get("transB", 0))
    for axis, side in enumerate(sides):
        yield Lane({axis: side, **_aligned(node, axis, [2])}, {0: axis}, Flow.BROADCAST)


@_maps("Einsum")
def einsum(node: Node) -> Iterator[Lane]:
    if (equation := equation_of(node)) is None or equation.is_ambiguous:
        return
    terms, result = equation.terms, equation.result
    for label in dict.fromkeys(label for term in terms for label in term):
        if all(term.count(label) <= 1 for term in (*terms, result)):
            axes = {i: term.index(label) for i, term in enumerate(terms) if label in term}
            kept = {0: result.index(label)} if label in result else {}
            yield Lane(axes, kept, Flow.BROADCAST if kept else Flow.MIXED)


@_maps("DequantizeLinear", "QuantizeLinear")
def quantize(node: Node) -> Iterator[Lane]:
    scales = [position for position in (1, 2) if node.input(position)]
    if node.operand(1).shape in ((), (1,)):
        yield from _all_but(node)
    elif not node.get("block_size", 0):
        yield from _all_but(node, axis := _axis(node, 1))
        yield Lane({0: axis, **dict.fromkeys(scales, 0)}, {0: axis}, Flow.BROADCAST)


@_maps("DynamicQuantizeLinear")
def dynamic_quantize(node: Node) -> Iterator[Lane]:
    yield from (Lane({0: axis}, {0: axis}, Flow.SCALED) for axis in range(_rank(node)))


@_maps("RotaryEmbedding")
def rotary_embedding(node: Node) -> Iterator[Lane]:
    tables = [3] if node.input(3) else [1, 2]
    for axis, own in enumerate((0, _rank(node) - 2)):
        yield Lane({0: own, **dict.fromkeys(tables, axis)}, {0: own})


@_maps("Attention")
def attention(node: Node) -> Iterator[Lane]:
    """The operands are Q, K, V, a mask and the past, and the results are Y and the present."""
    if any(node.inputs[6:]) or any(node.outputs[3:]):
        return
    steps, depth = _rank(node) - 2, _rank(node, 3) if node.input(3) else 0
    queries, keys, batch = ({3: depth - behind} if depth >= behind else {} for behind in (2, 1, 4))
    present = [index for index, value in enumerate(node.outputs) if index and value]
    whole = {position: 0 for position in (0, 1, 2, 4, 5) if node.input(position)}
    yield Lane({**whole, **batch}, dict.fromkeys([0, *present], 0), Flow.BROADCAST)
    yield Lane({1: steps, 2: steps, **keys}, dict.fromkeys(present, 2), Flow.MIXED)
    flow = Flow.MIXED if hides_by_position(node) else Flow.BROADCAST
    yield Lane({0: steps, **queries}, {0: steps}, flow)


def hides_by_position(node: Node) -> bool:
    """Return whether an Attention may hide keys from a query because of where they stand."""
    off = {"is_causal": 0, "left_window_size": -1, "right_window_size": -1}
    others = {*node.attributes} - _SCORING  # one that we do not know counts too
    return any(node.get(name) != off.get(name) for name in others)

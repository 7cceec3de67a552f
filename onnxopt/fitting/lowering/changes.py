"""List what the schemas do not show: how the meaning of an op has changed between versions.

A version of an op whose text differs from that of the one before must be in `SAME_MEANING` or in
`CHANGES`. Any other is written out in simpler ops, or refused.
"""

import math
from collections.abc import Callable, Collection

import numpy as np
from onnx import TensorProto

from onnxopt.fitting.lowering.calls import Call, constant_array, require
from onnxopt.ir import Value, dims
from onnxopt.ir.tensor import bits, numpy_dtype
from onnxopt.ops import groups
from onnxopt.ops.groups import ops

Change = Callable[[Call], None]

WRAPPED = "Its indices count from the front."  # the doc string of a node that was made so
_TREES = ops("ai.onnx.ml::TreeEnsembleClassifier ai.onnx.ml::TreeEnsembleRegressor")
_SOFTMAXES = ops("Hardmax LogSoftmax Softmax")
# The ops of each version that mean the same as before it, given that new attributes have their
# defaults, new operands are left out or become attributes, and `RESTRICTIONS` are met.
SAME_MEANING: dict[int, Collection[str]] = {
    3: _TREES,
    8: ops("Max Mean Min Sum"),
    9: ops("BatchNormalization Cast Upsample"),
    10: ops("Dropout TopK"),
    11: groups.REDUCTIONS | _SOFTMAXES | groups.POOLS | ops("""
        ArgMax ArgMin Clip Compress Concat Constant Conv DepthToSpace Flatten Loop MaxUnpool
        NonMaxSuppression Pad Slice Split Squeeze Unsqueeze"""),
    12: ops("ArgMax ArgMin Constant GatherND MaxPool ReduceMax ReduceMin"),
    13: groups.REDUCTIONS | ops("""
        Abs ArgMax ArgMin Cast Ceil Clip DepthToSpace Floor Gather GatherElements GatherND Gemm Loop
        LRN MeanVarianceNormalization Mod NegativeLogLikelihoodLoss Pad Pow Slice
        SoftmaxCrossEntropyLoss Split Squeeze Unsqueeze"""),
    14: ops("Add Div GRU LSTM Mul RNN Sub"),
    15: ops("BatchNormalization Shape"),
    16: ops("Loop ScatterElements ScatterND"),
    18: ops("OptionalGetElement OptionalHasElement"),
    20: ops("ReduceMax ReduceMin"),
    21: ops("Transpose"),
    22: ops("Dropout EyeLike LSTM"),
    23: ops("Squeeze Unsqueeze"),
    24: ops("QuantizeLinear"),
    25: ops("Attention QuantizeLinear Transpose"),
    28: ops("QuantizeLinear SpaceToDepth"),
    29: ops("GatherND"),
}  # fmt: skip
CHANGES: dict[tuple[str, int], Change] = {}
# Each entry has the first opset without the restriction, the ops that it holds for (or none, for
# all), and its remedy. Unlike a change, it also applies to what rules build at the lower opset.
RESTRICTIONS: list[tuple[int, Collection[str], Change]] = []


def change(**versions: int | tuple[int, ...]) -> Callable[[Change], Change]:
    """Register the way back from these versions of these ops."""

    def register(change: Change) -> Change:
        for op, since in versions.items():
            CHANGES.update({(op, int(version)): change for version in np.ravel(since)})
        return change

    return register


def _restriction(until: int, names: str = "") -> Callable[[Change], Change]:
    def register(restrict: Change) -> Change:
        RESTRICTIONS.append((until, ops(names), restrict))
        return restrict

    return register


def _without(name: str, *values: str) -> Change:
    def refuse(call: Call) -> None:
        require(call.get(name) not in values, f"cannot have {name} = {call.get(name)!r}")

    return refuse


change(ScatterElements=18, ScatterND=18)(_without("reduction", "max", "min"))
change(Pad=19)(_without("mode", "wrap"))
change(Resize=19)(_without("coordinate_transformation_mode", "half_pixel_symmetric"))


@_restriction(11)
def _axes_from_the_front(call: Call) -> None:
    for name in ("axis", "axes") & call.attributes.keys():
        axes = np.array(call.get(name), np.int64)
        is_default = call.op in ("LpNormalization", "OneHot", "TopK") and axes == -1
        if (axes < 0).any() and not is_default:
            counts_in_result = call.op in ("Concat", "OneHot", "Unsqueeze")
            rank = call.rank(call.node.output if counts_in_result else None)
            call.set(name, np.where(axes < 0, axes + rank, axes).tolist())
    if call.op == "Slice" and min(listed := call.constant(3), default=0) < 0:
        dtype = numpy_dtype(call.node.operand(3).dtype)
        call.set_operand(3, np.array([axis + call.rank() * (axis < 0) for axis in listed], dtype))


@_restriction(11, "Gather")
def _no_negative_constants(call: Call) -> None:
    indices = constant_array(call.input(1))
    require(indices is None or (indices >= 0).all(), "takes no negative indices")


@_restriction(8, "Max Mean Min Sum")
def _no_broadcasting(call: Call) -> None:
    first, *others = (value.shape for value in call.node.operands())
    require(all(first is not None and x == first for x in others), "does not broadcast")


def _is_nonnegative(value: Value) -> bool:
    """Return whether no element of the integer tensor can be negative."""
    node = value.producer
    while node is not None and value.items is None and node.op in groups.MOVING - {"Concat"}:
        value, node = node.operand(0), node.operand(0).producer
    if value.const is not None:
        return bool((value.const.numpy() >= 0).all())
    if value.items is not None:
        return all(map(dims.is_nonnegative, value.items.reshape(-1).tolist()))
    if node is None:
        return False
    if node.op == "Range":
        return _is_nonnegative(node.operand(0)) and _is_nonnegative(node.operand(2))
    is_ranking = node.op == "TopK" and value is not node.output
    return is_ranking or node.op in ("ArgMax", "ArgMin", "NonZero")


@change(Gather=11, OneHot=11, ScatterElements=11)
def _indices(call: Call) -> None:
    indices = call.node.operand(int(call.op != "OneHot"))
    is_wrapped = call.node.proto.doc_string == WRAPPED
    require(is_wrapped or _is_nonnegative(indices), "takes no negative indices")


@change(**dict.fromkeys(_SOFTMAXES, 13))
def _softmax(call: Call) -> None:
    axis, shape = call.get("axis"), call.node.operand(0).shape
    is_last = axis == -1 or (shape is not None and all(n == 1 for n in shape[axis:][1:]))
    require(is_last, "also runs over all later axes")


@change(**{op: 13 if op == "ReduceSum" else 18 for op in groups.REDUCTIONS})
def _reduction(call: Call) -> None:
    keeps_all = call.pop("noop_with_empty_axes")
    if not call.constant(1):
        require(not keeps_all, "cannot reduce over no axis")
        call.set_operand(1, None)


@change(Reshape=14)
def _reshape(call: Call) -> None:
    """Without allowzero, a 0 in the target copies the operand's size on that axis."""
    if not call.pop("allowzero"):
        return
    shape, items = call.node.operand(0).shape, call.node.operand(1).items
    if shape is not None and all(map(dims.is_positive, shape)):
        return
    target = constant_array(call.input(1)) if items is None else items
    require(target is not None, "takes no size of 0")
    sizes, own = np.ravel(target).tolist(), shape or ()  # type: ignore[arg-type]
    is_safe = (dims.is_positive(n) or own[k : k + 1] == (n,) for k, n in enumerate(sizes))
    require((-1 in sizes and 0 not in sizes) or all(is_safe), "takes no size of 0")


@change(Split=18)
def _split(call: Call) -> None:
    if count := call.pop("num_outputs"):
        call.rank()
        size = (call.node.operand(0).shape or ())[call.get("axis")]
        if not isinstance(size, int):
            require(dims.quotient(size, count) is not None, "only splits evenly")
        elif size % count:
            ends = np.minimum(np.arange(count + 1) * -(-size // count), size)
            call.set_operand(1, np.diff(ends).astype(np.int64))


@change(Slice=10)
def _slice(call: Call) -> None:
    require({*call.constant(4)} <= {1}, "has no steps")
    call.set_operand(4, None)


@change(Pad=18)
def _pad(call: Call) -> None:
    if axes := call.constant(3):
        pads = call.spread(call.constant(1), axes, [0] * call.rank())
        call.set_operand(1, np.array(pads, np.int64))
        call.set_operand(3, None)


@change(Gemm=11)
def _gemm_bias(call: Call) -> None:
    if call.input(2) is None:
        require(dtype := call.node.output.dtype, "needs a bias, whose dtype is not known")
        call.set_operand(2, np.zeros(1, numpy_dtype(dtype)))
        call.pop("beta")


@change(Gemm=29)
def _gemm_rank(call: Call) -> None:
    require(call.rank() == 2, "only takes matrices")


@change(Clip=12)
def _clip_bounds(call: Call) -> None:
    """Older kernels and attributes take the limits of float32 for a bound that is left out."""
    if (dtype := call.node.output.dtype) in (TensorProto.FLOAT16, TensorProto.DOUBLE):
        limits = np.finfo(numpy_dtype(dtype))
        for position, limit in ((1, limits.min), (2, limits.max)):
            if call.input(position) is None:
                call.set_operand(position, np.array(limit))


@change(TopK=11)
def _top_k(call: Call) -> None:
    call.pop("sorted")  # any order will do without it


@change(Dropout=12)
def _dropout(call: Call) -> None:
    require(not any(call.constant(2)), "has no training mode")
    require(not any(mask.uses for mask in call.node.results()[1:]), "gives another mask")
    del call.inputs[1:]
    call.pop("seed")


@change(BatchNormalization=14)
def _batch_normalization(call: Call) -> None:
    require(len(call.node.results()) == 1, "has other results in training")


@change(Cast=(19, 24), CastLike=(19, 24))
def _cast(call: Call) -> None:
    """The attributes only matter to dtypes that came with them."""
    if call.node.graph.opset == 19:
        call.pop("saturate")
    call.pop("round_mode")
    unsigned_zero = (TensorProto.FLOAT8E4M3FNUZ, TensorProto.FLOAT8E5M2FNUZ)
    require(call.node.output.dtype not in unsigned_zero, "makes NaN of an infinity")


@change(DequantizeLinear=(13, 19, 21, 23), QuantizeLinear=(13, 19, 21, 23))
def _quantization(call: Call) -> None:
    opset, node = call.node.graph.opset, call.node
    if opset == 13:
        require(node.operand(1).shape in ((), (1,)), "has one scale for the whole tensor")
        call.pop("axis")
    if opset == 19:
        call.pop("saturate")
    if call.op == "DequantizeLinear":
        if node.output.dtype == node.operand(1).dtype:
            call.pop("output_dtype")
    elif opset == 21 and call.pop("output_dtype") and call.input(2) is None:
        scale = node.operand(1).const
        require(scale is not None, "needs a zero point for that dtype")
        call.set_operand(2, np.zeros(scale.shape if scale else (), numpy_dtype(node.output.dtype)))


@change(Range=27)
def _range(call: Call) -> None:
    call.pop("stash_type")  # it only matters to dtypes that came with it


@change(Mod=28)
def _mod(call: Call) -> None:
    is_integer = numpy_dtype(call.node.output.dtype or TensorProto.FLOAT).kind in "iu"
    require(is_integer or call.get("fmod"), "takes floats only with fmod")


@change(BitShift=28)
def _bit_shift(call: Call) -> None:
    width = bits(call.node.output.dtype or TensorProto.UINT8)
    require(all(0 <= n < width for n in call.constant(1)), "cannot shift that far")


@change(ScatterElements=29, ScatterND=29)
def _scatter(call: Call) -> None:
    require(call.get("reduction") in ("none", "add", "mul", "max", "min"), "lacks that reduction")


@change(Attention=24)
def _attention(call: Call) -> None:
    require(call.input(3) is None, "does not pad a short mask")


@change(If=11)
def _if(call: Call) -> None:
    for a, b in zip(*(branch.outputs for branch in call.node.subgraphs), strict=True):
        require(a.shape is not None and a.shape == b.shape, "needs branches of equal shapes")


@change(Scan=11)
def _scan(call: Call) -> None:
    (body,) = call.node.subgraphs
    for name, steps in (("scan_input_axes", body.inputs), ("scan_output_axes", body.outputs)):
        if axes := call.get(name):
            pairs = zip(axes, steps[-len(axes) :], strict=True)
            call.set(name, [axis + call.rank(x) + 1 if axis < 0 else axis for axis, x in pairs])


@change(DFT=20)
def _dft(call: Call) -> None:
    (axis,) = call.constant(2) or [-2]
    call.set("axis", axis + call.rank() if axis < 0 else axis)
    call.set_operand(2, None)


@change(GridSample=20)
def _grid_sample(call: Call) -> None:
    require(call.rank() == 4, "only takes images")
    call.set("mode", {"linear": "bilinear", "cubic": "bicubic"}.get(mode := call.get("mode"), mode))


@change(RoiAlign=16)
def _roi_align(call: Call) -> None:
    mode = call.pop("coordinate_transformation_mode")
    require(mode == "output_half_pixel", "does not shift by half a pixel")


@change(**{"ai.onnx.ml::LabelEncoder": 4})
def _label_encoder(call: Call) -> None:
    require(not any(map(math.isnan, call.get("keys_floats") or ())), "compares NaNs by their bits")

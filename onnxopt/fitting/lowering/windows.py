"""Take pools, ConvTranspose and Resize back to the versions that place their windows otherwise."""

import numpy as np

from onnxopt.fitting.lowering.calls import Call, require
from onnxopt.fitting.lowering.changes import change
from onnxopt.ir.tensor import numpy_dtype


def _pool_sizes(call: Call) -> list[tuple[int | None, int, int, int, int]]:
    """Return for each axis its size if it is fixed, the window, the stride and the two pads."""
    kernel, shape = call.get("kernel_shape"), call.node.operand(0).shape
    count = len(kernel)
    strides, dilations = (call.get(name) or [1] * count for name in ("strides", "dilations"))
    pads = call.get("pads") or [0] * 2 * count
    sizes = [n if isinstance(n, int) else None for n in shape[2:]] if shape else [None] * count
    windows = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return list(zip(sizes, windows, strides, pads[:count], pads[count:], strict=True))


def _round_down(call: Call) -> None:
    """Do without ceil_mode, by padding the end where it adds a window."""
    axes, pads = _pool_sizes(call), []
    for size, window, stride, before, after in axes:
        require(size is not None or stride == 1, "needs fixed sizes to do without ceil_mode")
        padded = (size or 0) + before + after
        overhang = (window - padded) % stride
        starts_inside = padded + overhang - window < padded - after
        pads.append(after + overhang * starts_inside)
    if pads != [after for *_, after in axes]:
        is_neutral = call.op == "MaxPool" or call.get("count_include_pad") == 0
        fits = all(np.less(pads, call.get("kernel_shape"))) and call.get("auto_pad") == "NOTSET"
        require(is_neutral and fits, "has no such ceil_mode")
        call.set("pads", [*(axis[3] for axis in axes), *pads])
    call.pop("ceil_mode")


@change(AveragePool=(10, 19, 22), LpPool=18, MaxPool=(8, 10, 22))
def _pool(call: Call) -> None:
    opset = call.node.graph.opset
    if {*(call.get("dilations") or ())} == {1}:
        call.pop("dilations")
    if opset == 8:  # onnxruntime has another kernel for these, which treats a NaN otherwise
        require(len(call.outputs) == 1, "has no indices")
    if not call.get("ceil_mode") or opset == 19:
        return
    # Before opset 22, a window could start in the padding at the end.
    if opset < 22 or any(
        after + (stride - 1 if size is None else (window - size - before - after) % stride)
        >= window
        for size, window, stride, before, after in _pool_sizes(call)
    ):
        require(not call.get("auto_pad").startswith("SAME"), "has no such ceil_mode")
        _round_down(call)


@change(ConvTranspose=11)
def _transposed_pads(call: Call) -> None:
    """Spell out the pads, since the older op puts the odd one at the other end."""
    mode, wanted = call.get("auto_pad"), call.get("output_shape")
    if not wanted and not mode.startswith("SAME"):
        return
    kernel = call.get("kernel_shape") or (call.node.operand(1).shape or ())[2:]
    require(kernel and all(isinstance(k, int) for k in kernel), "needs the size of its kernel")
    count = len(kernel)
    strides, dilations = (np.array(call.get(x) or [1] * count) for x in ("strides", "dilations"))
    extra = np.array(call.get("output_padding") or [0] * count)
    total = extra + (np.array(kernel) - 1) * dilations + 1 - strides
    if wanted:
        sizes = (call.node.operand(0).shape or ())[2:]
        require(sizes and all(isinstance(n, int) for n in sizes), "needs fixed sizes for its pads")
        total += strides * np.array(sizes) - wanted[-count:]
        if (total < 0).any():  # the result is longer than the windows reach
            extra, total = extra - np.minimum(total, 0), np.maximum(total, 0)
            require((extra < strides).all(), "has no pads for its output_shape")
            call.set("output_padding", extra.tolist())
    require((total >= 0).all(), f"has no pads for {mode}")
    before = total // 2 if mode == "SAME_UPPER" else total - total // 2
    call.set("pads", [*before.tolist(), *(total - before).tolist()])
    call.pop("auto_pad")
    call.pop("output_shape")


@change(Resize=18)
def _resize_axes(call: Call) -> None:
    has_sizes = call.input(3) is not None
    if not has_sizes:
        call.pop("keep_aspect_ratio_policy")
    if not (axes := call.pop("axes")):
        return
    rank = call.rank()
    if roi := call.constant(1):
        starts = call.spread(roi[: len(axes)], axes, [0] * rank)
        ends = call.spread(roi[len(axes) :], axes, [1] * rank)
        call.set_operand(1, np.array(starts + ends, numpy_dtype(call.node.operand(1).dtype)))
    if has_sizes:
        sizes = call.spread(call.constant(3), axes, call.node.operand(0).shape or ())
        require(all(isinstance(size, int) for size in sizes), "needs the sizes of all axes")
        call.set_operand(3, np.array(sizes, np.int64))
    else:
        call.set_operand(2, np.array(call.spread(call.constant(2), axes, [1] * rank), np.float32))


@change(Resize=13)
def _resize_operands(call: Call) -> None:
    for position in (position for position in (1, 2) if call.input(position) is None):
        call.set_operand(position, np.zeros(0, np.float32))


@change(Resize=11)
def _resize_coordinates(call: Call) -> None:
    """The older op takes only scales, and puts the first pixels of both images on each other."""
    if call.input(3) is not None:
        call.rank()
        pairs = list(zip(call.node.operand(0).shape or (), call.constant(3), strict=True))
        require(all(isinstance(old, int) and old for old, _ in pairs), "takes no sizes")
        old, new = np.array(pairs, np.float32).T
        require((new / old * old.astype(np.float64) == new).all(), "has no scales for these sizes")
        call.set_operand(2, new / old)
    mode, rounding = call.get("mode"), call.pop("nearest_mode")
    coordinates = call.pop("coordinate_transformation_mode")
    is_same = mode == "linear" and coordinates == "asymmetric"
    if mode == "nearest" and min(scales := call.constant(2), default=1) >= 1:
        is_centred = coordinates in ("half_pixel", "pytorch_half_pixel") and "round" in rounding
        is_whole = all(float(scale).is_integer() for scale in scales)
        is_same = (coordinates, rounding) == ("asymmetric", "floor") or (is_centred and is_whole)
    require(is_same, f"cannot resize in mode {mode!r} with {coordinates!r} coordinates")
    for name in ("cubic_coeff_a", "exclude_outside", "extrapolation_value"):  # of other modes
        call.pop(name)
    call.inputs = [call.inputs[0], call.inputs[2]]


@change(Resize=10)
def _upsample(call: Call) -> None:
    require(min(call.constant(1), default=1) >= 1, "cannot shrink")

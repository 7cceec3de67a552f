"""Estimate the bytes that onnxruntime's CPU kernels take beside their operands and results.

Each formula is meant as an upper bound, which tests/runner/test_scratch.py measures. Its docstring
says what the kernel keeps. Those in ON_HEAP matter most, since no allocator can refuse a malloc.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import groupby
from math import prod
from typing import NamedTuple

from onnx import TensorProto

from onnxopt.common.units import MIB
from onnxopt.ir import Node, Value
from onnxopt.ir.arguments import argument, from_front
from onnxopt.ir.tensor import bits
from onnxopt.ops.equations import parse_equation
from onnxopt.ops.microsoft.attention import GROUPED, MULTI_HEAD, POSITIONS, PROJECTING

Dims = tuple[int, ...]
_FLOAT, _HALF = TensorProto.FLOAT, TensorProto.FLOAT16
_INDEX = 8  # the bytes of an index, and of a pointer
_BLOCK = 16  # the most channels in a block of the layout that convolutions and pools run in
_TILES = 2 * MIB  # what a thread of flash attention takes at most, which is its L2 cache


class Call(NamedTuple):
    """A call is a node at given sizes. Asking for anything unknown or absent raises LookupError."""

    node: Node
    shape_of: Callable[[Value], Dims | None]
    threads: int

    def dims(self, value: Value | None) -> Dims:
        if value is None or (shape := self.shape_of(value)) is None:
            raise LookupError
        return shape

    def shape(self, position: int = 0) -> Dims:
        """Return the shape of an operand, or (0,) if the node leaves it out."""
        return (0,) if (value := self.node.input(position)) is None else self.dims(value)

    def count(self, position: int = 0) -> int:
        return prod(self.shape(position))

    def has(self, *positions: int) -> bool:
        return any(self.node.input(position) for position in positions)

    @property
    def result(self) -> Dims:
        return self.dims(self.node.outputs[0])

    def number(self, name: str, default: int = 0) -> int:
        return int(self.node.get(name, default))

    @property
    def dtype(self) -> int:
        """Return the dtype of the first operand."""
        return self.node.operands()[0].dtype

    @property
    def item(self) -> int:
        """Return the bytes of an element of the first operand, at least those of a float32."""
        return max(4, bits(self.dtype) // 8)


Formula = Callable[[Call], int]
POOLED: dict[str, Formula] = {}  # what comes from onnxruntime's allocator
ON_HEAP: dict[str, Formula] = {}  # what comes from malloc
WIDENED: dict[str, Formula] = {}  # the float32 copy of a 4-bit weight


def evaluate(formula: Formula, call: Call) -> int:
    """Return a formula's result, or 0 for unknown sizes or an invalid node, which fails later."""
    with suppress(AttributeError, LookupError, TypeError, ValueError, ZeroDivisionError):
        return max(0, formula(call))
    return 0


def _register(table: dict[str, Formula], ops: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        names = ops.replace("ms.", "com.microsoft::").replace("ml.", "ai.onnx.ml::").split()
        table.update(dict.fromkeys(names, formula))
        return formula

    return register


_pooled, _heap = partial(_register, POOLED), partial(_register, ON_HEAP)

# These take whole copies, most of them because onnxruntime runs the ops that define them.
_pooled("Bernoulli HardSwish Mish Swish ms.BiasGelu")(lambda c: c.item * c.count())
_pooled("GroupNormalization")(lambda c: 3 * c.item * c.count())
_pooled("SoftmaxCrossEntropyLoss")(lambda c: 3 * c.item * c.count() + 32 * c.count(1))
_pooled("NegativeLogLikelihoodLoss")(lambda c: 32 * c.count(1))
_pooled("Gelu ms.FastGelu ms.Gelu ms.QuickGelu")(
    lambda c: c.item * c.count() * (c.has(1) + (c.dtype != _FLOAT))
)
_pooled("CenterCropPad")(lambda c: c.item * prod(map(max, c.shape(), c.result)))
_pooled("Max Mean Min Sum")(lambda c: c.item * prod(c.result) * min(len(c.node.inputs) - 2, 2))
_pooled("BatchNormalization")(lambda c: 3 * c.item * c.count(1))
_pooled("LRN")(
    lambda c: c.item * (c.count() + (c.shape()[1] + c.number("size")) * prod(c.shape()[2:]))
)

# Integer kernels quantize an operand, and sum or average in 32 bits.
_pooled("ms.DynamicQuantizeMatMul ms.MatMulNBits")(lambda c: c.count() * 3 // 2)
_register(WIDENED, "ms.MatMulBnb4 ms.MatMulNBits")(lambda c: 4 * c.number("K") * c.number("N"))
_pooled("QLinearMatMul")(lambda c: 4 * prod(c.result))
_pooled("ms.QGemm")(lambda c: 4 * prod(c.result) * c.has(7) + c.count() * c.number("transA"))
_pooled("ms.QLinearAveragePool")(lambda c: 5 * c.count() + prod(c.result))

# These keep a table with an entry for each element, index or place that they sample.
_heap("MeanVarianceNormalization")(lambda c: 4 * c.item * c.count())
_heap("Dropout")(lambda c: c.count())  # the mask
_heap("AffineGrid")(lambda c: 4 * c.item * prod(c.result[1:]))
_heap("OneHot")(lambda c: _INDEX * c.count())
_heap("ScatterElements Scatter")(lambda c: _INDEX * c.count(1))
_heap("GatherND ScatterND")(lambda c: _INDEX * prod(c.shape(1)[:-1]))
_heap("NonZero")(lambda c: _INDEX * c.count() * max(1, len(c.shape())))
_heap("GridSample")(
    lambda c: (40 + 4 * c.item) * prod(c.result[2:]) * (c.node.get("mode") != "nearest")
)


@_pooled("Where")
def _where(c: Call) -> int:
    """Each side is selected into a tensor of the result's size, and then the two are merged."""
    count, dtype = prod(c.result), c.node.output.dtype
    return 2 * count * (4 if dtype == _HALF else bits(dtype) // 8)


@_pooled("LogSoftmax Softmax ms.QLinearSoftmax")
def _softmax(c: Call) -> int:
    """Any other axis than the last is transposed there and back."""
    shape, is_quantized = c.shape(), "QLinear" in c.node.op
    opset = c.node.get("opset") if is_quantized else c.node.graph.opset
    if opset < 13 or from_front(c.number("axis", -1), len(shape)) == len(shape) - 1:
        return c.item * (2 * prod(shape[:-1]) + shape[-1]) * (c.item > 4)
    return prod(shape) * 2 * (1 if is_quantized else c.item)


_heap("Hardmax")(lambda c: _softmax(c) + c.item * c.count() // c.shape()[c.number("axis", -1)])


@_heap("""ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin
    ReduceProd ReduceSum ReduceSumSquare ArgMax ArgMin""")
def _reduction(c: Call) -> int:
    """Offsets are listed for the reduced and the kept axes, except the innermost run of each."""
    shape = c.shape()
    if c.dtype == _HALF and c.node.op in ("ReduceL1", "ReduceSumSquare"):
        return c.item * prod(shape)  # they run as their definitions
    axes = [c.node.get("axis", 0)] if c.node.op.startswith("Arg") else argument(c.node, "axes")
    if axes is None:
        return _INDEX * prod(shape) // 2
    reduced = {from_front(axis, len(shape)) for axis in axes}
    runs = groupby(range(len(shape)), reduced.__contains__)
    sizes = [prod(shape[axis] for axis in run) for _, run in runs]
    if len(sizes) < 3:
        return 0
    return _INDEX * (prod(sizes[::2][:-1]) + prod(sizes[1::2][:-1])) + 2 * c.item * sizes[1]


@_heap("""MatMul MatMulInteger QLinearMatMul ms.DynamicQuantizeMatMul ms.FusedMatMul
    ms.MatMulIntegerToFloat""")
def _stacked_products(c: Call) -> int:
    """Each product of a stack has its offsets and parameters, unless all share a right matrix."""
    return 128 * prod(c.result[:-2]) if len(c.shape(3 if "QLinear" in c.node.op else 1)) > 2 else 0


@_heap("Det ms.Inverse")
def _factorization(c: Call) -> int:
    return 3 * c.item * prod(c.shape()[-2:]) * min(c.threads, prod(c.shape()[:-2]))


@_heap("Expand")
def _expand(c: Call) -> int:
    """There is an offset for each piece of the operand that is copied whole."""
    shape, result = [*c.shape()], [*c.result]
    while shape and shape[-1] == result.pop():
        shape.pop()
    return _INDEX * prod(shape) * bool(shape)


@_heap("TopK")
def _top_k(c: Call) -> int:
    """Each thread sorts the indices of a row, unless a heap of k is quicker."""
    shape, axis = c.shape(), c.number("axis", -1)
    result = c.shape_of(c.node.results()[0]) or shape
    listed = result[axis] if result[axis] < shape[axis] ** 0.7 else shape[axis]
    return _INDEX * listed * min(c.threads, prod(shape[:axis]))


@_heap("Unique ms.Unique")
def _unique(c: Call) -> int:
    """If all differ, each element or slice gets a node in a tree and a list of its places."""
    if (axis := c.node.get("axis")) is None:
        return (128 + c.item) * c.count()
    return 160 * c.shape()[int(axis)] + 8 * c.item * c.count()


@_heap("NonMaxSuppression")
def _suppression(c: Call) -> int:
    """One class's boxes are queued, and a list that grows has three indices for each selected."""
    batch, classes, boxes = c.shape(1)
    most = boxes if c.has(2) else 0
    if (limit := c.node.input(2)) and limit.const:
        most = min(most, int(limit.const.numpy().item()))
    return 24 * boxes + 3 * 3 * _INDEX * batch * classes * most


@_heap("RoiAlign")
def _roi_align(c: Call) -> int:
    """Each thread lists the samples of a region, which is taken to lie inside the image."""
    (regions, _, *bins), ratio = c.result, c.node.get("sampling_ratio", 0)
    sides = (n * ratio or n + side for n, side in zip(bins, c.shape()[2:], strict=True))
    return (4 * _INDEX + 4 * c.item) * prod(sides) * min(c.threads, regions)


@_heap("Resize Upsample")
def _resize(c: Call) -> int:
    """Each axis has a table of sources and weights. Antialiasing resizes one axis at a time."""
    shape, result, mode = c.shape(), c.result, c.node.get("mode")
    tables = {"cubic": 250, "linear": 40}.get(mode, 16) * sum(map(max, shape, result))
    is_cubic, has_channels_last = mode == "cubic", len(shape) == 4 and shape[1] != result[1]
    if not (c.node.get("antialias") or (is_cubic and has_channels_last)):
        # A cubic one keeps the resized rows of a plane in hash maps.
        return tables + (48 * min(shape[-2], 4 * result[-2]) * result[-1] if is_cubic else 0)
    stages = sorted(prod(shape[:axis] + result[axis:]) for axis in range(2, len(shape)))
    return tables + c.item * sum(stages[-1 - (len(shape) > 4) :] or [shape[0] * result[-1]])


@_heap("DFT STFT")
def _fourier(c: Call) -> int:
    """Unless the length is a power of two, six complex buffers are padded to twice that or more."""
    length = 2 * c.result[2] if c.node.op == "STFT" else max(*c.shape()[:-1], *c.result[:-1])
    padded = 1 << (2 * length - 1).bit_length()
    return 2 * c.item * (6 * padded if length & (length - 1) else length)


@_heap("ml.SVMClassifier ml.SVMRegressor")
def _support_vectors(c: Call) -> int:
    """Each sample meets each support vector, and each pair of classes has a score."""
    counts = c.node.get("vectors_per_class") or [c.node.get("n_supports", 0)]
    return 4 * (c.count() + prod(c.shape()[:-1]) * (sum(counts) + 3 * len(counts) ** 2))


@_heap("ml.TreeEnsemble ml.TreeEnsembleClassifier ml.TreeEnsembleRegressor")
def _trees(c: Call) -> int:
    """Each thread has a score for each sample and target."""
    targets = c.dims(c.node.results()[-1])[-1]
    return c.threads * prod(c.shape()[:-1]) * 2 * (24 + c.item * (1 + targets))


def _blocked(shape: Dims) -> int:
    """Return the elements of an image whose channels are padded to whole blocks."""
    return shape[0] * -(-shape[1] // _BLOCK) * _BLOCK * prod(shape[2:])


def _reordered(c: Call, reads_in_place: bool = False) -> int:
    """Return what it takes to bring an image into blocks of channels, and the result back."""
    image, result = 0 if reads_in_place else _blocked(c.shape()), c.result
    return 4 * (_blocked(result) + max(0, image - prod(result)))


@_pooled("AveragePool GlobalAveragePool GlobalMaxPool MaxPool")
def _pool(c: Call) -> int:
    shape = c.shape()
    return _reordered(c) if len(shape) == 4 and shape[1] % (_BLOCK // 2) == 0 else 0


@_pooled("Conv ms.FusedConv")
def _convolution(c: Call) -> int:
    """The windows are laid out as columns unless MLAS does that piece by piece."""
    (filters, *window), pixels = c.shape(1), prod(c.result[2:])
    is_whole = filters > pixels or len(window) > 4 or c.item > 4
    columns = c.item * prod(window) * pixels * is_whole
    if len(window) != 3:
        return columns
    return max(columns, _reordered(c, c.shape()[1] == window[0] < _BLOCK // 2))


@_pooled("ConvTranspose")
def _transposed_convolution(c: Call) -> int:
    return c.item * prod(c.shape(1)[1:]) * prod(c.shape()[2:])


@_pooled("ConvInteger")
def _integer_convolution(c: Call) -> int:
    return prod(c.shape(1)[1:]) * prod(c.result[2:])


@_pooled("QLinearConv")
def _quantized_convolution(c: Call) -> int:
    """Channels go last, sums have 32 bits, and each window is copied or is a list of pointers."""
    windows = max(_INDEX, c.shape()[1] if len(c.shape()) > 4 else c.shape(3)[1])
    pixel = 4 * c.result[1] + windows * prod(c.shape(3)[2:])
    return c.count() + c.count(3) + prod(c.result) + pixel * prod(c.result[2:])


@_pooled("DeformConv")
def _deformable_convolution(c: Call) -> int:
    """Beside the columns, there is a table of the four neighbours of each sample."""
    columns = c.shape()[1] * prod(c.shape(1)[2:]) * c.result[0] * prod(c.result[2:])
    return c.item * (columns + prod(c.result) + 4 * c.count(2))


@_pooled("Einsum")
def _einsum(c: Call) -> int:
    """Operands are multiplied from left to right. Each, and each product, may be transposed."""
    shapes, sizes = [c.shape(i) for i in range(len(c.node.inputs))], dict[str, int]()
    terms, result, _ = parse_equation(c.node.get("equation"), [*map(len, shapes)])
    for term, shape in zip(terms, shapes, strict=True):
        sizes |= {x: max(size, sizes.get(x, 0)) for x, size in zip(term, shape, strict=True)}
    kept = {*result, *(label for label in sizes if label.startswith("."))}
    # An operand is first copied unless its axes are in the order in which they were first named.
    copied = sum(c.count(i) for i, t in enumerate(terms) if t != [x for x in sizes if x in t])
    left, held, most = c.count(), 0, c.count() * (len(terms) == 1)
    for done in range(2, len(terms) + 1):
        product = prod(sizes[x] for x in set().union(*terms[:done]) & kept.union(*terms[done:]))
        most = max(most, held + product + max(left + c.count(done - 1), product))
        left = held = product
    return c.item * (copied + most)


@_pooled("GRU LSTM RNN ms.DynamicQuantizeLSTM")
def _recurrent(c: Call) -> int:
    """The gates of all steps are computed ahead. Going backwards reverses input and output."""
    (steps, batch, _), direction = c.shape(), str(c.node.get("direction", "forward"))
    state, ways = batch * c.number("hidden_size"), 1 + (direction == "bidirectional")
    unreturned = ways * steps * state * (c.node.outputs[0] is None)
    if c.node.op == "RNN":
        return c.item * (steps * state + unreturned)
    gates = ways * state * ((3 if c.node.op == "GRU" else 4) * steps + 5)
    backwards = (c.count() + steps * state) * (direction != "forward")
    quantized = ways * (c.count() + 17 * state) * ("Quantize" in c.node.op)
    return c.item * (gates + unreturned + backwards) + quantized


def _keys(c: Call, position: int, past: int) -> int:
    """Return how many keys there are in an operand of three or four axes and in the past."""
    return c.shape(position)[-2] + (c.shape(past)[-2] if c.has(past) else 0)


@_pooled("Attention")
def _attention(c: Call) -> int:
    """All scores are held at once, and so is a mask as numbers."""
    shape, keys = c.shape(), _keys(c, 1, 4)
    heads = shape[1] if len(shape) == 4 else c.number("q_num_heads")
    rows = shape[0] if c.has(6) else c.number("is_causal")
    mask = max(c.count(3), rows * shape[-2] * keys)
    scores = shape[0] * heads * shape[-2] * keys
    if c.item > 4:  # there is no kernel, so it runs as its definition
        scores = 3 * scores + 2 * sum(map(c.count, (0, 1, 2, 4, 5)))
    return c.item * (scores + mask)


@_pooled(" ".join([*PROJECTING, MULTI_HEAD]))
def _multi_head(c: Call) -> int:
    """Queries, keys, values and the result are all copied to split or join the heads."""
    node, at, (batch, steps) = c.node, POSITIONS[c.node.op], c.shape()[:2]
    is_masked = c.has(at.mask) or bool(node.get("unidirectional"))
    if node.op != MULTI_HEAD:
        copies, keys = batch * steps * c.shape(1)[1], _keys(c, 0, at.past)
    else:
        copies, keys = sum(map(c.count, range(3))), _keys(c, 1, at.past)
        is_plain = not (is_masked or c.has(at.bias, at.past) or any(node.outputs[1:]))
        if is_plain and len(c.shape(1)) == 3 and c.dtype == _FLOAT:
            return c.item * (copies + c.count(1) * c.has(3)) + _tiles(c, steps * keys)
    scores = batch * (c.number("num_heads") + is_masked) * steps * keys
    products = 512 * batch * c.number("num_heads") * (node.op == PROJECTING[1])  # their parameters
    return c.item * (scores + copies + prod(c.result)) + products


def _tiles(c: Call, scores: int) -> int:
    return c.threads * min(_TILES, 4 * scores)


@_pooled(GROUPED)
def _grouped(c: Call) -> int:
    """The operands are split by heads, and rotated. Some options rule out flash attention.

    onnxruntime 1.27 has no flash attention here, and its scores are left to the allocator to find.
    """
    node, (batch, steps, _) = c.node, c.shape()
    copies = sum(map(c.count, range(3))) * (1 + c.number("do_rotary"))
    present = c.shape_of(node.outputs[1]) if node.outputs[1:] and node.outputs[1] else None
    keys = present[2] if present else _keys(c, 0, 3)
    is_special = c.has(11) or any(node.get(x) for x in ("softcap", "qk_output"))
    is_special |= c.number("smooth_softmax") == 1
    if not is_special and c.dtype == _FLOAT:
        return c.item * copies + _tiles(c, steps * keys)
    return c.item * (copies + batch * c.number("num_heads") * steps * keys + prod(c.result))

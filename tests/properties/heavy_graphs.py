"""Seeded random nodes whose kernels may take much memory, and graphs of a few of them.

Each recipe is given about how many elements its largest tensor or table should have.
"""

import math
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, helper, numpy_helper

from tests.support import f32, i64

RECIPES = {}
# The first have no kernels after opset 21, and the second came later.
_OLD, _NEW = (
    {"Bernoulli", "RoiAlign"},
    {"Attention", "RMSNormalization", "RotaryEmbedding", "Swish"},
)


class Data(NamedTuple):
    """An operand of random numbers below `high`, which may be fed, computed or stored."""

    shape: tuple
    dtype: str = "float32"
    high: int = 100

    def array(self, numbers):
        if self.dtype.startswith("float"):
            return (numbers.random(self.shape, np.float32) - 0.25).astype(self.dtype)
        return numbers.integers(0, 2 if self.dtype == "bool" else self.high, self.shape, self.dtype)


class Call(NamedTuple):
    op: str
    operands: tuple
    results: int
    attributes: dict


def call(op, *operands, results=1, **attributes):
    operands = tuple(Data(tuple(x)) if isinstance(x, list) else x for x in operands)
    return Call(op, operands, results, attributes)


def recipe(ops):
    """Register a function of (op, random, count). "ms." and "ml." name other domains."""
    return lambda function: RECIPES.update(dict.fromkeys(ops.split(), function))


def dims(r, count, rank=None):
    """Return a shape of about `count` elements, often a very uneven one."""
    shares = [r.choice((0, 1, 1, 2, 8)) + 0.01 for _ in range(rank or r.randint(1, 4))]
    shape = [max(1, int(count ** (share / sum(shares)))) for share in shares]
    shape[shares.index(max(shares))] *= max(1, count // math.prod(shape))
    return shape


def some_axes(r, shape):
    return sorted(r.sample(range(len(shape)), r.randint(1, len(shape))))


def quantization(dtype="uint8"):
    return f32(0.1), np.array(3, dtype)


@recipe("""Gelu Mish HardSwish Swish Softplus Softsign Celu Selu Elu Erf Sign Round Shrink IsNaN
    ThresholdedRelu DynamicQuantizeLinear NonZero Dropout Bernoulli Transpose ms.Gelu ms.FastGelu
    ms.QuickGelu""")
def _unary(op, r, count):
    return call(op, dims(r, count), results=3 if op == "DynamicQuantizeLinear" else 1)


@recipe("Sum Mean Max Min Where Pow PRelu Greater ms.BiasGelu")
def _broadcasting(op, r, count):
    shape = dims(r, count)
    other = [r.choice((1, size, size)) for size in shape]
    if op == "Where":
        return call(op, Data(tuple(shape), "bool"), shape, other)
    if op in ("Sum", "Mean", "Max", "Min"):
        return call(op, shape, other, shape)
    return call(op, shape, shape[-1:] if op == "ms.BiasGelu" else other)


@recipe("Softmax LogSoftmax Hardmax ArgMax ArgMin LpNormalization CumSum TopK Unique Compress")
def _along_an_axis(op, r, count):
    shape = dims(r, count // 4 if op == "Unique" else count)
    axis = r.randrange(len(shape))
    if op == "CumSum":
        return call(op, shape, i64(axis), reverse=r.randint(0, 1))
    if op == "TopK":
        axis = r.choice((axis, shape.index(max(shape))))
        k = r.choice((1, max(1, shape[axis] // 50), shape[axis]))
        return call(op, shape, i64([k]), results=2, axis=axis)
    if op == "Unique":
        return call(op, shape, results=r.choice((1, 4)), **r.choice(({}, {"axis": axis})))
    if op == "Compress":
        return call(op, shape, Data((shape[axis],), "bool"), axis=axis)
    return call(op, shape, axis=axis)


@recipe("""ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum
    ReduceLogSumExp ReduceSumSquare MeanVarianceNormalization""")
def _reduction(op, r, count):
    axes = some_axes(r, shape := dims(r, count))
    return call(op, shape, i64(axes)) if op.startswith("Reduce") else call(op, shape, axes=axes)


@recipe("""LayerNormalization RMSNormalization GroupNormalization InstanceNormalization LRN
    BatchNormalization ms.SkipLayerNormalization""")
def _normalization(op, r, count):
    shape = dims(r, count, 4)
    if op == "LRN":
        return call(op, shape, size=3)
    if op == "ms.SkipLayerNormalization":
        return call(op, shape := dims(r, count, 3), shape, shape[-1:], shape[-1:])
    if op in ("LayerNormalization", "RMSNormalization"):
        return call(op, shape, shape[-1:])
    groups = {"num_groups": r.choice((1, shape[1]))} if op == "GroupNormalization" else {}
    return call(op, shape, *[shape[1:2]] * (4 if op == "BatchNormalization" else 2), **groups)


@recipe("SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss")
def _loss(op, r, count):
    shape = dims(r, count, r.randint(2, 3))
    labels = Data((shape[0], *shape[2:]), "int64", shape[1])
    return call(op, shape, labels, **r.choice(({}, {"ignore_index": 0}, {"reduction": "none"})))


@recipe("Gather GatherElements GatherND ScatterElements ScatterND OneHot")
def _indexing(op, r, count):
    shape = dims(r, count // 2)
    axis, rows = r.randrange(len(shape)), max(1, count // 2 // math.prod(shape[1:]))
    if op == "OneHot":
        return call(op, Data((count // 4,), "int64", 2), i64(2), f32([0, 1]))
    if op == "Gather":
        return call(op, shape, Data((shape[axis],), "int32", shape[axis]), axis=axis)
    if op.endswith("ND"):
        updates = [[rows, *shape[1:]]] * (op == "ScatterND")
        return call(op, shape, Data((rows, 1), "int64", shape[0]), *updates)
    indices = Data(tuple(shape), r.choice(("int32", "int64")), shape[axis])
    return call(op, shape, indices, *[shape] * (op == "ScatterElements"), axis=axis)


@recipe("Pad Tile Expand Slice Concat Trilu DepthToSpace SpaceToDepth CenterCropPad Det Col2Im")
def _layout(op, r, count):
    shape, side = dims(r, count // 2, 3), math.isqrt(count // 4) // 2 * 2
    return {
        "Pad": call(
            op, shape, i64([0, 0, 1, 1, 0, 0]), mode=r.choice(("constant", "edge", "wrap"))
        ),
        "Tile": call(op, shape, i64(r.sample((1, 1, 2), 3))),
        "Expand": call(op, [*shape, 1], i64([2])),
        "Slice": call(op, shape, i64([0]), i64([count]), i64([r.randrange(3)]), i64([2])),
        "Concat": call(op, shape, shape, axis=r.randrange(3)),
        "Trilu": call(op, shape),
        "DepthToSpace": call(op, [1, 4, side, side], blocksize=2),
        "SpaceToDepth": call(op, [1, 4, side, side], blocksize=2),
        "CenterCropPad": call(op, shape, i64([shape[0] + 1, max(1, shape[1] - 1), shape[2]])),
        "Det": call(op, [count // 64, 8, 8]),
        "Col2Im": call(op, [1, 4, side * side], i64([side + 1] * 2), i64([2, 2])),
    }[op]


@recipe("Resize")
def _resize(op, r, count):
    mode, scales = r.choice(("nearest", "linear", "cubic")), r.choices((0.5, 1, 2), k=2)
    shape = [1, r.choice((1, 3, 16)), *(size + 1 for size in dims(r, count // 16, 2))]
    antialias = int(mode != "nearest" and r.random() < 0.5)
    return call(op, shape, None, f32([1, 1, *scales]), mode=mode, antialias=antialias)


@recipe("GridSample AffineGrid RoiAlign NonMaxSuppression")
def _vision(op, r, count):
    height, width = dims(r, count // 4, 2)
    if op == "GridSample":
        mode = r.choice(("linear", "nearest"))
        return call(op, [1, r.choice((1, 3)), 64, 64], [1, height, width, 2], mode=mode)
    if op == "AffineGrid":
        return call(op, [1, 2, 3], i64([1, 1, height, width]))
    if op == "RoiAlign":
        sizes = {"output_height": 64, "output_width": count // 2048, "sampling_ratio": 2}
        return call(op, [1, 2, 64, 64], [2, 4], i64([0, 0]), **sizes)
    return call(op, [1, count // 4, 4], [1, r.randint(1, 2), count // 4], i64([20]), f32([0.5]))


@recipe("DFT STFT")
def _fourier(op, r, count):
    length = r.choice((256, 400, count // 16, count // 24))
    if op == "STFT":
        frame = r.choice((256, 400))
        return call(op, [1, count // 16, 1], i64(frame // 2), [frame], onesided=1)
    return call(op, [count // 16 // length, length, r.randint(1, 2)])


@recipe("""Conv ConvTranspose ConvInteger QLinearConv DeformConv MaxPool AveragePool LpPool
    GlobalAveragePool GlobalMaxPool ms.FusedConv ms.QLinearAveragePool""")
def _window(op, r, count):
    rank = 2 if op == "DeformConv" else r.choice((1, 2, 2, 2, 3))
    inner, outer = r.choices((1, 3, 4, 20, 32), k=2)
    group = r.choice((1, 1, inner))
    outer, batch, side = outer if group == 1 else inner, r.choice((1, 1, 2)), r.choice((1, 3, 3))
    pixels = (
        count
        // (batch * max(inner, outer, 8))
        // (8 if op.endswith(("Transpose", "DeformConv")) else 1)
    )
    space = [size + 2 for size in dims(r, pixels // (4 if rank == 3 else 1), rank)]
    image, kernel = (batch, inner, *space), [side] * rank
    window = {"kernel_shape": kernel, "strides": [r.choice((1, 1, 2))] * rank}
    weight = (outer, inner // group, *kernel)
    if op.startswith("Global"):
        return call(op, Data(image))
    if op == "ms.QLinearAveragePool":
        return call(op, Data(image, "uint8"), *quantization(), *quantization(), **window)
    if op.endswith("Pool"):
        return call(op, Data(image), **window)
    if op == "ConvTranspose":
        return call(op, Data(image), [inner, outer // group, *kernel], group=group, **window)
    if op == "ConvInteger":
        return call(op, Data(image, "uint8"), Data(weight, "uint8"), group=group, **window)
    if op == "DeformConv":
        offsets = [batch, 2 * side * side, *(size - side + 1 for size in space)]
        return call(op, Data(image), Data(weight), offsets, group=group)
    if op == "QLinearConv":
        x, w = (Data(image, "uint8"), *quantization()), (Data(weight, "int8"), f32(1), np.int8(0))
        return call(op, *x, *w, *quantization(), group=group, **window)
    return call(
        op, Data(image), r.choice((Data(weight), np.ones(weight, "f"))), group=group, **window
    )


@recipe("""MatMul Gemm MatMulInteger QLinearMatMul ms.FusedMatMul ms.DynamicQuantizeMatMul
    ms.MatMulIntegerToFloat ms.QGemm ms.MatMulNBits""")
def _product(op, r, count):
    m, k, n = r.sample((count // 256, 256, r.choice((16, 256))), 3)
    k = k // 32 * 32 or 32
    a, b = Data((m, k), "uint8"), Data((k, n), r.choice(("uint8", "int8")))
    quantized = (a, *quantization(), b, *quantization(b.dtype))
    if op == "ms.MatMulNBits":
        sizes = {"K": k, "N": n, "block_size": 32, "accuracy_level": r.choice((0, 4))}
        return call(op, [m, k], Data((n, k // 32, 16), "uint8"), [n, k // 32], **sizes)
    return {
        "MatMul": call(op, [2, m // 2, k], r.choice(([k, n], [2, k, n]))),
        "Gemm": call(op, [k, m], [n, k], transA=1, transB=1),
        "ms.FusedMatMul": call(op, [k, m], [k, n], transA=1),
        "MatMulInteger": call(op, a, b),
        "QLinearMatMul": call(op, *quantized, *quantization()),
        "ms.DynamicQuantizeMatMul": call(op, [m, k], b, f32(0.1)),
        "ms.MatMulIntegerToFloat": call(op, a, b, f32(0.1), f32(0.1)),
        "ms.QGemm": call(op, *quantized, None, *r.choice(((), quantization()))),
    }[op]


@recipe("Einsum")
def _einsum(op, r, count):
    equation = r.choice(
        [
            "ij,jk->ik",
            "bij,bkj->bik",
            "bij,bjk->kib",
            "ibj,jkb->bik",
            "ij,kl,jl->ik",
            "ik,jk,ij->",
            "ijk->kj",
            "ij->ji",
            "iij->ji",
            "ijk,ijk->j",
            "...ij,...jk",
            "ijk,kl->li",
            "i,j,ij->i",
            "bihd,bjhd->bhij",
            "ij,ij,ij->ji",
        ]
    )
    terms = equation.replace("...", "b").partition("->")[0].split(",")
    letters = sorted(set("".join(terms)))
    sizes = dict.fromkeys(letters, 2)
    while max(math.prod(sizes[x] for x in term) for term in (*terms, letters[-2:])) < count // 2:
        if math.prod(sizes.values()) > 16 * count:
            break
        sizes[r.choice(letters)] *= 2
    return call(op, *([sizes[x] for x in term] for term in terms), equation=equation)


@recipe("LSTM GRU RNN ms.DynamicQuantizeLSTM")
def _recurrent(op, r, count):
    gates, (width, hidden) = {"RNN": 1, "GRU": 3}.get(op, 4), r.choices((8, 32, 128), k=2)
    steps = r.choice((1, 16, 512))
    x = [steps, max(1, count // steps // max(width, gates * hidden)), width]
    direction = r.choice(("forward", "reverse", "bidirectional"))
    ways, attributes = 1 + (direction == "bidirectional"), {"direction": direction}
    attributes |= {"hidden_size": hidden, "results": r.randint(1, 2)}
    if op.startswith("ms."):
        weights = (Data((ways, size, 4 * hidden), "int8") for size in (width, hidden))
        scales = (np.ones(ways, "f"), np.zeros(ways, np.int8)) * 2
        return call(op, x, *weights, *[None] * 5, *scales, **attributes)
    return call(op, x, *([ways, gates * hidden, size] for size in (width, hidden)), **attributes)


@recipe("Attention ms.Attention ms.QAttention ms.MultiHeadAttention ms.GroupQueryAttention")
def _attention(op, r, count):
    heads, size, length = r.choice((1, 2, 8)), r.choice((16, 64)), r.choice((16, 256, 1024))
    batch, width = max(1, count // (heads * length * max(length, size))), heads * size
    x, causal, earlier = [batch, length, width], r.randint(0, 1), r.choice((0, 0, length))
    padding = r.choice((None, Data((batch, earlier + length), "int32", 2)))
    past = [batch, heads, earlier, size] if earlier else None
    if op == "Attention":
        mask = r.choice((None, Data((batch, 1, length, earlier + length), "bool")))
        x, named = r.choice(
            ((x, ("q_num_heads", "kv_num_heads")), ([batch, heads, length, size], ()))
        )
        attributes = {"is_causal": causal, "results": 3 if past else 1} | dict.fromkeys(
            named, heads
        )
        return call(op, x, x, x, mask, past, past, **attributes)
    if op == "ms.GroupQueryAttention":
        total = earlier + length
        lengths = np.full(batch := 1 if past else batch, total - 1, np.int32), np.int32(total)
        tables = r.choice(((), ([total, size // 2],) * 2))
        shared, past = [batch, length, size], past and [batch, 1, earlier, size]
        qkv = r.choice(
            (
                ([batch, length, width], shared, shared),
                ([batch, length, width + 2 * size], None, None),
            )
        )
        attributes = {"num_heads": heads, "kv_num_heads": 1, "do_rotary": len(tables) // 2}
        attributes["softcap"] = r.choice((0.0, 30.0))
        return call(op, *qkv, past, past, *lengths, *tables, results=3, **attributes)
    attributes = {"num_heads": heads, "unidirectional": causal}
    if op == "ms.MultiHeadAttention":
        operands = (x, x, x, r.choice((None, [3 * width])), padding, None, past, past)
        return call(op, *operands, results=3 if past else 1, **attributes)
    weight, bias, past = (width, 3 * width), [3 * width], past and [2, *past]
    attributes["results"] = 2 if past else 1
    if op == "ms.Attention":
        return call(op, x, Data(weight), bias, padding, past, **attributes)
    operands = (Data(tuple(x), "uint8"), Data(weight, "int8"), bias, f32(0.1), f32(0.1), padding)
    return call(op, *operands, None, None, past, **attributes)


@recipe("RotaryEmbedding QuantizeLinear DequantizeLinear Cast ms.QLinearSoftmax ms.QLinearAdd")
def _others(op, r, count):
    shape, length = dims(r, count), count // 128
    codes = Data(tuple(shape), "uint8"), *quantization()
    return {
        "RotaryEmbedding": call(op, [1, 2, length, 64], [1, length, 32], [1, length, 32]),
        "QuantizeLinear": call(op, shape, *quantization()),
        "DequantizeLinear": call(op, *codes),
        "Cast": call(op, Data(tuple(shape), r.choice(("float16", "int32"))), to=r.choice((7, 10))),
        "ms.QLinearSoftmax": call(op, *codes, *quantization(), axis=0, opset=13),
        "ms.QLinearAdd": call(op, *codes, *codes, *quantization()),
    }[op]


@recipe("ml.SVMRegressor ml.SVMClassifier ml.TreeEnsembleRegressor ml.TreeEnsembleClassifier")
def _classical(op, r, count):
    size, labels = r.choice((4, 128)), range(r.choice((2, 4)))
    x, ones, zeros, each = [count // max(size, 16), 2], [1.0] * size, [0] * size, [*range(size)]
    if op.startswith("ml.SVM"):
        kernel = {"kernel_type": "RBF", "kernel_params": [1.0, 0, 3], "support_vectors": ones * 2}
        if op == "ml.SVMRegressor":
            return call(op, x, n_supports=size, coefficients=ones, rho=[0.0], **kernel)
        kernel |= {"coefficients": ones * labels[-1], "rho": [0.0] * math.comb(len(labels), 2)}
        shares = [size // len(labels)] * len(labels)
        return call(op, x, results=2, classlabels_ints=labels, vectors_per_class=shares, **kernel)
    kind = "class" if op.endswith("Classifier") else "target"
    trees = {f"nodes_{name}ids": zeros for name in ("node", "feature", "truenode", "falsenode")}
    trees |= {"nodes_treeids": each, "nodes_modes": ["LEAF"] * size, "nodes_values": ones}
    trees |= {f"{kind}_treeids": each, f"{kind}_nodeids": zeros, f"{kind}_weights": ones}
    trees[f"{kind}_ids"] = [index % len(labels) for index in each]
    if kind == "class":
        return call(op, x, results=2, classlabels_int64s=labels, **trees)
    return call(op, x, n_targets=len(labels), **trees)


def random_call(op, r, count):
    return RECIPES[op](op, r, count)


def graph_of(calls, r=None):
    """Return a model of the calls, and its feed.

    With `r`, some operands are stored or computed, dims get names, and results may be dropped.
    """
    model, feed, numbers = ModelProto(ir_version=11), {}, np.random.default_rng(0)
    model.opset_import.add(version=21 if {c.op for c in calls} & _OLD else 24)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    model.opset_import.add(domain="com.microsoft", version=1)
    graph = model.graph

    def add(op, inputs, count=1, **attributes):
        names = [f"t{len(graph.node)}_{position}" for position in range(count)]
        prefix, _, op = op.rpartition(".")
        domain = {"": "", "ms": "com.microsoft", "ml": "ai.onnx.ml"}[prefix]
        graph.node.append(helper.make_node(op, inputs, names, domain=domain, **attributes))
        return names

    def operand(given):
        if given is None:
            return ""
        name = f"x{len(feed) + len(graph.initializer)}"
        source = r.choice(("fed", "named", "stored", "computed")) if r else "fed"
        array = given.array(numbers) if isinstance(given, Data) else np.asarray(given)
        if source == "stored" or not isinstance(given, Data):
            graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        feed[name], dtype = array, helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = array.shape if source == "fed" else [f"n{size}" for size in array.shape]
        graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        return add("Abs", [name])[0] if source == "computed" and given.dtype != "bool" else name

    for op, operands, count, attributes in calls:
        inputs = [*map(operand, operands)]
        while not inputs[-1]:
            inputs.pop()
        for name in add(op, inputs, count, **attributes):
            graph.output.add(name=add("Size", [name])[0] if r and r.random() < 0.3 else name)
    return model, feed


def random_heavy_graph(r):
    """Return a model whose tensors have tens of MiB, its feed, and its calls."""
    while True:
        families = r.sample([*dict.fromkeys(RECIPES.values())], r.randint(1, 3))
        ops = {r.choice([op for op in RECIPES if RECIPES[op] is family]) for family in families}
        if not (ops & _OLD and ops & _NEW):
            calls = [random_call(op, r, r.choice((2, 4, 8)) << 20) for op in sorted(ops)]
            return *graph_of(calls, r), calls

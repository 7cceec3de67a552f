"""Single nodes of onnxruntime's own ops, in the forms that its kernels for the CPU take."""

from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxopt.ir.schemas import SIMPLIFIED_NORM
from tests.ops.test_axes import positive, whole
from tests.support import f32, i64, rand

X, SCALE, ZERO = (3, 4, 16), f32(0.05), np.array(5, np.uint8)


class Case(NamedTuple):
    op: str
    arrays: list[Any]
    attributes: dict[str, Any]
    results: str  # "y" for each with a known shape, "?" for one without, "-" for one left out
    lanes: int  # how many axes must go row by row

    def model(self, arrays=None, symbolic=()):
        """The operands at the positions `symbolic` are inputs, each dim with its own name."""
        arrays = self.arrays if arrays is None else arrays
        names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
        results = ["" if mark == "-" else f"y{i}" for i, mark in enumerate(self.results)]
        domain = "" if self.op == SIMPLIFIED_NORM else "com.microsoft"
        node = helper.make_node(self.op, names, results, domain=domain, **self.attributes)
        graph = helper.make_graph([node], "g", [], [])
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in results if name)
        for i, (name, x) in enumerate(zip(names, arrays, strict=True)):
            if name and i in symbolic:
                dtype = helper.np_dtype_to_tensor_dtype(x.dtype)
                shape = [f"{name}_{axis}" for axis in range(x.ndim)]
                graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
            elif name:
                graph.initializer.append(numpy_helper.from_array(x, name))
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def case(op, *operands, results="y", lanes, **attributes):
    """A tuple stands for floats of that shape."""
    arrays = [rand(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(operands)]
    return Case(op, arrays, attributes, results, lanes)


def i32(value):
    return np.array(value, np.int32)


def octets(*shape):
    return whole(*shape, below=100)


def products():
    packed = {"K": 16, "N": 6, "block_size": 16}
    weight = octets(6, 1, 8), positive(6, 1)
    for shape in (X, (4, 16), (16,), (3, 4, 5, 16)):
        yield case("MatMulNBits", shape, *weight, **packed, bits=4, lanes=len(shape) - 1)
    yield case("MatMulNBits", X, *weight, octets(6, 1), None, (6,), **packed, lanes=2)
    yield case("MatMulNBits", X, *weight, **packed, accuracy_level=1, lanes=2)
    yield case("MatMulNBits", X, octets(6, 1, 16), positive(6), **packed, bits=8, lanes=2)
    yield case("MatMulBnb4", X, octets(48), positive(6), **packed, quant_type=1, lanes=2)
    for a, b, count, flags in (
        (X, (16, 6), 3, ""),
        (X, (16,), 2, ""),
        ((16,), (3, 16, 5), 0, ""),
        ((3, 16, 4), (1, 6, 16), 3, "transA transB"),
        ((4, 3, 16), (16, 3, 6), 3, "transBatchA transBatchB"),
        ((16, 3, 5, 4), (3, 5, 16, 6), 4, "transA transBatchA"),
        ((3, 5, 4, 16), (6, 3, 5, 16), 4, "transB transBatchB"),
    ):
        yield case("FusedMatMul", a, b, alpha=0.5, lanes=count, **dict.fromkeys(flags.split(), 1))
    yield case("FusedGemm", (3, 4), (4, 5), activation="Relu", lanes=2)
    yield case("FusedGemm", (4, 3), (5, 4), (5,), activation="Tanh", transA=1, transB=1, lanes=2)
    image, relu = (3, 4, 5, 6), {"activation": "Relu"}
    yield case("FusedConv", image, (5, 4, 3, 3), (5,), strides=[2, 1], **relu, lanes=2)
    yield case("FusedConv", image, (5, 4, 1, 1), (5,), (3, 5, 5, 6), **relu, lanes=4)
    yield case("FusedConv", image, (4, 2, 3, 3), group=2, pads=[1] * 4, **relu, lanes=1)


def quantized_products():
    a, b, columns = octets(*X), octets(16, 6), (positive(6), whole(6))
    yield case("DynamicQuantizeMatMul", X, b, SCALE, lanes=1)
    yield case("DynamicQuantizeMatMul", X, b, *columns, (6,), lanes=1)
    yield case("MatMulIntegerToFloat", a, b, SCALE, SCALE, lanes=3)
    yield case("MatMulIntegerToFloat", a, b, SCALE, columns[0], ZERO, columns[1], (6,), lanes=3)
    yield case("MatMulIntegerToFloat", a, b, positive(3, 4, 1), SCALE, lanes=0)
    first = octets(4, 16), SCALE, ZERO
    yield case("QGemm", *first, b, SCALE, ZERO, lanes=2)
    yield case("QGemm", *first, b.T, *columns, i32(whole(6)), f32(99), ZERO, transB=1, lanes=2)
    for count, direction in ((1, "forward"), (2, "bidirectional")):
        weights = octets(count, 16, 20), octets(count, 5, 20)
        scales = [positive(count) / 99, whole(count)] * 2
        operands = X, *weights, *[None] * 5, *scales
        options = {"hidden_size": 5, "direction": direction}
        yield case("DynamicQuantizeLSTM", *operands, results="yyy", **options, lanes=0)
    ids = whole(3, 4, dtype=np.int64, below=5)
    for bits in (2, 4, 8):
        table = octets(5, 4 * bits), ids, positive(5, 2)
        yield case("GatherBlockQuantized", *table, bits=bits, block_size=16, lanes=2)
    nibbles = whole(32, 5, below=8).astype(helper.tensor_dtype_to_np_dtype(TensorProto.INT4))
    axes = {"gather_axis": -1, "quantize_axis": 0, "block_size": 16}
    yield case("GatherBlockQuantized", nibbles, ids, positive(2, 5), **axes, lanes=2)


def linear():
    x, scaled = (octets(*X), SCALE, ZERO), (f32(0.2), ZERO)
    for op in ("QLinearAdd", "QLinearMul"):
        yield case(op, *x, octets(4, 1), *scaled, *scaled, lanes=3)
        yield case(op, octets(16), *scaled, *x, *scaled, lanes=3)
    yield case("QLinearSigmoid", *x, f32(0.01), None, lanes=3)
    yield case("QLinearLeakyRelu", *x, *scaled, alpha=0.5, lanes=3)
    for opset, count in ((11, 1), (13, 2)):
        yield case("QLinearSoftmax", *x, f32(1 / 256), ZERO, axis=1, opset=opset, lanes=count)
        yield case("QLinearSoftmax", *x, f32(1 / 256), ZERO, opset=opset, lanes=2)
    yield case("QLinearConcat", *scaled, *x, octets(3, 5, 16), *scaled, axis=-2, lanes=2)
    condition = whole(4, 1, below=2, dtype=bool)
    yield case("QLinearWhere", condition, *x, octets(16), *scaled, *scaled, lanes=3)
    image = octets(3, 5, 7, 4), SCALE, ZERO, *scaled
    for last in (0, 1):
        yield case("QLinearGlobalAveragePool", *image, channels_last=last, lanes=2)
        for window in (
            {"strides": [2, 2], "pads": [1, 0, 1, 0]},
            {"strides": [2, 2], "ceil_mode": 1},
            {"strides": [3, 3], "pads": [1, 1, 1, 1], "ceil_mode": 1},
            {"strides": [2, 3], "auto_pad": "SAME_UPPER"},
        ):
            options = {"kernel_shape": [2, 2], "channels_last": last, **window}
            yield case("QLinearAveragePool", *image, **options, lanes=2)
    for op, x in (("QuantizeLinear", X), ("DequantizeLinear", octets(*X))):
        yield case(op, x, SCALE, lanes=3)
        yield case(op, x, positive(16), whole(16), axis=-1, lanes=3)
        yield case(op, x, positive(4), whole(4), lanes=3)
    yield case("QuantizeLinear", X, SCALE, np.array(3, np.int16), lanes=3)


def normalizations():
    yield case("Gelu", X, lanes=3)
    yield case("QuickGelu", X, alpha=1.0, lanes=3)
    yield case("FastGelu", X, lanes=3)
    for op in ("BiasGelu", "FastGelu"):
        yield case(op, X, (16,), lanes=3)
    yield case(SIMPLIFIED_NORM, X, (16,), results="y?", lanes=0)
    yield case(SIMPLIFIED_NORM, X, (16,), lanes=2)
    yield case(SIMPLIFIED_NORM, X, (4, 16), axis=1, stash_type=1, lanes=1)
    for op in ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"):
        for skip in (X, (1, 4, 16), (4, 16)):
            yield case(op, X, skip, (16,), (16,), results="y--y", lanes=2)
        yield case(op, (6, 4, 16), X, (16,), lanes=1)
        yield case(op, (4, 16), (4, 16), (16,), epsilon=0.1, lanes=1)
    ids, mask = whole(3, 4, dtype=np.int32), i32([[1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 0, 0]])
    tables, affine, embed = ((9, 16), (9, 16)), ((16,), (16,)), "EmbedLayerNormalization"
    yield case(embed, ids, None, *tables, None, *affine, results="yy", lanes=1)
    yield case(embed, ids, ids % 2, *tables, (2, 16), *affine, mask, results="yyy", lanes=1)
    for positions in (ids[::-1], ids[:1]):
        yield case(embed, ids, None, *tables, None, *affine, None, positions, results="yy", lanes=1)
    weights = [octets(9, 16)] * 3 + [octets(16)] * 2
    operands = ids, ids % 2, *weights, mask, *[SCALE] * 5, *[ZERO] * 5
    yield case(f"Q{embed}", *operands, results="yy", lanes=1)


def rotations():
    tables, positions = ((9, 4), (9, 4)), whole(3, 4, dtype=np.int64)
    yield case("RotaryEmbedding", X, positions, *tables, lanes=2)
    yield case("RotaryEmbedding", (3, 5, 4, 8), positions, *tables, interleaved=1, lanes=2)
    yield case("RotaryEmbedding", X, i64([2]), *tables, lanes=1)
    partly = {"num_heads": 1, "rotary_embedding_dim": 8}
    yield case("RotaryEmbedding", X, positions, *tables, **partly, lanes=2)


def attentions():
    heads, weights = {"num_heads": 2}, (rand(16, 48) / 4, (48,))
    lengths, mask = i32([2, 4, 3]), i32([[1, 1, 0, 0], [1, 1, 1, 1], [1, 0, 1, 0]])
    square = np.tril(np.ones((3, 4, 4), np.int32))
    for hidden in (None, lengths, mask, mask[:, :1], square):
        yield case("Attention", X, *weights, hidden, **heads, lanes=1)
    yield case("Attention", X, *weights, i32([2, 4, 3, 0, 1, 1]), **heads, lanes=0)
    for bias in ((3, 2, 4, 4), (1, 1, 4, 4)):
        yield case("Attention", X, *weights, None, None, bias, **heads, lanes=1)
    yield case("Attention", X, (16, 40), (40,), **heads, qkv_hidden_sizes=[8, 8, 24], lanes=1)
    past, cached = (2, 3, 2, 5, 8), {"results": "yy", "unidirectional": 1, **heads}
    yield case("Attention", X, *weights, None, past, **cached, lanes=1)
    yield case("Attention", X, *weights, **cached, lanes=1)
    quantized = octets(*X), octets(16, 48), (48,), f32(0.01), f32(0.01)
    yield case("QAttention", *quantized, mask, ZERO, ZERO, **heads, lanes=1)
    yield case("QAttention", *quantized, None, None, None, past, **cached, lanes=1)

    op, keys, split = "MultiHeadAttention", (3, 4, 16), (3, 2, 6, 8)
    query = 3, 5, 16
    for hidden in (None, lengths, mask, np.tril(np.ones((3, 5, 4), np.int32))):
        yield case(op, query, keys, keys, (48,), hidden, **heads, lanes=2)
    yield case(op, query, keys, (3, 4, 24), None, None, (1, 2, 5, 4), **heads, lanes=2)
    yield case(op, query, split, split, **heads, results="yyy", lanes=2)
    yield case(op, X, X, X, **heads, unidirectional=1, results="yyy", lanes=1)
    yield case(op, X, X, X, None, None, None, split, split, **heads, results="yyy", lanes=1)


def grouped():
    op, heads = "GroupQueryAttention", {"num_heads": 4, "kv_num_heads": 2, "results": "yyy"}
    prompt, step = ([(3, n, 64), (3, n, 32), (3, n, 32)] for n in (4, 1))
    for operands, past, total in ((prompt, None, 4), (prompt, 0, 4), (step, 5, 6), (step, 9, 6)):
        cache = [None if past is None else (3, 2, past, 16)] * 2
        yield case(op, *operands, *cache, i32([total - 1] * 3), i32(total), **heads, lanes=0)
    cached = (3, 2, 5, 16), (3, 2, 5, 16), i32([5, 3, 4]), i32([6])
    yield case(op, (3, 1, 128), None, None, *cached, (9, 8), (9, 8), do_rotary=1, **heads, lanes=0)
    window = {"local_window_size": 3, "sliding_window_cache": 1}
    yield case(op, *step, *cached[:2], i32([4] * 3), i32(5), **window, **heads, lanes=0)


TOPICS = products, quantized_products, linear, normalizations, rotations, attentions, grouped
CASES = [each for topic in TOPICS for each in topic()]

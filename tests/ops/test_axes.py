"""onnxruntime bears out each axis map: to select in the operands is to select in the results."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxopt.analysis.demand import lanes
from onnxopt.analysis.inference import infer_model
from onnxopt.ops import groups
from onnxopt.ops.info import Flow
from onnxopt.ops.table import find_info
from onnxopt.storage.reader import read_model
from tests.support import I64_MAX, assert_same, f32, i64, rand, session

X, IMAGE, HEADS = (3, 4, 5), (3, 4, 5, 6), (3, 4, 5, 8)
PICKED = [-1, 1]  # fewer indices, in another order


def case(op, *operands, opset=18, results=1, lanes=None, **attributes):
    """A tuple stands for floats of that shape. `lanes` is how many axes must go row by row."""
    arrays = [rand(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(operands)]
    return pytest.param(op, arrays, attributes, opset, results, lanes, id=f"{op}-{opset}")


def whole(*shape, dtype=np.uint8, below=9):
    return np.random.default_rng(shape).integers(0, below, shape).astype(dtype)


def positive(*shape):
    return np.abs(rand(*shape)) + f32(0.5)


def elementwise():
    for op in sorted(groups.UNARY | groups.BROADCASTING):
        dtype = bool if op in ("And", "Not", "Or", "Xor") else np.uint8 if "Bit" in op else None
        shapes = [X] if op in groups.UNARY else [(3, 1, 5), (4, 1)]
        operands = [whole(*x, below=2, dtype=dtype) if dtype else positive(*x) for x in shapes]
        attributes = {"BitShift": {"direction": "LEFT"}, "Mod": {"fmod": 1}}.get(op, {})
        condition = [whole(5, below=2, dtype=bool)] * (op == "Where")
        opset = 24 if op == "Swish" else 20
        yield case(op, *condition, *operands, opset=opset, lanes=3, **attributes)
    yield case("Sum", X, (5,), (), (4, 1), opset=8, lanes=3)
    yield case("Cast", X, to=onnx.TensorProto.DOUBLE, lanes=3)
    yield case("Clip", X, None, f32(0.5), lanes=3)
    yield case("Clip", X, opset=9, min=0.0, lanes=3)
    yield case("Identity", X, lanes=3)
    yield case("PRelu", X, (4, 1), lanes=3)


def layout():
    yield case("Transpose", X, lanes=3)
    yield case("Transpose", X, perm=[1, 2, 0], lanes=3)
    yield case("Expand", X, i64([1, 1]), lanes=3)
    yield case("Tile", X, i64([1, 2, 1]), lanes=2)
    yield case("Pad", X, opset=9, pads=[0, 1, 0, 0, 0, 0], lanes=2)
    yield case("Pad", X, i64([0, 1, 0, 0, -1, 0]), lanes=2)
    yield case("Pad", X, i64([0, 0, 1, 0]), None, i64([-1, 0]), mode="reflect", lanes=2)
    yield case("Slice", X, opset=9, starts=[1], ends=[3], lanes=2)
    yield case("Slice", X, i64([-1]), i64([-I64_MAX]), i64([-2]), i64([-1]), lanes=2)
    yield case("Split", X, i64([2, 3]), axis=-1, results=2, lanes=2)
    yield case("Split", (4, 3), opset=11, results=2, lanes=1)
    yield case("TopK", X, i64([3]), results=2, lanes=2)
    yield case("TopK", X, opset=9, k=3, axis=0, results=2, lanes=2)
    yield case("Concat", X, (3, 2, 5), X, axis=-2, lanes=2)
    for axis in (0, 1, -1):
        for indices in (i64(1), i64([2, 0, 1]), whole(4, 3, dtype=np.int64, below=3)):
            yield case("Gather", X, indices, axis=axis, lanes=2 + indices.ndim)
    yield case("GatherElements", X, whole(3, 6, 5, dtype=np.int64, below=4), axis=-2, lanes=3)
    yield case("GatherElements", X, whole(3, 3, 5, dtype=np.int64, below=5), axis=2, lanes=2)


def mixing():
    for op in sorted(groups.REDUCTIONS):
        yield case(op, positive(*X), i64([-2]), keepdims=0, lanes=2)
        yield case(op, positive(*X), opset=11, axes=[2, 0], lanes=1)
    yield case("ReduceSum", X, lanes=0)
    yield case("ReduceSum", X, noop_with_empty_axes=1, lanes=3)
    for op in ("ArgMax", "ArgMin"):
        yield case(op, X, lanes=2)
        yield case(op, X, axis=-2, keepdims=0, lanes=2)
    for op in ("Hardmax", "LogSoftmax", "Softmax"):
        yield case(op, X, lanes=2)
        yield case(op, X, axis=1, lanes=2)
        yield case(op, X, opset=11, lanes=1)
        yield case(op, X, opset=11, axis=-1, lanes=2)
    yield case("LpNormalization", X, lanes=2)
    yield case("LpNormalization", X, opset=9, axis=0, p=1, lanes=2)
    for op in ("LayerNormalization", "RMSNormalization"):
        yield case(op, X, (5,), opset=23, lanes=2)
        yield case(op, X, (4, 5), opset=23, axis=1, lanes=1)
        yield case(op, X, (3, 1, 5), opset=23, lanes=2)
    yield case("LayerNormalization", X, (5,), (1, 4, 5), results=3, lanes=2)
    yield case("CumSum", X, i64(-2), reverse=1, lanes=2)
    yield case("CumSum", X, i64([0]), opset=11, exclusive=1, lanes=2)
    statistics = (4,), (4,), (4,), positive(4)
    yield case("BatchNormalization", X, *statistics, lanes=3)
    yield case("BatchNormalization", X, *statistics, training_mode=1, results=3, lanes=0)
    yield case("BatchNormalization", X, *[positive(4, 5)] * 4, opset=7, spatial=0, lanes=0)
    yield case("InstanceNormalization", X, (4,), (4,), lanes=1)
    yield case("GroupNormalization", X, (4,), (4,), num_groups=2, opset=21, lanes=1)


def windows():
    for op in sorted(groups.POOLS):
        yield case(op, IMAGE, kernel_shape=[1, 3], pads=[0, 1, 0, 1], lanes=3)
        yield case(op, IMAGE, kernel_shape=[1, 1], strides=[2, 1], lanes=3)
        yield case(op, X, kernel_shape=[2], auto_pad="SAME_UPPER", opset=11, lanes=2)
    yield case("MaxPool", X, kernel_shape=[1], results=2, lanes=0)
    for op in ("GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool"):
        yield case(op, IMAGE, lanes=2)
    yield case("Conv", IMAGE, (5, 4, 1, 3), (5,), pads=[0, 2, 0, 0], lanes=3)
    yield case("Conv", X, (4, 2, 1), group=2, dilations=[2], lanes=2)
    yield case("Conv", X, (3, 4, 1), strides=[2], pads=[2, 2], lanes=2)
    yield case("Conv", X, (3, 4, 3), auto_pad="SAME_LOWER", lanes=2)
    yield case("ConvInteger", whole(*IMAGE), whole(3, 4, 3, 1), whole(), lanes=2)


def products():
    for a, b, count in (
        (X, (5, 6), 3),
        ((3, 1, 4, 5), (6, 5, 3), 4),
        ((4, 5), (3, 5, 6), 3),
        (X, (5,), 2),
        ((4,), X, 0),
    ):
        yield case("MatMul", a, b, lanes=count)
    a, b, scale = whole(*X), whole(5, 6), f32(0.5)
    yield case("MatMulInteger", a, b, whole(), whole(6), lanes=3)
    yield case("MatMulInteger", a, whole(3, 5, 6), whole(), whole(3, 1, 6), lanes=0)
    for form in ((), (6,)):
        scaled = b, f32(positive(*form)), whole(*form)
        yield case("QLinearMatMul", a, scale, whole(), *scaled, scale, whole(), lanes=3)
    yield case("Gemm", (3, 4), (4, 5), lanes=2)
    yield case("Gemm", (4, 3), (4, 5), (3, 1), transA=1, beta=2.0, lanes=2)
    yield case("Gemm", (3, 4), (5, 4), (5,), transB=1, opset=9, lanes=2)
    yield case("Einsum", X, (3, 6, 5), equation="bqd, bkd -> kbq", lanes=3)
    yield case("Einsum", IMAGE, (1, 4, 6, 3), equation="...ij,...jk->...ik", lanes=4)
    yield case("Einsum", IMAGE, equation="i...j->j...", lanes=3)
    yield case("Einsum", (3, 4, 4), equation="bii->bi", lanes=1)
    yield case("Einsum", (3, 4), (4, 5), equation="ij,jk", lanes=2)


def quantization():
    for op, x in (("QuantizeLinear", X), ("DequantizeLinear", whole(*X))):
        yield case(op, x, f32(0.1), whole(), opset=10, lanes=3)
        yield case(op, x, f32([0.1]), lanes=3)
        yield case(op, x, positive(4), whole(4), lanes=3)
        yield case(op, x, positive(5), axis=-1, lanes=3)
        yield case(op, x, positive(3, 2, 5), whole(3, 2, 5), block_size=2, opset=21, lanes=0)
    yield case("DynamicQuantizeLinear", X, results=3, lanes=0)


def attention():
    rotary, positions = {"opset": 23, "lanes": 2}, whole(3, 5, dtype=np.int64)
    yield case("RotaryEmbedding", HEADS, (3, 5, 4), (3, 5, 4), **rotary)
    yield case("RotaryEmbedding", HEADS, (9, 4), (9, 4), positions, interleaved=1, **rotary)
    yield case("RotaryEmbedding", (3, 5, 16), (9, 4), (9, 4), positions, num_heads=2, **rotary)
    keys, past = (3, 2, 6, 8), (3, 2, 4, 8)
    for mask in (None, (5, 6), (4, 5, 6), (3, 1, 5, 6), whole(3, 4, 5, 6, dtype=bool)):
        yield case("Attention", HEADS, keys, keys, mask, opset=23, softcap=2.0, lanes=2)
    flat = {"q_num_heads": 2, "kv_num_heads": 2, "opset": 23}
    yield case("Attention", (3, 5, 8), (3, 6, 8), (3, 6, 8), (3, 1, 5, 6), lanes=2, **flat)
    yield case("Attention", HEADS, keys, keys, (5, 10), past, past, results=3, opset=23, lanes=2)
    yield case("Attention", HEADS, keys, keys, is_causal=1, opset=23, lanes=1)
    yield case("Attention", HEADS, keys, keys, is_causal=0, opset=23, lanes=2)
    yield case("Attention", HEADS, keys, keys, None, None, None, i64([3, 4, 5]), opset=24, lanes=0)


TOPICS = elementwise, layout, mixing, windows, products, quantization, attention
CASES = [each for topic in TOPICS for each in topic()]


def single_node(op, arrays, attributes, opset, results):
    names = ["" if array is None else f"x{i}" for i, array in enumerate(arrays)]
    node = helper.make_node(op, names, [f"y{i}" for i in range(results)], **attributes)
    weights = [numpy_helper.from_array(x, n) for x, n in zip(arrays, names, strict=True) if n]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output]
    graph = helper.make_graph([node], "g", [], outputs, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)


def row_wise_lanes(original):
    ir, _ = read_model(original)
    infer_model(ir)
    (node,) = ir.graph.nodes()

    def is_row_wise(lane):
        sizes = {node.operand(position).shape[axis] for position, axis in lane.operands.items()}
        is_uncropped = lane.flow is Flow.CROPPED and len(sizes) == 1
        return is_uncropped or lane.flow in (Flow.ROWS, Flow.BROADCAST)

    return [*filter(is_row_wise, lanes(node))]


def selected(arrays, axes):
    """An axis of size 1 is broadcast, and so stays."""
    return [
        x.take(PICKED, axes[i]) if i in axes and x.shape[axes[i]] != 1 else x
        for i, x in enumerate(arrays)
    ]


@pytest.mark.parametrize(("op", "arrays", "attributes", "opset", "results", "count"), CASES)
def test_selecting_commutes_with_the_node(op, arrays, attributes, opset, results, count):
    def run(operands):
        return session(single_node(op, operands, attributes, opset, results)).run(None, {})

    found = row_wise_lanes(single_node(op, arrays, attributes, opset, results))
    everything = run(arrays)
    for lane in found:
        assert_same(selected(everything, lane.results), run(selected(arrays, lane.operands)))
    assert len(found) == count


@pytest.mark.parametrize("side", ["left_window_size", "right_window_size"])
@pytest.mark.parametrize(("size", "count"), [(-1, 2), (0, 1), (2, 1)])
def test_a_window_ties_queries_to_their_positions(side, size, count):
    windowed = single_node("Attention", [rand(*HEADS)] * 3, {side: size}, 25, 1)
    assert len(row_wise_lanes(windowed)) == count


def test_every_op_with_a_map_is_in_the_table():
    schemas = (x for x in onnx.defs.get_all_schemas() if not x.domain)
    mapped = {x.name for x in schemas if find_info(x.name, x.since_version).axes}
    assert mapped == {each.values[0] for each in CASES}

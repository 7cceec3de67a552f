"""Passes, slices and the runner work through onnxruntime's own ops, and break none."""

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.passes.slicing import planning
from tests.ops.microsoft.cases import CASES, i32, octets, positive
from tests.rules.harness import parse
from tests.support import assert_same, i64, ops, optimized, plain_session, rand, runner, session

pytestmark = pytest.mark.sampled(7)

each_case = pytest.mark.parametrize("each", CASES, ids=lambda each: each.op)
PACKED = {"w": octets(32, 2, 8), "scales": positive(32, 2) / 20}
PRODUCT = "com.microsoft.MatMulNBits<K=32, N=32, block_size=16>"


def fed(each):
    """The case with its first operand as an input of a fixed shape, and the feed for it."""
    original = each.model(symbolic=[0])
    for dim, size in zip(
        original.graph.input[0].type.tensor_type.shape.dim, each.arrays[0].shape, strict=True
    ):
        dim.dim_value = size
    return original, {"x0": each.arrays[0]}


def assert_agree(original, result, feed):
    expected = session(original).run(None, feed)
    for loaded in (session(result), plain_session(result), runner(result)):
        assert_same(expected, loaded.run(None, feed))


@each_case
def test_a_node_of_constants_stays_as_it_is(each):
    original = each.model()
    result = optimized(original)
    (before,), (after,) = original.graph.node, result.graph.node
    assert [*map(bool, after.input)] == [*map(bool, before.input)]
    assert after.attribute == before.attribute and after.output == before.output
    assert_agree(original, result, {})


@pytest.mark.parametrize(
    "each",
    [x for x in CASES if x.arrays[0].ndim and x.arrays[0].dtype.kind in "biuf"],
    ids=lambda each: each.op,
)
def test_a_slice_of_any_axis_moves_without_harm(each, monkeypatch):
    monkeypatch.setattr(planning, "_NODE_COST", 0)
    monkeypatch.setattr(planning, "_arithmetic", lambda _: 1 << 20)
    (whole, feed), moved = fed(each), 0
    del whole.graph.output[1:]
    (expected,) = session(whole).run(None, feed)
    for axis in range(expected.ndim):
        result = optimized(whole, slice_output={"y0": (*[slice(None)] * axis, slice(-1, None))})
        for loaded in (session(result), plain_session(result)):
            assert_same([expected.take([-1], axis)], loaded.run(None, feed))
        (node,) = (node for node in result.graph.node if node.op_type == each.op)
        assert [*map(bool, node.output)] == [mark != "-" for mark in each.results]
        moved += expected.shape[axis] > 1 and result.graph.node[-1] == node
    assert moved == each.lanes


def test_equal_nodes_are_computed_once_and_their_shapes_are_known():
    body = f"""a = {PRODUCT}(x, w, scales)  b = {PRODUCT}(x, w, scales)
        c = SimplifiedLayerNormalization(a, W32)  d = SimplifiedLayerNormalization(b, W32)
        y = Add(c, d)  y2 = Shape<start=2>(d)"""
    original = parse("float[B,S,32] x", body, **PACKED)
    result = optimized(original)
    assert ops(result) == {"MatMulNBits": 1, "SimplifiedLayerNormalization": 1, "Add": 1}
    assert_agree(original, result, {"x": rand(2, 3, 32)})


def test_quantizers_stay_around_their_op():
    body = """q = com.microsoft.QuantizeLinear(x, 0.1)  d = com.microsoft.DequantizeLinear(q, 0.1)
        e = com.microsoft.DequantizeLinear(q, 0.1)  y = Mul(d, 1.0)  y2 = Neg(e)"""
    original = parse("float[N] x", body)
    assert ops(optimized(original)) == ops(original)


def test_a_tied_weight_still_reaches_its_kernel():
    table = octets(128, 96)
    body = """y = com.microsoft.DynamicQuantizeMatMul(x, w, 0.1)
        y2 = com.microsoft.DynamicQuantizeMatMul(y, t, 0.1)"""
    original = parse("float[N,128] x", body, w=table, t=table.T.copy())
    assert_agree(original, optimized(original), {"x": rand(2, 128)})


def test_indices_of_any_number_stay_behind_a_rotation():
    body = """p = MatMul(x, W64x64)  r = com.microsoft.RotaryEmbedding(p, at, W128x8a, W128x8b)
        y = Gather<axis=1>(r, picks)"""
    original = parse("float[1,128,64] x, int64[1,128] at, int64[K] picks", body)
    feed = {"x": rand(1, 128, 64), "at": i64([range(128)]), "picks": i64([3] * 200)}
    assert_agree(original, optimized(original), feed)


def decoder(lengths_are_inputs=False, product=PRODUCT):
    """One layer as onnxruntime's model builder writes it, with a cache of an open head size."""
    inputs = "int64[B,S] ids, float[B,1,P,D] k0, float[B,1,P,D] v0, "
    inputs += "int32[B] last, int32 total" if lengths_are_inputs else "int64[B,T] attention_mask"
    lengths = """count = ReduceSum<keepdims=0>(attention_mask, [1])  less = Sub(count, 1)
        last = Cast<to=6>(less)  sizes = Shape(attention_mask)  size = Gather(sizes, 1)
        total = Cast<to=6>(size)"""
    body = f"""{"" if lengths_are_inputs else lengths}
        e = Gather(W50x32, ids)  n = SimplifiedLayerNormalization(e, W32)  p = MatMul(n, W32x64)
        parts = Constant<value_ints=[32, 16, 16]>()  q, k, v = Split<axis=-1>(p, parts)
        a, y2, y3 = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1, scale=0.01>(
            q, k, v, k0, v0, last, total)
        o = {product}(a, w, scales)
        h, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization(o, e, W32a)
        g = {product}(h, w, scales)  f = com.microsoft.FastGelu(g)  y = Add(f, sum)"""
    return parse(inputs, body, **PACKED)


@pytest.mark.parametrize("lengths_are_inputs", [False, True])
def test_the_check_fills_the_cache_of_a_decoder(lengths_are_inputs):
    original = decoder(lengths_are_inputs)
    forgetful = onnx.ModelProto.FromString(original.SerializeToString())
    (node,) = (node for node in forgetful.graph.node if "k0" in node.input)
    node.input[3:5] = "v0", "k0"
    check = onnxopt.optimize(original).report["verification"]
    assert check["verdict"] == "agree" and "steps" in check["detail"]
    assert onnxopt.verify(original, forgetful).verdict == "differ"


def test_a_slice_moves_up_to_the_attention_of_a_decoder():
    result = optimized(original := decoder(), slice_output="y[:, -1:]")
    assert result.graph.node[-1].op_type == "Add" and ops(result)["Slice"] == 2
    past = rand(1, 1, 2, 16)
    feed = {"ids": i64([[1, 2, 3]]), "attention_mask": i64([[1] * 5]), "k0": past, "v0": -past}
    y, *caches = session(original).run(None, feed)
    assert_same([y[:, -1:], *caches], plain_session(result).run(None, feed))


@pytest.mark.parametrize(("past", "present"), [(5, 6), (16, 16)])
def test_a_decoder_becomes_static_with_a_growing_or_a_shared_cache(past, present):
    sizes = {"B": 1, "S": 1, "P": past, "D": 16, "T": 6}
    result = optimized(original := decoder(), dim=sizes, require_static=True)
    assert result.graph.output[1].type.tensor_type.shape.dim[2].dim_value == present
    cache = rand(1, 1, past, 16)
    feed = {"ids": i64([[7]]), "attention_mask": i64([[1] * 6]), "k0": cache, "v0": -cache}
    assert_agree(original, result, feed)


def test_past_and_present_may_still_share_a_buffer():
    result, found = optimized(original := decoder(True)), []
    for loaded in map(plain_session, (original, result)):
        caches, binding = [rand(1, 1, 8, 16, seed=seed) for seed in (0, 1)], loaded.io_binding()
        for name, x in {"ids": i64([[7]]), "last": i32([5]), "total": i32(6)}.items():
            binding.bind_cpu_input(name, x)
        binding.bind_output("y")
        for past, present, x in zip(("k0", "v0"), ("y2", "y3"), caches, strict=True):
            for bind, name in ((binding.bind_input, past), (binding.bind_output, present)):
                bind(name, "cpu", 0, np.float32, x.shape, x.ctypes.data)
        loaded.run_with_iobinding(binding)
        found.append([binding.get_outputs()[0].numpy(), *caches])
    assert_same(*found)
    assert not np.array_equal(found[1][1], rand(1, 1, 8, 16))


def test_the_check_is_strict_although_products_round_their_inputs():
    original = decoder(product=PRODUCT.replace("<", "<accuracy_level=4, "))
    off = onnx.ModelProto.FromString(original.SerializeToString())
    (scales,) = (tensor for tensor in off.graph.initializer if tensor.name == "scales")
    scales.raw_data = (PACKED["scales"] * np.float32(1.005)).tobytes()
    assert "taken out" in onnxopt.verify(original, original).detail
    assert onnxopt.verify(original, off).verdict == "differ"

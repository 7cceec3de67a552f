"""Sibling bags become one op, which takes in a permute and whose tables can be narrowed."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxopt
from tests.rules.harness import parse
from tests.support import ops, plain_session, weights

pytestmark = pytest.mark.sampled(9)

INPUTS = "int32[3,B] lengths, int64[N] values, float[N] factors"
SPLIT = """wide = Cast<to=7>(lengths)  sizes = ReduceSum<keepdims=0>(wide, [1])
    v0, v1, v2 = Split(values, sizes)  w0, w1, w2 = Split(factors, sizes)"""
AT_ONCE = """sums = CumSum(wide, -1)  padded = Pad(sums, [0, 1, 0, 0])  r0, r1, r2 = Split(padded, [1, 1, 1])
    o0 = Squeeze(r0, [0])  o1 = Squeeze(r1, [0])  o2 = Squeeze(r2, [0])"""
EVENLY = AT_ONCE.replace("Split(padded, [1, 1, 1])", "Split<num_outputs=3>(padded)")
REORDERED = """rows = Gather(wide, [2, 0, 1])  sums = CumSum(rows, 1)  padded = Pad(sums, [0, 1, 0, 0])
    o2 = Gather(padded, 0)  o0 = Gather(padded, 1)  o1 = Gather(padded, 2)"""
BY_KEY = " ".join(
    f"l{k} = Gather(wide, {k})  p{k} = Concat<axis=0>([0], l{k})  o{k} = CumSum(p{k}, 0)"
    for k in range(3)
)
BAGS = """a = Bag(W40x32, v2, o2)  b = Bag<mode="mean">(W40x48, v0, o0)  c = Bag<mode="max">(W40x32, v1, o1)
    y = Concat<axis=1>(a, b, c)"""
WEIGHTED = "a = Bag(W40x32, v2, o2, w2)  b = Bag(W40x48, v0, o0, w0)  y = Concat<axis=1>(a, b)"


def build(body):
    body = body.replace(" Bag", " ai.onnxopt.EmbeddingBag")
    built = parse(INPUTS, body)
    onnxopt.jagged.add_bodies(built)
    return built


def feeds():
    random = np.random.default_rng(0)
    for batch, longest in (0, 1), (1, 5), (2, 1), (20, 6):
        lengths = random.integers(0, longest, (3, batch), np.int32)
        ids = random.integers(0, 40, lengths.sum())
        yield {"lengths": lengths, "values": ids, "factors": random.random(len(ids), np.float32)}


def optimized(original, tolerance=1e-5, **options):
    result = onnxopt.optimize(original, require_verified=True, **options)
    assert not result.report["warnings"]
    before = plain_session(original)
    for after in plain_session(result.model), onnxopt.session(result.model):
        for feed in feeds():
            x, y = before.run(None, feed)[0], after.run(None, feed)[0]
            assert (x.shape, x.dtype) == (y.shape, y.dtype)
            assert np.linalg.norm(x - y) <= tolerance * np.linalg.norm(x)
    return result.model


@pytest.mark.parametrize(
    "offsets", [AT_ONCE, EVENLY, REORDERED, BY_KEY], ids=["all", "even", "reordered", "each"]
)
@pytest.mark.parametrize("bags", [BAGS, WEIGHTED], ids=["modes", "weighted"])
def test_siblings_become_one_op(offsets, bags):
    found = ops(optimized(build(f"{SPLIT} {offsets} {bags}")))
    assert (found["BatchedEmbeddingBag"], found["EmbeddingBag"]) == (1, 0)


@pytest.mark.parametrize(
    "body",
    [
        f"{SPLIT} {AT_ONCE} {WEIGHTED.replace('Bag(', 'Bag<strict=0>(')}",
        f"{SPLIT} {AT_ONCE} {WEIGHTED}  y2 = Neg(a)",
        f"{SPLIT} {AT_ONCE} {WEIGHTED.replace(', w0)', ')')}",
        f"{SPLIT} {AT_ONCE} u = Neg(w2) {WEIGHTED.replace('v0, o0, w0', 'v2, o2, u')}",
        f"{SPLIT} {AT_ONCE.replace('CumSum(', 'CumSum<exclusive=1>(')} {BAGS}",
        f"{SPLIT} half = Div(wide, 2) {AT_ONCE.replace('wide', 'half')} {BAGS}",
    ],
    ids=["lenient", "read twice", "some weights", "two weights", "exclusive", "other lengths"],
)
def test_other_bags_stay(body):
    assert "BatchedEmbeddingBag" not in ops(optimized(build(body)))


def test_the_op_can_be_avoided():
    found = ops(optimized(build(f"{SPLIT} {AT_ONCE} {BAGS}"), avoid_ops="BatchedEmbeddingBag"))
    assert found["EmbeddingBag"] == 3


@pytest.mark.parametrize(("key_count", "permutes"), [(2, 0), (1, 1)])
def test_a_permute_is_absorbed_if_it_moves_the_same_keys(key_count, permutes):
    original = build(f"""l, v, w = ai.onnxopt.JaggedPermute([2, 0], lengths, values, factors)
        flat = Reshape(l, [-1])  padded = Pad(flat, [1, 0])  offsets = CumSum(padded, 0)
        y = ai.onnxopt.BatchedEmbeddingBag<key_count={key_count}, keys=[{key_count - 1}, 0],
            tables=[0, 0], modes=[0, 0], bits=[32]>(v, offsets, w, W40x32)""")
    assert ops(optimized(original))["JaggedPermute"] == permutes


@pytest.mark.parametrize(
    ("options", "tolerance", "dtype", "columns"),
    [
        ({"quantize": "int8"}, 0.01, np.uint8, [36, 52]),
        ({"quantize": "int4"}, 0.15, np.uint8, [20, 28]),
        ({"quantize": "int4", "keep_int8": "W40x48"}, 0.15, np.uint8, [20, 52]),
        ({"quantize": "float16"}, 1e-3, np.float16, [32, 48]),
    ],
)
@pytest.mark.parametrize("skip", [None, "batch_embedding_bags"])
def test_quantized_tables_go_straight_to_the_op(options, tolerance, dtype, columns, skip):
    result = optimized(build(f"{SPLIT} {AT_ONCE} {WEIGHTED}"), tolerance, skip=skip, **options)
    stored = weights(result)
    bags = [node for node in result.graph.node if node.op_type == "BatchedEmbeddingBag"]
    tables = [stored[name] for node in bags for name in node.input[3:]]
    assert sorted((table.shape[1], table.dtype) for table in tables) == [
        (n, dtype) for n in columns
    ]
    assert all(array.size < 100 for array in stored.values() if array.dtype == np.float32)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"float16": True}])
@pytest.mark.parametrize(
    ("name", "widths"),
    [("W400x48", [48]), ("b", [48]), ("bag_b", [48]), ("EmbeddingBag", [32, 48])],
)
def test_a_table_is_kept_by_its_name_or_by_its_bag(options, name, widths):
    original = build(f"{SPLIT} {AT_ONCE} {BAGS}".replace("W40x", "W400x"))
    next(node for node in original.graph.node if node.output == ["b"]).name = "bag_b"
    result = optimized(original, 0.01, keep_float32=name, **options)
    tables = [table for table in weights(result).values() if table.ndim == 2]
    assert ops(result)["BatchedEmbeddingBag"] == 1
    assert sorted(table.shape[1] for table in tables if table.dtype == np.float32) == widths


def test_a_table_too_faint_for_float16_scales_keeps_its_digits():
    original = build(f"{SPLIT} {AT_ONCE} {BAGS}")
    for tensor in (t for t in original.graph.initializer if t.data_type == TensorProto.FLOAT):
        faint = onnx.numpy_helper.to_array(tensor) * np.float32(1e-6)
        tensor.CopyFrom(onnx.numpy_helper.from_array(faint, tensor.name))
    result = onnxopt.optimize(original, quantize="int8", verify=False).model
    x, y = (plain_session(m).run(None, [*feeds()][-1])[0] for m in (original, result))
    assert 0 < np.linalg.norm(x - y) < 0.01 * np.linalg.norm(x)


@pytest.mark.slow
def test_float16_halves_the_tables():
    original = build(f"{SPLIT} {AT_ONCE} {BAGS}".replace("W40x", "W400x"))
    result = optimized(original, 1e-3, float16=True)
    (bag,) = (node for node in result.graph.node if node.op_type == "BatchedEmbeddingBag")
    assert [weights(result)[name].dtype for name in bag.input[3:]] == [np.float16] * 2


@pytest.mark.parametrize(
    ("table", "bits"),
    [
        (np.ones((40, 36), np.float32), 8),
        (np.ones((40, 36), np.uint8), 32),
        (np.ones((40, 2), np.uint8), 4),
        (np.ones(40, np.float16), 16),
    ],
)
def test_a_table_that_belies_its_bits_is_refused(table, bits):
    original = build(f"""y = ai.onnxopt.BatchedEmbeddingBag<key_count=1, keys=[0], tables=[0],
        modes=[0], bits=[{bits}]>(values, [0, 1], factors, W40x32)""")
    (stored,) = (tensor for tensor in original.graph.initializer if tensor.name == "W40x32")
    stored.CopyFrom(onnx.numpy_helper.from_array(table, stored.name))
    with pytest.raises(onnxopt.InputError, match=f"has {bits} bits for table 0, which needs"):
        onnxopt.optimize(original, quantize="int8", verify=False)

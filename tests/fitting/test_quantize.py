"""--quantize: the forms that it writes, and the weights that it must leave alone."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt import InputError
from tests.support import f32, graphs, i64, model, ops, optimized, plain_session, rand, weights

KINDS = ["int8", "int4", "float16"]
ERRORS = {"int8": 0.02, "int4": 0.12, "float16": 1e-3}  # relative, in the Euclidean norm
SIZES = {"int8": 0.33, "int4": 0.22, "float16": 0.53}
every_kind = pytest.mark.parametrize("kind", KINDS)


def error(expected, actual):
    assert (expected.shape, expected.dtype) == (actual.shape, actual.dtype)
    x, y = expected.astype(float), actual.astype(float)
    return np.linalg.norm(x - y) / (np.linalg.norm(x) or 1)


def quantized(original, kind, feeds, **options):
    """The result, which must be valid, and as close as its kind allows with and without fusions."""
    result = optimized(original, quantize=kind, **options)
    onnx.checker.check_model(result, full_check=True)
    before = plain_session(original)
    for after in (plain_session(result), onnxopt.Runner(result, threads=1)):
        for feed in feeds:
            for expected, actual in zip(before.run(None, feed), after.run(None, feed), strict=True):
                assert error(expected, actual) <= ERRORS[kind]
    return result


def large(result):
    """The dtypes of the stored tensors that are more than scales or biases."""
    tensors = (t for graph in graphs(result.graph) for t in graph.initializer)
    return sorted(t.data_type for t in tensors if np.prod(t.dims) > 4000)


def product(k=96, n=128, opset=18):
    return model(
        f"(float[B,S,{k}] x) => (float[B,S,{n}] y) {{ y = MatMul(x, w) }}", opset, w=rand(k, n)
    )


def tied():
    return model(
        """(int64[B,S] ids) => (float[B,S,300] y) {
        e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t) }""",
        table=rand(300, 64),
    )


IDS = [{"ids": i64(ids)} for ids in ([[0, 299, -1], [7, 7, -300]], np.zeros((2, 0)))]


def loaded_ops(result, tmp_path):
    """The ops that onnxruntime runs, after its own fusions."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(tmp_path / "loaded.onnx")
    onnxruntime.InferenceSession(result.SerializeToString(), options, ["CPUExecutionProvider"])
    return set(ops(onnx.load(tmp_path / "loaded.onnx")))


@every_kind
@pytest.mark.parametrize(("k", "n"), [(96, 128), (129, 67), (33, 255), (512, 31)])
def test_a_product_of_any_size(kind, k, n):
    shapes = [(2, 5, k), (1, 1, k), (0, 3, k), (2, 0, k)]
    feeds = [*({"x": rand(*shape)} for shape in shapes), {"x": np.zeros((1, 2, k), np.float32)}]
    assert TensorProto.FLOAT not in large(quantized(product(k, n), kind, feeds))


@every_kind
def test_the_file_shrinks(kind):
    original = product(256, 512)
    assert optimized(original, quantize=kind).ByteSize() < SIZES[kind] * original.ByteSize()


@every_kind
@pytest.mark.parametrize("k", [64, 256])
def test_a_vector_as_the_first_factor(kind, k):
    original = model(f"(float[{k}] x) => (float[80] y) {{ y = MatMul(x, w) }}", w=rand(k, 80))
    assert TensorProto.FLOAT not in large(quantized(original, kind, [{"x": rand(k)}]))


@every_kind
@pytest.mark.parametrize(
    ("attributes", "x", "w", "c"),
    [
        ("", (3, 64), (64, 80), (80,)),
        ("<transB=1>", (3, 64), (80, 64), (1, 80)),
        ("<transA=1, alpha=-0.5, beta=2.0>", (64, 3), (64, 80), (3, 1)),
        ("<transA=1, transB=1, beta=0.0>", (64, 3), (80, 64), ()),
    ],
)
def test_gemm(kind, attributes, x, w, c):
    text = f"(float{list(x)} x) => (float[3,80] y) {{ y = Gemm{attributes}(x, w, c) }}"
    result = quantized(model(text, w=rand(*w), c=rand(*c)), kind, [{"x": rand(*x)}])
    assert TensorProto.FLOAT not in large(result)


@pytest.mark.parametrize(("kind", "kernel"), [("int4", "MatMulNBits"), ("float16", "MatMul")])
def test_standard_ops_reach_one_kernel(kind, kernel, tmp_path):
    result = optimized(product(), quantize=kind)
    assert [entry.domain for entry in result.opset_import] == [""]
    assert loaded_ops(result, tmp_path) == {kernel}


@pytest.mark.parametrize("shape", ["B,S", "2,5"])
def test_int8_products_share_their_input_and_reach_the_fused_kernel(shape, tmp_path):
    text = f"(float[{shape},96] x) => (y, z) {{ y = MatMul(x, v)  z = MatMul(x, w) }}"
    result = optimized(model(text, v=rand(96, 128), w=rand(96, 20)), quantize="int8")
    assert [entry.domain for entry in result.opset_import] == [""]
    assert (ops(result)["QuantizeLinear"], ops(result)["MatMulInteger"]) == (1, 2)
    for each in (result, optimized(result)):
        loaded = loaded_ops(each, tmp_path)
        assert "MatMulIntegerToFloat" in loaded and "MatMulInteger" not in loaded


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("int8", "MatMulIntegerToFloat"), ("int4", "MatMulNBits"), ("float16", "Gemm")],
)
def test_a_tied_table_stays_one_tensor(kind, kernel, tmp_path):
    result = quantized(tied(), kind, IDS)
    assert len(large(result)) == 1 and TensorProto.FLOAT not in large(result)
    assert loaded_ops(result, tmp_path) & {kernel, "MatMul" * (kind == "float16")}


def test_a_tied_table_stays_one_tensor_in_standard_ops():
    result = quantized(tied(), "int4", IDS, avoid_ops="com.microsoft")
    assert len(large(result)) == 1 and result.ByteSize() < 0.25 * tied().ByteSize()
    assert {node.domain for node in result.graph.node} == {""}


def test_the_report_says_what_had_to_change():
    def notes(original, **options):
        return " ".join(
            onnxopt.optimize(original, quantize="int4", verify=False, **options).report["notes"]
        )

    assert "raised the opset from 18 to 21" in notes(product())
    assert "com.microsoft" not in notes(product())
    assert "added the domain com.microsoft" in notes(tied())
    assert "opset" not in notes(tied())
    assert "added the domain com.microsoft" in notes(product(), opset=19)


def test_an_old_opset_is_raised_unless_it_was_chosen():
    assert (
        quantized(product(opset=9), "int8", [{"x": rand(1, 2, 96)}]).opset_import[0].version == 11
    )
    with pytest.raises(InputError, match="needs opset 11 or later"):
        optimized(product(opset=9), quantize="int8", opset=10)


@every_kind
@pytest.mark.parametrize("ids", ["int64", "int32[N]", "int64[A,B,C]"])
def test_a_table_with_ids_of_any_rank(kind, ids):
    table, rank = rand(200, 45), ids.count(",") + ("[" in ids)
    table[0] = 0
    original = model(
        f"({ids} i) => (float{[*'?' * rank, 45]} y) {{ y = Gather(t, i) }}".replace("'", ""),
        t=table,
    )
    some = np.arange(2**rank).reshape((2,) * rank).astype(ids[:5])
    result = quantized(original, kind, [{"i": np.array(some + 5)}])
    assert TensorProto.FLOAT not in large(result)
    assert not plain_session(result).run(None, {"i": np.array(0 * some)})[0].any()


@every_kind
def test_a_vocabulary_with_a_shared_offset_and_uneven_features(kind):
    table = (rand(1100, 64) + 3 * rand(64)) * np.exp(rand(64, seed=1) / 2)
    original = model(
        """(int64[B,S] ids) => (float[B,S,64] e, float[B,S,1100] y) {
        e = Gather(table, ids)  h = Tanh(e)  t = Transpose(table)  y = MatMul(h, t) }""",
        table=table,
    )
    result = quantized(original, kind, IDS)
    # What tells the words apart is only a part of each row, and must be as exact as a whole one.
    rows = plain_session(result).run(["e"], {"ids": np.arange(1100)[None]})[0][0]
    assert error(table - table.mean(0), rows - table.mean(0)) < 2 * ERRORS[kind]


@every_kind
def test_subgraphs_and_a_weight_that_both_branches_read(kind):
    original = model(
        """(bool c, float[N,64] x) => (float[N,80] y) { y = If(c) <
        then_branch = a () => (float[N,80] p) { p = MatMul(x, shared) },
        else_branch = b () => (float[N,80] q) { h = MatMul(x, own)  t = Tanh(h)  q = MatMul(t, shared) } > }""",
        shared=rand(64, 80),
    )
    original.graph.node[0].attribute[1].g.initializer.append(
        onnx.numpy_helper.from_array(rand(64, 64) / 32, "own")
    )
    feeds = [{"c": np.array(c), "x": rand(3, 64)} for c in (True, False)]
    result = optimized(original, quantize=kind)
    assert len(large(result)) <= 2 and TensorProto.FLOAT not in large(result)
    for feed in feeds:
        expected, actual = (plain_session(m).run(None, feed)[0] for m in (original, result))
        assert 0 < error(expected, actual) < 2 * ERRORS[kind]


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_a_float16_model(kind):
    original = model(
        "(float16[N,64] x) => (float16[N,80] y) { y = MatMul(x, w) }",
        w=rand(64, 80).astype(np.float16),
    )
    result = quantized(original, kind, [{"x": rand(3, 64).astype(np.float16)}])
    assert TensorProto.FLOAT16 not in large(result)


@every_kind
def test_a_filter_is_stored_small_and_restored_at_load(kind, tmp_path):
    original = model(
        "(float[1,16,9,9] x) => (float[1,32,7,7] y) { y = Conv(x, w) }", w=rand(32, 16, 3, 3)
    )
    result = quantized(original, kind, [{"x": rand(1, 16, 9, 9)}])
    assert TensorProto.FLOAT not in large(result)
    assert not loaded_ops(result, tmp_path) & {"Cast", "Mul"}


def test_no_pair_of_int8_codes_can_saturate():
    """Without VNNI, 255 * (a + b) must fit 16 bits. Equal weights and inputs are the worst case."""
    original = model(
        "(float[N,64] x) => (float[N,80] y) { y = MatMul(x, w) }",
        w=np.tile(rand(80), (64, 1)) + rand(64, 80) / 50,
    )
    result = quantized(original, "int8", [{"x": np.ones((9, 64), np.float32)}])
    (codes,) = (w.astype(int) for w in weights(result).values() if w.dtype == np.int8)
    assert np.abs(codes[::2] + codes[1::2]).max() <= 128


def biased(k, n, opset=18):
    text = f"(float[B,S,{k}] x) => (float[B,S,{n}] y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    return model(text, opset, w=rand(k, n), b=rand(n))


def int8_sessions(original):
    """The result without and with onnxruntime's fusions, and after it is optimized again."""
    result = optimized(original, quantize="int8")
    assert TensorProto.FLOAT not in large(result)
    yield plain_session(result)
    for each in (result, optimized(result)):
        yield onnxruntime.InferenceSession(
            each.SerializeToString(), providers=["CPUExecutionProvider"]
        )


every_shape = pytest.mark.parametrize(("k", "n"), [(67, 256), (96, 96), (512, 64)])


@every_shape
@pytest.mark.parametrize("opset", [11, 13, 18, 21])
def test_int8_rows_of_any_size_are_right_and_the_same_as_alone(k, n, opset):
    original = biased(k, n, opset)
    x = rand(6, 1, k) * f32([1e30, 1000, 1, 1e-3, 1e-38, 0])[:, None, None]
    (expected,) = plain_session(original).run(None, {"x": x})
    for session in int8_sessions(original):
        (actual,) = session.run(None, {"x": x})
        assert max(map(error, expected, actual)) < ERRORS["int8"]
        np.testing.assert_array_equal(actual[-1], expected[-1])
        for row, result in zip(x, actual, strict=True):
            np.testing.assert_array_equal(session.run(None, {"x": row[None]})[0][0], result)
        for empty in ((0, 3), (2, 0)):
            assert session.run(None, {"x": rand(*empty, k)})[0].shape == (*empty, n)


@every_shape
@pytest.mark.parametrize("number", [np.nan, np.inf, -np.inf])
def test_with_int8_a_nan_or_an_infinity_shows_in_its_own_row_only(k, n, number):
    clean = rand(k, 2, k)
    x = clean.copy()
    x[range(k), 0, range(k)] = number  # in every place, since vector code treats some otherwise
    for session in int8_sessions(biased(k, n)):
        expected, actual = (session.run(None, {"x": each})[0] for each in (clean, x))
        np.testing.assert_array_equal(actual[:, 1], expected[:, 1])
        assert (np.isnan(actual[:, 0]) if np.isnan(number) else ~np.isfinite(actual[:, 0])).all()


@pytest.mark.parametrize("options", [{"float16": True}, {"avoid_ops": "DequantizeLinear"}])
def test_int8_rows_with_other_flags(options):
    feeds = [{"x": rand(2, 3, 96) * np.float32(size)} for size in (0, 1e-3, 1, 100)]
    result = quantized(biased(96, 128), "int8", feeds, **options)
    assert options.get("avoid_ops") not in ops(result)


def test_the_searched_scale_beats_min_max():
    w = rand(256, 128)
    blocks = w.T.reshape(-1, 32)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(1)[:, None], 1) / -8
    plain = np.rint(blocks / peaks).clip(-8, 7) * peaks
    stored = weights(
        optimized(
            model("(float[N,256] x) => (float[N,128] y) { y = MatMul(x, w) }", w=w), quantize="int4"
        )
    )
    ours = stored["w/int4"].astype(np.float32) * stored["w/scale"].repeat(32, 0)
    assert error(w, ours) < 0.97 * error(blocks, plain)


@every_kind
@pytest.mark.parametrize("number", [np.nan, np.inf, 1e30])
def test_a_weight_that_cannot_be_rounded_stays(kind, number):
    original, w = product(), rand(96, 128)
    w[3, 5] = number
    original.graph.initializer[0].raw_data = w.tobytes()
    result = onnxopt.optimize(original, quantize=kind, verify=False)
    assert large(result.model) == [TensorProto.FLOAT]
    assert "found no weight" in " ".join(result.report["notes"])


@every_kind
@pytest.mark.parametrize("rest", ["y = Floor(e)", "y = Cast<to=7>(e)"])
def test_a_table_of_exact_numbers_stays(kind, rest):
    table = np.arange(200 * 32, dtype=np.float32).reshape(200, 32)
    original = model(f"(int64[N] i) => (y) {{ e = Gather(t, i)  {rest} }}", t=table)
    assert large(optimized(original, quantize=kind)) == [TensorProto.FLOAT]


def test_a_first_layer_for_features_in_unlike_units_stays():
    w = rand(64, 80) * f32(np.logspace(0, -5, 64))[:, None]
    original = model("(float[N,64] x) => (float[N,80] y) { y = MatMul(x, w) }", w=w)
    assert large(optimized(original, quantize="int8")) == [TensorProto.FLOAT]


def test_a_weight_that_can_be_fed_stays():
    original = model(
        "(float[N,64] x, float[64,80] w) => (float[N,80] y) { y = MatMul(x, w) }", w=rand(64, 80)
    )
    assert large(optimized(original, quantize="int8")) == [TensorProto.FLOAT]


def two_layers():
    return model(
        '(float[N,128] x) => (float[N,128] y) { ["a/one"] h = MatMul(x, v)  t = Tanh(h)  ["b/two"] y = MatMul(t, w) }',
        v=rand(128, 128) / 16,
        w=rand(128, 128, seed=1),
    )


@every_kind
@pytest.mark.parametrize("name", ["a/one", "a/*", "v", "h", "?/o*"])
def test_keep_float32(kind, name):
    result = optimized(two_layers(), quantize=kind, keep_float32=name)
    assert weights(result)["v"].dtype == np.float32 and large(result).count(TensorProto.FLOAT) == 1


@pytest.mark.parametrize(
    ("options", "opset"),
    [
        ({"keep_float32": "v"}, 21),
        ({"keep_float32": "MatMul"}, 18),
        ({"keep_int8": "v,w"}, 18),
        ({"keep_float32": "a/*", "keep_int8": "b/*"}, 18),
    ],
)
def test_int4_raises_the_opset_only_for_a_layer_that_it_rounds(options, opset):
    assert optimized(two_layers(), quantize="int4", **options).opset_import[0].version == opset


def test_keep_int8():
    result = optimized(two_layers(), quantize="int4", keep_int8="b/*")
    assert large(result) == [TensorProto.INT8, TensorProto.INT4]


@every_kind
def test_quantizing_again_changes_no_weight(kind):
    once = optimized(two_layers(), quantize=kind)
    assert large(optimized(once, quantize=kind)) == large(optimized(once)) == large(once)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int3"}, "takes int8, int4 or float16"),
        ({"quantize": "int8", "exact": True}, "--exact rules it out"),
        ({"quantize": "int8", "keep_int8": "v"}, "needs --quantize int4"),
        ({"quantize": "int8", "keep_float32": "c/*"}, "no op, node or tensor"),
        ({"min_cosine": 0.9}, "needs --float16 or --quantize"),
        ({"quantize": "int8", "min_cosine": 1.5}, "from 0 to 1"),
        ({"quantize": "int8", "min_cosine": 0.9, "verify": False}, "--no-verify leaves nothing"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        onnxopt.optimize(two_layers(), **options)


@every_kind
def test_the_models_of_a_folder_share_their_codes(kind, tmp_path):
    (source := tmp_path / "in").mkdir()
    table = rand(600, 128)
    models = {
        "lookup": model("(int64[N] i) => (float[N,128] y) { y = Gather(table, i) }", table=table),
        "head": model(
            "(float[N,128] x) => (float[N,600] y) { y = MatMul(x, head) }", head=table.T.copy()
        ),
        "other_head": model(
            "(float[N,128] x) => (float[N,600] y) { y = Gemm<transB=1>(x, w) }", w=table
        ),
    }
    for name, each in models.items():
        onnx.save(each, source / f"{name}.onnx")
    report = onnxopt.optimize(source, tmp_path / "out", quantize=kind).report
    assert report["verification"]["verdict"] == "agree"
    assert report["output"]["bytes"] < SIZES[kind] * table.nbytes


@every_kind
@pytest.mark.parametrize(("x", "bias"), [((3, 64), (1, 1, 80)), ((64,), (1, 80))])
def test_a_bias_that_adds_axes(kind, x, bias):
    y = [1, *x[:-1], 80]
    text = f"(float{list(x)} x) => (float{y} y) {{ h = MatMul(x, w)  y = Add(h, b) }}"
    quantized(model(text, w=rand(64, 80), b=rand(*bias)), kind, [{"x": rand(*x)}])


@every_kind
@pytest.mark.parametrize("rest", ["y = MatMul(x, w)", "y = Neg(x)"])
def test_a_transpose_that_nothing_reads(kind, rest):
    text = f"(float[N,64] x) => (float[N,64] y) {{ t = Transpose(w)  {rest} }}"
    quantized(model(text, w=rand(64, 64)), kind, [{"x": rand(3, 64)}], only="lift_constants")


UNITS = f32(np.logspace(0, -10, 1024))


@every_kind
@pytest.mark.parametrize(
    ("node", "w"),
    [
        ("MatMul(x, w)", rand(1024, 1024) * UNITS[:, None]),
        ("Mul(x, w)", UNITS),
        ("BatchNormalization<epsilon=1e-30>(x, one, one, one, w)", UNITS),
    ],
    ids=["first layer", "scale", "variance"],
)
def test_tiny_numbers_that_scale_large_features_stay(kind, node, w):
    text = f"(float[N,1024] x) => (float[N,1024] y) {{ y = {node} }}"
    original = model(text, w=w, one=np.ones(1024, np.float32))
    quantized(original, kind, [{"x": rand(3, 1024) / UNITS}])


@every_kind
@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_table_with_a_mask_in_it(kind, mask):
    original = model(
        "(int64[N] i) => (float[N,64] y) { e = Gather(t, i)  y = Softmax(e) }",
        t=rand(64, 64) + f32(np.triu(np.full((64, 64), mask), 1)),
    )
    quantized(original, kind, [{"i": i64([3, 20])}])


def test_the_search_keeps_one_layer_that_is_named_like_its_op():
    original = two_layers()
    original.graph.node[0].name, original.graph.node[2].name = "MatMul", "MatMul_1"
    original.graph.initializer[0].raw_data = rand(128, 128).tobytes()
    result = onnxopt.optimize(original, quantize="int4", min_cosine=0.99)
    assert large(result.model) == [TensorProto.FLOAT, TensorProto.INT4]


@every_kind
@pytest.mark.parametrize("first", ["int8", "int4"])
def test_the_scales_of_a_quantized_table_stay(first, kind):
    text = "(int64[N] i) => (float[N,1024] y) { y = Gather(t, i) }"
    once = optimized(model(text, t=rand(1024, 1024)), quantize=first)
    np.testing.assert_equal(weights(optimized(once, quantize=kind)), weights(optimized(once)))


@every_kind
def test_keeping_an_op_holds_after_it_is_fused_with_its_bias(kind):
    text = "(float[N,64] x) => (float[N,80] y) { h = MatMul(x, w)  y = Add(h, b) }"
    original = model(text, w=rand(64, 80), b=rand(80))
    assert large(optimized(original, quantize=kind, keep_float32="MatMul")) == [TensorProto.FLOAT]

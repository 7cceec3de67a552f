"""The forms that --quantize writes for products, tables and filters."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

import onnxopt
from tests.fitting.quantize.cases import (
    ERRORS,
    IDS,
    SIZES,
    error,
    every_kind,
    large,
    loaded_ops,
    product,
    quantized,
    tied,
)
from tests.support import model, optimized, plain_session, rand, weights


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
def test_standard_ops_reach_one_kernel(kind, kernel):
    result = optimized(product(), quantize=kind)
    assert [entry.domain for entry in result.opset_import] == [""]
    assert loaded_ops(result) - {"ReduceSum", "Clip", "Add"} == {kernel}  # those are for NaNs


@pytest.mark.parametrize(
    ("kind", "kernel"),
    [("int8", "MatMulIntegerToFloat"), ("int4", "MatMulNBits"), ("float16", "Gemm")],
)
def test_a_tied_table_stays_one_tensor(kind, kernel):
    result = quantized(tied(), kind, IDS)
    assert len(large(result)) == 1 and TensorProto.FLOAT not in large(result)
    assert loaded_ops(result) & {kernel, "MatMul" * (kind == "float16")}


def test_a_tied_table_stays_one_tensor_in_standard_ops():
    result = quantized(tied(), "int4", IDS, avoid_ops="com.microsoft")
    assert len(large(result)) == 1 and result.ByteSize() < 0.25 * tied().ByteSize()
    assert {node.domain for node in result.graph.node} == {""}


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
def test_a_filter_is_stored_small_and_restored_at_load(kind):
    original = model(
        "(float[1,16,9,9] x) => (float[1,32,7,7] y) { y = Conv(x, w) }", w=rand(32, 16, 3, 3)
    )
    result = quantized(original, kind, [{"x": rand(1, 16, 9, 9)}])
    assert TensorProto.FLOAT not in large(result)
    assert not loaded_ops(result) & {"Cast", "Mul"}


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


@pytest.mark.slow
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

"""--avoid-ops com.microsoft: names, refusals, sizes and the check."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxopt
from onnxopt import InputError, TargetError
from tests.ops.microsoft.cases import i32
from tests.ops.microsoft.forms import F32, U8, Fed, assert_standard, codes, opsets, rows, single
from tests.ops.microsoft.test_optimizing import decoder
from tests.support import assert_same, f32, i64, model, ops, optimized, rand, session

X, PAST = Fed(rand(2, 3, 8)), Fed(rand(2, 2, 1, 4))
BITS, HEADS = {"K": 8, "N": 5, "block_size": 16}, {"num_heads": 2}
PACKED = [X, codes(U8, 5, 1, 8), rand(5, 1)]
POOL = {"kernel_shape": [3], "ceil_mode": 1, "count_include_pad": 1}


@pytest.mark.parametrize(
    ("op", "operands", "options", "reason"),
    [
        ("Inverse", [Fed(rand(3, 3))], {}, "has no form in simpler ops"),
        ("Gelu", [X], {"novelty": 1}, "has no form with 'novelty' set to 1"),
        ("FastGelu", [X, rand(8), rand(8, seed=1)], {}, "has no form with its operand 'x2'"),
        ("SkipLayerNormalization", [X, X, rand(8)], {"results": "y m"}, "for its result 'm'"),
        ("SkipLayerNormalization", [X], {}, "is not valid"),
        ("MatMulNBits", [*PACKED, None, i32([0] * 8)], BITS, "with the operand g_idx"),
        ("MatMulNBits", PACKED, BITS | {"weight_prepacked": 1}, "with 'weight_prepacked'"),
        ("MatMulNBits", [X, codes(U8, 5, 1, 6), rand(5)], BITS | {"bits": 3}, "with 3 bits"),
        ("MatMulNBits", [X, codes(U8, 0, 1, 8), rand(5)], BITS, "with a weight of shape"),
        ("MatMulNBits", PACKED, BITS | {"block_size": 0}, "is not valid"),
        ("Attention", [X, rand(8, 24), rand(24)], HEADS | {"do_rotary": 1}, "with 'do_rotary'"),
        ("MultiHeadAttention", [Fed(rand(2, 3, 2, 3, 4))], HEADS, "with packed"),
        ("MultiHeadAttention", [X, X, X, None, None, None, PAST, PAST], HEADS, "no present"),
        ("MultiHeadAttention", [Fed(rand(2, 3, 8), rand(2, 3, 4))] * 3, HEADS, "fixed size"),
        ("FusedGemm", [Fed(rand(3, 3))] * 2, {"activation": "ScaledTanh"}, "the activation"),
        ("FusedMatMul", [X, rand(3)], {"transA": 1}, "times a vector"),
        ("QLinearAveragePool", [Fed(codes(U8, 1, 1, 4)), f32(1), U8(0), f32(1)], POOL, "both"),
    ],
)
def test_what_has_no_form_is_refused_with_the_reason(tmp_path, op, operands, options, reason):
    original, _ = single(op, operands, 17, **options)
    with pytest.raises(TargetError, match=f"; com.microsoft::{op} node 'it' .*{reason}"):
        onnxopt.optimize(original, tmp_path / "out.onnx", avoid_ops="com.microsoft")
    assert not list(tmp_path.iterdir())


def test_the_opset_that_a_refusal_names_does_it():
    operands = [Fed(codes(U8, 2, 3, 4)), f32(0.03), U8(5), f32(1 / 256), U8(0)]
    original, _ = single("QLinearSoftmax", operands, 11, opset=13, axis=1)
    with pytest.raises(TargetError, match="needs --opset 13"):
        optimized(original, avoid_ops="com.microsoft")
    assert "Softmax" in ops(optimized(original, avoid_ops="com.microsoft", opset=13))


@pytest.mark.sampled(4)
@pytest.mark.parametrize(
    ("avoided", "left"),
    [
        ("com.microsoft", {"Gelu"}),
        ("com.microsoft::Gelu", {"Gelu", "QuickGelu", "SimplifiedLayerNormalization"}),
        ("Gelu,MatMulNBits", {"QuickGelu", "SimplifiedLayerNormalization"}),
        ("QuickGelu,SimplifiedLayerNormalization", {"Gelu", "com.microsoft.Gelu"}),
    ],
)
def test_names_stand_for_a_domain_an_op_or_its_namesakes(avoided, left):
    text = """(float[N,4] x) => (float[N,4] y) { a = Gelu(x)  b = com.microsoft.Gelu(a)
        c = com.microsoft.QuickGelu(b)  y = SimplifiedLayerNormalization(c, w) }"""
    original = model(text, 20, domains={"com.microsoft": 1}, w=rand(4))
    nodes = onnxopt.optimize(original, avoid_ops=avoided, require_verified=True).model.graph.node
    found = {f"{n.domain}.Gelu".lstrip(".") if n.op_type == "Gelu" else n.op_type for n in nodes}
    assert {op for op in found if "Gelu" in op or "Norm" in op} == left


@pytest.mark.parametrize("name", ["com.microsft", "ai.onnx::"])
def test_a_mistyped_domain_is_an_error(name):
    with pytest.raises(InputError, match="neither ONNX nor the model"):
        optimized(single("Gelu", [X], 17)[0], avoid_ops=name)


def test_subgraphs_and_functions_leave_onnxruntime_too():
    text = """g (float[N,4] x, bool c) => (float[N,4] y) { f = local.F<tiny=0.1>(x, w)
        y = If(c) <then_branch = t () => (float[N,4] a) { a = com.microsoft.Gelu(f) }, else_branch = e () => (float[N,4] b) { b = Neg(f) }> }
        <domain: "local", opset_import: ["": 14]> F <tiny> (i, s) => (o) { o = LayerNormalization<epsilon: float = @tiny>(i, s) }"""
    original = model(text, 14, domains={"com.microsoft": 1, "local": 1}, w=rand(4))
    result = optimized(original, avoid_ops="com.microsoft")
    assert_standard(result)
    x = rand(3, 4)
    normal = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + f32(0.1)) * rand(4)
    assert_same([-normal], session(result).run(None, {"x": x, "c": np.array(False)}))


@opsets
@pytest.mark.parametrize("bits", [2, 4, 8])
def test_weights_stay_quantized_and_run_outside_onnxruntime(opset, bits):
    operands = [
        Fed(rand(3, 512)),
        codes(U8, 512, 16, 4 * bits),
        rand(512, 16) / 999,
        codes(U8, 512, 2 * bits),
    ]
    original, (feed,) = single(
        "MatMulNBits", operands, opset, K=512, N=512, bits=bits, block_size=32
    )
    result = optimized(original, avoid_ops="MatMulNBits")
    assert result.ByteSize() < original.ByteSize() + 8192
    assert_same(session(original).run(None, feed), ReferenceEvaluator(result).run(None, feed))


def test_a_tied_quantized_embedding_is_stored_once():
    text = """(int64[N] ids) => (float[N,512] y) { rows = Reshape(w, shape)
        x = com.microsoft.GatherBlockQuantized<block_size=32>(rows, ids, s)
        y = com.microsoft.MatMulNBits<K=512, N=512, block_size=32>(x, w, s) }"""
    weights = {"w": codes(U8, 512, 16, 16), "s": rand(512, 16), "shape": i64([512, 256])}
    original = model(text, 21, domains={"com.microsoft": 1}, **weights)
    result = onnxopt.optimize(original, avoid_ops="com.microsoft", require_verified=True).model
    assert_standard(result)
    assert result.ByteSize() < original.ByteSize() + 16384


def test_the_check_takes_the_runner_if_the_dequantized_weights_are_large(monkeypatch):
    operands = [rows(F32, 512), codes(U8, 512, 16, 16), rand(512, 16)]
    original, _ = single("MatMulNBits", operands, 17, K=512, N=512, block_size=32, accuracy_level=4)
    monkeypatch.setattr("onnxopt.verification.model_spec._MOST_PLAIN", 2 * original.ByteSize())
    for avoided in ("com.microsoft", None):
        check = onnxopt.optimize(original, avoid_ops=avoided).report["verification"]
        assert check["verdict"] == "agree" and check["relative_error"] < 1e-5
        assert ("in the runner" in check["detail"]) == bool(avoided)


@pytest.mark.parametrize("largest", [0, 2**30])  # for a session
def test_the_check_stays_strict_where_the_kernel_quantizes_its_input(monkeypatch, largest):
    monkeypatch.setattr("onnxopt.verification.model_spec._MOST_PLAIN", largest)

    def product(factor):
        operands = [rows(F32, 64), codes(U8, 40, 2, 16), rand(40, 2) * f32(factor)]
        return single("MatMulNBits", operands, 17, K=64, N=40, block_size=32, accuracy_level=4)[0]

    result = onnxopt.optimize(product(1), avoid_ops="com.microsoft", require_verified=True).model
    assert onnxopt.verify(product(1), result)
    assert onnxopt.verify(product(1.002), result).verdict == "differ"  # less than it rounds by


@pytest.mark.sampled(4)
@pytest.mark.parametrize("opset", [None, 23])
@pytest.mark.parametrize("lengths_are_inputs", [False, True])
def test_a_decoder_of_the_model_builder(lengths_are_inputs, opset):
    options = {"avoid_ops": "com.microsoft", "opset": opset, "require_verified": True}
    result = onnxopt.optimize(decoder(lengths_are_inputs), **options)
    assert not result.report["warnings"]
    assert [entry.domain for entry in result.model.opset_import] == [""]
    assert all(onnx.defs.has(op) for op in ops(result.model))


def test_the_check_allows_for_the_rounding_that_the_runner_keeps(monkeypatch):
    monkeypatch.setattr("onnxopt.verification.model_spec._MOST_PLAIN", 0)
    original, _ = single("MatMulNBits", PACKED, 17, **BITS, accuracy_level=4)  # a tiny weight
    report = onnxopt.optimize(original, avoid_ops="com.microsoft").report
    assert report["verification"]["verdict"] == "agree"

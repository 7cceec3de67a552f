"""A result for another runtime has none of onnxruntime's workarounds."""

import onnx
import pytest

import onnxopt
from onnxopt import InputError, TargetError
from onnxopt.ir.node import BARRIER_NOTE
from tests.optimizer.test_faults import ORIGINAL, forget_the_factor, planted
from tests.quirks.test_barriers import DEEP, IDLE
from tests.rules.harness import parse, typed
from tests.rules.test_embedding_bags import COUNTED
from tests.support import assert_same, model, ops, optimized, rand, session

OTHERS = pytest.mark.parametrize("runtime", ["openvino", "portable"])
# Once the two Negs are gone, onnxruntime makes z / x of this, and loses an axis.
INVERSE = f"t = Div(one, x)  {IDLE}  z = Sin(x)  y = Mul(u, z)"
MISFUSED = typed(parse("float[N,4] x", INVERSE, 14, **DEEP))


def barriers(result):
    return sum(node.doc_string == BARRIER_NOTE for node in result.graph.node)


def domains(result):
    return {entry.domain for entry in result.opset_import}


@OTHERS
def test_no_barrier_is_added_and_those_of_an_earlier_run_go(runtime):
    shielded = optimized(MISFUSED)
    assert barriers(shielded) == 1
    for source in (MISFUSED, shielded):
        result = optimized(source, runtime=runtime)
        assert "Reshape" not in ops(result)
        feed = {"x": rand(3, 4)}
        assert_same(session(MISFUSED).run(None, feed), session(result).run(None, feed))


@OTHERS
def test_a_size_that_onnx_infers_wrongly_is_still_restated(runtime):
    body = 'r = Resize<mode="nearest">(x, , [1.0,1.0,0.7])  y = Sin(r)'
    original = typed(parse("float[2,1,L] x", body))
    result = optimized(original, dim={"L": 640}, runtime=runtime)
    for each in (result, optimized(result, runtime=runtime)):
        assert barriers(each) == 1
        onnx.checker.check_model(each, full_check=True)


@OTHERS
def test_no_dim_is_respelled(runtime):
    body = "t = Tanh(x)  s = Add(t, x)  y = LayerNormalization(s, W4a, W4b)"
    original = parse("float[N,S,4] x", body)
    respelled = optimized(original)
    assert b"1*(" in respelled.SerializeToString()
    for source in (original, respelled):
        assert b"1*(" not in optimized(source, runtime=runtime).SerializeToString()


def test_openvino_keeps_a_product_of_matrices():
    body = "f = Reshape(x, [6, 4])  g = Gemm(f, W4x5, W5)  y = Reshape(g, [2, 3, 5])"
    original = parse("float[2,3,4] x", body)
    assert "Gemm" not in ops(optimized(original, runtime="portable"))
    assert "Gemm" in ops(optimized(original, runtime="openvino"))


def test_products_keep_their_plain_forms():
    body = "e = Gather(table, ids)  h = Tanh(e)  y = MatMul(h, head)"
    tied = parse("int64[N,S] ids", body, table=rand(4200, 64), head=rand(4200, 64).T.copy())
    for op, options in (("Gemm", {}), ("DequantizeLinear", {"quantize": "int8"})):
        assert op in ops(optimized(tied, **options))
        assert op not in ops(optimized(tied, runtime="portable", **options))


@OTHERS
def test_a_wrong_fusion_of_onnxruntime_blames_no_rule(runtime):
    result = onnxopt.optimize(MISFUSED, runtime=runtime)
    verdict, warnings = result.report["verification"], result.report["warnings"]
    assert (verdict["verdict"], verdict["faults"]) == ("agree", [])
    assert "output 'y' is float32" in verdict["onnxruntime_fault"]
    assert len(warnings) == (runtime == "portable")
    assert all("--runtime onnxruntime" in warning for warning in warnings)
    assert "Neg" not in ops(result.model)


@pytest.mark.parametrize("floor", [None, 0.999])
def test_verify_overlooks_that_fusion_only_for_another_runtime(floor):
    result = optimized(MISFUSED, runtime="portable")
    assert onnxopt.verify(MISFUSED, result, min_cosine=floor).verdict == "differ"
    verdict = onnxopt.verify(MISFUSED, result, runtime="portable", min_cosine=floor)
    assert verdict and verdict.onnxruntime_fault
    assert verdict.accuracy["y"].strict_cosine > 0.9999


def test_a_wrong_rule_is_still_found():
    rules = planted(("forget", "Mul", forget_the_factor))
    verdict = onnxopt.optimize(ORIGINAL, rules=rules, runtime="portable").report["verification"]
    assert [(fault["rule"], fault["tensor"]) for fault in verdict["faults"]] == [("forget", "m")]
    assert verdict["onnxruntime_fault"] is None


def microsoft(op):
    text = f"(float[3,3] x) => (float[3,3] y) {{ y = com.microsoft.{op}(x) }}"
    return model(text, domains={"com.microsoft": 1})


def test_a_portable_result_has_only_standard_ops():
    product = parse("float[N,128] x", "y = MatMul(x, w)", w=rand(128, 128))
    bags = parse("int64[N] indices, int64[M] offsets", COUNTED, table=rand(9, 4))
    for original, options in (
        (microsoft("FastGelu"), {}),
        (product, {"quantize": "int4", "opset": 18}),
        (optimized(bags, custom_ops=True), {}),
    ):
        assert domains(optimized(original, **options)) > {""}
        result = optimized(original, runtime="portable", **options)
        assert (domains(result), len(result.functions)) == ({""}, 0)


def test_an_op_without_a_standard_form_is_refused():
    with pytest.raises(TargetError, match=r"--runtime portable .* com.microsoft::Inverse"):
        optimized(microsoft("Inverse"), runtime="portable")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"runtime": "tensorrt"}, "onnxruntime, openvino or portable, not 'tensorrt'"),
        ({"runtime": ["openvino"]}, "--runtime takes"),
        ({"runtime": "portable", "custom_ops": True}, "only onnxruntime has kernels"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(InputError, match=message):
        optimized(ORIGINAL, **options)

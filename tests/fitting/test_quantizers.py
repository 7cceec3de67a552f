"""Optimize, quantize with onnxruntime, and optimize again, as the manual says."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxopt
from benchmarks.fitting import fused_ops
from tests.rules.harness import parse
from tests.support import f32, model, ops, rand, weights

NETWORK = """c = Conv<pads=[1,1,1,1]>(x, W8x3x3x3)  n = BatchNormalization(c, W8, W8a, W8b, P8)  r = Relu(n)
    d = Conv(r, W8x8x1x1)  e = Conv(r, W8x8x1x1a)  s = Add(d, e)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
    f = Conv(p, W4x8x1x1)  t = Transpose<perm=[0,2,3,1]>(f)  m = MatMul(t, W4x16)  g = Relu(m)  y = MatMul(g, W16x2)"""
PAGE = (Path(__file__).parents[2] / "docs/static-quantization.md").read_text()
SHARED, CONVOLUTIONS, TRANSFORMER, SPLIT = re.findall(r"```python\n(.*?)```", PAGE, re.S)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With its weights in Constant nodes, where quantizers do not look."""
    monkeypatch.chdir(tmp_path)
    network = parse("float[N,3,8,8] x", NETWORK, 13)
    network.graph.output[0].type.CopyFrom(onnx.helper.make_tensor_type_proto(1, ["N", 4, 4, 2]))
    for tensor in network.graph.initializer:
        network.graph.node.insert(
            0, onnx.helper.make_node("Constant", [], [tensor.name], value=tensor)
        )
    del network.graph.initializer[:]
    onnx.save(network, "model.onnx")
    return tmp_path


def follow(recipe, samples):
    """Run the manual's shared code and then a recipe, and return the last result."""
    names = {"samples": samples}
    exec(SHARED + recipe, names)
    assert names["result"].report["verification"]["verdict"] == "agree"
    verdict = onnxopt.verify("model.onnx", "out.onnx", feed=samples[-1], min_cosine=0.98)
    assert verdict.verdict == "agree"
    return names["result"]


def test_static(folder):
    follow(CONVOLUTIONS, [{"x": rand(2, 3, 8, 8, seed=seed)} for seed in range(4)])
    before, after = fused_ops(folder / "quantized.onnx"), fused_ops(folder / "out.onnx")
    assert before["QLinearConv"] == 4
    assert {op: n for op, n in after.items() if "Q" in op} == {
        op: n for op, n in before.items() if "Q" in op
    }


def test_a_tied_table_is_stored_once(folder):
    table = rand(8192, 64)
    text = """(int64[N,T] ids) => (float[N,T,8192] y) {
        e = Gather(table, ids)  h = MatMul(e, w)  r = Relu(h)  y = MatMul(r, head) }"""
    onnx.save(model(text, table=table, head=table.T.copy(), w=rand(64, 64)), "model.onnx")
    result = follow(TRANSFORMER, [{"ids": np.arange(64).reshape(2, 32)}])
    stored = weights(onnx.load("out.onnx")).values()
    assert [array.itemsize for array in stored if array.size == table.size] == [1]
    # The inner product has a static scale, and the tied one quantizes its rows as the model runs.
    assert (ops(result.model)["QuantizeLinear"], ops(result.model)["MatMulInteger"]) == (2, 1)


def test_attention_of_opset_23_loads_and_stays(folder):
    text = """(float[2,4,8,32] x) => (float[2,4,8,32] y) {
        q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)  t = Transpose<perm=[0,1,3,2]>(k)
        s = MatMul(q, t)  scaled = Mul(s, scale)  p = Softmax<axis=-1>(scaled)  y = MatMul(p, v) }"""
    matrices = {f"w{name}": rand(32, 32, seed=seed) / 6 for seed, name in enumerate("qkv")}
    onnx.save(model(text, scale=f32(32**-0.5), **matrices), "model.onnx")
    samples = [{"x": rand(2, 4, 8, 32)}]
    assert ops(follow(TRANSFORMER, samples).model)["Attention"] == 1
    quantize_dynamic("float.onnx", "dynamic.onnx", op_types_to_quantize=["MatMul"])
    verdict = onnxopt.verify("float.onnx", "dynamic.onnx", feed=samples[0], min_cosine=0.98)
    assert (verdict.verdict, ops(onnx.load("dynamic.onnx"))["MatMulInteger"]) == ("agree", 3)


@pytest.mark.parametrize("branch", ["prompt", "step"])
def test_each_branch_of_a_merged_decoder_shrinks(folder, branch):
    text = """(float[N,128] x, bool[1] use_cache_branch) => (float[N,128] y) { y = If(use_cache_branch) <
        then_branch = step () => (float[N,128] a) { a = MatMul(x, w) },
        else_branch = prompt () => (float[N,128] b) { r = Relu(x)  b = MatMul(r, w) }> }"""
    merged = model(text, w=rand(128, 128))
    onnx.save(merged, "decoder_model_merged.onnx")
    exec(SHARED + SPLIT, {})
    Path(f"{branch}.onnx").replace("model.onnx")
    follow(TRANSFORMER, [{"x": rand(4, 128)}])
    assert (folder / "quantized.onnx").stat().st_size < 0.3 * merged.ByteSize()


def test_dynamic(folder):
    onnxopt.optimize("model.onnx", "float.onnx")
    quantize_dynamic("float.onnx", "quantized.onnx", op_types_to_quantize=["MatMul"])
    result = onnxopt.optimize("quantized.onnx", "out.onnx", require_verified=True)
    assert (ops(result.model)["MatMulInteger"], result.report["warnings"]) == (2, [])
    assert fused_ops(folder / "out.onnx")["DynamicQuantizeMatMul"] == 2


def test_a_classifier_with_string_columns_and_a_zipmap():
    original = model(
        """(string[N,1] city, float[N,1] age) => (string[N] label, seq(map(string, float)) odds) {
        hot = ai.onnx.ml.OneHotEncoder<cats_strings=["Oslo", "Lima"]>(city)  flat = Reshape(hot, shape)
        scaled = ai.onnx.ml.Scaler<offset=[0.5], scale=[2.0]>(age)  all = Concat<axis=1>(flat, scaled)  same = Cast<to=1>(all)
        label, p = ai.onnx.ml.LinearClassifier<classlabels_strings=["no", "yes"], coefficients=[1.0, -1.0, 0.5, -1.0, 1.0, -0.5], intercepts=[0.1, -0.1], post_transform="LOGISTIC">(same)
        odds = ai.onnx.ml.ZipMap<classlabels_strings=["no", "yes"]>(p) }""",
        domains={"ai.onnx.ml": 3},
        shape=np.array([-1, 2]),
    )
    for options in ({}, {"float16": True}, {"dim": "N=2", "require_static": True}):
        result = onnxopt.optimize(original, require_verified=True, **options)
        assert (ops(result.model)["ZipMap"], ops(result.model)["Cast"]) == (1, 0)


def test_each_column_gets_the_categories_that_its_encoder_takes():
    original = model(
        """(string[N,2] words, string[N,1] more, int64[N,1] code) => (float[N,?,2] y) { all = Concat<axis=1>(words, more)
        a = Gather<axis=1>(all, first)  b = Gather<axis=1>(all, third)  c = ai.onnx.ml.ArrayFeatureExtractor(words, second)
        ha = ai.onnx.ml.OneHotEncoder<cats_strings=["p", "q"], zeros=0>(a)  hb = ai.onnx.ml.OneHotEncoder<cats_strings=["r", "s"], zeros=0>(b)
        hc = ai.onnx.ml.OneHotEncoder<cats_strings=["t", "u"], zeros=0>(c)  hd = ai.onnx.ml.OneHotEncoder<cats_int64s=[70, 90], zeros=0>(code)
        y = Concat<axis=1>(ha, hb, hc, hd) }""",
        domains={"ai.onnx.ml": 3},
        **{
            name: np.array([position]) for position, name in enumerate(("first", "second", "third"))
        },
    )
    assert onnxopt.optimize(original).report["verification"]["detail"] == "on 4 generated inputs"

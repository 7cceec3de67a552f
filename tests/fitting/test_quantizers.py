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
from tests.support import model, ops, rand

NETWORK = """c = Conv<pads=[1,1,1,1]>(x, W8x3x3x3)  n = BatchNormalization(c, W8, W8a, W8b, P8)  r = Relu(n)
    d = Conv(r, W8x8x1x1)  e = Conv(r, W8x8x1x1a)  s = Add(d, e)  p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(s)
    f = Conv(p, W4x8x1x1)  t = Transpose<perm=[0,2,3,1]>(f)  m = MatMul(t, W4x16)  g = Relu(m)  y = MatMul(g, W16x2)"""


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


def test_static(folder):
    page = (Path(__file__).parents[2] / "docs/static-quantization.md").read_text()
    (code,) = re.findall(r"```python\n(.*?)```", page, re.S)
    names = {"samples": [{"x": rand(2, 3, 8, 8, seed=seed)} for seed in range(4)]}
    exec(code, names)
    assert names["result"].report["verification"]["verdict"] == "agree"
    before, after = fused_ops(folder / "quantized.onnx"), fused_ops(folder / "final.onnx")
    assert before["QLinearConv"] == 4
    assert {op: n for op, n in after.items() if "Q" in op} == {
        op: n for op, n in before.items() if "Q" in op
    }


def test_dynamic(folder):
    onnxopt.optimize("model.onnx", "float.onnx")
    quantize_dynamic("float.onnx", "quantized.onnx", op_types_to_quantize=["MatMul"])
    result = onnxopt.optimize("quantized.onnx", "final.onnx", require_verified=True)
    assert (ops(result.model)["MatMulInteger"], result.report["warnings"]) == (2, [])
    assert fused_ops(folder / "final.onnx")["DynamicQuantizeMatMul"] == 2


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

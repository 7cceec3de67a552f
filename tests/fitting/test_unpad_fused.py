"""--unpad works through onnxruntime's fused ops."""

import numpy as np
import onnx
import pytest
from onnxruntime.quantization import quantize_dynamic

import onnxopt
from tests.fitting.test_unpad import INPUTS, MASKS, computed_tokens, unpadded
from tests.ops.microsoft.test_optimizing import PACKED, PRODUCT
from tests.rules.harness import parse
from tests.support import fused

HEADS = "num_heads=2, scale=0.0002"
RAW = "hidden = Cast<to=6>(mask)"
# The embedding only counts the mask's ones, so the attention takes them for the first keys.
COUNTED = """m = Cast<to=6>(mask)  embedded, hidden =
    com.microsoft.EmbedLayerNormalization(m, "", W2x32, W9x32, "", W32e, W32f, m)
    both = Add(x, embedded)"""
SQUARE = """m = Cast<to=6>(mask)  row = Unsqueeze(m, [1])  column = Unsqueeze(m, [2])
    zeros = Sub(column, column)  hidden = Add(row, zeros)"""
ADDED = """m = Cast<to=1>(mask)  n = Sub(1.0, m)  low = Mul(n, -1e4)  row = Unsqueeze(low, [1, 2])
    column = Unsqueeze(m, [1, 3])  zeros = Sub(column, column)  hidden = Add(row, zeros)"""


def projecting(masks="hidden", options=HEADS):
    return f"a = com.microsoft.Attention<{options}>(e, W32x96, W96, {masks})"


def multi_head(masks="hidden", query="q = MatMul(e, W32x32a)"):
    return f"""{query}  k = MatMul(e, W32x32b)  v = {PRODUCT}(e, w, scales)
        a = com.microsoft.MultiHeadAttention<{HEADS}>(q, k, v, "", {masks})"""


def layer(masking, attention, source="x"):
    body = f"""{masking}  e = MatMul({source}, W32x32e)  {attention}  o = {PRODUCT}(a, w, scales)
        h, "", "", sum = com.microsoft.SkipLayerNormalization(o, e, W32a, W32b)
        up = com.microsoft.FusedMatMul<transB=1>(h, W32x32c)  g = com.microsoft.BiasGelu(up, W32c)
        n2 = SimplifiedLayerNormalization(g, W32d)  y = Add(n2, sum)"""
    return parse(INPUTS, body, **PACKED)


def rows_of_first_product(result, mask):
    """How many tokens the product in front of the attention works on."""
    first = next(node for node in result.graph.node if node.op_type == "MatMul")
    feed = {"x": np.ones((*np.shape(mask), 32), np.float32), "mask": np.array(mask, np.int64)}
    return onnxopt.Runner(result).run([first.output[0]], feed)[0].size // 32


@pytest.mark.parametrize("attention", [projecting, multi_head])
@pytest.mark.parametrize("masking", [RAW, SQUARE, ADDED], ids=["raw", "square", "added"])
def test_only_real_tokens_are_computed(masking, attention):
    masks = '"", ' * (2 if attention is projecting else 1) * (masking is ADDED) + "hidden"
    result = unpadded(layer(masking, attention(masks)))
    assert rows_of_first_product(result, MASKS["right"]) == 9
    assert computed_tokens(result, MASKS["left"]) == 9 + 2  # the first of each row is kept


@pytest.mark.parametrize("attention", [projecting, multi_head])
def test_padding_that_a_count_shows_is_computed(attention):
    result = unpadded(layer(COUNTED, attention(), "both"))
    assert rows_of_first_product(result, MASKS["right"]) == 9
    assert rows_of_first_product(result, MASKS["left"]) == 18


@pytest.mark.parametrize(
    "attention",
    [
        projecting(options=f"{HEADS}, mask_filter_value=-1.0"),
        projecting(options=f"{HEADS}, unidirectional=1"),
        "ones = Cast<to=1>(mask)  s = Shape(mask)  t = Gather(s, [1])  to = Concat<axis=0>([1, 1], t, t)"
        f"  lift = Expand(0.0, to)  {projecting('hidden, , lift')}",
    ],
    ids=["weak", "causal", "bias"],
)
def test_an_attention_that_may_read_padding_gets_it(attention):
    assert rows_of_first_product(unpadded(layer(RAW, attention)), MASKS["right"]) == 18


def test_a_rotation_keeps_its_sequences_apart():
    """Packed into one sequence, they would be longer than its table."""
    query = """p = MatMul(e, W32x32a)  at = CumSum(mask, 1)
        q = com.microsoft.RotaryEmbedding(p, at, W7x8a, W7x8b)"""
    result = unpadded(layer(RAW, multi_head(query=query)))
    assert rows_of_first_product(result, MASKS["right"]) == 9


@pytest.mark.parametrize("is_fused", [False, True])
def test_a_quantized_attention_is_checked_without_its_rounding(tmp_path, is_fused):
    body = f"{RAW}  e = MatMul(x, W32x32)  {projecting()}  y = MatMul(a, W32x32a)"
    original, path = parse(INPUTS, body), tmp_path / "int8.onnx"
    quantize_dynamic(original, path, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    if is_fused:
        onnx.save(fused(onnx.load(path)), path)
    result = onnxopt.optimize(path, unpad="mask")
    present = {node.op_type for node in result.model.graph.node}
    assert "QAttention" in present and ("DynamicQuantizeMatMul" in present) == is_fused
    assert result.report["verification"]["verdict"] == "agree"
    assert "taken out" in result.report["verification"]["detail"]
    assert computed_tokens(result.model, MASKS["right"]) == 9

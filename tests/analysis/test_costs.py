"""Each formula is held against a count that onnxruntime makes itself.

With operands of all ones, each multiply-add adds 1 to the result, so the result's sum is the count.
"""

import numpy as np
import pytest

from onnxopt.analysis.costs import multiply_adds
from onnxopt.analysis.inference import infer_model
from onnxopt.ir import dims
from onnxopt.storage.reader import read_model
from tests.support import f32, model, session

SIZES = {"N": 3, "S": 7}


def counts(text, **options):
    ir, _ = read_model(model(text, **options))
    infer_model(ir)
    found = map(multiply_adds, ir.graph.nodes())
    return [x if x is None else dims.evaluate(x, lambda atom: SIZES[atom.name], {}) for x in found]


def sum_of_ones(text, **options):
    loaded = session(model(text, **options))
    feed = {
        x.name: np.ones([SIZES.get(d, d) for d in x.shape], "u1" if "uint8" in x.type else "f4")
        for x in loaded.get_inputs()
    }
    return int(loaded.run(None, feed)[0].sum())


QUANTIZED = "(a, one, zero, b, one, zero, one, zero)"


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[N,S,4] a, float[4,5] b", "MatMul(a, b)"),
        ("float[N,1,2,S] a, float[6,S,5] b", "MatMul(a, b)"),
        ("float[4] a, float[N,4,5] b", "MatMul(a, b)"),
        ("float[N,2,4] a, float[4] b", "MatMul(a, b)"),
        ("float[S] a, float[S] b", "MatMul(a, b)"),
        ("uint8[N,S,4] a, uint8[4,5] b", "MatMulInteger(a, b)"),
        ("uint8[N,S,4] a, uint8[4,5] b", f"QLinearMatMul{QUANTIZED}"),
        ("float[N,4] a, float[4,5] b", "Gemm(a, b)"),
        ("float[4,N] a, float[5,4] b", "Gemm<transA=1, transB=1>(a, b)"),
        ("float[N,4,S,9] a, float[6,4,3,2] b", "Conv<strides=[2,1], dilations=[1,3]>(a, b)"),
        ("float[N,4,S] a, float[6,2,3] b", "Conv<group=2>(a, b)"),
        ("uint8[N,4,S,5] a, uint8[6,2,3,3] b", "ConvInteger<group=2>(a, b)"),
        ("uint8[N,4,7,5] a, uint8[6,2,3,3] b", f"QLinearConv<group=2>{QUANTIZED}"),
        ("float[N,4,S] a, float[4,3,5] b", "ConvTranspose<group=2, strides=[3]>(a, b)"),
        ("float[N,S,4] a, float[N,2,4] b", 'Einsum<equation="bqd,bkd->bqk">(a, b)'),
        ("float[N,2,S,4] a, float[N,1,4,5] b", 'Einsum<equation="...ij, ...jk">(a, b)'),
        ("float[N] a, float[S] b", 'Einsum<equation="i,j->ij">(a, b)'),
    ],
)
def test_the_count_is_the_sum_of_a_product_of_ones(inputs, call):
    text = f"({inputs}) => (y) {{ y = {call} }}"
    scalars = {"one": f32(1), "zero": np.array(0, np.uint8)}
    assert counts(text, **scalars) == [sum_of_ones(text, **scalars)]


def test_a_deformed_convolution_counts_like_a_plain_one():
    deformed = "(float[N,4,5,5] a, float[6,4,3,3] b, float[N,18,3,3] o) => (y)"
    found = counts(f"{deformed} {{ y = DeformConv(a, b, o) }}", opset=19)
    assert found == [sum_of_ones(f"{deformed} {{ y = Conv(a, b) }}")]


@pytest.mark.parametrize(
    ("equation", "written_out"),
    [
        ('"ij,jk,kl->il">(a, b, c)', "t = MatMul(a, b)  y = MatMul(t, c)"),
        ('"ij,jk->k">(a, b)', "t = ReduceMax<axes=[0]>(a)  y = MatMul(t, b)"),
        ('"ij->ji">(a)', "y = Transpose(a)"),
    ],
)
def test_an_einsum_counts_like_its_matrix_products(equation, written_out):
    head = "(float[N,4] a, float[4,5] b, float[5,S] c) => (y)"
    expected = sum(counts(f"{head} {{ {written_out} }}", opset=17))
    assert counts(f"{head} {{ y = Einsum<equation={equation} }}") == [expected]


@pytest.mark.parametrize(
    ("inputs", "call"),
    [
        ("float[N,4,S,8] q, float[N,2,9,8] k, float[N,2,9,6] v", "(q, k, v)"),
        (
            "float[N,S,32] q, float[N,9,16] k, float[N,9,12] v",
            "<q_num_heads=4, kv_num_heads=2>(q, k, v)",
        ),
        (
            "float[N,4,S,8] q, float[N,2,4,8] k, float[N,2,4,6] v, "
            "float[N,2,5,8] pk, float[N,2,5,6] pv",
            '(q, k, v, "", pk, pv)',
        ),
    ],
)
def test_an_attention_counts_like_its_two_products(inputs, call):
    scores = sum_of_ones("(float[N,4,S,8] q, float[N,4,8,9] k) => (y) { y = MatMul(q, k) }")
    mixing = sum_of_ones("(float[N,4,S,9] p, float[N,4,9,6] v) => (y) { y = MatMul(p, v) }")
    assert counts(f"({inputs}) => (y) {{ y = Attention{call} }}", opset=23) == [scores + mixing]


@pytest.mark.parametrize(("op", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_recurrent_op_counts_two_products_for_each_gate_step_and_direction(op, gates):
    head = f"(float[S,N,4] x, float[2,{5 * gates},4] w, float[2,{5 * gates},5] r) => (y)"
    call = f'{op}<hidden_size=5, direction="bidirectional">(x, w, r)'
    gate = sum_of_ones("(float[N,9] x_and_h, float[9,5] w) => (y) { y = MatMul(x_and_h, w) }")
    assert counts(f"{head} {{ y = {call} }}") == [gate * gates * SIZES["S"] * 2]


def test_a_bag_counts_each_element_that_it_gathers():
    text = """(float[50,8] table, int64[S] ids, int64[N] offsets) => (y) {
        y = ai.onnxopt.EmbeddingBag(table, ids, offsets) }"""
    gathered = np.ones((50, 8))[np.arange(SIZES["S"])]
    assert counts(text, domains={"ai.onnxopt": 1}) == [gathered.sum()]


def test_what_is_not_known_is_not_zero():
    text = """(float[N,4] x, float[4,4] w, bool c) => (y, z) {
        r = Relu(x)
        t = other.Thing(r)
        u = MatMul(t, w)
        y = If(c) <then_branch = a() => (p) { p = MatMul(x, w) },
                   else_branch = b() => (q) { q = Neg(x) }>
        z = If(c) <then_branch = d() => (e) { e = Abs(x) },
                   else_branch = f() => (g) { g = Neg(x) }> }"""
    assert counts(text, domains={"other": 1}) == [0, None, None, None, 0]

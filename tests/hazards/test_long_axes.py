"""Small models with long axes, which must not make the result or our memory grow with them."""

import tracemalloc

import numpy as np
import pytest

import onnxopt
from onnxopt.testing import parse
from tests.rules.test_embedding_bags import COUNTED, INPUTS, TABLE

LATE_OFFSETS = (
    COUNTED.replace("offsets", "later")
    .replace("all_ends =", "later = Slice(offsets, [2000000], [2147483647])  all_ends =")
    .replace("END", "2147483647")
)
CASES = {
    "a shift behind a normalization": "(float[1,900,900] x) => (y) { n = LayerNormalization<axis=1>(x, [2.0])  y = Add(n, 1.5) }",
    "a scale for each channel": "(float[1,4,99,99] x) => (y) { n = LayerNormalization<axis=1>(x, [1.0])  y = Mul(n, W4x1x1) }",
    "a bias for each row": "(float[2000,2] x) => (y) { g = Gemm(x, W2x500, W2000x1)  y = Mul(g, 2.0) }",
    "a long sequence": "(float[N] x, int64[20000] sizes) => (y) { s = SplitToSequence(x, sizes)  y = SequenceAt(s, 0) }",
    "an empty tensor": "(int64[2000000,0] x) => (y) { t = Concat<axis=1>(x, empty)  y = Slice(t, [1], [1900000], [0]) }",
    "a broadcast of three constants": "(float[1] x) => (y) { w = Where(deep, tall, wide)  c = Cast<to=1>(w)  y = Mul(x, c) }",
    "a permute of a few keys": """(int64[20000] lengths, int64[N] values) => (y) {
        l, v = ai.onnxopt.JaggedPermute([1, 0], lengths, values)  y, rest = Split(v, l) }""",
    "bags from a late offset on": f"({INPUTS}) => (y) {{ {LATE_OFFSETS} }}",
}  # fmt: skip
CONSTANTS = {
    "empty": np.zeros((2_000_000, 0), np.int64),
    "deep": np.ones((500, 1, 1), bool),
    "tall": np.ones((1, 500, 1), np.int8),
    "wide": np.ones((1, 1, 500), np.int8),
    "table": TABLE,
}


@pytest.mark.parametrize("text", CASES.values(), ids=CASES)
def test_nothing_grows_with_an_axis(text):
    original = parse(text, constants=CONSTANTS)
    tracemalloc.start()
    try:
        result = onnxopt.optimize(original, verify=False).model
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.ByteSize() < original.ByteSize() + 2**16
    assert peak < 2**24

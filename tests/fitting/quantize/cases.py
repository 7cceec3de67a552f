"""Small models to quantize, and the judge of the results."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import fused, graphs, i64, model, ops, optimized, plain_session, rand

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


def loaded_ops(result):
    """The ops that onnxruntime runs, after its own fusions."""
    return set(ops(fused(result, "ALL")))


def two_layers():
    return model(
        '(float[N,128] x) => (float[N,128] y) { ["a/one"] h = MatMul(x, v)  t = Tanh(h)  ["b/two"] y = MatMul(t, w) }',
        v=rand(128, 128) / 16,
        w=rand(128, 128, seed=1),
    )

"""The flags that go with --quantize, the opset that it needs, and its notes."""

import numpy as np
import pytest
from onnx import TensorProto

import onnxopt
from onnxopt import InputError
from tests.fitting.quantize.cases import (
    every_kind,
    large,
    product,
    quantized,
    tied,
    two_layers,
)
from tests.support import model, optimized, rand, weights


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


def test_keeping_the_lookup_keeps_a_tied_table_once_in_int8():
    result = optimized(tied(), quantize="int4", keep_int8="Gather")
    assert result.ByteSize() == optimized(tied(), quantize="int8").ByteSize()
    assert len(large(result)) == 1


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


def test_the_search_keeps_one_layer_that_is_named_like_its_op():
    original = two_layers()
    original.graph.node[0].name, original.graph.node[2].name = "MatMul", "MatMul_1"
    original.graph.initializer[0].raw_data = rand(128, 128).tobytes()
    result = onnxopt.optimize(original, quantize="int4", min_cosine=0.99)
    assert large(result.model) == [TensorProto.FLOAT, TensorProto.INT4]


@every_kind
def test_keeping_an_op_holds_after_it_is_fused_with_its_bias(kind):
    text = "(float[N,64] x) => (float[N,80] y) { h = MatMul(x, w)  y = Add(h, b) }"
    original = model(text, w=rand(64, 80), b=rand(80))
    assert large(optimized(original, quantize=kind, keep_float32="MatMul")) == [TensorProto.FLOAT]

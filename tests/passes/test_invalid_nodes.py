"""A node that makes no sense is left for onnxruntime to report, or refused; nothing crashes."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

import onnxopt
from tests.rules import test_arithmetic, test_layout, test_recomposition, test_weights
from tests.rules.harness import parse
from tests.support import f32, model, ops, optimized, rand

UNKNOWN = TensorProto(data_type=99, dims=[1], raw_data=bytes(8))


@pytest.mark.parametrize("argument", [f32([2.0]), UNKNOWN], ids=["float", "unknown"])
@pytest.mark.parametrize("data", ["x", "w"])
@pytest.mark.parametrize("op", ["Reshape", "Expand", "Tile", "Unsqueeze", "ReduceSum"])
def test_an_argument_that_is_no_integer(op, data, argument):
    text = f"(float[n] x) => (float[?] y) {{ y = {op}({data}, k) }}"
    assert ops(optimized(model(text, w=rand(1), k=argument))) == {op: 1}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize(
    ("dtype", "fill"), [("c8", 1j), ("f4", np.nan), ("f4", 1), ("i8", 1), ("?", True), ("O", "1")]
)
def test_each_constant_that_a_rule_reads_in_another_dtype(dtype, fill):
    modules = (test_arithmetic, test_layout, test_recomposition, test_weights)
    for case in (case for module in modules for case in module.CASES if case.after):
        subject = parse(case.inputs, case.before, case.opset, **case.constants)
        for tensor in subject.graph.initializer:
            sound = tensor.SerializeToString()
            tensor.CopyFrom(numpy_helper.from_array(np.full(tensor.dims, fill, dtype), tensor.name))
            with suppress(onnxopt.InputError):
                onnxopt.optimize(subject, verify=False)
            tensor.ParseFromString(sound)


def test_a_shape_rule_that_raises_is_reported():
    original = model("(float[N] x) => (float[?] y) { y = Resize(x, , s) }", s=np.complex64([2j]))
    (warning,) = onnxopt.optimize(original, verify=False).report["warnings"]
    assert warning.startswith("no shape is known behind Resize node 'y'")


def test_an_omitted_operand_of_a_variadic_op_is_refused():
    with pytest.raises(onnxopt.InputError, match="lacks a required input"):
        optimized(model('(float[2] x) => (float[?] y) { y = Concat<axis=0>("", x) }'))


def test_an_operand_of_unknown_type_that_has_to_be_read():
    text = "(float[2] x) => (float[2] y) { y = Dropout(x, , k) }"
    with pytest.raises(onnxopt.InputError, match="'k' has an unknown type, dtype99"):
        optimized(model(text, k=UNKNOWN))


def test_a_cast_to_a_number_that_no_dtype_can_be():
    text = "(float[2] x) => (float[2] y) { t = Cast<to = 34359738368>(x) y = Neg(t) }"
    assert ops(optimized(model(text))) == {"Cast": 1, "Neg": 1}


def test_an_opset_version_that_onnx_cannot_hold():
    subject = model("() => (float[2] y) { y = Exp(w) }", domains={"other": 2**35}, w=rand(2))
    assert ops(optimized(subject)) == {"Exp": 1}


def test_a_dim_name_that_is_not_utf8():
    data = model("(float[QQ] x) => (float[?] y) { t = Neg(x) y = Exp(t) }").SerializeToString()
    subject = onnx.ModelProto.FromString(data.replace(b"QQ", b"\xff\xff"))
    assert optimized(subject).graph.input == subject.graph.input


@pytest.mark.parametrize("name", [b"Softmax", b"axis", b"other"])
def test_any_other_name_that_is_not_utf8_is_refused(name):
    text = "(float[2] x) => (float[2] y) { y = Softmax<axis = 0>(x) }"
    data = model(text, domains={"other": 1}).SerializeToString()
    with pytest.raises(onnxopt.InputError, match="not valid UTF-8"):
        optimized(onnx.ModelProto.FromString(data.replace(name, b"\xff" + name[1:])))


def test_an_attribute_of_the_wrong_type_is_refused():
    text = '(float[2] x) => (float[4] y) { y = Concat<axis = "first">(x, x) }'
    with pytest.raises(onnxopt.InputError, match=r"'axis' .* has the wrong type"):
        optimized(model(text))

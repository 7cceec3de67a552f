import numpy as np
import pytest

import onnxopt
from onnxopt.alternatives import ALTERNATIVES, SPREADING
from onnxopt.testing import assert_rewrites, assert_same, assert_unchanged, parse
from tests.support import ops, rand, session

FORMS = {rule.name: rule for rule in ALTERNATIVES}


def layer(weight, attributes="", op="Conv", bias=True, group=1):
    """Return the text of one layer with dynamic sizes, and its constants."""
    inputs, outputs = (weight[1] * group, weight[0]) if op == "Conv" else weight[:2]
    dims = ",".join("HWD"[: len(weight) - 2])
    call = f"{op}{attributes and f'<{attributes}>'}(x, w{', b' * bias})"
    constants = {"w": rand(*weight) / np.float32(np.prod(weight[1:])), "b": rand(outputs)}
    if not bias:
        del constants["b"]
    return f"(float[N,{inputs},{dims}] x) => (y) {{ y = {call} }}", constants


CASES = [
    ("conv_1d_as_2d", layer((4, 3, 3))),
    ("conv_1d_as_2d", layer((4, 2, 3), "group=2, strides=[2], dilations=[3], pads=[1,4]", group=2)),
    ("conv_in_2_columns", layer((8, 3, 3, 4), "pads=[1,2,0,1], strides=[2,1], dilations=[2,1]")),
    ("conv_in_4_columns", layer((2, 3, 2, 2, 3), "pads=[1,0,1,0,1,1]", bias=False)),
    ("conv_in_8_columns", layer((3, 2, 5), "pads=[4,4]")),
    ("conv_in_16_columns", layer((1, 4, 7), "pads=[3,3]")),
    ("conv_transpose_as_conv", layer((3, 2, 8), "strides=[4], pads=[2,2]", "ConvTranspose")),
    ("conv_transpose_as_conv", layer((3, 2, 3), "", "ConvTranspose", bias=False)),
    ("conv_transpose_as_conv", layer((3, 2, 2, 2), "strides=[2,2]", "ConvTranspose")),
    (
        "conv_transpose_as_conv",
        layer((2, 3, 6, 4), "strides=[3,2], pads=[0,1,2,1], output_padding=[2,0]", "ConvTranspose"),
    ),
    ("conv_transpose_as_conv", layer((2, 2, 2, 3, 4), "strides=[2,1,2]", "ConvTranspose")),
    ("conv_in_tiles_of_8", layer((32, 33, 3), "pads=[1,1]")),
    ("conv_in_tiles_of_8", layer((33, 32, 4), "pads=[9,0], dilations=[2]", bias=False)),
    ("conv_in_tiles_of_16", layer((34, 32, 7), "pads=[9,9], dilations=[3]")),
    ("conv_in_tiles_of_16", layer((32, 32, 8))),
    ("conv_in_tiles_of_32", layer((32, 35, 11), "pads=[0,70]")),
    ("conv_in_tiles_of_48", layer((32, 32, 11), "pads=[25,25], dilations=[5]")),
]
EACH = pytest.mark.parametrize(("form", "case"), CASES, ids=[form for form, _ in CASES])


def applied(form, text, constants, **options):
    original, decisions = parse(text, constants=constants), {"choices": [{"form": form}]}
    result = onnxopt.optimize(original, verify=False, decisions=decisions, **options)
    assert result.report["tuning"]["choices"]
    return original, result.model


@pytest.mark.sampled(3)
@EACH
@pytest.mark.parametrize("opset", [11, 18])
def test_a_form_computes_the_same_at_every_size(form, case, opset):
    assert_rewrites(case[0], None, FORMS[form], constants=case[1], opset=opset)


@EACH
def test_only_the_forms_that_say_so_spread_a_nan(form, case):
    original, result = applied(form, *case)
    dims = original.graph.input[0].type.tensor_type.shape.dim
    x = rand(2, dims[1].dim_value, *[(150, 20, 6)[len(dims) - 3]] * (len(dims) - 2))
    x[(0, 0, *(size // 2 + 1 for size in x.shape[2:]))] = np.nan
    (expected,), (found,) = (session(each).run(None, {"x": x}) for each in (original, result))
    assert np.isnan(expected).any()
    assert np.isnan(found[np.isnan(expected)]).all()
    assert_same(expected[1], found[1])
    assert form in SPREADING or (np.isnan(found) == np.isnan(expected)).all()


@EACH
def test_fixed_sizes_leave_no_arithmetic_on_shapes(form, case):
    dims = dict.fromkeys((dim for dim in "HWD" if f",{dim}" in case[0]), 12) | {"N": 2}
    assert "Shape" not in ops(applied(form, *case, dim=dims, require_static=True)[1])


@pytest.mark.parametrize(
    ("form", "case"),
    [
        ("conv_1d_as_2d", layer((4, 3, 3, 3))),
        ("conv_1d_as_2d", layer((4, 3, 3), 'auto_pad="SAME_UPPER"')),
        ("conv_in_2_columns", layer((4, 3, 3), "strides=[2]")),
        ("conv_in_2_columns", layer((4, 3, 3), "dilations=[2]")),
        ("conv_in_2_columns", layer((4, 2, 3), "group=2", group=2)),
        ("conv_in_4_columns", layer((16, 3, 3))),
        ("conv_transpose_as_conv", layer((3, 2, 3), "strides=[2]", "ConvTranspose")),
        ("conv_transpose_as_conv", layer((3, 2, 4), "dilations=[2]", "ConvTranspose")),
        (
            "conv_transpose_as_conv",
            layer((3, 2, 4), "strides=[2], output_padding=[1]", "ConvTranspose"),
        ),
        ("conv_in_tiles_of_8", layer((32, 32, 7))),
        ("conv_in_tiles_of_16", layer((32, 32, 7), "strides=[2]")),
        ("conv_in_tiles_of_16", layer((32, 32, 3, 3))),
        ("conv_in_tiles_of_48", layer((32, 32, 3))),  # whose weight would grow 32 times
    ],
)
def test_near_misses_stay(form, case):
    assert_unchanged(case[0], FORMS[form], constants=case[1])


def test_no_tiled_weight_takes_hundreds_of_megabytes():
    text, constants = layer((600, 600, 7))
    decisions = {"choices": [{"form": "conv_in_tiles_of_48"}]}
    result = onnxopt.optimize(parse(text, constants=constants), verify=False, decisions=decisions)
    assert ops(result.model) == {"Conv": 1}


def test_an_infinite_weight_stays_in_its_form():
    text, constants = layer((4, 3, 3), "pads=[1,1]")
    constants["w"][0, 0, 0] = np.inf
    assert_unchanged(text, FORMS["conv_1d_as_2d"], constants=constants)


def test_the_unit_axis_is_kept_from_one_convolution_to_the_next():
    text = """(float[N,2,L] x) => (y) { a = Conv(x, W2x2x1)  r = Relu(a)
        b = Conv<pads=[1,1]>(r, W2x2x3)  s = Add(a, b)  y = Mul(s, 0.5) }"""
    assert_rewrites(text, None, FORMS["conv_1d_as_2d"])
    graph = applied("conv_1d_as_2d", text, None)[1].graph
    assert [node.op_type for node in graph.node].count("Squeeze") == 1
    assert graph.node[-1].op_type == "Squeeze"


def test_a_scale_and_a_shift_become_a_depthwise_convolution():
    head = "(float[N,2,H,W] x) => (y) { c = Conv(x, w)  r = Relu(c) "
    constants = {"w": rand(3, 2, 2, 2), "t": rand(3, 1, 1)}
    form, after = FORMS["scale_as_conv"], head + "y = Conv<group=3>(r, W, W) }"
    assert_rewrites(head + "y = Add(t, r) }", after, form, constants=constants)
    text = head + "m = Mul(r, 2.0)  a = Add(m, t)  y = Conv<pads=[1,1,1,1]>(a, W2x3x3x3) }"
    decisions = {"choices": [{"form": "scale_as_conv", "tensor": "a"}]}
    result = onnxopt.optimize(parse(text, constants=constants), decisions=decisions)
    assert ops(result.model) == {"Conv": 3, "Relu": 1}
    assert result.report["verification"]["verdict"] == "agree"


@pytest.mark.parametrize(
    "body",
    [
        "y = Mul(x, 2.0)",  # the image may have no pixels
        "c = Conv(x, W3x2x1x1)  y = Mul(c, W3)",  # along the width
        "c = Conv(x, W3x2x1x1)  y = Mul(c, W1x1x1x1x1)",  # which adds an axis
    ],
)
def test_other_scales_stay(body):
    assert_unchanged(f"(float[N,2,H,3] x) => (y) {{ {body} }}", FORMS["scale_as_conv"])


def test_no_form_applies_unasked():
    text, constants = layer((32, 32, 7))
    assert ops(onnxopt.optimize(parse(text, constants=constants), verify=False).model) == {
        "Conv": 1
    }

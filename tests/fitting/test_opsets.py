import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt.fitting import opsets
from tests.rules.harness import parse, typed
from tests.support import assert_holds, both_ways, f32, model, ops, optimized, rand, session, xs

IMAGE = "float[N,4,5,6] x"


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Upsample<scales=[1.0,1.0,2.0,3.0]>(x)"),
        (9, 'y = Upsample<mode="linear">(x, [1.0,1.0,2.0,1.5])'),
        (10, "y = Resize(x, [1.0,1.0,0.6,1.5])"),
        (10, 'y = Resize<mode="linear">(x, [1.0,1.0,0.6,0.5])'),
        (11, "y = Softmax(x)"),
        (7, "y = LogSoftmax<axis=3>(x)"),
        (11, "y = Hardmax<axis=2>(x)"),
        (7, "y = Clip<min=-0.5>(x)"),
        (7, "y = Pad<pads=[0,0,1,1,0,0,1,1], value=2.0>(x)"),
        (7, "y = Slice<starts=[1], ends=[3], axes=[2]>(x)"),
        (7, "y, y2 = Split<axis=1>(x)"),
        (11, "u = Unsqueeze<axes=[0,2]>(x)  y = ReduceMax<axes=[1], keepdims=0>(u)"),
        (9, "y = MeanVarianceNormalization(x)"),
        (7, "y, y2 = TopK<k=2>(x)"),
        (7, "y = BatchNormalization<spatial=1>(x, W4, W4a, W4b, P4)"),
        (16, 'g = Slice(x, [0], [2], [3])  y = GridSample<mode="bicubic">(x, g)'),
    ],
)
def test_ops_whose_form_changed_compute_the_same(opset, body):
    result = assert_holds(typed(parse(IMAGE, body, opset)), options={"opset": 21})
    assert [entry.version for entry in result.opset_import] == [21]


def test_group_normalization_gets_its_scale_per_channel():
    original = parse(IMAGE, "y = GroupNormalization<num_groups=2>(x, W2, W2a)")
    assert_holds(typed(original), options={"opset": 21})


def test_functions_output_dims_and_subgraphs_survive_and_the_ir_version_follows():
    original = model(
        """(bool c, float[N,3] x) => (float[rows,1] y) { t = local.Largest(x)
        y = If(c) <then_branch = a () => (float[N,1] r) { r = ReduceMin<axes = [1]>(t) },
                   else_branch = b () => (float[N,1] r) { r = local.Leaky<slope = 0.5>(t) }> }
        <domain: "local", opset_import: ["": 13]> Largest (a) => (b) { b = ReduceMax<axes = [1]>(a) }
        <domain: "local", opset_import: ["": 13]> Leaky <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        opset=13,
        ir=8,
        domains={"local": 1},
    )
    result = assert_holds(original, both_ways(x=rand(2, 3)), options={"opset": 23})
    assert [(f.name, f.opset_import[0].version) for f in result.functions] == [
        ("Largest", 23),
        ("Leaky", 23),
    ]
    assert (result.ir_version, result.graph.output) == (11, original.graph.output)


def test_a_function_whose_attribute_becomes_an_operand_is_inlined():
    original = model(
        """(float[N,3] x) => (float[N,1] y) { y = local.Largest<along = [1]>(x) }
        <domain: "local", opset_import: ["": 13]> Largest <along> (a) => (b) { b = ReduceMax<axes: ints = @along>(a) }""",
        opset=13,
        domains={"local": 1},
    )
    assert ops(assert_holds(original, options={"opset": 18})) == {"ReduceMax": 1}


def test_weights_of_an_ir_3_model_do_not_become_inputs():
    text = "(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    result = optimized(model(text, opset=8, ir=3, w=f32([1, 2])), opset=13)
    onnx.checker.check_model(result, full_check=True)
    assert [info.name for info in result.graph.input] == ["x"]


def test_an_opset_without_a_kernel_is_refused_with_the_highest_that_works(monkeypatch):
    def loads(probe, real=opsets.loads):
        too_new = probe.opset_import[0].version >= 22 and "RandomNormalLike" in ops(probe)
        return not too_new and real(probe)

    monkeypatch.setattr(opsets, "loads", loads)  # whatever the installed onnxruntime has
    original = model("(float[2] x) => (float[2] y) { y = RandomNormalLike(x) }", opset=15)
    with pytest.raises(onnxopt.InputError, match=r"RandomNormalLike at opset 23; .* works is 21"):
        optimized(original, opset=23)


@pytest.mark.parametrize(("opset", "message"), [(6, "no further than 7"), (999, r"works is 2\d")])
def test_an_opset_out_of_reach_is_refused(opset, message):
    with pytest.raises(onnxopt.InputError, match=message):
        optimized(model("(float x) => (float y) { y = Neg(x) }"), opset=opset)


def test_a_softmax_over_several_axes_still_takes_empty_inputs():
    original = typed(parse("float[N,M,K,4] x", "y = Softmax<axis=1>(x)", 11))
    assert_holds(original, xs((2, 3, 5, 4), (2, 3, 0, 4)), options={"opset": 17})


@pytest.mark.parametrize(
    ("dtype", "call"),
    [
        ("double", "Pad<pads=[0,1,0,1], value=2.0>"),
        ("float16", "Pad<pads=[0,1,0,1]>"),
        ("float16", "Clip<min=0.0, max=0.5>"),
    ],
)
def test_attributes_that_become_operands_take_the_dtype_of_the_data(dtype, call):
    assert_holds(typed(parse(f"{dtype}[2,3] x", f"y = {call}(x)", 10)), options={"opset": 13})


def test_in_a_function_they_follow_the_dtype_of_each_call():
    original = model(
        """(double[2] x) => (double[4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 10]> F (a) => (b) { b = Pad<pads = [1, 1], value = 2.0>(a) }""",
        opset=10,
        domains={"local": 1},
    )
    assert_holds(original, options={"opset": 15})


@pytest.mark.parametrize(
    ("opset", "body", "message"),
    [
        (9, "a, m = Dropout(x)  y = Mul(a, m)", "its mask would change; .* works is 9"),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn">(x, [0.0], [1.0,1.0,2.0,2.0])',
            "^Resize node 'y' cannot be converted: [^/]*; .* works is 12",
        ),
    ],
)
def test_a_node_without_an_equal_is_refused(opset, body, message):
    with pytest.raises(onnxopt.InputError, match=message):
        optimized(parse(IMAGE, body, opset), opset=19)


def test_a_scan_with_a_batch_axis_names_its_own_opset():
    text = """(float[1,2] s, float[1,3,2] x) => (float[1,2] y) {
        y = Scan<num_scan_inputs = 1, body = b (float[2] a, float[2] b) => (float[2] c) { c = Add(a, b) }>(, s, x) }"""
    with pytest.raises(onnxopt.InputError, match=r"batch axis; .* works is 8$"):
        optimized(model(text, opset=8), opset=13)


def test_a_model_with_training_graphs_names_its_own_opset():
    original = model("(float x) => (float y) { y = Neg(x) }", opset=13)
    original.training_info.add()
    with pytest.raises(onnxopt.InputError, match=r"training graphs; .* works is 13$"):
        optimized(original, opset=18)


def test_the_highest_opset_that_is_named_for_int8_activations_works():
    body = """q = QuantizeLinear(x, 0.1, zero)  d = DequantizeLinear(q, 0.1, zero)
        t = Transpose(d)  y = MaxPool<kernel_shape=[1,1]>(t)"""
    original = parse(IMAGE, body, 13, zero=np.array(0, np.int8))
    with pytest.raises(onnxopt.InputError) as caught:
        optimized(original, opset=999)
    session(optimized(original, opset=int(str(caught.value).split()[-1])))

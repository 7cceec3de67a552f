"""What no pass rewrites must come out as it went in."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from tests.support import (
    assert_holds,
    both_ways,
    f32,
    model,
    ops,
    optimized,
    rand,
    session,
    weights,
)

UNKNOWN_FIELD = b"\xfa\xff\x03\x05extra"  # field 8191, length-delimited
DTYPES = sorted(helper.get_all_tensor_dtypes())


def sample(dtype, count):
    if dtype == TensorProto.STRING:
        return np.array([f"é{i}" for i in range(count)], object)
    return (np.arange(count) % 2).astype(np.float32).astype(helper.tensor_dtype_to_np_dtype(dtype))


@pytest.mark.sampled(5)
@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("count", [0, 5, 4099])
@pytest.mark.parametrize("dtype", DTYPES, ids=TensorProto.DataType.Name)
def test_every_dtype_survives_and_pools_across_storage_fields(tmp_path, dtype, count, external):
    array = sample(dtype, count)
    original = model(
        "() => (float y) { y = custom.Use(raw, typed) }",
        domains={"custom": 1},
        raw=array,
        typed=helper.make_tensor("", dtype, [count], array),
    )
    onnxopt.optimize(original, tmp_path / "out.onnx", verify=False, external_data=external)
    (kept,) = weights(onnx.load(tmp_path / "out.onnx")).values()
    assert kept.dtype == array.dtype
    assert kept.tolist() == array.tolist() or kept.tobytes() == array.tobytes()


def test_notes_and_unknown_fields_survive_at_every_level():
    original = model(
        "(float[N,512] x) => (float[N,512] y) { t = Add(x, w)  y = custom.Op<k = 3>(t) }",
        domains={"custom": 7},
        w=rand(512),
    )
    graph = original.graph
    for part in (original, graph, *graph.node, *graph.initializer, *graph.input):
        part.doc_string = "a note"
        part.metadata_props.add(key="k", value="v")
        part.MergeFromString(UNKNOWN_FIELD)
    graph.node[1].attribute[0].MergeFromString(UNKNOWN_FIELD)
    result = optimized(original)
    del result.graph.value_info[:]
    assert result.SerializeToString() == original.SerializeToString()


def test_large_tensors_in_attributes_and_functions_survive():
    big = numpy_helper.from_array(rand(600))
    original = model(
        """(float[600] x) => (float[600] y) { t = local.F(x)  y = custom.Op(t) }
        <domain: "local", opset_import: ["": 18]> F (a) => (b) { k = Constant<value_int = 0>()  b = Add(a, k) }""",
        domains={"custom": 1, "local": 1},
    )
    original.graph.node[1].attribute.append(helper.make_attribute("table", [big, big]))
    original.functions[0].node[0].attribute[0].CopyFrom(helper.make_attribute("value", big))
    result = optimized(original)
    assert result.graph.node[1] == original.graph.node[1]
    assert result.functions[0].node[0].attribute[0].t == big


def test_annotated_tensors_keep_their_names_and_parameters():
    original = model(
        "(float[2] x) => (float[2] y) { a = Relu(x)  b = Relu(x)  c = Identity(b)  y = Add(a, c) }",
        scale_a=f32(0.5),
        scale_c=f32(0.5),
    )
    for name in "ac":
        note = original.graph.quantization_annotation.add(tensor_name=name)
        note.quant_parameter_tensor_names.add(key="SCALE_TENSOR", value=f"scale_{name}")
    result = assert_holds(original)
    assert result.graph.quantization_annotation == original.graph.quantization_annotation
    assert list(result.graph.node[-1].input) == ["a", "c"]
    assert set(weights(result)) == {"scale_a", "scale_c"}
    cut = optimized(original, outputs="a")
    assert [note.tensor_name for note in cut.graph.quantization_annotation] == ["a"]
    assert set(weights(cut)) == {"scale_a"}


def test_weights_that_training_updates_are_not_constants():
    original = model("(float[2] x) => (float[2] y) { n = Neg(w)  y = Add(x, n) }", w=f32([1, 2]))
    training = original.training_info.add()
    training.algorithm.CopyFrom(
        onnx.parser.parse_graph("t () => (float[2] new) { new = Sub(w, y) }")
    )
    training.update_binding.add(key="w", value="new")
    result = optimized(original)
    assert result.training_info == original.training_info
    assert ops(result)["Neg"] == 1


def test_sharding_specs_follow_their_tensors():
    original = model("(float[2] x) => (float[2] y) { t = Identity(x)  y = Relu(t) }", ir=11)
    configuration = original.graph.node[1].device_configurations.add(configuration_id="c")
    configuration.sharding_spec.add(tensor_name="t")
    (node,) = optimized(original).graph.node
    assert node.device_configurations[0].sharding_spec[0].tensor_name == "x"


def test_nodes_out_of_order_are_sorted_with_their_captures():
    original = model(
        """(bool c, float[2] x) => (float[2] y) {
        y = If(c) <then_branch = t () => (float[2] r) { r = Neg(q)  q = Sin(b) },
                   else_branch = e () => (float[2] r) { r = Abs(x) }>
        b = Exp(a)  a = Cos(x) }"""
    )
    result = optimized(original)
    assert [node.op_type for node in result.graph.node] == ["Cos", "Exp", "If"]
    (found,) = session(result).run(None, {"c": np.array(True), "x": f32([0, 0])})
    np.testing.assert_allclose(found, -np.sin(np.e), rtol=1e-6)


def test_a_loop_input_that_hides_an_outer_name_captures_nothing():
    original = model(
        """(int64 n, float[2] x) => (float[2] y) { alias = Identity(x)
        y = Loop(n, , x) <body = b (int64 i, bool ci, float[2] x) => (bool co, float[2] t) {
            co = Identity(ci)  t = Add(x, alias) }> }"""
    )
    (found,) = session(optimized(original)).run(None, {"n": np.array(2), "x": f32([1, 2])})
    assert found.tolist() == [3, 6]


def test_a_newer_opset_passes_through_with_a_note():
    result = onnxopt.optimize(model("(float x) => (float y) { t = Identity(x)  y = Relu(t) }", 99))
    assert ops(result.model) == {"Identity": 1, "Relu": 1}
    assert "opset 99" in result.report["warnings"][-1]


def test_a_long_chain_needs_no_recursion():
    chain = " ".join(f"t{i + 1} = Sin(t{i})" for i in reversed(range(5000)))
    assert ops(optimized(model(f"(float t0) => (float t5000) {{ {chain} }}"))) == {"Sin": 5000}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(nowhere)", "needs 'nowhere'"),
        ("t = Relu(x)", "needs 'y'"),
        ("y = Relu(x)  y = Neg(x)", "'y' is defined twice"),
        ("a = Add(x, y)  y = Neg(a)", "cycle"),
        ("y = Add(x)", "cannot take 1 inputs"),
        ("y = Cast(x)", "required attribute 'to'"),
        (
            'y = l.F(x) } <domain: "l", opset_import: ["l": 1]> F (a) => (b) { b = l.F(a)',
            "calls itself",
        ),
    ],
)
def test_what_is_no_graph_is_refused(body, message):
    with pytest.raises(onnxopt.InputError, match=message):
        optimized(model(f"(float x) => (float y) {{ {body} }}", domains={"l": 1}))


@pytest.mark.parametrize("data", [{"raw_data": bytes(7)}, {"float_data": [1]}, {}])
def test_data_that_does_not_fit_its_shape_is_refused(data):
    weight = TensorProto(data_type=TensorProto.FLOAT, dims=[2], **data)
    with pytest.raises(onnxopt.InputError, match=r"'w' does not fit its type, float\[2\]"):
        optimized(model("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=weight))


def test_a_constant_that_a_branch_returns_without_a_type_gets_one():
    original = model(
        """(bool c, float[2] x) => (float[2] y) { y = If(c) <then_branch = a () => (p) { p = Neg(x) },
        else_branch = b () => (q) { q = Constant<value = float[2] {1, 2}>() }> }"""
    )
    assert_holds(original, both_ways(x=rand(2)))


def test_a_constant_that_becomes_an_ir_3_input_has_a_shape():
    text = "(float[2] x) => (float[2] y) { k = Constant<value = float[2] {1, 2}>()  y = Add(x, k) }"
    original = model(text, opset=8, ir=3)
    original.graph.value_info.append(helper.make_tensor_value_info("k", TensorProto.FLOAT, None))
    assert_holds(original)


def test_a_model_that_folds_away_still_imports_an_opset():
    original = model(
        "() => (float[2] y) { y = ai.onnx.ml.Binarizer(w) }",
        domains={"ai.onnx.ml": 1},
        w=f32([-1, 1]),
    )
    del original.opset_import[0]
    assert weights(assert_holds(original))["y"].tolist() == [0, 1]


def test_a_name_that_is_not_text_is_refused():
    data = model("(float x) => (float y) { QQ = Neg(x)  y = Abs(QQ) }").SerializeToString()
    with pytest.raises(onnxopt.InputError, match="UTF-8"):
        optimized(onnx.ModelProto.FromString(data.replace(b"QQ", b"\xff\xfe")))

"""Traps in old opsets, functions, other domains and non-tensor types."""

import onnx
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator

import onnxopt
from tests.support import assert_holds, f32, i64, model, optimized, rand, xs


def test_softmax_opset_11():
    """Before opset 13 Softmax flattens from its axis on, also when folded."""
    assert_holds(
        model(
            """(float[2,3,4] x) => (float[2,3,4] y) {
        k = Softmax<axis = 1>(w)  t = Softmax(x)  y = Add(t, k) }""",
            opset=11,
            ir=6,
            w=rand(2, 3, 4),
        ),
        xs((2, 3, 4)),
    )


def test_ir3_opset_8():
    """In an IR 3 model every initializer, new ones too, is listed as an input; axes are attributes."""
    assert_holds(
        model(
            """(float[N,3] x, float[3] w) => (float[N,2] y) {
        u = Unsqueeze<axes = [0]>(w)  t = Mul(x, u)  c = Clip<min = -1.0, max = 1.0>(t)
        y = Slice<starts = [1], ends = [3], axes = [1]>(c) }""",
            opset=8,
            ir=3,
            w=rand(3),
        ),
        xs((1, 3), (2, 3)),
    )


def test_function_attribute_refs():
    """Attribute references, nested calls and attribute defaults resolve per call site."""
    assert_holds(
        model(
            """(float[4] x) => (float[4] a, float[4] b) {
        a = local.Outer<slope = 0.5, gain = 2.0>(x)  b = local.Outer<slope = 0.1>(x) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer <slope, gain: float = 3.0> (t) => (r) {
            k = Constant<value_float: float = @gain>()  u = local.Inner<a: float = @slope>(t)  r = Mul(u, k) }
        <domain: "local", opset_import: ["": 18]> Inner <a> (t) => (r) { r = LeakyRelu<alpha: float = @a>(t) }""",
            domains={"local": 1},
        ),
        [{"x": f32([-2, -1, 0, 3])}],
    )


def test_function_named_like_builtin():
    """local.Identity is not the standard Identity."""
    assert_holds(
        model(
            """(float[2] x) => (float[2] y) { t = local.Identity(x)  y = Exp(t) }
        <domain: "local", opset_import: ["": 18]> Identity (t) => (r) { r = Neg(t) }""",
            domains={"local": 1},
        ),
        xs((2,)),
    )


def test_ml_ops():
    """ai.onnx.ml nodes and a sequence-of-maps output pass through."""
    m = model(
        """(float[N,2] x) => (float[N,2] y) {
        a = ai.onnx.ml.Scaler<offset = [1.0, 2.0], scale = [2.0, 3.0]>(x)  b = Identity(a)
        y = ai.onnx.ml.Normalizer<norm = "L2">(b)
        maps = ai.onnx.ml.ZipMap<classlabels_strings = ["no", "yes"]>(y) }""",
        domains={"ai.onnx.ml": 3},
    )
    entry = helper.make_map_type_proto(
        TensorProto.STRING, helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    )
    m.graph.output.append(helper.make_value_info("maps", helper.make_sequence_type_proto(entry)))
    assert_holds(m, xs((1, 2), (3, 2)))


def test_microsoft_ops():
    """com.microsoft nodes pass through, also where all their operands are constants."""
    assert_holds(
        model(
            """(float[N,3] x) => (float[?,?] y, int64[2] s) {
        k = com.microsoft.Gelu(w)  y = com.microsoft.FusedMatMul<transB = 1, alpha = 0.5>(x, k)  s = Shape(y) }""",
            domains={"com.microsoft": 1},
            w=rand(5, 3),
        ),
        xs((1, 3), (4, 3)),
    )


def test_sequences_and_optionals():
    """Constant sequences, an uneven SplitToSequence and an optional input keep their meaning."""
    assert_holds(
        model(
            """(float[5] x, optional(float[2]) o) => (seq(float[?]) all, float[?] tail, bool has) {
        k = SequenceConstruct(w, w)  parts = SplitToSequence(x, two)  tail = SequenceAt(parts, last)
        all = SequenceInsert(k, tail)  has = OptionalHasElement(o) }""",
            w=rand(2),
            two=i64(2),
            last=i64(-1),
        ),
        [{"x": rand(5), "o": rand(2)}, {"x": rand(5), "o": None}],
    )


@pytest.mark.parametrize("opset", [None, 21])
def test_nodes_stay_on_their_devices(opset):
    original = model(
        "(float[N,4] x) => (float[N] y) { m = MatMul(x, w)  a = Add(m, b)  y = ReduceMax<axes=[1], keepdims=0>(a) }",
        17,
        11,
        w=rand(4, 4),
        b=rand(4),
    )
    original.configuration.add(name="three", num_devices=3)
    for stage, node in enumerate(original.graph.node):
        placed = node.device_configurations.add(configuration_id="three", pipeline_stage=stage)
        placed.sharding_spec.add(tensor_name=node.input[0], device=[stage])
    found = [
        (node.op_type, placed.pipeline_stage, [s.tensor_name for s in placed.sharding_spec])
        for node in optimized(original, opset=opset).graph.node
        for placed in node.device_configurations
    ]
    assert found == [("MatMul", 0, ["x"]), ("Add", 1, ["m"]), ("ReduceMax", 2, ["a"])]


@pytest.mark.skipif(onnx.defs.onnx_opset_version() < 29, reason="needs opset 29")
@pytest.mark.parametrize(("shape", "flipped"), [((3,), 0), ((3, 3, 3), 0), ((2, 3, 5), 1)])
def test_gemm_takes_any_rank_from_opset_29(shape, flipped):
    original = model(
        f"(float{list(shape)} x) => (int64[?] y) {{ g = Gemm<transA={flipped}>(x, w)  y = Shape(g) }}",
        29,
        14,
        w=rand(3, 4),
    )
    (found,) = ReferenceEvaluator(optimized(original)).run(None, {"x": rand(*shape)})
    assert found.tolist() == ([2, 5, 4] if flipped else [*shape[:-1], 4])


def test_a_rule_builds_only_ops_that_take_the_dtype():
    original = model(
        "(float8e4m3fn[1,4] x) => (float8e4m3fn[4] y) { a = Reshape(x, square)  y = Reshape(a, flat) }",
        19,
        square=i64([2, 2]),
        flat=i64([4]),
    )
    onnx.checker.check_model(optimized(original), full_check=True)


@pytest.mark.parametrize(("dtype", "op"), [("int64", "ReduceLogSumExp"), ("int16", "Shrink")])
def test_a_definition_that_onnxruntime_would_not_follow_is_refused(dtype, op):
    with pytest.raises(onnxopt.TargetError, match=op):
        optimized(model(f"({dtype}[2,3] x) => (y) {{ y = {op}(x) }}"), avoid_ops=op)

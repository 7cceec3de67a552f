import itertools
import re

import numpy as np
import onnx
import pytest
from onnx import defs

import onnxopt
from onnxopt.fitting.lowering import changes, schemas
from onnxopt.ir.schemas import NEWEST_OPSET
from onnxopt.rewrite.rules import rule
from onnxopt.runtime.session import empty_model, loads
from tests.rules.harness import parse, typed, valid_feeds
from tests.support import assert_same, f32, graphs, model, ops, optimized, rand, session

IMAGE = "float[N,4,5,6] x"
INTEGERS = "t = Mul(x, 9.0)  i = Cast<to=7>(t)"
IR_VERSIONS = {7: 3, 8: 3, 9: 4, 10: 5, 11: 6, 12: 7, 13: 7, 14: 7, 15: 8, 17: 8, 18: 8, 19: 9}


def assert_lowers(original, opset, feeds=None, **options):
    result = optimized(original, opset=opset, **options)
    onnx.checker.check_model(result, full_check=True)
    assert {entry.domain: entry.version for entry in result.opset_import}[""] == opset
    before, after = session(original), session(result)
    assert [port.name for port in after.get_inputs()] == [i.name for i in original.graph.input]
    feeds = feeds or list(valid_feeds(original))
    assert feeds
    for feed in feeds:
        assert_same(before.run(None, feed), after.run(None, feed), False)
    if opset < 11:  # onnxruntime would take these all the same
        assert not list(negative_arguments(result))
    return result


def negative_arguments(result):
    for graph in graphs(result.graph):
        stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
        for node in graph.node:
            found = [[a.i, *a.ints] for a in node.attribute if a.name in ("axis", "axes")]
            position = {"Gather": 1, "Slice": 3}.get(node.op_type, 9)
            found += [stored.get(name, 0) for name in node.input[position : position + 1]]
            yield from (node.op_type for numbers in found if np.min(numbers, initial=0) < 0)


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Softmax(x)  y2 = LogSoftmax<axis=1>(x)  y3 = Hardmax<axis=-2>(x)"),
        (7, "y = ReduceMax<keepdims=0>(x, [-1, 1])  y2 = ReduceSum(x)"),
        (7, "y = ReduceL1<noop_with_empty_axes=1>(x)"),
        (7, "y = Unsqueeze(x, [-1, 0])  y2 = Concat<axis=-2>(x, x)  y3 = Flatten<axis=-1>(x)"),
        (7, "y, y2, y3 = Split<axis=-2, num_outputs=3>(x)"),
        (10, "y, y2 = Split<axis=0, num_outputs=2>(x)"),
        (7, "y = Slice(x, [-1, 1], [-4, 9], [-1, 2], [-2, 1])"),
        (10, "y = Slice(x, [0], [9], [-4], [2])"),
        (
            9,
            "s = Shape<end=1>(x)  n = Neg(s)  b = Concat<axis=0>(n, [1])  e = Concat<axis=0>([END], s)  y = Slice(x, b, e, [2, -1])",
        ),
        (7, "y = Max(x, W6)  m = ReduceMean(x, [0, 1])  y2 = Min(m, x, 0.5)"),
        (7, "y = Shape<start=-4, end=2>(x)"),
        (7, "y = Clip(x, -0.5)  y2 = Clip(x, , 0.25)"),
        (9, "m = ReduceMean<keepdims=0>(x)  y = Clip(x, m)"),
        (7, "y = Pad(x, [1, 0, 2, 3], 2.0, [-1, 1])"),
        (7, "y, y2 = TopK<axis=-2>(x, [2])"),
        (7, "y = ArgMax<axis=-1, select_last_index=1>(x)"),
        (7, "y = Gather<axis=-1>(x, [-1, 2])  y2 = Gather(x, [-1])"),
        (7, "t = Tanh(x)  s = Add(t, t)  i = Cast<to=7>(s)  y = Gather(P4, i)"),
        (9, "t = Tanh(x)  s = Add(t, t)  i = Cast<to=6>(s)  y = GatherElements<axis=2>(x, i)"),
        (7, "y = LayerNormalization<axis=-1>(x, W6, W6a)  y2 = HardSwish(x)"),
        (9, "y = Gelu(x)  y2 = Mish(x)"),
        (7, "f = Flatten<axis=3>(x)  y = Gemm<alpha=2.0, beta=3.0, transA=1>(f, f)"),
        (9, "y = Trilu(x, 1)  t = Transpose(x)  y2 = Trilu<upper=0>(t)"),
        (7, "t = Relu(x)  y = Equal(x, t)"),
        (7, "t = Log(x)  y = IsNaN(t)  r = Relu(x)  u = Log(r)  y2 = IsInf<detect_positive=0>(u)"),
        (7, "y = GreaterOrEqual(x, 0.0)  y2 = Sum(x, W6, x)"),
        (9, f"{INTEGERS}  y = Max(i, 2)  y2 = Clip(i, -3, 4)  y3 = Mod(i, -4)"),
        (7, f"{INTEGERS}  y = Less(i, 3)"),
        (7, f"{INTEGERS}  b = Cast<to=3>(i)  y = Mul(b, b)  y2 = Relu(b)"),
        (11, f"{INTEGERS}  a = Abs(i)  y = Pow(x, a)  y2 = Pow(x, 3)"),
        (7, "s = Shape(x)  y = ConstantOfShape<value=int32[1]{3}>(s)"),
        (9, "s = Shape(x)  n = Gather(s, 0)  y = Range(7, n, -2)  y2 = Range(3, n, 1)"),
        (11, "b = Less(x, 1.0)  y = ReduceMin(b, [0])  y2 = ReduceMax(b, [0, 1])"),
        (7, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
        (7, "y = MaxPool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1, dilations=[1,1]>(x)"),
        (7, "y = AveragePool<kernel_shape=[2,3], strides=[2,2], ceil_mode=1>(x)"),
        (19, "y = MaxPool<kernel_shape=[2,2], strides=[2,2], pads=[1,1,1,1], ceil_mode=1>(x)"),
        (7, "y = Resize<axes=[3, 2]>(x, , [2.0, 3.0])"),
        (11, 'y = Resize<mode="cubic">(x, , [1.0, 1.0, 0.5, 1.5])'),
        (
            10,
            'y = Resize<mode="linear", coordinate_transformation_mode="asymmetric">(x, , [1.0,1.0,0.5,1.5])',
        ),
    ],
)
def test_a_lowered_op_computes_the_same(opset, body):
    original = typed(parse(IMAGE, body, 22))
    assert assert_lowers(original, opset).ir_version == IR_VERSIONS[opset]


@pytest.mark.parametrize("opset", [7, 11])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
@pytest.mark.parametrize(("length", "keepdims"), [(1, 0), (4, 0), (4, 1)])
def test_the_last_extreme_is_the_same_among_ties_and_nans(op, opset, length, keepdims):
    body = f"y = {op}<axis=1, keepdims={keepdims}, select_last_index=1>(x)"
    x = f32(list(itertools.product([np.nan, -np.inf, 1, np.inf], repeat=length)))
    assert_lowers(typed(parse(f"float[N,{length}] x", body)), opset, [{"x": x}])


@pytest.mark.parametrize("node", ["y, i = MaxPool<", "y = MaxPool<storage_order=1, "])
def test_a_max_pool_keeps_the_kernel_that_decides_where_nans_go(node):
    original = typed(parse(IMAGE, f"{node}kernel_shape=[2,2]>(x)"))
    x = np.where(rand(2, 4, 5, 6) > 0.5, np.nan, rand(2, 4, 5, 6, seed=1))
    assert_lowers(original, 8, [{"x": x}])
    with pytest.raises(onnxopt.TargetError, match=r"MaxPool node 'y'.* works is 8"):
        optimized(original, opset=7)


def test_indices_that_are_fed_count_from_the_front():
    text = "(float[N] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }"
    result = assert_lowers(model(text), 9, [{"x": f32([1, 2, 3]), "i": np.array([-1, 0])}])
    (indices,) = (
        node.input[1]
        for node in result.graph.node
        if node.op_type == "Gather" and node.output == ["y"]
    )
    result.graph.output.add(name=indices)
    assert session(result).run(None, {"x": f32([1, 2, 3]), "i": np.array([-1, 0])})[1].tolist() == [
        2,
        0,
    ]


def test_a_reshape_still_makes_axes_of_size_zero():
    text = "(float[A,B] x, int64[3] s) => (float[?,?,?] y) { y = Reshape<allowzero=1>(x, s) }"
    pairs = [((0, 4), (3, 0, 2)), ((2, 0), (0, 0, 5)), ((2, 6), (3, -1, 2)), ((0, 6), (2, 3, -1))]
    feeds = [{"x": np.ones(shape, np.float32), "s": np.array(target)} for shape, target in pairs]
    assert_lowers(model(text), 11, feeds)


def test_a_reshape_whose_zeros_would_be_copied_only_loses_its_attribute():
    body = "n = Shape<end=1>(x)  s = Concat<axis=0>(n, [20, 6])  y = Reshape<allowzero=1>(x, s)"
    assert "Expand" not in ops(
        assert_lowers(typed(parse(IMAGE, body)), 13, only=["fold_constants"])
    )


NESTED = """(float[N,3] x, bool c) => (float[N,1] y, float[2] z) {
        y, z = If(c) <
            then_branch = a () => (float[N,1] p, float[2] q) {
                p = local.Largest<along = [-1]>(x)  q = Constant<value_floats = [1.0, 2.0]>() },
            else_branch = b () => (float[N,1] r, float[2] s) <int64[1] k = {1}, float w = {3}> {
                t = Mul(x, w)  r = ReduceSum(t, k)  s = Constant<value_floats = [3.0, 4.0]>() }> }
    <domain: "local", opset_import: ["": 17]>
    Largest <along> (a) => (b) { b = ReduceMax<axes: ints = @along>(a) }"""


@pytest.mark.parametrize("opset", [7, 9, 13])
def test_subgraphs_and_functions_go_down_too(opset):
    feeds = [{"x": f32([[1, 5, 2]]), "c": np.array(c)} for c in (True, False)]
    result = assert_lowers(model(NESTED, 17, domains={"local": 1}), opset, feeds)
    assert (result.ir_version, len(result.functions)) == (IR_VERSIONS[opset], 0)


def test_the_check_passes_a_result_whose_weights_are_listed_as_inputs():
    original = typed(parse(IMAGE, "y = LayerNormalization(x, W6, W6a)"))
    result = onnxopt.optimize(original, opset=8)
    assert result.report["verification"]["verdict"] == "agree"
    assert {t.name for t in result.model.graph.initializer} < {
        i.name for i in result.model.graph.input
    }


def test_an_input_with_a_default_keeps_the_ir_version_that_has_them():
    original = model("(float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }", w=f32([1, 2]))
    result = onnxopt.optimize(original, opset=7, verify=False)
    assert result.model.ir_version == 4
    assert any("IR version is 4 and not 3" in note for note in result.report["notes"])
    assert optimized(original, opset=7, freeze_inputs=True).ir_version == 3


def test_the_ml_domain_goes_down_to_the_version_of_the_same_release():
    text = """(int64[N] x) => (int64[N] y) {
        y = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_int64s = [7, 8]>(x) }"""
    original = model(text, 21, domains={"ai.onnx.ml": 5})
    result = assert_lowers(original, 11, [{"x": np.array([2, 1, 0])}])
    assert {entry.domain: entry.version for entry in result.opset_import}["ai.onnx.ml"] == 2
    with pytest.raises(onnxopt.TargetError, match=r"LabelEncoder node 'y'.* works is 11"):
        optimized(original, opset=10)


@pytest.mark.parametrize(
    ("body", "reason", "lowest"),
    [
        ("y = CumSum(x, 1)", "CumSum node 'y' does not exist", 11),
        ('y = Pad<mode="wrap">(x, [0,0,1,1,0,0,1,1])', "cannot have mode = 'wrap'", 19),
        ("y = Resize(x, , [1.0, 1.0, 1.5, 1.5])", "cannot resize in mode 'nearest'", 11),
        ("y = Cast<to=16>(x)", r"takes no tensor\(bfloat16\)", 13),
        ("y = Slice(x, [0], [9], [0], [2])", "has no steps", 10),
        ("d = Cast<to=11>(x)  y = Pad(d, [0,0,1,1,0,0,1,1], tenth)", "cannot hold .* float32", 11),
    ],
)
def test_a_refusal_names_the_node_and_an_opset_that_works(body, reason, lowest):
    original = parse(IMAGE, body, 21, tenth=np.array(0.1))
    with pytest.raises(onnxopt.TargetError, match=f"{reason}.* works is {lowest}$") as caught:
        optimized(original, opset=7)
    assert [re.sub(r"^\w+", "", x) for x in caught.value.offenders] == [" node 'y'"]
    session(optimized(original, opset=lowest))


def test_exact_rules_out_a_form_that_rounds_otherwise():
    with pytest.raises(onnxopt.TargetError, match=r"--exact rules out .* works is 17"):
        optimized(parse(IMAGE, "y = LayerNormalization(x, W6)"), opset=13, exact=True)


def test_what_a_later_rule_builds_is_held_to_the_opset():
    @rule("Neg", exact=True)
    def with_a_negative_axis(node, graph):
        """Build a node that opset 9 does not allow."""
        if graph.opset > 9:
            return None
        return graph.Softmax(node.operand(0), axis=-1)

    result = optimized(parse(IMAGE, "y = Neg(x)"), opset=9, rules=[with_a_negative_axis])
    assert "Softmax" in ops(result)
    assert not list(negative_arguments(result))


def test_a_change_that_is_in_no_table_is_refused(monkeypatch):
    monkeypatch.setitem(changes.SAME_MEANING, 13, ())
    monkeypatch.setattr(schemas, "keeps_its_meaning", schemas.keeps_its_meaning.__wrapped__)
    with pytest.raises(onnxopt.TargetError, match=r"may mean something else; .* works is 13"):
        optimized(parse(IMAGE, "y = Floor(x)"), opset=11)


def test_the_tables_cover_every_version_but_those_that_are_written_out():
    unlisted = {
        f"{s.name}-{s.since_version}"
        for s in defs.get_all_schemas_with_history()
        if not s.domain and not s.deprecated and 7 < s.since_version <= NEWEST_OPSET
        if defs.has(s.name, s.since_version - 1)
        and (s.name, s.since_version) not in changes.CHANGES
        and not schemas.keeps_its_meaning(s.name, s.since_version)
    }
    assert unlisted <= {
        *("CausalConvWithState-29", "GroupNormalization-21", "HammingWindow-29"),
        *("LinearAttention-29", "MeanVarianceNormalization-29", "Scan-9"),
    }


@pytest.mark.parametrize(
    ("opset", "body", "left"),
    [
        (10, "q = QuantizeLinear(x, 0.1, zero)  y = DequantizeLinear<axis=2>(q, 0.1, zero)", 1),
        (10, "q = QuantizeLinear<output_dtype=3>(x, 0.1)  y = DequantizeLinear(q, 0.1)", 1),
        (13, "q = QuantizeLinear(x, P4, zeros)  y = DequantizeLinear(q, P4, zeros)", 1),
        (11, "q = QuantizeLinear(x, 0.1, zero)  y = DequantizeLinear<axis=-3>(q, P4, zeros)", 0),
    ],
)
def test_quantizations_keep_their_scales_and_dtypes(opset, body, left):
    zeros = np.arange(4, dtype=np.uint8)
    original = typed(parse(IMAGE, body, 21, zero=np.array(99, np.uint8), zeros=zeros))
    assert ops(assert_lowers(original, opset))["DequantizeLinear"] == left


def test_an_op_is_written_out_for_a_dtype_that_its_old_kernel_lacks():
    original = typed(parse("double[N,3] x", "y = Clip(x, a, b)", a=np.array(0.0), b=np.array(0.5)))
    assert "Clip" in ops(assert_lowers(original, 12))
    assert "Clip" not in ops(assert_lowers(original, 9))


@pytest.mark.parametrize(
    ("attributes", "pads"),
    [
        ('auto_pad="SAME_UPPER"', [0, 0, 1, 0]),
        ('auto_pad="SAME_LOWER", dilations=[1,2]', [1, 1, 0, 0]),
        ("output_shape=[10,13]", [1, 0, 0, 0]),
        ('output_shape=[10,9], auto_pad="SAME_UPPER"', [0, 1, 1, 2]),
    ],
)
def test_a_transposed_convolution_says_at_which_end_its_odd_pad_is(attributes, pads):
    """The formula of version 1 has the ends swapped, though onnxruntime does not follow it."""
    body = f"y = ConvTranspose<strides=[2,2], {attributes}>(x, kernel)"
    original = typed(parse(IMAGE, body, kernel=f32(np.arange(48).reshape(4, 2, 3, 2))))
    (node,) = assert_lowers(original, 10).graph.node
    found = {attribute.name: attribute.ints for attribute in node.attribute}
    assert found["pads"] == pads
    assert not found.keys() & {"auto_pad", "output_shape"}


@pytest.mark.parametrize("opset", [7, 11])
def test_a_bound_that_is_left_out_stays_the_limit_of_float16(opset):
    original = typed(parse("float16[N] x", "y = Clip(x, low)", low=np.array(1, np.float16)))
    assert_lowers(original, opset, [{"x": np.array([np.inf, -np.inf, 2], np.float16)}])


def test_the_axes_of_a_scan_count_from_the_front():
    text = """(float[3] h, float[3,N] x) => (float[3] y, float[3,N] z) {
        y, z = Scan(h, x) <num_scan_inputs = 1, scan_input_axes = [-1], scan_output_axes = [-1],
            body = b (float[3] a, float[3] e) => (float[3] s, float[3] o) {
                s = Add(a, e)  o = Neg(s) }> }"""
    feed = {"h": f32([1, 2, 3]), "x": f32(np.arange(6).reshape(3, 2))}
    (node,) = assert_lowers(model(text), 9, [feed]).graph.node
    assert [a.ints for a in node.attribute if a.name.endswith("_axes")] == [[1], [1]]


@pytest.mark.parametrize(
    ("options", "ending"),
    [
        ({"max_rank": 4}, "the lowest opset that works is 10"),
        ({"quantize": "int8"}, "opset 10 would take the nodes, but --quantize int8 needs opset 11"),
        ({"avoid_ops": ["Slice"]}, "opset 10 would take the nodes, but --avoid-ops cannot be met"),
    ],
)
def test_no_opset_is_said_to_work_that_another_flag_rules_out(options, ending):
    with pytest.raises(onnxopt.TargetError, match=f"has no steps; {ending}"):
        optimized(parse(IMAGE, "y = Slice(x, [0], [9], [0], [2])"), opset=7, **options)


def test_a_refusal_names_the_models_own_node_and_not_one_of_its_form():
    original = parse(IMAGE, "t = Trilu(x)  y = Neg(t)", 21)
    reason = r"Trilu node 't' would be written with \w+, which does not exist"
    with pytest.raises(onnxopt.TargetError, match=reason) as caught:
        optimized(original, opset=7)
    assert caught.value.offenders == ["Trilu node 't'"]


@pytest.mark.parametrize("kind", ["int8", "int4"])
def test_the_highest_opset_that_works_has_the_kernels_of_quantizing(kind):
    weight = f32(np.random.default_rng(0).normal(size=(128, 128)))
    original = typed(parse("float[N,128] x", "y = MatMul(x, weight)", 21, weight=weight))
    with pytest.raises(onnxopt.InputError, match="highest opset that works") as caught:
        optimized(original, opset=NEWEST_OPSET + 1, quantize=kind)
    highest = int(str(caught.value).split()[-1])
    result = optimized(original, opset=highest, quantize=kind)
    assert "DequantizeLinear" in ops(result) or "MatMulInteger" in ops(result)
    assert loads(result)
    if loads(empty_model(highest + 1)):
        with pytest.raises(onnxopt.InputError, match=r"no kernels for .* a lower one"):
            optimized(optimized(original, opset=highest + 1), quantize=kind)

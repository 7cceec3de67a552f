import numpy as np

from tests.support import both_ways, f32, model, only, ops, optimized, rand, weights


def test_dead_code_goes_at_every_depth():
    original = model(
        """(bool c, float[2] x) => (float[2] y) { only_for_dead = Exp(x)  noise = RandomNormalLike(x)
        y = If(c) <then_branch = t () => (float[2] r) { dead = Add(only_for_dead, w)  r = Neg(x) },
                   else_branch = e () => (float[2] r) { r = Abs(x) }> }""",
        w=rand(2),
    )
    result = only(original, "remove_dead_code", feeds=both_ways(x=rand(2)))
    assert ops(result) == {"If": 1, "Neg": 1, "Abs": 1}
    assert not weights(result)


def test_an_unread_custom_op_stays_unless_it_is_cut_away():
    original = model(
        "(float x) => (float y) { log = custom.Print(x)  g = com.microsoft.Gelu(x)  y = Neg(x) }",
        domains={"custom": 1, "com.microsoft": 1},
    )
    assert ops(optimized(original)) == {"Print": 1, "Neg": 1}
    assert ops(optimized(original, outputs="y")) == {"Neg": 1}


def test_an_identity_stays_only_where_an_output_needs_it():
    original = model(
        """(float[2] x) => (float[2] a, float[2] b, float[2] c) {
        t = Identity(x)  u = Relu(t)  a = Identity(u)  b = Identity(u)  c = Identity(t) }"""
    )
    nodes = only(original, "remove_identities").graph.node
    assert [(n.op_type, *n.input, *n.output) for n in nodes] == [
        ("Relu", "x", "a"),
        ("Identity", "a", "b"),
        ("Identity", "x", "c"),
    ]


FUNCTIONS = """(float[4] x) => (float[4] a, float[4] b) {
    a = local.Outer<slope = 0.5, gain = 2.0>(x, top)  b = local.Outer(x) }
    <domain: "local", opset_import: ["": 18, "local": 1]> Outer <slope, gain: float = 3.0> (x, top) => (r) {
        a = Constant<value_float: float = @gain>()  [step] b = local.Inner<alpha: float = @slope>(x)
        m = Mul(b, a)  r = Clip(m, , top) }
    <domain: "local", opset_import: ["": 18, "ai.onnx.ml": 3]> Inner <alpha> (x) => (r) {
        [step] t = LeakyRelu<alpha: float = @alpha>(x)  r = ai.onnx.ml.Scaler<offset = [1.0], scale = [2.0]>(t) }
    <domain: "spare", opset_import: ["": 18]> Unused (x) => (r) { r = Neg(x) }"""


def with_functions():
    domains = {"local": 1, "spare": 1, "ai.onnx.ml": 3, "com.microsoft": 1}
    return model(FUNCTIONS, domains=domains, top=f32(1))


def test_unused_functions_and_opsets_go():
    result = only(with_functions(), "remove_unused_functions", "remove_unused_opsets")
    assert [function.name for function in result.functions] == ["Outer", "Inner"]
    assert [entry.domain for entry in result.opset_import] == ["", "local", "ai.onnx.ml"]


def test_functions_are_inlined_with_each_calls_attributes_and_inputs():
    result = only(with_functions(), "remove_unused_functions", inline_functions=True)
    assert ops(result) == {"LeakyRelu": 2, "Scaler": 2, "Mul": 2, "Clip": 2}
    assert not result.functions


def test_a_function_whose_ops_mean_something_else_in_the_main_opset_is_not_inlined():
    original = model(
        """(float[2,3,4] x) => (float[2,3,4] y) { y = local.F(x) }
        <domain: "local", opset_import: ["": 11]> F (a) => (b) { b = Softmax(a) }""",
        domains={"local": 1},
    )
    assert ops(optimized(original, inline_functions=True)) == {"F": 1}


def test_nested_ifs_are_inlined_once_their_conditions_fold():
    original = model(
        """(float[2] x) => (float[2] y, float[2] z) { no = Not(yes)
        y, z = If(yes) <
            then_branch = t () => (float[2] r, float[2] s) { s = Identity(x)
                r = If(no) <then_branch = tt () => (float[2] u) { u = Sin(x) },
                            else_branch = te () => (float[2] u) { u = Cos(x) }> },
            else_branch = e () => (float[2] r, float[2] s) { r = Abs(x)  s = Neg(x) }> }""",
        yes=np.array(True),
    )
    result = only(original, "inline_ifs", "fold_constants", "remove_identities")
    assert ops(result) == {"Cos": 1, "Identity": 1}


def test_an_inlined_name_does_not_take_one_that_the_main_graph_defines_later():
    original = model(
        """(float[2] x) => (float[2] y) {
        a = If(yes) <then_branch = t () => (float[2] r) { n = Sin(x)  r = Exp(n) },
                     else_branch = e () => (float[2] r) { r = Abs(x) }>
        n = Cos(a)  y = Neg(n) }""",
        yes=np.array(True),
    )
    producers = {node.output[0]: node.op_type for node in optimized(original).graph.node}
    assert (producers["a"], producers["n"]) == ("Exp", "Cos")

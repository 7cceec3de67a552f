import pytest

from tests.support import both_ways, model, only, ops, optimized, rand

CSE = "share_subexpressions"


def pair(first, second, **keywords):
    text = f"(float[2,2] x, float[2,2] z) => (float[2,2] y) {{ a = {first}  b = {second}  y = Sub(a, b) }}"
    return model(text + keywords.pop("functions", ""), **keywords)


@pytest.mark.parametrize(
    ("first", "second", "merged"),
    [
        ("Add(x, z)", "Add(z, x)", True),
        ("Div(x, z)", "Div(z, x)", False),
        ("Max(x, z)", "Max(z, x)", False),
        ("Sum(x, z, z)", "Sum(z, z, x)", False),
        ("Softmax(x)", "Softmax<axis = -1>(x)", True),
        ("Softmax(x)", "Softmax<axis = 0>(x)", False),
        ("LeakyRelu(x)", "LeakyRelu<alpha = 0.01>(x)", True),
        ("LeakyRelu<alpha = 0.0>(x)", "LeakyRelu<alpha = -0.0>(x)", False),
        ("Gemm<transA = 1, transB = 0>(x, z)", "Gemm<transA = 1>(x, z)", True),
        ("Clip(x, , )", "Clip(x)", True),
        ("Dropout(x)", "Dropout(x)", True),
    ],
)
def test_what_counts_as_the_same_node(first, second, merged):
    assert len(only(pair(first, second), CSE).graph.node) == (2 if merged else 3)


@pytest.mark.parametrize(
    "call", ["custom.Op(x)", "RandomNormalLike(x)", "Dropout(x, , training)", "local.Outer(x)"]
)
def test_impure_nodes_stay_apart(call):
    functions = """
        <domain: "local", opset_import: ["local": 1]> Outer (a) => (b) { b = local.Inner(a) }
        <domain: "local", opset_import: ["": 18]> Inner (a) => (b) { b = RandomNormalLike(a) }"""
    training = rand() < 9
    original = pair(
        call, call, domains={"custom": 1, "local": 1}, functions=functions, training=training
    )
    assert len(optimized(original).graph.node) == 3


def test_pure_functions_are_merged_and_so_are_their_insides():
    functions = '<domain: "local", opset_import: ["": 18]> F (a) => (b) { p = Sin(a)  q = Sin(a)  b = Mul(p, q) }'
    result = only(pair("local.F(x)", "local.F(x)", domains={"local": 1}, functions=functions), CSE)
    assert ops(result)["F"] == 1
    assert [node.op_type for node in result.functions[0].node] == ["Sin", "Mul"]


def branches(name, then, otherwise="Abs(x)"):
    return f"""If(c) <then_branch = t () => (float[2] {name}1) {{ {name}1 = {then} }},
                      else_branch = e () => (float[2] {name}2) {{ {name}2 = {otherwise} }}>"""


def test_a_branch_reuses_outer_values_but_never_a_siblings():
    original = model(
        f"""(bool c, float[2] x) => (float[2] y) {{
        a = Neg(x)  b = {branches("p", "Neg(x)", "Cos(x)")}  d = {branches("q", "Cos(x)")}
        e = Abs(x)  y = Sum(a, b, d, e) }}"""
    )
    found = ops(only(original, CSE, feeds=both_ways(x=rand(2))))
    assert (found["Neg"], found["Cos"], found["Abs"]) == (1, 2, 2)


@pytest.mark.parametrize(
    ("first", "second", "count"),
    [("Sin(x)", "Sin(x)", 1), ("Sin(x)", "Cos(x)", 2), ("RandomNormalLike(x)",) * 2 + (2,)],
)
def test_ifs_merge_when_their_branches_are_equal_and_pure(first, second, count):
    body = f"a = {branches('p', first)}  b = {branches('q', second)}  y = Mul(a, b)"
    result = optimized(model(f"(bool c, float[2] x) => (float[2] y) {{ {body} }}"), only=CSE)
    assert ops(result)["If"] == count


def test_twin_chains_merge_link_by_link():
    links = " ".join(
        f"{s}{i + 1} = Sin({f'{s}{i}' if i else 'x'})" for s in "ab" for i in range(50)
    )
    original = model(f"(float[2] x) => (float[2] y) {{ {links}  y = Mul(a50, b50) }}")
    assert ops(only(original, CSE)) == {"Sin": 50, "Mul": 1}


def test_outputs_that_identity_cannot_name_stay_apart():
    text = "(float[2] x) => (seq(float[2]) a, seq(float[2]) b) { a = SequenceConstruct(x, x)  b = SequenceConstruct(x, x) }"
    assert ops(only(model(text, opset=13), CSE)) == {"SequenceConstruct": 2}

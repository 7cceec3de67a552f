"""Rules that a user brings: loaded, listed, skipped, checked and blamed like the built-in ones."""

import json
import pickle
import re
import subprocess
import sys
import types
from pathlib import Path

import onnx
import pytest

import onnxopt
from onnxopt import RuleError, Stage, rule
from onnxopt.rewrite import single_use_producer
from onnxopt.testing import assert_rewrites, assert_unchanged, parse
from tests.support import ops, optimized

GUIDE = (Path(__file__).parents[2] / "docs/writing-a-rule.md").read_text()
EXAMPLE, EXAMPLE_TEST = re.findall(r"```python\n(.*?)```", GUIDE, re.S)[:2]
SIGMOID = "(float[N,4] x) => (float[N,4] y) { s = Sigmoid(x)  y = Sub(1.0, s) }"
SINE = "(float[N,4] x) => (float[N,4] y) { a = Abs(x)  [wave] s = Sin(a)  y = Cos(s) }"
WRONG = '''import onnxopt

@onnxopt.rule("Sin", exact=False)
def small_angles(node, graph):
    """Sin(x) = x"""
    return node.operand(0)
'''


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(EXAMPLE)
    onnx.save(parse(SIGMOID), "in.onnx")
    return tmp_path / "mine.py"


def run(*arguments):
    return subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True)


@pytest.mark.slow
def test_the_guides_rule_passes_the_guides_test(mine):
    mine.with_name("test_mine.py").write_text(EXAMPLE_TEST)
    assert "2 passed" in run("pytest", "-q", "-p", "no:cacheprovider", "test_mine.py").stdout


@pytest.mark.slow
def test_the_command_line_applies_lists_and_skips_it(mine):
    optimize = "onnxopt", "optimize", "in.onnx", "out.onnx", "--rules", "mine.py", "--json", "-"
    report = json.loads(run(*optimize).stdout)
    assert report["output"]["ops"] == {"Neg": 1, "Sigmoid": 1}
    assert report["verification"]["verdict"] == "agree"
    assert [entry["name"] for entry in report["passes"] if entry["changes"]] == ["flip_sigmoid"]
    for flags in (["--skip", "flip_sigmoid"], ["--exact"]):
        assert "Sub" in json.loads(run(*optimize, *flags).stdout)["output"]["ops"]
    assert "1 - Sigmoid(x)" in run("onnxopt", "rules", "--rules", "mine.py").stdout


def test_a_file_a_module_and_a_rule_all_load_and_none_leaks(mine):
    module = types.ModuleType("mine")
    exec(EXAMPLE, vars(module))
    for rules in (mine, str(mine), module, module.flip_sigmoid, [module, module.flip_sigmoid]):
        assert "Neg" in ops(optimized("in.onnx", rules=rules))
        assert "Neg" not in ops(optimized("in.onnx"))
    with pytest.raises(onnxopt.InputError, match="no pass or rule named 'flip_sigmoid'"):
        optimized("in.onnx", skip="flip_sigmoid")


def test_a_file_from_windows_loads(mine):
    mine.write_bytes(f"# Größe\n{EXAMPLE}".replace("\n", "\r\n").encode("utf-8-sig"))
    assert "Neg" in ops(optimized("in.onnx", rules=mine))


def test_a_wrong_rule_is_blamed_by_name_and_left_out(mine):
    mine.write_text(WRONG)
    result = onnxopt.optimize(parse(SINE), rules=mine)
    assert [fault["rule"] for fault in result.report["verification"]["faults"]] == ["small_angles"]
    assert (result.report["verification"]["verdict"], ops(result.model)["Sin"]) == ("agree", 1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "mine.py: FileNotFoundError"),
        ("def f(:", r"SyntaxError: .*mine.py, line 1"),
        ("import onnxopt\nimport nowhere", r"No module named 'nowhere' \(mine.py, line 2\)"),
        ("raise SystemExit(0)", "SystemExit"),
        ("def f(node, graph): pass", "holds no rule"),
        (WRONG.replace('"Sin", ', ""), "needs the names of its ops"),
        (WRONG.replace('"Sin"', '"sin"'), "no op 'sin'; did you mean 'Sin'"),
        (WRONG.replace("small_angles", "merge_clips"), "two rules are named 'merge_clips'"),
        (WRONG.replace("small_angles", "fold_shapes"), "a pass is named 'fold_shapes'"),
    ],
)
def test_a_bad_file_gets_its_cause(mine, text, message):
    mine.unlink() if text is None else mine.write_text(text)
    with pytest.raises(onnxopt.InputError, match=message):
        optimized("in.onnx", rules=mine)


def test_the_output_does_not_replace_the_rules(mine):
    with pytest.raises(onnxopt.InputError):
        onnxopt.optimize("in.onnx", mine, rules=mine)
    assert mine.read_text() == EXAMPLE


def reads_its_own_result(node, graph):
    graph.before = node.next
    return graph.Neg(node.output)


@pytest.mark.parametrize(
    ("apply", "message"),
    [
        (lambda node, graph: 1 / 0, r"Sin node 'wave': ZeroDivisionError: .*rules.py, line \d+"),
        (lambda node, graph: graph.Gelu(node.operand(0)), "opset 13 has no Gelu"),
        (lambda node, graph: graph.Sine(node.operand(0)), "opset 13 has no Sine"),
        (lambda node, graph: graph.Shape(node.operand(0), start=1), "no attribute 'start'"),
        (lambda node, graph: graph.Add(node.operand(0)), "cannot take 1 inputs"),
        (lambda node, graph: graph.Cast(node.operand(0)), "required attribute 'to'"),
        (lambda node, graph: graph.Mul(node.operand(0), 2.0), "with graph.constant"),
        (lambda node, graph: graph.node("Neg", node.operand(0)), "a rule returns None, a value"),
        (lambda node, graph: [], "a rule returns None, a value"),
        (lambda node, graph: node.output, "by itself"),
        (lambda node, graph: graph.Neg(node.output), "in a cycle"),
        (lambda node, graph: node.next.output, "in a cycle"),
        (lambda node, graph: {node.operand(0): node.output}, "in a cycle"),
        (reads_its_own_result, "in a cycle"),
        (lambda node, graph: setattr(node.proto, "op_type", "Tan"), "in place"),
        (lambda node, graph: node.inputs.reverse() or node.inputs.append(None), "in place"),
        (lambda node, graph: graph.constant(1, 0), "needs an ONNX dtype"),
        (lambda node, graph: graph.Sin(node.operand(0)), "does not end"),
        (lambda node, graph: graph.Sin(graph.Sin(node.operand(0))), "does not end"),
        (lambda node, graph: graph.Identity(graph.Sin(node.operand(0))), "does not end"),
    ],
)
def test_a_broken_rule_gets_an_error_that_names_it(tmp_path, apply, message):
    broken = onnxopt.Rule("broken", "", ("Sin",), True, Stage.SIMPLIFY, apply)
    with pytest.raises(RuleError, match=message) as caught:
        onnxopt.optimize(parse(SINE, 13), tmp_path / "out.onnx", rules=broken, verify=False)
    assert "broken" in caught.value.rules and "broken" in str(caught.value)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("stage", [Stage.SIMPLIFY, Stage.RECOMPOSE, Stage.FUSE])
def test_a_rule_that_undoes_one_of_ours_is_named_with_it(stage):
    @rule("HardSwish", exact=False, stage=stage)
    def write_out(node, graph):
        return graph.Mul(node.operand(0), graph.HardSigmoid(node.operand(0), alpha=1 / 6, beta=0.5))

    with pytest.raises(RuleError, match="recompose_hard_swish and write_out"):
        optimized(parse("(float[N] x) => (y) { y = HardSwish(x) }"), rules=write_out)


def test_a_rule_that_undoes_a_pass_ends_too():
    @rule("Reshape", exact=True)
    def compute_target(node, graph):
        if node.operand(1).const is None:
            return None
        return graph.Reshape(node.operand(0), graph.Abs(node.operand(1)))

    with pytest.raises(RuleError, match="compute_target"):
        optimized(parse("(float[6] x) => (y) { y = Reshape(x, [2, 3]) }"), rules=compute_target)


def test_a_long_chain_of_honest_rewrites_is_no_loop():
    @rule("Abs", exact=True)
    def merge_abs(node, graph):
        inner = single_use_producer(node.operand(0), "Abs")
        return None if inner is None else graph.Abs(inner.operand(0))

    chain = " ".join(f"t{i + 1} = Abs(t{i})" for i in range(2000))
    result = optimized(parse(f"(float[N] t0) => (t2000) {{ {chain} }}"), rules=merge_abs)
    assert ops(result) == {"Abs": 1}


def test_an_op_of_another_domain_can_be_replaced_and_built():
    @rule("acme::Double", exact=True)
    def lower(node, graph):
        return graph.node("com.microsoft::Gelu", graph.Add(node.operand(0), node.operand(0))).output

    result = optimized(parse("(float[N] x) => (float[N] y) { y = acme.Double(x) }"), rules=lower)
    assert ops(result) == {"Add": 1, "Gelu": 1}
    assert {entry.domain for entry in result.opset_import} == {"", "com.microsoft"}


@pytest.mark.parametrize(
    ("dtype", "options", "reason"),
    [("float", {"avoid_ops": "Gelu"}, "is among --avoid-ops"), ("double", {}, "has no kernel for")],
)
def test_what_the_target_lacks_is_a_non_match_with_its_reason(dtype, options, reason):
    gelu = onnxopt.Rule("gelu", "", ("Sin",), True, Stage.FUSE, lambda n, g: g.Gelu(n.operand(0)))
    original = parse(f"({dtype}[N] x) => (y) {{ y = Sin(x) }}", 20)
    result = onnxopt.optimize(original, rules=gelu, verify=False, **options)
    assert ops(result.model) == {"Sin": 1}
    assert result.report["notes"][0].startswith(f"gelu left 1 node alone, since Gelu {reason}")


@rule("Add", exact=True)
def drop_zero(node, graph):
    return node.operand(0) if onnxopt.rewrite.uniform(node.operand(1)) == 0 else None


@rule("Sub", exact=False)
def swap(node, graph):
    return graph.Add(*node.inputs)


@pytest.mark.parametrize(
    ("rules", "before", "after", "message"),
    [
        (drop_zero, "y = Add(x, 1.0)", "y = Identity(x)", "has become"),
        (drop_zero, "n = Neg(x)  y = Add(n, 0.0)", "y = Neg(x)", "differs"),  # at -0.0
        (swap, "y = Sub(x, 1.0)", "y = Add(x, 1.0)", "differs"),
        (swap, "y = Sub(x, W3)", "y = Add(x, x)", "has become"),
    ],
)
def test_the_harness_fails_a_wrong_rule_or_a_wrong_expectation(rules, before, after, message):
    with pytest.raises(AssertionError, match=message):
        assert_rewrites(*(f"(float[N,3] x) => (y) {{ {b} }}" for b in (before, after)), rules)


def test_the_harness_compares_a_shared_value_once():
    """As a tree, a chain of 60 residual steps has 2^60 leaves."""
    steps = " ".join(f"s{i} = Sin(x{i})  x{i + 1} = Add(x{i}, s{i})" for i in range(60))
    text = f"(float[N] x0) => (x60) {{ {steps} }}"
    assert_unchanged(text)
    with pytest.raises(AssertionError, match="the graph has become"):
        assert_rewrites(text, text.replace("Sin(x0)", "Cos(x0)"))


def test_the_harness_tells_a_near_miss_from_a_match():
    assert_unchanged("(float[N,3] x) => (y) { y = Add(x, 1.0) }", drop_zero)
    with pytest.raises(AssertionError, match="has become"):
        assert_unchanged("(int64[N,3] x) => (y) { y = Add(x, 0) }", drop_zero)
    assert_rewrites(
        "(float[N,3,4] x) => (y) { t = Transpose<perm=[1,0,2]>(x)  y = Transpose<perm=[0,2,1]>(t) }",
        "(float[N,3,4] x) => (y) { y = Transpose<perm=[1,2,0]>(x) }",
    )


@pytest.mark.sampled(3)
@pytest.mark.parametrize(
    "apply",
    [
        lambda node, graph: graph.Cast(node.operand(0), to=7),
        lambda node, graph: graph.Flatten(node.operand(0), axis=0),
        lambda node, graph: graph.Shape(node.operand(0)),
        lambda node, graph: graph.constant(0.5, node.output.dtype),
        lambda node, graph: graph.MatMul(node.operand(0), graph.constant([[1.0]], 1)),
    ],
)
@pytest.mark.parametrize("options", [{}, {"input_shape": "x:2,4"}])
def test_a_rule_that_changes_a_type_or_a_shape_is_blamed_too(apply, options):
    text = "(float[N,4] x) => (float[N,3] y) { s = Sin(x)  t = Transpose(s)  u = Transpose(t)  m = MatMul(u, W4x3)  y = Add(m, W3) }"
    wrong = onnxopt.Rule("wrong", "", ("Sin",), True, Stage.SIMPLIFY, apply)
    verification = onnxopt.optimize(parse(text), rules=wrong, **options).report["verification"]
    assert [fault["rule"] for fault in verification["faults"]] == ["wrong"]


def test_a_file_imports_its_neighbours_and_a_rule_counts_once(mine, monkeypatch):
    mine.with_name("more.py").write_text("from mine import flip_sigmoid")
    monkeypatch.chdir(mine.parent.parent)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    path = list(sys.path)
    assert "Neg" in ops(optimized(parse(SIGMOID), rules=[mine, mine.with_name("more.py"), mine]))
    assert sys.path == path
    flip = sys.modules["mine"].flip_sigmoid
    assert pickle.loads(pickle.dumps(flip)) is flip
    del sys.modules["mine"]


@pytest.mark.slow
def test_what_a_rule_prints_stays_out_of_the_report(mine):
    mine.write_text(
        f"print('loading')\n{WRONG}".replace("    return", "    print(node)\n    return")
    )
    onnx.save(parse(SINE), "in.onnx")
    done = run("onnxopt", "optimize", "in.onnx", "out.onnx", "--rules", "mine.py", "--json", "-")
    assert json.loads(done.stdout)["verification"]["faults"][0]["rule"] == "small_angles"
    assert "loading\nSin node 'wave'" in done.stderr


def test_arguments_take_the_types_that_the_op_wants():
    @rule("acme::Act", exact=False)
    def lower(node, graph):
        return graph.Unsqueeze(graph.LeakyRelu(node.operand(0), alpha=1), axes=0)

    assert_rewrites(
        "(float[N] x) => (y) { y = acme.Act(x) }",
        "(float[N] x) => (y) { a = LeakyRelu<alpha=1.0>(x)  y = Unsqueeze(a, [0]) }",
        lower,
        run=False,
    )

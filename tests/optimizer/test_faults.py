"""`optimize` with a wrong rule planted among the real ones."""

from dataclasses import replace

import pytest

import onnxopt
from onnxopt import Rule, Stage
from onnxopt.optimizer import schedule
from tests.support import assert_same, f32, model, ops, rand, session

# The Mul can meet the wrong rule only once another has removed the Cast, which is not to blame.
ORIGINAL = model(
    """(float[N,4] x) => (float[N,4] y) { a = Identity(x)  t = Tanh(a)  c = Cast<to=1>(t)
    [scale] m = Mul(c, k)  s = Sin(m)  [last] y = Cos(s) }""",
    k=f32(3),
)


def forget_the_factor(node, graph):
    """Mul(Tanh(x), k) = Abs(Tanh(x))"""
    inner = node.operand(0).producer
    return graph.Abs(inner.output) if inner and inner.op == "Tanh" else None


def swap_cos(node, graph):
    """Cos(x) = Exp(x)"""
    return graph.Exp(node.operand(0))


def break_cos(node, graph):
    """Cos(x) = Softmax(x), along an axis that x lacks"""
    return graph.Softmax(node.operand(0), axis=7)


def planted(*rules):
    return [Rule(name, "", (op,), True, Stage.SIMPLIFY, apply) for name, op, apply in rules]


@pytest.mark.parametrize(
    ("rules", "tensors"),
    [
        ([("forget", "Mul", forget_the_factor)], ["m"]),
        ([("broken", "Cos", break_cos)], [None]),
        ([("forget", "Mul", forget_the_factor), ("swap", "Cos", swap_cos)], ["m", "y"]),
    ],
)
def test_the_rule_is_named_and_left_out(tmp_path, rules, tensors):
    report = onnxopt.optimize(ORIGINAL, tmp_path / "out.onnx", rules=planted(*rules)).report
    faults = report["verification"]["faults"]
    assert [(fault["rule"], fault["tensor"]) for fault in faults] == [
        (rule[0], t) for rule, t in zip(rules, tensors, strict=True)
    ]
    assert report["verification"]["verdict"] == "agree"
    assert report["warnings"][0].startswith(f"{rules[0][0]} changed the results")
    assert ("node 'scale'" if tensors[0] else "last") in report["warnings"][0]
    assert report["output"]["ops"] == {"Cos": 1, "Mul": 1, "Sin": 1, "Tanh": 1}
    feed = {"x": rand(3, 4)}
    assert_same(session(ORIGINAL).run(None, feed), session(tmp_path / "out.onnx").run(None, feed))
    assert [path.name for path in tmp_path.iterdir()] == ["out.onnx"]


def take_sin_for_one(ir, context, **_):
    nodes = [node for node in ir.graph.nodes() if node.op == "Sin"]
    for node in nodes:
        ir.graph.replace(node.output, node.operand(0))
        ir.graph.remove(node)
    return len(nodes)


def test_a_pass_can_be_at_fault_too(monkeypatch):
    first, *others = schedule._CLEANUP
    monkeypatch.setattr(schedule, "_CLEANUP", (replace(first, run=take_sin_for_one), *others))
    result = onnxopt.optimize(ORIGINAL)
    assert [fault["rule"] for fault in result.report["verification"]["faults"]] == [first.name]
    assert ops(result.model)["Sin"] == 1


@pytest.mark.parametrize(
    ("constant", "options"),
    [
        ("_INLINING", {}),
        ("BARRIERS", {}),
        ("_OPSET", {"opset": 20}),
        ("_EXPANSION", {"avoid_ops": "Gemm"}),
        ("_FLOAT16", {"float16": True}),
    ],
)
def test_a_step_that_cannot_be_left_out_is_named_with_its_advice(monkeypatch, constant, options):
    step = getattr(schedule, constant)
    monkeypatch.setattr(schedule, constant, replace(step, run=take_sin_for_one))
    with pytest.raises(onnxopt.VerificationError) as caught:
        onnxopt.optimize(ORIGINAL, **options)
    assert f"since {step.name} changes the results" in str(caught.value)
    assert str(caught.value).endswith(step.contract.advice)


def test_nothing_is_written_if_it_stays_wrong(tmp_path):
    rules = planted(*((f"swap{i}", "Cos", swap_cos) for i in range(4)))
    with pytest.raises(
        onnxopt.VerificationError, match=r"even without swap0, swap1, swap2: .*'y' differs"
    ):
        onnxopt.optimize(ORIGINAL, tmp_path / "out.onnx", rules=rules)
    assert not list(tmp_path.iterdir())

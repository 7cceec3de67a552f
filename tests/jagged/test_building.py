"""The helpers that build nodes and add their functions to a model."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from onnxopt import jagged
from tests.jagged.cases import assert_same_bits, build, reference, small_case
from tests.support import model, session


def test_the_manual_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for code in re.findall(
        r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/jagged.md").read_text(), re.S
    ):
        exec(code, names)
    assert names["values"].tolist() == [6, 7, 8, 9, 0, 1, 2, 3, 4, 5]


def nested_variable_batch():
    """Beside a plain node, whose body must not take the other's call."""
    return model(
        """g (int64[P] permute, int64[L] lengths, int64[N] values, int64[K] batch_sizes) => (int64[A] a, int64[B] b, int64[C] c, int64[D] d) {
            a, b = local.Outer(permute, lengths, values, batch_sizes)  c, d = ai.onnxopt.JaggedPermute(permute, lengths, values) }
        <domain: "local", opset_import: ["": 18, "ai.onnxopt": 1]> Inner (p, l, v, s, t) => (a, b) { a, b = ai.onnxopt.JaggedPermute(p, l, v, , s, t) }
        <domain: "local", opset_import: ["": 18, "local": 1]> Outer (p, l, v, s) => (a, b) { a, b = local.Inner(p, l, v, s) }""",
        domains={"local": 1, "ai.onnxopt": 1},
    )


@pytest.mark.parametrize("by", ["add_bodies", "optimize"])
def test_a_function_that_would_lose_an_overload_is_inlined(engine, by):
    subject, case = nested_variable_batch(), small_case("variable", weights=None)
    if by == "add_bodies":
        jagged.add_bodies(subject)
    else:
        subject = onnxopt.optimize(subject, verify=False).model
    assert [function.domain for function in subject.functions] == ["ai.onnxopt"] * 2
    onnx.checker.check_model(subject, full_check=True)
    assert_same_bits(engine.session(subject).run(["a", "b"], case), reference(case))


def test_a_body_cannot_take_the_call_of_another_overload():
    subject = build(small_case("variable", weights=None))
    subject.functions.extend(build(small_case("1d", weights=None)).functions)
    subject.graph.node[0].ClearField("overload")
    with pytest.raises(Exception, match=r"(?i)formal|inputs"):
        session(subject)


def test_bodies_reach_subgraphs_and_functions(engine):
    subject = model(
        """g (bool c, int64[P] p, int64[K] l, float[N] v) => (int64[P] a, float[M] b) {
            a, b = If(c) <then_branch = t () => (int64[P] a1, float[M] b1) { a1, b1, w = ai.onnxopt.JaggedPermute(p, l, v, v) },
                          else_branch = e () => (int64[P] a2, float[M] b2) { a2, b2 = local.F(p, l, v) }> }
        <domain: "local", opset_import: ["": 18]> F (p, l, v) => (a, b) { a, b = ai.onnxopt.JaggedPermute(p, l, v) }""",
        ir=8, domains={"local": 1},
    )  # fmt: skip
    jagged.add_bodies(subject)
    once = subject.SerializeToString()
    jagged.add_bodies(subject)
    assert subject.SerializeToString() == once
    assert [(f.name, f.overload) for f in subject.functions] == [
        ("JaggedPermute", ""),
        ("JaggedPermute", "weights"),
        ("F", ""),
    ]
    onnx.checker.check_model(subject, full_check=True)
    for loaded in map(engine.session, (subject, onnxopt.optimize(subject).model)):
        for c in (True, False):
            feed = {
                "c": np.array(c),
                "p": np.int64([1, 0]),
                "l": np.int64([1, 2]),
                "v": np.float32([7, 8, 9]),
            }
            assert [r.tolist() for r in loaded.run(None, feed)] == [[2, 1], [8, 9, 7]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"outputs": ["a"]}, "one output each for lengths, values"),
        ({"outputs": "ab"}, "one output each"),
        ({"outputs": ["a", "b", "c"]}, "one output each"),
        ({"outputs": ["a", "b"], "weights": "w"}, "for lengths, values, weights"),
        ({"outputs": ["a", "b"], "total_samples": "s"}, "needs batch_sizes"),
        ({"outputs": ["a", "b"], "lengths": ""}, "must have the inputs"),
    ],
)
def test_a_malformed_node_is_refused(arguments, message):
    with pytest.raises(onnxopt.InputError, match=message):
        jagged.permute_node(**{"permute": "p", "lengths": "l", "values": "v"} | arguments)


@pytest.mark.parametrize(
    ("position", "version", "message"), [(0, 10, "opset 11 or newer"), (1, 2, "version 1, not 2")]
)
def test_a_model_that_cannot_have_bodies_is_left_as_it_was(position, version, message):
    subject = build(small_case("2d"))
    subject.opset_import[position].version = version
    before = subject.SerializeToString()
    with pytest.raises(onnxopt.InputError, match=message):
        jagged.add_bodies(subject)
    assert subject.SerializeToString() == before

import dataclasses
from unittest import mock

import numpy as np
import pytest

import onnxopt
from onnxopt.report.plan import describe_plan
from onnxopt.runner import partition
from onnxopt.runner.plan import make_plan
from onnxopt.runner.program import Program
from tests.properties.random_graphs import SIZES, feed, random_graph
from tests.runner.checker import check_plan
from tests.support import model, rand, session

CAPTURES = model(
    """(bool c, float[N,32] x) => (float[N,32] y, float[N,16] kept) {
    a = MatMul(x, w)  b = Neg(a)  dead = Abs(b)
    i = If(c) <then_branch = t () => (float[N,32] r) { r = Relu(a) }, else_branch = e () => (float[N,32] s) { s = MatMul(b, w) }>
    y = Add(i, x)  kept, unread = Split<axis=1, num_outputs=2>(y) }""",
    w=rand(32, 32),
)


def plan_of(source, fetch=(), segment_nodes=400, **dims):
    with mock.patch.object(partition, "_SEGMENT_NODES", segment_nodes):
        return describe_plan(source, fetch, {}, dims)


@pytest.mark.sampled(19)
@pytest.mark.parametrize("segment_nodes", [1, 3, 400])
def test_random_plans_pass_the_checker(seed, segment_nodes):
    source = random_graph(seed)
    names = [name for node in source.graph.node for name in node.output]
    fetch = np.random.default_rng(seed).choice(names, 2).tolist() if seed % 2 else ()
    check_plan(source, plan_of(source, fetch, segment_nodes), fetch)


def test_captures_live_until_their_node_and_unread_results_go_at_once():
    plan = plan_of(CAPTURES, N=8)
    check_plan(CAPTURES, plan)
    releases = {step["op"]: set(step["releases"]) for step in plan["steps"]}
    assert releases == {
        "MatMul": set(),
        "Neg": set(),
        "Split": {"unread"},
        "If": {"a", "b", "w"},
        "Add": {"i"},
    }
    alive = {tensor["name"]: tensor["bytes"] for tensor in plan["peak"]["tensors"]}
    assert alive == {"w": 4096, "x": 1024, "a": 1024, "b": 1024, "i": 1024, "c": 1}
    assert plan["peak"]["bytes"] == sum(alive.values()) + 1024  # and the branch's own result


@pytest.mark.parametrize(
    "spoil",
    [
        lambda steps: steps[1]["releases"].append("a"),
        lambda steps: steps[-1]["releases"].clear(),
        lambda steps: steps[-1]["releases"].append("x"),
        lambda steps: steps[-1]["releases"].append("y"),
        lambda steps: steps[0]["loads"].clear(),
        lambda steps: steps.reverse(),
        lambda steps: steps.pop(2),
    ],
)
def test_the_checker_refuses_a_wrong_plan(spoil):
    plan = plan_of(CAPTURES)
    spoil(plan["steps"])
    with pytest.raises(AssertionError):
        check_plan(CAPTURES, plan)


@pytest.mark.sampled(19)
def test_sizes_are_those_of_a_real_run(seed):
    source, inputs = random_graph(seed), feed(SIZES[0])
    shapes = {name: list(array.shape) for name, array in inputs.items()}
    runner = onnxopt.Runner(source, threads=1)
    try:
        session(source).run(None, inputs)
    except Exception:
        pytest.skip("not a valid input")
    tensors = describe_plan(source, (), shapes, {})["peak"]["tensors"]
    known = [t for t in tensors if "?" not in t["type"]]
    assert [t["bytes"] for t in known] == [
        r.nbytes for r in runner.run([t["name"] for t in known], inputs)
    ]


def test_another_order_is_kept_only_where_it_wins():
    wide = " ".join(f"e{i} = Tile(x, times)" for i in range(4))
    narrow = " ".join(f"r{i} = ReduceSum(e{i})" for i in range(4))
    source = model(
        f"(float[64] x) => (float[1] y) {{ {wide} {narrow} y = Sum(r0, r1, r2, r3) }}",
        times=np.int64([100]),
    )
    plan = plan_of(source)
    check_plan(source, plan)
    assert [step["op"] for step in plan["steps"]][:4] == ["Tile", "ReduceSum"] * 2
    # Greedy would take the small result first, to no gain.
    source = model("(float[64] x) => (float[64] y) { a = Neg(x)  b = ReduceSum(x)  y = Add(a, b) }")
    assert [step["op"] for step in plan_of(source)["steps"]] == ["Neg", "ReduceSum", "Add"]


def test_what_comes_from_weights_alone_waits_for_its_reader():
    source = model(
        "(float[N,32] x) => (float[N,32] y) { p = Cast<to=1>(u)  q = Cast<to=1>(v)  a = MatMul(x, p)  y = MatMul(a, q) }",
        u=rand(32, 32).astype(np.float16), v=rand(32, 32, seed=1).astype(np.float16),
    )  # fmt: skip
    assert [step["outputs"] for step in plan_of(source)["steps"]] == [["p"], ["a"], ["q"], ["y"]]


def test_a_plan_cannot_be_changed():
    program = Program(CAPTURES, stop_at_data=False)
    plans = [
        make_plan(program, frozenset([program.values["y"]]), frozenset(program.inputs))
        for _ in "ab"
    ]
    assert len(set(plans)) == 1
    with pytest.raises(dataclasses.FrozenInstanceError):
        plans[0].segments = ()

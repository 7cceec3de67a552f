from pathlib import Path

import onnxopt
from onnxopt.cli.manual import rules_page
from onnxopt.rules import BUILT_IN
from tests.rules import test_arithmetic, test_layout, test_recomposition, test_repeats, test_weights
from tests.rules.harness import EXACT, parse, typed
from tests.support import assert_holds, model, ops, optimized

DOCS = Path(__file__).parents[2] / "docs"


def test_every_rule_has_a_case_and_a_near_miss():
    modules = (test_arithmetic, test_layout, test_recomposition, test_repeats, test_weights)
    covered = {(case.rule, case.after is None) for module in modules for case in module.CASES}
    # These topics have test files of their own.
    names = {
        rule.name
        for rule in BUILT_IN
        if rule.topic not in ("attention", "batched_bags", "embedding_bags", "jagged")
    }
    assert covered == {(name, miss) for name in names for miss in (False, True)}


def test_the_list_of_rules_is_current():
    assert (DOCS / "rules.md").read_text() == rules_page(), "run `make docs`"


def test_a_chain_collapses_in_one_run_with_counts_and_times():
    chain = " ".join(f"t{i + 1} = Transpose<perm=[1,2,0]>(t{i})" for i in range(3000))
    result = onnxopt.optimize(model(f"(float[2,3,4] t0) => (float[2,3,4] t3000) {{ {chain} }}"))
    (tally,) = (entry for entry in result.report["passes"] if entry["name"] == "merge_transposes")
    assert (ops(result.model), tally["changes"]) == ({"Identity": 1}, 2000)
    assert tally["seconds"] > 0


def test_exact_leaves_out_every_rule_that_changes_rounding():
    original = typed(
        parse(
            "float[N,4] x",
            "m = MatMul(x, W4x3)  s = Mul(m, 0.3)  c = Cast<to=1>(s)  y = Add(c, W3)",
        )
    )
    report = onnxopt.optimize(original, exact=True).report
    assert {entry["name"] for entry in report["passes"]} == {
        n for n, exact in EXACT.items() if exact
    } - {"inline_functions"}
    assert ops(assert_holds(original, exact=True, options={"exact": True})) == {
        "MatMul": 1,
        "Mul": 1,
        "Add": 1,
    }


def test_a_fused_node_keeps_its_name_and_takes_the_name_of_the_result():
    original = typed(
        parse(
            "float[N,4,5] x", "[stem] c = Conv(x, W3x4x1)  scaled = Mul(c, 2.0)  y = Tanh(scaled)"
        )
    )
    node = optimized(original).graph.node[0]
    assert (node.name, *node.output) == ("stem", "scaled")


def test_rules_apply_inside_loops_but_move_no_work_into_them():
    original = model(
        """(int64 n, float[2,2] x) => (float[2,2] y) { m = MatMul(x, x)
        y = Loop(n, , x) <body = b (int64 i, bool ci, float[2,2] s) => (bool co, float[2,2] t) {
            co = Identity(ci)  c = Cast<to=1>(s)  t = Add(m, c) }> }"""
    )
    assert ops(assert_holds(original)) == {"MatMul": 1, "Loop": 1, "Identity": 1, "Add": 1}


def test_a_chain_of_sequence_edits_is_one_rewrite():
    chain = " ".join(f"s{i + 1} = SequenceInsert(s{i}, x)" for i in range(300))
    original = typed(
        parse("float[N] x", f"s0 = SequenceEmpty()  {chain}  y = ConcatFromSequence<axis=0>(s300)")
    )
    changes = {
        entry["name"]: entry["changes"] for entry in onnxopt.optimize(original).report["passes"]
    }
    assert (changes["edit_sequence"], changes["concat_sequence"]) == (1, 1)

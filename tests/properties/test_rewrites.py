"""Random graphs with nested subgraphs and shared constants keep their results at every size."""

import onnx
import pytest
from hypothesis import given, note
from hypothesis import strategies as st

from onnxopt import RunError
from onnxopt.optimizer.schedule import describe
from onnxopt.verification.isolation import CrashError, worker
from tests.properties.effort import effort
from tests.properties.nested_graphs import nested_graph
from tests.properties.random_graphs import passes_checker, valid_runs
from tests.support import assert_same, optimized, run_plain, session

pytestmark = pytest.mark.slow


def loads(model):
    """Each step has run, but the ranks that the outputs declare in the end may not always hold."""
    try:
        session(model)
    except Exception:
        return False
    return True


# A seeded Random: hypothesis's own favours extreme draws, which make mostly trivial graphs.
GRAPHS = st.builds(nested_graph, st.randoms(use_true_random=True), st.integers(1, 12)).filter(loads)


def assert_agrees(original, result, runs, exact):
    if passes_checker(original):  # onnxruntime lets more through, on empty tensors above all
        onnx.checker.check_model(result, full_check=True)
    loaded = session(result)
    for inputs, expected in runs:
        note(str({name: array.shape for name, array in inputs.items()}))
        # onnxruntime takes the Shape of a declared scalar for empty, whatever is fed, and may give
        # it the buffer of any other empty tensor. That is as much of an accident in an original.
        runner = session(result, reuse=False) if inputs["scalar"].ndim else loaded
        assert_same(expected, runner.run(None, inputs), exact)


def assert_survives_fusions(original, result):
    """Wherever onnxruntime's own optimizations keep the original right, they keep the result so."""
    with worker(keep=True) as remote:  # they crash on some originals
        for inputs, expected in valid_runs(original):
            try:
                assert_same(
                    expected, remote.call(60, run_plain, original.SerializeToString(), inputs)
                )
            except CrashError:
                return
            except (AssertionError, RunError):
                continue
            note(str({name: array.shape for name, array in inputs.items()}))
            assert_same(expected, remote.call(60, run_plain, result.SerializeToString(), inputs))


@effort(1)
@given(GRAPHS, st.booleans())
def test_all_rules_together(original, exact):
    note(onnx.printer.to_text(original))
    result = optimized(original, exact=exact)
    assert_agrees(original, result, valid_runs(original, specials=exact), exact)
    assert_survives_fusions(original, result)
    assert optimized(result, exact=exact) == result


@effort(0.2)
@given(GRAPHS)
def test_each_rule_alone(original):
    note(onnx.printer.to_text(original))
    runs = {exact: list(valid_runs(original, specials=exact)) for exact in (False, True)}
    seen = set()
    for rule in describe():
        result = optimized(original, only=[rule.name])
        # Most rules find nothing in a given graph, and so give the same model.
        if (key := (result.SerializeToString(), rule.exact)) not in seen:
            seen.add(key)
            note(f"only={rule.name}")
            assert_agrees(original, result, runs[rule.exact], rule.exact)

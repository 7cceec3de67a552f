"""All passes and rules together. `pytest tests/test_random_graphs.py --graphs 20000` runs longer."""

import onnx
import pytest

from tests.analysis.oracle import check_facts
from tests.properties.random_graphs import SIZES, feed, passes_checker, random_graph
from tests.support import assert_same, optimized, session

pytestmark = pytest.mark.sampled(19)


def test_facts_hold_at_every_size(seed):
    _, runs = check_facts(random_graph(seed), map(feed, SIZES))
    assert runs > 0


@pytest.mark.parametrize("exact", [False, True])
def test_results_stay_at_every_size(seed, exact):
    original = random_graph(seed)
    result = optimized(original, exact=exact)
    if passes_checker(original):  # onnxruntime lets more through, on empty tensors above all
        onnx.checker.check_model(result, full_check=True)
    assert optimized(result, exact=exact) == result
    before, after = session(original), session(result)
    for sizes in SIZES:
        inputs = feed(sizes, specials=exact)
        try:
            expected = before.run(None, inputs)
        except Exception:  # not a valid input
            continue
        assert_same(expected, after.run(None, inputs), exact)

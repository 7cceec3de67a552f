"""onnxruntime bears out each axis map of its own ops."""

import pytest

from tests.ops.microsoft.cases import CASES
from tests.ops.test_axes import row_wise_lanes, selected
from tests.support import assert_same, session


@pytest.mark.parametrize("each", CASES, ids=lambda each: each.op)
def test_selecting_commutes_with_the_node(each):
    def run(arrays):
        results = iter(session(each.model(arrays)).run(None, {}))
        return [None if mark == "-" else next(results) for mark in each.results]

    found, everything = row_wise_lanes(each.model()), run(each.arrays)
    for lane in found:
        pairs = selected(everything, lane.results), run(selected(each.arrays, lane.operands))
        assert_same(*([x for x in side if x is not None] for side in pairs))
    assert len(found) == each.lanes

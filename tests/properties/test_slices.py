"""A selection moves only through what works row by row, whatever the sizes."""

from unittest import mock

import numpy as np
import onnx
import pytest
from hypothesis import note

import onnxopt
from onnxopt.common.indices import index_text
from onnxopt.passes.slicing import planning
from tests.properties.effort import share_of
from tests.properties.nested_graphs import nested_graph
from tests.properties.random_graphs import valid_runs
from tests.properties.token_graphs import USUAL, TokenGrowth
from tests.support import I64_MAX, assert_same, i64, optimized, session

pytestmark = pytest.mark.slow

SIZES = [
    USUAL,
    *({"b": b, "s": s} for b, s in ((1, 1), (1, 8), (3, 1), (2, 3), (0, 8), (3, 0), (4, 11))),
    {"p": 0},
    {"p": 0, "s": 1},
    *({f"{name}.{dim}": 1} for name in ("x", "other", "mask") for dim in "bs"),
    {"other.s": 1, "s": 0},
    {"x.s": 1, "s": 2},
]


class SlicedGrowth(TokenGrowth):
    OPSETS = (9, *TokenGrowth.OPSETS)

    def body(self):
        x = self.stack([self.row_linear, *self.random_layers(self.random.randint(1, 4), 0.3)])
        if self.chance(0.15):
            self.outputs[self.random.choice(self.states[1:])] = "bsd"
        return self.layouts(self.row_linear(x) if self.chance(0.5) else x)

    def selection(self, x, axes):
        axis = self.random.choice([*range(len(axes)), *[max(axes.find("s"), 0)] * 4])
        form = self.random.randrange(6)
        if form == 0:
            indices = self.pick(0, -1, 1, [0], [-1], [0, -1], [1, 0], [-2, -1], [0, 0], [[0], [1]])
            return self.node("Gather", x, i64(indices), axis=axis)
        if form == 1:
            index = self.node("Sub", self.size(self.pick("x", "other"), 1), i64(self.pick(1, 2)))
            return self.node("Gather", x, self.pick(index, self.node("Squeeze", index)), axis=axis)
        if form == 2:
            both = self.random.sample(range(-len(axes), 0), 2)
            return self.node("Slice", x, starts=[-1, 0], ends=[I64_MAX, 2], axes=both)
        limits = self.pick((0, 1), (0, 2), (-1,), (-1,), (-3,), (1, 2), (-3, -1), (2, 1), (5,))
        if self.opset >= 10 and self.chance(0.2):
            limits = self.pick((0, I64_MAX, 2), (1, 6, 3), (-1, -3, -1), (-4, I64_MAX, 2))
        return self.cut(x, axis, *limits)

    def index(self, rank):
        def item():
            ends = (self.pick(None, None, 0, 1, 2, -1, -2, 5, -20, 20) for _ in range(2))
            step = self.pick(None, None, None, 2, -1, -2) if self.opset >= 10 else None
            picks = self.pick(0, -1, 1, slice(-1, None), slice(1))
            return self.pick(picks, slice(*ends, step), slice(None))

        items = [item() for _ in range(self.random.randint(1, rank))]
        if not any(isinstance(x, int) for x in items) and self.chance(0.3):
            items[self.random.randrange(len(items))] = self.pick([0], [-1, 0], [1, 1, 0])
        if self.chance(0.3):
            items.insert(self.random.randint(0, len(items)), ...)
        return tuple(items)


def moves_soundly(growth, original, index=(), **options):
    """Return whether a slice moved. `index` is applied to the last output of the original."""
    note(onnx.printer.to_text(original.graph))
    rules = growth.pick({}, {"only": ["move_slices"]})
    note(str(rules | options))
    result = onnxopt.optimize(original, verify=False, **rules, **options)
    loaded = session(result.model, reuse=False)
    for feed, expected in growth.valid_runs(original, map(growth.feed, SIZES)):
        note(str({name: array.shape for name, array in feed.items()}))
        try:
            expected[-1] = expected[-1][index]
        except IndexError:
            continue
        for wanted, found in zip(expected, loaded.run(None, feed), strict=True):
            np.testing.assert_allclose(found, wanted, 0, growth.tolerance(wanted), strict=True)
    assert optimized(result.model, **rules) == result.model, "a second run changed the model"
    return has_moved(result)


def sliced_in_the_graph(choices):
    growth = SlicedGrowth(choices)
    x, axes = growth.body()
    y = growth.attempt(growth.selection, x, axes) or growth.cut(x, 0, 0, 1)
    return moves_soundly(growth, growth.model({y: None}))


def sliced_by_the_flag(choices):
    growth = SlicedGrowth(choices)
    y, axes = growth.body()
    index = growth.index(len(axes))
    return moves_soundly(
        growth, growth.model({y: len(axes)}), index, slice_output=index_text(y, index)
    )


def sliced_among_any_ops(choices):
    """These graphs are tiny, so any arithmetic must be worth a move."""
    original = nested_graph(choices, choices.randint(1, 6))
    try:
        runs = list(valid_runs(original))
    except Exception:  # onnxruntime does not load it
        return False
    last, options = original.graph.output[-1], {"only": ["move_slices"], "verify": False}
    if not runs or not (rank := runs[0][1][-1].ndim):
        return False
    item = choices.choice([0, -1, slice(1), slice(-1, None), slice(1, 2), [0, -1]])
    index = (*[slice(None)] * choices.randrange(rank), item)
    note(onnx.printer.to_text(original.graph))
    note(index_text(last.name, index))
    try:
        with mock.patch.object(planning, "_NODE_COST", 0):
            result = onnxopt.optimize(original, slice_output={last.name: index}, **options)
    except onnxopt.InputError:  # the axis has no such index
        assert not runs[0][1][-1].shape[len(index) - 1]
        return False
    loaded = session(result.model, reuse=False)
    for feed, (*others, whole) in runs:
        note(str({name: array.shape for name, array in feed.items()}))
        if isinstance(item, slice) or whole.shape[len(index) - 1]:
            assert_same([*others, whole[index]], loaded.run(None, feed))
    return has_moved(result)


def has_moved(result):
    return any(x["changes"] for x in result.report["passes"] if x["name"] == "move_slices")


@pytest.mark.parametrize(
    ("holds", "least"),
    [(sliced_in_the_graph, 0.4), (sliced_by_the_flag, 0.4), (sliced_among_any_ops, 0.05)],
)
def test_results_stay_as_slices_move(holds, least):
    assert share_of(holds, 0.4) > least

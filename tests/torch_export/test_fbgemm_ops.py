"""FBGEMM's ops export when a module calls them itself."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.torch_export.agreement import (
    as_arrays,
    assert_agree,
    assert_exports,
    export,
    list_lengths,
)

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def fbgemm():
    import fbgemm_gpu  # noqa: F401
    import torch

    return torch.ops.fbgemm


def module(function):
    import torch

    return type("Calls", (torch.nn.Module,), {"forward": function})()


def feeds(*width, dtype="f"):
    random = np.random.default_rng(0)
    return [
        {
            "values": random.integers(1, 99, (lengths.sum(), *width)).astype(dtype),
            "lengths": lengths,
        }
        for lengths in list_lengths(1)
    ]


def test_jagged_to_dense(fbgemm, tmp_path):
    def forward(self, values, lengths):
        offsets, ids = fbgemm.asynchronous_complete_cumsum(lengths), values[:, 0].long()
        return (
            fbgemm.jagged_2d_to_dense(values, offsets, 4),
            fbgemm.jagged_1d_to_dense(ids, offsets.long(), 8, -7),
            fbgemm.jagged_to_padded_dense(values, [offsets], [2], float("-inf")),
            fbgemm.jagged_to_padded_dense(values.half(), [offsets], [lengths.shape[0]], 0.5),
        )

    assert_exports(module(forward), feeds(3), tmp_path)


@pytest.mark.parametrize("total", [False, True])
def test_there_and_back_with_lists_that_are_cut(fbgemm, tmp_path, total):
    def forward(self, values, lengths):
        offsets = fbgemm.asynchronous_complete_cumsum(lengths)
        dense = fbgemm.jagged_to_padded_dense(values, [offsets], [4]) + 1
        rows, (same,) = fbgemm.dense_to_jagged(dense, [offsets], values.shape[0] if total else None)
        return rows, same

    assert_exports(module(forward), feeds(3), tmp_path)


def test_two_levels_of_lists(fbgemm, tmp_path):
    def forward(self, values, lengths, outer):
        offsets = [fbgemm.asynchronous_complete_cumsum(x) for x in (outer, lengths)]
        dense = fbgemm.jagged_to_padded_dense(values, offsets, [3, 4], -1.0)
        return dense, fbgemm.dense_to_jagged(dense, offsets)[0]

    cases = feeds(2)
    for feed in cases:
        count = len(feed["lengths"])
        feed["outer"] = np.array([count // 2, 0, count - count // 2], np.int32)
    path = export(module(forward), cases[0], tmp_path / "model.onnx")
    assert_agree([path], [(feed, as_arrays(module(forward), feed)) for feed in cases])


def test_positions_and_segments(fbgemm, tmp_path):
    def forward(self, values, lengths):
        offsets = fbgemm.asynchronous_complete_cumsum(lengths)
        return (
            fbgemm.offsets_range(offsets, values.shape[0]),
            fbgemm.offsets_range(offsets[:-1].long(), values.shape[0]),
            fbgemm.lengths_range(lengths),
            fbgemm.segment_sum_csr(1, offsets, values),
        )

    assert_exports(module(forward), feeds(dtype="i"), tmp_path)


def test_selecting_lists(fbgemm, tmp_path):
    def forward(self, values, lengths, indices):
        ends = lengths.cumsum(0), lengths[indices].cumsum(0)
        by_ends = fbgemm.jagged_index_select_2d_forward_v2(values, indices, *ends)
        return *fbgemm.jagged_index_select(values, lengths, indices), by_ends

    cases = feeds(3)
    for feed in cases:
        feed["indices"] = np.array([3, 0, 3, 2, 9]) % len(feed["lengths"])
    left = assert_exports(module(forward), cases, tmp_path)[2]
    assert left["ai.onnxopt::JaggedPermute"] == 2


@pytest.mark.parametrize(
    ("order", "known"), [([2, 0, 1], True), ([2, 0, 0], False), ([1, 0], False)], ids=str
)
def test_a_permute_of_all_keys_is_told_its_total(tmp_path, order, known):
    from torchrec import KeyedJaggedTensor

    def forward(self, values, lengths):
        moved = KeyedJaggedTensor(list("abc"), values, lengths=lengths).permute(order)
        return moved.values(), moved.lengths()

    cases = [{"values": np.arange(n.sum()), "lengths": n} for n in list_lengths(3)]
    assert has_total(assert_exports(module(forward), cases, tmp_path)[0]) == known


def test_a_total_that_follows_from_shapes_is_kept(fbgemm, tmp_path):
    def forward(self, values, lengths):
        order = lengths.new_tensor([1, 0, 0, 1])
        total = 2 * values.shape[0]
        return fbgemm.permute_2D_sparse_data(order, lengths.view(2, -1), values, None, total)[:2]

    cases = [{"values": np.arange(n.sum()), "lengths": n} for n in list_lengths(2)]
    assert has_total(assert_exports(module(forward), cases, tmp_path)[0])


def has_total(path):
    (node,) = (node for node in onnx.load(path).graph.node if node.op_type == "JaggedPermute")
    return node.overload == "total"


@pytest.mark.parametrize(
    "name", ["jagged_softmax", "jagged_1d_to_truncated_values", "segment_sum_csr"]
)
def test_an_op_without_a_translation_is_named(fbgemm, tmp_path, name):
    """The first can be traced, the second cannot, and the third is translated only for integers."""

    def forward(self, values, lengths):
        offsets = fbgemm.asynchronous_complete_cumsum(lengths)
        if name == "jagged_softmax":
            return fbgemm.jagged_softmax(values[:, None], offsets, 8)[0]
        if name == "segment_sum_csr":
            return fbgemm.segment_sum_csr(1, offsets, values)
        return fbgemm.jagged_1d_to_truncated_values(values, lengths, 2)

    with pytest.raises(onnxopt.InputError, match=f"the op fbgemm.{name}") as caught:
        export(module(forward), feeds()[0], tmp_path / "model.onnx")
    assert len(str(caught.value)) < 200
    assert "\n" not in str(caught.value)

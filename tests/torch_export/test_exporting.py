"""From PyTorch and TorchRec to onnxruntime."""

import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import ops, session
from tests.torch_export.agreement import (
    as_arrays,
    assert_agree,
    assert_exports,
    list_lengths,
    optimize,
)

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def torch():
    import torch

    return torch


def recommender_cases(model):
    feeds = [model.feed(batch) for batch in (1, 2, 37)]
    ids = {name: feeds[1][name][:0] for name in ("values", "weights") if name in feeds[1]}
    feeds.append({**feeds[1], **ids, "lengths": 0 * feeds[1]["lengths"]})
    assert (feeds[2]["lengths"] == 0).any()
    return [(feed, [model.predict(feed)]) for feed in feeds]


def test_the_dlrm(tmp_path):
    from models.recommenders import Dlrm

    model = Dlrm(largest_table=500)
    exported = model.export(tmp_path / "dlrm.onnx")
    assert ops(onnx.load(exported))["JaggedPermute"] == 1
    result, left = optimize(exported)
    assert left["ai.onnxopt::BatchedEmbeddingBag"] == 1
    assert not {"Loop", "ai.onnxopt::JaggedPermute"} & set(left)
    assert_agree([exported, result], recommender_cases(model))


def test_the_bags_of_an_export_without_twins_are_merged(tmp_path, monkeypatch):
    from models.recommenders import Dlrm

    monkeypatch.setattr("onnxopt.torch_export.twins._TWINS", ())
    model = Dlrm(largest_table=500)
    exported = model.export(tmp_path / "dlrm.onnx")
    assert ops(onnx.load(exported))["EmbeddingBag"] == 26
    result, left = optimize(exported)
    assert [op for op in left if "::" in op] == ["ai.onnxopt::BatchedEmbeddingBag"]
    assert_agree([result], recommender_cases(model))


@pytest.mark.parametrize("counter", ["lengths", "offsets"])
def test_two_towers_that_split_their_features(counter, tmp_path):
    import torch
    from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor

    class Towers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            tables = [EmbeddingBagConfig(50, 8, key, feature_names=[key]) for key in "bacd"]
            self.towers = torch.nn.ModuleList(map(EmbeddingBagCollection, (tables[:2], tables[2:])))

        def forward(self, values, counts):
            parts = KeyedJaggedTensor([*"abcd"], values, **{counter: counts}).split([2, 2])
            return self.towers[0](parts[0]).values() * self.towers[1](parts[1]).values()

    feeds = [
        {
            "values": np.arange(lengths.sum()) % 50,
            "counts": lengths if counter == "lengths" else np.cumsum([0, *lengths]),
        }
        for lengths in list_lengths(4)
    ]
    assert assert_exports(Towers(), feeds, tmp_path)[2]["ai.onnxopt::BatchedEmbeddingBag"] == 2


def test_a_plain_export_of_the_dlrm(tmp_path):
    from models.recommenders import Dlrm

    model = Dlrm(largest_table=500)
    model.permutes = False
    exported = model.export(tmp_path / "plain.onnx", translated=False)
    (portable, standard), (custom, ours) = optimize(exported), optimize(exported, custom_ops=True)
    assert not {"Loop", "ai.onnxopt::EmbeddingBag"} & set(standard)
    assert ("Loop" in ours, ours["ai.onnxopt::EmbeddingBag"]) == (False, 26)
    assert_agree([portable, custom], recommender_cases(model))


def test_a_variable_batch(tmp_path):
    from models.recommenders import VariableBatch

    model = VariableBatch(rows=300)
    exported = model.export(tmp_path / "variable.onnx")
    assert_agree([exported, optimize(exported)[0]], recommender_cases(model))


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
def test_a_permute_by_the_table_alone(torch, tmp_path, weighted, strict):
    """Under `strict`, TorchRec takes another of FBGEMM's ops."""
    from torchrec import KeyedJaggedTensor

    class Permute(torch.nn.Module):
        def forward(self, values, lengths, weights=None):
            moved = KeyedJaggedTensor(list("abc"), values, weights, lengths).permute([2, 0, 0, 1])
            return moved.values(), moved.lengths(), *([moved.weights()] if weighted else [])

    def case(*lengths):
        feed = {"values": np.arange(sum(lengths)), "lengths": np.array(lengths, np.int32)}
        feed |= {"weights": feed["values"].astype("f") / 2} if weighted else {}
        return feed, [x.numpy() for x in Permute()(*map(torch.from_numpy, feed.values()))]

    example, path = (
        tuple(map(torch.from_numpy, case(1, 2, 3, 4, 5, 6)[0].values())),
        tmp_path / "p.onnx",
    )
    shapes = [{0: torch.export.Dim.AUTO}] * len(example)
    program = torch.export.export(Permute(), example, dynamic_shapes=shapes, strict=strict)
    torch.onnx.export(
        program, (), path, custom_translation_table=onnxopt.torch_export.translation_table()
    )
    result, left = optimize(path)
    assert left["ai.onnxopt::JaggedPermute"] == 1
    assert_agree([result], [case(0, 3, 1), case(2, 0, 0, 1, 5, 1, 0, 0, 7)])


BAGS = [
    ({"mode": "sum", "include_last_offset": True}, "weighted"),
    ({"mode": "mean"}, ""),
    ({"mode": "max", "include_last_offset": True}, "int32"),
    ({"mode": "mean", "padding_idx": -2}, ""),
    ({"mode": "sum", "padding_idx": 0}, "weighted float16"),
    ({"mode": "sum"}, "matrix"),
]


def bag_cases(torch, bag, form):
    cases = []
    for lengths in ([2, 3, 1], [5], [0, 40, 0, 1, 3, 3, 9, 2, 0]):
        random, offsets = np.random.default_rng(lengths), np.cumsum([0, *lengths])
        feed = {"input": random.integers(0, 7, offsets[-1])}
        feed["offsets"] = offsets if bag.include_last_offset else offsets[:-1]
        if "int32" in form:
            feed = {name: array.astype(np.int32) for name, array in feed.items()}
        if "matrix" in form:
            feed = {"input": random.integers(0, 7, (len(lengths), 4))}
        if "weighted" in form:
            feed["per_sample_weights"] = random.random(offsets[-1]).astype(
                "e" if "float16" in form else "f"
            )
        cases.append((feed, [bag(*map(torch.from_numpy, feed.values())).detach().numpy()]))
    return cases


@pytest.mark.parametrize(("keywords", "form"), BAGS, ids=str)
def test_a_translated_bag(torch, tmp_path, keywords, form):
    bag = torch.nn.EmbeddingBag(
        7, 5, dtype=torch.half if "float16" in form else None, **keywords
    ).eval()
    cases, path = bag_cases(torch, bag, form), tmp_path / "bag.onnx"
    example = tuple(map(torch.from_numpy, cases[0][0].values()))
    shapes = [{0: torch.export.Dim.DYNAMIC}] * len(example)
    onnxopt.torch_export.export(bag, example, path, dynamic_shapes=shapes, opset_version=18)
    onnx.checker.check_model(path, full_check=True)
    assert ops(onnx.load(path))["EmbeddingBag"] == 1
    assert_agree([path], cases)


def test_a_table_without_a_kernel_is_left_to_the_exporter(torch, tmp_path):
    bag = torch.nn.EmbeddingBag(7, 5, mode="sum", dtype=torch.double).eval()
    (feed, expected), *_ = bag_cases(torch, bag, "")
    onnxopt.torch_export.export(
        bag, tuple(map(torch.from_numpy, feed.values())), tmp_path / "bag.onnx"
    )
    assert_agree([tmp_path / "bag.onnx"], [(feed, expected)])


@pytest.mark.parametrize("exporter", ["dynamo", "11", "17"])
@pytest.mark.parametrize(
    ("mode", "form"),
    [("sum", "weighted"), ("mean", ""), ("max", ""), ("sum", "matrix"), ("mean", "float16")],
)
def test_the_loop_of_either_exporter(torch, tmp_path, exporter, mode, form):
    dtype = torch.half if form == "float16" else None
    bag = torch.nn.EmbeddingBag(
        7, 5, mode=mode, include_last_offset=form == "weighted", dtype=dtype
    ).eval()
    feeds, path = [feed for feed, _ in bag_cases(torch, bag, form)], tmp_path / "loop.onnx"
    axes = {name: {0: f"{name}_size"} for name in feeds[0]}
    keywords = {"dynamo": False, "opset_version": int(exporter), "dynamic_axes": axes} if exporter.isdigit() else {"dynamic_shapes": axes}  # fmt: skip
    torch.onnx.export(
        bag,
        tuple(map(torch.from_numpy, feeds[0].values())),
        path,
        input_names=list(axes),
        **keywords,
    )
    results = [tmp_path / "portable.onnx", tmp_path / "custom.onnx"]
    for custom_ops, target in enumerate(results):
        report = onnxopt.optimize(path, target, custom_ops=custom_ops, require_verified=True).report
        assert ("Loop" in report["input"]["ops"], "Loop" in report["output"]["ops"]) == (
            True,
            False,
        )
    assert_agree(results, [(feed, session(path).run(None, feed)) for feed in feeds])


def test_fbgemm_ops_that_a_module_calls_itself(torch, tmp_path):
    table = onnxopt.torch_export.translation_table()
    assert len(table) == len(onnxopt.torch_export.TRANSLATIONS)

    class Sums(torch.nn.Module):
        def forward(self, x):
            kinds = ("complete", "exclusive", "inclusive")
            return tuple(
                getattr(torch.ops.fbgemm, f"asynchronous_{kind}_cumsum")(x) for kind in kinds
            )

    onnxopt.torch_export.export(
        Sums(), (torch.arange(3),), tmp_path / "sums.onnx", dynamic_shapes=[{0: "n"}]
    )
    x = np.array([4, 0, 2, 1])
    assert_agree(
        [tmp_path / "sums.onnx"], [({"x": x}, [y.numpy() for y in Sums()(torch.from_numpy(x))])]
    )


def test_the_keyed_select(torch, tmp_path):
    """It has no CPU kernel, but can be traced."""

    class Select(torch.nn.Module):
        def forward(self, values, lengths, indices):
            offsets = torch.ops.fbgemm.asynchronous_complete_cumsum(lengths)
            return tuple(
                torch.ops.fbgemm.keyed_jagged_index_select_dim1(
                    values, lengths, offsets, indices, 3, None, 7
                )
            )

    feed = {
        "values": np.arange(9),
        "lengths": np.array([1, 2, 0, 3, 1, 2]),
        "indices": np.array([2, 1, 1]),
    }
    feed["lengths"][-2:] = 0, 3
    onnxopt.torch_export.export(
        Select(), tuple(map(torch.from_numpy, feed.values())), tmp_path / "s.onnx"
    )
    assert_agree(
        [tmp_path / "s.onnx"],
        [(feed, [np.array([1, 2, 1, 2, 6, 7, 8]), np.array([0, 2, 2, 3, 0, 0])])],
    )


def test_the_guide_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names, docs = {}, Path(__file__).parents[2] / "docs"
    guide, reference = (
        re.findall(r"```python\n(.*?)```", (docs / name).read_text(), re.S)
        for name in ("recommender.md", "torchrec.md")
    )
    code = "".join([*guide, *reference]).replace("served.onnx", "ranker.onnx")
    (tmp_path / "guide.py").write_text(code)
    exec(compile((tmp_path / "guide.py").read_text(), tmp_path / "guide.py", "exec"), names)
    expected = names["model"](*map(names["torch"].from_numpy, names["feed"].values()))
    np.testing.assert_allclose(names["scores"], expected.detach().numpy(), 1e-4, 1e-5)
    assert ops(onnx.load("ranker.onnx"))["BatchedEmbeddingBag"] == 1
    feed = names["feed"]
    assert_agree(["ranker.int8.onnx"], [(feed, as_arrays(names["served"], feed))])

"""TorchRec's modules export, and agree with PyTorch at other batch sizes."""

import numpy as np
import onnx
import pytest

import onnxopt
from tests.support import ops
from tests.torch_export.agreement import as_arrays, assert_exports, export

pytestmark = pytest.mark.torch
QUANTIZERS = ["quantize_embeddings", "quantize_inference_model"]
ONCE = [["y", "b", "a@third"], ["c", "x", "a@first"]]
REPEATED = [["y", "b", "b"], ["c", "y"]]


@pytest.fixture(scope="module")
def made():
    from tests.torch_export import modules

    return modules


def dtype_of(made, bits):
    return {32: made.torch.float, 16: made.torch.half, 8: made.torch.qint8}.get(
        bits, made.torch.quint4x2
    )


def table_bytes(made, path):
    """Count the bytes of all weights that have one row for each id."""
    tensors = [t for t in onnx.load(path).graph.initializer if t.dims[:1] == [made.ROWS]]
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)


def test_bags_of_mixed_widths_and_pooling(made, tmp_path):
    assert_exports(made.pooled(made.bags()), made.feeds(), tmp_path)


def test_padded_sequences(made, tmp_path):
    assert_exports(made.padded(), made.feeds(), tmp_path)


@pytest.mark.parametrize(
    ("how", "groups"),
    [("regroup", ONCE), ("regroup", REPEATED), ("module", ONCE), ("regroup_kts", REPEATED)],
)
def test_regrouping(made, tmp_path, how, groups):
    assert_exports(made.regrouped(how, groups), made.feeds(), tmp_path)


def test_regrouping_by_a_module_that_has_run(made, tmp_path):
    model, feeds = made.regrouped("module", REPEATED), made.feeds()
    as_arrays(model, feeds[0])
    assert_exports(model, feeds, tmp_path)


@pytest.mark.parametrize("how", ["modules", "collection", "processor", "dict"])
def test_position_weights(made, tmp_path, how):
    assert_exports(made.position_weighted(how), made.feeds(), tmp_path)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("how", QUANTIZERS)
def test_quantized_bags(made, tmp_path, how, bits):
    weighted = (bits == 8) == (how == QUANTIZERS[0])
    model = made.quantize(made.pooled(made.bags(weighted)), how, dtype_of(made, bits))
    *paths, left = assert_exports(model, made.feeds(weighted), tmp_path)
    assert left["ai.onnxopt::BatchedEmbeddingBag"] == 1
    for path in paths:
        assert "JaggedPermute" not in ops(onnx.load(path))
        assert table_bytes(made, path) == made.ROWS * (64 * bits // 8 + 3 * 4)


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("how", QUANTIZERS)
def test_quantized_sequences(made, tmp_path, how, bits):
    model = made.quantize(made.padded(), how, dtype_of(made, bits))
    *paths, _ = assert_exports(model, made.feeds(), tmp_path)
    for path in paths:
        assert table_bytes(made, path) == 2 * made.ROWS * (16 * bits // 8 + 4)


@pytest.mark.parametrize("kind", ["bags", "sequences"])
def test_quantized_tables_of_mixed_dtypes(made, tmp_path, kind):
    model = made.padded() if kind == "sequences" else made.pooled(made.bags())
    dtypes = {"first": dtype_of(made, 16), "third": dtype_of(made, 32)}
    model = made.quantize(model, QUANTIZERS[1], dtype_of(made, 4), per_table_weight_dtype=dtypes)
    assert_exports(model, made.feeds(), tmp_path)


def test_quantized_bags_with_position_weights(made, tmp_path):
    model = made.quantize(made.position_weighted("collection"), QUANTIZERS[1], dtype_of(made, 8))
    assert assert_exports(model, made.feeds(), tmp_path)[2]["ai.onnxopt::BatchedEmbeddingBag"] == 1


def test_quantized_collections_under_strict_tracing(made, tmp_path):
    """Offsets make the exporter fall back on strict tracing, since TorchRec calls `len` on them."""

    class FromOffsets(made.Sparse):
        def forward(self, values, offsets):
            features = made.KeyedJaggedTensor.from_offsets_sync(made.KEYS, values, offsets)
            return self.parts.bags(features).values(), self.parts.sequences(features)["b"].values()

    model = FromOffsets(None, bags=made.bags(), sequences=made.sequences())
    feeds = [
        {"values": f["values"], "offsets": np.cumsum([0, *f["lengths"]])} for f in made.feeds()
    ]
    assert_exports(made.quantize(model, QUANTIZERS[1], dtype_of(made, 8)), feeds, tmp_path)


def test_a_quantized_collection_that_is_called_by_another_reference(made, tmp_path):
    model = made.quantize(made.pooled(made.bags()), QUANTIZERS[1], dtype_of(made, 8))
    collection = model.parts.bags
    model.use = lambda parts, features: collection(features).values()
    assert_exports(model, made.feeds(), tmp_path)


def test_the_module_is_left_as_it_was_and_its_hooks_are_exported(made, tmp_path):
    def state():
        return [(m, type(m), dict(vars(m)), list(m._buffers)) for m in model.modules()]

    def double(module, features, result):
        return made.KeyedTensor(result.keys(), result.length_per_key(), result.values() * 2)

    model = made.quantize(made.regrouped("module", ONCE), QUANTIZERS[1], dtype_of(made, 4)).eval()
    model.parts.bags.register_forward_hook(double)
    before, feeds = state(), made.feeds()
    export(model, feeds[0], tmp_path / "first.onnx")
    assert state() == before
    with pytest.raises(onnxopt.InputError, match="num_dims"):
        export(model, {**feeds[0], "lengths": np.zeros((4, 4, 4), np.int32)}, tmp_path / "bad.onnx")
    assert state() == before
    assert_exports(model, feeds, tmp_path)


def test_collections_that_are_refused(made, tmp_path):
    def refused(model, reason):
        with pytest.raises(onnxopt.InputError, match=reason):
            export(model, made.feeds()[0], tmp_path / "model.onnx")
        assert not (tmp_path / "model.onnx").exists()

    how, torch = QUANTIZERS[0], made.torch
    wide = [made.torchrec.EmbeddingBagConfig(made.ROWS, 16, "wide", feature_names=["absent"])]
    models = [made.pooled(made.torchrec.EmbeddingBagCollection(wide)) for _ in range(2)]
    refused(made.quantize(models[0], how, torch.quint2x4), "the INT2 table 'wide'")
    refused(made.quantize(models[1], how, torch.qint8), "reads the feature 'absent'")
    refused(
        made.quantize(made.padded(), how, torch.qint8, output_dtype=torch.qint8), "output_dtype"
    )


def test_a_weighted_mean_and_a_variable_batch_are_refused_when_quantized(made, tmp_path):
    def variable(parts, features):
        sizes = made.torch.tensor([[4]] * len(made.KEYS))
        lists = features.values(), None, features.lengths()
        return parts.bags(made.KeyedJaggedTensor(made.KEYS, *lists, stride_per_key_per_rank=sizes))

    mean = made.torchrec.EmbeddingBagCollection(made.bags().embedding_bag_configs(), True)
    models = {
        "pooling is mean": made.pooled(mean),
        "variable batch": made.Sparse(variable, bags=made.bags()),
    }
    for reason, model in models.items():
        made.quantize(model, QUANTIZERS[1], dtype_of(made, 8))
        with pytest.raises(onnxopt.InputError, match=reason):
            export(model, made.feeds(weighted=True)[0], tmp_path / "model.onnx")

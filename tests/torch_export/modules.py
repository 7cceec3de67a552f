"""Small models of TorchRec's modules. Only tests that are marked `torch` import this."""

import numpy as np
import torch
import torchrec
from torchrec import KeyedJaggedTensor, KeyedTensor, PoolingType
from torchrec.inference.modules import quantize_embeddings, quantize_inference_model
from torchrec.modules import feature_processor as by_dict
from torchrec.modules.feature_processor_ import (
    PositionWeightedModule,
    PositionWeightedModuleCollection,
)
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.regroup import KTRegroupAsDict

from tests.torch_export.agreement import list_lengths

KEYS, ROWS = ["c", "unread", "a", "b"], 300
LONGEST = dict.fromkeys("abc", 8)


class Sparse(torch.nn.Module):
    """Calls `use(parts, features)`, where `parts` has the modules that were given by keyword."""

    def __init__(self, use, **parts):
        super().__init__()
        self.use, self.parts = use, torch.nn.ModuleDict(parts)
        torch.manual_seed(0)
        for parameter in self.parameters():
            torch.nn.init.normal_(parameter)

    def forward(self, values, lengths, weights=None):
        return self.use(self.parts, KeyedJaggedTensor(KEYS, values, weights, lengths))


def feeds(weighted=False):
    random, found = np.random.default_rng(1), []
    for lengths in list_lengths(len(KEYS)):
        feed = {"values": random.integers(0, ROWS, lengths.sum()), "lengths": lengths}
        found.append(feed | ({"weights": random.random(lengths.sum(), "f")} if weighted else {}))
    return found


def bags(weighted=False, names=("first", "second", "third")):
    """Widths and pooling differ, two features share a table, and two tables a feature."""
    pooling = PoolingType.SUM if weighted else PoolingType.MEAN
    tables = [
        torchrec.EmbeddingBagConfig(ROWS, 16, names[0], feature_names=["a", "b"]),
        torchrec.EmbeddingBagConfig(ROWS, 8, names[1], feature_names=["c"], pooling=pooling),
        torchrec.EmbeddingBagConfig(ROWS, 40, names[2], feature_names=["a"]),
    ]
    return torchrec.EmbeddingBagCollection(tables, is_weighted=weighted)


def sequences():
    tables = [
        torchrec.EmbeddingConfig(ROWS, 16, "first", feature_names=["a", "b"]),
        torchrec.EmbeddingConfig(ROWS, 16, "second", feature_names=["c"]),
    ]
    return torchrec.EmbeddingCollection(tables, need_indices=True)


def pooled(collection):
    def use(parts, features):
        result = parts.bags(features)
        return result.values(), result["c"]

    return Sparse(use, bags=collection)


def padded():
    def use(parts, features):
        a, b, c = map(parts.sequences(features).get, "abc")
        dense = a.to_padded_dense(4), b.to_padded_dense(9, -1.5), c.to_padded_dense()
        return *dense, a.to_padded_dense_weights(3), b.values(), b.lengths()

    return Sparse(use, sequences=sequences())


def regrouped(how, groups):
    def use(parts, features):
        first = parts.bags(features)
        keyed = [first, KeyedTensor(["x", "y"], [3, 5], first["c"] * 2)]
        if how == "module":
            return tuple(parts.regroup(keyed).values())
        if how == "regroup_kts":
            return tuple(torchrec.sparse.jagged_tensor.regroup_kts(keyed, groups))
        return tuple(KeyedTensor.regroup(keyed, groups))

    return Sparse(use, bags=bags(), regroup=KTRegroupAsDict(groups, ["user", "item"]))


def position_weighted(how):
    if how == "processor":
        return Sparse(
            lambda parts, features: parts.bags(parts.weigh(features)).values(),
            weigh=by_dict.PositionWeightedProcessor(LONGEST),
            bags=bags(weighted=True),
        )
    if how == "dict":
        return Sparse(
            lambda parts, features: parts.weigh(features.to_dict())["b"].weights(),
            weigh=by_dict.PositionWeightedModule(LONGEST),
        )
    processors = {key: PositionWeightedModule(longest) for key, longest in LONGEST.items()}
    if how == "collection":
        processors = PositionWeightedModuleCollection(LONGEST)
    return pooled(FeatureProcessedEmbeddingBagCollection(bags(weighted=True), processors))


def quantize(model, how, dtype, **keywords):
    if how == "quantize_inference_model":
        return quantize_inference_model(
            model, quantization_dtype=dtype, fp_weight_dtype=dtype, **keywords
        )
    more = {torchrec.EmbeddingCollection: torchrec.quant.embedding_modules.EmbeddingCollection}
    return quantize_embeddings(model, dtype, True, list(more), more, **keywords)

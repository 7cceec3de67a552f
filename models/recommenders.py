"""Define two models of TorchRec's own modules, with seeded random weights.

`python -m models.recommenders FOLDER` exports and optimizes both.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.models.dlrm import DLRM

import onnxopt
from models.feeds import Feed
from onnxopt import torch_export

_DENSE, _WIDTH = 13, 64
_DYNAMIC = torch.export.Dim.DYNAMIC


class Recommender(torch.nn.Module):  # type: ignore[misc]
    """A recommender gets its features in the order of `keys`, and has its tables in another."""

    shapes: dict[str, Any]  # the inputs, with their dynamic dims

    def __init__(self, rows: list[int], weighted: bool) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.keys = rows, [f"feature{key}" for key in range(len(rows))]
        self.order = np.random.default_rng(0).permutation(len(rows)).tolist()
        tables = [
            EmbeddingBagConfig(
                name=f"table{key}",
                embedding_dim=_WIDTH,
                num_embeddings=rows[key],
                feature_names=[self.keys[key]],
            )
            for key in self.order
        ]
        self.bags = EmbeddingBagCollection(tables, is_weighted=weighted)

    def feed(self, batch: int) -> Feed:
        raise NotImplementedError

    def _ids(self, lengths: list[Any], random: np.random.Generator) -> Feed:
        ids = [
            random.integers(0, n, sizes.sum()) for n, sizes in zip(self.rows, lengths, strict=True)
        ]
        return {"values": np.concatenate(ids), "lengths": np.concatenate(lengths).astype(np.int32)}

    def predict(self, feed: Feed) -> Any:
        with torch.no_grad():
            return self(**{name: torch.from_numpy(array) for name, array in feed.items()}).numpy()

    def export(self, path: Path, translated: bool = True) -> Path:
        feed = self.feed(4)
        (torch_export.export if translated else torch.onnx.export)(
            self.eval(),
            tuple(torch.from_numpy(feed[name]) for name in self.shapes),
            path,
            dynamic_shapes=self.shapes,
            output_names=["output"],
            verbose=False,
        )
        return path


class Dlrm(Recommender):
    """This DLRM has the layer sizes that are used for Criteo Terabyte, but smaller tables."""

    def __init__(self, largest_table: int = 100_000) -> None:
        super().__init__(np.geomspace(100, largest_table, 26, dtype=int).tolist(), weighted=False)
        self.network = DLRM(self.bags, _DENSE, [512, 256, _WIDTH], [512, 512, 256, 1])
        self.shapes = {"dense": {0: "batch"}, "values": {0: "ids"}, "lengths": {0: "lists"}}
        self.permutes = True  # without our translations, only the rest can be exported

    def forward(self, dense: Any, values: Any, lengths: Any) -> Any:
        features = KeyedJaggedTensor(self.keys, values, lengths=lengths)
        return self.network(dense, features.permute(self.order) if self.permutes else features)

    def feed(self, batch: int) -> Feed:
        """Return a batch whose lists have 20 ids on average. Some have none."""
        random = np.random.default_rng(batch)
        lengths = list(random.integers(0, 41, (len(self.keys), batch)))
        return {"dense": random.random((batch, _DENSE), np.float32), **self._ids(lengths, random)}


class VariableBatch(Recommender):
    """This model ranks items for a few users, whose long, weighted histories come only once."""

    _MEAN_LENGTHS = (3000, 600, 200, 20, 4, 1)
    _USER_KEYS = 3

    def __init__(self, rows: int = 20_000) -> None:
        super().__init__([rows] * len(self._MEAN_LENGTHS), weighted=True)
        self.head = torch.nn.Linear(_WIDTH * len(self.keys), 1)
        self.shapes = {name: {0: _DYNAMIC} for name in ("values", "weights", "lengths")}
        self.shapes |= {"batch_sizes": None, "inverse": {1: "batch"}}

    def forward(
        self, values: Any, weights: Any, lengths: Any, batch_sizes: Any, inverse: Any
    ) -> Any:
        arrived = KeyedJaggedTensor(
            self.keys, values, weights, lengths, stride_per_key_per_rank=batch_sizes
        ).permute(self.order)
        features = KeyedJaggedTensor(  # since `permute` drops the inverse indices
            arrived.keys(),
            arrived.values(),
            arrived.weights(),
            arrived.lengths(),
            stride_per_key_per_rank=batch_sizes[self.order],
            inverse_indices=(self.keys, inverse),
        )
        return self.head(self.bags(features).values())

    def feed(self, batch: int) -> Feed:
        random, users = np.random.default_rng(batch), 2 + batch // 32
        sizes = [users if key < self._USER_KEYS else batch for key in range(len(self.keys))]
        lengths = [
            random.integers(0, 2 * mean + 1, size)
            for mean, size in zip(self._MEAN_LENGTHS, sizes, strict=True)
        ]
        ids = self._ids(lengths, random)
        return {
            **ids,
            "weights": random.random(len(ids["values"]), np.float32),
            "batch_sizes": np.array(sizes, np.int32)[:, None],
            "inverse": np.stack([np.arange(batch) % size for size in sizes]),
        }


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in {"dlrm": Dlrm(), "variable_batch": VariableBatch()}.items():
        exported = model.export(folder / f"{name}.onnx")
        onnxopt.optimize(exported, optimized := folder / f"{name}.optimized.onnx")
        print(optimized)

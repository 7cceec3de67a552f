"""Time BatchedEmbeddingBag on 26 tables beside FBGEMM's table-batched bag for inference."""

from collections import defaultdict
from collections.abc import Callable
from itertools import cycle, product
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxopt
from benchmarks.scoreboard import Scoreboard, Spread, on_threads
from benchmarks.turns import cpu_session, milliseconds
from onnxopt.ir import Array

Feed = dict[str, Array]

_TABLES, _ROWS, _WIDTH, _MEAN_LENGTH = 26, 100_000, 64, 20
_BITS = {"FP32": 32, "FP16": 16, "INT8": 8, "INT4": 4}
# The most of FBGEMM's time that each batch size may take.
_LIMITS = {512: 0.90, 1: 1.05}
# Requests differ, as a server's do. A repeated one would find its rows in the cache.
_SAMPLES = 4096


def bench(board: Scoreboard) -> None:
    import torch

    onnxopt.library_path()  # or else the body would be measured
    ratios = defaultdict[tuple[int, int], dict[str, float]](dict)
    for dtype, bits in _BITS.items():
        tables = [_table(bits, seed) for seed in range(_TABLES)]
        fbgemm, model = _fbgemm(tables, dtype), _model(tables, bits)
        for threads, batch in product(board.threads, _LIMITS):
            torch.set_num_threads(threads)
            calls = _calls(fbgemm, cpu_session(model, threads, kernels=True), batch)
            label = f"26 tables in {dtype}, batch {batch}, {on_threads(threads)}"
            with torch.inference_mode():
                if not np.allclose(calls["onnxopt"]()[0], calls["FBGEMM"]().numpy(), atol=1e-4):
                    raise RuntimeError(f"{label}: the results do not agree with FBGEMM's")
                times = milliseconds(calls, settles=threads > 1)
            ratios[threads, batch][dtype] = times["onnxopt"] / times["FBGEMM"]
    for (threads, batch), found in ratios.items():
        row, spread = f"Batch {batch}, {on_threads(threads)}", Spread.of(found.values())
        board.note(row, "Time over FBGEMM's", found)
        board.at_most(f"{row}: the worst dtype", spread.worst, _LIMITS[batch])
        if threads == 1:
            what = f"Time of the bags of 26 tables in four dtypes, at a batch of {batch}"
            board.headline(what, spread, "FBGEMM", 1)


def _table(bits: int, seed: int) -> Array:
    random = np.random.default_rng(seed)
    if bits > 8:
        return (random.random((_ROWS, _WIDTH), np.float32) - 0.5).astype(f"f{bits // 8}")
    header = (random.uniform(0.5, 1, (_ROWS, 2)) * [2.0**-bits, -0.5]).astype("<f2")
    codes = random.integers(0, 256, (_ROWS, _WIDTH * bits // 8), np.uint8)
    return np.hstack([header.view(np.uint8), codes])


def _fbgemm(tables: list[Array], dtype: str) -> Any:
    """Return the peer, with its default check of the indices and an output in float like ours."""
    import torch
    from fbgemm_gpu.split_embedding_configs import SparseType
    from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
    from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
        IntNBitTableBatchedEmbeddingBagsCodegen,
    )

    specs = [("", _ROWS, _WIDTH, SparseType[dtype], EmbeddingLocation.HOST)] * len(tables)
    module = IntNBitTableBatchedEmbeddingBagsCodegen(
        specs, device="cpu", output_dtype=SparseType.FP32
    )
    module.initialize_weights()
    for (rows, _), table in zip(module.split_embedding_weights(False), tables, strict=True):
        rows.copy_(torch.from_numpy(table.view(np.uint8)))
    return module


def _model(tables: list[Array], bits: int) -> bytes:
    names = [f"table{t}" for t in range(len(tables))]
    node = onnxopt.jagged.batched_bag_node(
        "indices", "offsets", names, "pooled", key_count=len(tables), bits=[bits] * len(tables)
    )
    graph = helper.make_graph(
        [node],
        "tables",
        [helper.make_tensor_value_info(name, TensorProto.INT32, [None]) for name in node.input[:2]],
        [helper.make_tensor_value_info("pooled", TensorProto.FLOAT, [None, None])],
        list(map(numpy_helper.from_array, tables, names)),
    )
    model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 18)])
    onnxopt.jagged.add_bodies(model)
    return model.SerializeToString()


def _calls(fbgemm: Any, session: Any, batch: int) -> dict[str, Callable[[], Any]]:
    """Each goes through the same requests in the same order."""
    import torch

    requests = [_request(batch, seed) for seed in range(_SAMPLES // batch)]
    feeds = cycle(requests)
    tensors = cycle([[*map(torch.from_numpy, request.values())] for request in requests])
    return {
        "FBGEMM": lambda: fbgemm(*next(tensors)),
        "onnxopt": lambda: session.run(None, next(feeds)),
    }


def _request(batch: int, seed: int) -> Feed:
    random = np.random.default_rng(seed)
    lengths = random.integers(0, 2 * _MEAN_LENGTH + 1, _TABLES * batch)
    offsets = np.cumsum([0, *lengths], dtype=np.int32)
    return {"indices": random.integers(0, _ROWS, offsets[-1], np.int32), "offsets": offsets}

"""Fit real models to the limits of edge devices: old opsets, few axes and few ops."""

from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxopt
from benchmarks import tools
from benchmarks.real_models import TRANSFORMERS
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session
from models.catalogue import EDGE_MODELS, MODELS, Entry

_SWIN = {"opset": 13, "max_rank": 4}
_DYNAMIC = {"input_shape": "pixel_values:batch,3,224,224"}
_CASES: list[tuple[Entry, dict[str, Any]]] = [
    (EDGE_MODELS["swin"], _SWIN),
    (EDGE_MODELS["swin"], _SWIN | _DYNAMIC),
    (EDGE_MODELS["convnext"], {"opset": 11, "avoid_ops": "Gemm,Pow,Split"}),
    (MODELS["resnet50_dynamo"], {"opset": 9}),
    *((MODELS[name], {"opset": 13}) for name in TRANSFORMERS),
]


def bench(board: Scoreboard) -> None:
    broken, errors = 0, []
    for entry, options in (case for case in _CASES if board.chosen([case[0].name])):
        flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
        with tools.scratch() as folder:
            onnxopt.optimize(
                entry.path(), path := folder / "out.onnx", require_verified=True, **options
            )
            onnx.checker.check_model(path, full_check=True)
            broken += _broken_limits(path, options)
            errors.append(_error(entry, path, 1 if "input_shape" in options else 0))
        board.note(f"{entry.name}, `{flags}`", "Model and flags", {"Error": errors[-1]})
    board.at_most("Limits that the results break", broken, 0)
    board.at_most("Largest error, over the output's scale", np.max(errors, initial=0), 1e-4)


def _broken_limits(path: Path, options: dict[str, Any]) -> int:
    """Count by ONNX's own inference, which shares nothing with ours."""
    model = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True)
    graph, avoided = model.graph, options.get("avoid_ops", "").split(",")
    ranks = [len(info.type.tensor_type.shape.dim) for info in graph.value_info]
    ranks += [len(tensor.dims) for tensor in graph.initializer]
    broken = [rank > options.get("max_rank", rank) for rank in ranks]
    broken += [node.op_type in avoided for node in graph.node]
    broken += [
        entry.version != options["opset"] for entry in model.opset_import if not entry.domain
    ]
    return sum(broken)


def _error(entry: Entry, path: Path, size: int) -> float:
    """With a `size` of 1 there are several samples, which the original takes one at a time."""
    feed, original = entry.feed(size), cpu_session(str(entry.path()), 1, kernels=False)
    samples = [{"pixel_values": x[None]} for x in feed["pixel_values"]] if size else [feed]
    expected = np.concatenate([original.run(None, sample)[0] for sample in samples])
    found = cpu_session(str(path), 1, kernels=False).run(None, feed)[0]
    return float(np.abs(found - expected).max() / np.abs(expected).max())

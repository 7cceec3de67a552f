"""Fit real models to a target: pinned, cut, in float16, and quantized."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

import onnxopt
from benchmarks import tools
from benchmarks.scoreboard import Scoreboard
from benchmarks.turns import cpu_session
from models import feeds
from models.catalogue import MODELS

_LAYER = "/encoder/layer.{}/output/LayerNorm/Add_1_output_0"


def bench(board: Scoreboard) -> None:
    for workload in (_pinned, _cut, _float16, _quantized, _scikit_learn):
        with tools.scratch() as folder:
            workload(board, folder)


def fused_ops(model: Path) -> Counter[str]:
    """Count the ops that onnxruntime makes of a model."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(fused := model.with_suffix(".fused.onnx"))
    options.log_severity_level = 3
    onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    return Counter(node.op_type for node in onnx.load(fused).graph.node)


def _optimize(source: Any, target: Path, **options: Any) -> dict[str, Any]:
    report = onnxopt.optimize(source, target, require_verified=True, **options).report
    if report["warnings"]:
        raise RuntimeError(f"{target.name}: {report['warnings'][0]}")
    return report


def _run(model: Path, feed: feeds.Feed) -> Any:
    return cpu_session(str(model), 1, kernels=False).run(None, feed)[0]


def _pinned(board: Scoreboard, folder: Path) -> None:
    output = _optimize(
        MODELS["silero_vad"].path(),
        folder / "pinned.onnx",
        set_input={"sr": 16000},
        input_shape={"input": [1, 576], "state": [2, 1, 128]},
        require_static=True,
    )["output"]
    board.at_most("silero_vad at 16 kHz and static: If nodes", output["ops"].get("If", 0), 0)
    board.at_most("silero_vad at 16 kHz and static: nodes", output["nodes"], 36)


def _cut(board: Scoreboard, folder: Path) -> None:
    whole, feed, names = (
        MODELS["minilm"].path(),
        feeds.typed_tokens(1),
        [*map(_LAYER.format, (1, 3))],
    )
    _optimize(whole, part := folder / "cut.onnx", inputs=names[:1], outputs=names[1:])
    first, last = onnxopt.Runner(whole).run(names, feed)
    found = _run(part, {names[0]: first, "attention_mask": feed["attention_mask"]})
    board.at_most(
        "minilm cut between layers: largest error, in millionths",
        1e6 * abs(found - last).max(),
        100,
    )


def _float16(board: Scoreboard, folder: Path) -> None:
    original, feed = MODELS["minilm"].path(), feeds.typed_tokens(1)
    report = _optimize(original, half := folder / "half.onnx", float16=True)
    board.at_most(
        "minilm in float16: size", report["output"]["bytes"] / report["input"]["bytes"], 0.52
    )
    a, b = (_run(model, feed).astype(float) for model in (original, half))
    cosines = (a * b).sum(-1) / np.linalg.norm(a, axis=-1) / np.linalg.norm(b, axis=-1)
    board.at_most(
        "minilm in float16: 1 - the worst token's cosine, in thousandths",
        1000 * (1 - cosines.min()),
        1,
    )


class _Pages:
    def __init__(self) -> None:
        self._pages: Iterator[feeds.Feed] = (feeds.page_of(1, 160, 224, seed) for seed in range(8))

    def get_next(self) -> feeds.Feed | None:
        return next(self._pages, None)


def _quantized(board: Scoreboard, folder: Path) -> None:
    from onnxruntime.quantization import quantize_static

    plain, quantized, final = (folder / f"{name}.onnx" for name in ("float", "quantized", "final"))
    _optimize(MODELS["ocr_det"].path(), plain)
    quantize_static(plain, quantized, _Pages())
    _optimize(quantized, final)
    before, after = (fused_ops(model)["QLinearConv"] for model in (quantized, final))
    board.note("ocr_det, quantized", "`QLinearConv` nodes", {"Before": before, "After": after})
    board.at_most("ocr_det, quantized: MB", final.stat().st_size / 1e6, 1.6)
    board.at_most(
        "ocr_det, quantized: fused convolutions lost", before - after if before else np.inf, 0
    )


def _scikit_learn(board: Scoreboard, folder: Path) -> None:
    from skl2onnx import convert_sklearn
    from skl2onnx.common.data_types import FloatTensorType, StringTensorType
    from sklearn.compose import ColumnTransformer
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    random = np.random.default_rng(0)
    columns = [random.choice(words, 200) for words in (["Oslo", "Lima", "Pune"], ["new", "old"])]
    rows = np.array([*columns, random.normal(40, 10, 200)], object).T
    labels = np.where((rows[:, 0] == "Lima") ^ (rows[:, 2] > 40), "yes", "no")
    encode = ColumnTransformer([("words", OneHotEncoder(), [0, 1]), ("age", StandardScaler(), [2])])
    pipeline = make_pipeline(encode, RandomForestClassifier(10, random_state=0)).fit(rows, labels)
    types = [(name, StringTensorType([None, 1])) for name in ("city", "kind")]
    model = convert_sklearn(pipeline, initial_types=[*types, ("age", FloatTensorType([None, 1]))])
    report = onnxopt.optimize(model, folder / "pipeline.onnx").report
    sound = (
        report["verification"]["verdict"] == "agree"
        and "ai.onnx.ml::ZipMap" in report["output"]["ops"]
    )
    board.note(
        "a scikit-learn pipeline",
        "Nodes",
        {side: report[side]["nodes"] for side in ("input", "output")},
    )
    board.at_most(
        "scikit-learn pipelines with strings and a ZipMap that are not verified", not sound, 0
    )

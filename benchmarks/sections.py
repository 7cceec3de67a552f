"""List the sections of the benchmark, in the order in which they run."""

from collections.abc import Callable

from benchmarks import (
    checking,
    contrib,
    edge,
    fitting,
    folders,
    jagged,
    latency,
    openvino,
    quantize,
    real_models,
    recommenders,
    results,
    runner,
    scale,
    serving,
    tables,
    tune,
)
from benchmarks.scoreboard import Scoreboard

# These run if none is named.
HEADLINES: dict[str, Callable[[Scoreboard], None]] = {
    "models": real_models.bench,
    "latency": latency.bench,
    "quantize": quantize.bench,
    "runner": runner.bench,
    "jagged": jagged.bench,
    "tables": tables.bench,
}
SECTIONS = HEADLINES | {
    "results": results.bench,
    "tune": tune.bench,
    "opset": real_models.bench_opset,
    "serving": serving.bench,
    "torchrec": recommenders.bench,
    "contrib": contrib.bench,
    "openvino": openvino.bench,
    "scale": scale.bench,
    "rounding": quantize.bench_rounding,
    "check": checking.bench,
    "fitting": fitting.bench,
    "edge": edge.bench,
    "folders": folders.bench,
}

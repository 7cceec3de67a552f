"""python -m benchmarks [SECTION | MODEL]... [--peers a,b] [--json FILE]"""

import argparse
import compileall
import json
import sys
from dataclasses import asdict
from pathlib import Path

import onnxopt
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
    runner,
    scale,
    tables,
)
from benchmarks.scoreboard import Scoreboard
from benchmarks.tools import PEERS
from models.catalogue import MODELS

SECTIONS = (
    "models",
    "latency",
    "scale",
    "jagged",
    "tables",
    "torchrec",
    "runner",
    "check",
    "fitting",
    "contrib",
    "folders",
    "quantize",
    "openvino",
    "edge",
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("only", nargs="*", default=SECTIONS)
parser.add_argument("--peers", default=",".join(PEERS))
parser.add_argument("--json", type=Path)
arguments = parser.parse_args()
peers = [peer for peer in arguments.peers.split(",") if peer]
if unknown := (set(arguments.only) - {*SECTIONS, *MODELS}) | (set(peers) - set(PEERS)):
    parser.error(f"unknown: {', '.join(sorted(unknown))}")

compileall.compile_dir(Path(onnxopt.__file__).parent, quiet=1)  # as pip has done for the peers
board = Scoreboard()
if names := [name for name in MODELS if name in arguments.only or "models" in arguments.only]:
    real_models.bench(board, names, peers)
if "latency" in arguments.only:
    latency.bench(board)
if "scale" in arguments.only:
    scale.bench(board, peers)
if "jagged" in arguments.only:
    jagged.bench(board)
if "tables" in arguments.only:
    tables.bench(board)
if "torchrec" in arguments.only:
    recommenders.bench(board)
if "runner" in arguments.only:
    runner.bench(board)
if "check" in arguments.only:
    checking.bench(board, peers)
if "fitting" in arguments.only:
    fitting.bench(board)
if "contrib" in arguments.only:
    contrib.bench(board)
if "folders" in arguments.only:
    folders.bench(board)
if "quantize" in arguments.only:
    quantize.bench(board)
if "openvino" in arguments.only:
    openvino.bench(board)
if "edge" in arguments.only:
    edge.bench(board)
met = board.show_targets()
if arguments.json:
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(asdict(board), indent=2))
sys.exit(0 if met else 1)

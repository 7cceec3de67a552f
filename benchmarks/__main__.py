"""Measure onnxopt beside its peers, and print the figures as Markdown tables."""

import argparse
import compileall
import json
import sys
from dataclasses import asdict
from pathlib import Path

import onnxopt
from benchmarks.scoreboard import Scoreboard
from benchmarks.sections import HEADLINES, SECTIONS
from benchmarks.tools import PEERS
from models.catalogue import ALL_MODELS, TUNED_MODELS

parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
parser.add_argument("only", nargs="*", help=f"all, models' names, or: {', '.join(SECTIONS)}")
parser.add_argument("--peers", help=f"some of {','.join(PEERS)}")
parser.add_argument("--threads", default="1", choices=["1", "2", "1,2"], metavar="1|2|1,2")
parser.add_argument("--output", type=Path, help="write OUTPUT.md and OUTPUT.json")
arguments = parser.parse_args()

# onnxoptimizer leaves the fewest nodes in none of the models, so the short run does without it.
peers = [peer for peer in PEERS if arguments.only or peer != "onnxoptimizer"]
if arguments.peers is not None:
    peers = [peer for peer in arguments.peers.split(",") if peer]
known = ALL_MODELS | TUNED_MODELS
if unknown := (set(arguments.only) - {"all", *SECTIONS, *known}) | (set(peers) - set(PEERS)):
    parser.error(f"unknown: {', '.join(sorted(unknown))}")
names = [name for name in SECTIONS if name in arguments.only or "all" in arguments.only]
models = [name for name in known if name in arguments.only]

compileall.compile_dir(Path(onnxopt.__file__).parent, quiet=1)  # as pip has done for the peers
board = Scoreboard(peers, [*map(int, arguments.threads.split(","))], models)
for name in names or HEADLINES:
    with board.section(name):
        SECTIONS[name](board)
    if arguments.output:  # after each section, so that a run which is stopped leaves its figures
        arguments.output.parent.mkdir(parents=True, exist_ok=True)
        arguments.output.with_suffix(".json").write_text(json.dumps(asdict(board), indent=2))
        arguments.output.with_suffix(".md").write_text(board.markdown())
print(board.markdown())
sys.exit(0 if board.meets_targets else 1)
